"""Copies with their elements repeated, reversed, rotated, or kept on one side of a diagonal."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.shape.indexing import require_indices
from ivalue.kernels.shape.views import along, diagonal
from ivalue.kernels.support.checks import require
from ivalue.kernels.support.memory import preserved_order
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import wrap_dim, wrap_dims
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import BOOL, INT64
from ivalue.tensors.bridge import Array


@kernel("aten::repeat")
def repeat(x: Array, counts: list[int]) -> Array:
    if len(counts) < x.ndim or min(counts, default=0) < 0:
        raise OperatorError(f"cannot repeat {x.ndim} dimensions {counts} times")
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    pairs = list(zip(counts, shape, strict=True))
    result = np.empty([count * size for count, size in pairs], x.dtype)
    copies = result.reshape([length for pair in pairs for length in pair])
    copies[...] = x.reshape([length for size in shape for length in (1, size)])
    return result


kernel("aten::tile")(lambda x, counts: repeat(x, [1] * (x.ndim - len(counts)) + list(counts)))


@kernel(*aten("repeat_interleave.self_Tensor repeat_interleave.self_int"))
def repeat_interleave(x: Array, counts: Any, dim: int | None, length: int | None) -> Array:
    if isinstance(counts, np.ndarray):
        require_indices(counts)
    axis = 0 if dim is None else wrap_dim(dim, x.ndim)
    result = (x.ravel() if dim is None else x).repeat(counts, axis)
    if length not in (None, result.shape[axis]):
        raise OperatorError(f"expected output_size {result.shape[axis]}, got {length}")
    return result


@kernel("aten::repeat_interleave.Tensor")
def repeat_positions(counts: Array, length: int | None) -> Array:
    require(counts.ndim == 1, "expected a vector of counts")
    return repeat_interleave(np.arange(len(counts), dtype=counts.dtype), counts, 0, length)


@kernel("aten::flip")
def flip(x: Array, dims: list[int]) -> Array:
    axes = wrap_dims(dims, x.ndim)
    steps: list[Any] = [slice(None, None, -1 if at in axes else 1) for at in range(x.ndim)]
    return x[(*steps, ...)].copy(preserved_order(x))


kernel("aten::fliplr")(lambda x: np.fliplr(x).copy(preserved_order(x)))
kernel("aten::flipud")(lambda x: np.flipud(x).copy(preserved_order(x)))
kernel("aten::rot90")(lambda x, turns, dims: np.rot90(x, turns, dims).copy("K"))


@kernel("aten::roll")
def roll(x: Array, shifts: list[int], dims: list[int]) -> Array:
    require(len(shifts) == (len(dims) or 1), "expected one shift for each dimension")
    if not dims:
        return roll(x.ravel(), shifts, [0]).reshape(x.shape)
    if len(dims) > 1 or not x.size:
        return np.ascontiguousarray(np.roll(x, shifts, dims))
    cut = -shifts[0] % x.shape[dims[0]]
    parts = x[along(dims[0], slice(cut, None))], x[along(dims[0], slice(cut))]
    return np.concatenate(parts, dims[0], np.empty(x.shape, x.dtype))


def _triangle(is_lower: bool) -> Function:
    def run(x: Array, offset: int) -> Array:
        require(x.ndim >= 2, f"expected at least 2 dimensions, got {x.ndim}")
        rows, columns = x.shape[-2:]
        below = np.tri(rows, columns, max(-rows, min(offset - (not is_lower), columns)), BOOL)
        result = np.zeros(x.shape, x.dtype)
        np.copyto(result, x, where=below if is_lower else ~below)
        return result

    return run


kernel("aten::tril")(_triangle(True))
kernel("aten::triu")(_triangle(False))


@kernel("aten::diag_embed")
def diag_embed(x: Array, offset: int, first: int = -2, second: int = -1) -> Array:
    shape, side = list(x.shape[:-1]), x.shape[-1] + abs(offset)
    for dim in sorted(wrap_dims([first, second], x.ndim + 1)):
        shape.insert(dim, side)
    result = np.zeros(shape, x.dtype)
    diagonal(result, offset, first, second)[...] = x
    return result


@kernel("aten::diag")
def diag(x: Array, offset: int) -> Array:
    require(x.ndim in (1, 2), f"expected a vector or a matrix, got {x.ndim} dimensions")
    return diag_embed(x, offset) if x.ndim == 1 else diagonal(x, offset, 0, 1).copy()


kernel("aten::diagflat")(lambda x, offset: diag_embed(x.ravel(), offset))


@kernel("aten::combinations")
def combinations(x: Array, length: int, with_replacement: bool) -> Array:
    require(x.ndim == 1 and length >= 0, "expected a vector and a length from 0 up")
    if not length:
        return np.zeros(0, x.dtype)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return x[np.fromiter(choose(range(len(x)), length), np.dtype((INT64, (length,))))]
