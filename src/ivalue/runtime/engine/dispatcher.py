"""Serve each call of one method by a session that fits it, and build one when none does.

A session changes nothing until it has succeeded. So a call that fails is run again on NumPy, which
raises the model's own error and leaves the state as the model would. NumPy never gives a result.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import numpy as np

from ivalue.backends.python.plain import PlainCode
from ivalue.backends.python.programs import MISS
from ivalue.calls.quiet import quietly
from ivalue.errors import BindError, ExportError, GraphError, ScriptError, UsageError
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Path
from ivalue.ir.linking import Linker
from ivalue.ir.program import Program
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.operators.kernel_table import Function
from ivalue.passes.differentiate.assumptions import (
    AssumingEvaluator,
    Assumptions,
    Branches,
)
from ivalue.passes.differentiate.autograd import FAILED
from ivalue.passes.flat.examples import Example, leaves_with_paths
from ivalue.passes.flat.flattening import flat_program
from ivalue.passes.flat.inputs import Sizes
from ivalue.passes.specialize.specializer import parameter_names
from ivalue.passes.specialize.terms import CannotSpecialize
from ivalue.runtime.assigning import fork
from ivalue.runtime.engine.history import History, value_at, with_lifted
from ivalue.runtime.engine.variant_builder import VariantBuilder
from ivalue.runtime.engine.variants import SMALL_BYTES, Variant, with_variant
from ivalue.runtime.executor import Executor
from ivalue.runtime.programs import program_of_graph
from ivalue.values.collector import collector_paused
from ivalue.values.tree.copying import deep_copy

# Sizes that keep coming earn a variant of their own. Looking at each call would slow it.
_SAMPLE_EVERY, _SAMPLES_TO_EARN = 7, 8
_MOST_SAMPLED = 1024
_CALLS_BETWEEN_RARE_CHANGES = 1000
_REFUSALS = (CannotSpecialize, ScriptError, GraphError, ExportError)


class Settings(Protocol):
    @property
    def threads(self) -> int | None: ...
    @property
    def providers(self) -> Sequence[Any]: ...


class Dispatcher:
    """Threads may call `run` at once. It holds no state of a module, so forks share it."""

    def __init__(self, graph: Graph, linker: Linker, settings: Settings) -> None:
        self._graph, self._linker, self._settings = graph, linker, settings
        self._code, self._history = PlainCode(linker, "numpy"), History()
        self.variants: tuple[Variant, ...] = ()
        self._order: tuple[tuple[Function, bool], ...] = ()
        """Each function to try, and whether fixed sizes would make it faster."""
        self._samples: Counter[object] = Counter()
        self._calls = self._earned = 0

    def run(self, *arguments: Any) -> Any:
        self._calls += 1
        order, failure = self._order, None
        for function, may_gain in order:
            try:
                result = function(*arguments)
            except Exception as error:
                if FAILED in str(error):
                    continue
                failure = error
                break
            if result is not MISS:
                if may_gain and not self._calls % _SAMPLE_EVERY:
                    self._sample(arguments)
                return result
        if failure is not None:
            self._raise_models_error(arguments)
        if isinstance(failure, BindError):
            raise failure
        with BUILD_LOCK:
            if self._order is order:
                return self._build_and_run(arguments, [] if failure is None else [failure])
        return self.run(*arguments)  # another thread has built one meanwhile

    def _sample(self, arguments: Sequence[Any]) -> None:
        """The more variants have been earned, the more often a shape must come to earn another."""
        if len(self._samples) > _MOST_SAMPLED:
            self._samples = Counter()
        found = [
            it
            for _, it in leaves_with_paths(arguments[1:])
            if isinstance(it, np.ndarray | int | float)
        ]
        self._samples[key := tuple([getattr(it, "shape", it) for it in found])] += 1
        if self._samples[key] >= _SAMPLES_TO_EARN << max(0, self._earned - 3):
            with BUILD_LOCK, suppress(Exception):  # the call has succeeded without it
                self._earned, self._samples[key] = self._earned + 1, 0
                self._keep(self._fixed(arguments, self._history.lifted))

    def _build_and_run(self, arguments: Sequence[Any], failures: list[Exception]) -> Any:
        """`failures` has the error of a variant that fitted the call, if there was one."""
        owner, history = arguments[0], self._history
        if self._calls > _CALLS_BETWEEN_RARE_CHANGES:
            history.forget_changes()
        self._calls = 0
        if last := next((it for it in self.variants if it.owner() is owner), None):
            history.notice_changes(owner, last.guards, last.state)
        for attempt in self._attempts(arguments, has_failed=bool(failures)):
            try:
                variant = attempt()
                example = Example.of(_extended(arguments, history.lifted))
                result = _run_new(variant, arguments)
            except UsageError:
                raise
            except Exception as error:
                failures.append(error)
            else:
                history.examples.add(example)
                self._keep(variant)
                return result
            if len(failures) == 1:
                self._raise_models_error(arguments)
        raise _explained(failures[-1])

    def _raise_models_error(self, arguments: Sequence[Any]) -> None:
        """Return, having changed nothing, if the call succeeds on NumPy."""
        owner, *others = arguments
        with BUILD_LOCK:
            on_numpy = Executor(self._linker, optimize=False).function(self._graph)
            copies = fork(owner), *deep_copy(others)
        try:
            on_numpy(*copies)
        except Exception:
            pass
        else:
            return
        on_numpy(*arguments)

    def _attempts(self, arguments: Sequence[Any], has_failed: bool) -> Iterator[partial[Variant]]:
        """Each takes more as given, and so fits fewer calls."""
        lifted = self._history.lifted
        graph = with_lifted(self._graph, arguments[0], lifted)
        names, call = parameter_names(graph), _extended(arguments, lifted)
        has_gradients = self._linker.calls_autograd(graph)
        calls, sizes = self._history.calls_and_sizes(names, call, has_gradients)
        if (sizes or len(calls) > 1) and not has_failed:
            yield partial(self._variant, graph, calls, sizes, lifted)
        # A graph for all sizes may fail at 0, or at a 1 that it squeezes.
        larger = self._history.calls_and_sizes(names, call, has_gradients, least=2)[1]
        if larger and larger != sizes:
            yield partial(self._variant, graph, calls, larger, lifted)
        if larger and len(calls) > 1:
            yield partial(self._variant, graph, calls[:1], larger, lifted)
        if larger and not has_failed and not has_gradients:
            yield partial(self._variant, graph, calls[:1], larger, lifted, assumes=True)
        yield partial(self._fixed, arguments, lifted)
        if self._history.lifted:
            yield partial(self._variant, self._graph, [arguments], {}, ())

    def _fixed(self, arguments: Sequence[Any], lifted: tuple[Path, ...]) -> Variant:
        owner, history = arguments[0], self._history
        graph, call = with_lifted(self._graph, owner, lifted), _extended(arguments, lifted)
        program = self._program(graph, [call], {}, assumes=False)
        if history.notice_comparisons(owner, program.guards):
            return self._fixed(arguments, history.lifted)
        return self._compiled(program, owner, lifted, is_fixed=True, assumes=False)

    def _variant(
        self,
        graph: Graph,
        calls: list[Sequence[Any]],
        sizes: Sizes,
        lifted: tuple[Path, ...],
        assumes: bool = False,
    ) -> Variant:
        program = self._program(graph, calls, sizes, assumes)
        is_fixed = not sizes and len(calls) == 1
        return self._compiled(program, calls[0][0], lifted, is_fixed, assumes)

    @collector_paused()
    def _program(
        self, graph: Graph, calls: list[Sequence[Any]], sizes: Sizes, assumes: bool
    ) -> Program:
        if not assumes:
            return program_of_graph(graph, calls, sizes, self._linker)
        evaluator = partial(AssumingEvaluator, Assumptions(calls, Branches.ON_SIZES))
        program: Program = quietly(flat_program, graph, self._code, calls, sizes, evaluator)
        return program

    @collector_paused()
    def _compiled(
        self, program: Program, owner: Any, lifted: tuple[Path, ...], is_fixed: bool, assumes: bool
    ) -> Variant:
        builder, settings = quietly(VariantBuilder, program), self._settings
        function = quietly(builder.function, self._code, settings.threads, settings.providers)
        return Variant(
            (lambda *it: function(*_extended(it, lifted))) if lifted else function,
            program.guards,
            [it._replace(first=[]) for it in program.state],
            weakref.ref(owner),
            is_fixed,
            assumes,
            builder.weight_bytes,
        )

    def _keep(self, variant: Variant) -> None:
        self.variants = with_variant(self.variants, variant)
        self._order = tuple(
            (it.function, not it.is_fixed and it.weight_bytes <= SMALL_BYTES)
            for it in sorted(self.variants, key=lambda it: not it.is_fixed)
        )


def _extended(arguments: Sequence[Any], lifted: tuple[Path, ...]) -> list[Any]:
    return [*arguments, *[value_at(arguments[0], path) for path in lifted]]


def _run_new(variant: Variant, arguments: Sequence[Any]) -> Any:
    if (result := variant.function(*arguments)) is MISS:
        raise ExportError("the module changed while it was being exported")
    return result


def _explained(failure: Exception) -> Exception:
    if isinstance(failure, ExportError | BindError):
        return failure
    if isinstance(failure, _REFUSALS):
        return ExportError(f"the model cannot be written as ONNX: {failure}")
    explained = ExportError(f"the model runs on NumPy, but fails on ONNX Runtime: {failure}")
    explained.__cause__ = failure
    return explained
