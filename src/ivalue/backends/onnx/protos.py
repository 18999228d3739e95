"""Turn what a `Writer` holds into ONNX's messages, without the nodes that nothing needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ivalue.backends.onnx.dtypes import OLDEST_OPSET, element_type, needed_opset
from ivalue.backends.onnx.library import messages
from ivalue.backends.onnx.values import Var
from ivalue.backends.onnx.writer import SMALL, Body, OnnxNode
from ivalue.errors import printable
from ivalue.tensors.basics import dtype_of
from ivalue.types.dtypes import DType
from ivalue.types.sizes import SymInt

_IR_VERSIONS = {20: 9, 21: 10, 22: 10, 23: 11, 24: 12, 25: 13, 26: 13}
"""The oldest version of the file format that has each opset."""
_LONGEST_NAME = 400
_STRING = messages.TensorProto.STRING


def _bodies(node: OnnxNode) -> list[Body]:
    return [it for it in node.attributes.values() if isinstance(it, Body)]


def all_nodes(body: Body) -> Iterator[OnnxNode]:
    for node in body.nodes:
        yield node
        for inner in _bodies(node):
            yield from all_nodes(inner)


def sources_of(body: Body, outputs: list[Var]) -> list[frozenset[str | DType]]:
    """Return the operators that each of `outputs` may depend on, and the dtypes that they give."""
    found: dict[Var | None, frozenset[str | DType]] = {}
    for node in body.nodes:
        nodes = [node, *(it for inner in _bodies(node) for it in all_nodes(inner))]
        read = [var for it in nodes for var in it.inputs]
        read += [var for it in nodes for inner in _bodies(it) for var in inner.outputs]
        own = [it.kind for it in nodes] + [var.dtype for it in nodes for var in it.outputs]
        sources = frozenset(own).union(*(found.get(it, ()) for it in read))
        found.update(dict.fromkeys(node.outputs, sources))
    return [found.get(it, frozenset()) for it in outputs]


def prune(body: Body, uses: Counter[Var | None]) -> None:
    """Drop the nodes that no output needs, and count the uses of each value in `uses`."""
    uses.update(body.outputs)
    kept = []
    for node in reversed(body.nodes):
        if any(it in uses for it in node.outputs):
            kept.append(node)
            uses.update(node.inputs)
            for inner in _bodies(node):
                prune(inner, uses)
    body.nodes = kept[::-1]


def _transpose_weights(body: Body, uses: Counter[Var | None]) -> None:
    """Store a weight transposed where nothing else reads it, as tools for ONNX files expect."""
    kept = []
    for node in body.nodes:
        source = node.inputs[0] if node.kind == "Transpose" else None
        if source is not None and source.constant is not None and uses[source] == 1:
            (result,) = node.outputs
            result.constant = source.constant.transpose(node.attributes["perm"])
            result.name = source.name and f"{source.name}.T"
        else:
            kept.append(node)
        for inner in _bodies(node):
            _transpose_weights(inner, uses)
    body.nodes = kept


def _attribute_fields(value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        fields = {"dims": value.shape, "data_type": element_type(dtype_of(value))}
        return {"type": "TENSOR", "t": fields | {"raw_data": value.tobytes()}}
    is_list = isinstance(value, list | tuple)
    items = list(value) if is_list else [value]
    if any(isinstance(it, str) for it in items):
        kind, items = "string", [it.encode() for it in items]
    elif any(isinstance(it, float | np.floating) for it in items):
        kind, items = "float", list(map(float, items))
    else:
        kind, items = "int", list(map(int, items))
    if is_list:
        return {"type": f"{kind.upper()}S", f"{kind}s": items}
    return {"type": kind.upper(), kind[0]: items[0]}


class Names:
    """Hands out each name once."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        name = base = printable(wanted)[:_LONGEST_NAME] or "value"
        while name in self._counts:
            self._counts[base] += 1
            name = f"{base}_{self._counts[base]}"
        self._counts[name] = 0
        return name


