"""Reductions over consecutive stretches of one dimension."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.kernels.shape.indexing import require_indices
from ivalue.kernels.support.accumulating import combine
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require, require_kind
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT64, opmath
from ivalue.tensors.bridge import Array

_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    **dict.fromkeys(("max", "amax"), ("amax", -np.inf)),
    **dict.fromkeys(("min", "amin"), ("amin", np.inf)),
}


def _bounds(lengths: Array | None, offsets: Array | None, size: int, unsafe: bool) -> Array:
    """Return where each segment starts, and the last ends, once all are known to lie in `size`."""
    if offsets is None:
        if lengths is None:
            raise OperatorError("expected either lengths or offsets")
        require_indices(lengths, size + 1)
        offsets = np.cumulative_sum(lengths, axis=-1, dtype=INT64, include_initial=True)
        require(unsafe or (offsets[..., -1] == size).all(), f"the lengths must add up to {size}")
    require_indices(offsets, size + 1)
    require((np.diff(offsets) >= 0).all(), "the offsets must not decrease")
    return offsets


@kernel("aten::segment_reduce")
def segment_reduce(x: Array, how: str, *options: Any) -> Array:
    lengths, indices, offsets, axis, unsafe, initial = options
    require_kind(x.dtype, "f")
    require(indices is None, "segments cannot be given by indices")
    if how not in _REDUCTIONS:
        raise OperatorError(f"expected one of {', '.join(_REDUCTIONS)}, got {brief(how)}")
    axis = wrap_dim(axis, x.ndim)
    outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    bounds = _bounds(lengths, offsets, size, unsafe)
    require(bounds.shape[:-1] == outer, f"expected segments for each of {list(outer)} lines")
    counts, steps = np.diff(bounds), np.arange(size)
    covered = x[(bounds[..., :1] <= steps) & (steps < bounds[..., -1:])]
    combiner, neutral = _REDUCTIONS[how]
    result = np.full(counts.shape + inner, neutral if initial is None else initial, opmath(x.dtype))
    places = np.arange(counts.size).repeat(counts.ravel())
    combine(result, math.prod(inner), places, covered, combiner)
    if how == "mean":
        divisors = counts if initial is None else np.maximum(counts, 1)
        result /= divisors.reshape(counts.shape + (1,) * len(inner))
    return cast(result, x.dtype)
