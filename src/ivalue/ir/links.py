"""Go through nodes: along a block's linked list, which may be edited meanwhile, and into blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ivalue.ir.nodes import Block, Node


class Link:
    """A place in a block. One that its node has left still leads on, for iterators."""

    __slots__ = ("block", "next", "node", "previous")

    def __init__(self, block: Block, node: Node | None, successor: Link | None = None) -> None:
        self.block, self.node = block, node
        self.next: Link = successor or self
        self.previous: Link = successor.previous if successor else self
        self.previous.next = self.next.previous = self


def follow(link: Link, end: Link, reverse: bool = False) -> Iterator[Node]:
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
