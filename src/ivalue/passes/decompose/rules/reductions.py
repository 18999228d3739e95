"""Reductions, scans, norms and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from ivalue.operators.dims import reduced_axes
from ivalue.passes.builder.handles import (
    Number,
    Shape,
    Tensor,
    call,
    emit,
    emit_tensor,
    size_product,
)
from ivalue.passes.decompose.operands import (
    cast,
    cat,
    dim_of,
    dtype_or,
    floating,
    full,
    is_complex,
    is_exact,
    real_only,
    replaced,
    where,
    widened,
)
from ivalue.passes.decompose.rules.creation import offsets, to
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, SymInt, UndecidedError, maximum

Dims = Sequence[int] | int | None


def axes_of(x: Tensor, dims: Dims) -> list[int]:
    return sorted(reduced_axes([dims] if isinstance(dims, int) else dims, x.rank))


def count_over(x: Tensor, dims: Dims) -> Size:
    return size_product([x.shape[dim] for dim in axes_of(x, dims)])


def _reduce(name: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(x, dims)
    if all(x.shape[dim] == 1 for dim in axes):
        return x if keepdim else x.squeeze(axes)
    options = {"dtype": x.dtype} if name == "sum.dim_IntList" and is_exact(x) else {}
    return emit_tensor(name, x, axes, bool(keepdim), **options)


def _accumulated(x: Tensor, code: int | None) -> Tensor:
    return cast(x, dtype_or(code, DType.int64 if is_exact(x) else x.dtype))


@normal_form("sum.dim_IntList")
def total(x: Tensor, dims: Dims, keepdim: bool = False, code: int | None = None) -> Tensor:
    x = _accumulated(x, code)
    if x.dtype is DType.bool:
        return cast(total(x, dims, keepdim), DType.bool)
    return _reduce("sum.dim_IntList", x, dims, keepdim)


@normal_form("mean.dim")
def mean(x: Tensor, dims: Dims, keepdim: bool = False, code: int | None = None) -> Tensor:
    return _reduce("mean.dim", to(x, code), dims, keepdim)


def _extreme(name: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    numbers = cast(x, DType.uint8) if x.dtype is DType.bool else x
    return cast(_reduce(f"{name}.", numbers, dims, keepdim), x.dtype)


def _position(name: str, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None or not x.rank:
        return _position(name, x.ravel(), 0, False).reshape([1] * x.rank if keepdim else [])
    numbers = cast(x, DType.uint8) if x.dtype is DType.bool else x
    return emit_tensor(f"{name}.", numbers, dim_of(x, dim), bool(keepdim))


for _name in "max", "min":
    normal_form(f"a{_name}")(decomposition(_name)(partial(_extreme, f"a{_name}")))
    normal_form(f"arg{_name}")(partial(_position, f"arg{_name}"))
    decomposition(f"{_name}.dim")(
        lambda *it, name=_name: (_extreme(f"a{name}", *it), _position(f"arg{name}", *it))
    )


@normal_form("prod.dim_int")
def product(x: Tensor, dim: int, keepdim: bool = False, code: int | None = None) -> Tensor:
    x = _accumulated(x, code)
    if x.rank and x.shape[dim] in (1, 2, 3):
        factors: list[Tensor] = call("unbind.int", x, dim)
        return reduce(Tensor.__mul__, [it.unsqueeze(dim) if keepdim else it for it in factors])
    if x.rank:
        x = emit("prod.dim_int", x, dim_of(x, dim), bool(keepdim), dtype=x.dtype)
    return x


@normal_form("cumsum")
def cumsum(x: Tensor, dim: int, code: int | None) -> Tensor:
    x = _accumulated(x, code)
    if x.rank:
        x = emit("cumsum.", x, dim_of(x, dim), dtype=x.dtype)
    return x


def _truth(is_all: bool, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    flags = cast(x, DType.bool)
    if dims != []:
        counts = total(~flags if is_all else flags, dims, keepdim)
        flags = counts.eq(0) if is_all else counts > 0
    return cast(flags, DType.uint8) if x.dtype is DType.uint8 else flags


decomposition("sum")(lambda x, code: total(x, None, False, code))
decomposition("mean")(lambda x, code: mean(x, None, False, code))
decomposition("mean.dim")(
    widened(lambda x, dims, keep, _: total(x, dims, keep) / count_over(x, dims))
)
decomposition("prod")(lambda x, code: product(x.ravel(), 0, False, code))
decomposition("any")(partial(_truth, False))
decomposition("all")(partial(_truth, True))
decomposition("count_nonzero")(lambda x, dims: total(cast(x, DType.bool), dims))
decomposition("aminmax")(lambda *it: (_extreme("amin", *it), _extreme("amax", *it)))
decomposition("_aminmax")(
    lambda x, dim=None, keeps=False: call("aminmax.", x, dim=dim, keepdim=keeps)
)
decomposition("_is_all_true")(lambda x: x.all())
decomposition("_is_any_true")(lambda x: x.any())
decomposition("nansum")(lambda x, *it: total(where(x.isnan(), full([], 0, x.dtype), x), *it))
decomposition("nanmean")(
    lambda x, dims, keep, code: x.nansum(dims, keep, dtype=code) / total(~x.isnan(), dims, keep)
)
decomposition("trace")(lambda x: total(x.diagonal(), None))
decomposition("equal")(lambda x, y: _is_equal(x, y))
decomposition("allclose")(lambda x, *it: call("Bool.Tensor", x.isclose(*it).all()))


def _is_equal(x: Tensor, y: Tensor) -> Any:
    if x.shape == y.shape:
        return call("Bool.Tensor", x.eq(y).all())
    if any(isinstance(it, SymInt) for it in x.shape + y.shape) and x.rank == y.rank:
        raise UndecidedError("whether two shapes are equal")
    return False


@decomposition("sum_to_size")
def sum_to_size(x: Tensor, shape: Shape) -> Tensor:
    padded = [*[1] * (x.rank - len(shape)), *shape]
    stretched = [dim for dim, size in enumerate(padded) if size == 1 and x.shape[dim] != 1]
    x = total(x, stretched, True) if stretched or not shape else x
    for dim, size in enumerate(padded):
        if isinstance(size, SymInt) and size != x.shape[dim]:  # only a run knows whether it is 1
            parts = x.reshape(replaced(x.shape, dim, x.shape[dim] // maximum(size, 1), size))
            x = total(parts, dim)
    return x.reshape(shape)


def _squared(x: Tensor) -> Tensor:
    return x.real() ** 2 + x.imag() ** 2 if is_complex(x) else x * x


@widened
def _moments(x: Tensor, dims: Dims, correction: Number, keepdim: bool) -> tuple[Tensor, ...]:
    """Return the variance, the standard deviation and the mean."""
    squares = total(_squared(x - mean(x, dims, True)), dims, keepdim)
    freedom = cast(count_over(x, dims), squares.dtype) - (1 if correction is None else correction)
    variance = squares / freedom.clamp_min(0)
    # The derivative is 0 where the variance is.
    deviation = where(variance.eq(0), 0, where(variance.eq(0), 1, variance).sqrt())
    return variance, deviation, mean(x, dims, keepdim)


def _statistic(picks: list[int], x: Tensor, *options: Any) -> Any:
    moments = _moments(x, *options) if len(options) > 1 else _moments(x, None, *options, False)
    return [moments[at] for at in picks] if len(picks) > 1 else moments[picks[0]]


for _name, _picks in {"var": [0], "std": [1], "var_mean": [0, 2], "std_mean": [1, 2]}.items():
    decomposition(_name)(partial(_statistic, _picks))


@normal_form("linalg_vector_norm")
def vector_norm(
    x: Tensor, order: Number, dims: Dims = None, keepdim: bool = False, code: int | None = None
) -> Tensor:
    if not x.rank:
        return vector_norm(x[None], order, 0, False, code)
    order = 2 if order is None else order
    return emit_tensor("linalg_vector_norm.", to(x, code), order, axes_of(x, dims), keepdim)


@decomposition("linalg_vector_norm")
@widened
def norm_by_sums(x: Tensor, order: Number, dims: Dims, keepdim: bool, _: None) -> Tensor:
    if order == 2:
        return total(_squared(x), dims, keepdim).sqrt()
    sizes = x.abs()
    if order == 0:
        return total(cast(sizes.ne(0), sizes.dtype), dims, keepdim)
    if math.isinf(order):
        return _extreme("amax" if order > 0 else "amin", sizes, dims, keepdim)
    return total(sizes**order, dims, keepdim).pow(1 / order)


@decomposition("linalg_matrix_norm")
def matrix_norm(x: Tensor, order: Any, dims: list[int], keepdim: bool, code: int | None) -> Tensor:
    if order == "fro":
        return vector_norm(x, 2, dims, keepdim, code)
    if order == "nuc" or abs(order) == 2:
        values = to(x, code).movedim(dims, [-2, -1]).linalg_svdvals()
        if order == "nuc":
            norms = total(values, -1, False)
        elif order < 0:
            norms = values.amin([-1])
        else:  # that of an empty matrix is 0, but a pad of 0 could take a share of the gradient
            norms = values.constant_pad_nd([0, 1], -1).amax([-1]).clamp_min(0)
        axes = axes_of(x, dims)
        kept = [1 if at in axes else size for at, size in enumerate(x.shape)]
        return norms.reshape(kept) if keepdim else norms
    summed, other = dims if abs(order) == 1 else dims[::-1]
    sums = total(to(x, code).abs(), summed, True)
    if order > 0:  # that of an empty matrix is 0
        sums = sums.constant_pad_nd([0, 0] * (x.rank - 1 - dim_of(x, other)) + [0, 1])
    result = _extreme("amax" if order > 0 else "amin", sums, other, True)
    return result if keepdim else result.squeeze(dims)


@decomposition("linalg_norm")
def linalg_norm(x: Tensor, order: Any, dims: Dims, keepdim: bool, code: int | None) -> Tensor:
    if order is None or len(axes_of(x, dims)) != 2:
        return vector_norm(x, order, dims, keepdim, code)
    return matrix_norm(x, order, dims if isinstance(dims, list) else [0, 1], keepdim, code)


decomposition("norm")(vector_norm)
decomposition("norm.ScalarOpt_dtype")(lambda x, order, code: vector_norm(x, order, code=code))
decomposition("frobenius_norm")(lambda x, dims, keepdim: vector_norm(x, 2, dims, keepdim))
decomposition("nuclear_norm")(lambda x, keepdim: matrix_norm(x, "nuc", [-2, -1], keepdim, None))
decomposition("nuclear_norm.dim")(lambda x, dims, keep: matrix_norm(x, "nuc", dims, keep, None))
decomposition("dist")(lambda x, y, order: vector_norm(x - y, order))
decomposition("pairwise_distance")(lambda x, y, p, eps, keep: vector_norm(x - y + eps, p, -1, keep))
decomposition("cdist _cdist_forward")(
    lambda x, y, order, _: vector_norm(x[..., :, None, :] - y[..., None, :, :], order, -1)
)


@decomposition("pdist _pdist_forward")
def pdist(x: Tensor, order: float) -> Tensor:
    pairs = call("triu_indices.", x.shape[0], x.shape[0], 1)
    return vector_norm(x.index_select(0, pairs[0]) - x.index_select(0, pairs[1]), order, -1)


@decomposition("cosine_similarity")
def cosine_similarity(x: Tensor, y: Tensor, dim: int, eps: float) -> Tensor:
    x, y = (
        it / vector_norm(it, 2, dim, True).clamp_min(eps)
        for it in call("broadcast_tensors", [x, y])
    )
    return total(x * y, dim)


@decomposition("norm_except_dim")
def norm_except_dim(x: Tensor, order: int, dim: int) -> Tensor:
    if dim == -1:
        return vector_norm(x, order)
    others = [it for it in range(x.rank + 1) if it != dim_of(x, dim)]
    return vector_norm(x[..., None], order, others, True)[..., 0]


decomposition("_weight_norm")(lambda v, g, dim: v * (g / norm_except_dim(v, 2, dim)))


@decomposition("renorm")
def renorm(x: Tensor, order: Number, dim: int, most: Number) -> Tensor:
    norms = norm_except_dim(x, order, dim_of(x, dim))
    return x * where(norms > most, most / (norms + 1e-7), 1)


def peak(x: Tensor, dims: Dims) -> Tensor:
    """Return what to take from `x` so that its exponentials do not overflow."""
    if count_over(x, dims) == 0:
        return full([], 0, x.dtype)
    return _extreme("amax", x.detach().real(), dims, True)


@decomposition("logsumexp special_logsumexp")
@widened
def logsumexp(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    x = floating(x)
    shift = peak(x, dims)
    shift = where(shift.isinf(), 0, shift)
    result = total((x - shift).exp(), dims, True).log() + shift
    return result if keepdim else result.squeeze(axes_of(x, dims))


def _prefixes(x: Tensor, dim: int, neutral: Number) -> Tensor:
    """Return, along a new last dimension, the elements up to each position of `dim`."""
    size, dim = x.shape[dim], dim_of(x, dim)
    rows = x.movedim(dim, -1)[..., None, :]
    return where(offsets(size, size) <= 0, rows, cast(neutral, x.dtype)).movedim(-2, dim)


@decomposition("cumprod")
def cumprod(x: Tensor, dim: int, code: int | None) -> Tensor:
    x = _accumulated(x, code)
    return product(_prefixes(x, dim, 1), -1, False, x.dtype.code) if x.rank else x


decomposition("logcumsumexp _logcumsumexp")(
    lambda x, dim: _prefixes(real_only(x), dim, -math.inf).logsumexp([-1]) if x.rank else x
)


@decomposition("diff")
def diff(x: Tensor, count: int, dim: int, before: Tensor | None, after: Tensor | None) -> Tensor:
    x = cat([it for it in (before, x, after) if it is not None], dim) if count else x
    for _ in range(count):
        later, earlier = x.slice(dim, 1, None), x.slice(dim, 0, -1)
        x = later.logical_xor(earlier) if x.dtype is DType.bool else later - earlier
    return x


@normal_form("sort.stable")
def sort(x: Tensor, _: object, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    if not x.rank:
        return x, full([], 0, DType.int64)
    numbers = cast(x, DType.uint8) if x.dtype is DType.bool else x
    options = {"stable": True, "dim": dim_of(x, dim), "descending": bool(descending)}
    ordered, order = emit("sort.stable", numbers, **options)
    return cast(ordered, x.dtype), order


@normal_form("topk")
def topk(x: Tensor, k: Size, dim: int, largest: bool, _: bool) -> Any:
    if not x.rank:
        return sort(x, None, 0, largest)
    return emit("topk.", x, k, dim_of(x, dim), bool(largest), True)


@decomposition("kthvalue")
def kthvalue(x: Tensor, k: Size, dim: int, keepdim: bool) -> list[Tensor]:
    found = sort(x, None, dim, False)
    if not x.rank:
        return list(found)
    return [it.narrow(dim, k - 1, 1) if keepdim else it.select(dim, k - 1) for it in found]


@decomposition("median.dim")
def median(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    middle, position = kthvalue(x, (count_over(x, dim) + 1) // 2, dim, keepdim)
    if is_exact(x):
        return [middle, position]
    has_nan = _truth(False, x.isnan(), dim, keepdim)
    first_nan = _position("argmax", x.isnan(), dim, keepdim)
    return [where(has_nan, math.nan, middle), where(has_nan, first_nan, position)]


decomposition("median")(lambda x: median(x.ravel(), 0, False)[0])
decomposition("sort")(lambda x, dim, descending: sort(x, None, dim, descending))
decomposition("argsort")(lambda x, *options: sort(x, None, *options[-2:])[1])
decomposition("msort")(lambda x: sort(x, None, 0, False)[0])
