"""Write the records and arrays of a value as the frames of a message."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import Any, TypeVar

import ormsgpack
from ormsgpack import Ext, packb

from ivalue.errors import Error, UnsupportedValueError
from ivalue.values.tree.walker import ATOMS, Visit, Walker
from ivalue.wire.forms import Parts
from ivalue.wire.header import RECORD_REFERENCES, TUPLE_REFERENCE, Frame
from ivalue.wire.plans import PLANS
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


def with_frames(value: Any, use: Callable[[list[Frame]], R], handed_out: bool = False) -> R:
    """Return `use(frames of value)`. The cells in `value` are borrowed until it returns.

    Unless they are `handed_out`, the frames must be used in order and must not outlive the call.
    """
    if (found := PLANS.match(value)) is not None:
        return use(found[0].frames(found[1], handed_out))
    return _with_scan(value, use, handed_out, may_batch=True)


def _with_scan(value: Any, use: Callable[[list[Frame]], R], handed_out: bool, may_batch: bool) -> R:
    scan = Scan(may_batch)
    try:
        try:
            scan.run(value)
            records = _packed(scan)
            frames = scan.table.frames(records, handed_out)
        except Error as error:
            if not scan.batches:
                raise _Locator(scan).placed(error, value) from error.__cause__
            frames = []  # batches may be the cause, as when one tuple holds its neighbour
        finally:
            scan.end()
        if not frames:
            return _with_scan(value, use, handed_out, may_batch=False)
        PLANS.learn(scan, value)
        return use(frames)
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
    unnumbered: list[Sequence[Any]] = []  # batches; most are lists whose tuples nothing refers to

    def refer(item: object) -> Any:
        if reference := references.get(id(item)):
            return reference
        if type(item) is tuple:
            if unnumbered:
                members = map(id, chain.from_iterable(unnumbered))
                tuple_numbers.update(zip(members, count(len(tuple_numbers))))
                unnumbered.clear()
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
                unnumbered.append(scan.batches[identity])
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
