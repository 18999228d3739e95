"""Sums, moments and extremes over dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.shape.copies import contiguous
from ivalue.kernels.support.casting import cast, widen
from ivalue.kernels.support.checks import require, require_kind
from ivalue.kernels.support.memory import LARGE, contiguous_copy
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import reduced_axes, wrap_dim
from ivalue.operators.kernel_table import Call, Function, kernel
from ivalue.operators.promotion import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Dtype,
    accumulating_dtype,
    dtype_for,
    floating,
    opmath,
    promote_types,
    real_dtype,
)
from ivalue.tensors.bridge import Array

Dims = Sequence[int] | None

_SHORT = 2048
"""Up to this many float32 terms may be added one after another without visible error."""
_NARROW = 16
"""Rows up to this length are best turned into columns, since NumPy pays for each row."""
_ONES = {dtype: np.ones(_SHORT, dtype) for dtype in (FLOAT32, FLOAT64)}


class _Reduction(NamedTuple):
    """All that the plan of a sum depends on."""

    shape: tuple[int, ...]
    dtype: Dtype
    is_contiguous: bool
    dims: tuple[int, ...]
    keepdim: bool

    @property
    def axes(self) -> tuple[int, ...]:
        return reduced_axes(self.dims, len(self.shape))


def _count(shape: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod([shape[axis] for axis in axes])


def _summation(job: _Reduction, dtype: Dtype) -> Function:
    """Return a function that sums elements as `dtype`, giving that dtype's `opmath`."""
    shape, axes, keepdim, work = job.shape, job.axes, job.keepdim, opmath(dtype)
    if job.dtype != dtype or dtype != work:
        inner = _summation(job._replace(dtype=work), work)
        return lambda x: inner(cast(cast(x, dtype), work))
    first, last, count = min(axes, default=0), max(axes, default=0), _count(shape, axes)
    is_block = job.is_contiguous and last - first == len(axes) - 1
    outer, width = math.prod(shape[:first]), math.prod(shape[last + 1 :])
    kept = shape[:first] + (1,) * len(axes) * keepdim + shape[last + 1 :]
    if is_block and dtype in _ONES and 1 < count <= _SHORT and outer * width >= 8:
        # NumPy starts its loop afresh for each row, which BLAS does not.
        ones = _ONES[dtype][:count]
        if width == 1:
            return lambda x: x.reshape(outer, count).dot(ones).reshape(kept)
        return lambda x: (ones @ x.reshape(outer, count, width)).reshape(kept)
    if is_block and count > _SHORT and 1 < width <= _NARROW:
        lines = (outer, count, width)
        return lambda x: contiguous_copy(x.reshape(lines).mT).sum(-1, dtype).reshape(kept)
    # NumPy adds pairwise only along the dimension that is innermost in memory.
    is_lossy = dtype == FLOAT32 and count > _SHORT and not (is_block and width == 1)
    add = partial(np.add.reduce, axis=axes, dtype=FLOAT64 if is_lossy else dtype, out=...)
    if job.is_contiguous and not is_lossy:
        return partial(add, keepdims=keepdim)
    return lambda x: np.asarray(add(x, keepdims=keepdim), dtype, order="C")


def _plan_sum(job: _Reduction, code: int | None) -> Function:
    dtype = accumulating_dtype(job.dtype, code)
    total = _summation(job, dtype)
    return total if opmath(dtype) == dtype else lambda x: cast(total(x), dtype)


def _plan_mean(job: _Reduction, code: int | None) -> Function:
    dtype = job.dtype if code is None else dtype_for(code)
    require_kind(dtype, "fc")
    total = _summation(job, opmath(dtype))
    count = np.array(_count(job.shape, job.axes), opmath(dtype))

    def mean(x: Array) -> Any:
        result = total(x)
        return np.divide(result, count, result)

    return mean if opmath(dtype) == dtype else lambda x: cast(mean(x), dtype)


def _planner(make_plan: Function) -> Function:
    """Remember the plans of a reduction, which depend on the layout of its input alone."""
    recall = lru_cache(512)(lambda option, *job: make_plan(_Reduction(*job), option))

    def plan(x: Array, dims: Dims, keepdim: bool, option: Any) -> Any:
        return recall(option, x.shape, x.dtype, x.flags.c_contiguous, tuple(dims or ()), keepdim)

    return plan


