"""Find, without running anything, the operators that a gradient may meet and that have no rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ivalue.ir.graph import Graph
from ivalue.ir.linking import AUTOGRAD_CALLS, AUTOGRAD_MARKS
from ivalue.ir.nodes import Node
from ivalue.operators.functional_forms import functional_forms
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.op_info import op_info
from ivalue.operators.schemas import Schema
from ivalue.passes.alias_sets import sharing
from ivalue.passes.decompose import table as decompositions
from ivalue.passes.differentiate import table
from ivalue.passes.differentiate.dependence import DETACHING, Dependence, may_have_gradient
from ivalue.passes.node_effects import info_of
from ivalue.types import model


def has_derivative(schema: Schema) -> bool:
    """Whether an overload has a rule or a decomposition, or gives nothing that needs one."""
    table.load_rules()
    decompositions.load_rules()
    if schema.name in (*AUTOGRAD_CALLS, *AUTOGRAD_MARKS, "prim::grad") or is_builtin(
        schema.full_name
    ):
        return True
    if table.find_derivative(schema) is not None:
        return True
    if forms := functional_forms(schema):
        return has_derivative(forms[0])
    results = op_info(schema).infer([it.type for it in schema.arguments])
    if not any(isinstance(it, model.Type) and may_have_gradient(it) for it in results):
        return True
    if schema.full_name in decompositions.CORE:
        return True  # it makes a tensor from numbers
    tables = (decompositions.NORMAL_FORMS, decompositions.DECOMPOSITIONS)
    return any(decompositions.find_rule(it, schema) for it in tables)


def without_derivatives(graph: Graph, callees: Callable[[Node], Iterable[Graph]]) -> set[str]:
    """Return such overloads of a graph whose calls have been inlined.

    Calls through interfaces remain. `callees` gives the graphs that one may reach, inlined too.
    """
    found, pending = set[str](), [(graph, False)]
    seen = set(pending)
    for current, is_on_path in pending:
        met = _on_paths(current, is_on_path)
        infos = filter(None, map(info_of, met))
        found |= {it.schema.full_name for it in infos if not has_derivative(it.schema)}
        calls = (node for node in current.walk() if node.kind == "prim::CallMethod")
        pending += (fresh := {(it, node in met) for node in calls for it in callees(node)} - seen)
        seen |= fresh
    return found


def _on_paths(graph: Graph, is_on_path: bool) -> set[Node]:
    """Return the nodes that a gradient may pass, also from its outputs if it `is_on_path`."""
    calls = [node for node in graph.walk() if node.kind in AUTOGRAD_CALLS]
    asked = [node.input(1) for node in calls if node.kind == "aten::grad"]
    asked += [node.input(0) for node in graph.find_all("prim::grad")]
    ends = [node.input(0) for node in calls]
    detaching = [node for node in graph.walk() if node.kind in DETACHING]
    # A gradient is often asked for by a name that a dict gives to the tensor.
    same = sharing(graph, model.TENSOR, skipped={*calls, *detaching})
    starts = [it for value in asked for it in same.get(value, ())]
    if is_on_path:
        starts, ends = [*starts, *graph.inputs[1:]], [*ends, *graph.outputs]
    flow = Dependence(graph)
    reached, needed = flow.after(starts), flow.before(ends)
    return {
        node
        for node in graph.walk()
        if not reached.isdisjoint(node.inputs) and not needed.isdisjoint(node.outputs)
    }
