"""The geometry of a window that slides over the last dimensions of a tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.pieces import Index
from ivalue.operators.dims import per_dimension, window_count, window_reach
from ivalue.tensors.bridge import Array

Sizes = tuple[int, ...]
_FEW_PHASES = 16


class Window(NamedTuple):
    """Each field holds one number for each dimension that the window slides along."""

    size: Sizes
    stride: Sizes
    dilation: Sizes
    before: Sizes
    after: Sizes

    @property
    def reach(self) -> Sizes:
        """The distance from the first element under the window to just past the last."""
        return tuple(map(window_reach, self.size, self.dilation))

    def padded(self, extent: Sizes) -> Sizes:
        return tuple(map(sum, zip(self.before, extent, self.after, strict=True)))

    def extended(self) -> Window:
        """Return the window that also visits each place of one more, last dimension."""
        return Window(*((*field, n) for field, n in zip(self, (1, 1, 1, 0, 0), strict=True)))

    def interior(self, extent: Sizes) -> Index:
        """Index where the tensor lies inside its padding."""
        return ..., *(slice(at, at + n) for at, n in zip(self.before, extent, strict=True))


def make_window(
    size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Window:
    """Check an operator's options and return their window, padded equally on both sides."""
    return _checked_window(tuple(size), tuple(stride), tuple(padding), tuple(dilation))


@lru_cache(maxsize=256)
def _checked_window(size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    rank = len(size)
    stride = per_dimension(stride, rank, "stride")
    padding = per_dimension(padding, rank, "padding")
    dilation = per_dimension(dilation, rank, "dilation")
    for name, values in ("kernel size", size), ("stride", stride), ("dilation", dilation):
        if min(values) < 1:
            raise OperatorError(f"expected a {name} above zero, got {list(values)}")
    if min(padding) < 0:
        raise OperatorError(f"expected no negative padding, got {list(padding)}")
    return Window(size, stride, dilation, padding, padding)


@lru_cache(maxsize=1024)
def positions(window: Window, extent: Sizes) -> Sizes:
    """Return how many places the window takes along each dimension."""
    padded, reach = window.padded(extent), window.reach
    counts = tuple(map(window_count, padded, reach, window.stride))
    if min(counts) < 1:
        raise OperatorError(
            f"a kernel that spans {list(reach)} does not fit a padded input of size {list(padded)}"
        )
    return counts


def pad_for(window: Window, x: Array, fill: float = 0) -> Array:
    """Return `x` with the window's padding, in C order. It may be `x` itself."""
    lead, extent = x.shape[: -len(window.size)], x.shape[-len(window.size) :]
    if not any(window.before + window.after):
        return np.ascontiguousarray(x)
    padded = np.full(lead + window.padded(extent), fill, x.dtype)
    padded[window.interior(extent)] = x
    return padded


def patches(window: Window, padded: Array, counts: Sizes, trailing: int = 0) -> Array:
    """View a C-ordered array as `(*leading, *window.size, *counts, *trailing)`.

    The window slides along the dimensions just before the last `trailing` ones.
    """
    stop = padded.ndim - trailing
    start = stop - len(counts)
    shape, strides = padded.shape, padded.strides
    steps = strides[start:stop]
    within = map(mul, steps, window.dilation)
    between = map(mul, steps, window.stride)
    view_shape = (*shape[:start], *window.size, *counts, *shape[stop:])
    if not padded.size:
        return np.empty(view_shape, padded.dtype)
    view_strides = (*strides[:start], *within, *between, *strides[stop:])
    return np.ndarray(view_shape, padded.dtype, padded, 0, view_strides)


def tap_slices(window: Window, axis: int, size: int, count: int) -> list[tuple[int, slice, slice]]:
    """Return each tap that ever falls inside, the outputs for which it does, and its places."""
    stride, found = window.stride[axis], []
    for tap in range(window.size[axis]):
        offset = tap * window.dilation[axis] - window.before[axis]
        first, stop = max(-(offset // stride), 0), min(-((offset - size) // stride), count)
        if first < stop:
            places = slice(first * stride + offset, (stop - 1) * stride + offset + 1, stride)
            found.append((tap, slice(first, stop), places))
    return found


def add_patches(window: Window, values: Array, extent: Sizes, out: Array | None = None) -> Array:
    """Sum `(*leading, *window.size, *counts)` values into the places that `patches` reads.

    Places that lie a stride apart are summed side by side, and interleaved last.
    """
    rank = len(extent)
    lead, counts = values.shape[: -2 * rank], values.shape[-rank:]
    coarse = tuple(-(-n // s) for n, s in zip(window.padded(extent), window.stride, strict=True))
    rest: Index = (slice(None),) * rank
    if window.size == window.stride == window.reach and coarse == counts:
        phases = values
    else:
        phases = np.zeros(lead + window.stride + coarse, values.dtype)
        for runs in product(*map(_tap_runs, window.size, window.stride, window.dilation, counts)):
            taps, phase, places = zip(*runs, strict=True)
            target = phases[..., *phase, *places]
            target += values[..., *taps, *rest]
    out = np.empty(lead + extent, values.dtype) if out is None else out
    cell = window._replace(size=window.stride, dilation=(1,) * rank)
    if prod(window.stride) > _FEW_PHASES:
        canvas = np.empty(lead + tuple(map(mul, coarse, window.stride)), values.dtype)
        patches(cell, canvas, coarse)[...] = phases
        out[...] = canvas[window.interior(extent)]
        return out
    for slices in product(*map(partial(tap_slices, cell), range(rank), extent, coarse)):
        phase, cells, places = zip(*slices, strict=True)
        out[..., *places] = phases[..., *phase, *cells]
    return out


def _tap_runs(size: int, stride: int, dilation: int, count: int) -> Iterator[tuple[slice, ...]]:
    """Yield taps that never meet, their offsets within a stride, and the strides they fall in."""
    run = stride if dilation == 1 else 1
    for first in range(0, size, run):
        shift, phase = divmod(first * dilation, stride)
        taps = min(run, size - first)
        yield slice(first, first + taps), slice(phase, phase + taps), slice(shift, shift + count)
