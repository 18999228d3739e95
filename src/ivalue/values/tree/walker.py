"""The one iterative walker of values.

A job subclasses `Walker` and writes `visit` as if it were recursive: where it would call itself
on a child, it yields `(key, child)` and receives the child's result. The walker keeps the stack,
bounds the depth, visits a shared object once, notices cycles and puts the path on errors.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable
from typing import Any, Generic, TypeAlias, TypeVar

from ivalue import limits
from ivalue.errors import Error, UnsupportedValueError

R = TypeVar("R")
Visit: TypeAlias = Generator[tuple[object, Any], R, R]

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""Classes that hold nothing and have no identity to keep. Handle them without yielding."""

SAME_PLACE = object()
"""The key of a child that adds no step to the path, such as the payload of a box."""

_OPEN: Any = object()
_USUAL_DEPTH = 24


class Walker(Generic[R]):
    """One traversal. Results are remembered across calls of `run` on the same walker."""

    def __init__(self) -> None:
        self._keys: list[object] = []
        # Each node is kept beside its result, so that no other object can take its id.
        self._seen: dict[Hashable, tuple[R, object]] = {}

    def visit(self, node: Any) -> Visit[R]:
        """Return the result for `node`, yielding each child whose result it needs."""
        raise NotImplementedError

    def identity(self, node: Any) -> Hashable:
        """Return what makes two nodes the same node."""
        return id(node)

    def revisit(self, node: Any, result: R) -> R:
        """Return the result for a node met again, given the result that it had before."""
        return result

    def cycle(self, node: Any) -> Visit[R]:
        """Like `visit`, for a node met inside itself before it has any result."""
        raise UnsupportedValueError("the value contains itself")

    def remember(self, node: Any, result: R) -> R:
        """Give `node` its result before its children are visited, so that they may refer to it."""
        self._seen[self.identity(node)] = result, node
        return result

    @property
    def path(self) -> tuple[object, ...]:
        """The keys that lead to the node being visited."""
        return tuple(key for key in self._keys if key is not SAME_PLACE)

    def run(self, root: Any) -> R:
        """Walk `root` and return its result."""
        seen, keys = self._seen, self._keys
        identify: Callable[[Any], Hashable] = self.identity
        if type(self).identity is Walker.identity:
            identify = id
        deepest = limits.current().depth
        stack: list[tuple[Visit[R], Hashable, object]] = []
        key, node, start = SAME_PLACE, root, self.visit
        result: Any
        final: R
        keys.clear()
        try:
            while True:
                identity = identify(node)
                known = seen.get(identity)
                if known is not None and known[0] is not _OPEN:
                    result = final = self.revisit(node, known[0])
                    if not stack:
                        return final
                else:
                    keys.append(key)
                    if len(stack) > deepest:
                        raise limits.current().exceeded("depth", "the nesting of the value")
                    seen[identity] = _OPEN, node
                    visit = start(node) if known is None else self.cycle(node)
                    stack.append((visit, identity, node))
                    result = None
                while True:
                    try:
                        key, node = visit.send(result)
                        break
                    except StopIteration as finished:
                        result = final = finished.value
                    _, identity, node = stack.pop()
                    keys.pop()
                    seen[identity] = final, node
                    if not stack:
                        return final
                    visit = stack[-1][0]
        except Error as error:
            error.at(*self.path)
            raise
        finally:
            for unfinished, _, _ in reversed(stack):
                unfinished.close()  # releases what a visit holds, such as a borrow


def at_once(result: R) -> Visit[R]:
    """Return a visit that has no children."""
    return result
    yield


class PathBudget:
    """Bounds the memory and time that many long paths take to build."""

    def __init__(self) -> None:
        self._steps = 0

    def charge(self, path: tuple[object, ...]) -> tuple[object, ...]:
        if len(path) > _USUAL_DEPTH:
            self._steps += len(path) // _USUAL_DEPTH
            limits.current().check("repeats", self._steps, "the length of the paths to report")
        return path
