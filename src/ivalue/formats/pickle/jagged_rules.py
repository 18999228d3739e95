"""Nested tensors of the jagged layout, which torch saves as a subclass around plain tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.formats.pickle.builder import Builder, Rule, expect, only_named

_MODULE = "torch.nested._internal.nested_tensor"
REBUILD, _CLASS = f"{_MODULE}._rebuild_njt", f"{_MODULE}.NestedTensor"
_DIM_RANGE = "torch._dynamo.decorators._DimRange"
OWN_STATE = ("_values", "_offsets", "_lengths", "_ragged_idx", "_metadata_cache")
"""The attributes that repeat the arguments of the call."""


def _indices(builder: Builder, tensor: Any) -> Any:
    torch = builder.reading.torch
    if expect(tensor, torch.Tensor).ndim != 1 or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError("its offsets and lengths must be vectors of integers")
    builder.budget.spend(len(tensor) // 8)
    return np.zeros(0, np.int64) if tensor.is_meta else tensor.cpu().numpy().astype(np.int64)


def jagged_tensor(builder: Builder, fields: Any) -> Any:
    """Return the torch tensor, once its offsets are known to fit: torch's kernels trust them."""
    torch = builder.reading.torch
    values = expect(expect(fields, dict)["values"], torch.Tensor)
    offsets, lengths = fields["offsets"], fields.get("lengths")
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
    # The public constructor makes a view, which is no leaf, and logs a warning.
    from torch.nested._internal.nested_tensor import NestedTensor

    requires_grad = expect(fields.get("requires_grad", False), bool)
    return NestedTensor(
        values.detach(), offsets, lengths=lengths, _ragged_idx=dim, requires_grad=requires_grad
    )


def _dim_range(builder: Builder) -> Any:
    """What `mark_dynamic` leaves on a tensor, as on the cached lengths of a jagged one."""
    return builder.stand_in(_DIM_RANGE, (), _finish_dim_range, "new")


def _finish_dim_range(builder: Builder, stand_in: Any, state: Any) -> Any:
    from torch._dynamo.decorators import _DimRange

    numbers = state.values() if type(state) is dict else expect(state, list)  # once it had no slots
    return _DimRange(*(expect(number, int, type(None)) for number in numbers))


RULES: dict[str, Rule] = {REBUILD: only_named, _CLASS: only_named, _DIM_RANGE: _dim_range}
"""For torch tensors only. NumPy has no such tensor, so there it stays as it was saved."""
