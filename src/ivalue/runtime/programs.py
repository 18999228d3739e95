"""Make the flat program of a method, for the back ends that know only tensors and numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ivalue.calls.quiet import quietly
from ivalue.errors import ScriptError, UsageError
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Linker
from ivalue.ir.program import Program
from ivalue.passes.flat.flattening import flat_program
from ivalue.passes.flat.inputs import Sizes
from ivalue.passes.known_graphs import KnownGraphs
from ivalue.passes.specialize.terms import CannotSpecialize
from ivalue.runtime.methods import ScriptMethod
from ivalue.values.collector import collector_paused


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
    """Return the flat, typed program of a graph on NumPy. The graph is not run.

    Each of `calls` has all the inputs of an example, as `arguments_of` gives them for a method.
    Sizes that differ between them, or that `sizes` names, are symbolic. Numbers that differ are
    inputs, and the rest is fixed. Calls of autograd are replaced by the operators that compute the
    gradients.
    """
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
