"""Maximum and average pooling, over fixed, adaptive or random windows, and unpooling.

Each kind of window is a range of places for each output along each axis, and a pool over
several axes is one pool after another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast, integer_range, widen
from ivalue.kernels.support.checks import require, require_kind, require_rank, require_shape
from ivalue.kernels.support.layers import Layer, constant, planned, widened
from ivalue.kernels.support.pieces import CACHED_ELEMENTS, LONGEST_DOT, Index, in_pieces, tiles
from ivalue.kernels.support.windows import make_window, tap_slices
from ivalue.operators.dims import per_dimension, window_count, window_reach
from ivalue.operators.kernel_table import kernel, staged_kernel
from ivalue.operators.promotion import INT64, kind_of, opmath
from ivalue.tensors.bridge import Array

Ints = Sequence[int]


class _Axis(NamedTuple):
    """The windows along one axis."""

    places: Array
    """Of shape `(outputs, taps)`. A tap that falls outside repeats one that does not."""
    counts: Array
    """How many distinct places each window has."""
    padded_counts: Array
    taps: tuple[tuple[slice, slice], ...] = ()
    """Where windows are evenly spaced: for each tap, the outputs that have it and its places."""
    spans: tuple[slice, ...] = ()
    """Where windows are uneven or long, and so better combined one by one: their places."""


@lru_cache(maxsize=256)
def _fixed_axis(size: int, kernel: int, stride: int, pad: int, dilation: int, ceil: bool) -> _Axis:
    require(pad <= kernel // 2, f"a padding of {pad} is more than half a kernel of size {kernel}")
    outputs = window_count(size, window_reach(kernel, dilation), stride, pad, ceil)
    require(outputs > 0, f"a kernel of size {kernel} does not fit an input of size {size}")
    places = np.arange(outputs)[:, None] * stride + np.arange(kernel) * dilation - pad
    is_inside = (places >= 0) & (places < size)
    window = make_window([kernel], [stride], [pad], [dilation])
    taps = [tap[1:] for tap in tap_slices(window, 0, size, outputs)]
    taps.sort(key=lambda tap: tap[0].start - tap[0].stop)
    earliest = np.take_along_axis(places, is_inside.argmax(1)[:, None], 1)
    padded_counts = (places < size + pad).sum(1)
    counts = is_inside.sum(1)
    is_long = dilation == 1 and len(taps) > min(4 * outputs, 32)
    spans = _spans(earliest[:, 0], counts) if is_long else ()
    return _Axis(np.where(is_inside, places, earliest), counts, padded_counts, tuple(taps), spans)


def _spans(starts: Array, counts: Array) -> tuple[slice, ...]:
    return tuple(map(slice, starts.tolist(), (starts + counts).tolist()))


@lru_cache(maxsize=256)
def _adaptive_axis(size: int, outputs: int) -> _Axis:
    require(outputs >= 0, f"expected no negative output size, got {outputs}")
    if outputs and not size % outputs:
        return _fixed_axis(size, size // outputs, size // outputs, 0, 1, False)
    starts, stops = (
        np.arange(outputs) * size // outputs,
        -(np.arange(1, outputs + 1) * -size // outputs),
    )
    counts = stops - starts
    places = np.minimum(starts[:, None] + np.arange(counts.max(initial=1)), stops[:, None] - 1)
    return _Axis(places, counts, counts, (), _spans(starts, counts))


def _fractional_axis(size: int, kernel: int, outputs: int, shift: Any) -> _Axis:
    require(0 < kernel <= size - outputs + 1 <= size, f"{outputs} windows do not fit size {size}")
    # Torch places the windows in the input's own precision, half and bfloat16 too.
    step = shift.dtype.type(size - kernel) / shift.dtype.type(max(outputs - 1, 1))
    starts = ((np.arange(outputs).astype(shift.dtype) + shift) * step).astype(INT64)
    starts = np.minimum(starts - starts[0], size - kernel)
    starts[-1] = size - kernel
    counts = np.full(outputs, kernel)
    return _Axis(starts[:, None] + np.arange(kernel), counts, counts)


def _extent(x: Array, rank: int) -> tuple[int, ...]:
    require_rank(x, "an input", rank + 1, rank + 2)
    if not all(x.shape[-rank:]):
        raise OperatorError(f"cannot pool over an empty dimension of shape {list(x.shape)}")
    return tuple(x.shape[-rank:])


def _fixed_axes(
    rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool
) -> Callable[[Array], list[_Axis]]:
    size = per_dimension(size, rank, "kernel_size")
    window = make_window(size, stride or size, padding, dilation)
    options = window.size, window.stride, window.before, window.dilation, [ceil] * rank

    def axes(x: Array) -> list[_Axis]:
        extent = _extent(x, rank)
        require(x.shape[-rank - 1], "cannot pool an input that has no channels")
        return list(map(_fixed_axis, extent, *options))

    return axes


def _adaptive_axes(rank: int, x: Array, sizes: Ints) -> list[_Axis]:
    require(len(sizes) == rank, f"expected {rank} output sizes, got {len(sizes)}")
    return list(map(_adaptive_axis, _extent(x, rank), sizes))


def _pool_along(combine: np.ufunc, x: Array, dim: int, axis: _Axis) -> Array:
    lead: Index = (slice(None),) * dim
    outputs = len(axis.places)
    shape = (*x.shape[:dim], outputs, *x.shape[dim + 1 :])
    if axis.spans and dim == x.ndim - 1:
        # reduceat also combines what lies between two windows, and cannot name the end.
        bounds = [bound for span in axis.spans for bound in (span.start, span.stop)]
        extended = np.concatenate((x, x[..., :1]), -1)
        return np.asarray(combine.reduceat(extended, bounds, -1, x.dtype)[..., ::2])
    if axis.spans:
        result = np.empty(shape, x.dtype)
        for at, span in enumerate(axis.spans):
            combine.reduce(x[*lead, span], dim, out=result[*lead, at])
        return result
    whole = [x[*lead, places] for users, places in axis.taps[:2] if users == slice(0, outputs)]
    if whole:
        result = combine(*whole, order="C") if len(whole) == 2 else whole[0].copy()
    else:
        lowest = -np.inf if kind_of(x.dtype) == "f" else integer_range(x.dtype)[0]
        result = np.full(shape, 0 if combine is np.add else lowest, x.dtype)
    for users, places in axis.taps[len(whole) :]:
        target = result[*lead, users]
        combine(target, x[*lead, places], out=target)
    return result


def _plan_pool(combine: np.ufunc, x: Array, axes: list[_Axis]) -> Layer:
    """Return the function that combines each window of inputs like `x`, once they are widened."""
    require_kind(x.dtype, "if")
    extent, sizes = x.shape[-len(axes) :], [len(axis.places) for axis in axes]
    shape, area = (*x.shape[: -len(axes)], *sizes), prod(extent)
    if prod(sizes) == 1 and prod(axis.counts[0] for axis in axes) == area:
        if combine is np.add and area <= LONGEST_DOT:
            ones = constant(1, opmath(x.dtype), (area,))
            return lambda x: x.reshape(-1, area).dot(ones).reshape(shape)
        return lambda x: combine.reduce(x.reshape(-1, area), 1, x.dtype).reshape(shape)

    def run(x: Array) -> Array:
        planes = x.reshape(-1, *extent)
        result = np.empty((len(planes), *sizes), x.dtype)

        def pool(piece: slice) -> None:
            part = planes[piece]
            for dim, axis in enumerate(axes, 1):
                part = _pool_along(combine, part, dim, axis)
            result[piece] = part

        in_pieces(pool, len(planes), area)
        return result.reshape(shape)

    return run


def _plan_average(x: Array, axes: list[_Axis], with_padding: bool, divisor: int | None) -> Layer:
    is_integer = x.dtype == INT64
    require(is_integer or kind_of(x.dtype) == "f", f"cannot average dtype {x.dtype}")
    require(divisor != 0, "the divisor must not be zero")
    counts = [axis.padded_counts if with_padding else axis.counts for axis in axes]
    divisors = cast(divisor or reduce(np.multiply.outer, counts), opmath(x.dtype))
    add_up = _plan_pool(np.add, x, axes)

    def run(x: Array) -> Array:
        totals = add_up(x)
        if is_integer:
            return np.asarray((totals - np.fmod(totals, divisors)) // divisors)
        totals /= divisors
        return totals

    return widened(run, x.dtype)


def _maxima_with_indices(x: Array, axes: list[_Axis]) -> tuple[Array, Array]:
    require_kind(x.dtype, "if")
    rank = len(axes)
    lead, extent = x.shape[:-rank], x.shape[-rank:]
    table = np.zeros((1, 1), INT64)
    for size, axis in zip(extent, axes, strict=True):
        table = table[:, None, :, None] * size + axis.places[:, None, :]
        table = table.reshape(prod(table.shape[:2]), prod(table.shape[2:]))
    planes = x.reshape(-1, prod(extent))
    indices, outputs = np.empty((len(planes), len(table)), INT64), np.arange(len(table))
    for piece in tiles(planes.shape[:1], 2 * CACHED_ELEMENTS // (table.size or 1)):
        windows = widen(planes[piece]).take(table, 1)
        indices[piece] = table[outputs, windows.argmax(2)]
        if (is_nan := np.isnan(windows)).any():  # torch reports the last NaN, argmax the first
            np.maximum(indices[piece], (table * is_nan).max(2), out=indices[piece])
    shape = (*lead, *[len(axis.places) for axis in axes])
    return np.take_along_axis(planes, indices, 1).reshape(shape), indices.reshape(shape)


def max_pool(rank: int, *options: Any) -> Layer:
    """Prepare pooling from a kernel size, a stride, a padding, a dilation and `ceil_mode`."""
    axes = _fixed_axes(rank, *options)
    return planned(lambda x: widened(_plan_pool(np.maximum, x, axes(x)), x.dtype))


def _max_pool_with_indices(rank: int, *options: Any) -> Callable[[Array], tuple[Array, Array]]:
    axes = _fixed_axes(rank, *options)
    return lambda x: _maxima_with_indices(x, axes(x))


def avg_pool(
    rank: int,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil: bool,
    with_padding: bool,
    divisor: int | None = None,
) -> Layer:
    """Prepare average pooling over the last `rank` dimensions."""
    axes = _fixed_axes(rank, size, stride, padding, (1,), ceil)
    return planned(lambda x: _plan_average(x, axes(x), with_padding, divisor))


def adaptive_avg_pool(rank: int, sizes: Ints) -> Layer:
    """Prepare averaging the last `rank` dimensions down, or up, to `sizes`."""

    def plan(x: Array) -> Layer:
        require_kind(x.dtype, "f")
        return _plan_average(x, _adaptive_axes(rank, x, sizes), False, None)

    return planned(plan)


def _adaptive_max_pool(rank: int, x: Array, sizes: Ints) -> tuple[Array, Array]:
    require_kind(x.dtype, "f")
    require(all(x.shape[1:]), "only an input's batch may be empty")
    return _maxima_with_indices(x, _adaptive_axes(rank, x, sizes))


def _fractional_max_pool(
    rank: int, x: Array, size: Ints, outputs: Ints, samples: Array
) -> tuple[Array, Array]:
    """Pool each plane by itself: its random numbers place its windows."""
    require_kind(x.dtype, "f")
    extent = _extent(x, rank)
    require(len(size) == len(outputs) == rank, f"expected {rank} kernel and output sizes")
    lead = x.shape[:-rank] if x.ndim > rank + 1 else (1, len(x))
    require_shape(samples[: lead[0]], "random samples", (*lead, rank))
    shifts = samples[: lead[0]].reshape(-1, rank)[:, :: -1 if rank == 2 else 1]
    values = np.empty((len(shifts), *outputs), x.dtype)
    indices = np.empty(values.shape, INT64)
    for at, plane in enumerate(x.reshape(-1, *extent)):
        axes = list(map(_fractional_axis, extent, size, outputs, shifts[at]))
        values[at], indices[at] = _maxima_with_indices(plane, axes)
    shape = (*x.shape[:-rank], *outputs)
    return values.reshape(shape), indices.reshape(shape)


def _max_unpool(rank: int, x: Array, indices: Array, sizes: Ints, *window: Ints) -> Array:
    require_kind(x.dtype, "f")
    require_shape(indices, "indices", x.shape)
    require(indices.dtype == INT64, f"expected indices of dtype int64, got {indices.dtype}")
    require(all(len(option) == rank for option in (sizes, *window)), f"expected {rank} sizes")
    rows = indices.reshape(-1, prod(_extent(x, rank)))
    require(rows.min(initial=0) >= 0, "an index is negative")
    result = np.zeros((len(rows), prod(sizes)), x.dtype)
    np.put_along_axis(result, rows, x.reshape(rows.shape), 1)
    return result.reshape(*x.shape[:-rank], *sizes)


for _rank in (1, 2, 3):
    staged_kernel(f"aten::max_pool{_rank}d")(partial(max_pool, _rank))
    staged_kernel(f"aten::max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    staged_kernel(f"aten::avg_pool{_rank}d")(partial(avg_pool, _rank))
    staged_kernel(f"aten::adaptive_avg_pool{_rank}d")(partial(adaptive_avg_pool, _rank))
    kernel(f"aten::adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
for _rank in (2, 3):
    staged_kernel(f"aten::_adaptive_avg_pool{_rank}d")(partial(adaptive_avg_pool, _rank))
    kernel(f"aten::fractional_max_pool{_rank}d")(partial(_fractional_max_pool, _rank))
    kernel(f"aten::max_unpool{_rank}d")(partial(_max_unpool, _rank))
