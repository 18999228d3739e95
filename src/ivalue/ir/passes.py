"""Passes that rewrite a graph in place and keep its meaning."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from ivalue import limits
from ivalue.errors import Error
from ivalue.ir.budget import is_cheap
from ivalue.ir.constants import constant_node, constant_value, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Linker
from ivalue.ir.literals import Elided
from ivalue.ir.locations import inlined
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.operations import Operation, find_operation, is_immutable
from ivalue.ir.overloads import node_schema
from ivalue.ir.runtime import quietly
from ivalue.ir.spelling import CASTS
from ivalue.ir.verifier import STRUCTURAL_KINDS, verify
from ivalue.operators.op_info import op_info
from ivalue.types import model
from ivalue.values.collector import collector_paused

# A node takes far more time and memory than an entry of a table.
_WEIGHT_OF_A_NODE = 4
_CONSTRUCTS = ("prim::TupleConstruct", "prim::ListConstruct")
_PASS_VALUES_ON = frozenset({"prim::If", "prim::Loop", "prim::Param"})
_WITHOUT_EFFECTS = CASTS | {
    *_CONSTRUCTS,
    *("prim::Constant", "prim::DictConstruct", "prim::TupleUnpack", "prim::TupleIndex"),
    *("prim::TupleSlice", "prim::GetAttr", "prim::CreateObject", "prim::isinstance"),
    *("prim::Uninitialized", "prim::tolist", "prim::ConstantChunk"),
}


class _Remembering(Linker):
    """Gives one graph for each name, though a linker may make a new one whenever it is asked."""

    def __init__(self, linker: Linker) -> None:
        vars(self).update(function=cache(linker.function), method=cache(linker.method))


@collector_paused()
def inline(graph: Graph, linker: Linker) -> Graph:
    """Replace calls by copies of the graphs that `linker` finds for them, at any depth.

    A call through an interface, or of a Python function, stays. Raises LimitError, changing
    nothing, where the copies would add more than `limits.repeats` nodes, as recursion would.
    """
    linker = _Remembering(linker)
    _check_inlined_size(graph, linker)
    pending = list(graph.walk())
    for call in pending:
        callee, arguments = _callee(call, linker)
        if callee is None:
            continue
        values = dict(zip(callee.inputs, arguments, strict=True))
        for node in callee.nodes():
            copy = node.clone(values).insert_before(call)
            for inner in (copy, *(it for block in copy.blocks for it in block.walk())):
                inner.location = inlined(call.location, inner.location)
                pending.append(inner)
        call.replace_all_uses_with(values[value] for value in callee.outputs)
        call.destroy()
    return graph


def _check_inlined_size(graph: Graph, linker: Linker) -> None:
    """Verify all that a graph calls, and count the copies that inlining it would make."""
    bounds, sizes = limits.current(), dict[Graph, int]()
    callees: dict[Graph, list[Graph]] = {}
    pending = [graph]
    while pending:
        current = pending[-1]
        if current not in callees:
            verify(current)
            found = (_callee(node, linker)[0] for node in current.walk())
            callees[current] = [callee for callee in found if callee is not None]
            waiting = [callee for callee in callees[current] if callee not in sizes]
            if any(callee in callees for callee in waiting):
                raise bounds.exceeded("repeats", "the size of the inlined graph, which recurses")
            pending += waiting
        elif pending.pop() not in sizes:
            added = sum(sizes[callee] for callee in callees[current])
            bounds.check("repeats", _WEIGHT_OF_A_NODE * added, "the size of the inlined graph")
            sizes[current] = 1 + added + sum(1 for _ in current.walk())


def _callee(call: Node, linker: Linker) -> tuple[Graph | None, tuple[Value, ...]]:
    """Return the graph that a node calls, if it can take the node's place, and its arguments."""
    callee, arguments = None, call.inputs
    if call.kind == "prim::CallFunction":
        callee, arguments = linker.function(constant_value(arguments[0])), arguments[1:]
    elif call.kind == "prim::CallMethod" and isinstance(arguments[0].type, model.ClassType):
        callee = linker.method(arguments[0].type, call.attribute("name"))
    if not isinstance(callee, Graph):
        return None, ()
    fits = (len(callee.inputs), len(callee.outputs)) == (len(arguments), len(call.outputs))
    return callee if fits else None, arguments


def fold_constants(graph: Graph) -> Graph:
    """Compute what depends on constants alone, and keep only the branch that a constant picks.

    Only immutable results become constants, so no tensor or list is ever shared between calls.
    An operator that fails, or whose result would be large, is left for the run.
    """
    verify(graph)
    for block in _blocks_in_order(graph):
        for node in block.nodes():
            _fold(node)
    return graph


