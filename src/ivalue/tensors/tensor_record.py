"""The base of the tensors that are not one dense array, and the two that hold no data.

A record is what such a tensor is without torch, and also the form in which it is written and
sent: dense `parts` and a few plain numbers. Its constructor checks that they fit together.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ivalue import limits
from ivalue.errors import ConversionError, UnsupportedValueError, brief
from ivalue.stored import stable_name
from ivalue.tensors.bridge import (
    Array,
    array_dtype,
    from_torch_constant,
    is_torch_tensor,
    require_torch,
    to_numpy,
    to_torch,
    to_torch_constant,
)
from ivalue.tensors.views import is_shape, span_of
from ivalue.types.dtypes import DType


def require(condition: object, problem: str, *shown: object) -> None:
    """Raise unless `condition` holds. Only then is each `{}` of `problem` filled in."""
    if not condition:
        raise ConversionError(problem.format(*map(brief, shown)))


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    require(is_shape(shape), "expected a shape, got {}", shape)
    return tuple(shape)


def part_dtype(part: Any) -> DType:
    if isinstance(part, np.ndarray):
        return array_dtype(part)
    if isinstance(part, TensorRecord) and part.is_dense:
        return part.dtype
    require(is_torch_tensor(part), "expected a dense tensor, got {}", part)
    dtype: DType = from_torch_constant(part.dtype)
    return dtype


def part_as_torch(part: Any) -> Any:
    return to_torch(part) if isinstance(part, np.ndarray) else part


def readable_part(part: Any, what: str) -> Array:
    """Return a part as an array, unless it expands a few bytes to more than may be read."""
    array = to_numpy(part)
    limits.current().check_inflation(span_of(array), array.nbytes, what)
    return array


class TensorRecord:
    """Base of the records. The last of `parts`, if there are any, holds the elements."""

    __slots__ = ("__weakref__", "dtype", "parts", "shape")
    dtype: DType
    shape: tuple[int, ...]
    parts: tuple[Any, ...]
    is_dense = False
    """True of a `TensorRef`, which stands for one array and may be a part of another record."""

    def with_parts(self, parts: Sequence[Any]) -> Self:
        """Return the same record around copies or conversions of its parts."""
        other = copy.copy(self)
        other.parts = tuple(parts)
        if other.parts and self.dtype.category != "quantized":
            other.dtype = part_dtype(other.parts[-1])
        return other

    def to_dense(self) -> Array:
        """Return the elements as a new array; a quantized tensor gives float32."""
        raise UnsupportedValueError(f"{self!r} has no dense form")

    def to_torch(self) -> Any:
        """Return the torch tensor, on the device of the parts and sharing them where it can."""
        raise UnsupportedValueError(f"{self!r} has no form as a torch tensor")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, {list(self.shape)})"


@stable_name("ivalue")
class UndefinedTensor(TensorRecord):
    """The type of `UNDEFINED`, the tensor that is no tensor."""

    __slots__ = ()

    def __init__(self) -> None:
        self.dtype, self.shape, self.parts = DType.float32, (0,), ()

    def __reduce__(self) -> str:
        return "UNDEFINED"

    def __repr__(self) -> str:
        return "UNDEFINED"


UNDEFINED = UndefinedTensor()


@stable_name("ivalue")
class MetaTensor(TensorRecord):
    """A tensor on the meta device: a dtype and a layout, with no data."""

    __slots__ = ("strides",)

    def __init__(self, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.dtype, self.parts = dtype, ()
        self.shape, self.strides = checked_shape(shape), checked_shape(strides)
        require(isinstance(dtype, DType), "expected a dtype, got {}", dtype)
        require(len(shape) == len(strides), "a meta tensor needs one stride for each dimension")

    def to_torch(self) -> Any:
        dtype = to_torch_constant(self.dtype)
        return require_torch().empty_strided(self.shape, self.strides, dtype=dtype, device="meta")


def parts_of(tensor: Any) -> Sequence[Any]:
    """Return the dense parts of a record. Any other tensor is its own one part."""
    return tensor.parts if isinstance(tensor, TensorRecord) and not tensor.is_dense else (tensor,)
