"""Resizing: nearest, linear, cubic and antialiased, one axis after another."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from math import ceil, floor, log2, prod
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.kernels.nn.pooling import adaptive_avg_pool
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require, require_kind, require_rank
from ivalue.kernels.support.pieces import in_pieces
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import FLOAT32, FLOAT64, INT64, Dtype
from ivalue.tensors.bridge import Array

Taps = tuple[Array, Array | None]
"""Places and weights, each of shape `(taps, outputs)`. A nearest neighbour has no weights."""


def cubic_weight(distance: Array, sharpness: float = -0.75) -> Array:
    """Return the cubic convolution kernel at distances of zero or more."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return np.where(distance <= 1, near, far * (distance < 2))


# The reach and the kernel of each antialiasing filter.
_FILTERS: dict[str, tuple[int, Any]] = {
    "linear_aa": (1, lambda distance: np.maximum(1 - distance, 0)),
    "cubic_aa": (2, partial(cubic_weight, sharpness=-0.5)),
    "lanczos_aa": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)),
}


def _filtered_taps(mode: str, size: int, centres: Array, step: Any) -> Taps:
    radius, weigh = _FILTERS[mode]
    stretch = max(step, 1)
    first = np.maximum((centres - radius * stretch + 0.5).astype(INT64), 0)
    stop = np.minimum((centres + radius * stretch + 0.5).astype(INT64), size)
    places = first + np.arange(min(2 * ceil(radius * stretch) + 1, (stop - first).max()))[:, None]
    weights = weigh(abs(places.astype(centres.dtype) - centres + 0.5) / stretch) * (places < stop)
    totals = weights.sum(0)
    return np.minimum(places, stop - 1), weights / np.where(totals, totals, 1)


@lru_cache(maxsize=128)
def _taps(
    mode: str, size: int, outputs: int, aligned: bool, factor: float | None, dtype: Dtype
) -> Taps:
    # Torch finds the source places in the tensor's own precision, and ties depend on that.
    number, targets = dtype.type, np.arange(outputs, dtype=dtype)
    step = number(1 / factor) if factor and factor > 0 else number(size) / number(outputs)
    if aligned:
        step = number(size - 1) / number(outputs - 1) if outputs > 1 else number(0)
    if mode.startswith("nearest"):
        sources = (targets if mode == "nearest" else targets + 0.5) * step
        return np.minimum(sources.astype(INT64), size - 1)[None], None
    if mode in _FILTERS:
        return _filtered_taps(mode, size, (targets + 0.5) * step, step)
    sources = targets * step if aligned else (targets + 0.5) * step - 0.5
    if mode == "linear":
        sources = np.maximum(sources, 0)
    floors = np.minimum(np.floor(sources), size - 1)
    fractions = (sources - floors).clip(0, 1)
    offsets = np.arange(2)[:, None] if mode == "linear" else np.arange(-1, 3)[:, None]
    distances = abs(offsets.astype(dtype) - fractions)
    weights = 1 - distances if mode == "linear" else cubic_weight(distances)
    return (floors.astype(INT64) + offsets).clip(0, size - 1), weights


def _in_fixed_point(taps: Taps) -> Taps:
    """Round weights as torch does for bytes: to the most binary places that fit 16 bits."""
    places, weights = taps
    if weights is None:
        return taps
    unit = 2.0 ** min(floor(log2(32767.5 / weights.max())), 22)
    return places, np.trunc(weights * unit + np.copysign(0.5, weights)) / unit


def _resize_along(x: Array, axis: int, taps: Taps) -> Array:
    places, weights = taps
    result: Array = x.take(places[0], axis, None, "wrap")
    if weights is not None:
        weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        result *= weights[0]
        for sources, weight in zip(places[1:], weights[1:], strict=True):
            term = x.take(sources, axis, None, "wrap")
            term *= weight
            result += term
    return result


