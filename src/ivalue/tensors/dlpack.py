"""Read torch tensors as arrays, and leave their storages resizable.

`Tensor.numpy()` forbids resizing the storage for good, which breaks quantization observers and
sharded training that go on after a save. DLPack does not, so these arrays must not be kept.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ivalue.errors import UnsupportedValueError
from ivalue.tensors.bridge import (
    Array,
    carrier_dtype,
    from_torch_constant,
    host_arrays,
    resolve_bits,
    to_torch_constant,
)
from ivalue.tensors.views import span_of


class _Exporter:
    """Hands NumPy a capsule, without the checks in Python that `Tensor.__dlpack__` makes."""

    __slots__ = ("tensor",)
    tensor: Any

    def __dlpack__(  # naming NumPy's options spares a dict for each call
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        return sys.modules["torch"].to_dlpack(self.tensor)


@cache
def _carried(torch_dtype: Any) -> tuple[Any, np.dtype[Any]] | None:
    """For a dtype that NumPy lacks, return torch's `carrier_dtype` and the dtype of the array."""
    carrier = carrier_dtype(dtype := from_torch_constant(torch_dtype))
    return None if carrier is dtype else (to_torch_constant(carrier), dtype.numpy)


def transient_array(tensor: Any) -> Array:
    """Return a dense tensor as an array that is good until the tensor is resized."""
    if isinstance(tensor, np.ndarray):
        return tensor
    if not tensor.is_cpu:
        _require_device_memory(tensor)
        tensor = tensor.detach().cpu()
    source, carried = resolve_bits(tensor), _carried(tensor.dtype)
    exporter: Any = _Exporter()
    exporter.tensor = source if carried is None else source.detach().view(carried[0])
    array: Array = np.from_dlpack(exporter)
    reach = array.nbytes if array.flags.c_contiguous else span_of(array)
    if reach and not checked_address(source, reach):
        raise _no_memory(tensor)
    return array if carried is None else array.view(carried[1])


def checked_address(tensor: Any, reach: int) -> int:
    """Return the address of a CPU tensor, or 0 if it lacks `reach` bytes there, as under FSDP."""
    if offset := tensor.storage_offset():
        reach += offset * tensor.itemsize
    address: int = tensor.data_ptr() if reach <= tensor.untyped_storage().nbytes() else 0
    return address


def _require_device_memory(tensor: Any) -> None:
    """Copying a tensor whose storage FSDP has freed would give whatever the memory now holds."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    end = tensor.storage_offset() + 1 + sum((size - 1) * step for size, step in steps)
    if tensor.numel() and end * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise _no_memory(tensor)


def _no_memory(tensor: Any) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"a tensor of shape {list(tensor.shape)} has no memory behind it: "
        "its storage was freed or shrunk"
    )


def transient_arrays(tensors: Sequence[Any]) -> list[Array]:
    """Like `transient_array` for each. Views of one storage on an accelerator still overlap."""
    on_host = [
        transient_array(each) if getattr(each, "is_cpu", False) else each for each in tensors
    ]
    if set(map(type, on_host)) == {np.ndarray}:
        return on_host
    for tensor in on_host:
        if not isinstance(tensor, np.ndarray):
            _require_device_memory(tensor)
    return host_arrays(on_host)
