"""Find the records and arrays that a value needs.

MessagePack writes trees of lists, dicts, numbers and strings by itself, and asks what to put for an
object of any other class. It would not notice a part that occurs twice, and would refuse or change
a few others. Each of those is hidden behind a stand-in, in a copy of the containers around it.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import lru_cache
from gc import get_referents
from types import NoneType
from typing import Any

import numpy as np
from numpy import ndarray
from ormsgpack import Ext

from ivalue import limits
from ivalue.tensors.bridge import from_torch_constant
from ivalue.tensors.info import HAVE_INFO
from ivalue.tensors.peeking import peek, peek_all
from ivalue.values.cells import Cell
from ivalue.values.collector import collector_paused
from ivalue.wire.buffers import Flavor, element_name
from ivalue.wire.forms import Elements, Parts, take_apart
from ivalue.wire.header import ARRAY_REFERENCES

_NUMBERS = frozenset({NoneType, bool, int, float})
_UNASKED = frozenset({list, dict, str, bytes, bytearray})
"""The classes, other than numbers, that MessagePack writes without asking."""
_LONGEST_REPEATED = 1024
"""A longer string is sent once however often it occurs."""
_LEVELS_PER_RECORD = 200
_MANY, _VERY_MANY = 32, 512


class Survey:
    """What goes into one message."""

    borrows: ExitStack | None = None
    """Holds the cells that were met, until it is closed."""
    pause: ExitStack | None = None
    """Keeps the collector off for a large value, until it is closed."""
    _is_on_host = True

    def __init__(self) -> None:
        self.records: dict[int, list[Any]] = {}
        """By the id of the object that MessagePack will ask about; the root's comes first."""
        self.references: dict[int, Ext | None] = {}
        """What to put for each object that was met, by its id. At first only arrays have one."""
        self.arrays: list[Any] = []
        self.names: list[str] = []
        self.sources: list[Any] = []
        self._met: list[Any] = []  # all but plain tensors, outer first; so no id is used again
        self._stand_ins: dict[int, Any] = {}

    def run(self, root: Any) -> None:
        """Go through `root` a level at a time, which leaves the least work for each item."""
        records, references, arrays, met = self.records, self.references, self.arrays, self._met
        torch_tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        apart: set[int] = set()
        plain_keys: set[str] = set()
        dtype = name = None
        level, depth, deepest = [root], 0, limits.current().depth
        while level:
            below: list[Any] = []
            for item in level:
                cls = type(item)
                if cls in _NUMBERS:
                    continue
                if cls is str and len(item) <= _LONGEST_REPEATED and item.isascii():
                    continue
                if (identity := id(item)) in references:
                    if cls in _UNASKED and not _is_short(item):
                        apart.add(identity)
                    continue
                if (cls is ndarray or cls is torch_tensor) and identity not in HAVE_INFO:
                    if item.dtype is not dtype:  # neighbours mostly have one dtype
                        name = _plain_name(dtype := item.dtype)
                    if name and (array := item if cls is ndarray else _bare(item)) is not None:
                        references[identity] = ARRAY_REFERENCES[len(arrays)]
                        arrays.append(array)
                        self.names.append(name)
                        self.sources.append(item)
                        continue
                references[identity] = None
                met.append(item)
                if cls is list:
                    below += item
                elif cls is dict and (
                    # The collector lists a dict's keys as well, unless each is exactly a str.
                    len(values := get_referents(item)) == len(item)
                    and (plain_keys.issuperset(item) or _has_plain_keys(item, plain_keys))
                ):
                    below += values
                elif cls is tuple:
                    records[identity] = ["tuple", *item]
                    below += item
                elif not (_is_unicode(item) if cls is str else cls is bytes and _is_short(item)):
                    below += self._add(item)
            if depth > deepest and below:
                raise limits.current().exceeded("depth", "the nesting of the value")
            depth += 1
            if not depth % _LEVELS_PER_RECORD:
                apart.update(id(item) for item in level if type(item) in (list, dict))
            level = below if len(below) <= _MANY else self._long_level(below)
        if id(root) not in records:
            self.records = {0: ["value", root], **records}
        if not self._is_on_host:
            self.arrays = peek_all(arrays)
        if apart or self._stand_ins:
            self._substitute(apart - self._stand_ins.keys())

    def _long_level(self, items: list[Any]) -> list[Any]:
        """Prepare for a level of many items, and return those that need a look."""
        if _NUMBERS.issuperset(map(type, items)):
            return []
        if len(items) > _VERY_MANY and self.pause is None:
            self.pause = ExitStack()
            self.pause.enter_context(collector_paused())
        return items

    def parts_of(self, item: Any) -> Parts | tuple[Elements, Any]:
        """Take any object apart, or raise the error that says why it cannot be sent.

        Elements come with their array. On a GPU they wait, to be copied with their aliases.
        """
        if isinstance(item, Cell):
            return self._borrow(item)
        parts = take_apart(item)
        if isinstance(parts, Parts):
            return parts
        tensor = parts.tensor
        return parts, peek(tensor) if getattr(tensor, "is_cpu", False) else tensor

    def _borrow(self, cell: Cell) -> Parts:
        if self.borrows is None:
            self.borrows, self._groups = ExitStack(), dict[object, int]()
        content = self.borrows.enter_context(cell.borrow_content())
        groups = [self._groups.setdefault(g.root(), len(self._groups)) for g in cell._groups]
        return Parts("cell", [content, *groups])

    def _add(self, item: Any) -> list[Any]:
        """Give `item` a record or a place among the arrays, and return what that holds."""
        parts = self.parts_of(item)
        if not isinstance(parts, Parts):
            self.references[id(item)] = ARRAY_REFERENCES[len(self.arrays)]
            elements, array = parts
            self.arrays.append(array)
            self.names.append(_name_of(elements.flavor, array.dtype))
            self.sources.append(elements.tensor)
            self._is_on_host &= isinstance(array, ndarray)
            return []
        asked = self._stand_ins.setdefault(id(item), object()) if type(item) in _UNASKED else item
        record = self.records[id(asked)] = parts.record()
        return record[1:]

    def _substitute(self, apart: set[int]) -> None:
        """Give a record to each plain object in `apart`, and put all stand-ins in their places."""
        stand_ins = self._stand_ins
        stand_ins.update((identity, object()) for identity in apart)
        added = []
        for item in reversed(self._met):
            if (identity := id(item)) in apart:
                added.append((id(stand_ins[identity]), ["value", _with(stand_ins, item)]))
            elif identity not in stand_ins and (copy := _with(stand_ins, item)) is not item:
                stand_ins[identity] = copy
        self.records = {key: _with(stand_ins, record) for key, record in self.records.items()}
        self.records.update(reversed(added))


