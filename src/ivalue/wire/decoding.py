"""Turn the tables and buffers of a message into its value. All of it is untrusted input."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any

import ormsgpack

from ivalue.errors import Error, WireError, brief
from ivalue.limits import Limits
from ivalue.wire.buffers import Library, check_buffers, read_arrays
from ivalue.wire.forms import FORMS, Receiver
from ivalue.wire.header import ARRAY_REFERENCE, RECORD_REFERENCE, Frame


def read_value(
    header_bytes: int,
    tables: list[Any],
    buffers: Sequence[Frame],
    library: Library | None,
    writable: bool,
    bounds: Limits,
) -> Any:
    """Return the value of the last record."""
    sizes, marks, blocks, entries, records = tables
    values: list[Any] = []
    place = "its table of arrays"
    try:
        check_buffers(buffers, sizes, marks)
        targets = {
            RECORD_REFERENCE: values,
            ARRAY_REFERENCE: read_arrays(buffers, blocks, entries, library, writable),
        }

        def resolve(sort: int, number: bytes) -> Any:
            return targets[sort][int.from_bytes(number)]

        receiver = Receiver(library, header_bytes + sum(sizes))
        # Each level takes at least a byte, so a short header cannot nest too deeply.
        depths: dict[int, int] | None = {} if header_bytes > bounds.depth else None
        place = "record {}"
        for data in records:
            record = ormsgpack.unpackb(data, ext_hook=resolve)
            if type(record) is not list or (form := FORMS.get(record[0])) is None:
                raise WireError(f"record {len(values)} has no known tag: {brief(record)}")
            depth = 0 if depths is None else _depth(record, depths, bounds)
            values.append(form.read(receiver, record))
            if depths is not None and type(values[-1]) not in _FLAT:
                depths[id(values[-1])] = depth
        return values[-1]
    except (Error, MemoryError):
        raise
    except Exception as error:  # whatever a constructor raises on the wrong arguments
        problem = str(error)[:200] if isinstance(error, ValueError) else brief(error.args)
        if problem == "ext_hook failed":
            problem = "it refers to nothing that comes before it"
        where = place.format(len(values))
        raise WireError(
            f"the message is damaged in {where}: {type(error).__name__}: {problem}"
        ) from error


_FLAT = frozenset({type(None), bool, int, float, str, bytes})


def _depth(record: list[Any], depths: dict[int, int], bounds: Limits) -> int:
    """Return how deeply a record nests, given the depths, by id, of those that it refers to."""
    # The record "value" is no level of its own.
    deepest = reached = -1 if record[0] == "value" else 0
    level = [record]
    while level:
        reached += 1
        # The collector lists the items of many lists and dicts far faster than a loop can.
        nested = [item for item in gc.get_referents(*level) if type(item) not in _FLAT]
        level = []
        for item in nested:
            if (known := depths.get(id(item))) is not None:
                deepest = max(deepest, reached + known)
            elif type(item) is list or type(item) is dict:
                level.append(item)
    depth = max(deepest, reached)
    if depth > bounds.depth + 1:
        raise bounds.exceeded("depth", "the nesting of the message")
    return depth
