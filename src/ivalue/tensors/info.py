"""What an array cannot carry, kept in a weak table beside it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from ivalue.stored import stable_name
from ivalue.tensors.bridge import is_torch_tensor, require_torch
from ivalue.tensors.devices import CPU, Device


@stable_name("ivalue")
class TensorInfo(NamedTuple):
    """Facts about one tensor object. They do not pass on to its views or copies."""

    is_parameter: bool = False
    requires_grad: bool = False
    device: Device = CPU
    """The device that it was saved from."""
    is_numpy_array: bool = False
    """It was a NumPy array in the file, not a tensor."""
    is_wrapped_number: bool = False
    """It stands for a Python number, so it is weak in type promotion."""
    subclass: str | None = None
    """The qualified name of the tensor subclass that it was saved as."""
    attributes: Mapping[str, Any] | None = None
    """The Python attributes that were saved with it."""


PLAIN = TensorInfo()


class _Entry(weakref.ref[Any]):
    __slots__ = ("info", "key")
    key: int
    info: TensorInfo


# Keyed by id: arrays are not hashable, and comparing tensors is elementwise.
_table: dict[int, _Entry] = {}
HAVE_INFO = _table.keys()
"""The ids of the tensors that have an entry, for testing many at once."""


def _forget(entry: _Entry, table: dict[int, _Entry] = _table) -> None:
    table.pop(entry.key, None)


def set_tensor_info(tensor: object, info: TensorInfo) -> None:
    """Attach `info` to `tensor` for as long as that object lives."""
    if info is PLAIN:
        _table.pop(id(tensor), None)
        return
    entry = _table[id(tensor)] = _Entry(tensor, _forget)
    entry.key, entry.info = id(tensor), info


@cache
def _parameter_class() -> type:
    cls: type = require_torch().nn.Parameter
    return cls


def tensor_info(tensor: Any) -> TensorInfo:
    """Return what is known of `tensor`. A torch tensor answers for what it can carry itself."""
    entry = _table.get(id(tensor))
    info = PLAIN if entry is None else entry.info
    if not is_torch_tensor(tensor):
        return info
    is_parameter = isinstance(tensor, _parameter_class())
    if info is PLAIN and tensor.is_cpu and not is_parameter and not tensor.requires_grad:
        return info
    return info._replace(
        is_parameter=is_parameter,
        requires_grad=tensor.requires_grad,
        device=info.device if tensor.is_cpu else Device(tensor.device),
    )


def full_info(tensor: Any) -> TensorInfo:
    """Like `tensor_info`, with the Python attributes and the class that a torch tensor has now."""
    info = tensor_info(tensor)
    if not is_torch_tensor(tensor):
        return info
    if vars(tensor):
        info = info._replace(attributes={**(info.attributes or {}), **vars(tensor)})
    cls, torch = type(tensor), require_torch()
    if cls not in (torch.Tensor, torch.nn.Parameter):
        info = info._replace(subclass=f"{cls.__module__}.{cls.__qualname__}")
    return info
