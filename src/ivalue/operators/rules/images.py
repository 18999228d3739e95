"""Convolutions, pooling, resizing and sampling: what changes the last dimensions of a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ivalue.operators.dims import per_dimension, transposed_extent, window_count, window_reach
from ivalue.operators.rules.call import Call, Shape
from ivalue.operators.rules.table import (
    INT32,
    INT64,
    attempt,
    rule,
    several,
    tensor,
    with_indices,
)
from ivalue.types.model import ListType
from ivalue.types.sizes import Size, unknown

_EXACT_FACTOR = 1 << 10


def convolved(
    shape: Shape,
    weight: Shape,
    stride: Shape,
    padding: Shape | str,
    dilation: Shape,
    extra: Shape | None = None,
    groups: Size = 1,
) -> Shape:
    """Return the shape of a convolution; of a transposed one if it has `extra` output padding."""
    rank = len(weight) - 2
    lead, extent = shape[: -rank - 1], shape[-rank:]
    if padding == "same":
        return [*lead, weight[0], *extent]
    reach = map(window_reach, weight[2:], per_dimension(dilation, rank, "dilation"))
    pads = [0] if isinstance(padding, str) else padding
    geometry = extent, reach, *(per_dimension(it, rank, "an option") for it in (stride, pads))
    if extra is None:
        return [*lead, weight[0], *map(window_count, *geometry)]
    extents = map(transposed_extent, *geometry, per_dimension(extra, rank, "output_padding"))
    return [*lead, weight[1] * groups, *extents]


def _convolution(call: Call) -> Shape:
    is_transposed = call.get("transposed", "output_padding" in call)
    extra = call.size("output_padding") if is_transposed else None
    stride, padding, dilation = map(call.size, ("stride", "padding", "dilation"))
    weight = call.tensor("weight").shape
    return convolved(call.shape, weight, stride, padding, dilation, extra, call.size("groups"))


def _rank(call: Call) -> int:
    """Return the number in a name such as `max_pool2d`."""
    return int(next(it for it in call.schema.name if it.isdigit()))


def _counts(call: Call, extent: Shape) -> list[Size]:
    rank, size = len(extent), call.size("kernel_size")
    options = size, call.size("stride") or size, call.size("padding"), call.size("dilation") or [1]
    size, stride, padding, dilation = (per_dimension(it, rank, "an option") for it in options)
    ceil = [call.get("ceil_mode", False)] * rank
    return list(map(window_count, extent, map(window_reach, size, dilation), stride, padding, ceil))


def _with_extent(call: Call, rank: int, extent: Sequence[Size] | None) -> Shape:
    return [*call.shape[:-rank], *(extent or [unknown() for _ in range(rank)])]


def _pooled(call: Call) -> Shape:
    rank = _rank(call)
    return _with_extent(call, rank, attempt(lambda it: _counts(it, it.shape[-rank:]), call))


def _fitted(call: Call) -> Shape:
    rank = _rank(call)
    extent = attempt(lambda it: per_dimension(it.size("output_size"), rank, "output_size"), call)
    return _with_extent(call, rank, extent)


def _scaled(size: Size, factor: Any) -> Size:
    """The product is rounded down. For a symbol it is exact only where the factor is short."""
    if not isinstance(factor, int | float):
        return unknown()
    if isinstance(size, int):
        return int(size * factor)
    numerator, denominator = factor.as_integer_ratio()
    return size * numerator // denominator if numerator <= _EXACT_FACTOR else unknown()


def _resized(call: Call) -> Shape:
    shape = call.shape
    rank, size_key = len(shape) - 2, "output_size" if "output_size" in call else "size"
    factors = call.raw("scale_factors" if "scale_factors" in call else "scale_factor")
    sizes = call.raw(size_key)
    if isinstance(sizes, list | Size):
        sizes = call.size(size_key)
        return [*shape[:2], *(sizes if isinstance(sizes, list) else [sizes] * rank)]
    if sizes is not None or isinstance(factors, ListType):
        return _with_extent(call, rank, None)
    factors = factors if isinstance(factors, list) else [factors] * rank
    return [*shape[:2], *map(_scaled, shape[2:], per_dimension(factors, rank, "scale_factor"))]


def _columns(call: Call) -> Shape:
    *batch, channels, height, width = call.shape
    taps = math.prod(call.size("kernel_size"))
    return [*batch, channels * taps, math.prod(_counts(call, [height, width]))]


def _image(call: Call) -> Shape:
    *batch, rows, _ = call.shape
    return [*batch, rows // math.prod(call.size("kernel_size")), *call.size("output_size")]


def _affine_grid(call: Call) -> Shape:
    batch, _, *extent = call.size("size")
    return [batch, *extent, len(extent)]


def _regions(call: Call) -> Shape:
    height, width = call.size("pooled_height"), call.size("pooled_width")
    channels = call.shape[1] // (height * width if "::ps_" in call.schema.name else 1)
    return [call.tensor("rois").shape[0], channels, height, width]


def _deformed(call: Call) -> Shape:
    return [call.shape[0], call.tensor("weight").shape[0], *call.tensor("offset").shape[2:]]


def _each(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


rule(
    f"convolution _convolution _convolution_mode {_each('conv{}d', 'conv_transpose{}d')}",
    tensor(_convolution),
)
rule(_each("max_pool{}d", "avg_pool{}d"), tensor(_pooled))
rule(_each("max_pool{}d_with_indices"), with_indices(_pooled))
rule(_each("adaptive_avg_pool{}d"), tensor(_fitted))
rule("_adaptive_avg_pool2d _adaptive_avg_pool3d max_unpool2d max_unpool3d", tensor(_fitted))
rule(_each("adaptive_max_pool{}d"), with_indices(_fitted))
rule("fractional_max_pool2d fractional_max_pool3d", with_indices(_fitted))
rule(
    f"""{_each("upsample_nearest{}d", "_upsample_nearest_exact{}d")} upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa _upsample_lanczos2d_aa
    __interpolate __upsample __upsample_bilinear __upsample_nearest""",
    tensor(_resized),
)
rule("im2col", tensor(_columns))
rule("col2im", tensor(_image))
rule(
    "grid_sampler grid_sampler_2d grid_sampler_3d",
    tensor(lambda call: [*call.shape[:2], *call.tensor("grid").shape[1:-1]]),
)
rule("affine_grid_generator", tensor(_affine_grid))
rule("torchvision:: nms", tensor(lambda call: [unknown()], INT64))
rule("torchvision:: roi_align", tensor(_regions))
rule(
    "torchvision:: roi_pool ps_roi_align ps_roi_pool",
    several(tensor(_regions), tensor(_regions, INT32)),
)
rule("torchvision:: deform_conv2d", tensor(_deformed))
