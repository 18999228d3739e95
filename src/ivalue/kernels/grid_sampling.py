"""Sampling images and volumes at the points of a grid, and making such grids."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod

import numpy as np

from ivalue.calls.kernel_table import kernel
from ivalue.kernels.checks import require, require_kind, require_same_dtype
from ivalue.kernels.interpolation import cubic_weight
from ivalue.kernels.layers import require_rank, require_shape
from ivalue.kernels.promotion import INT64, in_opmath
from ivalue.tensors.bridge import Array

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _bring_inside(places: Array, size: int, padding: int, aligned: bool) -> Array:
    if padding == _REFLECTION:
        low, span = (0, size - 1) if aligned else (-0.5, size)
        places = span - abs(span - abs(places - low) % (2 * span or 1)) + low
    return places if padding == _ZEROS else places.clip(0, size - 1)


def _taps(
    points: Array, size: int, mode: int, padding: int, aligned: bool
) -> list[tuple[Array, Array]]:
    """Return places and weights along one axis. What lies outside has the place `size`."""
    places = (points + 1) * ((size - 1) / 2) if aligned else (points + 1) * (size / 2) - 0.5
    if mode == _CUBIC:
        sources = [np.floor(places) + offset for offset in range(-1, 3)]
        taps = [
            (_bring_inside(at, size, padding, aligned), cubic_weight(abs(places - at)))
            for at in sources
        ]
    else:
        places = _bring_inside(places, size, padding, aligned)
        floors = np.floor(places)
        taps = [(floors, floors + 1 - places), (floors + 1, places - floors)]
        if mode == _NEAREST:
            taps = [(np.rint(places), np.ones_like(places))]
    return [
        (np.where((at >= 0) & (at < size), at, size).astype(INT64), weight) for at, weight in taps
    ]


@kernel("aten::grid_sampler", "aten::grid_sampler_2d", "aten::grid_sampler_3d")
@in_opmath
def grid_sample(x: Array, grid: Array, mode: int, padding: int, aligned: bool) -> Array:
    require_kind(x.dtype, "f")
    require_same_dtype(x, grid)
    require_rank(x, "an input", 4, 5)
    require_rank(grid, "a grid", x.ndim)
    batch, channels, *extent = x.shape
    require_shape(grid, "a grid", (batch, *grid.shape[1:-1], len(extent)))
    require(all(extent), "cannot sample an empty image")
    require(mode in range(3) and padding in range(3), "unknown interpolation or padding mode")
    require(mode != _CUBIC or len(extent) == 2, "only images can be sampled bicubically")
    count = prod(grid.shape[1:-1])
    result = np.zeros((batch, channels, count), x.dtype)
    bordered = np.zeros((channels, *[size + 1 for size in extent]), x.dtype)
    planes = bordered.reshape(channels, prod(bordered.shape[1:]))
    for image, points, out in zip(x, grid.reshape(batch, count, len(extent)), result, strict=True):
        bordered[:, *map(slice, extent)] = image
        axes = [
            _taps(along, size, mode, padding, aligned)
            for along, size in zip(points.T[::-1], extent, strict=True)
        ]
        for corner in product(*axes):
            places, weights = zip(*corner, strict=True)
            term = planes.take(np.ravel_multi_index(places, bordered.shape[1:]), 1, None, "wrap")
            term *= prod(weights)
            out += term
    return result.reshape(batch, channels, *grid.shape[1:-1])


@kernel("aten::affine_grid_generator")
@in_opmath
def affine_grid(theta: Array, size: Sequence[int], aligned: bool) -> Array:
    require_kind(theta.dtype, "f")
    require(len(size) in (4, 5), f"expected a size of 4 or 5 dimensions, got {len(size)}")
    extent, rank = size[2:], len(size) - 2
    require_shape(theta, "theta", (size[0], rank, rank + 1))
    lines = [np.linspace(-1, 1, n) * (n > 1 if aligned else (n - 1) / n) for n in extent]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(extent)], -1)
    grid: Array = points.reshape(-1, rank + 1).astype(theta.dtype) @ theta.mT
    return grid.reshape(size[0], *extent, rank)
