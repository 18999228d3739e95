"""Send values over the connections of `multiprocessing`, without pickle."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import WireError
from ivalue.wire.codec import decode_received, frame_sizes
from ivalue.wire.encoding import with_frames
from ivalue.wire.header import MAGIC, Frame

# A connection reads a message by asking for all that remains of it each time, which is slow.
_PIECE_BYTES = 1 << 18
_CUT = "the connection was closed in the middle of a message"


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

    Raises EOFError if the peer closed the connection between two messages, and WireError if inside
    one. A message whose end cannot be found closes the connection, since its rest would be taken
    for the next.
    """
    header = _receive(connection)
    try:
        frames = [header, *[_read_buffer(connection, size) for size in frame_sizes(header)]]
    except BaseException as error:
        if header.startswith(MAGIC) and error.args != (_CUT,):
            connection.close()
        raise
    return decode_received(frames, **options)


def _read_buffer(connection: Any, size: int) -> Frame:
    if size <= _PIECE_BYTES:
        return _read_piece(connection, size)
    buffer = new_buffer(size)
    for start in range(0, size, _PIECE_BYTES):
        end = min(start + _PIECE_BYTES, size)
        buffer[start:end] = _read_piece(connection, end - start)
    return buffer


def _receive(connection: Any) -> bytes:
    try:
        piece: bytes = connection.recv_bytes()
    except OSError as error:
        # multiprocessing has no class of its own for a peer that ends inside a piece.
        if isinstance(error, ConnectionError) or "end of file" in str(error):
            raise WireError(_CUT) from error
        raise
    return piece


def _read_piece(connection: Any, size: int) -> bytes:
    try:
        piece = _receive(connection)
    except EOFError:
        raise WireError(_CUT) from None
    if len(piece) != size:
        raise WireError(f"expected {size} bytes of a frame, got {len(piece)}")
    return piece


def new_buffer(size: int) -> memoryview:
    """Return room for a frame. Its pages cost nothing until bytes arrive for them."""
    try:
        return np.zeros(size, np.uint8).data
    except (MemoryError, ValueError):
        raise WireError(f"there is no room for a frame of {size} bytes") from None
