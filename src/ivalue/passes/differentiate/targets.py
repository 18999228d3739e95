"""The tensors whose gradients a graph asks for."""

from __future__ import annotations

from collections.abc import Sequence

from ivalue.ir.graph import Graph
from ivalue.ir.linking import AUTOGRAD_CALLS
from ivalue.ir.nodes import Node, Value
from ivalue.ir.traversal import reached
from ivalue.ir.verifier import refusal
from ivalue.passes.differentiate.dependence import DETACHING
from ivalue.passes.node_effects import info_of
from ivalue.types.model import TensorType


def listed(value: Value, user: Node) -> Sequence[Value]:
    """Return the tensors that one of autograd's nodes is given, alone or in a list."""
    if isinstance(value.type, TensorType):
        return [value]
    if value.node.kind != "prim::ListConstruct" or not all(
        it.kind in (*AUTOGRAD_CALLS, "aten::len", "aten::__getitem__") for it, _ in value.uses
    ):
        raise refusal(f"the tensors that {user.kind} takes are not known before the run", user)
    return value.node.inputs


def targets_in(graph: Graph) -> list[Value]:
    """Return the values whose gradients are asked for."""
    asking = [
        (it, int(it.kind == "aten::grad"))
        for it in graph.walk()
        if it.kind in ("aten::grad", "prim::grad")
    ]
    return [value for node, at in asking for value in listed(node.input(at), node)]


def follows_from_constants(value: Value, marked: set[Value]) -> bool:
    sources = reached([value], lambda it: it.node.inputs)
    return not any(
        it in marked or it.node.blocks or it.node.kind == "prim::Param" for it in sources
    )


def has_other_names(value: Value) -> bool:
    """Whether a branch or loop passes on a tensor that is also used under its earlier name."""
    node = value.node
    if node.kind == "prim::If":
        sources = [block.outputs[value.offset] for block in node.blocks]
    elif node.kind == "prim::Loop":
        sources = [node.input(value.offset + 2), node.blocks[0].outputs[value.offset + 1]]
    else:
        return False
    uses = [sum(not _is_query(user) for user, _ in it.uses) for it in sources]
    return max(uses) > 1 or any(map(has_other_names, sources))


def _is_query(node: Node) -> bool:
    return node.kind in DETACHING or ((info := info_of(node)) is not None and info.is_query)
