"""Turn a value into the records and arrays of a message.

MessagePack writes a tree of plain data by itself, given a reference for each tuple and tensor in
it. Anything else is first taken apart, by the walker, into records that are such trees.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, lru_cache
from operator import attrgetter
from types import NoneType
from typing import Any, TypeVar

import numpy as np
import ormsgpack

from ivalue import limits
from ivalue.errors import Attribute
from ivalue.tensors.bridge import Array, from_torch_constant, host_arrays, to_numpy
from ivalue.tensors.info import _table
from ivalue.values.cells import Cell
from ivalue.values.walker import SAME_PLACE, Visit, Walker
from ivalue.wire.buffers import element_name, write_buffers
from ivalue.wire.forms import Elements, Parts, take_apart
from ivalue.wire.forms.builtin import is_unicode
from ivalue.wire.header import ARRAY_REFERENCE, RECORD_REFERENCE, Frame, write_header

R = TypeVar("R")

_EXACT_CLASSES_ONLY = (
    ormsgpack.OPT_PASSTHROUGH_BIG_INT
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_NUMBERS = frozenset({NoneType, bool, int, float})
_NATIVE_INTEGERS = range(-(2**63), 2**64)
_DEEPEST_TREE = 64
# A longer string is sent once however often it occurs.
_LONGEST_INLINE = 1024


@lru_cache(maxsize=4096)
def _array_reference(number: int) -> ormsgpack.Ext:
    return ormsgpack.Ext(ARRAY_REFERENCE, number.to_bytes(4))


@lru_cache(maxsize=4096)
def _record_reference(number: int) -> ormsgpack.Ext:
    return ormsgpack.Ext(RECORD_REFERENCE, number.to_bytes(4))


def with_frames(value: Any, use: Callable[[list[Frame]], R]) -> R:
    """Return `use(frames of value)`. The cells in `value` are borrowed until it returns."""
    frames = _tree_frames(value)
    if frames is not None:
        return use(frames)
    with ExitStack() as borrows:
        return use(_Disassembly(borrows).frames(value))


def _frames(records: list[bytes], arrays: list[Array], names: list[Any]) -> list[Frame]:
    buffers, tables = write_buffers(arrays, names)
    return [write_header([*tables, records]), *buffers]


def _survey(root: Any) -> tuple[dict[int, Any], list[tuple[Any, ...]]] | None:
    """Return the tensors, by id, and the tuples of a plain tree; None if `root` is anything else.

    MessagePack would not notice a part that occurs twice, and would write a bytearray as bytes.
    """
    torch_tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    tensors, tuples = {}, []
    keys: set[Any] = set()
    seen = set()
    level = [root]
    for _ in range(min(limits.current().depth, _DEEPEST_TREE)):
        below: list[Any] = []
        for item in level:
            cls = type(item)
            if cls in _NUMBERS or ((cls is str or cls is bytes) and len(item) <= _LONGEST_INLINE):
                continue
            identity = id(item)
            if cls is np.ndarray or cls is torch_tensor:
                tensors[identity] = item
                continue
            if identity in seen:
                return None
            seen.add(identity)
            if cls is dict:
                keys.update(item)
                below += item.values()
            elif cls is list:
                below += item
            elif cls is tuple:
                below += item
                tuples.append(item)
            elif cls is not str:
                return None
        if _NUMBERS.issuperset(map(type, below)):
            for key in keys:
                if type(key) is not str or len(key) > _LONGEST_INLINE:
                    return None
            return tensors, tuples
        level = below
    return None


@cache
def _viewer(torch_dtype: Any) -> Callable[[Any], Array] | None:
    """Return what views a dense CPU tensor as an array, and raises for any other."""
    dtype = from_torch_constant(torch_dtype)
    if dtype.category == "quantized":
        return None
    return sys.modules["torch"].Tensor.numpy if hasattr(np, dtype.name) else to_numpy


def _plain_arrays(tensors: Iterable[Any]) -> tuple[list[Array], list[str]] | None:
    """Return each tensor's array and element name; None if one is more than its elements."""
    arrays, names = [], []
    for tensor in tensors:
        if type(tensor) is np.ndarray:
            array, name = tensor, element_name("numpy", tensor.dtype)
        else:
            view = _viewer(tensor.dtype)
            if view is None or tensor.requires_grad or not tensor.is_cpu or tensor.__dict__:
                return None
            try:
                array = view(tensor)
            except (TypeError, RuntimeError):  # it is sparse, nested, or lazily conjugated
                return None
            name = element_name("torch", array.dtype)
        if name is None:
            return None
        arrays.append(array)
        names.append(name)
    return arrays, names


