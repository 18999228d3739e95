"""The operators that torchvision's detectors add to torch."""

from __future__ import annotations

from math import ceil
from typing import Any

import numpy as np

from ivalue.calls.kernel_table import kernel
from ivalue.kernels.checks import require, require_kind, require_same_dtype
from ivalue.kernels.layers import require_rank, require_shape
from ivalue.kernels.promotion import INT64, in_opmath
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


@kernel("torchvision::roi_align")
@in_opmath
def roi_align(
    x: Array, regions: Array, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Array:
    """Average bilinear samples over a grid of bins in each region: two small products each."""
    require_kind(x.dtype, "f")
    require_same_dtype(x, regions)
    require_rank(x, "an input", 4)
    require_shape(regions, "regions", (len(regions), 5))
    images = regions[:, 0].astype(INT64)
    require(((images >= 0) & (images < len(x))).all(), "a region names an image outside the batch")
    corners = regions[:, 1:] * scale - 0.5 * aligned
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
