"""Running extremes, modes, quantiles, histograms, covariances, and a curve's slopes and area."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from ivalue.passes.builder.control_flow import loop
from ivalue.passes.builder.handles import Number, Operand, Tensor, call
from ivalue.passes.decompose.operands import (
    along,
    arange,
    cast,
    cat,
    common_dtype,
    dim_of,
    float_dtype,
    floating,
    full,
    real_only,
    where,
    widened,
)
from ivalue.passes.decompose.table import decomposition
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size

INT64 = DType.int64


def _running_extreme(is_max: bool, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each turn doubles how far back an element has looked. The last of equal ones wins."""
    if not x.rank:
        return x, full([], 0, INT64)
    dim, data = dim_of(x, dim), x.detach()
    size = x.shape[dim]
    places = arange(size)

    def turn(_: Size, best: Tensor, reach: Size) -> list[Any]:
        earlier = best.index_select(dim, (places - reach).clamp_min(0))
        own, other = data.gather(dim, best), data.gather(dim, earlier)
        stays = own.isnan() | (own >= other if is_max else own <= other)
        return [call("lt.int", reach * 2, size), where(stays, best, earlier), reach * 2]

    best, _ = loop(64, True, [along(places, dim, x.rank).expand(x.shape), 1], turn)
    return x.gather(dim, best), best


decomposition("cummax")(partial(_running_extreme, True))
decomposition("cummin")(partial(_running_extreme, False))


