"""Nested tensors of the jagged layout, which torch saves as a subclass around plain tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.formats.pickle.builder import Builder, Rule, expect, only_named
from ivalue.formats.storages import with_data
from ivalue.tensors.bridge import Array, to_numpy
from ivalue.tensors.info import tensor_info
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.saved_info import with_info
from ivalue.tensors.tensor_record import part_dtype
from ivalue.types.dtypes import DType

_MODULE = "torch.nested._internal.nested_tensor"
REBUILD, _CLASS = f"{_MODULE}._rebuild_njt", f"{_MODULE}.NestedTensor"
_DIM_RANGE = "torch._dynamo.decorators._DimRange"
OWN_STATE = ("_values", "_offsets", "_lengths", "_ragged_idx", "_metadata_cache")
"""The attributes that repeat the arguments of the call."""


def _indices(builder: Builder, tensor: Any) -> Array:
    if tensor.ndim != 1 or part_dtype(tensor) not in (DType.int32, DType.int64):
        raise ValueError("its offsets and lengths must be vectors of integers")
    builder.budget.spend(len(tensor) // 8)
    return (
        np.zeros(0, np.int64)
        if tensor_info(tensor).device.type == "meta"
        else (to_numpy(tensor).astype(np.int64))
    )


def jagged_tensor(builder: Builder, fields: Any) -> Any:
    """Return the tensor, once its offsets are known to fit: torch's kernels trust them."""
    torch = builder.reading.torch
    parts = [expect(fields, dict)["values"], fields["offsets"], fields.get("lengths")]
    values, offsets, lengths = with_data(parts, builder.reading)
    expect(values, np.ndarray if torch is None else torch.Tensor)
    dim = expect(fields.get("_ragged_idx", 1), int)
    if not 1 <= dim <= values.ndim:
        raise ValueError(f"its values have no dimension {dim - 1}")
    bounds = _indices(builder, offsets)
    starts, extent = bounds[:-1], values.shape[dim - 1]
    counts = np.diff(bounds) if lengths is None else _indices(builder, lengths)
    if len(counts) != len(starts) or not len(offsets):
        raise ValueError("its offsets and lengths do not fit together")
    if np.any((starts < 0) | (starts > extent) | (counts < 0) | (counts > extent - starts)):
        raise ValueError("its offsets reach outside its values")
    requires_grad = expect(fields.get("requires_grad", False), bool)
    if torch is None:
        info = builder.reading.info_for(str(tensor_info(values).device), requires_grad)
        return with_info(_as_strided(builder, values, dim - 1, starts, counts), info)
    # The public constructor makes a view, which is no leaf, and logs a warning.
    from torch.nested._internal.nested_tensor import NestedTensor as Jagged

    return Jagged(
        values.detach(), offsets, lengths=lengths, _ragged_idx=dim, requires_grad=requires_grad
    )


def _as_strided(builder: Builder, values: Array, axis: int, starts: Array, counts: Array) -> Any:
    """Return the same rows as a `NestedTensor`, which is the one nested form of arrays."""
    from ivalue.tensors.packing import contiguous_strides

    builder.budget.spend(len(starts) * values.ndim // 8)
    builder.budget.spend_bytes(0 if values.flags.c_contiguous else values.nbytes)
    steps = contiguous_strides(values.shape)
    sizes, strides = (
        np.tile(np.array(row, np.int64), (len(starts), 1)) for row in (values.shape, steps)
    )
    sizes[:, axis] = counts
    return NestedTensor(sizes, strides, starts * steps[axis], values.ravel())


def _dim_range(builder: Builder) -> Any:
    """What `mark_dynamic` leaves on a tensor, as on the cached lengths of a jagged one."""
    return builder.stand_in(_DIM_RANGE, (), _finish_dim_range, "new")


def _finish_dim_range(builder: Builder, stand_in: Any, state: Any) -> Any:
    numbers = state.values() if type(state) is dict else expect(state, list)  # once it had no slots
    bounds = tuple(expect(number, int, type(None)) for number in numbers)
    if builder.reading.torch is None:
        return bounds
    from torch._dynamo.decorators import _DimRange

    return _DimRange(*bounds)


RULES: dict[str, Rule] = {REBUILD: only_named, _CLASS: only_named, _DIM_RANGE: _dim_range}
