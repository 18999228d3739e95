"""`ir.compile`: a graph as a Python function that checks its arguments."""

from __future__ import annotations

from typing import Any

from ivalue.backends.python.codegen import SOURCE
from ivalue.calls.registry import Backend
from ivalue.errors import BindError, ConversionError, Error, UsageError, describe
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Linker
from ivalue.ir.nodes import Node
from ivalue.ir.operations import find_operation
from ivalue.ir.primitives import adapted_tensors
from ivalue.ir.verifier import STRUCTURAL_KINDS, verify
from ivalue.operators.kernel_table import Function
from ivalue.passes.node_effects import written
from ivalue.runtime.executor import Executor
from ivalue.runtime.write_back import writing_back
from ivalue.types import model
from ivalue.types.relations import erase
from ivalue.values.conversion import converter


def compile(
    graph: Graph, tensors: Backend = "numpy", *, linker: Linker | None = None, optimize: bool = True
) -> Function:
    """Return a function that takes the graph's inputs by position and returns its output.

    Several outputs come as a tuple. Later edits of `graph` do not affect the function. `linker`
    supplies the methods and functions that the graph calls.
    """
    verify(graph)
    run = Executor(linker, tensors, optimize=optimize).function(graph.clone())
    names = [value.name or str(value.offset) for value in graph.inputs]
    converters = [_converter(erase(value.type), tensors) for value in graph.inputs]

    def compiled(*arguments: Any) -> Any:
        if len(arguments) != len(names):
            raise BindError(f"expected {len(names)} argument(s), got {len(arguments)}")
        converted: list[Any] = []
        try:
            for convert, argument in zip(converters, arguments, strict=True):
                converted.append(convert(argument))
        except ConversionError as error:
            raise BindError(f"{error}\n  in the input %{names[len(converted)]}") from None
        return run(*converted)

    def with_writes(*arguments: Any) -> Any:
        return writing_back(tensors, compiled, arguments)

    function = with_writes if any(_may_write(node, tensors) for node in graph.walk()) else compiled
    vars(function).update(vars(run))
    return function


def _may_write(node: Node, tensors: Backend) -> bool:
    try:
        operation = None if node.kind in STRUCTURAL_KINDS else find_operation(node, tensors)
    except Error:
        return True
    return bool(written(node, operation))


def source_of(function: Function) -> str:
    """Return the Python source that `compile` has generated most recently for its `function`."""
    variants = getattr(function, "variants", None)
    if variants is None:
        raise UsageError(f"expected a function that ir.compile returned, got {describe(function)}")
    source: str = variants.newest().__globals__[SOURCE]
    return source


def _converter(type: model.Type, tensors: Backend) -> Function:
    convert = converter(type)
    return lambda value: adapted_tensors(convert(value), type, tensors)
