"""Send values over a ZeroMQ socket of pyzmq, each as one multipart message.

On a socket of `zmq.asyncio`, each function returns an awaitable, as the socket's own methods do.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from ivalue.errors import UsageError, brief
from ivalue.tensors.exported_buffers import LARGE_BYTES
from ivalue.wire.codec import decode_received
from ivalue.wire.encoding import with_frames
from ivalue.wire.header import Frame


def send(socket: Any, value: Any, *, prefix: Sequence[bytes] = (), flags: int = 0) -> Any:
    """Send `value`, after the frames of `prefix`: a topic, or the identity of a peer.

    ZeroMQ gets its own copy of each tensor, so the caller may change them as soon as this returns.
    Waiting for ZeroMQ to finish with the originals would instead block until the peer reads.
    """
    import zmq

    try:  # before anything is sent, since ZeroMQ cannot take back the start of a message
        prefix = [bytes(memoryview(frame)) for frame in prefix]
    except TypeError:
        raise UsageError(f"expected a list of bytes as the prefix, got {brief(prefix)}") from None
    if _is_async(socket):
        # Such a socket queues what it cannot send at once, so the copies are made here.
        copies = with_frames(value, lambda frames: list(map(bytes, frames)))
        return socket.send_multipart([*prefix, *copies], flags, copy=False)
    more = flags | zmq.SNDMORE.value

    def send_frames(frames: list[Frame]) -> None:
        for frame in [*prefix, *frames[:-1]]:
            socket.send(frame, more, not _is_large_bytes(frame))
        socket.send(frames[-1], flags, not _is_large_bytes(frames[-1]))

    return with_frames(value, send_frames)


def _is_async(socket: Any) -> bool:
    module = sys.modules.get("zmq.asyncio")
    return module is not None and isinstance(socket, module.Socket)


def _is_large_bytes(frame: Frame) -> bool:
    """Whether ZeroMQ may share the frame, which nothing can change, and gains by it."""
    return type(frame) is bytes and len(frame) >= LARGE_BYTES


def recv(socket: Any, *, flags: int = 0, **options: Any) -> Any:
    """Receive a value whose tensors are writable. `options` are those of `ivalue.decode`."""
    return _receive(socket, None, flags, options)


def recv_with_prefix(socket: Any, count: int = 1, *, flags: int = 0, **options: Any) -> Any:
    """Receive a list of the `count` frames that a ROUTER or a topic puts first, and the value."""
    return _receive(socket, count, flags, options)


def _receive(socket: Any, count: int | None, flags: int, options: dict[str, Any]) -> Any:
    if _is_async(socket):
        return _receive_async(socket, count, flags, options)
    frames = [socket.recv(flags, False)]
    while frames[-1].more:
        frames.append(socket.recv(flags, False))
    return _decoded(socket, frames, count, options)


async def _receive_async(
    socket: Any, count: int | None, flags: int, options: dict[str, Any]
) -> Any:
    return _decoded(socket, await socket.recv_multipart(flags, copy=False), count, options)


def _decoded(socket: Any, frames: list[Any], count: int | None, options: dict[str, Any]) -> Any:
    import zmq

    message = frames[count:]
    # Subscribers in the sender's process are all given the same memory, so each takes a copy.
    if max(map(len, message), default=0) >= LARGE_BYTES and socket.type in (zmq.SUB, zmq.XSUB):
        message = [frame.buffer.toreadonly() for frame in message]
    value = decode_received(message, **options)
    return value if count is None else (list(map(bytes, frames[:count])), value)
