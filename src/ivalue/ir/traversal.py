"""Go through a graph: along a block's list, which may be edited, into blocks, and along edges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

Block = TypeVar("Block")
Node = TypeVar("Node")
T = TypeVar("T")


class Link(Generic[Block, Node]):
    """A place in a block. One that its node has left still leads on, for iterators."""

    __slots__ = ("block", "next", "node", "previous")

    def __init__(
        self, block: Block, node: Node | None, successor: Link[Block, Node] | None = None
    ) -> None:
        self.block, self.node = block, node
        self.next: Link[Block, Node] = successor or self
        self.previous: Link[Block, Node] = successor.previous if successor else self
        self.previous.next = self.next.previous = self


def follow(
    link: Link[Block, Node], end: Link[Block, Node], reverse: bool = False
) -> Iterator[Node]:
    """Yield the nodes between two links."""
    while (link := link.previous if reverse else link.next) is not end:
        if link.node is not None:
            yield link.node
        elif end.node is None:  # the whole block was destroyed
            return


def descend(root: Block, steps: Callable[[Block], Iterator[Block]]) -> None:
    """Run `steps` as if it called itself on each block that it yields, but without recursing."""
    pending = [steps(root)]
    while pending:
        if (block := next(pending[-1], None)) is None:
            pending.pop()
        else:
            pending.append(steps(block))


def reached(starts: Iterable[T], successors: Callable[[T], Iterable[T] | None]) -> Iterator[T]:
    """Yield `starts` and all that they lead to, each once and the nearest first."""
    pending = list(dict.fromkeys(starts))
    seen = set(pending)
    for current in pending:
        yield current
        for other in successors(current) or ():
            if other not in seen:
                seen.add(other)
                pending.append(other)
