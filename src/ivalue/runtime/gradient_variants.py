"""Run a method that calls `torch.autograd` on NumPy, by programs in which sizes are symbolic.

A size is symbolic from the first call unless it is small or counts the features of a float tensor,
and becomes so once it has changed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ivalue.backends.python.plain import PlainCode
from ivalue.backends.python.programs import MISS, compile_functional
from ivalue.calls.registry import revision
from ivalue.errors import GraphError, MissingOperatorError, OperatorError, ScriptError
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Check, Path
from ivalue.ir.linking import AUTOGRAD_CALLS
from ivalue.ir.program import Program
from ivalue.ir.structures import Fixed
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.operators.kernel_table import Function
from ivalue.passes.differentiate.assumptions import Assumptions, Branches, corrected
from ivalue.passes.differentiate.autograd import FAILED
from ivalue.passes.differentiate.gradient_programs import gradient_program
from ivalue.passes.differentiate.table import rule_revision
from ivalue.passes.flat.examples import (
    Example,
    Examples,
    likely_to_change,
    shared_symbols,
    varied_calls,
)
from ivalue.passes.specialize.specializer import parameter_names
from ivalue.passes.specialize.terms import CannotSpecialize
from ivalue.runtime.variants import Variants
from ivalue.values.collector import collector_paused

_MOST_VARIANTS = 16
_MOST_BUILDS_FOR_A_CALL = 64


class _NotDifferentiated(Exception):
    """No program could be made for a call. The argument says why."""


class _Variant(NamedTuple):
    function: Function
    guesses: dict[int, int]
    weights: dict[Path, Any]
    has_gradients: bool


class GradientVariants:
    """Has the interface of `Variants`, and leaves to one the calls that reach no gradient."""

    shaped = ()

    def __init__(self, graph: Graph, code: PlainCode, ordinary: Variants) -> None:
        self._graph, self._code, self._ordinary = graph, code, ordinary
        self.variants: tuple[_Variant, ...] = ()
        self.calls = self.builds = 0
        self._revision = revision() + rule_revision()
        self._examples = Examples()

    def newest(self) -> Function:
        return self.variants[0].function if self.variants else self._ordinary.newest()

    def run(self, arguments: Sequence[Any]) -> Any:
        try:
            return self._run_differentiated(arguments)
        except _NotDifferentiated as error:
            reason = error.args[0]
        try:  # the call may reach no gradient, or raise an error of its own first
            return self._run_ordinary(arguments)
        except MissingOperatorError as error:
            if not str(error).startswith(AUTOGRAD_CALLS):
                raise
        raise ScriptError(f"the model cannot be differentiated: {reason}")

    def _run_differentiated(self, arguments: Sequence[Any]) -> Any:
        if self._revision != (current := revision() + rule_revision()):
            self._revision, self.variants = current, ()
        guesses: dict[int, int] = {}
        for variant in self._candidates(arguments, guesses):
            try:
                result = variant.function(*arguments)
            except OperatorError as error:
                if not str(error).startswith(FAILED):
                    raise
                # The program is functional, so it has changed nothing yet.
                guesses |= corrected(variant.guesses, str(error))
                continue
            if result is not MISS:
                if variant is not self.variants[0]:
                    self.variants = (variant, *(it for it in self.variants if it is not variant))
                return result if variant.has_gradients else self._run_ordinary(arguments)
        raise ScriptError("the model takes too many branches that depend on data to differentiate")

    def _run_ordinary(self, arguments: Sequence[Any]) -> Any:
        self._ordinary.calls += 1
        for function in self._ordinary.shaped:
            if (result := function(*arguments)) is not MISS:
                return result
        return self._ordinary.run(arguments)

    def _candidates(self, arguments: Sequence[Any], guesses: dict[int, int]) -> Iterator[_Variant]:
        yield from self.variants
        for _ in range(_MOST_BUILDS_FOR_A_CALL):
            with BUILD_LOCK, collector_paused():
                variant = self._build(arguments, dict(guesses))
                # A variant for weights that have been replaced would only keep them alive.
                current = [
                    other
                    for other in self.variants
                    if all(variant.weights.get(at, it) is it for at, it in other.weights.items())
                ]
                self.variants = (variant, *current[: _MOST_VARIANTS - 1])
            yield variant

    def _build(self, arguments: Sequence[Any], guesses: dict[int, int]) -> _Variant:
        self.builds += 1
        seen = self._examples.like(Example.of(arguments))
        self._examples.add(seen[0])
        shapes = [call.shapes for call in seen]
        symbols = shared_symbols(
            parameter_names(self._graph), shapes, {}, likely_to_change(arguments)
        )
        calls = varied_calls(arguments, seen)
        first: Exception | None = None
        # Each attempt takes more as given, and so fits fewer calls.
        for sizes, assumed in [
            (symbols, Assumptions(calls, Branches.ON_SIZES, dict(guesses))),
            (symbols, Assumptions(calls, Branches.ALL, dict(guesses))),
            (symbols, Assumptions(calls, Branches.AND_LOOPS, dict(guesses))),
            ({}, Assumptions(calls[:1], Branches.AND_LOOPS, dict(guesses))),
        ]:
            try:
                program, has_gradients = gradient_program(self._graph, self._code, sizes, assumed)
            except (CannotSpecialize, GraphError) as error:
                first = first or error
                continue
            weights = {it.path: it.expected for it in program.guards if it.check is Check.WEIGHT}
            if not has_gradients:
                return _Variant(
                    compile_functional(_only_guards(program), self._code), {}, weights, False
                )
            return _Variant(compile_functional(program, self._code), assumed.guesses, weights, True)
        raise _NotDifferentiated(first)


def _only_guards(program: Program) -> Program:
    graph = Graph()
    for value in program.graph.inputs[: len(program.inputs)]:
        graph.add_input(value.type)
    return Program(graph, program.parameters, program.inputs, program.guards, result=Fixed(None))
