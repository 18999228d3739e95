"""Fold a batch norm with fixed statistics into the weights of the convolution before it."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import Any

import numpy as np

from ivalue.backends.python.buffer_reuse import keeps_to_itself
from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.nodes import Node, Value
from ivalue.operators.kernel_table import Function
from ivalue.passes.specialize.residual import Residual
from ivalue.passes.specialize.terms import UNKNOWN, is_frozen
from ivalue.types.model import TENSOR

_CONVOLUTIONS = frozenset(
    f"aten::{name}" for name in ("conv1d", "conv2d", "conv3d", "_convolution", "convolution")
)


class BatchNorms:
    """The batch norms of one variant.

    Folding rounds otherwise than normalising does, so all variants that can serve a call must
    fold the same ones. Those that know layouts are therefore told which they may fold.
    """

    def __init__(
        self, residual: Residual, snapshot: Callable[[Value], Any], allowed: Set[object] | None
    ) -> None:
        self._residual, self._snapshot, self._allowed = residual, snapshot, allowed
        self.folded: set[object] = set()
        self.are_left = False

    def fold(self) -> dict[Node, Function]:
        """Remove those that can go, and return the second stage that each convolution needs."""
        residual, stages = self._residual, dict[Node, Function]()
        found = residual.graph.find_all("aten::batch_norm")
        norms = [norm for norm in found if norm in residual.operations]
        if norms and all(keeps_to_itself(residual, node) for node in residual.live_effects()):
            self._fix_statistics(norms)
        for norm in norms:
            convolution, key = norm.inputs[0].node, _key_of(norm)
            may_fold = convolution not in stages and (self._allowed is None or key in self._allowed)
            if may_fold and (stage := _folded_stage(residual, convolution, norm)):
                stages[convolution] = stage
                self.folded.add(key)
                norm.replace_all_uses_with(convolution)
                norm.destroy()
            else:
                self.are_left = True
        return stages

    def _fix_statistics(self, norms: list[Node]) -> None:
        """Take running statistics as constants, in a run that writes to no tensor but its own."""
        for norm in norms:
            for at in self._residual.operations[norm].info.statistics:
                if (copy := self._snapshot(norm.input(at))) is not UNKNOWN:
                    norm.replace_input(at, self._residual.constant(copy, TENSOR))


def _key_of(norm: Node) -> object:
    """Return what identifies a batch norm in every variant."""
    mean = constant_value(norm.input(3)) if is_constant(norm.input(3)) else None
    return norm.location, mean.tobytes() if isinstance(mean, np.ndarray) else None


def _folded_stage(residual: Residual, convolution: Node, norm: Node) -> Function | None:
    if convolution.kind not in _CONVOLUTIONS or convolution.block is not norm.block:
        return None
    users = [user for user, _ in convolution.output.uses if not residual.is_query(user)]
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
