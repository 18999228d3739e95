"""Keep the specialised functions of one graph, and build another when none fits a call.

The first call gets a variant that knows the weights and options. Shapes that come again get one
that knows them too, though a large model whose time goes into its kernels must first have met
them often enough to pay for it. All of them compute the same bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ivalue.backends.python.plain import PlainCode
from ivalue.backends.python.programs import (
    MISS,
    compile_body,
    compile_consuming,
    compile_guards,
)
from ivalue.ir.graph import Graph
from ivalue.ir.guards import follow
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.operators.kernel_table import Function
from ivalue.passes.layouts import Layout, has_layout
from ivalue.passes.specialize.assumptions import torch_modes
from ivalue.passes.specialize.specializer import Specialized, Specializer
from ivalue.passes.specialize.terms import CannotSpecialize, LayoutsChange
from ivalue.runtime.lazy import Lazy
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.values.collector import collector_paused

_MOST_VARIANTS = 12
# Weights that are replaced after more calls than this stay prepared.
_CALLS_BETWEEN_RARE_CHANGES = 50
# With fewer operators, a variant is built too quickly for anyone to notice.
_MANY_OPERATORS = 150
_CALLS_NEEDED_IF_MANY = 3
# Layouts save Python's time and not the kernels', so little where each operator reads this much.
_HEAVY_OPERATOR_BYTES = 1 << 14
_CALLS_NEEDED_IF_HEAVY = 64
_MOST_SIGNATURES = 1024
_MOST_BUILDS_WITHOUT_LAYOUTS = 24


class Variant:
    def __init__(self, made: Specialized, knows_layouts: bool, code: PlainCode) -> None:
        self.knows_layouts, self.weights = knows_layouts, made.weights
        self.derived, self._code = made.notes.derived, code
        compile = compile_consuming if knows_layouts else compile_body
        self.body = compile(made.program, made.notes, code)
        self._signature = replace(made.program, graph=Graph())

    @Lazy
    def function(self) -> Function:
        """Returns MISS, having changed nothing, for a call that it does not fit.

        Guards are most of a model's code, and the first variant often serves no second call. So
        its guards are compiled only now, and call its body.
        """
        if self.knows_layouts:
            return self.body
        return compile_guards(self._signature, self.body, self._code)

    def run_first(self, arguments: Sequence[Any]) -> Any:
        """Serve the call that it was made for."""
        if self.knows_layouts:
            return self.body(*arguments)
        return self.body(*[follow(arguments, path) for path in self._signature.inputs])


class Variants:
    """Try `shaped` in order, then call `run`. Threads may do both at once."""

    def __init__(self, graph: Graph, code: PlainCode, written: set[str], optimize: bool) -> None:
        self._graph, self._code = graph, code
        self.specializer = Specializer(graph, code, written)
        self.variants: tuple[Variant, ...] = ()
        self.shaped: tuple[Function, ...] = ()
        self._general: tuple[Variant, ...] = ()
        self._misses: Counter[object] = Counter()
        # Both by whether a variant knows layouts.
        self._builds = {False: 0, True: 0}
        self._may_build = {False: optimize, True: optimize}
        self.reasons: list[str] = []
        """Why variants could not be built."""
        self.calls = 0
        """How many there have been since the last build. The caller of `shaped` counts them."""
        self._calls_needed = 2
        if optimize:
            code.on_tracking.append(self._drop)

    def _drop(self) -> None:
        self.variants = self.shaped = self._general = ()

    def run(self, arguments: Sequence[Any]) -> Any:
        """Serve a call that fits none of `shaped`."""
        known = self.variants
        if self._may_build[True] and self._has_come_before(arguments):
            result = self._build_and_run(arguments, True, known)
            if result is not MISS:
                return result
        for variant in self._general:
            if (result := variant.function(*arguments)) is not MISS:
                return result
        result = self._build_and_run(arguments, False, known)
        return self._code.callable(self._graph)(*arguments) if result is MISS else result

    def newest(self) -> Function:
        return self.variants[0].body if self.variants else self._code.callable(self._graph)

    def _has_come_before(self, arguments: Sequence[Any]) -> bool:
        """The more variants have been built, the more often a call must come to get another."""
        if len(self._misses) > _MOST_SIGNATURES:
            self._misses = Counter()
        modes = torch_modes() if self._code.tensors == "torch" else None
        signature = _signature(arguments, 3), modes
        self._misses[signature] += 1
        return self._misses[signature] >= self._calls_needed << max(0, self._builds[True] - 3)

    def _build_and_run(
        self, arguments: Sequence[Any], knows_layouts: bool, known: tuple[Variant, ...]
    ) -> Any:
        while self._may_build[knows_layouts]:
            with BUILD_LOCK:
                is_first = self.variants is known
                made = self._add_variant(arguments, knows_layouts) if is_first else None
                known = self.variants
            if made is not None:
                return made.run_first(arguments)
            # What another thread has built meanwhile may fit as well.
            for variant in known:
                if (result := variant.function(*arguments)) is not MISS:
                    return result
            if is_first:
                break
        return MISS

    def _add_variant(self, arguments: Sequence[Any], knows_layouts: bool) -> Variant | None:
        is_rare = self.calls > _CALLS_BETWEEN_RARE_CHANGES or not self.variants
        self.calls = 0
        if is_rare:
            self.specializer.history.forget_weights()
        self._builds[knows_layouts] += 1
        try:
            with collector_paused():
                variant = self._specialize(arguments, knows_layouts)
        except (CannotSpecialize, *_FROM_UNSOUND_GRAPHS) as error:
            self._give_up(error, knows_layouts)
            self._may_build[True] = False
            self._may_build[False] &= knows_layouts or isinstance(error, LayoutsChange)
            return None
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
        self._general = tuple(it for it in variants if not it.knows_layouts)
        self.variants = variants
        return variant

    def _give_up(self, error: Exception, knows_layouts: bool) -> None:
        import logging  # slow to import, and seldom needed

        subject = "on shapes" if knows_layouts else "at all"
        self.reasons.append(reason := f"not specialised {subject}: {error!r}")
        is_foreseen = isinstance(error, CannotSpecialize)
        logging.getLogger("ivalue.ir").debug("%s", reason, exc_info=not is_foreseen)

    def _specialize(self, arguments: Sequence[Any], knows_layouts: bool) -> Variant:
        self._code.meets_quantized |= any(isinstance(it, QuantizedTensor) for it in arguments)
        made = self.specializer.run(arguments, knows_layouts, [it.derived for it in self.variants])
        operators = len(made.notes.operations)
        if operators > _MANY_OPERATORS:
            is_heavy = made.tensor_bytes > operators * _HEAVY_OPERATOR_BYTES
            self._calls_needed = _CALLS_NEEDED_IF_HEAVY if is_heavy else _CALLS_NEEDED_IF_MANY
        return Variant(made, knows_layouts, self._code)


# A graph can claim any type for a value. Plain code finds that out when it runs, and says where.
_FROM_UNSOUND_GRAPHS = (TypeError, ValueError, LookupError, RecursionError, MemoryError)


def _signature(value: Any, depth: int) -> Any:
    if has_layout(value):
        return Layout.of(value)
    if depth and isinstance(value, list | tuple):
        return tuple([_signature(item, depth - 1) for item in value[:16]])
    return None
