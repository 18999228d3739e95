"""The operators that torchvision's detectors add to torch."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil, prod
from typing import Any

import numpy as np

from ivalue.kernels.nn.grid_sampling import sample_at
from ivalue.kernels.support.casting import in_opmath
from ivalue.kernels.support.checks import (
    require,
    require_kind,
    require_rank,
    require_same_dtype,
    require_shape,
)
from ivalue.kernels.support.windows import make_window, positions
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT32, INT64
from ivalue.tensors.bridge import Array

_BOXES_AT_ONCE = 64


def _overlaps(first: Array, second: Array) -> Array:
    """Return the intersection over union of each pair of boxes, given as columns with areas."""
    left, top, right, bottom, area = first[:, :, None]
    shared = np.minimum(right, second[2]) - np.maximum(left, second[0])
    heights = np.minimum(bottom, second[3]) - np.maximum(top, second[1])
    shared.clip(0, np.inf, shared)
    shared *= heights.clip(0, np.inf, heights)
    return np.asarray(shared / (area + second[4] - shared))


@kernel("torchvision::nms")
@in_opmath
def nms(boxes: Array, scores: Array, threshold: float) -> Array:
    """Return the boxes that no better kept box overlaps by more than `threshold`, best first."""
    require_kind(boxes.dtype, "f")
    require_same_dtype(boxes, scores)
    require_rank(scores, "scores", 1)
    require_shape(boxes, "boxes", (len(scores), 4))
    # Reversed twice, so that NaN comes first and equal scores keep their order.
    waiting = len(scores) - 1 - scores[::-1].argsort(kind="stable")[::-1]
    table = np.vstack([boxes.T, (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])])
    limit = boxes.dtype.type(threshold)
    if float(limit) > threshold:  # torchvision compares in double precision
        limit = np.nextafter(limit, -np.inf)
    kept = [np.empty(0, INT64)]
    while len(waiting):
        leaders, waiting = waiting[:_BOXES_AT_ONCE], waiting[_BOXES_AT_ONCE:]
        beats = np.triu(_overlaps(table[:, leaders], table.take(leaders, 1)) > limit, 1)
        is_beaten = np.zeros(len(leaders), bool)
        for at in beats.any(1).nonzero()[0]:
            if not is_beaten[at]:
                is_beaten |= beats[at]
        kept.append(leaders[~is_beaten])
        waiting = waiting[~(_overlaps(table[:, kept[-1]], table.take(waiting, 1)) > limit).any(0)]
    return np.concatenate(kept)


def _bin_weights(start: Any, length: Any, bins: int, ratio: int, size: int) -> tuple[slice, Array]:
    """Return the pixels that a region covers along one axis, and each bin's weights for them."""
    step = length / bins
    samples = ratio if ratio > 0 else max(ceil(step), 0)
    offsets = (np.arange(samples, dtype=start.dtype) + 0.5) * step / samples
    points = start + np.arange(bins, dtype=start.dtype)[:, None] * step + offsets
    is_inside, points = (points >= -1) & (points <= size), points.clip(0, size - 1)
    first, stop = int(points.min(initial=size - 1)), min(int(points.max(initial=0)) + 2, size)
    tents = np.maximum(1 - abs(points[..., None] - np.arange(first, stop, dtype=start.dtype)), 0)
    return slice(first, stop), (tents * is_inside[..., None]).sum(1) / max(samples, 1)


def _regions(x: Array, regions: Array, scale: float) -> tuple[Array, Array]:
    """Return the image of each region, and its corners in pixels: left, top, right and bottom."""
    require_kind(x.dtype, "f")
    require_same_dtype(x, regions)
    require_rank(x, "an input", 4)
    require_shape(regions, "regions", (len(regions), 5))
    images = regions[:, 0].astype(INT64)
    require(((images >= 0) & (images < len(x))).all(), "a region names an image outside the batch")
    return images, regions[:, 1:] * scale


