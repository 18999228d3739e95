"""Make the flat program of a method that calls `torch.autograd`, with the gradients worked out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ivalue.errors import GraphError
from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Check
from ivalue.ir.linking import AUTOGRAD_CALLS, AUTOGRAD_MARKS
from ivalue.ir.nodes import Value
from ivalue.ir.operations import restoring_grad_mode
from ivalue.ir.overloads import add_call
from ivalue.ir.program import Program
from ivalue.ir.verifier import refusal
from ivalue.passes.differentiate.assumptions import AssumingEvaluator, Assumptions, Branches
from ivalue.passes.differentiate.autograd import differentiate
from ivalue.passes.differentiate.dependence import DETACHING, Dependence
from ivalue.passes.differentiate.no_ops import returns_its_argument
from ivalue.passes.differentiate.targets import targets_in
from ivalue.passes.flat.examples import shapes_of, shared_symbols
from ivalue.passes.flat.flattening import flat_program
from ivalue.passes.flat.inputs import Sizes
from ivalue.passes.functionalize.rewriting import functionalize
from ivalue.passes.known_graphs import KnownGraphs
from ivalue.passes.node_effects import info_of
from ivalue.passes.specialize.specializer import parameter_names
from ivalue.passes.specialize.terms import CannotSpecialize
from ivalue.types.model import TensorType


def _recording_program(
    graph: Graph, known: KnownGraphs, sizes: Sizes, assumed: Assumptions
) -> Program:
    """Return the flat program of a call that starts with gradients on, as one in torch does."""
    with restoring_grad_mode() as enable:
        enable(True)
        evaluator = partial(AssumingEvaluator, assumed)
        program = flat_program(graph, known, assumed.calls, sizes, evaluator)
    program.guards = [it for it in program.guards if it.check is not Check.MODE]
    return program


def gradient_program(
    graph: Graph, known: KnownGraphs, sizes: Sizes, assumed: Assumptions
) -> tuple[Program, bool]:
    """Return a program without calls of autograd, and whether the examples may reach any.

    If they may, it has been made functional.
    """
    while True:
        program = _recording_program(graph, known, sizes, assumed)
        has_calls = any(node.kind in AUTOGRAD_CALLS for node in program.graph.walk())
        if not has_calls and not assumed.guesses:  # only a run shows whether a guess is right
            return program, False
        _refuse_unrecorded_writes(program.graph)
        _share_stored_gradients(program.graph)
        functionalize(program)
        unused = differentiate(program)
        if unused <= assumed.unused:
            return program, True
        # What follows a gradient that does not exist may go otherwise, so only the first counts.
        first = min(site for site, _ in unused - assumed.unused)
        assumed.unused |= {it for it in unused if it[0] == first}


def general_gradient_program(
    graph: Graph, known: KnownGraphs, calls: Sequence[Sequence[Any]], sizes: Sizes
) -> Program:
    """As `flat_program`. Branches stay, unless the gradients need those on sizes gone."""
    sizes = shared_symbols(parameter_names(graph), list(map(shapes_of, calls)), sizes)
    try:
        return gradient_program(graph, known, sizes, Assumptions(calls, Branches.NONE))[0]
    except (CannotSpecialize, GraphError):
        return gradient_program(graph, known, sizes, Assumptions(calls, Branches.ON_SIZES))[0]


def _share_stored_gradients(graph: Graph) -> None:
    """Each read of a tensor's `.grad` gives the same tensor, so all of them see a write to it."""
    first: dict[Value, Value] = {}
    for node in list(graph.nodes()):
        if node.kind == "prim::grad" and (uses := list(node.output.uses)):
            x = node.input(0)
            while x.node.kind in AUTOGRAD_MARKS or returns_its_argument(x.node):
                x = x.node.input(0)
            if x not in first:  # the copy is known to share no memory
                copy = add_call(graph, "aten::clone", [node.output], location=node.location)
                copy.output.type = node.output.type
                for made in copy, copy.input(1).node:
                    made.move_after(node)
                first[x] = copy.output
            for user, offset in uses:
                user.replace_input(offset, first[x])


def _refuse_unrecorded_writes(graph: Graph) -> None:
    """Torch differentiates as if these had not happened, which no functional program can say."""
    targets, flow = targets_in(graph), Dependence(graph)
    ends = [node.input(0) for node in graph.walk() if node.kind in AUTOGRAD_CALLS]
    recorded = (flow.after(targets) & flow.before(ends)) - set(targets)
    is_enabled, read = True, set[Value]()
    is_shared = all(node.block is graph for node in graph.find_all("prim::grad"))
    for node in graph.walk():
        if node.kind == "prim::grad":
            read.add(node.input(0))
        elif node.kind == "aten::backward" and not read.isdisjoint(flow.before(node.inputs[:1])):
            raise refusal("`backward` adds to a `.grad` that has been read", node)
        elif node.kind == "aten::set_grad_enabled":
            is_enabled = not is_constant(node.input(0)) or constant_value(node.input(0))
        elif not is_enabled and (info := info_of(node)) and info.gives_new_tensors:
            recorded -= set(node.outputs)
        elif node.kind not in AUTOGRAD_MARKS and (info := info_of(node)) and info.has_record:
            for value in map(node.input, info.writes):
                is_seen = is_enabled
                while (made := info_of(value.node)) is not None and made.is_view:
                    is_seen &= value.node.kind not in DETACHING
                    value = value.node.input(0)
                if value.node.kind == "prim::grad" and not is_shared:
                    raise refusal("a `.grad` that a branch or loop reads is written in place", node)
                if not is_seen and value in recorded and isinstance(value.type, TensorType):
                    raise refusal("a tensor is written behind the back of autograd", node)