def _register_planned(names: str, plan: Function) -> None:
    kernel(*aten(names), shaped=lambda x, *options: Call(plan(x, *options), (x,)))(
        lambda x, *options: plan(x, *options)(x)
    )


def _register_sum(make_plan: Function, whole: str, by_dims: str) -> Function:
    plan = _planner(make_plan)
    _register_planned(whole, lambda x, code: plan(x, None, False, code))
    _register_planned(by_dims, plan)
    return lambda x, dims, keepdim, code=None: plan(x, dims, keepdim, code)(x)


total = _register_sum(_plan_sum, "sum", "sum.dim_IntList")
mean = _register_sum(_plan_mean, "mean", "mean.dim")


@kernel("aten::sum_to_size")
def sum_to_size(x: Array, shape: list[int]) -> Any:
    padded = [1] * (x.ndim - len(shape)) + list(shape)
    if len(shape) > x.ndim or np.broadcast_shapes(padded, x.shape) != x.shape:
        raise OperatorError(f"the shape {shape} does not expand to {list(x.shape)}")
    dims = [at for at in range(x.ndim) if padded[at] != x.shape[at] or at < x.ndim - len(shape)]
    return total(x, dims, True).reshape(shape) if dims or not shape else x


@kernel("aten::nansum")
def nansum(x: Array, dims: Dims, keepdim: bool, code: int | None) -> Any:
    return total(np.where(x != x, np.zeros((), x.dtype), x), dims, keepdim, code)


@kernel("aten::nanmean")
def nanmean(x: Array, dims: Dims, keepdim: bool, code: int | None) -> Array:
    require_kind(x.dtype, "fc")
    sums = nansum(x, dims, keepdim, code)
    require_kind(sums.dtype, "fc")
    return cast(widen(sums) / total(np.asarray(x == x), dims, keepdim), sums.dtype)


def _reduce(ufunc: np.ufunc, x: Array, axes: tuple[int, ...], keepdim: bool) -> Array:
    wide = widen(x)
    return np.asarray(
        ufunc.reduce(wide, axes, wide.dtype, out=..., keepdims=keepdim), x.dtype, order="C"
    )


@kernel("aten::prod.dim_int")
def product(x: Array, dim: int | None, keepdim: bool, code: int | None) -> Array:
    x = cast(x, accumulating_dtype(x.dtype, code))
    return _reduce(np.multiply, x, reduced_axes(_listed(dim), x.ndim), keepdim)


kernel("aten::prod")(lambda x, code: product(x, None, False, code))


def _listed(dim: int | Dims) -> Dims:
    return [dim] if isinstance(dim, int) else dim


