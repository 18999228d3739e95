"""`onnx_model`: a flat program as an ONNX model in memory."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ivalue.backends.onnx.decomposing import OnnxDecomposer, UserRules
from ivalue.backends.onnx.library import messages
from ivalue.backends.onnx.lists import NUMBER_DTYPES, list_var
from ivalue.backends.onnx.protos import ModelWriter, Names, all_nodes, sources_of
from ivalue.backends.onnx.translation import Refusal, Translator
from ivalue.backends.onnx.values import (
    PARTS,
    Complex,
    Composite,
    Opaque,
    Raised,
    RunList,
    Unsupported,
    Var,
)
from ivalue.backends.onnx.writer import MOVING, Body, Writer, is_random
from ivalue.errors import ExportError
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Path
from ivalue.ir.program import Program
from ivalue.ir.structures import leaves
from ivalue.passes.functionalize.rewriting import functionalize
from ivalue.types.dtypes import DType
from ivalue.types.model import ListType, TensorType, Type
from ivalue.types.sizes import SymInt, symbols_of
from ivalue.values.collector import collector_paused

_MOST_PLACES = 3


class Grid(NamedTuple):
    """The distance between the levels of an output, and how many nodes of its model round."""

    step: float
    roundings: int


class Port(NamedTuple):
    """An input or output: its name in the model, and the type that it has in the program."""

    name: str
    type: Type


@dataclass
class OnnxModel:
    proto: messages.ModelProto
    """Its large initializers are marked as external, and have no data."""
    weights: dict[str, np.ndarray[Any, Any]]
    """Their arrays, which may be views in any order."""
    inputs: list[Port]
    outputs: list[Port]
    """Both are in the order of the program's graph."""
    sources: dict[str, frozenset[str | DType]]
    """The operators and dtypes that each output may depend on, in this call or an earlier one."""
    grids: dict[str, Grid]
    """For the outputs that are quantized numbers."""

    @property
    def random_outputs(self) -> set[str]:
        return {
            name
            for name, sources in self.sources.items()
            if any(isinstance(it, str) and is_random(it) for it in sources)
        }

    @property
    def is_random(self) -> bool:
        return bool(self.random_outputs)


@collector_paused()
def onnx_model(
    program: Program,
    *,
    rules: UserRules | None = None,
    add_checks: Callable[[Writer, Mapping[Path, Var]], None] | None = None,
) -> OnnxModel:
    """Return the model of a flat program, or raise ExportError with all that stands in the way.

    The program is made functional in place. `add_checks` gets the inputs by their paths.
    """
    assert program.result is not None
    weights = {id(weight): name for name, weight in reversed(program.weights.items())}
    functionalize(program, by_value=True)
    state = [name for name, _ in program.state_leaves()]
    # Only state has that prefix, also where an argument is called so.
    inputs = [re.sub(r"^state\.", "state_", program.name_of(it)) for it in program.inputs]
    inputs += [f"state.{it}" for it in state]
    outputs = [name for name, _ in leaves(program.result, "output")]
    outputs += [f"next_state.{it}" for it in state]

    def begin(g: Writer) -> None:
        if add_checks is not None:
            add_checks(g, dict(zip(program.inputs, g.main.inputs, strict=False)))

    model = graph_model(program.graph, inputs, outputs, weights, rules or {}, begin)
    kept = [model.sources[it.name] for it in model.outputs[len(outputs) - len(state) :]]
    carried = frozenset[str | DType]().union(*kept)
    model.sources = {name: it | carried for name, it in model.sources.items()}
    model.grids = {} if state else model.grids  # a difference may grow from call to call
    return model


def graph_model(
    source: Graph,
    inputs: Sequence[str],
    outputs: Sequence[str],
    weights: Mapping[int, str],
    rules: UserRules,
    begin: Callable[[Writer], None],
    finish: Callable[[Body], None] = lambda main: None,
) -> OnnxModel:
    """As `onnx_model`, for a graph that writes to no tensor, with names for its values."""
    symbols = frozenset().union(
        *(
            symbols_of(size)
            for it in source.inputs
            for size in getattr(it.type, "shape", None) or ()
        )
    )
    graph, left = (decomposer := OnnxDecomposer(source, rules)).run()
    translator = Translator(dict(left), weights, decomposer.given_nodes)
    g, refusals = translator.writer, translator.refusals
    arguments: list[Any] = []
    for name, value in zip(inputs, graph.inputs, strict=True):
        try:
            arguments.append(_input(g, value.type))
        except Unsupported as error:
            refusals.append(Refusal(f"the input {name}", str(error), None))
            arguments.append(Opaque(None))
    if not refusals:
        _require_equal_sizes(g, inputs)
        try:
            begin(g)
        except Unsupported as error:
            refusals.append(Refusal("the conditions of a call", str(error), None))
    try:
        results = translator.block(graph, arguments)
    except Raised as error:
        raise ExportError(f"such a call always raises: {error}") from None
    for name, value, result in zip(outputs, graph.outputs, results, strict=True):
        try:
            g.body.outputs += [] if refusals else [_output(g, result, value.type)]
        except Unsupported as error:
            refusals.append(Refusal(f"the result {name}", str(error), None))
    if refusals:
        raise ExportError(_report(refusals))
    sources = sources_of(g.body, g.body.outputs)
    grids = [_grid_of(g, it) for it in g.body.outputs]
    _tie_checks(g)
    finish(g.body)
    names = Names()
    ports = [
        [Port(names.take(name), it.type) for name, it in zip(wanted, values, strict=True)]
        for wanted, values in ((inputs, graph.inputs), (outputs, graph.outputs))
    ]
    writer = ModelWriter(names, symbols)
    writer.write(g.body, *([it.name for it in side] for side in ports))
    by_name = {port.name: it for port, it in zip(ports[1], sources, strict=True)}
    on_grids = {port.name: it for port, it in zip(ports[1], grids, strict=True) if it}
    return OnnxModel(writer.model, writer.weights, ports[0], ports[1], by_name, on_grids)


