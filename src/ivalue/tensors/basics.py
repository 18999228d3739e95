"""What holds for every tensor, be it an array, a torch tensor or a record."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ivalue import limits
from ivalue.errors import UnsupportedValueError
from ivalue.tensors.bridge import (
    array_dtype,
    from_torch_constant,
    is_torch_tensor,
    loaded_torch,
    require_torch,
)
from ivalue.tensors.info import TensorInfo, set_tensor_info, tensor_info
from ivalue.tensors.tensor_record import UNDEFINED, TensorRecord
from ivalue.tensors.views import span_of
from ivalue.types.caching import per_class
from ivalue.types.dtypes import DType, find_dtype

_ARRAY = np.ndarray  # Python is slow to look a name up in NumPy, which has a `__getattr__`
_WRAPPED_NUMBER = TensorInfo(is_wrapped_number=True)


def is_tensor(value: Any) -> bool:
    """Whether `value` is an array of one of torch's dtypes, a torch tensor or a record."""
    cls = type(value)
    # A masked array is more than its data.
    if cls is _ARRAY or (issubclass(cls, _ARRAY) and not is_masked_array(value)):
        return find_dtype(value.dtype) is not None
    return is_tensor_class(cls)


def is_masked_array(value: Any) -> bool:
    """Like `isinstance`, without the import of `numpy.ma`, which is slow."""
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


@per_class
def is_tensor_class(cls: type) -> bool:
    """Whether every instance of `cls` is a tensor, which for arrays depends on the dtype."""
    # No class can derive from torch's before torch is loaded, so the answer never changes.
    return issubclass(cls, (TensorRecord, getattr(loaded_torch(), "Tensor", TensorRecord)))


if TYPE_CHECKING:
    Tensor: TypeAlias = Any
else:

    class _AnyTensor(type):
        def __instancecheck__(cls, instance):
            return is_tensor(instance)

    class Tensor(metaclass=_AnyTensor):
        """Stands for any tensor in annotations and in `isinstance`. It has no instances."""


def dtype_of(tensor: Any) -> DType:
    """Return the dtype of any tensor."""
    if isinstance(tensor, np.ndarray):
        return array_dtype(tensor)
    dtype: DType = tensor.dtype
    return dtype if isinstance(tensor, TensorRecord) else from_torch_constant(dtype)


def lacks_data(tensor: Any) -> bool:
    """Whether this is a subclass of torch's tensor that only pretends to hold elements."""
    cls, torch = type(tensor), loaded_torch()
    if torch is None or cls is torch.Tensor or not is_torch_tensor(tensor):
        return False
    is_wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return bool(is_wrapper or torch.nn.parameter.is_lazy(tensor))


def require_data(tensor: Any) -> None:
    """Refuse to save a tensor with no data, such as a DTensor or a lazy parameter."""
    if lacks_data(tensor):
        raise UnsupportedValueError(
            f"a {type(tensor).__name__} holds no elements of its own; "
            "save a plain tensor in its place"
        )


def wrap_number(number: complex) -> Any:
    """Return a zero-dimensional array that `tensor_info` knows to stand for `number`."""
    array = np.array(number)
    set_tensor_info(array, _WRAPPED_NUMBER)
    return array


def _check_expansion(tensor: Any) -> None:
    """Refuse to expand a huge view of a few elements."""
    if isinstance(tensor, np.ndarray):
        if tensor.flags.c_contiguous:
            return
        stored = span_of(tensor)
    elif tensor.layout is require_torch().strided and not tensor.is_contiguous():
        stored = tensor.untyped_storage().nbytes()
    else:
        return
    limits.current().check_inflation(stored, tensor.nbytes, "the copy of an expanded tensor")


def clone(tensor: Any) -> Any:
    """Return a copy with memory of its own, and with the same `tensor_info`."""
    if tensor is UNDEFINED:
        return tensor
    info = tensor_info(tensor)
    copied: Any
    if not isinstance(tensor, TensorRecord):
        _check_expansion(tensor)
    if isinstance(tensor, TensorRecord):
        copied = tensor.with_parts([clone(part) for part in tensor.parts])
    elif isinstance(tensor, np.ndarray):
        copied = tensor.copy(order="K")
    elif info.is_parameter:
        copied = require_torch().nn.Parameter(tensor.detach().clone(), info.requires_grad)
    else:
        copied = tensor.detach().clone().requires_grad_(info.requires_grad)
    set_tensor_info(copied, info)
    return copied
