"""Find, without running anything, the operators that a gradient may meet and that have no rule."""

from __future__ import annotations

from ivalue.ir.graph import Graph
from ivalue.ir.linking import AUTOGRAD_CALLS
from ivalue.operators.functional_forms import functional_forms
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.op_info import op_info
from ivalue.operators.schemas import Schema
from ivalue.passes.alias_sets import sharing
from ivalue.passes.decompose import table as decompositions
from ivalue.passes.differentiate import table
from ivalue.passes.differentiate.dependence import DETACHING, MARKS, Dependence, may_have_gradient
from ivalue.passes.node_effects import info_of
from ivalue.types import model

# These decompose, but into operators that have no derivative.
_DEAD_ENDS = tuple(f"aten::{name}" for name in ("fft_", "stft", "istft", "grid_sampler"))


def has_derivative(schema: Schema) -> bool:
    """Whether an overload has a rule or a decomposition, or gives nothing that needs one."""
    table.load_rules()
    decompositions.load_rules()
    if schema.name in (*AUTOGRAD_CALLS, *MARKS, "prim::grad") or is_builtin(schema.full_name):
        return True
    if table.find_derivative(schema) is not None:
        return True
    if forms := functional_forms(schema):
        return has_derivative(forms[0])
    results = op_info(schema).infer([it.type for it in schema.arguments])
    if not any(isinstance(it, model.Type) and may_have_gradient(it) for it in results):
        return True
    is_core = schema.full_name in decompositions.CORE
    tables = (decompositions.NORMAL_FORMS, decompositions.DECOMPOSITIONS)
    is_decomposed = any(decompositions.find_rule(it, schema) for it in tables)
    if is_core:
        return True  # it makes a tensor from numbers
    return is_decomposed and not schema.name.startswith(_DEAD_ENDS)


def without_derivatives(graph: Graph) -> set[str]:
    """Return such overloads of a graph whose calls have been inlined."""
    calls = [node for node in graph.walk() if node.kind in AUTOGRAD_CALLS]
    asked = [node.input(1) for node in calls if node.kind == "aten::grad"]
    asked += [node.input(0) for node in graph.find_all("prim::grad")]
    detaching = [node for node in graph.walk() if node.kind in DETACHING]
    # A gradient is often asked for by a name that a dict gives to the tensor.
    same = sharing(graph, model.TENSOR, skipped={*calls, *detaching})
    flow = Dependence(graph)
    reached = flow.after(it for value in asked for it in same.get(value, ()))
    needed = flow.before(node.input(0) for node in calls)
    return {
        info.schema.full_name
        for node in graph.walk()
        if not reached.isdisjoint(node.inputs) and not needed.isdisjoint(node.outputs)
        if (info := info_of(node)) is not None and not has_derivative(info.schema)
    }
