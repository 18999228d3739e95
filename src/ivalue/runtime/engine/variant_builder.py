"""Turn a flat program into a function that checks its guards in Python and runs a session."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ivalue.backends.onnx.models import OnnxModel, graph_model
from ivalue.backends.onnx.sessions import (
    Session,
    from_onnx,
    is_on_cpu,
    is_plain,
    session_options,
    to_onnx,
)
from ivalue.backends.onnx.tuning import tune, tune_options
from ivalue.backends.onnx.writer import Body, Writer
from ivalue.backends.python.plain import PlainCode
from ivalue.backends.python.programs import compile_templates
from ivalue.backends.python.templates import Template
from ivalue.errors import BindError, Error, ExportError, GraphError
from ivalue.ir.constants import add_constant, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node, Value
from ivalue.ir.program import Program
from ivalue.operators.kernel_table import Function
from ivalue.passes.functionalize.rewriting import functionalize
from ivalue.runtime.engine.bound_arrays import BoundArrays, can_bind
from ivalue.runtime.write_back import overlap
from ivalue.types.dtypes import DType
from ivalue.types.model import OPAQUE, ClassType, TensorType, Type

_MOST_LIGHT_ELEMENTS = 150_000
"""Of all the tensors and weights in a graph."""
_MOST_PLANNED_ELEMENTS = 1 << 23


class VariantBuilder:
    """Takes a program apart. Only what the graph computes goes through the session."""

    def __init__(self, program: Program) -> None:
        self._program, self._templates = program, dict[Node, Template]()
        self._weights = {id(it): name for name, it in reversed(program.weights.items())}
        pairs = zip(program.state_inputs, program.state_outputs, strict=True)
        unassigned = [before is after for before, after in pairs]
        self._needs_contiguous = False
        try:
            functionalize(program)
        except GraphError:  # whether `reshape` gives a view, for one, depends on the strides
            functionalize(program, contiguous=True)
            self._needs_contiguous = True
        source, self._graph = program.graph, Graph()
        self._values = {it: self._graph.add_input(it.type) for it in source.inputs}
        self._outputs = source.outputs
        first = len(self._outputs) - len(unassigned) - len(program.updated)
        written = [source.inputs[at] for at in program.updated]
        self._writes = list(zip(written, self._outputs[first:], strict=False))
        """Each input that the model writes in place, with its new contents."""
        self._writes += [
            (before, after)
            for before, after, is_same in zip(
                program.state_inputs, program.state_outputs, unassigned, strict=True
            )
            if is_same and (before is not after or _may_change(source, before))
        ]
        self._outputs = self._outputs[:first] + self._outputs[first + len(written) :]
        self.weight_bytes = 0
        """The size of the weights that its session keeps a copy of."""

    def function(self, code: PlainCode, threads: int | None, providers: Sequence[Any]) -> Function:
        """Return a function of the call's arguments. If it raises, it has changed nothing."""
        source, given = self._program.graph, dict(self._values)
        wanted = dict.fromkeys([*self._outputs, *(new for _, new in self._writes)])
        computed = [it for it in wanted if it not in self._values or _may_change(source, it)]
        # A method that only checks its arguments needs an output too.
        if not computed and not all(is_constant(v) for it in source.nodes() for v in it.outputs):
            computed.append(add_constant(source, 0))
        source.return_node.set_inputs(computed)
        used = [it for it in source.inputs if it.use_count]
        self._require_apart(used)
        for target, _ in self._writes if self._needs_contiguous else ():
            self._add("{h[0]}({0})", [_check_contiguous], [self._values[target]], OPAQUE)
        if computed:
            source.param_node.remove_outputs(
                [it.offset for it in source.inputs if not it.use_count]
            )
            elements = _elements(source)
            threads = 1 if elements <= _MOST_LIGHT_ELEMENTS and _is_sized(source) else threads
            inputs = [f"x{at}" for at in range(len(used))]
            outputs = [f"y{at}" for at in range(len(computed))]
            finish = (
                partial(tune, has_one_thread=threads == 1) if is_on_cpu(providers) else _as_it_is
            )
            begin = partial(_begin, has_one_thread=threads == 1)
            model = graph_model(source, inputs, outputs, self._weights, {}, begin, finish)
            session = self._session(model, threads, providers, elements)
            is_bound = is_on_cpu(providers) and can_bind(session)
            (self._run_bound if is_bound else self._run)(session, used, computed)
        for target, new in self._writes:
            operands = given[target], self._values[new]
            self._values[new] = self._add("{h[0]}({0}, {1})", [_overwritten], operands, new.type)
        self._graph.return_node.set_inputs(self._values[it] for it in self._outputs)
        frame = replace(self._program, graph=self._graph, updated=())
        return compile_templates(frame, self._templates, code)

    def _session(
        self, model: OnnxModel, threads: int | None, providers: Sequence[Any], elements: float
    ) -> Session:
        options = session_options(threads)
        if is_on_cpu(providers):
            tune_options(options, is_small=elements <= _MOST_PLANNED_ELEMENTS)
        try:
            session = Session(model, None, options, providers)
        except Error:
            raise
        except Exception as error:
            raise ExportError(f"ONNX Runtime refuses the model: {error}") from None
        self.weight_bytes = session.copied_bytes
        return session

    def _add(self, text: str, helpers: Iterable[Any], inputs: Iterable[Value], type: Type) -> Value:
        node = self._graph.add("ivalue::template", inputs, [type])
        self._templates[node] = Template(text, tuple(helpers))
        return node.output

    def _converted(self, convert: Function, value: Value, type: Type) -> Value:
        if is_plain(type):
            return value
        return self._add("{h[0]}({0}, {h[1]})", (convert, type), [value], type)

    def _run(self, session: Session, inputs: list[Value], outputs: list[Value]) -> None:
        given = [self._converted(to_onnx, self._values[it], it.type) for it in inputs]
        feed = ", ".join(f"'x{at}': {{{at}}}" for at in range(len(given)))
        # The session holds the weights that are shared.
        helpers = session.compute, session.names, session.run_options, session
        results = self._add("{h[0]}({h[1]}, {{" + feed + "}}, {h[2]})", helpers, given, OPAQUE)
        for at, value in enumerate(outputs):
            result = self._add(f"{{0}}[{at}]", (), [results], value.type)
            if getattr(value.type, "dtype", None) is DType.int64:  # it comes as C's long long
                result = self._add("{0}.view({h[0]})", [np.dtype(np.int64)], [result], value.type)
            self._values[value] = self._converted(from_onnx, result, value.type)

    def _run_bound(self, session: Session, inputs: list[Value], outputs: list[Value]) -> None:
        parts = self._add("{h[0]}.parts", [BoundArrays(session)], [], OPAQUE)
        for at, value in enumerate(inputs):
            store = self._graph.add("ivalue::template", [parts, self._values[value]])
            self._templates[store] = Template(f"{{0}}[{at}][...] = {{1}}", is_statement=True)
        helpers = session.compute_bound, session.run_options
        self._add(f"{{h[0]}}({{0}}[{len(inputs + outputs)}], {{h[1]}})", helpers, [parts], OPAQUE)
        for at, value in enumerate(outputs, len(inputs)):
            self._values[value] = self._add(f"{{0}}[{at}].copy()", (), [parts], value.type)

    def _require_apart(self, used: list[Value]) -> None:
        """A functional program takes what it writes to share no memory with what it reads."""
        written = dict.fromkeys(it for it, _ in self._writes if isinstance(it.type, TensorType))
        others = [it for it in used if it not in written and isinstance(it.type, TensorType)]
        if written and len(written) + len(others) > 1:
            arrays = [self._values[it] for it in (*written, *others)]
            listed = ", ".join(f"{{{at}}}" for at in range(len(arrays)))
            self._add(f"{{h[0]}}({len(written)}, {listed})", [_check_apart], arrays, OPAQUE)


