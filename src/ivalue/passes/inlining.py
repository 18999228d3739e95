"""Replace calls by copies of the graphs that they call.

This is `ir.inline`, which knows no values and keeps every branch. The specialiser instead walks
into a call with the values at hand, so it copies nothing and follows only the calls it reaches.
"""

from __future__ import annotations

from functools import cache

from ivalue import limits
from ivalue.ir.constants import constant_value
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Linker
from ivalue.ir.locations import inlined
from ivalue.ir.nodes import Node, Value
from ivalue.ir.verifier import verify
from ivalue.types import model
from ivalue.values.collector import collector_paused

# A node takes far more time and memory than an entry of a table.
_WEIGHT_OF_A_NODE = 4


class _CachingLinker(Linker):
    """Gives one graph for each name, though a linker may make a new one whenever it is asked."""

    def __init__(self, linker: Linker) -> None:
        vars(self).update(function=cache(linker.function), method=cache(linker.method))


@collector_paused()
def inline(graph: Graph, linker: Linker) -> Graph:
    """Replace calls by copies of the graphs that `linker` finds for them, at any depth.

    A call through an interface, or of a Python function, stays. Raises LimitError, changing
    nothing, where the copies would add more than `limits.repeats` nodes, as recursion would.
    """
    linker = _CachingLinker(linker)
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
