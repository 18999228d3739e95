"""A set of graphs that call one another, compiled as runs reach them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ivalue.backends.python.budget import Budget
from ivalue.backends.python.failures import explained
from ivalue.backends.python.plain import MeteredCode, PlainCode
from ivalue.backends.python.programs import MISS
from ivalue.calls.quiet import ERROR_STATE, KERNEL_STATE
from ivalue.calls.registry import Backend
from ivalue.errors import UsageError, brief
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Linker
from ivalue.ir.operations import restoring_grad_mode
from ivalue.operators.kernel_table import Function
from ivalue.runtime.variants import Variants


class Executor:
    """Runs graphs on one back end. It holds no state of a model, so copies of one may share it.

    A graph must not be edited once the executor has seen it.
    """

    def __init__(
        self, linker: Linker | None = None, tensors: Backend = "numpy", *, optimize: bool = True
    ) -> None:
        if tensors not in ("numpy", "torch"):
            raise UsageError(f'expected tensors="numpy" or "torch", got {brief(tensors)}')
        self._plain = PlainCode(linker or Linker(), tensors)
        self._metered: MeteredCode | None = None
        self._optimize = optimize
        self._entries: dict[Graph, Function] = {}
        self._written: set[str] = set()

    def function(self, graph: Graph) -> Function:
        """Return a function of all the graph's inputs by position, which it takes on trust."""
        if graph not in self._entries:
            self._plain.checked_size(graph)
            variants: Any = Variants(graph, self._plain, self._written, self._optimize)
            if self._plain.tensors == "numpy" and self._plain.linker.calls_autograd(graph):
                from ivalue.runtime.gradient_variants import GradientVariants  # slow to import

                variants = GradientVariants(graph, self._plain, variants)
            self._entries[graph] = _entry(variants)
        return self._entries[graph]

    def run_bounded(self, graph: Graph, arguments: Sequence[Any], stored_bytes: int = 0) -> Any:
        """Run a graph while a file of `stored_bytes` is loaded. All such runs share one budget."""
        if self._metered is None:
            plain = self._plain
            self._metered = MeteredCode(plain.linker, plain.tensors, Budget(stored_bytes))
        with restoring_grad_mode(self._plain.tensors):
            return _entry(Variants(graph, self._metered, set(), optimize=False))(*arguments)


def _entry(variants: Variants) -> Function:
    def run(*arguments: Any) -> Any:
        token = ERROR_STATE.set(KERNEL_STATE)
        variants.calls += 1
        try:
            for function in variants.shaped:
                if (result := function(*arguments)) is not MISS:
                    return result
            return variants.run(arguments)
        except Exception as error:
            if (failure := explained(error)) is error:
                raise
            raise failure from error
        finally:
            ERROR_STATE.reset(token)

    vars(run)["variants"] = variants
    return run