def _blocks_in_order(graph: Graph) -> Iterator[Block]:
    """Yield each block after the one that holds it has been folded."""
    pending: list[Block] = [graph]
    for block in pending:
        yield block
        pending += [inner for node in block.nodes() for inner in node.blocks]


def _known(value: Value) -> bool:
    return is_constant(value) and not isinstance(constant_value(value), Elided)


def _fold(node: Node) -> None:
    inputs = node.inputs
    replacements: list[Value] | tuple[Value, ...] | None = None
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
            results = _run(find_operation(node, "numpy"), arguments)
    except Exception:
        return None
    return results if len(results) == len(node.outputs) else None


def _run(operation: Operation, arguments: list[Any]) -> tuple[Any, ...]:
    if not operation.info.is_pure or not is_cheap(operation, arguments):
        return ()
    result = quietly(operation.kernel.run, *arguments)
    return result if len(operation.schema.returns) > 1 else (result,)


@collector_paused()
def remove_dead_code(graph: Graph) -> Graph:
    """Destroy what has no effect and gives nothing that is used, as torch's own pass does.

    Calls, writes, random draws and operators that nothing is known of always stay.
    """
    verify(graph)
    sweep(graph, {node for node in graph.walk() if not node.blocks and _has_effects(node)})
    return graph


def _has_effects(node: Node) -> bool:
    if node.kind in STRUCTURAL_KINDS:
        return node.kind not in _WITHOUT_EFFECTS
    try:
        info = op_info(node_schema(node))
    except Error:
        return True
    flag = None if info.is_pure_unless is None else node.inputs[info.is_pure_unless]
    return not (info.is_pure or (flag and is_constant(flag) and not constant_value(flag)))


def sweep(graph: Graph, needed: set[Node]) -> None:
    """Destroy every node that neither the graph's outputs nor the `needed` nodes depend on."""
    kept, live = _reached(graph, needed)
    nodes = list(graph.walk())
    owners = [node for node in nodes if node.blocks and node in kept]
    doomed = [node for node in nodes if node not in kept]
    for node in doomed:
        node.set_inputs(())
        for block in node.blocks:
            block.return_node.set_inputs(())
    unused = {owner: _cut_unused_outputs(owner, live) for owner in owners}
    for node in reversed(doomed):
        node.destroy()
    for owner, offsets in unused.items():
        owner.remove_outputs(offsets)
        if owner.kind == "prim::Loop":
            owner.blocks[0].param_node.remove_outputs(offset + 1 for offset in offsets)


def _reached(graph: Graph, needed: set[Node]) -> tuple[set[Node], set[Value]]:
    """Return the nodes and values that the outputs and the `needed` nodes depend on."""
    kept: set[Node] = set()
    live: set[Value] = set()
    nodes, values = list(needed), list(graph.outputs)
    while nodes or values:
        for value in values:
            if value not in live:
                live.add(value)
                nodes.append(node := value.node)
                if node.kind in _PASS_VALUES_ON:
                    values += _sources_of(value)
        values = []
        for node in nodes:
            if node not in kept:
                kept.add(node)
                if (block := node.block) is not None and block.owner is not None:
                    nodes.append(block.owner)
                if node.kind == "prim::Loop":
                    values += (node.input(0), node.input(1), node.blocks[0].return_node.input(0))
                else:
                    values += node.inputs
        nodes = []
    return kept, live


def _sources_of(value: Value) -> list[Value]:
    node, at = value.node, value.offset
    if node.kind == "prim::If":
        return [block.return_node.input(at) for block in node.blocks]
    if node.kind == "prim::Loop":
        return [node.input(at + 2), node.blocks[0].return_node.input(at + 1)]
    loop = node.block and node.block.owner
    return [loop.output_at(at - 1)] if loop and at else []


def _cut_unused_outputs(owner: Node, live: set[Value]) -> list[int]:
    """Drop the inputs that feed only unused outputs of a branch or loop, and list those."""
    is_used = [value in live for value in owner.outputs]
    users = [block.return_node for block in owner.blocks] + [owner] * (owner.kind == "prim::Loop")
    if not all(is_used):
        for user in users:
            flags = [True] * (len(user.inputs) - len(is_used)) + is_used
            user.set_inputs(value for value, flag in zip(user.inputs, flags, strict=True) if flag)
    return [offset for offset, flag in enumerate(is_used) if not flag]
