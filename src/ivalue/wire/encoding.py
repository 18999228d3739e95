"""Turn a value into the records and arrays of a message.

MessagePack writes a tree of plain data by itself, given a reference for each tuple, state dict and
tensor in it. Anything else is first taken apart, by the walker, into records that are such trees.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from itertools import chain
from types import NoneType
from typing import Any, TypeVar

import numpy as np
import ormsgpack
from numpy import ndarray
from ormsgpack import packb

from ivalue import limits
from ivalue.errors import Attribute
from ivalue.tensors.bridge import Array, from_torch_constant, loaded_torch
from ivalue.tensors.info import HAVE_INFO
from ivalue.tensors.peeking import peek, peek_all
from ivalue.values.cells import Cell
from ivalue.values.walker import SAME_PLACE, Visit, Walker
from ivalue.wire.buffers import element_name, write_frames
from ivalue.wire.forms import Elements, Parts, take_apart
from ivalue.wire.forms.builtin import is_unicode
from ivalue.wire.header import ARRAY_REFERENCE, RECORD_REFERENCE, Frame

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
_STRINGS = frozenset({str, bytes})
_VISIT = object()
_NATIVE_INTEGERS = range(-(2**63), 2**64)
# A longer string is sent once however often it occurs.
_LONGEST_INLINE = 1024


@lru_cache(maxsize=4096)
def _array_reference(number: int) -> ormsgpack.Ext:
    return ormsgpack.Ext(ARRAY_REFERENCE, number.to_bytes(4))


@lru_cache(maxsize=4096)
def _record_reference(number: int) -> ormsgpack.Ext:
    return ormsgpack.Ext(RECORD_REFERENCE, number.to_bytes(4))


def with_frames(value: Any, use: Callable[[list[Frame]], R], loose: bool = False) -> R:
    """Return `use(frames of value)`. The cells in `value` are borrowed until it returns.

    Unless they are `loose`, the frames must be used in order and must not outlive the call.
    """
    frames = _tree_frames(value, loose)
    if frames is not None:
        return use(frames)
    with ExitStack() as borrows:
        return use(_Disassembly(borrows).frames(value, loose))


def _survey(root: Any, tensors: list[Any], records: list[Any]) -> dict[int, Any] | None:
    """Collect the tensors of a plain tree, and return their references by id.

    Each tuple and state dict goes into `records`, as its id and its record, outer ones first.
    Return None for anything else. MessagePack itself would not notice a part that occurs twice,
    and would write a bytearray as bytes.
    """
    torch_tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    seen: dict[int, Any] = {}
    keys: set[Any] = set()
    level, levels_left = [root], limits.current().depth
    while level:
        below: list[Any] = []
        for item in level:
            cls = type(item)
            if cls in _NUMBERS or (cls in _STRINGS and len(item) <= _LONGEST_INLINE):
                continue
            identity = id(item)
            if cls is ndarray or cls is torch_tensor:
                if identity not in seen:
                    seen[identity] = _array_reference(len(tensors))
                    tensors.append(item)
                continue
            if identity in seen or not levels_left:
                return None
            seen[identity] = None
            if cls is dict:
                keys.update(item)
                below += item.values()
            elif cls is list:
                below += item
            elif cls is tuple:
                below += item
                records.append((identity, ["tuple", *item]))
            elif cls is OrderedDict and vars(item).keys() <= {"_metadata"}:
                fields = [vars(item) or None, *chain.from_iterable(item.items())]
                below += fields
                records.append((identity, ["ordered_dict", *fields]))
            elif cls is not str:
                return None
        level = [] if len(below) > 16 and _NUMBERS.issuperset(map(type, below)) else below
        levels_left -= 1
    for key in keys:
        if type(key) is not str or len(key) > _LONGEST_INLINE:
            return None
    return seen


@lru_cache(maxsize=256, typed=True)
def _plain_name(host_dtype: Any) -> str | None:
    """Return the name of the elements of a NumPy or torch dtype, if the array table has one."""
    if isinstance(host_dtype, np.dtype):
        return element_name("numpy", host_dtype)
    dtype = from_torch_constant(host_dtype)
    return None if dtype.category == "quantized" else element_name("torch", dtype.numpy)


def _as_arrays(tensors: list[Any]) -> tuple[list[Array], list[str]] | None:
    """Return each tensor's array and element name; None if one is more than its elements."""
    arrays, names = [], []
    dtype = name = None
    for tensor in tensors:
        if tensor.dtype is not dtype:  # neighbours mostly have one dtype
            dtype = tensor.dtype
            name = _plain_name(dtype)
        if name is None or id(tensor) in HAVE_INFO:
            return None
        if type(tensor) is not ndarray:
            if tensor.requires_grad or tensor.__dict__ or not tensor.is_cpu:
                return None
            try:
                tensor = peek(tensor)
            except (TypeError, RuntimeError, BufferError):  # it is sparse, nested or freed
                return None
        arrays.append(tensor)
        names.append(name)
    return arrays, names


