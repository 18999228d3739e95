"""Calls on cells: borrow the arguments, and put each result in the group of what it aliases.

The schema decides how a cell is borrowed. It does not decide what aliases: many operators return
a view without saying so, and others say so and return a copy. The memory itself is compared.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Self

import numpy as np

from ivalue.calls.backends import leaves
from ivalue.calls.schemas import Schema
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.records import UNDEFINED
from ivalue.tensors.storage import storage_key
from ivalue.types.kinds import Kind
from ivalue.values.cells import Borrow, Cell, Group
from ivalue.values.comparing import INLINE, alias_keys, kind_of
from ivalue.values.identity_dict import CONTAINERS, DICTS
from ivalue.values.objects import payload_of
from ivalue.values.registry import find_by_class
from ivalue.values.structure import Rebuilder, children
from ivalue.values.walker import ATOMS, Visit, Walker, at_once

_NOT_DATA = (type, FunctionType, MethodType, BuiltinFunctionType, ModuleType, enum.Enum, Cell)
_UNCHANGING = INLINE | {Kind.TUPLE, Kind.COMPLEX, Kind.STRING, Kind.BLOB, Kind.STREAM}


class _Memory(Walker[None]):
    """Finds the alias keys of all that a value can reach and a borrower could change.

    The walker keeps what it has seen alive, so the keys hold for as long as it does.
    """

    def __init__(self) -> None:
        super().__init__()
        self.keys: set[Hashable] = set()

    def cycle(self, node: Any) -> Visit[None]:
        return at_once(None)

    def visit(self, node: Any) -> Visit[None]:
        if isinstance(node, _NOT_DATA):
            return
        kind = kind_of(node)
        if kind not in _UNCHANGING and node is not UNDEFINED:
            self.keys.update(alias_keys(kind, node))
        # The state of a custom class may be a copy, or leave things out; its attributes do not.
        entries = (
            None if find_by_class(type(node)) and not isinstance(node, tuple) else children(node)
        )
        for key, child in _attributes(node) if entries is None else entries:
            if type(child) not in ATOMS:
                yield key, child


def _attributes(node: Any) -> Iterable[tuple[object, Any]]:
    if is_tensor(node):
        return
    yield from getattr(node, "__dict__", {}).items()
    for cls in type(node).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, MemberDescriptorType):
                    yield name, getattr(node, name, None)


class _Opener(Rebuilder):
    """Copies the containers that hold cells, with each cell's value in its place."""

    def visit(self, node: Any) -> Visit[Any]:
        if isinstance(node, CONTAINERS):
            return super().visit(node)
        return at_once(node._content if isinstance(node, Cell) else node)


def _cells_in(value: Any) -> list[Cell]:
    return [leaf for leaf in leaves([value]) if isinstance(leaf, Cell)]


def _opened(value: Any) -> Any:
    if isinstance(value, Cell):
        return value._content
    return _Opener().run(value) if isinstance(value, CONTAINERS) and _cells_in(value) else value


class CellCall:
    """One call on cells. `args` and `kwargs` hold their values, borrowed for reading."""

    def __init__(self, cells: list[Cell], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._cells = dict.fromkeys(cells)
        self._given = args, kwargs
        self._written: set[Cell] = set()
        self._first_keys: dict[Cell, set[Hashable]] = {}
        self._groups: dict[Hashable, dict[Group, None]] = {}
        self._kept_alive: list[object] = []

    def __enter__(self) -> Self:
        self._borrow = Borrow(self._cells)
        try:
            args, kwargs = self._given
            self.args = [_opened(value) for value in args]
            self.kwargs = {name: _opened(value) for name, value in kwargs.items()}
        except BaseException:
            self._borrow.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._borrow.release()

    def borrow_for(self, schema: Schema) -> None:
        """Borrow for writing what the chosen overload writes. Within a group, writing wins."""
        self._schema = schema
        if schema.is_mutable:
            given = schema.binder.arrange(*self._given)
            for argument, value in zip(schema.arguments, given, strict=False):
                if argument.is_mutable:
                    self._written.update(_cells_in(value))
            self._borrow.change(self._cells, self._written)
        for cell in self._cells:
            self._first_keys[cell] = self._keys_of(payload_of(cell._content))
            for key in self._first_keys[cell]:
                self._groups.setdefault(key, {}).update(dict.fromkeys(cell._groups))

    def _keys_of(self, value: Any) -> set[Hashable]:
        if type(value) in ATOMS:
            return set()
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self._kept_alive.append(value)
            return {storage_key(value)}
        memory = _Memory()
        memory.run(value)
        self._kept_alive.append(memory)
        return memory.keys

    def results(self, result: Any) -> Any:
        """Return what the kernel returned with a cell in place of each result."""
        for cell in self._first_keys:
            # A method changes its object though its schema does not say so.
            if cell in self._written or not is_tensor(payload_of(cell._content)):
                self._follow_changes(cell)
        cells = tuple(map(self._cell_of, self._schema.results_in(result)))
        return self._schema.result_from(cells)

    def _follow_changes(self, cell: Cell) -> None:
        """After `set_` or `append`, a cell holds memory that it did not hold before."""
        for key in self._keys_of(payload_of(cell._content)) - self._first_keys[cell]:
            for group in self._groups.get(key, ()):
                cell._groups[0].merge(group)
            self._groups.setdefault(key, dict.fromkeys(cell._groups))

    def _groups_of(self, value: Any) -> dict[Group, None]:
        fresh = {Group(): None}
        found: dict[Group, None] = {}
        for key in self._keys_of(value):
            found |= self._groups.setdefault(key, fresh)
        return found

    def _cell_of(self, value: Any) -> Cell:
        items = value.values() if isinstance(value, DICTS) else value
        is_container = isinstance(value, CONTAINERS)
        held = [item for item in items if type(item) not in ATOMS] if is_container else []
        item_groups = [(item, self._groups_of(item)) for item in held]
        return Cell.in_groups(value, self._groups_of(value), item_groups)
