"""Run a method that calls `torch.autograd` on NumPy, by programs in which sizes are symbolic.

A size is symbolic from the first call unless it is small or counts the features of a float tensor,
and becomes so once it has changed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ivalue.backends.python.plain import PlainCode
from ivalue.backends.python.programs import MISS, compile_functional
from ivalue.calls.registry import revision
from ivalue.errors import GraphError, MissingOperatorError, OperatorError, ScriptError
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Check, Path
from ivalue.ir.linking import AUTOGRAD_CALLS
from ivalue.ir.program import Program
from ivalue.ir.structures import Fixed
from ivalue.operators.kernel_table import Function
from ivalue.operators.preparing import PREPARING
from ivalue.passes.differentiate.assumptions import FAILED, Assumptions, Branches, corrected
from ivalue.passes.differentiate.gradient_programs import gradient_program
from ivalue.passes.differentiate.table import rule_revision
from ivalue.passes.flat.examples import (
    Shapes,
    leaves_of,
    likely_to_change,
    shapes_of,
    shared_symbols,
)
from ivalue.passes.specialize.specializer import parameter_names
from ivalue.passes.specialize.terms import CannotSpecialize
from ivalue.runtime.variants import Variants
from ivalue.values.collector import collector_paused

_MOST_VARIANTS = 16
_MOST_BUILDS_FOR_A_CALL = 64
_MOST_REMEMBERED = 8


class _NotDifferentiated(Exception):
    """No program could be made for a call. The argument says why."""


class _Call(NamedTuple):
    shapes: Shapes
    numbers: dict[Path, Any]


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
        self._seen: dict[object, list[_Call]] = {}
        """For each form of the arguments, the calls that were built for."""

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
            with PREPARING, collector_paused():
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
        leaves = dict(leaves_of(arguments))
        seen = self._seen.setdefault(tuple((at, _kind_of(it)) for at, it in leaves.items()), [])
        numbers = {path: it for path, it in leaves.items() if type(it) in (int, float)}
        seen.append(_Call(shapes_of(arguments), numbers))
        del seen[1 : max(len(seen) - _MOST_REMEMBERED, 1)]

        shapes = [call.shapes for call in seen]
        symbols = shared_symbols(
            parameter_names(self._graph), shapes, {}, likely_to_change(arguments)
        )
        calls = [arguments, _with_other_numbers(arguments, (), seen)]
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


def _kind_of(leaf: Any) -> object:
    return (leaf.dtype, leaf.ndim) if isinstance(leaf, np.ndarray) else type(leaf)


def _with_other_numbers(value: Any, path: Path, seen: list[_Call]) -> Any:
    """Return arguments that differ in each number that has changed, which makes it an input."""
    if isinstance(value, dict):
        return {key: _with_other_numbers(it, (*path, key), seen) for key, it in value.items()}
    if isinstance(value, list | tuple):
        items = [_with_other_numbers(it, (*path, at), seen) for at, it in enumerate(value)]
        return items if isinstance(value, list) else tuple.__new__(type(value), items)
    if type(value) not in (int, float):
        return value
    return next((it.numbers[path] for it in seen if it.numbers[path] != value), value)