@kernel("torchvision::roi_align")
@in_opmath
def roi_align(
    x: Array, regions: Array, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Array:
    """Average bilinear samples over a grid of bins in each region: two small products each."""
    images, corners = _regions(x, regions, scale)
    corners -= 0.5 * aligned
    lengths = corners[:, 2:] - corners[:, :2]
    lengths = lengths if aligned else np.maximum(lengths, 1)
    result = np.empty((len(regions), x.shape[1], height, width), x.dtype)
    for image, (left, top), (wide, tall), out in zip(
        images, corners[:, :2], lengths, result, strict=True
    ):
        rows, by_row = _bin_weights(top, tall, height, ratio, x.shape[2])
        columns, by_column = _bin_weights(left, wide, width, ratio, x.shape[3])
        squeezed = by_row @ x[image, :, rows, columns]
        flat = squeezed.reshape(x.shape[1] * height, by_column.shape[1])
        np.matmul(flat, by_column.T, out.reshape(-1, width))
    return result


def _bin_bounds(start: Any, length: Any, bins: int, limit: int) -> list[slice]:
    """Return the whole pixels that each bin touches along one axis."""
    edges = np.arange(bins + 1, dtype=length.dtype) * (length / bins)
    firsts, stops = np.array([np.floor(edges[:-1]) + start, np.ceil(edges[1:]) + start]).clip(
        0, limit
    )
    return list(map(slice, firsts.astype(INT64), stops.astype(INT64)))


def _bins(
    x: Array, regions: Array, scale: float, sizes: tuple[int, int], is_closed: bool
) -> Iterator[tuple[tuple[int, int, int], Array, slice, slice]]:
    """Yield the region, row and column of each bin that has pixels, its image, and those pixels.

    A region that `is_closed` has its last row and column. An open one lacks the image's, too.
    """
    images, corners = _regions(x, regions, scale)
    require(np.isfinite(corners).all(), "expected regions with finite corners")
    corners = np.trunc(corners + np.copysign(0.5, corners, dtype=float)).astype(x.dtype)[:, ::-1]
    lengths = np.maximum(corners[:, :2] - corners[:, 2:] + is_closed, 1)
    limits = [size - (not is_closed) for size in x.shape[2:]]
    for at, image in enumerate(images):
        rows, columns = map(_bin_bounds, corners[at, 2:], lengths[at], sizes, limits)
        for row, column in np.ndindex(sizes):
            if rows[row].start < rows[row].stop and columns[column].start < columns[column].stop:
                yield (at, row, column), x[image], rows[row], columns[column]


@kernel("torchvision::roi_pool")
@in_opmath
def roi_pool(
    x: Array, regions: Array, scale: float, height: int, width: int
) -> tuple[Array, Array]:
    """Return the maximum of each bin of each region, and its place in the image, or 0 and -1."""
    require_rank(x, "an input", 4)
    maxima = np.zeros((len(regions), x.shape[1], height, width), x.dtype)
    places, channels = np.full(maxima.shape, -1, INT32), np.arange(x.shape[1])
    floor = -np.finfo(np.float32).max  # where torchvision starts, so that it passes over NaN
    numbers, x = np.arange(prod(x.shape[2:])).reshape(x.shape[2:]), np.fmax(x, floor)
    for (at, row, column), image, rows, columns in _bins(x, regions, scale, (height, width), True):
        candidates = numbers[rows, columns].ravel()
        pixels = image[:, rows, columns].reshape(len(image), len(candidates))
        best = pixels.argmax(1)
        maxima[at, :, row, column] = pixels[channels, best]
        places[at, :, row, column] = candidates[best]
    places[maxima == floor] = -1
    return maxima, places


def _bin_channels(x: Array, regions: Array, height: int, width: int) -> Array:
    """Where pooling is sensitive to position, return the channel that each result comes from."""
    require_rank(x, "an input", 4)
    require(
        min(height, width) > 0 and not x.shape[1] % (height * width), "each bin needs a channel"
    )
    channels = np.arange(x.shape[1], dtype=INT32).reshape(1, -1, height, width)
    return channels.repeat(len(regions), 0)


@kernel("torchvision::ps_roi_pool")
@in_opmath
def ps_roi_pool(
    x: Array, regions: Array, scale: float, height: int, width: int
) -> tuple[Array, Array]:
    """Average each bin over the channels that belong to its position."""
    channels = _bin_channels(x, regions, height, width)
    means = np.zeros(channels.shape, x.dtype)
    for (at, row, column), image, rows, columns in _bins(x, regions, scale, (height, width), False):
        means[at, :, row, column] = image[channels[at, :, row, column], rows, columns].mean((1, 2))
    return means, channels


@kernel("torchvision::ps_roi_align")
@in_opmath
def ps_roi_align(
    x: Array, regions: Array, scale: float, height: int, width: int, ratio: int
) -> tuple[Array, Array]:
    """Like `roi_align`, each bin over the channels that belong to its position."""
    channels = _bin_channels(x, regions, height, width)
    (images, corners), result = _regions(x, regions, scale), np.empty(channels.shape, x.dtype)
    for image, (left, top, right, bottom), out in zip(images, corners - 0.5, result, strict=True):
        rows, by_row = _bin_weights(top, bottom - top, height, ratio, x.shape[2])
        columns, by_column = _bin_weights(left, right - left, width, ratio, x.shape[3])
        pixels = x[image, :, rows, columns].reshape(*out.shape, by_row.shape[1], by_column.shape[1])
        out[...] = np.einsum("cijyx,iy,jx->cij", pixels, by_row, by_column)
        if ratio <= 0 and not ceil((bottom - top) / height) * ceil((right - left) / width):
            out[...] = np.nan  # the mean of no samples
    return result, channels


@kernel("torchvision::deform_conv2d")
@in_opmath
def deform_conv2d(
    x: Array, weight: Array, offsets: Array, mask: Array, bias: Array, *options: int
) -> Array:
    """Convolve with taps that are moved by `offsets`, and may be weighted by `mask`."""
    groups, offset_groups, is_masked = options[6:]
    require_kind(x.dtype, "f")
    require_same_dtype(x, weight, offsets, bias, mask if is_masked else None)
    require_rank(x, "an input", 4)
    require_rank(weight, "a weight", 4)
    (batch, channels, *extent), (outputs, inputs, *size) = x.shape, weight.shape
    require(min(groups, offset_groups) > 0, "expected at least one group")
    require(channels == inputs * groups, f"expected {inputs * groups} channels, got {channels}")
    require(not (outputs % groups or channels % offset_groups), "the groups do not fit")
    window = make_window(size, options[:2], options[2:4], options[4:6])
    counts, taps = positions(window, tuple(extent)), prod(size)
    require_shape(offsets, "offsets", (batch, offset_groups * taps * 2, *counts))
    require_shape(mask if is_masked else None, "a mask", (batch, offset_groups * taps, *counts))
    require_shape(bias, "a bias", (outputs,))
    grid, places = np.indices((*size, *counts), x.dtype), []
    moves = offsets.reshape(batch * offset_groups, *size, 2, *counts)
    for axis, (_, stride, dilation, padding, _) in enumerate(zip(*window, strict=True)):
        unmoved = grid[2 + axis] * stride - padding + grid[axis] * dilation
        places.append((unmoved + moves[:, :, :, axis]).reshape(len(moves), unmoved.size))
    columns = sample_at(x.reshape(len(moves), channels // offset_groups, *extent), places)
    if is_masked:
        columns *= mask.reshape(len(moves), 1, columns.shape[2])
    matrices = weight.reshape(groups, outputs // groups, inputs * taps)
    product = matrices @ columns.reshape(batch, groups, inputs * taps, prod(counts))
    return np.asarray(product.reshape(batch, outputs, *counts) + bias[:, None, None])