def _tree_frames(root: Any) -> list[Frame] | None:
    """Return the frames of a plain tree, or None if `root` has to be taken apart."""
    if (found := _survey(root)) is None:
        return None
    tensors, tuples = found
    if not _table.keys().isdisjoint(tensors) or (plain := _plain_arrays(tensors.values())) is None:
        return None
    references = dict(zip(tensors, map(_array_reference, range(len(tensors))), strict=True))

    def refer(item: object) -> ormsgpack.Ext:
        return references[id(item)]

    records: list[bytes] = []
    try:
        for items in reversed(tuples):
            references[id(items)] = _record_reference(len(records))
            records.append(ormsgpack.packb(["tuple", *items], refer, _EXACT_CLASSES_ONLY))
        if type(root) is not tuple:
            records.append(ormsgpack.packb(["value", root], refer, _EXACT_CLASSES_ONLY))
    except ormsgpack.MsgpackEncodeError:  # an integer is too wide, or a string is not Unicode
        return None
    return _frames(records, *plain)


def _is_inline(item: Any) -> bool:
    cls = type(item)
    if cls is str:
        return len(item) <= _LONGEST_INLINE and (item.isascii() or is_unicode(item))
    if cls is int:
        return item in _NATIVE_INTEGERS
    return cls in _NUMBERS or (cls is bytes and len(item) <= _LONGEST_INLINE)


class _Disassembly(Walker[ormsgpack.Ext]):
    """Gives each object in a value a record, after those of its parts, or a place as an array."""

    def __init__(self, borrows: ExitStack) -> None:
        super().__init__()
        self._borrows = borrows
        self._records: list[bytes] = []
        self._elements: list[Elements] = []
        self._groups: dict[object, int] = {}

    def frames(self, root: Any) -> list[Frame]:
        if _is_inline(root):
            self._record(["value", root])
        else:
            self._record(["value", self.run(root)])
        arrays = host_arrays(list(map(attrgetter("tensor"), self._elements)))
        pairs = zip(self._elements, arrays, strict=True)
        names = [element_name(elements.flavor, array.dtype) for elements, array in pairs]
        return _frames(self._records, arrays, names)

    def _record(self, fields: list[Any]) -> ormsgpack.Ext:
        self._records.append(ormsgpack.packb(fields))
        return _record_reference(len(self._records) - 1)

    def _take_cell(self, cell: Cell) -> Parts:
        content = self._borrows.enter_context(cell.borrow_content())
        groups = [self._groups.setdefault(g.root(), len(self._groups)) for g in cell._groups]
        return Parts("cell", [content, *groups])

    def visit(self, node: Any) -> Visit[ormsgpack.Ext]:
        parts = self._take_cell(node) if isinstance(node, Cell) else take_apart(node)
        if isinstance(parts, Elements):
            self._elements.append(parts)
            return _array_reference(len(self._elements) - 1)
        record: list[Any] = [parts.tag]
        for field in parts.fields:
            record.append(field if _is_inline(field) else (yield SAME_PLACE, field))
        for key, item in parts.items:
            record.append(item if _is_inline(item) else (yield key, item))
        for key, item in parts.entries:
            sent = str(key) if type(key) is Attribute else key
            record.append(sent if _is_inline(sent) else (yield key, sent))
            record.append(item if _is_inline(item) else (yield key, item))
        return self._record(record)
