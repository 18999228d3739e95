"""Side tables of a graph: the kernel of each node, the layout of each value, computed constants.

They serve to make the graph quicker. It means the same without them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ivalue.calls.registry import Backend
from ivalue.errors import Error
from ivalue.ir.constants import shared_constant_node
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import Operation, find_operation, named_operation
from ivalue.ir.verifier import STRUCTURAL_KINDS
from ivalue.passes.layouts import Layout, Prediction, key_of
from ivalue.passes.node_effects import WRITE_NO_TENSOR, written
from ivalue.passes.torch_strides import with_torch_strides
from ivalue.types.model import Type
from ivalue.types.schema import without_optional
from ivalue.values.leaves import ATOM_TYPES

T = TypeVar("T")
Derived = dict[object, tuple[Any, Any]]
"""A cache of results computed from constants. Each entry keeps alive those whose id is its key."""

_LONGEST_CHAIN = 32
# Our kernels may give other strides than torch's, so a view that torch allows may need a copy.
_AS_RESHAPE = {
    "aten::view": "aten::reshape",
    "aten::_unsafe_view": "aten::reshape",
    "aten::view_as": "aten::reshape_as",
}


class Annotations:
    """`earlier` has what other variants of the same method have computed from constants."""

    def __init__(
        self, graph: Graph, tensors: Backend, keeps_strides: bool, earlier: Sequence[Derived] = ()
    ) -> None:
        self.graph, self.tensors = graph, tensors
        self.keeps_strides = keeps_strides
        """Results are laid out as torch's are, since the model could tell the difference."""
        self.operations: dict[Node, Operation] = {}
        """What runs each operator that has a record."""
        self.predictions: dict[Node, Prediction] = {}
        self.layouts: dict[Value, Layout] = {}
        self.derived: Derived = {}
        self._earlier = earlier
        self._constants: dict[object, Value] = {}

    @classmethod
    def of(
        cls, graph: Graph, tensors: Backend = "numpy", keeps_strides: bool = False
    ) -> Annotations:
        """Return what can be told from a graph alone."""
        notes = cls(graph, tensors, keeps_strides)
        for node in graph.walk():
            with suppress(Error):
                if node.kind not in STRUCTURAL_KINDS and (it := notes.find(node)).info.has_record:
                    notes.operations[node] = it
        return notes

    def find(self, node: Node) -> Operation:
        """Return what would run a node here, or raise the error that reaching it should give."""
        operation = find_operation(node, self.tensors)
        if not operation.info.has_record:
            return operation
        if self.tensors == "numpy" and (name := _AS_RESHAPE.get(operation.schema.full_name)):
            operation = named_operation(name)
        return with_torch_strides(operation) if self.keeps_strides else operation

    def derive(self, name: str, constants: Sequence[Any], compute: Callable[[], T]) -> T:
        """Compute something from constants once, for this variant and its siblings alike."""
        key = name, self.keeps_strides, key_of(constants)
        tables = (self.derived, *self._earlier)
        found = next((table[key] for table in tables if key in table), None)
        self.derived[key] = found = found or (compute(), constants)
        result: T = found[0]
        return result

    def constant(self, payload: Any, type: Type) -> Value:
        """Return a value that is `payload` itself in every run."""
        atom = ATOM_TYPES.get(payload.__class__)
        key = key_of(payload) if atom else id(payload)
        if key not in self._constants:
            type = atom or without_optional(type)
            self._constants[key] = self.graph.prepend(shared_constant_node(payload, type)).output
        return self._constants[key]

    def is_new_tensor(self, value: Value) -> bool:
        """Whether `value` is a tensor in memory that its own operator made."""
        made = self.operations.get(value.node)
        return made is not None and len(value.node.outputs) == 1 and made.info.gives_new_tensors

    def is_query(self, node: Node) -> bool:
        """Whether a node reads layouts and no data."""
        return node in self.operations and self.operations[node].info.is_query

    def written(self, node: Node) -> list[Value]:
        return written(node, self.operations.get(node))

    def keeps_to_itself(self, node: Node) -> bool:
        """Whether a node writes to no tensor that the run did not make."""
        if node not in self.operations:
            return node.kind in WRITE_NO_TENSOR
        return all(map(self._is_made_by_run, self.written(node)))

    def _is_made_by_run(self, value: Value) -> bool:
        for _ in range(_LONGEST_CHAIN):
            if (made := self.operations.get(value.node)) is None:
                return False
            if not (made.info.writes == (0,) or made.info.is_view):
                return made.info.gives_new_tensors
            value = value.node.input(0)
        return False
