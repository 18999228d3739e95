"""Compute the immutable values of a graph that depend on constants alone.

This is `ir.fold_constants`, whose result holds for every call and on every back end. The builder of
decompositions folds through `run_if_cheap` too. The specialiser's `Folder` is apart because it also
computes from weights, which holds only behind guards and needs a budget of memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ivalue.calls.quiet import quietly
from ivalue.ir.constants import constant_node, constant_value, is_constant, is_immutable
from ivalue.ir.graph import Graph
from ivalue.ir.literals import Elided
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.operations import Operation, find_operation, is_cheap
from ivalue.ir.verifier import CASTS, STRUCTURAL_KINDS, verify
from ivalue.types import model


def fold_constants(graph: Graph) -> Graph:
    """Compute what depends on constants alone, and keep only the branch that a constant picks.

    Only immutable results become constants, so no tensor or list is ever shared between calls.
    An operator that fails, or whose result would be large, is left for the run.
    """
    verify(graph)
    pending: list[Block] = [graph]
    for block in pending:
        for node in block.nodes():
            _fold(node)
        pending += [inner for node in block.nodes() for inner in node.blocks]
    return graph


def _known(value: Value) -> bool:
    return is_constant(value) and not isinstance(constant_value(value), Elided)


def _fold(node: Node) -> None:
    inputs = node.inputs
    replacements: Sequence[Value] | None = None
    if node.kind == "prim::If" and _known(inputs[0]):
        taken = node.blocks[0 if constant_value(inputs[0]) else 1]
        # Behind the branch, so that the caller's iteration meets them next.
        for inner in taken.nodes(reverse=True):
            inner.insert_after(node)
        replacements = taken.outputs
    elif node.kind == "prim::Loop":
        if any(_known(value) and constant_value(value) <= 0 for value in inputs[:2]):
            replacements = inputs[2:]
    elif node.kind == "prim::TupleUnpack" and inputs[0].node.kind == "prim::TupleConstruct":
        replacements = inputs[0].node.inputs
    elif node.kind != "prim::Constant" and (results := _evaluate(node)) is not None:
        replacements = [
            constant_node(result, None if value.type is model.SCALAR else value.type)
            .insert_before(node)
            .output
            for result, value in zip(results, node.outputs, strict=True)
        ]
    if replacements is not None and len(replacements) == len(node.outputs):
        node.replace_all_uses_with(replacements)
        node.destroy()


def _evaluate(node: Node) -> tuple[Any, ...] | None:
    if not all(map(_known, node.inputs)):
        return None
    if not all(is_immutable(value.type) for value in (*node.inputs, *node.outputs)):
        return None
    arguments = [constant_value(value) for value in node.inputs]
    try:
        if node.kind in CASTS:
            return (arguments[0],)
        if node.kind == "prim::TupleConstruct" and node.output.type.weight < 256:
            return (tuple(arguments),) if getattr(node.output.type, "name", "") is None else None
        if node.kind == "prim::TupleIndex":
            return (arguments[0][arguments[1]],)
        if node.kind == "prim::TupleUnpack":
            results = tuple(arguments[0])
        elif node.kind in STRUCTURAL_KINDS:
            return None
        else:
            results = run_if_cheap(find_operation(node, "numpy"), arguments)
    except Exception:
        return None
    return results if len(results) == len(node.outputs) else None


def run_if_cheap(operation: Operation, arguments: list[Any]) -> tuple[Any, ...]:
    """Return the results of a pure and cheap call; none for any other."""
    if not operation.info.is_pure or not is_cheap(operation, arguments):
        return ()
    result = quietly(operation.kernel.run, *arguments)
    return result if len(operation.schema.returns) > 1 else (result,)
