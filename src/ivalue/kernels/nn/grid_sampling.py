"""Sampling images and volumes at the points of a grid, and making such grids."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from ivalue.kernels.nn.interpolation import cubic_weight
from ivalue.kernels.support.casting import in_opmath
from ivalue.kernels.support.checks import (
    require,
    require_kind,
    require_rank,
    require_same_dtype,
    require_shape,
)
from ivalue.kernels.support.pieces import Index, tiles
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT64
from ivalue.tensors.bridge import Array

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_POINTS_AT_ONCE = 8192


def _bring_inside(places: Array, size: int, padding: int, aligned: bool) -> Array:
    if padding == _REFLECTION:
        low, span = (0, size - 1) if aligned else (-0.5, size)
        places = span - abs(span - abs(places - low) % (2 * span or 1)) + low
    return places if padding == _ZEROS else places.clip(0, size - 1)


def _taps(
    places: Array, size: int, mode: int, padding: int, aligned: bool
) -> list[tuple[Array, Array]]:
    """Return places and weights along one axis. What lies outside has the place -1 or `size`."""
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
    outside = np.array([-1, size])
    return [(at.astype(INT64).clip(*outside), weight) for at, weight in taps]


def sample_at(
    x: Array,
    places: Sequence[Array],
    mode: int = _LINEAR,
    padding: int = _ZEROS,
    aligned: bool = False,
) -> Array:
    """Return `(batch, channels, points)`. Each axis has `places` in pixels, `(batch, points)`."""
    (batch, channels, *extent), count = x.shape, places[0].shape[1]
    # The zeros after each row, plane and image are also those before the next, or the first.
    bordered = np.zeros((channels, batch, *[size + 1 for size in extent]), x.dtype)
    inside: Index = (..., *map(slice, extent))
    bordered[inside] = x.swapaxes(0, 1)
    planes = bordered.reshape(channels, prod(bordered.shape[1:]))
    result = np.zeros((channels, batch, count), x.dtype)
    for piece in tiles((batch, count), _POINTS_AT_ONCE):
        corners: list[tuple[Array, Any]] = [(np.arange(batch)[piece[0], None], 1)]
        for along, size in zip(places, extent, strict=True):
            taps = _taps(along[piece], size, mode, padding, aligned)
            scaled = [(index * (size + 1), weight) for index, weight in corners]
            corners = [
                (start + at, weight * factor)
                for (start, weight), (at, factor) in product(scaled, taps)
            ]
        total = result[:, *piece]
        for index, weight in corners:
            term = planes.take(index, 1, None, "wrap")
            term *= weight
            total += term
    return np.ascontiguousarray(result.swapaxes(0, 1))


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
    points = grid.reshape(batch, prod(grid.shape[1:-1]), len(extent)).transpose(2, 0, 1)[::-1]
    places = [
        (along + 1) * ((size - 1) / 2) if aligned else (along + 1) * (size / 2) - 0.5
        for along, size in zip(points, extent, strict=True)
    ]
    return sample_at(x, places, mode, padding, aligned).reshape(batch, channels, *grid.shape[1:-1])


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
