"""Calls from which torch returns the very tensor that it was given, and so records nothing."""

from __future__ import annotations

from ivalue.ir.constants import constant_value
from ivalue.ir.nodes import Node, Value
from ivalue.passes.node_effects import info_of
from ivalue.types.model import TensorType
from ivalue.types.symbols import qualified

# Each has nothing to do if its result has the dtype and rank of its argument.
_NO_OP_IF_SAME_TYPE = qualified(
    """to type_as cpu as_tensor flatten positive real resolve_conj resolve_neg atleast_1d atleast_2d
    atleast_3d contiguous dropout"""
)
_VIEWS_IN_ORDER = qualified("view reshape flatten unflatten squeeze unsqueeze detach to")


def returns_its_argument(node: Node) -> bool:
    info = info_of(node) if node.kind in _NO_OP_IF_SAME_TYPE else None
    if info is None:
        return False
    given, result = node.input(0).type, node.output.type
    if not (isinstance(given, TensorType) and isinstance(result, TensorType)):
        return False
    options = dict(zip((it.name for it in info.schema.arguments), node.inputs, strict=True))
    if any(constant_value(options[it]) is not False for it in ("copy", "train") if it in options):
        return False
    if node.kind == "aten::contiguous" and _may_be_strided(node.input(0)):
        return False
    keeps_rank = len(given.shape or ()) == len(result.shape or ())
    return given.dtype is result.dtype is not None and keeps_rank


def _may_be_strided(value: Value) -> bool:
    """Whether it may have its order from a view. Arguments are taken to be contiguous."""
    found = {value}
    for current in (pending := [value]):
        node = current.node
        if (info := info_of(node)) is None or node.kind == "aten::contiguous":
            continue
        if info.is_pointwise or node.kind in (*_VIEWS_IN_ORDER, "aten::clone"):
            pending += (fresh := set(node.inputs) - found)
            found |= fresh
        elif info.is_view:
            return True
    return False
