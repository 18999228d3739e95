"""Fold a batch norm with fixed statistics into the weights of the convolution before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.nodes import Node, Value
from ivalue.ir.specializing.residual import Residual
from ivalue.ir.specializing.terms import UNKNOWN, is_frozen
from ivalue.operators.kernel_table import Function
from ivalue.types.model import TENSOR

_CONVOLUTIONS = frozenset(
    f"aten::{name}" for name in ("conv1d", "conv2d", "conv3d", "_convolution", "convolution")
)
_SHAPE_QUERIES = ("aten::dim", "aten::size")


def fix_statistics(residual: Residual, snapshot: Callable[[Value], Any]) -> None:
    """Take running statistics as constants, though training would write to them.

    Only for a run that writes to no tensor but its own.
    """
    effects = set(residual.effects)
    for norm in residual.graph.find_all("aten::batch_norm"):
        for at in () if norm in effects or norm not in residual.operations else (3, 4):
            if (copy := snapshot(norm.input(at))) is not UNKNOWN:
                norm.replace_input(at, residual.constant(copy, TENSOR))


def fold_batch_norms(residual: Residual) -> dict[Node, Function]:
    """Remove such batch norms, and return the second stage that each convolution now needs."""
    stages = {}
    for norm in residual.graph.find_all("aten::batch_norm"):
        convolution = norm.inputs[0].node
        if convolution not in stages and (stage := _folded_stage(residual, convolution, norm)):
            stages[convolution] = stage
            norm.replace_all_uses_with(convolution)
            norm.destroy()
    return stages


def _folded_stage(residual: Residual, convolution: Node, norm: Node) -> Function | None:
    if convolution.kind not in _CONVOLUTIONS or convolution.block is not norm.block:
        return None
    users = [user for user, _ in convolution.output.uses if user.kind not in _SHAPE_QUERIES]
    fixed = (*convolution.inputs[1:], *norm.inputs[1:])
    operations = [residual.operations.get(node) for node in (convolution, norm)]
    if users != [norm] or not all(map(is_constant, fixed)) or None in operations:
        return None
    convolve, normalize = (operation and operation.kernel.prepare for operation in operations)
    weight, bias, *options = (constant_value(value) for value in convolution.inputs[1:])
    statistics = [constant_value(value) for value in norm.inputs[1:]]
    scale, shift, mean, variance, training, _, eps = statistics[:7]
    is_transposed = not convolution.kind.endswith("d") and options[3]
    if not (convolve and normalize and is_frozen(weight)) or is_transposed or training:
        return None
    vectors = [mean, variance, *(it for it in (bias, scale, shift) if it is not None)]
    wanted = weight.shape[:1], weight.dtype
    if weight.dtype not in (np.float32, np.float64) or not all(
        is_frozen(vector) and (vector.shape, vector.dtype) == wanted for vector in vectors
    ):
        return None

    def fold() -> Function | None:
        factor = (1 if scale is None else scale) / np.sqrt(variance.astype(np.float64) + eps)
        offset = ((0 if bias is None else bias) - mean.astype(np.float64)) * factor
        offset += 0 if shift is None else shift
        scaled = weight * factor.astype(weight.dtype).reshape(-1, *[1] * (weight.ndim - 1))
        try:
            together = convolve(scaled, offset.astype(weight.dtype), *options)
        except Exception:
            return None

        def apart(x: Any) -> Any:
            return normalize(*statistics)(convolve(weight, bias, *options)(x))

        # Without a batch dimension, the norm would take another dimension for the channels.
        def stage(x: Any) -> Any:
            return (together if x.ndim == weight.ndim else apart)(x)

        shaped = getattr(together, "shaped", lambda x: together)
        vars(stage)["shaped"] = lambda x: shaped(x) if x.ndim == weight.ndim else apart
        return stage if np.isfinite(factor).all() else None

    return residual.derive(
        f"{convolution.overload} normalised", [weight, bias, options, statistics], fold
    )