class ModelWriter:
    """Large constants are declared as external, and their arrays are left in `weights`."""

    def __init__(self, names: Names, symbols: frozenset[str]) -> None:
        self.model = messages.ModelProto(producer_name="ivalue")
        self.weights: dict[str, np.ndarray[Any, Any]] = {}
        self._free, self._labels, self._symbols = names, Names(), symbols
        self._names: dict[Var, str] = {}

    def write(self, body: Body, inputs: list[str], outputs: list[str]) -> None:
        """The names of the inputs and outputs have been taken already."""
        prune(body, uses := Counter[Var | None]())
        _transpose_weights(body, uses)
        self._names.update(zip(body.inputs, inputs, strict=True))
        self._graph(self.model.graph, body, outputs)
        kinds = {node.kind for node in all_nodes(body)}
        opset = max([OLDEST_OPSET, *[needed_opset(it) for it in kinds if "::" not in it]])
        self.model.opset_import.add(domain="", version=opset)
        self.model.ir_version = _IR_VERSIONS[opset]
        for domain in sorted({it.rpartition("::")[0] for it in kinds} - {""}):
            self.model.opset_import.add(domain=domain, version=1)

    def _graph(
        self, graph: messages.GraphProto, body: Body, outputs: list[str] | None = None
    ) -> None:
        is_main, graph.name = outputs is not None, self._labels.take("graph")
        outputs = outputs or [self._free.take("result") for _ in body.outputs]
        made = {it for node in body.nodes for it in node.outputs}
        for var, name in zip(body.outputs, outputs, strict=True):
            if var in made:
                self._names.setdefault(var, name)
        for var in body.inputs:
            self._declare(graph.input.add(name=self._name(var)), var, is_main)
        for node in body.nodes:
            self._node(graph, node)
        for var, name in zip(body.outputs, outputs, strict=True):
            if self._name(var) != name:
                graph.node.add(op_type="Identity", input=[self._name(var)], output=[name])
            self._declare(graph.output.add(name=name), var, is_main, has_shape=is_main)

    def _node(self, graph: messages.GraphProto, node: OnnxNode) -> None:
        domain, _, kind = node.kind.rpartition("::")
        inputs = ["" if it is None else self._name(it) for it in node.inputs]
        while inputs and not inputs[-1]:
            inputs.pop()
        proto = graph.node.add(op_type=kind, input=inputs, output=map(self._name, node.outputs))
        proto.name, proto.domain = self._labels.take(node.label or kind), domain
        for name, value in node.attributes.items():
            if isinstance(value, Body):
                self._graph(
                    proto.attribute.add(name=name, type=messages.AttributeProto.GRAPH).g, value
                )
            else:
                proto.attribute.add(name=name, **_attribute_fields(value))

    def _name(self, var: Var) -> str:
        if var not in self._names:
            self._names[var] = name = self._free.take(var.name or f"v{len(self._names)}")
            if var.text is not None:
                text = [var.text.encode(errors="replace")]
                self.model.graph.initializer.add(name=name, data_type=_STRING, string_data=text)
            elif (array := var.constant) is not None:
                tensor = self.model.graph.initializer.add(
                    name=name, dims=array.shape, data_type=element_type(var.dtype)
                )
                if array.size <= SMALL:
                    tensor.raw_data = array.tobytes()
                else:
                    self.weights[name] = array
                    tensor.data_location = messages.TensorProto.EXTERNAL
                    tensor.external_data.add(key="location", value="weights")
        return self._names[var]

    def _declare(
        self, info: messages.ValueInfoProto, var: Var, is_main: bool, has_shape: bool = True
    ) -> None:
        tensor = (info.type.sequence_type.elem_type if var.is_sequence else info.type).tensor_type
        tensor.elem_type = element_type(var.dtype) if var.text is None else _STRING
        if var.dims is None or var.is_sequence or not has_shape:
            return
        tensor.shape.SetInParent()
        for size in var.dims:
            dim = tensor.shape.dim.add()
            if isinstance(size, int):
                dim.dim_value = size
            elif is_main and isinstance(size, SymInt) and size.symbols <= self._symbols:
                dim.dim_param = size.text
