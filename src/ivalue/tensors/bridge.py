"""The bridge to torch. Only `require_torch` and the `to_torch` functions ever import it."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from ivalue import limits
from ivalue.errors import ConversionError, DependencyError, install_command
from ivalue.types.dtypes import DType, Layout, MemoryFormat, QScheme, TorchConstant, find_dtype

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

CONSTANT_CLASSES: dict[str, type[TorchConstant]] = {
    "dtype": DType,
    "layout": Layout,
    "memory_format": MemoryFormat,
    "qscheme": QScheme,
}
"""Our classes of numbered constants, by the names of torch's."""


def loaded_torch() -> Any:
    """Return torch if the program has imported it, else None. Without it no value is torch's."""
    return sys.modules.get("torch")


def require_torch() -> Any:
    """Import torch, for a caller who asked for its tensors."""
    try:
        import torch
    except ImportError as error:
        raise DependencyError(
            "torch tensors were asked for, but torch cannot be imported; "
            f'pass tensors="numpy", or install it with: {install_command("torch")}'
        ) from error
    return torch


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def is_torch_instance(value: object, *names: str) -> bool:
    """Whether `value` is an instance of one of the classes that torch exports as `names`."""
    cls: type = type(value)
    return _derives_from_torch(cls, names)


@lru_cache(maxsize=1024)
def _derives_from_torch(cls: type, names: tuple[str, ...]) -> bool:
    # No class can derive from torch's before torch is loaded, so the answer never changes.
    return issubclass(cls, tuple(getattr(loaded_torch(), name, ()) for name in names))


def as_constant(value: object) -> TorchConstant | None:
    """Return a dtype, layout, memory format or qscheme, ours or torch's, as ours; else None."""
    if isinstance(value, TorchConstant):
        return value
    return from_torch_constant(value) if is_torch_instance(value, *CONSTANT_CLASSES) else None


@cache
def from_torch_constant(constant: Any) -> Any:
    """Return our counterpart of `torch.float32`, `torch.strided` and their kin."""
    try:
        return CONSTANT_CLASSES[type(constant).__name__][str(constant).removeprefix("torch.")]
    except KeyError:
        raise ConversionError(f"{constant} is newer than this version of ivalue") from None


@cache
def to_torch_constant(constant: TorchConstant) -> Any:
    """Return torch's counterpart of one of our dtypes, layouts, memory formats or qschemes."""
    torch = require_torch()
    if not hasattr(torch, constant.name):
        raise DependencyError(f"{constant!r} needs a newer torch than {torch.__version__}")
    return getattr(torch, constant.name)


@cache
def carrier_dtype(dtype: DType) -> DType:
    """Return a dtype of the same size that both libraries share memory in."""
    if dtype.category != "quantized" and hasattr(np, dtype.name):
        return dtype
    return DType[f"uint{dtype.itemsize * 8}"]


def array_dtype(array: Array) -> DType:
    """Return the torch dtype of an array, or raise if torch has none for it."""
    dtype = find_dtype(array.dtype)
    if dtype is None:
        raise ConversionError(f"expected a tensor, got an array of dtype {array.dtype.name}")
    return dtype


def has_torch_layout(array: Array) -> bool:
    """Whether a torch tensor could view the same memory in the same way."""
    size = array.itemsize
    for step in array.strides:
        if step < 0 or step % size:
            return False
    return array.dtype.isnative


def resolve_bits(tensor: Any) -> Any:
    """Apply a dense torch tensor's conjugate and negative bits. What is expanded stays so."""
    if not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    core = tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
    stored = tensor.untyped_storage().nbytes()
    limits.current().check_inflation(stored, core.nbytes, "a conjugated or negated view")
    return core.resolve_conj().resolve_neg().expand(tensor.shape)


def to_numpy(tensor: Any) -> Array:
    """Return a dense tensor as an array. A CPU tensor shares its memory; an array is itself."""
    if isinstance(tensor, np.ndarray):
        return tensor
    dtype = from_torch_constant(tensor.dtype)
    carrier, tensor = carrier_dtype(dtype), resolve_bits(tensor)
    if carrier is not dtype:
        tensor = tensor.detach().view(to_torch_constant(carrier))
    array: Array = tensor.numpy(force=True)
    return array if carrier is dtype else array.view(dtype.numpy)


def to_torch(array: Array) -> Any:
    """Return an array as a torch tensor, which shares its memory wherever torch safely can."""
    dtype = array_dtype(array)
    if not (array.flags.behaved and has_torch_layout(array)):
        array = array.astype(dtype.numpy, order="K")
    return torch_sharer(dtype)(array)


@cache
def torch_sharer(dtype: DType) -> Callable[[Array], Any]:
    """Return what views a writable array of `dtype`, laid out as torch could, as a tensor."""
    from_numpy: Callable[[Array], Any] = require_torch().from_numpy
    if (carrier := carrier_dtype(dtype)) is dtype:
        return from_numpy
    carried, wanted = carrier.numpy, to_torch_constant(dtype)
    return lambda array: from_numpy(array.view(carried)).view(wanted)


def host_arrays(tensors: Sequence[Any]) -> list[Array]:
    """Return dense tensors as arrays. Views of one storage on an accelerator still overlap."""
    storages = {
        at: tensor.untyped_storage()
        for at, tensor in enumerate(tensors)
        if not isinstance(tensor, np.ndarray)
        and not (tensor.is_cpu or tensor.is_conj() or tensor.is_neg())
    }
    users = Counter(storage._cdata for storage in storages.values())
    copies: dict[int, Any] = {}
    hosted = list(tensors)
    for at, storage in storages.items():
        if users[storage._cdata] > 1:
            if storage._cdata not in copies:
                copies[storage._cdata] = storage.cpu()
            tensor = tensors[at]
            hosted[at] = tensor.new_empty(0, device="cpu").set_(
                copies[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride()
            )
    return [to_numpy(tensor) for tensor in hosted]