def _with(stand_ins: dict[int, Any], item: Any) -> Any:
    """Return `item`, or if it is a list or dict that holds hidden objects, a copy without them."""
    if type(item) is list and not stand_ins.keys().isdisjoint(map(id, item)):
        return [stand_ins.get(id(part), part) for part in item]
    if type(item) is dict and not stand_ins.keys().isdisjoint(map(id, item.values())):
        return {key: stand_ins.get(id(part), part) for key, part in item.items()}
    return item


def _is_unicode(text: str) -> bool:
    """Whether `text` has no lone surrogate, so that MessagePack can hold it."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _is_short(item: Any) -> bool:
    return type(item) in (str, bytes) and len(item) <= _LONGEST_REPEATED


def _has_plain_keys(mapping: dict[str, Any], known: set[str]) -> bool:
    """Whether MessagePack can write the keys in place. If so, a few become `known`."""
    for key in mapping:
        if len(key) > _LONGEST_REPEATED or not (key.isascii() or _is_unicode(key)):
            return False
    if len(mapping) <= _MANY:
        known.update(mapping)
    return True


@lru_cache(maxsize=256, typed=True)
def _name_of(flavor: Flavor, host_dtype: Any) -> Any:
    """Return the name of the elements of a NumPy or torch dtype, if the array table has one."""
    if isinstance(host_dtype, np.dtype):
        return element_name(flavor, host_dtype)
    dtype = from_torch_constant(host_dtype)
    return None if dtype.category == "quantized" else element_name(flavor, dtype.numpy)


@lru_cache(maxsize=256, typed=True)
def _plain_name(host_dtype: Any) -> Any:
    return _name_of("numpy" if isinstance(host_dtype, np.dtype) else "torch", host_dtype)


def _bare(tensor: Any) -> Any:
    """Return the array of a torch tensor, or None if the tensor is more than its elements."""
    if tensor.requires_grad or tensor.__dict__ or not tensor.is_cpu:
        return None
    try:
        return peek(tensor)
    except (TypeError, RuntimeError, BufferError):  # it is sparse, nested or freed
        return None
