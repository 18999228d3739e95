"""Calls on cells: borrow the arguments, and put each result in the group of what it aliases.

The schema decides how a cell is borrowed. It does not decide what aliases: many operators return
a view without saying so, and others say so and return a copy. The memory itself is compared.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Self

from ivalue.calls.backends import leaves
from ivalue.operators.schemas import Schema
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.storage import memory_owner, storage_keys
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types.kinds import Kind
from ivalue.values.cells import Borrow, Cell, Group
from ivalue.values.class_registry import find_by_class
from ivalue.values.equality import INLINE, alias_keys, kind_of
from ivalue.values.identity_dict import CONTAINERS, DICTS
from ivalue.values.objects import payload_of
from ivalue.values.tree.structure import Entries, Substitution, children, contents
from ivalue.values.tree.walker import ATOMS

_NOT_DATA = (type, FunctionType, MethodType, BuiltinFunctionType, ModuleType, enum.Enum, Cell)
_UNCHANGING = INLINE | {Kind.TUPLE, Kind.COMPLEX, Kind.STRING, Kind.BLOB, Kind.STREAM}


def _entries_in_memory(node: Any) -> Entries | None:
    """Return all that a borrower of `node` could reach in one step."""
    if isinstance(node, _NOT_DATA):
        return None
    # The state of a custom class may be a copy, or leave things out; its attributes do not.
    entries = None if find_by_class(type(node)) and not isinstance(node, tuple) else children(node)
    return _attributes(node) if entries is None else entries


def _keys_in_memory(node: Any) -> list[Hashable]:
    """Return the alias keys of one object, if a borrower could change it."""
    if node is UNDEFINED or isinstance(node, _NOT_DATA) or (kind := kind_of(node)) in _UNCHANGING:
        return []
    return alias_keys(kind, node)


def _attributes(node: Any) -> Iterable[tuple[object, Any]]:
    if is_tensor(node):
        return
    yield from getattr(node, "__dict__", {}).items()
    for cls in type(node).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, MemberDescriptorType):
                    yield name, getattr(node, name, None)


def cells_in(values: Iterable[Any]) -> list[Cell]:
    """Return the cells among `values`, and in the containers among them."""
    cells = []
    for value in values:
        if isinstance(value, Cell):
            cells.append(value)
        elif isinstance(value, CONTAINERS):
            cells += [leaf for leaf in leaves([value]) if isinstance(leaf, Cell)]
    return cells


def _unwrapped(value: Any) -> Any:
    """Return `value` with the content of each cell in its place."""
    if isinstance(value, Cell):
        return value._content
    has_cells = isinstance(value, CONTAINERS) and cells_in([value])
    return Substitution(_unwrapped).run(value) if has_cells else value


class CellCall:
    """One call on cells. `args` and `kwargs` hold their values, borrowed for reading."""

    def __init__(self, cells: list[Cell], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._cells = cells
        self._given = args, kwargs

    def __enter__(self) -> Self:
        self._borrow = Borrow(self._cells)
        try:
            args, kwargs = self._given
            self.args = tuple(map(_unwrapped, args))
            self.kwargs = kwargs and {name: _unwrapped(value) for name, value in kwargs.items()}
        except BaseException:
            self._borrow.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._borrow.release()

    def borrow_for(self, schema: Schema) -> ArgumentMemory:
        """Borrow for writing what the chosen overload writes. Within a group, writing wins."""
        written: Collection[Cell] = ()
        if schema.is_mutable:
            given = zip(schema.arguments, schema.binder.arrange(*self._given), strict=False)
            written = set(cells_in([value for argument, value in given if argument.is_mutable]))
            self._borrow.change(self._cells, written)
        return ArgumentMemory(schema, self._cells, written)


def results_of_reading(schema: Schema, cells: Sequence[Cell], result: Any) -> Any:
    """Return cells for what a kernel returned that only read the tensors in `cells`.

    Such tensors keep their memory, so it need not be noted before the call.
    """
    if (owner := memory_owner(result)) is not None:
        for cell in cells:
            if (other := memory_owner(cell._content)) is None or other is owner:
                break
        else:
            return Cell(result)
    return ArgumentMemory(schema, cells).results(result)


class ArgumentMemory:
    """Which groups hold each piece of the memory of a call's arguments."""

    def __init__(
        self, schema: Schema, cells: Sequence[Cell], written: Collection[Cell] = ()
    ) -> None:
        self._schema = schema
        self._changing: dict[Cell, list[Hashable]] = {}
        """The cells whose memory the call may replace, with their keys before it."""
        self._kept_alive: list[object] = []  # a key holds only for as long as its object lives
        groups: dict[Hashable, tuple[Group, ...]] = {}
        for cell in dict.fromkeys(cells):
            value = payload_of(cell._content)
            keys = self._keys_of(value)
            # A method changes its object though its schema does not say so.
            if cell in written or not is_tensor(value):
                self._changing[cell] = keys
            for key in keys:
                groups[key] = (
                    _joined([groups[key], cell._groups]) if key in groups else cell._groups
                )
        self._groups = groups

    def _keys_of(self, value: Any) -> list[Hashable]:
        if is_tensor(value) and value is not UNDEFINED:
            self._kept_alive.append(value)
            return storage_keys(value)
        nodes = [] if type(value) in ATOMS else contents(value, (object,), _entries_in_memory)
        self._kept_alive.append(nodes)
        return [key for node in nodes for key in _keys_in_memory(node)]

    def results(self, result: Any) -> Any:
        """Return what the kernel returned with a cell in place of each result."""
        for cell, first_keys in self._changing.items():
            # After `set_` or `append`, a cell holds memory that it did not hold before.
            for key in set(self._keys_of(payload_of(cell._content))).difference(first_keys):
                for group in self._groups.get(key, ()):
                    cell._groups[0].merge(group)
                self._groups.setdefault(key, cell._groups)
        cells = tuple(map(self._cell_of, self._schema.results_in(result)))
        return self._schema.result_from(cells)

    def _groups_of(self, value: Any) -> tuple[Group, ...]:
        fresh = (Group(),)
        found = [self._groups.setdefault(key, fresh) for key in self._keys_of(value)]
        return found[0] if len(found) == 1 else _joined(found)

    def _cell_of(self, value: Any) -> Cell:
        if not isinstance(value, CONTAINERS):
            return Cell.in_groups(value, self._groups_of(value))
        items = value.values() if isinstance(value, DICTS) else value
        item_groups = [(item, self._groups_of(item)) for item in items if type(item) not in ATOMS]
        return Cell.in_groups(value, self._groups_of(value), item_groups)


def _joined(several: Iterable[tuple[Group, ...]]) -> tuple[Group, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(several)))