def _extreme(ufunc: np.ufunc, find: Function) -> Function:
    def run(x: Array, dims: int | Dims = None, keepdim: bool = False) -> Array:
        require_kind(x.dtype, "bif")
        axes = reduced_axes(_listed(dims), x.ndim)
        if axes == (x.ndim - 1,) and x.size >= LARGE and x.shape[-1] <= _NARROW:
            columns = _reduce(ufunc, contiguous_copy(np.moveaxis(x, -1, 0)), (0,), False)
            return columns[..., None] if keepdim else columns
        if axes == (x.ndim - 1,) and 0 < x.shape[-1] < min(512, x.size // 256):
            # A search starts on each of many short rows sooner than a reduction does.
            return picked(x, -1, keepdim, partial(find, axis=-1))[0]
        return _reduce(ufunc, x, axes, keepdim)

    return run


amax = kernel("aten::amax", "aten::max")(_extreme(np.maximum, np.argmax))
amin = kernel("aten::amin", "aten::min")(_extreme(np.minimum, np.argmin))
kernel(*aten("aminmax _aminmax _aminmax.dim"))(
    lambda *arguments: (amin(*arguments), amax(*arguments))
)


def _register_position(name: str) -> None:
    find = getattr(np.ndarray, f"arg{name}")

    @kernel(f"aten::arg{name}")
    def position(x: Array, dim: int | None, keepdim: bool) -> Array:
        require_kind(x.dtype, "if")
        axis = None if dim is None else wrap_dim(dim, x.ndim)
        return np.asarray(find(widen(x), axis if x.ndim else None, keepdims=keepdim), INT64)

    @kernel(f"aten::{name}.dim")
    def value_and_position(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        require_kind(x.dtype, "bif")
        return picked(x, dim, keepdim, lambda rows: find(rows, -1))


def picked(x: Array, dim: int, keepdim: bool, choose: Function) -> tuple[Array, Array]:
    """Return one element from along `dim`, and its position, as `choose` finds it in each row."""
    dim = wrap_dim(dim, x.ndim)
    if x.ndim and not x.shape[dim]:
        raise OperatorError(f"cannot pick an element from dimension {dim}, which is empty")
    order = [*range(dim), *range(dim + 1, x.ndim), dim]
    rows = contiguous(x.transpose(order)).reshape(-1, x.shape[dim]) if x.ndim else x.reshape(1, 1)
    positions = np.asarray(choose(widen(rows)), INT64, order="C")
    shape = x.shape[:dim] + (1,) * (keepdim and x.ndim > 0) + x.shape[dim + 1 :]
    return rows[np.arange(len(rows)), positions].reshape(shape), positions.reshape(shape)


_register_position("max")
_register_position("min")


def _truth(ufunc: np.ufunc) -> Function:
    def run(x: Array, dims: int | Dims = None, keepdim: bool = False) -> Array:
        axes = () if dims == [] else reduced_axes(_listed(dims), x.ndim)
        result = _reduce(ufunc, cast(x, BOOL), axes, keepdim)
        return result.astype(x.dtype) if x.dtype == np.uint8 else result

    return run


kernel(*aten("all all.dim all.dims _is_all_true"))(_truth(np.logical_and))
kernel(*aten("any any.dim any.dims _is_any_true"))(_truth(np.logical_or))
kernel(*aten("count_nonzero count_nonzero.dim_IntList"))(
    lambda x, dims: total(cast(x, BOOL), _listed(dims), False)
)


def _plan_spread(job: _Reduction, correction: Any, is_root: bool, with_mean: bool) -> Function:
    """Plan the variance, or its root, from the gaps to the mean: a sum of squares would cancel.

    As in torch, the work is in double precision, and equal elements give exactly zero.
    """
    require_kind(job.dtype, "fc")
    dtype, work = job.dtype, promote_types(opmath(job.dtype), FLOAT64)
    centre_of = _plan_mean(job._replace(dtype=work, keepdim=True), None)
    total_of = _summation(job._replace(dtype=FLOAT64), FLOAT64)
    freedom = _count(job.shape, job.axes) - (1 if correction is None else correction)
    divisor, result_dtype = np.array(max(freedom, 0), FLOAT64), real_dtype(dtype)

    def spread(x: Array) -> Any:
        gaps = widen(x).astype(work)
        centre = centre_of(gaps)
        gaps -= centre
        if dtype == work:  # there were no digits to spare, so the mean was rounded
            gaps -= centre_of(gaps)
        gaps = gaps if work == FLOAT64 else np.absolute(gaps, out=...)
        result = total_of(np.multiply(gaps, gaps, gaps))
        np.divide(result, divisor, result)
        result = cast(np.sqrt(result, result) if is_root else result, result_dtype)
        return (result, cast(centre, dtype).reshape(result.shape)) if with_mean else result

    return spread


def _register_spread(name: str) -> None:
    plan = _planner(partial(_plan_spread, is_root="std" in name, with_mean="mean" in name))
    # The older overloads pass `unbiased`, which is a correction of 1 or 0.
    _register_planned(name, lambda x, unbiased: plan(x, None, False, unbiased))
    _register_planned(
        f"{name}.dim {name}.correction",
        lambda x, dims, correction, keepdim: plan(x, dims, keepdim, correction),
    )


for _name in ("var", "std", "var_mean", "std_mean"):
    _register_spread(_name)


@kernel(*aten("logsumexp special_logsumexp"))
def logsumexp(x: Array, dims: list[int], keepdim: bool) -> Array:
    dtype = floating(x.dtype)
    x = cast(x, opmath(dtype))
    require(dims or not x.ndim or keepdim, "expected the dimensions to reduce")
    if not x.size:
        return cast(np.log(total(x, dims, keepdim)), dtype)
    peak = amax(x.real, dims, True)
    peak[np.isinf(peak)] = 0
    shifted = np.subtract(x, peak, out=...)
    sums = total(np.exp(shifted, shifted), dims, keepdim)
    return cast(np.log(sums) + peak.reshape(sums.shape), dtype)


@kernel("aten::trace")
def trace(x: Array) -> Any:
    require(x.ndim == 2, f"expected a matrix, got {x.ndim} dimensions")
    require_kind(x.dtype, "ifc")
    return total(x.diagonal(), None, False)