def _pick(choose: Callable[[Tensor], Tensor], x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """Return the element at the place that `choose` finds in each sorted row, and its index."""
    if not x.rank:
        return [x, full([], 0, INT64)]
    rows = x.movedim(dim, -1)
    ordered = call("sort.stable", rows.detach(), stable=True)
    index = ordered[1].gather(-1, choose(ordered[0]))
    found = [rows.gather(-1, index), index]
    return [it.movedim(-1, dim) if keepdim else it[..., 0] for it in found]


def _middle_number(rows: Tensor) -> Tensor:
    count = (~rows.isnan()).sum([-1], True)
    return (where(count > 0, count, rows.shape[-1]) - 1) // 2


def _end_of_longest_run(rows: Tensor) -> Tensor:
    places = arange(rows.shape[-1])
    starts = call("cummax.", where(rows.eq(rows.roll([1], [-1])), 0, places), -1)[0]
    lengths: Tensor = places - starts
    return lengths.argmax(-1, True)


decomposition("mode")(partial(_pick, _end_of_longest_run))
decomposition("nanmedian.dim")(partial(_pick, _middle_number))
decomposition("nanmedian.")(lambda x: _pick(_middle_number, x.ravel(), 0, False)[0])


def _quantile(
    skips_nan: bool, x: Tensor, q: Operand, dim: int | None, keepdim: bool, how: str
) -> Tensor:
    rows = x.ravel() if dim is None or not x.rank else x.movedim(dim, -1)
    shares, is_nan = cast(q, x.dtype), rows.isnan()
    ordered = call("sort.", where(is_nan, math.inf, rows), -1)[0]
    count = (~is_nan).sum([-1], True)
    rank = shares.ravel() * (count - 1).clamp_min(0)
    rank = {"lower": rank.floor, "higher": rank.ceil, "nearest": rank.round}.get(how, rank.clone)()
    low, high = (ordered.gather(-1, cast(it, INT64)) for it in (rank.floor(), rank.ceil()))
    found = low.lerp(high, 0.5 if how == "midpoint" else rank - rank.floor())
    found = where(count < (1 if skips_nan else rows.shape[-1]), math.nan, found).movedim(-1, 0)
    if keepdim and x.rank:
        is_whole = dim is None
        found = (
            found[(..., *[None] * x.rank)] if is_whole else found.unsqueeze(dim_of(x, dim or 0) + 1)
        )
    return found if shares.rank else found[0]


decomposition("quantile")(partial(_quantile, False))
decomposition("nanquantile")(partial(_quantile, True))


@decomposition("histc")
@widened
def histc(x: Tensor, bins: int, least: Number, most: Number) -> Tensor:
    x = x.detach().ravel()
    if least == most:  # the padding gives an empty tensor extremes too
        low = x.constant_pad_nd([0, 1], math.inf).min()
        high = x.constant_pad_nd([0, 1], -math.inf).max()
    else:
        low, high = cast(least, x.dtype), cast(most, x.dtype)
    low, high = where(low.eq(high), low - 1, low), where(low.eq(high), high + 1, high)
    is_inside = (x >= low) & (x <= high)
    places = cast(where(is_inside, (x - low) * bins / (high - low), 0), INT64).clamp_max(bins - 1)
    return cast(full([bins], 0, INT64).index_add(0, places, cast(is_inside, INT64)), x.dtype)


@decomposition("cov")
def covariance(x: Tensor, correction: int, counts: Tensor | None, weights: Tensor | None) -> Tensor:
    rows = real_only(x).atleast_2d()
    rows = floating(rows) if weights is None else cast(rows, common_dtype(rows, weights))
    shares = full([rows.shape[1]], 1, rows.dtype) if counts is None else cast(counts, rows.dtype)
    shares = shares if weights is None else shares * cast(weights, rows.dtype)
    total = shares.sum([0])
    centred = rows - (rows * shares).sum([1], True) / total
    lost = 1 if weights is None else (shares * cast(weights, rows.dtype)).sum([0]) / total
    freedom = (total - lost * correction).clamp_min(0)
    return (centred * shares @ centred.t() / freedom).squeeze()


@decomposition("corrcoef")
def correlation(x: Tensor) -> Tensor:
    matrix = covariance(x, 1, None, None)
    if not matrix.rank:
        return matrix / matrix
    spread = matrix.diagonal().sqrt()
    return (matrix / spread[:, None] / spread).clamp(-1, 1)


def _strips(y: Tensor, spacing: Operand, dim: int) -> Tensor:
    dim = dim_of(y, dim)
    if isinstance(spacing, Tensor):
        x = along(spacing, dim, y.rank) if spacing.rank == 1 else spacing
        spacing = x[(None,) * (y.rank - x.rank)].diff(1, dim)
    strips: Tensor = (y.slice(dim, 0, -1) + y.slice(dim, 1, None)) * spacing / 2
    return strips


def _slope(y: Tensor, spacing: Operand, dim: int, edge_order: int) -> Tensor:
    """That of the parabola through each point and its neighbours, which may be unevenly spaced."""
    y = cast(y, float_dtype(common_dtype(y, spacing))).movedim(dim, -1)
    is_uneven = isinstance(spacing, Tensor) and spacing.rank
    steps = (
        cast(spacing.diff(), y.dtype) if is_uneven else full([y.shape[-1] - 1], spacing, y.dtype)
    )
    chords = y.diff() / steps
    bends = chords.diff() / (steps[:-1] + steps[1:])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    return cat([first, chords[..., :-1] + bends * steps[:-1], last], -1).movedim(-1, dim)


@decomposition("gradient")
def gradient(y: Tensor, spacing: Any, dims: Any, edge_order: int) -> list[Tensor]:
    dims = range(y.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    if not isinstance(spacing, list):
        spacing = [1 if spacing is None else spacing] * len(dims)
    return [_slope(y, *it, edge_order) for it in zip(spacing, dims, strict=True)]


decomposition("gradient.array")(lambda y, *options: gradient(y, None, *options))
decomposition("trapezoid trapz")(lambda y, spacing, dim: _strips(y, spacing, dim).sum([dim]))
decomposition("cumulative_trapezoid")(lambda y, spacing, dim: _strips(y, spacing, dim).cumsum(dim))


@decomposition("combinations")
def combinations(x: Tensor, count: int, may_repeat: bool) -> Tensor:
    if not count:
        return full([0], 0, x.dtype)
    grids = call("meshgrid.", [arange(x.shape[0])] * count)
    is_sorted = full(grids[0].shape, True, DType.bool)
    for first, second in pairwise(grids):
        is_sorted = is_sorted & (first <= second if may_repeat else first < second)
    return x.index([is_sorted.nonzero()])
