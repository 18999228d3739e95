"""Running totals, extremes and differences along one dimension."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from ivalue.kernels.math.arithmetic import divide, multiply, plus, subtract
from ivalue.kernels.math.elementary import log_add_exp
from ivalue.kernels.math.reductions import total
from ivalue.kernels.shape.joins import cat
from ivalue.kernels.shape.views import along
from ivalue.kernels.support.casting import cast, widen
from ivalue.kernels.support.checks import require, require_kind
from ivalue.kernels.support.pieces import in_pieces
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import wrap_dim, wrap_dims
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT64,
    accumulating_dtype,
    floating,
    kind_of,
    opmath,
    result_type,
)
from ivalue.tensors.bridge import Array

_DOUBLED = {FLOAT32: FLOAT64, COMPLEX64: COMPLEX128}
_BLOCK = 16
_TRIANGLE = np.tri(_BLOCK).T.copy()
_WORTH_BLOCKS = 1 << 13


def _accumulated(ufunc: np.ufunc, x: Array, dim: int) -> Array:
    # Torch's running value is twice as precise as the elements.
    work = _DOUBLED.get(x.dtype) or opmath(x.dtype)
    running, dim = np.array(x, work, order="C", ndmin=1), wrap_dim(dim, x.ndim)
    if running.size < 256 * running.shape[dim] or dim == running.ndim - 1:
        ufunc.accumulate(running, dim, work, running)
    else:  # `accumulate` is not vectorised across the other dimensions
        for earlier, later in pairwise(running.swapaxes(0, dim)):
            ufunc(earlier, later, out=later)
    return cast(running, x.dtype).reshape(x.shape)


@kernel("aten::cumsum")
def cumsum(x: Array, dim: int, code: int | None = None) -> Array:
    x = cast(x, accumulating_dtype(x.dtype, code))
    is_long = x.size >= _WORTH_BLOCKS and x.shape[-1] >= 2 * _BLOCK
    if is_long and x.dtype == FLOAT32 and wrap_dim(dim, x.ndim) == x.ndim - 1:
        rows, result = x.reshape(-1, x.shape[-1]), np.empty(x.shape, FLOAT32)
        sums = result.reshape(rows.shape)
        in_pieces(
            lambda piece: _sum_in_blocks(rows[piece], sums[piece]), len(rows), 2 * x.shape[-1]
        )
        return result
    return _accumulated(np.add, x, dim)


def _sum_in_blocks(rows: Array, out: Array) -> None:
    """Multiply each block of a row by a triangle of ones, starting from the sum before it.

    `accumulate` waits for each addition in turn. In float64, their order hardly shows in float32.
    """
    count, length = rows.shape
    padded = np.empty((count, length + -length % _BLOCK))
    padded[:, :length], padded[:, length:] = rows, 0
    blocks = padded.reshape(-1, _BLOCK)
    totals = blocks.dot(_TRIANGLE[0]).reshape(count, -1).cumsum(1)
    if np.isfinite(totals[:, -1]).all():  # or the triangle's zeros would spread NaN backwards
        padded[:, _BLOCK::_BLOCK] += totals[:, :-1]
        out[...] = (blocks @ _TRIANGLE).reshape(padded.shape)[:, :length]
    else:
        out[...] = _accumulated(np.add, rows, 1)


@kernel("aten::cumprod")
def cumprod(x: Array, dim: int, code: int | None) -> Array:
    return _accumulated(np.multiply, cast(x, accumulating_dtype(x.dtype, code)), dim)


@kernel("aten::logcumsumexp", "aten::_logcumsumexp")
def logcumsumexp(x: Array, dim: int) -> Array:
    require_kind(x.dtype, "fc")
    if kind_of(x.dtype) == "f":
        return _accumulated(np.logaddexp, x, dim)
    result = x.copy()
    rows = np.atleast_1d(result).swapaxes(0, wrap_dim(dim, x.ndim))
    for at in range(1, len(rows)):
        rows[at] = log_add_exp(rows[at - 1], rows[at])
    return result


def _running_extreme(ufunc: np.ufunc) -> Function:
    def run(x: Array, dim: int) -> tuple[Array, Array]:
        require_kind(x.dtype, "bif")
        dim, wide = wrap_dim(dim, x.ndim), np.atleast_1d(widen(x))
        values = ufunc.accumulate(wide, dim, out=np.empty(wide.shape, wide.dtype))
        places = np.arange(wide.shape[dim], dtype=INT64).reshape(-1, *[1] * (wide.ndim - dim - 1))
        latest = np.maximum.accumulate(places * ((wide == values) | (wide != wide)), dim)
        return cast(values, x.dtype).reshape(x.shape), np.ascontiguousarray(latest).reshape(x.shape)

    return run


kernel("aten::cummax")(_running_extreme(np.maximum))
kernel("aten::cummin")(_running_extreme(np.minimum))


def _neighbours(x: Array, dim: int) -> tuple[Array, Array]:
    return x[along(dim, slice(1, None))], x[along(dim, slice(-1))]


@kernel("aten::diff")
def diff(x: Array, order: int, dim: int, before: Array | None = None, after: Any = None) -> Any:
    require(x.ndim, "expected a tensor with at least one dimension")
    require(order >= 0, f"expected an order from 0 up, got {order}")
    dim = wrap_dim(dim, x.ndim)
    if order and (before is not None or after is not None):
        x = cat([part for part in (before, x, after) if part is not None], dim)
    if not order or not x.shape[dim]:
        return x.copy()
    for _ in range(min(order, x.shape[dim])):
        later, earlier = _neighbours(x, dim)
        x = later ^ earlier if x.dtype == BOOL else subtract(later, earlier, 1)
    return x


def _twice_the_areas(y: Array, spacing: Any, dim: int) -> Any:
    """Return those of the trapezoids between neighbours. `spacing` is a number, or the points."""
    require_kind(y.dtype, "ifc")
    if isinstance(spacing, np.ndarray):
        require_kind(spacing.dtype, "ifc")
        if spacing.ndim == 1:
            require(len(spacing) == y.shape[dim], "expected one x for each y")
            spacing = spacing.reshape(-1, *[1] * (y.ndim - dim - 1))
        spacing = diff(spacing[(None,) * (y.ndim - spacing.ndim)], 1, dim)
    return multiply(plus(*_neighbours(y, dim)), spacing)


@kernel(*aten("trapezoid.x trapezoid.dx trapz.x trapz.dx"))
def trapezoid(y: Array, spacing: Any, dim: int) -> Any:
    dim = wrap_dim(dim, y.ndim)
    if not y.shape[dim]:
        return np.zeros(y.shape[:dim] + y.shape[dim + 1 :], y.dtype)
    return divide(total(_twice_the_areas(y, spacing, dim), [dim], False), 2.0)


@kernel(*aten("cumulative_trapezoid.x cumulative_trapezoid.dx"))
def cumulative_trapezoid(y: Array, spacing: Any, dim: int) -> Any:
    dim = wrap_dim(dim, y.ndim)
    return divide(cumsum(_twice_the_areas(y, spacing, dim), dim), 2.0)


def _slope(x: Array, spacing: Any, dim: int, edge_order: Any) -> Array:
    require_kind(x.dtype, "ifc")
    dtype = floating(result_type(x, spacing))
    return cast(np.gradient(widen(cast(x, dtype)), spacing, axis=dim, edge_order=edge_order), dtype)


@kernel(
    *aten("gradient.scalarint gradient.scalararray gradient.scalarrayint gradient.scalarrayarray"),
    *aten("gradient.tensorarrayint gradient.tensorarray"),
)
def gradient(x: Array, spacing: Any, dims: Any, edge_order: int) -> list[Array]:
    require(edge_order in (1, 2), f"expected an edge_order of 1 or 2, got {edge_order}")
    require(x.dtype != np.uint8, "differences of uint8 would wrap around")
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    if not isinstance(spacing, list):
        spacing = [1 if spacing is None else spacing] * len(dims)
    require(len(spacing) == len(dims), "expected one spacing for each dimension")
    pairs = zip(spacing, wrap_dims(dims, x.ndim), strict=True)
    return [_slope(x, step, dim, edge_order) for step, dim in pairs]


kernel("aten::gradient.array")(lambda x, dims, edge_order: gradient(x, None, dims, edge_order))
