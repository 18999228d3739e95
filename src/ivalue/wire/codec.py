"""Values to frames or bytes, and back."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import LimitError, UsageError, WireError, brief, describe
from ivalue.values.collector import collector_paused
from ivalue.wire.array_reading import Library
from ivalue.wire.decoding import read_value
from ivalue.wire.encoding import with_frames
from ivalue.wire.header import Frame, leading_sizes, read_header

ALIGNMENT = 64
"""In the bytes of `dumps`, each frame starts at a multiple of this."""

_LONG_HEADER = 1 << 14
_ONE_FRAME = (bytes, bytearray, memoryview, str)


def encode(value: Any) -> list[Frame]:
    """Return the frames of `value`: a header, then flat buffers of bytes.

    Large tensors are shared, not copied, so leave them unchanged until the frames are sent.
    A part that cannot be sent raises UnsupportedValueError with its path.
    """
    return with_frames(value, list, True)


def decode(
    frames: Iterable[Any],
    *,
    tensors: Library | None = None,
    expect: Any = None,
    writable: bool = False,
) -> Any:
    """Return the value of the frames that `encode` gave, each any object with a buffer.

    Tensors arrive as the kind sent, unless `tensors` is "numpy" or "torch". A large one views its
    frame. Where that is read-only, so is an array, unless `writable` asks for a copy; a torch
    tensor is then always a copy. `expect` is a type that the value must have.
    """
    if type(frames) is not list and (isinstance(frames, _ONE_FRAME) or not np.iterable(frames)):
        raise UsageError(f"expected a list of frames, got {describe(frames)}; `loads` takes bytes")
    views = []
    for frame in frames:
        views.append(frame if type(frame) is bytes else _bytes_of(frame))
    if not views:
        raise WireError("a frame is missing: expected a header, got no frames")
    return _read_message(views.pop(0), views, tensors, expect, writable)


def decode_received(frames: list[Any], *, writable: bool = True, **options: Any) -> Any:
    """`decode` for the transports, whose tensors are writable by default."""
    return decode(frames, writable=writable, **options)


def dumps(value: Any) -> bytes:
    """Return the frames of `value` as one bytes object."""
    return with_frames(value, _joined)


def loads(
    data: Any, *, tensors: Library | None = None, expect: Any = None, writable: bool = False
) -> Any:
    """Like `decode`, for the bytes that `dumps` gave. Large tensors view `data`."""
    view = data if type(data) is bytes else _bytes_of(data)
    return _read_message(view, None, tensors, expect, writable)


def _read_message(
    data: Frame,
    buffers: list[Frame] | None,
    library: Library | None,
    expect: Any,
    writable: bool,
) -> Any:
    """Read the message whose header starts `data`. Unless they are given, its buffers follow."""
    if len(data) > _LONG_HEADER and gc.isenabled():
        with collector_paused():
            return _read_message(memoryview(data), buffers, library, expect, writable)
    bounds = limits.current()
    size, tables = read_header(data, bounds)
    if buffers is None:
        buffers = _cut(memoryview(data), size, _buffer_sizes(tables))
    elif size != len(data):
        raise WireError(f"the header is too long: expected {size} bytes, got {len(data)}")
    return read_value(size, tables, buffers, library, expect, writable, bounds)


def _cut(view: memoryview, end: int, sizes: list[int]) -> list[Frame]:
    """Return the buffers that `dumps` put after the `end` of the header."""
    buffers: list[Frame] = []
    for length in sizes:
        start = end + -end % ALIGNMENT
        end = start + length
        buffers.append(view[start:end])
    if end != len(view):
        problem = "cut short" if end > len(view) else "followed by other bytes"
        raise WireError(f"the message is {problem}: expected {end} bytes, got {len(view)}")
    return buffers


def frame_sizes(header: Frame) -> Iterable[int]:
    """Return the size of each frame that follows `header`.

    A header over the limit gives them too, so that a stream gets past the message that `decode`
    will refuse.
    """
    try:
        return _buffer_sizes(read_header(header, limits.current())[1])
    except LimitError:
        return leading_sizes(header)


def _buffer_sizes(tables: list[Any]) -> list[int]:
    sizes: list[int] = tables[0]
    for size in sizes if type(sizes) is list else [None]:
        if type(size) is not int or size <= 0:
            raise WireError(f"the header is damaged: expected sizes of frames, got {brief(sizes)}")
    return sizes


def _joined(frames: Sequence[Frame]) -> bytes:
    """Return the frames as the bytes of `dumps`."""
    pieces = [frames[0]]
    for frame in frames[1:]:
        pieces += bytes(-len(pieces[-1]) % ALIGNMENT), frame
    return b"".join(pieces)


def _bytes_of(frame: Any) -> memoryview:
    try:
        return memoryview(frame).cast("B")
    except (TypeError, ValueError):
        raise UsageError(f"expected contiguous bytes, got {describe(frame)}") from None
