"""Find the records and arrays that a value needs.

MessagePack writes trees of lists, dicts, numbers and strings by itself, and asks what to put for an
object of any other class. It would not notice a part that occurs twice, and would refuse or change
a few others. Each of those is hidden behind a stand-in, in a copy of the containers around it.

A record costs far more than a small tuple, so many tuples of one length share one, as a batch.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from gc import get_referents
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
from numpy import ndarray
from ormsgpack import Ext

from ivalue import limits
from ivalue.errors import UnsupportedValueError
from ivalue.tensors.bridge import from_torch_constant
from ivalue.tensors.dlpack import transient_array, transient_arrays
from ivalue.tensors.info import HAVE_INFO
from ivalue.values.cells import Cell
from ivalue.values.collector import collector_paused
from ivalue.wire.buffers import Flavor, element_name
from ivalue.wire.forms import Elements, Parts, take_apart
from ivalue.wire.forms.builtin import take_int
from ivalue.wire.header import ARRAY_REFERENCES

NUMBERS = frozenset({NoneType, bool, int, float})
_UNASKED = frozenset({list, dict, str, bytes, bytearray})
"""The classes, other than numbers, that MessagePack writes without asking."""
LONGEST_REPEATED = 1024
"""A longer string is sent once however often it occurs."""
_LEVELS_PER_RECORD = 200
_MANY, _VERY_MANY = 32, 512
_SAMPLING_STEP = 17
"""A prime, so that the sample of a level meets each field of its rows."""
_plain_keys: set[str] = set()
"""Some keys that were found fit to be written in place. Most dicts repeat those of others."""


class Scan:
    """What goes into one message."""

    borrows: ExitStack | None = None
    """Holds the cells that were met, until it is closed."""
    pause: ExitStack | None = None
    """Keeps the collector off for a large value, until it is closed."""
    _is_on_host = True

    def __init__(self, may_batch: bool) -> None:
        self.records: dict[int, list[Any]] = {}
        """By the id of the object that MessagePack will ask about; the root's comes first."""
        self.references: dict[int, Ext | None] = {}
        """What to put for each object that was met, by its id. At first only arrays have one."""
        self.batches: dict[int, dict[int, None]] = {}
        """The ids of the tuples that share a record, by its key in `records`."""
        self.arrays: list[Any] = []
        self.entries: list[Any] = []
        self.sources: list[Any] = []
        self._met: list[Any] = []  # all but plain tensors, outer first; so no id is used again
        self.stand_ins: dict[int, Any] = {}
        """What hides an object from MessagePack, by the id of the object."""
        self._may_batch = may_batch

    def run(self, root: Any) -> None:
        """Go through `root` a level at a time, which leaves the least work for each item."""
        records, references, arrays, met = self.records, self.references, self.arrays, self._met
        torch_tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        apart: dict[int, None] = {}
        level, depth, deepest = [root], 0, limits.current().depth
        while True:
            below: list[Any] = []
            for item in level:
                cls = type(item)
                if cls in NUMBERS:
                    continue
                if cls is str and len(item) <= LONGEST_REPEATED and item.isascii():
                    continue
                if (identity := id(item)) in references:
                    if cls in _UNASKED and not is_short(item):
                        apart[identity] = None
                    continue
                if (cls is ndarray or cls is torch_tensor) and identity not in HAVE_INFO:
                    name = _PLAIN_NAMES[item.dtype]
                    if name and (array := item if cls is ndarray else bare_array(item)) is not None:
                        references[identity] = ARRAY_REFERENCES[len(arrays)]
                        arrays.append(array)
                        self.entries.append((name, array.shape))
                        self.sources.append(item)
                        continue
                references[identity] = None
                met.append(item)
                if cls is list:
                    below += item if len(item) <= _MANY else self._long_list(item)
                elif cls is tuple:
                    records[identity] = ["tuple", *item]
                    below += item
                elif cls is dict and (
                    # The collector lists a dict's keys as well, unless each is exactly a str.
                    len(values := get_referents(item)) == len(item)
                    and (_plain_keys.issuperset(item) or _has_plain_keys(item))
                ):
                    below += values
                elif not (_is_unicode(item) if cls is str else cls is bytes and is_short(item)):
                    below += self._add(item, self.parts_of(item))
            if not below:
                break
            if depth > deepest:
                raise limits.current().exceeded("depth", "the nesting of the value")
            depth += 1
            if not depth % _LEVELS_PER_RECORD:
                apart.update((id(item), None) for item in level if type(item) in (list, dict))
            level = below if len(below) <= _MANY else self._long_level(below)
        if id(root) not in records:
            self.records = {0: ["value", root], **records}
        if not self._is_on_host:
            self.arrays = transient_arrays(arrays)
        if apart or self.stand_ins:
            self._substitute(apart.keys() - self.stand_ins.keys())

    def _long_level(self, items: list[Any]) -> list[Any]:
        """Prepare for a level of many items, and return those that need a look."""
        if NUMBERS.issuperset(map(type, items)):
            return []
        if len(items) > _VERY_MANY and self.pause is None:
            self.pause = ExitStack()
            self.pause.enter_context(collector_paused())
        if tuple not in map(type, items[::_SAMPLING_STEP]):
            return items
        by_length: dict[int, dict[int, Any]] = defaultdict(dict)
        others = []
        for item in items:
            if type(item) is not tuple:
                others.append(item)
            elif (identity := id(item)) not in self.references:
                by_length[len(item)][identity] = item
        for found in by_length.values():
            self._met.append(tuples := tuple(found.values()))
            others += self._batch(tuples) or tuples
        return others

    def _long_list(self, items: list[Any]) -> list[Any]:
        """Return what lies below a list of many items, which may be a batch as it is."""
        # Tuples of one item, nested, would be far more objects than a reader allows for the bytes.
        is_batch = (
            type(items[0]) is tuple
            and len(items[0]) > 1
            and set(map(type, items)) == {tuple}
            and len(set(map(len, items))) == 1
        )
        return (is_batch and self._batch(items)) or items

    def _batch(self, tuples: Sequence[Any]) -> list[Any] | None:
        """Give one record to tuples of one length, if they are many and new. Return its fields."""
        if len(tuples) <= _MANY or not self._may_batch:
            return None
        members = dict.fromkeys(map(id, tuples))
        if len(members) < len(tuples) or not self.references.keys().isdisjoint(members):
            return None
        self.references.update(members)
        parts = Parts("tuples", [len(tuples[0]), list(chain.from_iterable(tuples))])
        fields = self._add(tuples, parts)
        self.batches[id(self.stand_ins.get(id(tuples), tuples))] = members
        return fields

    def record_of(self, item: Any) -> int:
        """Return the key in `records` that gives `item` its reference."""
        if type(item) is int:  # numbers get no look, so wide integers first come up here
            self.records[id(item)] = take_int(item).record()
        return self._batch_of.get(id(item), id(item))

    @cached_property
    def _batch_of(self) -> dict[int, int]:
        return {member: key for key, members in self.batches.items() for member in members}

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
        return parts, transient_array(tensor) if getattr(tensor, "is_cpu", False) else tensor

    def _borrow(self, cell: Cell) -> Parts:
        if self.borrows is None:
            self.borrows, self._groups = ExitStack(), dict[object, int]()
        content = self.borrows.enter_context(cell.borrow_content())
        groups = [self._groups.setdefault(g.root(), len(self._groups)) for g in cell._groups]
        return Parts("cell", [content, *groups])

    def _add(self, item: Any, parts: Parts | tuple[Elements, Any]) -> list[Any]:
        """Give `item` a record or a place among the arrays, and return what that holds."""
        if not isinstance(parts, Parts):
            self.references[id(item)] = ARRAY_REFERENCES[len(self.arrays)]
            elements, array = parts
            self.arrays.append(array)
            self.entries.append((_name_of(elements.flavor, array.dtype), tuple(array.shape)))
            self.sources.append(elements.tensor)
            self._is_on_host &= isinstance(array, ndarray)
            return []
        if parts.tag == "ivalue":
            # A reader checks its type on a budget by the byte, which batches leave too small.
            if self.batches:
                raise UnsupportedValueError("a box cannot be sent beside batches of tuples")
            self._may_batch = False
        asked = self.stand_ins.setdefault(id(item), object()) if type(item) in _UNASKED else item
        record = self.records[id(asked)] = parts.record()
        return record[1:]

    def _substitute(self, apart: set[int]) -> None:
        """Give a record to each plain object in `apart`, and put all stand-ins in their places."""
        stand_ins = self.stand_ins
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


