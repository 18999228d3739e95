"""Cells: values with many readers or one writer for each group of aliases, across threads."""

from __future__ import annotations

import copy
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Self

from ivalue.errors import BorrowError, KindError, UsageError, describe
from ivalue.stored import stable_name
from ivalue.values.objects import payload_of
from ivalue.values.tree.portable import Portable
from ivalue.values.tree.walker import SAME_PLACE, Visit

# One lock for all groups lets a call borrow several at once. It is reentrant because collecting
# garbage can end a borrow at any moment.
_lock = threading.RLock()


@stable_name()
class Group:
    """Counts the borrows of cells that alias one another."""

    __slots__ = ("_merged_into", "readers", "writers")

    def __init__(self) -> None:
        self._merged_into: Group | None = None
        self.readers = self.writers = 0

    def root(self) -> Group:
        """Return the group that counts for this one."""
        root = self
        while root._merged_into is not None:
            root = root._merged_into
        if root is not self:
            self._merged_into = root
        return root

    def merge(self, other: Group) -> None:
        """Make the two one group, with the borrows of both."""
        with _lock:
            mine, theirs = self.root(), other.root()
            if mine is not theirs:
                mine.readers += theirs.readers
                mine.writers += theirs.writers
                theirs._merged_into = mine


Held = tuple[list[Group], list[Group]]
"""The groups that one borrow reads, and those that it writes."""


def start_borrow(read: Iterable[Cell], written: Iterable[Cell] = ()) -> Held:
    """Borrow all of these cells or, after a conflict, none. `end_borrow` takes the result once."""
    reads, writes = [], []
    with _lock:
        for cell in written:
            for group in cell._groups:
                writes.append(root := group.root())
                if root.writers or root.readers:
                    raise _conflict(root, is_write=True)
        for cell in read:
            for group in cell._groups:
                reads.append(root := group if group._merged_into is None else group.root())
                if root.writers:
                    raise _conflict(root, is_write=False)
        for root in reads:
            root.readers += 1
        for root in writes:
            root.writers += 1
    return reads, writes


def end_borrow(held: Held) -> None:
    reads, writes = held
    with _lock:
        for group in reads:
            (group if group._merged_into is None else group.root()).readers -= 1
        for group in writes:
            group.root().writers -= 1


class Borrow:
    """The right to read or write some cells. It ends with its `with` block, or at `release`."""

    __slots__ = ("_held", "_is_entered", "value")

    def __init__(self, read: Collection[Cell] = (), written: Collection[Cell] = ()) -> None:
        self._held: Held | None = None  # for `__del__`, after a conflict
        self._is_entered = False
        self.value: Any = None
        """The borrowed value, which is what the `with` block is given."""
        self._held = start_borrow(read, written)

    def change(self, read: Collection[Cell], written: Collection[Cell]) -> None:
        """Trade what is held for these borrows in one step. After a conflict nothing is held."""
        with _lock:
            self.release()
            self._held = start_borrow(read, written)

    def release(self) -> None:
        """End the borrow. Doing so again is harmless."""
        with _lock:
            held, self._held, self.value = self._held, None, None
            if held:
                end_borrow(held)

    def __enter__(self) -> Any:
        if not self._held:
            raise BorrowError("this borrow has ended; borrow the cell again")
        self._is_entered = True
        return self.value

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __del__(self) -> None:
        if self._held and not self._is_entered:
            self.release()


def _conflict(group: Group, is_write: bool) -> BorrowError:
    return BorrowError(
        f"cannot borrow the cell for {'writing' if is_write else 'reading'}: it or "
        f"an alias is borrowed for {'writing' if group.writers else 'reading'}"
    )


