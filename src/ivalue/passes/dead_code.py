"""Remove the nodes that nothing needs."""

from __future__ import annotations

from collections.abc import Iterable

from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node, Value
from ivalue.ir.verifier import verify
from ivalue.passes.node_effects import has_effects
from ivalue.values.collector import collector_paused

_FORWARDING = frozenset({"prim::If", "prim::Loop", "prim::Param"})


@collector_paused()
def remove_dead_code(graph: Graph) -> Graph:
    """Destroy what has no effect and gives nothing that is used, as torch's own pass does.

    Calls, writes, random draws and operators that nothing is known of always stay.
    """
    verify(graph)
    sweep(graph, {node for node in graph.walk() if has_effects(node)})
    return graph


def sweep(graph: Graph, needed: set[Node]) -> None:
    """Destroy every node that neither the graph's outputs nor the `needed` nodes depend on."""
    kept, live = reached(needed, graph.outputs)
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


def reached(needed: Iterable[Node], used: Iterable[Value]) -> tuple[set[Node], set[Value]]:
    """Return the nodes and values that some nodes and values depend on."""
    kept: set[Node] = set()
    live: set[Value] = set()
    nodes, values = list(needed), list(used)
    while nodes or values:
        for value in values:
            if value not in live:
                live.add(value)
                nodes.append(node := value.node)
                if node.kind in _FORWARDING:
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
