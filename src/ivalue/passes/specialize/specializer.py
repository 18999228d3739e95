"""Make the program that serves a call, and others like it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ivalue.ir.graph import Graph
from ivalue.ir.guards import Path
from ivalue.ir.program import Program
from ivalue.passes import batch_norms
from ivalue.passes.annotations import Annotations, Derived
from ivalue.passes.known_graphs import KnownGraphs
from ivalue.passes.specialize.assumptions import Assumptions, History
from ivalue.passes.specialize.evaluator import Evaluator
from ivalue.passes.specialize.operator_calls import Operators
from ivalue.passes.specialize.residual import Residual
from ivalue.passes.specialize.slots import Attributes
from ivalue.passes.specialize.terms import CannotSpecialize, TooLarge
from ivalue.passes.stride_dependence import (
    can_tell_strides,
    keeps_both_sides,
    needs_tracking,
    stores_computed,
)


class Specialized(NamedTuple):
    program: Program
    notes: Annotations
    weights: dict[Path, Any]
    """What was taken as a weight at each path; None where it keeps being replaced."""
    tensor_bytes: int
    """The size of the arguments and attributes that it reads."""
    folded_norms: set[object]


class Specializer:
    """Specialises one graph again and again, and takes less as given as it sees things vary."""

    def __init__(self, graph: Graph, known: KnownGraphs, written: set[str]) -> None:
        self._graph, self._known = graph, known
        self.history = History(written, known.assigned)
        self.keeps_strides = self._leaves_norms = False
        self._unrolls = True

    def run(
        self, arguments: Sequence[Any], knows_layouts: bool, earlier: Sequence[Derived] = ()
    ) -> Specialized:
        """Raises CannotSpecialize for what only plain code gets right. Nothing is changed."""
        graph, tensors = self._graph, self._known.tensors
        residual = Residual(tensors, earlier, self.keeps_strides)
        assumptions = Assumptions(residual, self.history, knows_layouts)
        terms = [
            assumptions.argument(at, argument, value.type)
            for at, (argument, value) in enumerate(zip(arguments, graph.inputs, strict=True))
        ]
        operators = Operators(residual, Attributes(residual, assumptions), knows_layouts)
        evaluator = Evaluator(self._known, operators, self._unrolls)
        try:
            evaluator.evaluate(graph, terms)
        except TooLarge:
            if not (self._unrolls and evaluator.has_unrolled):
                raise
            self._unrolls = False
            return self.run(arguments, knows_layouts, earlier)
        is_worthwhile = operators.answered > assumptions.checked_layouts
        if knows_layouts and tensors == "torch" and not is_worthwhile:
            raise CannotSpecialize("checking the layouts would cost more than it saves")
        written = self.history.written
        written.update(filter(None, evaluator.attributes.assigned))
        if any(not written.isdisjoint(path) for path in assumptions.weights):
            return self.run(arguments, knows_layouts, earlier)  # what seemed a weight is state
        residual.finish()
        paths = list(residual.paths.values())
        program = Program(residual.graph, parameter_names(graph), paths, residual.guards)
        program.tensors, folded = tensors, set[object]()
        if tensors == "numpy":
            if keeps_both_sides(program, residual):
                self._known.track_all_writes()
            if self._known.tracks_all_writes or needs_tracking(program, residual):
                raise CannotSpecialize("a write shows whether some result is a view or a copy")
            self._known.stores_own_strides = self._known.stores_own_strides or stores_computed(
                program, residual
            )
            assigns = bool(self._known.assigned)
            if not self.keeps_strides and can_tell_strides(program, residual, assigns):
                self.keeps_strides = True
                return self.run(arguments, knows_layouts, earlier)
            is_bound = knows_layouts and self._leaves_norms
            allowed = self.run(arguments, False, earlier).folded_norms if is_bound else None
            batch_norms.fix_statistics(residual, assumptions.snapshot)
            folded, is_any_left = batch_norms.fold_some(residual, allowed)
            self._leaves_norms |= is_any_left and not knows_layouts
        program.inputs = residual.used_paths()
        return Specialized(program, residual, assumptions.weights, assumptions.tensor_bytes, folded)


def parameter_names(graph: Graph) -> tuple[str, ...]:
    return tuple(value.name or str(value.offset) for value in graph.inputs)