@stable_name("ivalue")
class Cell(Portable):
    """A value, plain or an IValue, that is reached only through borrows.

    A new cell starts a group of its own, or joins that of `alias_of`. A group has many readers or
    one writer, and a conflicting borrow raises BorrowError at once: nothing ever waits.
    """

    __slots__ = ("__weakref__", "_content", "_groups", "_item_groups")

    def __init__(self, value: Any = None, *, alias_of: Cell | None = None) -> None:
        self._content = value
        # A list of views of several tensors is in the group of each.
        self._groups: tuple[Group, ...] = (
            (Group(),) if alias_of is None else _checked(alias_of)._groups
        )
        # By id, beside the item itself so that no other object can take that id.
        self._item_groups: dict[int, tuple[Any, tuple[Group, ...]]] = {}

    @classmethod
    def in_groups(
        cls, value: Any, groups: Iterable[Group], items: Iterable[tuple[Any, Iterable[Group]]] = ()
    ) -> Self:
        """Return a cell that is in all of `groups`. `items` says which of them each item is in."""
        cell = cls.__new__(cls)
        cell._content, cell._groups = value, tuple(groups) or (Group(),)
        cell._item_groups = {id(item): (item, tuple(own)) for item, own in items} if items else {}
        return cell

    def _borrow(self, is_write: bool) -> Borrow:
        borrow = Borrow(written=(self,)) if is_write else Borrow((self,))
        borrow.value = payload_of(self._content)
        return borrow

    def borrow(self) -> Borrow:
        """Borrow the plain value for reading: `with cell.borrow() as value`."""
        return self._borrow(is_write=False)

    def borrow_mut(self) -> Borrow:
        """Borrow the plain value for writing."""
        return self._borrow(is_write=True)

    def try_borrow(self) -> Borrow | None:
        """Like `borrow`, but None on a conflict."""
        try:
            return self.borrow()
        except BorrowError:
            return None

    def try_borrow_mut(self) -> Borrow | None:
        """Like `borrow_mut`, but None on a conflict."""
        try:
            return self.borrow_mut()
        except BorrowError:
            return None

    def borrow_content(self) -> Borrow:
        """Borrow for reading what the cell was given: a plain value, or an IValue."""
        borrow = Borrow((self,))
        borrow.value = self._content
        return borrow

    def take(self) -> Any:
        """Move out what the cell was given, leaving None. It needs the right to write."""
        taken = Cell()
        self.swap(taken)
        return taken._content

    def swap(self, other: Cell) -> None:
        """Exchange values with another cell. Each value takes its group along."""
        with _lock, Borrow(written=(self, _checked(other))):
            self._content, other._content = other._content, self._content
            self._groups, other._groups = other._groups, self._groups
            self._item_groups, other._item_groups = other._item_groups, self._item_groups

    def aliases(self, other: Cell) -> bool:
        """Whether the two cells share a group, so that their borrows can conflict."""
        with _lock:
            mine = {group.root() for group in self._groups}
            return any(group.root() in mine for group in _checked(other)._groups)

    def _item_cell(self, item: Any) -> Cell:
        _, groups = self._item_groups.get(id(item), (item, ()))
        return Cell.in_groups(item, groups or self._groups)

    def __getitem__(self, key: Any) -> Cell:
        """Return a cell for one item of a list, tuple or dict."""
        with self.borrow() as value:
            return self._item_cell(_container(value)[key])

    def __iter__(self) -> Iterator[Cell]:
        """Return a cell for each item of a list or tuple, or for each value of a dict."""
        with self.borrow() as value:
            items = value.values() if isinstance(value, dict) else _container(value)
            return iter([self._item_cell(item) for item in items])

    def __len__(self) -> int:
        with self.borrow() as value:
            return len(_container(value))

    def __bool__(self) -> bool:
        return True

    def __copy__(self) -> Cell:
        with self.borrow_content() as content:
            return Cell.in_groups(content, self._groups, self._item_groups.values())

    def __deepcopy__(self, memo: dict[int, Any]) -> Cell:
        copied = memo[id(self)] = Cell()
        with self.borrow_content() as content:
            copied._content = copy.deepcopy(content, memo)
        return copied

    def _tree_children(self) -> Iterator[tuple[object, Any]]:
        with self.borrow_content() as content:
            yield SAME_PLACE, content

    def _tree_copy(self, rebuilder: Any) -> Visit[Any]:
        (content,) = yield from rebuilder.rebuilt(self._tree_children())
        return Cell(content)

    def _tree_stand_in(self, preparer: Any) -> Visit[Any]:
        held = preparer.hold(self.borrow_content())
        (content,) = yield from preparer.rebuilt([(SAME_PLACE, held)])
        groups = [preparer.blank(group.root()) for group in self._groups]
        return preparer.call(Cell.in_groups, content, groups)

    def __repr__(self) -> str:
        return f"<Cell of {type(payload_of(self._content)).__name__}>"


def _checked(cell: object) -> Cell:
    if not isinstance(cell, Cell):
        raise UsageError(f"expected a Cell, got {describe(cell)}")
    return cell


def _container(value: Any) -> Any:
    if not isinstance(value, list | tuple | dict):
        raise KindError(f"expected a cell of a list, tuple or dict, got one of {describe(value)}")
    return value
