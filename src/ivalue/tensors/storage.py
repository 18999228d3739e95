"""Storages: ours, torch's, and which one a tensor views."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ivalue.stored import stable_name
from ivalue.tensors.bridge import (
    Array,
    from_torch_constant,
    is_torch_instance,
    is_torch_tensor,
    require_torch,
    to_numpy,
    to_torch_constant,
)
from ivalue.tensors.devices import CPU, Device
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.tensors.torch_records import as_record
from ivalue.types.dtypes import DType


@stable_name("ivalue")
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
    dtype = None if untyped is storage else from_torch_constant(storage.dtype)
    data = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    return Storage(to_numpy(data), dtype, Device(untyped.device))


def typed_storage(untyped: Any, dtype: DType | None) -> Any:
    """Return one of torch's untyped storages as a storage of `dtype`, or as it is for None."""
    if dtype is None:
        return untyped
    typed = require_torch().TypedStorage
    return typed(wrap_storage=untyped, dtype=to_torch_constant(dtype), _internal=True)


def address_of(array: Array) -> int:
    """Return the address of an array's first element."""
    return array.ctypes.data


def storage_root(array: Array) -> Any:
    """Return the array, or else the torch tensor, that holds all the memory that `array` views."""
    root: Any = array
    while (base := root.base) is not None:
        if type(base) is not np.ndarray and is_torch_tensor(base):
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
    return storage_keys(value)[-1]


def storage_keys(value: Any) -> list[Hashable]:
    """Like `storage_key`, with a key for each part of a tensor that is not dense."""
    if isinstance(value, np.ndarray):
        value = storage_root(value)
        if isinstance(value, np.ndarray):
            return [("cpu", address_of(value)) if value.nbytes else ("object", id(value))]
    if is_torch_tensor(value):
        # A meta tensor has no data, yet torch knows which ones share a storage.
        record = None if value.is_meta else as_record(value)
        if record is None:
            return [_torch_key(value.untyped_storage(), value.is_cpu)]
        value = record
    if isinstance(value, TensorRecord):
        if value.is_dense:
            return [("object", id(value.storage))]  # type: ignore[attr-defined]
        return [*map(storage_key, value.parts)] or [("object", id(value))]
    if isinstance(value, Storage):
        return storage_keys(value.data)
    return [_torch_key(getattr(value, "_untyped_storage", value), is_cpu=False)]


def share_storage(left: Any, right: Any) -> bool:
    """Whether two tensors, or any of their parts, view one storage."""
    if type(left) is np.ndarray:
        if (mine := memory_owner(left)) is not None and (theirs := memory_owner(right)) is not None:
            return mine is theirs
    else:
        try:
            mine, theirs = left.untyped_storage(), right.untyped_storage()
            if mine is theirs:
                return True
            if mine.data_ptr() != theirs.data_ptr():
                return False
        except (AttributeError, RuntimeError):  # it is a record, or has parts instead
            pass
    return not set(storage_keys(left)).isdisjoint(storage_keys(right))


def memory_owner(value: Any) -> Array | None:
    """Return the array that allocated the memory of a plain array, if NumPy knows of one.

    Arrays of different owners share nothing, which is far cheaper to tell than by their keys.
    """
    if type(value) is not np.ndarray or value.dtype.hasobject:
        return None
    owner = value if value.base is None else value.base
    return owner if type(owner) is np.ndarray and owner.base is None else None


def _torch_key(storage: Any, is_cpu: bool) -> Hashable:
    device = "cpu" if is_cpu else str(storage.device)
    if device == "meta" or not storage.nbytes():
        return ("object", storage._cdata)
    return (device, storage.data_ptr())
