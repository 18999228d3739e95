"""Fold a batch norm with fixed statistics into the weights of the convolution before it."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import Any

import numpy as np

from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import named_operation
from ivalue.passes.annotations import Annotations
from ivalue.passes.layouts import is_frozen
from ivalue.types.dtypes import DType
from ivalue.types.model import BOOL, INT, TENSOR, TensorType
from ivalue.types.symbols import qualified

RARELY_FALSE = "rarely_false"
"""Marks a branch whose second block is not worth preparing."""
_CONVOLUTIONS = qualified("conv1d conv2d conv3d _convolution convolution")


def batch_norms(notes: Annotations) -> list[Node]:
    return [norm for norm in notes.graph.find_all("aten::batch_norm") if norm in notes.operations]


def fix_statistics(notes: Annotations, snapshot: Callable[[Value], Any]) -> None:
    """Take running statistics as constants, in a run that writes to no tensor but its own."""
    if (norms := batch_norms(notes)) and all(map(notes.keeps_to_itself, notes.graph.walk())):
        for norm in norms:
            for at in notes.operations[norm].info.statistics:
                if (copy := snapshot(norm.input(at))) is not None:
                    norm.replace_input(at, notes.constant(copy, TENSOR))


def fold_some(notes: Annotations, allowed: Set[object] | None) -> tuple[set[object], bool]:
    """Fold those that are `allowed`, or all. Return which were folded, and whether any is left.

    Folding rounds otherwise than normalising does, so all the programs that can serve a call must
    fold the same ones.
    """
    folded, changed, is_any_left = set[object](), set[Node](), False
    for norm in batch_norms(notes):
        convolution, key = norm.input(0).node, _key_of(norm)
        may_fold = convolution not in changed and (allowed is None or key in allowed)
        if may_fold and (weights := _folded_weights(notes, convolution, norm)):
            changed.add(convolution)
            folded.add(key)
            _rewrite(notes, convolution, norm, weights)
        else:
            is_any_left = True
    return folded, is_any_left


def _key_of(norm: Node) -> object:
    """Return what identifies a batch norm in every program."""
    mean = constant_value(norm.input(3)) if is_constant(norm.input(3)) else None
    return norm.location, mean.tobytes() if isinstance(mean, np.ndarray) else None


def _folded_weights(notes: Annotations, convolution: Node, norm: Node) -> list[Any] | None:
    if convolution.kind not in _CONVOLUTIONS or convolution.block is not norm.block:
        return None
    users = [user for user, _ in convolution.output.uses if not notes.is_query(user)]
    fixed = (*convolution.inputs[1:], *norm.inputs[1:])
    if users != [norm] or not all(map(is_constant, fixed)) or convolution not in notes.operations:
        return None
    weight, bias, *options = (constant_value(value) for value in convolution.inputs[1:])
    scale, shift, mean, variance, training, _, eps = map(constant_value, norm.inputs[1:8])
    is_transposed = not convolution.kind.endswith("d") and options[3]
    if not is_frozen(weight) or is_transposed or training:
        return None
    vectors = [mean, variance, *(it for it in (bias, scale, shift) if it is not None)]
    wanted = weight.shape[:1], weight.dtype
    if weight.dtype not in (np.float32, np.float64) or not all(
        is_frozen(vector) and (vector.shape, vector.dtype) == wanted for vector in vectors
    ):
        return None

    @np.errstate(all="ignore")
    def fold() -> list[Any] | None:
        factor = (1 if scale is None else scale) / np.sqrt(variance.astype(np.float64) + eps)
        offset = ((0 if bias is None else bias) - mean.astype(np.float64)) * factor
        offset += 0 if shift is None else shift
        scaled = weight * factor.astype(weight.dtype).reshape(-1, *[1] * (weight.ndim - 1))
        offset = offset.astype(weight.dtype)
        scaled.flags.writeable = offset.flags.writeable = False
        return [scaled, offset] if np.isfinite(factor).all() else None

    return notes.derive("normalised", [weight, bias, scale, shift, mean, variance, eps], fold)


def _rewrite(notes: Annotations, convolution: Node, norm: Node, weights: list[Any]) -> None:
    """Without a batch dimension the norm takes another one for the channels, so it must stay."""
    result, rank = convolution.output, weights[0].ndim
    shape = getattr(notes.layouts.get(result) or result.type, "shape", None)
    if shape is not None and len(shape) != rank:
        return
    if shape is None:
        _branch_on_rank(notes, convolution, norm, rank)
    else:
        norm.replace_all_uses_with(convolution)
        norm.destroy()
    for at, array in enumerate(weights, 1):
        type = TensorType(DType[array.dtype.name], array.shape)
        convolution.replace_input(at, notes.constant(array, type))


def _branch_on_rank(notes: Annotations, convolution: Node, norm: Node, rank: int) -> None:
    found = Node("aten::dim", convolution.inputs[:1], [INT], overload="aten::dim")
    operands = [found.output, notes.constant(rank, INT)]
    test = Node("aten::eq", operands, [BOOL], overload="aten::eq.int")
    branch = Node("prim::If", test.outputs, [norm.output.type], {RARELY_FALSE: 1})
    for node in found, test:
        notes.operations[node] = named_operation(node.overload or "", notes.tensors)
    for node in found, test, branch:
        node.insert_before(convolution).location = convolution.location
    for node in norm, convolution:
        node.replace_all_uses_with(branch)
    branch.add_block().add_output(branch.blocks[0].append(convolution).output)
    apart = branch.add_block()
    unfolded = apart.append(convolution.clone())
    notes.operations[unfolded] = notes.operations[convolution]
    apart.append(norm).replace_input(0, unfolded.output)
    apart.add_output(norm.output)
