"""What a flat program does differently for quantized models."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.ir.nodes import Node
from ivalue.passes.specialize.terms import UNKNOWN, Term

DEQUANTIZING = frozenset(
    [
        "aten::dequantize",
        *(f"aten::fake_quantize_per_{it}_affine" for it in ("tensor", "channel")),
        *(f"quantized_decomposed::dequantize_per_{it}" for it in ("tensor", "channel")),
    ]
)
"""These are not computed ahead, so that a back end sees which weights are integers."""


def frozen_observer(node: Node, terms: list[Term]) -> tuple[Any, ...] | None:
    """Return a call that does the same as an observer that is switched off, without a write."""
    if node.kind != "aten::fused_moving_avg_obs_fake_quant":
        return None
    from ivalue.kernels.quantized.fake_quantization import observed_mappings

    x, options = terms[0], [it.constant for it in terms[1:]]
    if any(it is UNKNOWN for it in options):
        return None
    observes, quantizes, low, high, _, _, _, least, most, dim, by_channel, is_symmetric = options
    if observes.any() or not low.size or not np.isfinite([low, high]).all():
        return None
    if not quantizes.any():
        return "aten::clone", x
    with np.errstate(all="ignore"):
        scales, zeros = observed_mappings(low.ravel(), high.ravel(), least, most, is_symmetric)
    if not by_channel:
        return "aten::fake_quantize_per_tensor_affine", x, scales.item(), int(zeros[0]), least, most
    mapping = scales, zeros.astype(np.int32)
    return "aten::fake_quantize_per_channel_affine", x, *mapping, dim, least, most
