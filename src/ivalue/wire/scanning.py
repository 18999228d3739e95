"""Find the records and arrays that a value needs.

MessagePack writes trees of lists, dicts, numbers and strings by itself, and asks what to put for an
object of any other class. It would not notice a part that occurs twice, and would refuse or change
a few others. Each of those is hidden behind a stand-in, in a copy of the containers around it.

The scan takes one level of nesting at a time. A wide level is cut into runs of one class, each of
which is checked by a few calls that loop in C. A record costs far more than a small tuple, so many
tuples of one length share one, as a batch.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, reduce
from gc import get_referents
from itertools import chain, repeat
from operator import countOf, iadd
from types import NoneType
from typing import Any, TypeAlias

from numpy import ndarray
from ormsgpack import Ext

from ivalue import limits
from ivalue.errors import UnsupportedValueError
from ivalue.tensors.dlpack import transient_array, transient_arrays
from ivalue.values.cells import Cell
from ivalue.values.collector import collector_paused
from ivalue.wire.array_writing import ArrayTable, Elements, element_name, plain_classes
from ivalue.wire.forms import Parts, take_apart
from ivalue.wire.forms.builtin import take_int
from ivalue.wire.header import ARRAY_REFERENCES

NUMBERS = frozenset({NoneType, bool, int, float})
_NATIVE = frozenset({list, dict, str, bytes, bytearray})
"""The classes, other than numbers, that MessagePack writes by itself."""
LONGEST_REPEATED = 1024
"""A longer string is sent once however often it occurs."""
_LEVELS_PER_RECORD = 200
_MANY, _VERY_MANY = 32, 160
"""The least sizes of a run that is quicker than a loop: of containers, and of any items."""
_SAMPLING_STEP = 17
"""A prime, so that a sample of a level does not always hit the same field of its rows."""
_MOST_KEYS_KEPT = 512
_plain_keys: set[str] = set()
"""A cache of keys that passed `_are_plain_keys`. Most dicts repeat the keys of others."""
_HELD_ONCE = sum(map(sys.getrefcount, [[]])) + 1
"""The reference count of an item of a run, if besides the run only one container holds it."""
_Run: TypeAlias = tuple[list[Any], list[Any] | None]
"""Many items of one level, in a list that the scan may change; and the list that it copies."""


class Scan:
    """What goes into one message."""

    borrows: ExitStack | None = None
    """Holds the cells that were met, until it is closed."""
    is_wide = False
    """Whether some level had so many items that it was taken in runs."""
    _pause: ExitStack | None = None
    _must_index = False
    """Whether an object was taken apart after a run was left out of `references`."""
    _outer = 0
    """How many objects at the start of `_met` may hold one that has a stand-in."""

    def __init__(self, may_batch: bool) -> None:
        self.records: dict[int, list[Any]] = {}
        """By the id of the object that MessagePack will ask about; the root's comes first."""
        self.references: dict[int, Ext | None] = {}
        """What to put for each object that was met, by its id. At first only arrays have one."""
        self.batches: dict[int, Sequence[Any]] = {}
        """The tuples that share a record, by its key in `records`."""
        self.table = ArrayTable()
        self.stand_ins: dict[int, Any] = {}
        """What hides an object from MessagePack, by the id of the object."""
        self._met: list[Any] = []  # all but plain tensors, outer first; so no id is used again
        self._apart: dict[int, None] = {}  # the ids of plain objects that need a record
        self._unindexed: list[list[Any]] = []  # runs whose ids are not in `references`
        self._runs: list[_Run] = []  # of the next level
        self._below: list[Any] = []  # the other items of the next level
        self._on_devices: list[tuple[Any, Elements]] = []
        self._may_batch = may_batch

    def run(self, root: Any) -> None:
        """Go through `root` a level at a time, which leaves the least work for each item."""
        references, met = self.references, self._met
        tensor_classes = plain_classes()
        level, depth, deepest = [root], 0, limits.current().depth
        while True:
            below = self._below = []
            tensors, has_numbers = [], False
            if self._runs:
                level += self._take_runs()
            for item in level:
                cls = type(item)
                if cls in NUMBERS:
                    continue
                if cls is str and len(item) <= LONGEST_REPEATED and item.isascii():
                    continue
                if (identity := id(item)) in references:
                    if cls in _NATIVE and (identity in self.stand_ins or not is_short(item)):
                        self._set_apart([identity])
                    continue
                references[identity] = None
                if cls in tensor_classes:
                    tensors.append(item)
                    continue
                met.append(item)
                if cls is list:
                    if item and type(item[0]) in NUMBERS and NUMBERS.issuperset(map(type, item)):
                        has_numbers = True
                    elif len(item) > _MANY and (len(item) > _VERY_MANY or type(item[0]) is tuple):
                        self._runs.append((item.copy(), item))
                    else:
                        below += item
                elif cls is tuple:
                    self.records[identity] = ["tuple", *item]
                    below += item
                elif cls is dict and (
                    # `get_referents` lists only the values if each key is exactly a str.
                    len(values := get_referents(item)) == len(item)
                    and (_plain_keys.issuperset(item) or _are_plain_keys(item))
                ):
                    below += values
                elif not (_is_unicode(item) if cls is str else cls is bytes and is_short(item)):
                    below += self._add(item, self.parts_of(item))
            if tensors:
                self._add_tensors(tensors)
            if self._must_index:
                self._index_runs()
            if not (below or self._runs or has_numbers):
                break
            if depth > deepest:
                raise limits.current().exceeded("depth", "the nesting of the value")
            depth += 1
            level = below
            if len(below) > _MANY and (
                len(below) > _VERY_MANY or countOf(map(type, below[::_SAMPLING_STEP]), tuple) > 1
            ):
                self._runs.append((below, None))
                level = []
            if not depth % _LEVELS_PER_RECORD:
                items = chain(level, *(run[0] for run in self._runs))
                self._apart.update((id(x), None) for x in items if type(x) in (list, dict))
                self._outer = sys.maxsize
        if id(root) not in self.records:
            self.records = {0: ["value", root], **self.records}
        if self._on_devices:  # together, so that their aliases still overlap
            arrays = transient_arrays([elements.tensor for _, elements in self._on_devices])
            for (item, elements), array in zip(self._on_devices, arrays, strict=True):
                self._add_array(item, elements, array)
        if self._apart or self.stand_ins:
            self._substitute(self._apart.keys() - self.stand_ins.keys())

    def _take_runs(self) -> list[Any]:
        """Deal with the runs of this level, and return the items to scan one by one."""
        runs, self._runs, self.is_wide = self._runs, [], True
        if self._pause is None and len(runs[0][0]) > _VERY_MANY:
            self._pause = ExitStack()
            self._pause.enter_context(collector_paused())
        left: list[Any] = []
        for run, whole in runs:
            groups = _grouped(type, run)
            if len(groups) > 1:
                run.clear()  # or it would raise the reference count of each item
            for cls, items in groups.items():
                if cls in NUMBERS or (cls is str and _are_short_unicode(items)):
                    continue
                if len(items) > _MANY and cls in (dict, list, tuple):
                    refused = self._open_all(self._first_met(items), whole)
                    for item in refused:  # which are to be met again
                        self.references.pop(id(item), None)
                    left += refused
                elif cls in plain_classes():
                    self._add_tensors(self._first_met(items))
                else:
                    left += items
        return left

    def _first_met(self, items: list[Any]) -> list[Any]:
        """Note a run of containers or tensors as met, and return it without those met before."""
        repeated: set[int] = set()
        is_native = type(items[0]) in _NATIVE
        # An item with one holder cannot occur twice, so its id need not be recorded.
        if sum(map(sys.getrefcount, items)) == _HELD_ONCE * len(items):
            self._unindexed.append(items)
        else:
            new = dict(zip(map(id, items), items, strict=True))
            repeated = new.keys() & self.references.keys()
            for identity in repeated:
                del new[identity]
            self.references.update(zip(new, repeat(None)))
            if len(new) < len(items):
                if is_native:
                    repeated.update(key for key, n in Counter(map(id, items)).items() if n > 1)
                items = [*new.values()]
        if is_native:
            self._met += items
            if repeated:
                self._set_apart(repeated)
        return items

    def _index_runs(self) -> None:
        """Enter the ids that `_first_met` left out.

        An object may give the items of a container that was met already, such as its `__dict__`.
        Those occur twice, though only that container holds them.
        """
        identities = map(id, chain.from_iterable(self._unindexed))
        self.references.update(dict.fromkeys({*identities}.difference(self.references)))
        self._unindexed, self._must_index = [], False

    def _add_tensors(self, tensors: list[Any]) -> None:
        """Give a place among the arrays, or else a record, to new tensors of `plain_classes`."""
        owners, references = self.table.owners, self.references
        first = len(owners)
        others = self.table.add_plain(tensors)
        for at in range(first, len(owners)):
            references[id(owners[at])] = ARRAY_REFERENCES[at]
        for tensor in others:
            self._below += self._add(tensor, self.parts_of(tensor))

    def _set_apart(self, identities: Iterable[int]) -> None:
        """Give records of their own to plain objects that were met."""
        self._apart.update(dict.fromkeys(identities))
        self._outer = max(self._outer, len(self._met))

    def _open_all(self, containers: list[Any], whole: list[Any] | None) -> list[Any]:
        """Put the items of new containers of one class on the next level, or return them."""
        if len(containers) <= _MANY:
            return containers
        if (cls := type(containers[0])) is tuple:
            return self._batch(containers, whole)
        if cls is dict:
            items = get_referents(*containers)
            are_keys_str = len(items) == sum(map(len, containers))
            if not (are_keys_str and _are_plain_keys(set().union(*containers))):
                return containers
        elif len(containers[0]) > _MANY:  # a long list is as quick by itself, and may be a batch
            return containers
        else:
            items = reduce(iadd, containers, [])
        self._add_columns(items, len(containers))
        return []

    def _add_columns(self, items: list[Any], rows: int) -> None:
        """Add the items of so many `rows` to the next level, by column if that is possible.

        A column mostly has one class, which is quickest to check. The result is the same anyway.
        """
        if len(items) <= _VERY_MANY:
            self._below += items
            return
        width, is_ragged = divmod(len(items), rows)
        step = 1 if is_ragged else width
        self._runs += [(items[start::step], None) for start in range(step)]

    def _batch(self, tuples: list[Any], whole: list[Any] | None) -> list[Any]:
        """Give one record to the tuples of each length that many have, and return the others."""
        if not self._may_batch:
            return tuples
        others: list[Any] = []
        for length, members in _grouped(len, tuples).items():
            if len(members) <= _MANY:
                others += members
                continue
            # Nested lists of 1-tuples would exceed the reader's budget of objects per byte.
            is_whole = whole is not None and len(members) == len(whole) and length > 1
            holder = whole if is_whole else tuple(members)
            items: list[Any] = reduce(iadd, members, [])
            self._add(holder, Parts("tuples", [length, items]))
            self._met += holder, items
            self.batches[id(self.stand_ins.get(id(holder), holder))] = members
            self._add_columns(items, len(members))
        return others

    def end(self) -> None:
        """Resume garbage collection, after freeing the containers that it would have to visit."""
        if self._pause is not None:
            self.table = ArrayTable()
            self.records.clear()
            self._pause.close()

    def record_of(self, item: Any) -> int:
        """Return the key in `records` that gives `item` its reference."""
        if type(item) is int:  # the scan skips numbers, so one over 64 bits is first seen here
            self.records[id(item)] = take_int(item).record()
        return self._batch_of.get(id(item), id(item)) if type(item) is tuple else id(item)

    @cached_property
    def _batch_of(self) -> dict[int, int]:
        return {id(member): key for key, members in self.batches.items() for member in members}

    def parts_of(self, item: Any) -> Parts | tuple[Elements, Any]:
        """Take any object apart, or raise the error that says why it cannot be sent.

        Elements come with their array, unless they are on an accelerator.
        """
        self._must_index = bool(self._unindexed)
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
            if isinstance(parts[1], ndarray):
                self._add_array(item, *parts)
            else:
                self._on_devices.append((item, parts[0]))
            return []
        if parts.tag == "ivalue":
            # The reader's budget for checking a box's type is per byte, and batches have too few.
            if self.batches:
                raise UnsupportedValueError("a box cannot be sent beside batches of tuples")
            self._may_batch = False
        asked = item
        if type(item) in _NATIVE:
            asked = self.stand_ins.setdefault(id(item), object())
            self._outer = max(self._outer, len(self._met))
        record = self.records[id(asked)] = parts.record()
        return record[1:]

    def _add_array(self, item: Any, elements: Elements, array: Any) -> None:
        self.references[id(item)] = ARRAY_REFERENCES[len(self.table.owners)]
        self.table.add(element_name(elements.flavor, array.dtype), array, elements.tensor)

    def _substitute(self, apart: set[int]) -> None:
        """Give a record to each plain object in `apart`, and put all stand-ins in their places."""
        stand_ins = self.stand_ins
        stand_ins.update((identity, object()) for identity in apart)
        added = []
        for item in reversed(self._met[: self._outer]):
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


def _are_short_unicode(texts: list[str]) -> bool:
    return max({*map(len, texts)}) <= LONGEST_REPEATED and _is_unicode("".join(texts))


def _are_plain_keys(keys: Collection[str]) -> bool:
    """Whether MessagePack can write these strings in place as keys. A few are remembered."""
    for key in keys:
        if len(key) > LONGEST_REPEATED or not (key.isascii() or _is_unicode(key)):
            return False
    if len(keys) <= _MANY:
        if len(_plain_keys) > _MOST_KEYS_KEPT:
            _plain_keys.clear()
        _plain_keys.update(keys)
    return True


def _grouped(key: Callable[[Any], Any], items: list[Any]) -> dict[Any, list[Any]]:
    """Group `items` by `key`. If they all have the same, their group is `items` itself."""
    keys = [*map(key, items)]
    if not keys or keys.count(keys[0]) == len(keys):
        return {keys[0]: items} if keys else {}
    groups = defaultdict(list)
    for each, item in zip(keys, items, strict=True):
        groups[each].append(item)
    return groups
