"""Moving elements between channels and space: shuffles, unfold and fold."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from ivalue.kernels.support.casting import in_opmath
from ivalue.kernels.support.checks import require, require_kind, require_rank, require_shape
from ivalue.kernels.support.windows import add_patches, make_window, pad_for, patches, positions
from ivalue.operators.kernel_table import kernel
from ivalue.tensors.bridge import Array

Ints = Sequence[int]


def _check_shuffle(x: Array, factor: int) -> None:
    require(x.ndim >= 3, f"expected at least 3 dimensions, got shape {list(x.shape)}")
    require(factor > 0, f"expected a factor above zero, got {factor}")


@kernel("aten::pixel_shuffle")
def pixel_shuffle(x: Array, factor: int) -> Array:
    _check_shuffle(x, factor)
    *lead, channels, height, width = x.shape
    require(not channels % factor**2, f"{channels} channels do not divide by {factor} squared")
    channels //= factor**2
    result = np.empty((*lead, channels, height * factor, width * factor), x.dtype)
    sources = x.reshape(*lead, channels, factor, factor, height, width)
    # One transposed copy would have `factor` elements in its innermost loop.
    for row, column in np.ndindex(factor, factor) if x.size else ():
        result[..., row::factor, column::factor] = sources[..., row, column, :, :]
    return result


@kernel("aten::pixel_unshuffle")
def pixel_unshuffle(x: Array, factor: int) -> Array:
    _check_shuffle(x, factor)
    *lead, channels, height, width = x.shape
    require(not height % factor and not width % factor, f"the size does not divide by {factor}")
    height, width = height // factor, width // factor
    blocks = np.moveaxis(
        x.reshape(*lead, channels, height, factor, width, factor), (-3, -1), (-4, -3)
    )
    return blocks.copy().reshape(*lead, channels * factor**2, height, width)


@kernel("aten::channel_shuffle", "aten::native_channel_shuffle")
def channel_shuffle(x: Array, groups: int) -> Array:
    _check_shuffle(x, groups)
    batch, channels, *extent = x.shape
    require(not channels % groups, f"{channels} channels do not divide into {groups} groups")
    return (
        x.reshape(batch, groups, channels // groups, *extent).swapaxes(1, 2).copy().reshape(x.shape)
    )


@kernel("aten::im2col")
def unfold(x: Array, size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    require_kind(x.dtype, "bfc")
    require_rank(x, "an input", 3, 4)
    require(len(size) == 2 and all(x.shape[-3:]), "expected a 2-D kernel and no empty image")
    window = make_window(size, stride, padding, dilation)
    counts = positions(window, x.shape[-2:])
    columns = patches(window, pad_for(window, x), counts).copy()
    return columns.reshape(*x.shape[:-3], x.shape[-3] * prod(size), prod(counts))


@kernel("aten::col2im")
@in_opmath
def fold(x: Array, extent: Ints, size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    require_kind(x.dtype, "bfc")
    require_rank(x, "an input", 2, 3)
    require(len(size) == len(extent) == 2, "expected a 2-D kernel and a 2-D output size")
    window = make_window(size, stride, padding, dilation)
    counts, channels = positions(window, tuple(extent)), x.shape[-2] // prod(size)
    require_shape(x, "an input", (*x.shape[:-2], channels * prod(size), prod(counts)))
    return add_patches(window, x.reshape(*x.shape[:-2], channels, *size, *counts), tuple(extent))
