"""Keep the work of hashing and copying untrusted values in proportion to their size.

A few bytes can refer to an earlier value again, so one small key may be a tuple that takes years
to hash or that overflows the C stack. Many keys may be made to share one hash, or to have
different hashes that all lead through the same slots of a table.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from time import perf_counter_ns, thread_time_ns
from typing import Any

from ivalue import limits
from ivalue.values.class_registry import find_by_class
from ivalue.values.collector import collector_paused
from ivalue.values.identity_dict import slot_of
from ivalue.values.objects import Box

_STEPS_PER_BYTE = 2
_BYTES_PER_STEP = 8
_COMPARED_BYTES_PER_STEP = 4096
_NANOSECONDS_PER_STEP = 500
_TEXTS = frozenset({str, bytes})
# These hash and compare at once, and only a few hundred of them can share a hash.
_SMALL = frozenset({bool, float, type(None)})
_SMALL_INTEGER_BITS = 64
_FREE_COLLISIONS = 8
_TINY_TABLE, _SMALL_TABLE, _KEYS_PER_READING = 16, 256, 1024
_HONEST_SLOWDOWN = 4


class KeyGuard:
    """The budget of one file or message of `size` bytes. Overspending raises LimitError."""

    _spare_time = 0

    def __init__(self, size: int = 0) -> None:
        self._limits = limits.current()
        self._left = self._limits.repeats
        self._hashes: dict[str, int] = {}
        self.allow_for(size)

    def allow_for(self, size: int) -> None:
        """Allow for `size` more bytes of input."""
        self._left += _STEPS_PER_BYTE * size

    def spend(self, steps: int) -> None:
        """Pay for copying `steps` items."""
        self._left -= steps
        if self._left < 0:
            raise self._limits.exceeded("repeats", "the work of copying and hashing shared values")

    def spend_bytes(self, count: int) -> None:
        self.spend(count // _BYTES_PER_STEP)

    def check_all(self, keys: Collection[Any], container: object = None) -> bool:
        """Pay for hashing `keys`, and return False if one of them has no hash.

        Name the `container` where its keys come in several batches.
        """
        if _TEXTS.issuperset(map(type, keys)):
            self.spend(sum(map(len, keys)) // _COMPARED_BYTES_PER_STEP)
            return True
        hashable = True
        hashes = {} if container is None else self._hashes
        for key in keys:
            cls = type(key)
            if (cls is int and key.bit_length() <= _SMALL_INTEGER_BITS) or cls in _SMALL:
                continue
            if cls in _TEXTS:
                self.spend(len(key) // _COMPARED_BYTES_PER_STEP)
                continue
            weight = self._weigh(key)
            try:
                hashed = hash(key)
            except TypeError:
                hashable, hashed = False, _hash_by_identity(key)
            place = f"{id(container)} {hashed}"  # text, whose hash a file cannot steer
            count = hashes[place] = hashes.get(place, 0) + 1
            if count > _FREE_COLLISIONS:
                self.spend(weight * (count - _FREE_COLLISIONS))
        return hashable

    def fill(self, table: Any, keys: Sequence[Any], values: Sequence[Any] | None = None) -> None:
        """Put `keys`, which `check_all` has seen, into a set, or with `values` into a mapping.

        Which slots a key passes is the interpreter's business, so a large table pays for time:
        for what its keys take beyond a few times their cost in tables too small to be crowded.
        A slow machine, a tracer and a costly `__hash__` raise both sides alike.
        """
        if len(table) + len(keys) <= _SMALL_TABLE:
            _update(table, keys, values)
            return
        with collector_paused():
            for batch in _batches(keys, values, _KEYS_PER_READING):
                began, began_running = perf_counter_ns(), thread_time_ns()
                _update(table, *batch)
                # One clock goes on while others run, and the other may tick only now and then.
                took = min(perf_counter_ns() - began, thread_time_ns() - began_running)
                if took > len(batch[0]) * _NANOSECONDS_PER_STEP:
                    self._pay_time(
                        took - _HONEST_SLOWDOWN * _time_in_tiny_tables(type(table), *batch)
                    )

    def _pay_time(self, nanoseconds: int) -> None:
        """Time that is left over pays for later batches, as for one in which a table grows."""
        self._spare_time -= nanoseconds
        if self._spare_time < 0:
            self.spend(-self._spare_time // _NANOSECONDS_PER_STEP)
            self._spare_time = 0

    def _weigh(self, key: Any) -> int:
        """Count the objects that hashing or comparing `key` would visit, a level at a time."""
        level, weight = [key], 0
        # Python compares keys by recursion, so they get the lower of the two limits on nesting.
        for _ in range(self._limits.type_depth + 1):
            weight += len(level)
            below: list[Any] = []
            for node in level:
                if type(node) in _TEXTS:
                    self.spend(length := len(node) // _COMPARED_BYTES_PER_STEP)
                    weight += length
                elif type(node) is not int:
                    self.spend(len(parts := _hashed_parts(node)))
                    below += parts
            if not below:
                return weight
            level = below
        raise self._limits.exceeded("type_depth", "the nesting of a key")


def _update(table: Any, keys: Sequence[Any], values: Sequence[Any] | None) -> None:
    update: Any = dict.update if type(table) is Counter else type(table).update
    update(table, keys if values is None else zip(keys, values, strict=True))


def _batches(keys: Sequence[Any], values: Any, size: int) -> Iterator[tuple[Sequence[Any], Any]]:
    for start in range(0, len(keys), size):
        yield keys[start : start + size], values and values[start : start + size]


def _time_in_tiny_tables(cls: type, keys: Sequence[Any], values: Sequence[Any] | None) -> int:
    """Return the nanoseconds that it takes to put `keys` into tiny tables of a class."""
    began = perf_counter_ns()
    for batch in _batches(keys, values, _TINY_TABLE):
        _update(cls(), *batch)
    return perf_counter_ns() - began


def _hash_by_identity(key: Any) -> int:
    """Return the hash that an IdentityDict would use."""
    try:
        return hash(slot_of(key))
    except (TypeError, RecursionError):  # it is refused when it is put in
        return id(key)


def _hashed_parts(node: Any) -> Collection[Any]:
    if isinstance(node, tuple | frozenset):
        return node
    if isinstance(node, slice):  # hashable from Python 3.12
        return node.start, node.stop, node.step
    if isinstance(node, Box):
        return (node._payload,)
    cls: Any = type(node)
    entry = find_by_class(cls)
    if entry is None or entry.form != "dataclass" or cls.__hash__ is object.__hash__:
        return ()
    return list(entry.get_state(node).values())
