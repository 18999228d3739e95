"""An encoder and a decoder for streams, in which most messages repeat an earlier structure.

Each remembers what `encode` or `decode` found, and leaves to them whatever does not match it.
Plans and layouts are replaced and never changed, so that threads can share them.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

from numpy import ndarray

from ivalue import limits
from ivalue.values.collector import collector_paused
from ivalue.wire.buffers import Library, Place
from ivalue.wire.codec import LONG_HEADER, decode, read_message, views_of
from ivalue.wire.decoding import read_value
from ivalue.wire.encoding import with_frames
from ivalue.wire.header import Frame, packed_layout, records_after
from ivalue.wire.plans import Plan, plan_of
from ivalue.wire.scanning import Scan

R = TypeVar("R")

_MOST_KEPT, _MOST_COUNTED = 4, 64
_MOST_MISSES = 32
"""After so many messages in a row that matched nothing, trying costs more than it gains."""
_LONGEST_KEPT = 1 << 20
_SCANS_BEFORE_PLAN = 8
"""A plan costs many scans to make, so a structure must first show that it recurs."""


class Encoder:
    """Encodes as `ivalue.encode` does, and faster once values repeat a structure."""

    def __init__(self) -> None:
        self._plans: tuple[Plan, ...] = ()
        self._scans: dict[int, int] = {}
        self._misses = 0

    def encode(self, value: Any) -> list[Frame]:
        """Return the frames of `value`. Large tensors are shared, not copied."""
        for plan in self._plans:
            if frames := plan.frames(value, True):
                self._misses = 0
                return frames
        return with_frames(value, list, True, learn=self._learn)

    def _with_frames(self, value: Any, use: Callable[[list[Frame]], R]) -> R:
        for plan in self._plans:
            if frames := plan.frames(value, False):
                self._misses = 0
                return use(frames)
        return with_frames(value, use, learn=self._learn)

    def _learn(self, scan: Scan, value: Any) -> None:
        """Make a plan for a structure that recurs, and ever more rarely if that did not help."""
        self._misses += 1
        if self._misses >= _MOST_MISSES:
            self._plans = ()
        structure = hash((type(value), len(scan.references), len(scan.entries)))
        if len(self._scans) >= _MOST_COUNTED and structure not in self._scans:
            self._scans = {}
        count = self._scans[structure] = self._scans.get(structure, 0) + 1
        is_due = count >= _SCANS_BEFORE_PLAN and count.bit_count() == 1
        if is_due and (plan := plan_of(scan, value)) is not None:
            self._plans, self._misses = (plan, *self._plans[: _MOST_KEPT - 1]), 0


class Decoder:
    """Decodes as `ivalue.decode` does with these options, and faster once tensors repeat."""

    def __init__(
        self, *, tensors: Library | None = None, expect: Any = None, writable: bool = False
    ) -> None:
        self._library, self._expect, self._writable = tensors, expect, writable
        self._layouts: tuple[tuple[bytes, list[int], list[Place]], ...] = ()
        self._misses = 0

    def decode(self, frames: Iterable[Any]) -> Any:
        """Return the value of the frames that an `Encoder` or `ivalue.encode` gave."""
        buffers = views_of(frames)
        if len(header := buffers.pop(0)) > LONG_HEADER and gc.isenabled():
            with collector_paused():
                return self.decode([header, *buffers])
        library, expect, writable = self._library, self._expect, self._writable
        if len(buffers) != 1 or len(header) > _LONGEST_KEPT:
            return read_message(header, buffers, library, expect, writable)
        pool, bounds = buffers[0], limits.current()
        for layout, sizes, places in self._layouts:
            if len(pool) == sizes[0] and (records := records_after(layout, bytes(header), bounds)):
                self._misses, arrays = 0, []
                for shape, dtype, offset, as_torch in places:
                    array = ndarray(shape, dtype, pool, offset).copy()
                    arrays.append(array if as_torch is None else as_torch(array))
                tables = [sizes, (), (), (), records]
                return read_value(
                    len(header), tables, buffers, library, expect, writable, bounds, None, arrays
                )
        self._misses += 1
        is_due = self._misses <= _MOST_KEPT or not self._misses % _MOST_MISSES
        learn = self._learn if is_due else None
        return read_message(header, buffers, library, expect, writable, learn)

    def _learn(self, tables: list[Any], places: list[Place]) -> None:
        sizes, marks, blocks, _, _ = tables
        if not marks and not blocks:  # those depend on the bytes and addresses of the buffers
            known = packed_layout(tables), sizes, places
            self._layouts = known, *self._layouts[: _MOST_KEPT - 1]


with_stream_frames = Encoder()._with_frames
"""`with_frames` for the transports, which share one encoder."""


@lru_cache(maxsize=8)
def _shared_decoder(tensors: Library | None, writable: bool) -> Decoder:
    return Decoder(tensors=tensors, writable=writable)


def receive_value(
    frames: list[Any], *, tensors: Library | None = None, expect: Any = None, writable: bool = True
) -> Any:
    """`decode` for the transports, whose tensors are writable by default."""
    if expect is None and tensors in (None, "numpy", "torch"):
        return _shared_decoder(tensors, bool(writable)).decode(frames)
    return decode(frames, tensors=tensors, expect=expect, writable=writable)
