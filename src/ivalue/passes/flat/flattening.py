"""Make a flat program: evaluate a method until the forms of its state cover every call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ivalue.errors import UsageError, brief
from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Path
from ivalue.ir.nodes import Value
from ivalue.ir.primitives import fresh_copy
from ivalue.ir.program import Program, State
from ivalue.ir.structures import flatten
from ivalue.ir.traversal import reached
from ivalue.passes.flat import merging
from ivalue.passes.flat.evaluator import FlatEvaluator
from ivalue.passes.flat.inputs import CallStart, Loaded, Sizes
from ivalue.passes.flat.merging import FormSet
from ivalue.passes.flat.operator_calls import TypedOperators
from ivalue.passes.flat.residual import CopyChanged, TypedResidual
from ivalue.passes.known_graphs import KnownGraphs
from ivalue.passes.node_effects import flows
from ivalue.passes.specialize.specializer import parameter_names
from ivalue.passes.specialize.terms import CannotSpecialize, Raised, Term
from ivalue.tensors.storage import storage_key
from ivalue.types.model import TupleType
from ivalue.values.tree.structure import contents

MakeEvaluator = Callable[[KnownGraphs, TypedResidual, CallStart], FlatEvaluator]


def _evaluator(known: KnownGraphs, residual: TypedResidual, start: CallStart) -> FlatEvaluator:
    return FlatEvaluator(known, TypedOperators(residual, start))


def flat_program(
    graph: Graph,
    known: KnownGraphs,
    calls: Sequence[Sequence[Any]],
    sizes: Sizes,
    make_evaluator: MakeEvaluator = _evaluator,
) -> Program:
    """Return the program of a graph for calls like these, which give all its inputs. Nothing runs.

    Raises CannotSpecialize, with the model's source line, for what a flat program cannot say.
    """
    state: dict[Path, FormSet] = {}
    may_copy = True
    while True:
        try:
            evaluator = partial(make_evaluator, known)
            attempt = _Attempt(TypedResidual(may_copy), graph, evaluator, calls, sizes, state)
        except CopyChanged:
            may_copy = False
            continue
        wider = attempt.state_afterwards()
        if wider == state:
            return attempt.program()
        state = wider


class _Attempt:
    """One evaluation, in which every attribute outside `state` is taken for a constant."""

    def __init__(
        self,
        residual: TypedResidual,
        graph: Graph,
        make_evaluator: Callable[[TypedResidual, CallStart], FlatEvaluator],
        calls: Sequence[Sequence[Any]],
        sizes: Sizes,
        state: dict[Path, FormSet],
    ) -> None:
        self._residual = residual
        self._parameters, self._state = parameter_names(graph), state
        start = self._start = CallStart(residual, self._parameters, sizes, state)
        arguments = [
            start.argument(value.offset, examples, value.type)
            for value, examples in zip(graph.inputs, zip(*calls, strict=True), strict=True)
        ]
        if start.unused_sizes:
            names = brief([name for name in self._parameters if name != "self"])
            unknown = brief(min(start.unused_sizes))
            raise UsageError(f"no tensor argument is named {unknown}; the arguments are {names}")
        try:
            results = make_evaluator(residual, start).results(graph, arguments)
        except Raised:
            raise residual.refusal(f"such a call always raises{self._message()}") from None
        several = TupleType(value.type for value in graph.outputs)
        self._result = results[0] if len(results) == 1 else residual.new_tuple(several, results)
        self._written = self._written_origins()

    def _message(self) -> str:
        raising = self._residual.graph.find_all("prim::RaiseException")[-1]
        self._residual.location, message = raising.location, raising.input(0)
        return f": {constant_value(message)}" if is_constant(message) else ""

    def _written_origins(self) -> set[Value]:
        """Return all that the tensors and containers which are written in place may come from."""
        residual = self._residual
        sources: dict[Value, list[Value]] = defaultdict(list)
        tensors, containers = set[Value](), set[Value]()
        for node in residual.graph.walk():
            operation = residual.operations.get(node)
            if node.blocks and not node.outputs:
                continue  # it passes nothing on, or was only an attempt
            for view, source in flows(node, operation):
                sources[view].append(source)
            tensors.update(residual.written(node))
            if operation is not None and operation.kernel.is_builtin:
                containers.update(map(node.input, operation.info.writes))
        holds_items = {it for it in reached(containers, sources.get) if it.type.parts}
        return {it for it in reached(tensors, sources.get) if not it.type.parts} | holds_items

    def state_afterwards(self) -> dict[Path, FormSet]:
        """Return the state, with every attribute and every form that this call adds to it."""
        residual, start, store = self._residual, self._start, self._residual.store
        constants = [constant_value(it) for it in self._written if is_constant(it)]
        arrays = [it for it in constants if isinstance(it, np.ndarray)]
        changed = {
            path
            for held, path in start.holders
            if (held in self._written if isinstance(held, Value) else _overlaps(held, arrays))
        }
        state = dict(self._state)
        for path, loaded in start.loaded.items():
            last = store.terms[loaded.cell]
            if path in state or path in changed or last is not loaded.first:
                first = state.get(path) or loaded.form_set
                state[path] = merging.joined(residual, first, self._open_forms(last))
        return state

    def _open_forms(self, term: Term) -> FormSet:
        return merging.opened(merging.forms_of(self._residual, term))

    def program(self) -> Program:
        residual, graph = self._residual, self._residual.graph
        found = merging.forms_of(residual, self._result)
        result = merging.opened(found, keeps_sizes=True)
        outputs = merging.leaves_of(residual, result, found)
        program = Program(graph, self._parameters, list(residual.paths.values()), residual.guards)
        program.result = merging.structure_of(residual, result)
        for path, loaded in self._start.loaded.items():
            if (form_set := self._state.get(path)) is None:
                continue
            last = merging.forms_of(residual, residual.store.terms[loaded.cell])
            outputs += merging.leaves_of(residual, form_set, last)
            name, structure = program.name_of(path), merging.structure_of(residual, form_set)
            first = flatten(structure, loaded.payload)
            if first is None or not self._written.isdisjoint(loaded.leaves):
                self._check_state(name, loaded, first)
            program.state.append(State(name, path, structure, list(map(_copy, first or ()))))
        graph.return_node.set_inputs(outputs)
        residual.finish()
        names = {id(weight): name for name, weight in reversed(program.weights.items())}
        for node in graph.find_all("prim::Constant"):
            node.output.name = names.get(id(constant_value(node.output)))
        for value, (name, _) in zip(program.state_inputs, program.state_leaves(), strict=True):
            value.name = f"state.{name}"
        return program

    def _check_state(self, name: str, state: Loaded, first: list[Any] | None) -> None:
        if first is None:
            raise CannotSpecialize(f"the attribute {name} holds what cannot be state")
        others = [it.payload for it in self._start.loaded.values() if it is not state]
        arrays = [it for it in others if not hasattr(it, "_class_type")]
        arrays = [it for it in contents(arrays) if isinstance(it, np.ndarray)]
        if any(isinstance(leaf, np.ndarray) and _overlaps(leaf, arrays) for leaf in first):
            raise CannotSpecialize(f"{name} is written, and shares memory with another attribute")


def _overlaps(array: Any, others: list[Any]) -> bool:
    """An empty view shares no memory, yet the run can write to it only if its base is writable."""
    return any(
        np.may_share_memory(array, other)
        if other.size
        else storage_key(array) == storage_key(other)
        for other in others
    )


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else fresh_copy(leaf)
