"""The operators that torchvision's detectors add to torch."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Opaque, Unsupported, Var
from ivalue.backends.onnx.writer import Writer
from ivalue.types.dtypes import DType

_BACKWARD_ONLY = Opaque("what torchvision keeps for its backward pass")


@rule("torchvision::nms")
def nms(g: Writer, boxes: Var, scores: Var, threshold: Any) -> Var:
    if boxes.dtype is DType.float64:
        raise Unsupported("ONNX compares boxes only in float32")
    limit = g.op("Min", g.cast(threshold, DType.float32), 1)
    if not isinstance(threshold, Var) and float(rounded := np.float32(threshold)) > threshold:
        limit = g.var(np.nextafter(min(rounded, np.float32(1)), np.float32(0)))  # as in float64
    boxes, scores = (g.op("Unsqueeze", g.cast(it, DType.float32), [0]) for it in (boxes, scores))
    # A box whose corners are exchanged overlaps nothing in torchvision. ONNX would turn it round.
    first, last = g.ops("Split", 2, boxes, axis=2, num_outputs=2)
    boxes = g.op("Concat", first, g.op("Max", first, last), axis=2)
    scores, most = g.op("Unsqueeze", scores, [0]), [(1 << 31) - 1]
    kept = g.op("NonMaxSuppression", boxes, scores, most, g.op("Unsqueeze", limit, [0]))
    return g.op("Gather", kept, 2, axis=1)


@rule("torchvision::roi_align")
def roi_align(g: Writer, x: Var, regions: Var, scale: float, *options: Any) -> Var:
    height, width, ratio, is_aligned = map(int, options)
    return g.op(
        "RoiAlign",
        x,
        g.op("Slice", regions, [1], [5], [1]),
        g.cast(g.op("Gather", regions, 0, axis=1), DType.int64),
        coordinate_transformation_mode="half_pixel" if is_aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(ratio, 0),
        spatial_scale=float(scale),
    )


@rule("torchvision::roi_pool")
def roi_pool(g: Writer, x: Var, regions: Var, scale: float, *sizes: int) -> tuple[Var, Opaque]:
    attributes = {"pooled_shape": list(map(int, sizes)), "spatial_scale": float(scale)}
    return g.op("MaxRoiPool", x, regions, **attributes), _BACKWARD_ONLY  # type: ignore[arg-type]


@rule("torchvision::ps_roi_align")
def ps_roi_align(g: Writer, x: Var, regions: Var, scale: float, *options: int) -> Any:
    """Every channel is pooled in every bin, and each bin then picks its own."""
    height, width, ratio = map(int, options)
    pooled, bins = roi_align(g, x, regions, scale, height, width, ratio, True), height * width
    lead = [g.size(regions, 0), g.size(x, 1) // bins]
    own = g.op("Gather", g.reshape(pooled, [*lead, bins**2]), np.arange(bins) * (bins + 1), axis=2)
    return g.reshape(own, [*lead, height, width]), _BACKWARD_ONLY


@rule("torchvision::deform_conv2d")
def deform_conv(g: Writer, x: Var, weight: Var, offsets: Var, mask: Var, *options: Any) -> Var:
    bias, numbers = options[0], list(map(int, options[1:]))
    return g.op(
        "DeformConv",
        *(x, weight, offsets, bias, mask if numbers[8] else None),
        strides=numbers[:2],
        pads=numbers[2:4] * 2,
        dilations=numbers[4:6],
        group=numbers[6],
        offset_group=numbers[7],
    )
