"""Values to frames or bytes, and back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import UsageError, WireError, brief, describe
from ivalue.wire.buffers import Library
from ivalue.wire.decoding import read_value
from ivalue.wire.encoding import with_frames
from ivalue.wire.header import Frame, read_header

ALIGNMENT = 64
"""In the bytes of `dumps`, each frame starts at a multiple of this."""

_ONE_FRAME = (bytes, bytearray, memoryview, str)


def encode(value: Any) -> list[Frame]:
    """Return the frames of `value`: a header, then flat buffers of bytes.

    Large tensors are shared, not copied, so leave them unchanged until the frames are sent.
    A part that cannot be sent raises UnsupportedValueError with its path.
    """
    return with_frames(value, list, loose=True)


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
    views = [frame if type(frame) is bytes else _bytes_of(frame) for frame in frames]
    if not views:
        raise WireError("a frame is missing: expected a header, got no frames")
    bounds = limits.current()
    header = views.pop(0)
    size, tables = read_header(header, bounds)
    if size != len(header):
        raise WireError(f"the header is too long: expected {size} bytes, got {len(header)}")
    return read_value(size, tables, views, tensors, expect, writable, bounds)


def dumps(value: Any) -> bytes:
    """Return the frames of `value` as one bytes object."""
    return with_frames(value, lambda frames: b"".join(_padded(frames)))


def loads(
    data: Any, *, tensors: Library | None = None, expect: Any = None, writable: bool = False
) -> Any:
    """Like `decode`, for the bytes that `dumps` gave. Large tensors view `data`."""
    view, bounds = _bytes_of(data), limits.current()
    size, tables = read_header(view, bounds)
    buffers, end = [], size
    for length in buffer_sizes(tables):
        start = end + -end % ALIGNMENT
        end = start + length
        buffers.append(view[start:end])
    if end != len(view):
        problem = "cut short" if end > len(view) else "followed by other bytes"
        raise WireError(f"the message is {problem}: expected {end} bytes, got {len(view)}")
    return read_value(size, tables, buffers, tensors, expect, writable, bounds)


def buffer_sizes(tables: list[Any]) -> list[int]:
    """Return the size of each frame that follows the header with these tables."""
    sizes: list[int] = tables[0]
    if type(sizes) is not list or not all(type(size) is int and size > 0 for size in sizes):
        raise WireError(f"the header is damaged: expected the sizes of frames, got {brief(sizes)}")
    return sizes


def _padded(frames: Sequence[Frame]) -> list[Frame]:
    """Return the pieces that make up the bytes of `dumps`."""
    pieces = [frames[0]]
    for frame in frames[1:]:
        pieces += bytes(-len(pieces[-1]) % ALIGNMENT), frame
    return pieces


def _bytes_of(frame: Any) -> memoryview:
    try:
        return memoryview(frame).cast("B")
    except (TypeError, ValueError):
        raise UsageError(f"expected contiguous bytes, got {describe(frame)}") from None
