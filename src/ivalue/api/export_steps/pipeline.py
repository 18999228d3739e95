"""The steps of an export, in order."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ivalue.api.export_steps.checking import Checker
from ivalue.api.export_steps.files import write_files
from ivalue.api.export_steps.report import Export
from ivalue.api.export_steps.subjects import Dynamic, Example, subject_of
from ivalue.backends.onnx.dtypes import dtype_name
from ivalue.backends.onnx.library import messages
from ivalue.backends.onnx.models import OnnxModel, Port, onnx_model
from ivalue.backends.onnx.sessions import Session, session_options, to_onnx
from ivalue.errors import ExportError, ScriptError
from ivalue.ir.constants import add_constant
from ivalue.ir.program import Program
from ivalue.ir.structures import Fixed, Group, Leaf, Structure
from ivalue.runtime.methods import ScriptMethod
from ivalue.types.model import ListType, TensorType


def run_export(
    method: ScriptMethod,
    path: str,
    examples: Sequence[Example] | None,
    dynamic: Dynamic | None,
    rules: Mapping[str, Callable[..., Any]],
    tolerance: float | None,
) -> Export:
    try:
        subject = subject_of(method, examples, dynamic)
    except ScriptError as error:
        raise ExportError(str(error)) from None
    program, fixed = subject.program, subject.fixed_arguments()
    if not program.graph.outputs:
        _give_constants(program)
    model = onnx_model(program, rules=rules, add_checks=subject.add_checks)
    graph, count = model.proto.graph, len(program.state_inputs)
    _put_tensors_first(graph.input, model.inputs, count)
    _put_tensors_first(graph.output, model.outputs, count)
    if fixed:
        model.proto.metadata_props.add(key="fixed_arguments", value=json.dumps(fixed, default=str))
    checkers = []

    def check(written: str) -> None:
        try:
            # Threads that spin between calls would slow NumPy's.
            (options := session_options()).add_session_config_entry(
                "session.intra_op.allow_spinning", "0"
            )
            session = Session(model, written, options)
        except Exception as error:
            raise ExportError(f"ONNX Runtime refuses the file: {error}") from None
        checkers.append(Checker(subject, model, session, tolerance))
        checkers[0].run()

    files = write_files(model, path, _first_state(program, model), check)
    (checker,) = checkers
    return Export(
        files,
        {it.name: _described(it.type) for it in graph.input},
        {it.name: _described(it.type) for it in graph.output},
        fixed,
        checker.count,
        checker.sizes,
        checker.largest_difference,
        [it.name for it in graph.output if it.name in model.random_outputs],
    )


def _give_constants(program: Program) -> None:
    """Make outputs of the numbers and strings in a constant result: a file needs an output."""

    def opened(structure: Structure) -> Structure:
        if isinstance(structure, Group):
            return replace(structure, parts=tuple(map(opened, structure.parts)))
        if not isinstance(structure, Fixed) or not isinstance(structure.value, int | float | str):
            return structure
        program.graph.add_output(value := add_constant(program.graph, structure.value))
        return Leaf(value.type)

    program.result = program.result and opened(program.result)
    if not program.graph.outputs:
        raise ExportError("the method gives no tensor, number or string, and keeps no state")


def _put_tensors_first(declared: Any, ports: list[Port], state_count: int) -> None:
    """Numbers come after the tensors of the call, so that they move none. State is last."""
    numbers = {
        name
        for name, type in ports
        if not isinstance(type.item if isinstance(type, ListType) else type, TensorType)
    }
    state = {it.name for it in ports[len(ports) - state_count :]}
    declared.sort(key=lambda it: 2 if it.name in state else it.name in numbers)


def _first_state(program: Program, model: OnnxModel) -> dict[str, Any]:
    """A list of tensors starts empty, but for the entries that have its name and a position."""
    first = [leaf for state in program.state for leaf in state.first]
    found: dict[str, Any] = {}
    for (name, type), leaf in zip(model.inputs[len(program.inputs) :], first, strict=True):
        value = to_onnx(leaf, type)
        is_list = isinstance(value, list)
        found |= {f"{name}.{at}": it for at, it in enumerate(value)} if is_list else {name: value}
    return found


def _described(type: messages.TypeProto) -> str:
    if type.HasField("sequence_type"):
        return f"a sequence of {_described(type.sequence_type.elem_type)}"
    tensor = type.tensor_type
    sizes = [
        str(it.dim_value) if it.HasField("dim_value") else it.dim_param or "?"
        for it in tensor.shape.dim
    ]
    dtype = dtype_name(tensor.elem_type)
    return f"{dtype}[{', '.join(sizes)}]" if tensor.HasField("shape") else dtype
