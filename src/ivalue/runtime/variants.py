"""Keep the specialised functions of one graph, and build another when none fits a call.

The first call gets a variant that knows the weights and options. Shapes that come again get one
that knows them too, though a large model whose time goes into its kernels must first have run long
enough to pay for it. All of them compute the same bits.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ivalue.backends.python.codegen import generate
from ivalue.backends.python.kernel_calls import lower
from ivalue.backends.python.plain import PlainCode, TorchStrides
from ivalue.ir.graph import Graph
from ivalue.operators.kernel_table import Function
from ivalue.operators.preparing import PREPARING
from ivalue.passes.aliasing import can_tell_strides
from ivalue.passes.batch_norms import BatchNorms
from ivalue.passes.specialize.assumptions import Assumptions, History, Path, torch_modes
from ivalue.passes.specialize.evaluator import Evaluator
from ivalue.passes.specialize.residual import Derived, Residual
from ivalue.passes.specialize.terms import (
    UNKNOWN,
    CannotSpecialize,
    Layout,
    LayoutsChange,
    TooLarge,
    has_layout,
)
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.values.collector import collector_paused

_MOST_VARIANTS = 12
# Building is worth its time once the model has run this many times longer. So weights that are
# replaced more slowly than that stay prepared.
_PAYBACK = 20
# With fewer operators, a variant is built too quickly for anyone to notice.
_MANY_OPERATORS = 150
# Layouts save Python's time and not the kernels', so little where an operator takes these seconds.
_LONG_OPERATOR = 20e-6
_MOST_SIGNATURES = 1024
_MOST_BUILDS_WITHOUT_LAYOUTS = 24


class Variant(NamedTuple):
    function: Function
    """Returns UNKNOWN, having changed nothing, for a call that it does not fit."""
    knows_layouts: bool
    weights: dict[Path, Any]
    derived: Derived
    operators: int
    folded_norms: set[object]


class Variants:
    """Try `shaped` in order, then call `run`. Threads may do both at once."""

    def __init__(self, graph: Graph, code: PlainCode, written: set[str], optimize: bool) -> None:
        self._graph, self._code, self._history = graph, code, History(written, code.assigned)
        self.variants: tuple[Variant, ...] = ()
        self.shaped: tuple[Function, ...] = ()
        self._general: tuple[Function, ...] = ()
        self._misses: Counter[object] = Counter()
        # Both by whether a variant knows layouts.
        self._builds = {False: 0, True: 0}
        self._may_build = {False: optimize, True: optimize}
        self._unrolls = True
        self._keeps_strides = self._leaves_norms = False
        self.reasons: list[str] = []
        """Why variants could not be built."""
        self._paid_off_at = 0.0
        self._owed = 0.0
        """How much longer long calls must run before layouts are worth a variant."""
        self._long_call = 0.0

    def run(self, arguments: Sequence[Any]) -> Any:
        """Serve a call that fits none of `shaped`."""
        known = self.variants
        if self._may_build[True] and self._has_come_before(arguments) and self._owed <= 0:
            result = self._build_and_run(arguments, True, known)
            if result is not UNKNOWN:
                return result
        start = time.perf_counter()
        for function in self._general:
            if (result := function(*arguments)) is not UNKNOWN:
                if self._owed > 0:
                    spent = time.perf_counter() - start
                    self._owed = self._owed - spent if spent > self._long_call else 0.0
                return result
        result = self._build_and_run(arguments, False, known)
        return self._code.callable(self._graph)(*arguments) if result is UNKNOWN else result

    def newest(self) -> Function:
        return self.variants[0].function if self.variants else self._code.callable(self._graph)

    def _has_come_before(self, arguments: Sequence[Any]) -> bool:
        """The more variants have been built, the more often a call must come to earn another."""
        if len(self._misses) > _MOST_SIGNATURES:
            self._misses = Counter()
        modes = torch_modes() if self._code.tensors == "torch" else None
        signature = _signature(arguments, 3), modes
        self._misses[signature] += 1
        return self._misses[signature] >= 2 << max(0, self._builds[True] - 3)

    def _build_and_run(
        self, arguments: Sequence[Any], knows_layouts: bool, known: tuple[Variant, ...]
    ) -> Any:
        while self._may_build[knows_layouts]:
            with PREPARING:
                is_first = self.variants is known
                if is_first:
                    self._add_variant(arguments, knows_layouts)
                known = self.variants
            # What another thread has built meanwhile may fit as well.
            for variant in known:
                if (result := variant.function(*arguments)) is not UNKNOWN:
                    return result
            if is_first:
                break
        return UNKNOWN

    def _add_variant(self, arguments: Sequence[Any], knows_layouts: bool) -> None:
        start = time.monotonic()
        is_rare = start > self._paid_off_at
        if is_rare:
            self._history.forget_weights()
        self._builds[knows_layouts] += 1
        try:
            with collector_paused():
                variant = self._specialize(arguments, knows_layouts)
        except (CannotSpecialize, *_FROM_UNSOUND_GRAPHS) as error:
            self._give_up(error, knows_layouts)
            self._may_build[True] = False
            self._may_build[False] &= knows_layouts or isinstance(error, LayoutsChange)
            return
        payback = _PAYBACK * (time.monotonic() - start)
        self._paid_off_at = start + payback
        if variant.operators > _MANY_OPERATORS:
            self._owed, self._long_call = payback, variant.operators * _LONG_OPERATOR
        # A variant for weights that have been replaced would only keep them alive.
        current = [
            other
            for other in self.variants
            if all(variant.weights.get(path, it) is it for path, it in other.weights.items())
        ]
        if is_rare and len(current) < len(self.variants):
            self._builds = {False: 1, True: 1}
        self._may_build[False] &= self._builds[False] < _MOST_BUILDS_WITHOUT_LAYOUTS
        variants = (variant, *current[: _MOST_VARIANTS - 1])
        self.shaped = tuple(it.function for it in variants if it.knows_layouts)
        self._general = tuple(it.function for it in variants if not it.knows_layouts)
        self.variants = variants

    def _give_up(self, error: Exception, knows_layouts: bool) -> None:
        import logging  # slow to import, and seldom needed

        subject = "on shapes" if knows_layouts else "at all"
        self.reasons.append(reason := f"not specialised {subject}: {error!r}")
        is_foreseen = isinstance(error, CannotSpecialize)
        logging.getLogger("ivalue.ir").debug("%s", reason, exc_info=not is_foreseen)

    def _specialize(self, arguments: Sequence[Any], knows_layouts: bool) -> Variant:
        code = self._code
        code.meets_quantized |= any(isinstance(it, QuantizedTensor) for it in arguments)
        earlier = [variant.derived for variant in self.variants]
        residual = Residual(code.tensors, earlier, self._keeps_strides)
        assumptions = Assumptions(residual, self._history, knows_layouts)
        terms = [
            assumptions.argument(at, argument, residual.graph.add_input(value.type))
            for at, (argument, value) in enumerate(zip(arguments, self._graph.inputs, strict=True))
        ]
        evaluator = Evaluator(code, residual, assumptions, knows_layouts, self._unrolls)
        try:
            evaluator.evaluate(self._graph, terms)
        except TooLarge:
            if not (self._unrolls and evaluator.has_unrolled):
                raise
            self._unrolls = False
            return self._specialize(arguments, knows_layouts)
        is_worthwhile = evaluator.operators.answered > assumptions.checked_layouts
        if knows_layouts and code.tensors == "torch" and not is_worthwhile:
            raise CannotSpecialize("checking the layouts would cost more than it saves")
        written = self._history.written
        written.update(filter(None, evaluator.attributes.assigned))
        if any(not written.isdisjoint(path) for path in assumptions.weights):
            return self._specialize(arguments, knows_layouts)  # what seemed a weight is state
        residual.sweep()
        if code.tensors == "numpy" and not self._keeps_strides and can_tell_strides(residual, code):
            self._keeps_strides = True
            return self._specialize(arguments, knows_layouts)
        is_bound = knows_layouts and self._leaves_norms
        allowed = self._specialize(arguments, False).folded_norms if is_bound else None
        lower(residual, code, norms := BatchNorms(residual, assumptions.snapshot, allowed))
        self._leaves_norms |= norms.are_left and not knows_layouts
        callees = TorchStrides(code) if self._keeps_strides else code
        function = generate(residual.graph, callees, residual.templates)
        operators = len(residual.operations)
        return Variant(
            function, knows_layouts, assumptions.weights, residual.derived, operators, norms.folded
        )


# A graph can claim any type for a value. Plain code finds that out when it runs, and says where.
_FROM_UNSOUND_GRAPHS = (TypeError, ValueError, LookupError, RecursionError, MemoryError)


def _signature(value: Any, depth: int) -> Any:
    if has_layout(value):
        return Layout.of(value)
    if depth and isinstance(value, list | tuple):
        return tuple([_signature(item, depth - 1) for item in value[:16]])
    return None
