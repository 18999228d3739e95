"""Let each traced module read its own tied weight.

A trace reads a tied weight once, from one of its owners, and passes it to all of them. Hooks would
see it as an argument, and replacing that owner would change the others.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node, Value
from ivalue.runtime.code import ModelCode
from ivalue.runtime.definitions import FunctionDefinition
from ivalue.types import model

Tied = Mapping[str, frozenset[str]]
"""By class, the parameters that some other module holds too."""


def own_weights(method: FunctionDefinition, tied: Tied) -> dict[int, str]:
    """Return the names of the object's own weights among a method's parameters, by position."""
    names = tied.get(method.qualified_name.rpartition(".")[0], ())
    if not names or not method.name.startswith("forward"):
        return {}
    return {
        at: name
        for at, (name, declared) in enumerate(method.parameters)
        if name in names
        and declared is model.TENSOR
        and not re.search(rf"\bself\.{re.escape(name)}\b", method.code)
    }


def read_own_weights(graph: Graph, subject: object, source: ModelCode, tied: Tied) -> None:
    """Take those weights out of the inputs of the graph of `subject`, and out of its calls."""
    own = own_weights(subject, tied) if isinstance(subject, FunctionDefinition) else {}
    for at, name in own.items():
        read = Node("prim::GetAttr", graph.inputs[:1], [model.TENSOR], {"name": name})
        graph.inputs[at].replace_all_uses_with(graph.prepend(read).output)
    graph.param_node.remove_outputs(own)
    for call in graph.find_all("prim::CallMethod"):
        owner = call.input(0).type
        if isinstance(owner, model.ClassType) and owner.name in tied:
            method = source.find_callee(f"{owner.name}.{call.attribute('name')}")
            for at in reversed(own_weights(method, tied) if method else {}):
                weight = call.input(at)
                call.remove_input(at)
                _drop_unused_reads(weight)


def _drop_unused_reads(value: Value) -> None:
    while value.node.kind == "prim::GetAttr" and not value.use_count:
        read, value = value.node, value.node.input(0)
        read.destroy()
