"""A convolution's weights and options, as each way of convolving takes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ivalue.kernels.support.pieces import Index
from ivalue.kernels.support.windows import Sizes, Window, tap_slices
from ivalue.tensors.bridge import Array


class Filters(NamedTuple):
    matrices: Array
    """Of shape `(groups, outputs of a group, inputs of a group * taps)`."""
    bias: Array | None
    """Of shape `(groups, outputs of a group, 1)`."""
    window: Window

    @property
    def is_depthwise(self) -> bool:
        groups, outputs, _ = self.matrices.shape
        return bool(groups > 1 and outputs == 1)


def multiplier(depth: int) -> Callable[[Array, Array], Array]:
    """Return the matrix product over `depth` terms. For one, `matmul` does without BLAS."""
    return np.multiply if depth == 1 else np.matmul


def without_idle_taps(filters: Filters, extent: Sizes, counts: Sizes) -> Filters:
    """Drop the outer taps that read nothing but padding, as wide dilations do on small images."""
    matrices, bias, window = filters
    kept, sides = [], []
    for axis, (size, _, dilation, before, after) in enumerate(zip(*window, strict=True)):
        used = [tap for tap, _, _ in tap_slices(window, axis, extent[axis], counts[axis])] or [0]
        kept.append(slice(used[0], used[-1] + 1))
        sides.append((before - used[0] * dilation, after - (size - 1 - used[-1]) * dilation))
    taps: Index = (..., *kept)
    weights = matrices.reshape(*matrices.shape[:2], -1, *window.size)[taps]
    if 2 * weights.size > matrices.size or np.min(sides) < 0:
        return filters
    befores, afters = zip(*sides, strict=True)
    narrower = window._replace(size=weights.shape[3:], before=befores, after=afters)
    return Filters(np.ascontiguousarray(weights.reshape(*matrices.shape[:2], -1)), bias, narrower)