def _tree_frames(root: Any, loose: bool) -> list[Frame] | None:
    """Return the frames of a plain tree, or None if `root` has to be taken apart."""
    tensors: list[Any] = []
    pending: list[Any] = []
    references = _survey(root, tensors, pending)
    if references is None or (plain := _as_arrays(tensors)) is None:
        return None

    def refer(item: object) -> Any:
        return references[id(item)]

    records: list[bytes] = []
    try:
        for identity, record in reversed(pending):
            references[identity] = _record_reference(len(records))
            records.append(packb(record, refer, _EXACT_CLASSES_ONLY))
        if type(root) is not tuple:
            records.append(packb(["value", root], refer, _EXACT_CLASSES_ONLY))
    except TypeError:  # it nests too deeply, an integer is too wide, or a string is not Unicode
        return None
    return write_frames(*plain, tensors, records, loose)


class _Disassembly(Walker[ormsgpack.Ext]):
    """Gives each object in a value a record, after those of its parts, or a place as an array."""

    def __init__(self, borrows: ExitStack) -> None:
        super().__init__()
        self._borrows = borrows
        self._records: list[bytes] = []
        self._elements: list[Elements] = []
        self._arrays: list[Any] = []
        self._groups: dict[object, int] = {}
        self._tensor_classes = ndarray, getattr(loaded_torch(), "Tensor", None)
        self._plain_tensors: dict[int, ormsgpack.Ext] = {}

    def frames(self, root: Any, loose: bool) -> list[Frame]:
        field = self._field(root)
        self._records.append(packb(["value", self.run(root) if field is _VISIT else field]))
        arrays = peek_all(self._arrays)
        pairs = zip(self._elements, arrays, strict=True)
        names = [element_name(elements.flavor, array.dtype) for elements, array in pairs]
        sources = [elements.tensor for elements in self._elements]
        return write_frames(arrays, names, sources, self._records, loose)

    def _field(self, item: Any) -> Any:
        """Return what stands for `item` in a record, or `_VISIT` if it has to be taken apart."""
        cls = type(item)
        if cls is str:
            fits = len(item) <= _LONGEST_INLINE and (item.isascii() or is_unicode(item))
        elif cls in self._tensor_classes:
            return self._plain_tensor(item)
        elif cls is int:
            fits = item in _NATIVE_INTEGERS
        else:
            fits = cls in _NUMBERS or (cls is bytes and len(item) <= _LONGEST_INLINE)
        return item if fits else _VISIT

    def _plain_tensor(self, tensor: Any) -> Any:
        if id(tensor) not in self._plain_tensors:
            if (plain := _as_arrays([tensor])) is None:
                return _VISIT
            elements = Elements(tensor, "numpy" if type(tensor) is ndarray else "torch")
            self._plain_tensors[id(tensor)] = self._array(elements, plain[0][0])
        return self._plain_tensors[id(tensor)]

    def _array(self, elements: Elements, array: Any) -> ormsgpack.Ext:
        self._elements.append(elements)
        self._arrays.append(array)
        return _array_reference(len(self._elements) - 1)

    def _take_cell(self, cell: Cell) -> Parts:
        content = self._borrows.enter_context(cell.borrow_content())
        groups = [self._groups.setdefault(g.root(), len(self._groups)) for g in cell._groups]
        return Parts("cell", [content, *groups])

    def visit(self, node: Any) -> Visit[ormsgpack.Ext]:
        parts = self._take_cell(node) if isinstance(node, Cell) else take_apart(node)
        if isinstance(parts, Elements):
            # Here a failure has a path. Tensors on a GPU wait, to be copied with their aliases.
            is_cpu = getattr(parts.tensor, "is_cpu", False)
            return self._array(parts, peek(parts.tensor) if is_cpu else parts.tensor)
        record: list[Any] = [parts.tag]
        for key, item in _in_order(parts):
            field = self._field(item)
            record.append((yield key, item) if field is _VISIT else field)
        self._records.append(packb(record))
        return _record_reference(len(self._records) - 1)


def _in_order(parts: Parts) -> Iterator[tuple[object, Any]]:
    """Yield each field of a record, with the key that names it in a path."""
    for field in parts.fields:
        yield SAME_PLACE, field
    yield from parts.items
    for key, item in parts.entries:
        yield key, str(key) if type(key) is Attribute else key
        yield key, item
