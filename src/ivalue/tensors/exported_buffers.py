"""Buffers that may leave the process, and so outlast a resize of the torch tensors in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ivalue.tensors.bridge import Array
from ivalue.tensors.packing import Region, View
from ivalue.tensors.storage import address_of, as_storage

LARGE_BYTES = 1 << 16
"""Below this, copying a tensor twice costs less than giving it a buffer of its own."""


def lasting_buffers(
    regions: Sequence[Region], views: Sequence[View], tensors: Sequence[Any]
) -> list[Array]:
    """Return the bytes of the regions in which `tensors` were packed, safe to keep.

    A `transient_array` is freed if torch resizes the storage. So a small region of torch's memory
    is copied, and a large one makes torch refuse to resize it, as `Tensor.numpy()` does.
    """
    buffers = [region.data() for region in regions]
    done = set()
    for (number, _, _), tensor in zip(views, tensors, strict=True):
        if number in done or not getattr(tensor, "is_cpu", False):
            continue
        data, storage = buffers[number], tensor.untyped_storage()
        if data.nbytes < LARGE_BYTES:
            buffers[number] = data.copy()
            done.add(number)
        elif 0 <= (start := address_of(data) - storage.data_ptr()) <= len(storage) - data.nbytes:
            buffers[number] = as_storage(storage).data[start : start + data.nbytes]
            done.add(number)
    return buffers
