"""Send, receive and broadcast values with `torch.distributed`, without pickle.

The group must be able to carry CPU tensors, as one on gloo can.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ivalue.tensors.bridge import require_torch
from ivalue.tensors.storage import address_of
from ivalue.wire.codec import decode_received, frame_sizes
from ivalue.wire.connections import new_buffer
from ivalue.wire.encoding import with_frames
from ivalue.wire.header import Frame

_Transfer = Callable[[Any], object]

# The receiver must know each size in advance, so a message opens with a block of fixed size. That
# holds as many whole frames as fit, and a small message therefore takes a single transfer.
_OPENING_BYTES = 4096
_HEADER_SIZE = struct.Struct("=Q")


def send(value: Any, dst: int, *, group: Any = None, tag: int = 0) -> None:
    """Send `value` to the rank `dst`. Its tensors may change as soon as this returns."""
    transfer = partial(require_torch().distributed.send, dst=dst, group=group, tag=tag)
    with_frames(value, partial(_send_frames, transfer))


def recv(src: int | None = None, *, group: Any = None, tag: int = 0, **options: Any) -> Any:
    """Receive a value from the rank `src`, or from any. `options` are those of `ivalue.decode`."""
    receive = require_torch().distributed.recv

    def transfer(tensor: Any) -> None:
        nonlocal src
        src = receive(tensor, src, group, tag)  # the rest must come from the same rank

    return decode_received(_receive_frames(transfer), **options)


def broadcast(value: Any, src: int, *, group: Any = None, **options: Any) -> Any:
    """Return on every rank the `value` of the rank `src`, which gets its own back."""
    distributed = require_torch().distributed
    transfer = partial(distributed.broadcast, src=src, group=group)
    if distributed.get_rank() != src:
        return decode_received(_receive_frames(transfer), **options)
    with_frames(value, partial(_send_frames, transfer))
    return value


def _as_tensor(buffer: Any) -> Any:
    """View a buffer that the caller keeps alive. It may be read-only if it is only to be sent."""
    torch = require_torch()
    if memoryview(buffer).readonly:  # which torch would warn of
        array = np.frombuffer(buffer, np.uint8)
        interface = array.__array_interface__ | {"data": (address_of(array), False)}
        buffer = np.asarray(SimpleNamespace(__array_interface__=interface))
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _send_frames(transfer: _Transfer, frames: list[Frame]) -> None:
    opening = bytearray(_HEADER_SIZE.pack(len(frames[0])))
    later = []
    for frame in frames:
        if len(opening) + len(frame) <= _OPENING_BYTES:
            opening += frame
        else:
            later.append(frame)
    for buffer in opening.ljust(_OPENING_BYTES, b"\0"), *later:
        transfer(_as_tensor(buffer))


def _receive_frames(transfer: _Transfer) -> list[memoryview]:
    opening = memoryview(bytearray(_OPENING_BYTES))
    transfer(_as_tensor(opening))
    (header_size,), used = _HEADER_SIZE.unpack_from(opening), _HEADER_SIZE.size

    def next_frame(size: int) -> memoryview:
        nonlocal used
        if used + size <= _OPENING_BYTES:
            used += size
            return opening[used - size : used]
        buffer = new_buffer(size)
        transfer(_as_tensor(buffer))
        return buffer

    header = next_frame(header_size)
    return [header, *map(next_frame, frame_sizes(header))]