def _resize(
    mode: str, x: Array, sizes: Sequence[int], aligned: bool, factors: Sequence[Any]
) -> Array:
    require_rank(x, "an input", len(factors) + 2)
    require(len(sizes) == len(factors), f"expected {len(factors)} output sizes, got {len(sizes)}")
    require(min(*sizes, *x.shape[1:]) > 0, "expected input and output sizes above zero")
    is_nearest, is_bytes = mode.startswith("nearest"), x.dtype == np.uint8
    if not is_bytes and not (is_nearest and x.dtype.kind == "i"):
        require_kind(x.dtype, "f")
    dtype = FLOAT64 if x.dtype == FLOAT64 or (is_bytes and not is_nearest) else FLOAT32
    passes = [
        (axis, _taps(mode, size, outputs, aligned, factor, dtype))
        for axis, (size, outputs, factor) in enumerate(
            zip(x.shape[2:], sizes, factors, strict=True), 1
        )
        if size != outputs or (factor not in (None, 1) and mode in ("cubic", "nearest-exact"))
    ]
    if is_bytes:
        passes = [(axis, _in_fixed_point(taps)) for axis, taps in passes]
    planes = x.reshape(-1, *x.shape[2:])
    result = np.empty((len(planes), *sizes), x.dtype)

    def resize(piece: slice) -> None:
        part = planes[piece] if is_nearest else cast(planes[piece], dtype)
        for axis, taps in reversed(passes):
            part = _resize_along(part, axis, taps)
            if is_bytes and not is_nearest:
                part = np.floor(part + 0.5).clip(0, 255)
        result[piece] = part

    in_pieces(resize, len(planes), prod(sizes))
    return result.reshape(*x.shape[:2], *sizes)


def _scaled_sizes(
    x: Array, sizes: Sequence[int] | None, factors: Sequence[float] | None
) -> Sequence[int]:
    require((sizes is None) != (factors is None), "expected either a size or a scale factor")
    if sizes is not None:
        return sizes
    require(len(factors or ()) == x.ndim - 2, f"expected {x.ndim - 2} scale factors")
    return [int(size * factor) for size, factor in zip(x.shape[2:], factors or (), strict=True)]


def _register(name: str, mode: str, rank: int) -> None:
    def resize(x: Array, sizes: Sequence[int], *options: Any) -> Array:
        aligned = len(options) > rank and options[0]  # the nearest modes have no such option
        return _resize(mode, x, sizes, aligned, options[-rank:])

    def resize_by_either(x: Array, sizes: Sequence[int] | None, *options: Any) -> Array:
        *aligned, factors = options
        require_rank(x, "an input", rank + 2)
        return resize(x, _scaled_sizes(x, sizes, factors), *aligned, *(factors or [None] * rank))

    kernel(f"aten::{name}")(resize)
    kernel(f"aten::{name}.vec")(resize_by_either)


_LINEAR_NAMES = ("linear", "bilinear", "trilinear")
for _rank, _name in enumerate(_LINEAR_NAMES, 1):
    _register(f"upsample_nearest{_rank}d", "nearest", _rank)
    _register(f"_upsample_nearest_exact{_rank}d", "nearest-exact", _rank)
    _register(f"upsample_{_name}{_rank}d", "linear", _rank)
_register("upsample_bicubic2d", "cubic", 2)
_register("_upsample_bilinear2d_aa", "linear_aa", 2)
_register("_upsample_bicubic2d_aa", "cubic_aa", 2)
_register("_upsample_lanczos2d_aa", "lanczos_aa", 2)


def _overloads(name: str, *suffixes: str) -> list[str]:
    return [f"aten::{name}", *(f"aten::{name}.{suffix}" for suffix in suffixes)]


_BY_LISTS = ("size_list", "scale_list", "size_list_scale_list")


@kernel(*_overloads("__interpolate", *_BY_LISTS), *_overloads("__upsample", "size_list"))
def interpolate(
    x: Array,
    size: Any,
    factor: Any,
    mode: str = "nearest",
    aligned: bool | None = None,
    recompute: bool | None = None,
    antialias: bool = False,
) -> Array:
    """`functional.interpolate`, which older archives call as one operator."""
    require_rank(x, "an input", 3, 4, 5)
    rank = x.ndim - 2
    factors = [factor] * rank if isinstance(factor, int | float) else factor
    sizes = _scaled_sizes(x, [size] * rank if isinstance(size, int) else size, factors)
    if mode in ("nearest", "nearest-exact", "area"):
        require(aligned is None and not antialias, f"the mode {mode} takes no further options")
    elif mode == _LINEAR_NAMES[rank - 1] or (mode in ("bicubic", "lanczos") and rank == 2):
        mode = mode.removeprefix("bi").removeprefix("tri") + "_aa" * antialias
        require(
            mode != "lanczos" and (rank == 2 or not antialias), "antialias does not suit the mode"
        )
    else:
        raise OperatorError(f"there is no mode {brief(mode)} for an input of {x.ndim} dimensions")
    if mode == "area":
        return adaptive_avg_pool(rank, sizes)(x)
    return _resize(
        mode, x, sizes, bool(aligned), [None] * rank if recompute or not factors else factors
    )


kernel(*_overloads("__upsample_nearest", "size_list"))(interpolate)
kernel(*_overloads("__upsample_bilinear", *_BY_LISTS))(
    partial(interpolate, mode="bilinear", aligned=True)
)
