"""Send values over the connections of `multiprocessing`, without pickle."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import WireError
from ivalue.wire.codec import buffer_sizes, decode
from ivalue.wire.encoding import with_frames
from ivalue.wire.header import Frame, read_header

# A connection reads a message by asking for all that remains of it each time, which is slow.
_PIECE_BYTES = 1 << 18


def send(connection: Any, value: Any) -> None:
    """Send `value`. All of it has been written when this returns, so its tensors may change."""

    def send_frames(frames: list[Frame]) -> None:
        connection.send_bytes(frames[0])
        for frame in frames[1:]:
            for start in range(0, len(frame), _PIECE_BYTES):
                connection.send_bytes(frame, start, min(len(frame) - start, _PIECE_BYTES))

    with_frames(value, send_frames)


def recv(connection: Any, **options: Any) -> Any:
    """Receive a value whose tensors are writable. `options` are those of `ivalue.decode`.

    Raises EOFError if the peer closed the connection between two messages.
    """
    header = connection.recv_bytes()
    sizes = buffer_sizes(read_header(header, limits.current())[1])
    frames = [header, *[_read_buffer(connection, size) for size in sizes]]
    return decode(frames, **{"writable": True, **options})


def _read_buffer(connection: Any, size: int) -> Frame:
    if size <= _PIECE_BYTES:
        return _read_piece(connection, size)
    buffer = new_buffer(size)
    for start in range(0, size, _PIECE_BYTES):
        end = min(start + _PIECE_BYTES, size)
        buffer[start:end] = _read_piece(connection, end - start)
    return buffer


def _read_piece(connection: Any, size: int) -> bytes:
    try:
        piece: bytes = connection.recv_bytes()
    except EOFError:
        raise WireError("the connection was closed in the middle of a message") from None
    if len(piece) != size:
        raise WireError(f"expected {size} bytes of a frame, got {len(piece)}")
    return piece


def new_buffer(size: int) -> memoryview:
    """Return room for a frame. Its pages cost nothing until bytes arrive for them."""
    try:
        return np.zeros(size, np.uint8).data
    except (MemoryError, ValueError):
        raise WireError(f"there is no room for a frame of {size} bytes") from None
