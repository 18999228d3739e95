"""Turn the tables and buffers of a message into its value. All of it is untrusted input."""

from __future__ import annotations

from collections.abc import Sequence
from gc import get_referents
from itertools import repeat
from types import NoneType
from typing import Any

from numpy import ndarray
from ormsgpack import unpackb

from ivalue.errors import Error, UsageError, WireError, brief, describe
from ivalue.limits import Limits
from ivalue.values.type_checks import TypeChecker
from ivalue.values.type_hints import to_type
from ivalue.wire.array_reading import Library, read_arrays, wrong_sizes
from ivalue.wire.checksums import check_marks
from ivalue.wire.expected_types import require_type
from ivalue.wire.forms import FORMS, Receiver
from ivalue.wire.header import ARRAY_REFERENCE, RECORD_REFERENCE, TUPLE_REFERENCE, Frame

_FLAT = frozenset({NoneType, bool, int, float, str, bytes})
_from_bytes = int.from_bytes


def read_value(
    header_bytes: int,
    tables: list[Any],
    buffers: Sequence[Frame],
    library: Library | None,
    expect: Any,
    writable: bool,
    bounds: Limits,
) -> Any:
    """Return the value of the last record. The options are those of `decode`."""
    if library not in (None, "numpy", "torch"):
        raise UsageError(f'expected tensors="numpy" or "torch", got {describe(library)}')
    sizes, marks, blocks, entries, records = tables
    values: list[Any] = []
    receiver, refers_to_records = None, False
    try:
        if [*map(len, buffers)] != sizes:
            raise wrong_sizes(buffers, sizes)
        if marks:
            check_marks(buffers, marks)
        arrays = read_arrays(buffers, blocks, entries, library, writable)

        def resolve(sort: int, number: bytes) -> Any:
            nonlocal refers_to_records
            if sort == ARRAY_REFERENCE:
                return arrays[_from_bytes(number)]
            refers_to_records = True
            if sort == TUPLE_REFERENCE:
                return tuples[_from_bytes(number)]
            if sort != RECORD_REFERENCE:
                raise LookupError(sort)
            return values[_from_bytes(number)]

        receiver = Receiver(library, header_bytes, sizes)
        tuples = receiver.tuples
        # Each level takes at least a byte, so a short header cannot nest too deeply.
        depths = _Depths(bounds, arrays) if header_bytes > bounds.depth else None
        for data in records:
            refers_to_records = False
            record = unpackb(data, ext_hook=resolve)
            if type(record) is not list or (read := FORMS.get(record[0])) is None:
                raise WireError(f"record {len(values)} has no known tag: {brief(record)}")
            value = read(receiver, record)
            if depths is not None:
                depths.add(value, record, refers_to_records)
            values.append(value)
        value = values[-1]
    except (Error, MemoryError):
        raise
    except Exception as error:  # whatever a constructor raises on the wrong arguments
        place = "its tables" if receiver is None else f"record {len(values)}"
        raise WireError(f"the message is damaged in {place}: {_problem(error)}") from error
    if expect is not None:
        require_type(TypeChecker(details=True), value, to_type(expect))
    return value


def _problem(error: Exception) -> str:
    if error.args == ("ext_hook failed",):
        return "it refers to nothing that comes before it"
    return f"{type(error).__name__}: {', '.join(map(brief, error.args[:2]))}"


class _Depths:
    """How deeply the value of each record nests."""

    def __init__(self, bounds: Limits, arrays: list[Any]) -> None:
        self._bounds = bounds
        self._by_id: dict[int, int] = {}
        self._batches: list[tuple[list[Any], int]] = []  # whose tuples are not in `_by_id` yet
        self._has_torch = not {ndarray}.issuperset(map(type, arrays))

    def add(self, value: Any, record: list[Any], refers_to_records: bool) -> None:
        """Measure the record that gave `value`, and raise LimitError if it is too deep."""
        deepest = reached = int(record[0] != "value")  # a "value" record adds no level
        level = record
        while True:
            # `get_referents` lists the items of many lists and dicts far faster than a loop. Torch
            # tensors and values that are measured already must be kept from it.
            if refers_to_records:
                nested, level = [item for item in level if type(item) not in _FLAT], []
                if self._batches and tuple in map(type, nested):
                    self._index_batches()
                for item in nested:
                    if (known := self._by_id.get(id(item))) is None:
                        if type(item) is list or type(item) is dict:
                            level.append(item)
                    elif reached + known > deepest:
                        deepest = reached + known
            elif self._has_torch:
                level = [item for item in level if type(item) is list or type(item) is dict]
            if not (level := get_referents(*level)):
                break
            reached += 1
        if reached > deepest:
            deepest = reached
        if deepest > self._bounds.depth + 1:
            raise self._bounds.exceeded("depth", "the nesting of the message")
        if type(value) not in _FLAT:
            self._by_id[id(value)] = deepest
        if record[0] == "tuples":  # each counts as the deepest of them
            self._batches.append((value, deepest - 1))

    def _index_batches(self) -> None:
        for batch, depth in self._batches:
            self._by_id.update(zip(map(id, batch), repeat(depth)))
        self._batches.clear()
