"""The geometry of a window that slides over the last dimensions of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.layers import Index, per_dimension
from ivalue.tensors.bridge import Array

Sizes = tuple[int, ...]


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
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def padded(self, extent: Sizes) -> Sizes:
        return tuple(map(sum, zip(self.before, extent, self.after, strict=True)))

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
    counts = tuple((n - k) // s + 1 for n, k, s in zip(padded, reach, window.stride, strict=True))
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
    within = map(int.__mul__, steps, window.dilation)
    between = map(int.__mul__, steps, window.stride)
    view_shape = (*shape[:start], *window.size, *counts, *shape[stop:])
    if not padded.size:
        return np.empty(view_shape, padded.dtype)
    view_strides = (*strides[:start], *within, *between, *strides[stop:])
    return np.ndarray(view_shape, padded.dtype, padded, 0, view_strides)


def add_patches(window: Window, values: Array, extent: Sizes) -> Array:
    """Sum `(*leading, *window.size, *counts)` values into the places that `patches` reads."""
    rank = len(extent)
    lead, counts = values.shape[: -2 * rank], values.shape[-rank:]
    canvas = np.zeros(lead + window.padded(extent), values.dtype)
    targets = patches(window, canvas, counts)
    # Taps less than a stride apart never meet, so a long run of them is added at once.
    run = window.stride[-1] // window.dilation[-1]
    run = run if run >= 8 else 1
    rest = (slice(None),) * rank
    for tap in np.ndindex(window.size[:-1]):
        for first in range(0, window.size[-1], run):
            index = (..., *tap, slice(first, first + run), *rest)
            target = targets[index]
            target += values[index]
    return np.ascontiguousarray(canvas[window.interior(extent)])
