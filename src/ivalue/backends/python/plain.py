"""Compile each graph by itself, node by node, when a run first reaches it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.backends.python.budget import Budget
from ivalue.backends.python.codegen import generate
from ivalue.backends.python.item_types import tests_item_types
from ivalue.backends.python.node_templates import Callees
from ivalue.backends.python.templates import Template
from ivalue.calls.registry import Backend
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Callee, Linker
from ivalue.ir.nodes import Node
from ivalue.ir.operations import Operation
from ivalue.ir.primitives import attributes_of
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.operators.kernel_table import Function
from ivalue.operators.op_info import makes_quantized
from ivalue.passes.known_graphs import KnownGraphs
from ivalue.passes.torch_strides import with_stride_rule
from ivalue.passes.unknown_aliasing import mark_unknown
from ivalue.types.model import ClassType, Type
from ivalue.types.relations import may_hold_tensors
from ivalue.values.tree.structure import contents


class PlainCode(KnownGraphs):
    """The functions of the graphs that one linker knows."""

    def __init__(self, linker: Linker, tensors: Backend) -> None:
        super().__init__(linker, tensors)
        self._functions: dict[Graph, Function] = {}
        self.meets_quantized = False
        """Ordinary operators may get quantized tensors, which takes them time to test for."""
        self.notes_item_types = linker.tests_item_types()

    def note_nodes(self, nodes: list[Node]) -> None:
        super().note_nodes(nodes)
        self.meets_quantized |= any(map(makes_quantized, {node.kind for node in nodes}))
        self.notes_item_types |= any(map(tests_item_types, nodes))

    def callable(self, callee: Callee) -> Function:
        if not isinstance(callee, Graph):
            return callee
        if callee not in self._functions:
            with BUILD_LOCK:
                self.checked_size(callee)
                self._functions[callee] = self._generate(callee)
        return self._functions[callee]

    def _generate(self, graph: Graph) -> Function:
        # One graph by itself does not show whether the model can tell our strides from torch's.
        if self.tensors == "torch":
            return generate(graph, self)
        reads = {
            node: Template("{h[0]}({0}, {h[1]})", (self._read, _slot(node)))
            for node in graph.find_all("prim::GetAttr")
            if may_hold_tensors(node.output.type) and not isinstance(node.output.type, ClassType)
        }
        return generate(graph, TorchStrides(self), reads)

    def _read(self, owner: Any, slot: tuple[Type, str]) -> Any:
        held = attributes_of(owner)[slot[1]]
        if self.stores_own_strides and (slot in self.assigned or isinstance(held, list | dict)):
            arrays = (it for it in contents(held) if isinstance(it, np.ndarray))
            mark_unknown(it for it in arrays if it.flags.writeable)
        return held

    def operator(self, operation: Operation) -> Function:
        if self.meets_quantized and self.tensors == "numpy" and not operation.kernel.is_builtin:
            from ivalue.kernels.quantized.derived_forms import accepting_quantized

            return (accepting_quantized(operation.schema.full_name) or operation.kernel).run
        return operation.kernel.run

    def helper(self, function: Function) -> Function:
        return function


def _slot(read: Node) -> tuple[Type, str]:
    return read.input(0).type, read.attribute("name")


class MeteredCode(PlainCode):
    """Pays for everything that it does out of a budget."""

    def __init__(self, linker: Linker, tensors: Backend, budget: Budget) -> None:
        super().__init__(linker, tensors)
        self._budget = budget

    def _generate(self, graph: Graph) -> Function:
        return generate(graph, self, meter=self._budget.enter_block)

    def operator(self, operation: Operation) -> Function:
        return self._budget.metered(operation)

    def helper(self, function: Function) -> Function:
        return self._budget.metered_output(function)


class TorchStrides:
    """Callees whose operators lay their results out as torch does."""

    def __init__(self, callees: Callees) -> None:
        self._callees = callees
        self.linker, self.tensors = callees.linker, callees.tensors
        self.notes_item_types = callees.notes_item_types

    def callable(self, callee: Callee) -> Function:
        return self._callees.callable(callee)

    def operator(self, operation: Operation) -> Function:
        return with_stride_rule(operation, self._callees.operator(operation))

    def helper(self, function: Function) -> Function:
        return self._callees.helper(function)
