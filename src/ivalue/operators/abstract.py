"""Abstract values: what is known of a value before a run.

| Abstract value | Stands for |
|---|---|
| a `TensorType` | a tensor; its dtype, its rank and each size may be unknown |
| a `NumberTensor` | an int64 tensor of no dimensions whose element is known, as traces keep sizes |
| a `SymInt` | an int |
| any other `Type` | some value of that type |
| a list or tuple of abstract values | a list or tuple of that length |
| anything else | itself |
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from ivalue.operators.binding import is_wrapped_number
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import TensorType
from ivalue.types.sizes import Size

Abstract: TypeAlias = Any


@dataclass(frozen=True)
class NumberTensor:
    """It holds only while nothing writes to the tensor."""

    value: Size
    type = TensorType(DType.int64, ())


def abstract_of(value: Any) -> Abstract:
    """Return a value with the type of each tensor in its place, also inside lists and tuples."""
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(map(abstract_of, value))
    if not is_tensor(value):
        return value
    if value is UNDEFINED:
        return model.TENSOR
    if is_wrapped_number(value):
        return value.item()
    is_ragged = isinstance(value, NestedTensor) or getattr(value, "is_nested", False)
    return TensorType(dtype_of(value), None if is_ragged else tuple(value.shape))
