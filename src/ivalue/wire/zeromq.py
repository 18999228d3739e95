"""Send values over a ZeroMQ socket of pyzmq, each as one multipart message."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ivalue.tensors.exported_buffers import LARGE_BYTES
from ivalue.wire.codec import decode
from ivalue.wire.encoding import with_frames
from ivalue.wire.header import Frame


def send(socket: Any, value: Any, *, prefix: Sequence[bytes] = (), flags: int = 0) -> None:
    """Send `value`, after the frames of `prefix`: a topic, or the identity of a peer.

    ZeroMQ gets its own copy of each tensor, so the caller may change them as soon as this returns.
    Waiting for ZeroMQ to finish with the originals would instead block until the peer reads.
    """
    import zmq

    more = flags | zmq.SNDMORE.value

    def send_frames(frames: list[Frame]) -> None:
        for frame in [*prefix, *frames[:-1]]:
            socket.send(frame, more, not _is_large_bytes(frame))
        socket.send(frames[-1], flags, not _is_large_bytes(frames[-1]))

    with_frames(value, send_frames)


def _is_large_bytes(frame: Frame) -> bool:
    """Whether ZeroMQ may share the frame, which nothing can change, and gains by it."""
    return type(frame) is bytes and len(frame) >= LARGE_BYTES


def recv(socket: Any, *, flags: int = 0, **options: Any) -> Any:
    """Receive a value whose tensors are writable. `options` are those of `ivalue.decode`."""
    return recv_with_prefix(socket, 0, flags=flags, **options)[1]


def recv_with_prefix(
    socket: Any, count: int = 1, *, flags: int = 0, **options: Any
) -> tuple[list[bytes], Any]:
    """Receive the `count` frames that a ROUTER or a topic puts first, and the value after them."""
    import zmq

    frames = [socket.recv(flags, False)]
    while frames[-1].more:
        frames.append(socket.recv(flags, False))
    message = frames[count:]
    # Subscribers in the sender's process are all given the same memory, so each takes a copy.
    if max(map(len, message), default=0) >= LARGE_BYTES and socket.type in (zmq.SUB, zmq.XSUB):
        message = [frame.buffer.toreadonly() for frame in message]
    return list(map(bytes, frames[:count])), decode(message, **{"writable": True, **options})
