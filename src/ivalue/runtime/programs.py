"""Make the flat program of a method, for other back ends, and run any program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ivalue.backends.python.failures import explained
from ivalue.backends.python.plain import PlainCode
from ivalue.backends.python.programs import compile_copy
from ivalue.errors import BindError, ScriptError, UsageError
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Guard
from ivalue.ir.linking import Linker
from ivalue.ir.operations import named_operation
from ivalue.ir.primitives import quietly
from ivalue.ir.program import Program, State
from ivalue.operators.preparing import PREPARING
from ivalue.passes.flat.flattening import flat_program
from ivalue.passes.flat.inputs import Sizes
from ivalue.passes.graph_cache import KnownGraphs
from ivalue.passes.specialize.terms import CannotSpecialize
from ivalue.runtime.methods import ScriptMethod
from ivalue.values.collector import collector_paused


def program_of(
    method: ScriptMethod, calls: Sequence[Sequence[Any]], sizes: Sizes | None = None
) -> Program:
    """Return the flat, typed program of a method of a module on NumPy. The method is not run.

    Each of `calls` has the positional arguments of an example. Sizes that differ between them, or
    that `sizes` names, are symbolic. Numbers that differ are inputs, and the rest is fixed. The
    program's own arguments are the module and then those of `arguments_of`. Calls of autograd
    are replaced by the operators that compute the gradients.
    """
    owner = method.owner
    if owner._code.tensors != "numpy":
        raise UsageError('a program is made from a module loaded with tensors="numpy"')
    with PREPARING:
        examples, linker = [arguments_of(method, call) for call in calls], owner._code.linker
        return program_of_graph(linker.graph(method._function), examples, sizes, linker)


def arguments_of(
    method: ScriptMethod, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> list[Any]:
    """Return a call as a method's program takes it: checked, converted, and with its defaults."""
    owner, tree = method.owner, method.owner._own_tree()
    if method._function not in tree.ready:
        tree.entry(owner, method._function)  # restores what loading had to leave
    tree.make_state_writable(owner)  # now, since it replaces arrays that guards would refer to
    boundary = owner._code.linker.boundary(method._function)
    return [owner, *boundary.arguments(tuple(args), dict(kwargs or {}))]


@collector_paused()
def program_of_graph(
    graph: Graph,
    calls: Sequence[Sequence[Any]],
    sizes: Sizes | None = None,
    linker: Linker | None = None,
) -> Program:
    """Like `program_of`, for any graph. Each call gives all its inputs, which are not converted."""
    if not calls:
        raise UsageError("expected at least one example call")
    try:
        known = KnownGraphs(linker or Linker(), "numpy")
        make: Callable[..., Program] = flat_program
        if known.linker.calls_autograd(graph):
            from ivalue.passes.differentiate.gradient_programs import (
                general_gradient_program as make,
            )
        program: Program = quietly(make, graph, known, calls, sizes or {})
    except CannotSpecialize as error:
        raise ScriptError(f"the model cannot be made into one graph: {error}") from None
    return program


def compile_program(program: Program, linker: Linker | None = None) -> Callable[..., Any]:
    """Return a function of a program's arguments, which reads and stores the module's state.

    A call that fails a guard raises BindError and changes nothing. Later edits of `program` do not
    affect the function. `linker` is needed only for the methods of custom classes.
    """
    with PREPARING, collector_paused():
        run = compile_copy(program, PlainCode(linker or Linker(), program.tensors))
    is_enabled, enable = (
        named_operation(f"aten::{verb}_grad_enabled", program.tensors).kernel.run
        for verb in ("is", "set")
    )

    def compiled(*arguments: Any) -> Any:
        was_enabled = is_enabled()
        try:
            result = quietly(run, *arguments)
        except Exception as error:
            enable(was_enabled)
            if (failure := explained(error)) is error:
                raise
            raise failure from error
        if isinstance(result, Guard):
            raise BindError(program.describe(result))
        if isinstance(result, State):
            raise BindError(f"the state {result.name} has a form that the program does not know")
        return result

    return compiled
