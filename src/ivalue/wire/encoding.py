"""Write the records and arrays of a value as the frames of a message."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

import ormsgpack
from ormsgpack import Ext, packb

from ivalue.errors import Error, UnsupportedValueError
from ivalue.values.tree.walker import ATOMS, Visit, Walker
from ivalue.wire.buffers import write_frames
from ivalue.wire.forms import Parts
from ivalue.wire.header import RECORD_REFERENCES, TUPLE_REFERENCE, Frame
from ivalue.wire.scanning import Scan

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


def with_frames(
    value: Any,
    use: Callable[[list[Frame]], R],
    loose: bool = False,
    may_batch: bool = True,
    learn: Callable[[Scan, Any], None] | None = None,
) -> R:
    """Return `use(frames of value)`. The cells in `value` are borrowed until it returns.

    Unless they are `loose`, the frames must be used in order and must not outlive the call.
    `learn` is shown the scan and the value, once that has proved fit to be sent.
    """
    scan = Scan(may_batch)
    try:
        try:
            scan.run(value)
            records = _packed(scan)
            frames = write_frames(scan.arrays, scan.entries, scan.sources, records, loose)
        except Error as error:
            if not scan.batches:
                raise _Locator(scan).placed(error, value) from error.__cause__
            frames = []  # batches may be the cause, as when one tuple holds its neighbour
        finally:
            if scan.pause is not None:
                scan.pause.close()
        if frames and learn is not None:
            learn(scan, value)
        return use(frames) if frames else with_frames(value, use, loose, may_batch=False)
    finally:
        if scan.borrows is not None:
            scan.borrows.close()


def _packed(scan: Scan) -> list[bytes]:
    """Return the records in MessagePack, each after those that it refers to.

    In a tree that is the reverse of the order given. Where parts are shared, a record may find that
    one of its own is still missing, and is then written again once they are all there.
    """
    records, references = scan.records, scan.references
    packed: list[bytes] = []
    missing: list[Any] = []
    waiting: dict[int, None] = {}
    tuple_numbers: dict[int, int] = {}

    def refer(item: object) -> Any:
        if reference := references.get(id(item)):
            return reference
        if (number := tuple_numbers.get(id(item))) is not None:
            return Ext(TUPLE_REFERENCE, number.to_bytes(4))
        missing.append(item)
        return None

    pending = [*records]
    while pending:
        if references.get(identity := pending.pop()):
            continue
        data = packb(records[identity], refer, _EXACT_CLASSES_ONLY)
        if not missing:
            references[identity] = RECORD_REFERENCES[len(packed)]
            packed.append(data)
            if identity in scan.batches:
                tuple_numbers.update(zip(scan.batches[identity], count(len(tuple_numbers))))
            continue
        if identity in waiting:
            raise UnsupportedValueError("the value contains itself")
        waiting[identity] = None
        pending += identity, *map(scan.record_of, missing)
        missing.clear()
    return packed


class _Locator(Walker[None]):
    """Goes through a value that was refused once more, this time keeping track of the path."""

    def __init__(self, scan: Scan) -> None:
        super().__init__()
        self._scan = scan

    def placed(self, error: Error, root: Any) -> Error:
        """Return the first error in `root` with its path, or else `error`."""
        try:
            self.run(root)
        except Error as found:
            return found
        return error

    def visit(self, node: Any) -> Visit[None]:
        if isinstance(parts := self._scan.parts_of(node), Parts):
            for key, item in parts.steps():
                if type(item) not in ATOMS or (type(item) is int and item.bit_length() > 64):
                    yield key, item