def _grid_of(g: Writer, output: Any) -> Grid | None:
    while (made := g.makers.get(output)) and made.kind in MOVING:
        output = made.inputs[0]
    scale = made.inputs[1] if made and made.kind == "DequantizeLinear" else None
    if scale is None or scale.constant is None or scale.constant.size != 1:
        return None
    kinds = [node.kind for node in all_nodes(g.main)]
    return Grid(scale.constant.item(), sum(it.startswith(("Quantize", "QLinear")) for it in kinds))


def _input(g: Writer, type: Type) -> Any:
    item = type.item if isinstance(type, ListType) else type
    if item in NUMBER_DTYPES:
        var = Var(g, NUMBER_DTYPES[item], () if item is type else (None,))
    elif isinstance(item, TensorType) and item.dtype is not None and item.shape is not None:
        if item.dtype in PARTS and item is type:
            g.body.inputs.append(pair := Var(g, PARTS[item.dtype], (*item.shape, 2)))
            return Complex.of_pair(pair)
        g.cast(0, item.dtype)  # refuses a dtype that ONNX lacks
        var = Var(g, item.dtype, item.shape if item is type else None)
        var.is_sequence = item is not type
    else:
        raise Unsupported(f"ONNX has no form for a value of type {type.schema_str}")
    g.body.inputs.append(var)
    return var if item is type else RunList(var)


def _require_equal_sizes(g: Writer, names: Sequence[str]) -> None:
    """A runtime does not check that sizes of one name are equal."""
    first: dict[SymInt, tuple[Var, int, str]] = {}
    for var, name in zip(g.body.inputs, names, strict=True):
        for dim, size in enumerate(var.dims or ()):
            if isinstance(size, SymInt):
                other, at, where = first.setdefault(size, (var, dim, name))
                if other is not var or at != dim:
                    message = f"expected size {dim} of {name} to equal size {at} of {where}"
                    g.require(g.size(var, dim).eq(g.size(other, at)), message)


def _output(g: Writer, result: Any, type: Type) -> Var:
    if isinstance(result, RunList):
        var = list_var(g, result.read(), type)
        var.dims = var.dims or (None,)
    elif isinstance(result, Composite) and not isinstance(result, Complex):
        raise Unsupported(f"ONNX has no {result.__class__.__name__.lower()} tensors")
    elif isinstance(result, str):
        var = Var(g, DType.uint8, ())
        var.text = result
    elif result is None or isinstance(result, Opaque):
        raise Unsupported(f"ONNX has no form for a value of type {type.schema_str}")
    else:
        var = result.packed() if isinstance(result, Complex) else g.var(result)
    if isinstance(result, Complex) and var.dims is None and result.real.dims is not None:
        var.dims = (*result.real.dims, 2)
    if var.dims is None and not var.is_sequence:
        raise Unsupported("its rank depends on the run, and an output of ONNX has one rank")
    return var


def _tie_checks(g: Writer) -> None:
    """Make an output depend on the checks, so that no optimizer drops them."""
    g.check_indices()
    outputs = g.body.outputs
    at = next((at for at, it in enumerate(outputs) if not (it.is_sequence or it.text)), None)
    if g.body.checks and at is not None:
        tied = g.op("Reshape", outputs[at], g.op("Shape", outputs[at]) + g.checked(), allowzero=1)
        tied.dims, outputs[at] = outputs[at].dims, tied
    elif g.body.checks and outputs and outputs[0].is_sequence:
        padded = g.node(
            "SequenceInsert",
            [outputs[0], g.cast(g.checked(), outputs[0].dtype)],
            [outputs[0].dtype],
            {},
        )
        (outputs[0],) = g.node("SequenceErase", padded, [outputs[0].dtype], {})
        outputs[0].is_sequence = True


def _report(refusals: list[Refusal]) -> str:
    places: dict[tuple[str, str], Counter[str]] = {}
    for operator, reason, location in refusals:
        found = places.setdefault((operator, reason), Counter())
        found.update([] if location is None else [location.describe()])
    lines = ["the model cannot be written as ONNX:"]
    for (operator, reason), found in places.items():
        lines.append(f"{operator}: {reason}")
        # The innermost file and line of each call, with the text under it.
        shown = list(dict.fromkeys("File " + it.rpartition("File ")[2] for it in found))
        lines += ["  " + it.replace("\n", "\n  ") for it in shown[:_MOST_PLACES]]
        if len(shown) > _MOST_PLACES:
            lines.append(f"  and on {len(shown) - _MOST_PLACES} more lines")
    return "\n".join(lines)