def is_short(item: Any) -> bool:
    return type(item) in (str, bytes) and len(item) <= LONGEST_REPEATED


def _has_plain_keys(mapping: dict[str, Any]) -> bool:
    """Whether MessagePack can write the keys in place. If so, a few are remembered."""
    for key in mapping:
        if len(key) > LONGEST_REPEATED or not (key.isascii() or _is_unicode(key)):
            return False
    if len(mapping) <= _MANY:
        if len(_plain_keys) > _VERY_MANY:
            _plain_keys.clear()
        _plain_keys.update(mapping)
    return True


@lru_cache(maxsize=256, typed=True)
def _name_of(flavor: Flavor, host_dtype: Any) -> Any:
    """Return the name of the elements of a NumPy or torch dtype, if the array table has one."""
    if isinstance(host_dtype, np.dtype):
        return element_name(flavor, host_dtype)
    dtype = from_torch_constant(host_dtype)
    return None if dtype.category == "quantized" else element_name(flavor, dtype.numpy)


class _PlainNames(dict[Any, Any]):
    """The names of the elements of tensors, by dtype. Only a few dozen dtypes have one to keep."""

    def __missing__(self, dtype: Any) -> Any:
        name = _name_of("numpy" if isinstance(dtype, np.dtype) else "torch", dtype)
        return name and self.setdefault(dtype, name)


_PLAIN_NAMES = _PlainNames()


def is_bare(tensor: Any) -> bool:
    """Whether a torch tensor is on the CPU and carries no facts of its own."""
    return not (tensor.requires_grad or tensor.__dict__ or not tensor.is_cpu)


def bare_array(tensor: Any) -> Any:
    """Return the array of a torch tensor, or None if the tensor is more than its elements."""
    if not is_bare(tensor):
        return None
    try:
        return transient_array(tensor)
    except (TypeError, RuntimeError, BufferError):  # it is sparse, nested or freed
        return None