def _elements(graph: Graph) -> float:
    """Return about how many elements all the tensors of a run have: infinite for open sizes."""
    given = [size for it in graph.inputs for size in getattr(it.type, "shape", None) or ()]
    if not all(isinstance(size, int) for size in given):
        return math.inf
    # A size that the data decides, such as a count of edges, is mostly near one of the inputs'.
    guess, total = max(given, default=1), 0
    for value in (it for node in graph.walk() for it in node.outputs):
        shape = getattr(value.type, "shape", None) or ()
        total += math.prod(size if isinstance(size, int) else guess for size in shape)
    return total


def _is_sized(graph: Graph) -> bool:
    """Whether the elements tell how long a run takes, as they do not for loops and packed weights.

    A short one gains nothing from threads, and one thread allows faster scatters.
    """
    types = (it.type for node in graph.walk() for it in node.outputs)
    return not (graph.find_all("prim::Loop") or any(isinstance(it, ClassType) for it in types))


def _begin(g: Writer, has_one_thread: bool) -> None:
    g.body.checks.clear()  # the guards have compared the sizes that share a name
    g.has_one_thread = has_one_thread


def _as_it_is(main: Body) -> None:
    """Other providers have their own rewrites."""


def _check_apart(written: int, *arrays: Any) -> None:
    # Arrays that own their memory are the usual case, and need no closer look.
    if all(it.base is None for it in arrays) and len(set(map(id, arrays))) == len(arrays):
        return
    for at, target in enumerate(arrays[:written]):
        if any(np.may_share_memory(target, it) and overlap(target, it) for it in arrays[at + 1 :]):
            raise BindError(
                "the model writes to a tensor that shares memory with another of the call, "
                "which ONNX Runtime cannot follow; pass a copy of it"
            )


def _check_contiguous(target: Any) -> None:
    if isinstance(target, np.ndarray) and not target.flags.c_contiguous:
        raise BindError(
            "on ONNX Runtime, a tensor that this model writes to must be contiguous; pass a copy"
        )


def _may_change(graph: Graph, value: Value) -> bool:
    """Whether an input is a list or dict that the graph uses. Those are still changed in place."""
    return bool(value.type.parts) and any(user is not graph.return_node for user, _ in value.uses)


def _overwritten(target: Any, new: Any) -> Any:
    """State may have been resized, and a placeholder of it is read-only."""
    if isinstance(target, list):
        target[:] = new
    elif target.shape == new.shape and target.flags.writeable:
        target[...] = new
    else:
        return new
    return target
