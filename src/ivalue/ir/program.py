"""A set of graphs that call one another, compiled as runs reach them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ivalue.calls.kernel_table import Function
from ivalue.calls.quiet import ERROR_STATE
from ivalue.calls.registry import Backend
from ivalue.errors import UsageError, brief
from ivalue.ir.budget import Budget
from ivalue.ir.codegen import generate
from ivalue.ir.failures import explained
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Callee, Linker
from ivalue.ir.operations import Operation
from ivalue.ir.runtime import KERNEL_STATE


class PlainCode:
    """Compiles each graph by itself, node by node."""

    def __init__(self, linker: Linker, tensors: Backend) -> None:
        self.linker, self.tensors = linker, tensors
        self._functions: dict[Graph, Function] = {}

    def callable(self, callee: Callee) -> Function:
        if not isinstance(callee, Graph):
            return callee
        if callee not in self._functions:
            callee.verify()
            self._functions[callee] = self._generate(callee)
        return self._functions[callee]

    def _generate(self, graph: Graph) -> Function:
        return generate(graph, self)

    def operator(self, operation: Operation) -> Function:
        return operation.kernel.run

    def helper(self, function: Function) -> Function:
        return function


class _MeteredCode(PlainCode):
    def __init__(self, linker: Linker, tensors: Backend, budget: Budget) -> None:
        super().__init__(linker, tensors)
        self._budget = budget

    def _generate(self, graph: Graph) -> Function:
        return generate(graph, self, meter=self._budget.enter_block)

    def operator(self, operation: Operation) -> Function:
        return self._budget.metered(operation)

    def helper(self, function: Function) -> Function:
        return self._budget.metered_output(function)


class Program:
    """Runs graphs on one back end. It holds no state of a model, so copies of one may share it.

    A graph must not be edited once the program has seen it.
    """

    def __init__(
        self, linker: Linker | None = None, tensors: Backend = "numpy", *, optimize: bool = True
    ) -> None:
        if tensors not in ("numpy", "torch"):
            raise UsageError(f'expected tensors="numpy" or "torch", got {brief(tensors)}')
        self._plain = PlainCode(linker or Linker(), tensors)
        self._metered: _MeteredCode | None = None
        self._optimize = optimize
        self._entries: dict[Graph, Function] = {}

    def function(self, graph: Graph) -> Function:
        """Return a function of all the graph's inputs by position, which it takes on trust."""
        if graph not in self._entries:
            self._entries[graph] = _entry(self._plain.callable(graph))
        return self._entries[graph]

    def run_bounded(self, graph: Graph, arguments: Sequence[Any], stored_bytes: int = 0) -> Any:
        """Run a graph while a file of `stored_bytes` is loaded. All such runs share one budget."""
        if self._metered is None:
            plain = self._plain
            self._metered = _MeteredCode(plain.linker, plain.tensors, Budget(stored_bytes))
        return _entry(self._metered.callable(graph))(*arguments)


def _entry(function: Function) -> Function:
    def run(*arguments: Any) -> Any:
        token = ERROR_STATE.set(KERNEL_STATE)
        try:
            return function(*arguments)
        except Exception as error:
            failure = explained(error)
            raise failure from failure.__cause__
        finally:
            ERROR_STATE.reset(token)

    return run
