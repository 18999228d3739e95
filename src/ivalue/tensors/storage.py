"""Storages, and the checked views that are cut from them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.errors import FormatError, brief
from ivalue.tensors.bridge import Array, is_torch_instance, is_torch_tensor, require_torch, to_numpy
from ivalue.tensors.devices import CPU, Device
from ivalue.tensors.records import TensorRecord, as_record
from ivalue.types.dtypes import DType


class Storage:
    """A bare storage. `data` holds its bytes; `dtype` is None where it is untyped."""

    __slots__ = ("__weakref__", "data", "device", "dtype")

    def __init__(self, data: Array, dtype: DType | None = None, device: Device = CPU) -> None:
        self.data = data.reshape(-1).view(np.uint8)
        self.dtype = dtype
        self.device = device
        """The device that it was saved from."""

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __repr__(self) -> str:
        return f"Storage({self.dtype or 'untyped'}, {self.nbytes} bytes)"


def is_storage(value: object) -> bool:
    return isinstance(value, Storage) or is_torch_instance(value, "UntypedStorage", "TypedStorage")


def as_storage(storage: Any) -> Storage:
    """Return one of torch's storages as ours, sharing its memory if that is on the CPU."""
    if isinstance(storage, Storage):
        return storage
    torch = require_torch()
    untyped = getattr(storage, "_untyped_storage", storage)
    dtype = None if untyped is storage else DType[str(storage.dtype).removeprefix("torch.")]
    data = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    return Storage(to_numpy(data), dtype, Device(untyped.device))


def address_of(array: Array) -> int:
    """Return the address of an array's first element."""
    return array.ctypes.data


def storage_root(array: Array) -> Any:
    """Return the array, or else the torch tensor, that holds all the memory that `array` views."""
    root: Any = array
    while (base := root.base) is not None:
        if is_torch_tensor(base):
            return base
        # `as_strided` hides the array behind a stand-in.
        if type(base).__name__ == "DummyArray":
            base = base.base
        if not isinstance(base, np.ndarray):
            break
        root = base
    return root


def storage_key(value: Any) -> Hashable:
    """Say which storage a tensor, record or storage views: the keys of aliases are equal.

    A key holds for as long as `value` lives and is not resized.
    """
    if is_torch_tensor(value) and not value.is_meta:
        value = as_record(value) or value
    if isinstance(value, TensorRecord):
        return storage_key(value.parts[-1]) if value.parts else ("object", id(value))
    if isinstance(value, Storage):
        value = value.data
    if isinstance(value, np.ndarray):
        value = storage_root(value)
        if isinstance(value, np.ndarray):
            return ("cpu", address_of(value)) if value.nbytes else ("object", id(value))
    if is_torch_tensor(value):
        value = value.untyped_storage()
    value = getattr(value, "_untyped_storage", value)
    if value.device.type == "meta" or not value.nbytes():
        return ("object", value._cdata)
    return (str(value.device), value.data_ptr())


@lru_cache(maxsize=1024)
def _byte_layout(
    shape: tuple[int, ...], strides: tuple[int, ...], size: int
) -> tuple[int, tuple[int, ...]]:
    """Return how many bytes a view spans, and its strides in bytes. A file has few layouts."""
    if len(shape) > 64 or min(shape + strides, default=0) < 0:
        raise ValueError("a size or stride is negative, or there are more than 64")
    # Python's integers cannot overflow, which NumPy's own check of the bounds can.
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * size, tuple(step * size for step in strides)


def strided_view(
    root: Array, dtype: np.dtype[Any], offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Array:
    """Cut a view from the bytes of `root`; `offset` and `strides` count elements.

    The numbers may come from a file: a view that would reach outside `root` is refused.
    """
    size = dtype.itemsize
    try:
        reach, steps = _byte_layout(tuple(shape), tuple(strides), size)
        start = offset * size if reach else 0  # torch lets an empty tensor start anywhere
        if offset < 0 or start + reach > root.nbytes:
            raise ValueError(f"it would end at byte {brief(offset * size + reach)}")
        return np.ndarray(shape, dtype, root, start, steps)
    except (TypeError, ValueError, OverflowError) as error:
        raise FormatError(
            f"a view of shape {brief(shape)}, strides {brief(strides)} and offset {brief(offset)} "
            f"does not fit its storage of {root.nbytes} bytes: {error}"
        ) from None
