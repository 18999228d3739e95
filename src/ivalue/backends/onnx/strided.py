"""`stride` and `as_strided`, for tensors whose layout in torch follows from the graph alone.

ONNX has no strides. The inputs of a model count as contiguous.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node, Value
from ivalue.passes.alias_sets import may_hold
from ivalue.passes.builder.handles import Handle, Tensor, size_product
from ivalue.passes.decompose.operands import along, arange, cast
from ivalue.passes.functionalize.views import gives_contiguous
from ivalue.passes.node_effects import info_of
from ivalue.types.dtypes import DType
from ivalue.types.model import TENSOR
from ivalue.types.sizes import Size, maximum

KINDS = ("aten::stride", "aten::as_strided")
_KEEP_STORAGE = ("aten::view", "aten::unsqueeze", "aten::squeeze", "aten::expand")


class Layout(NamedTuple):
    storage: Tensor
    """A contiguous tensor whose first element is that of the tensor."""
    strides: list[Size] | None


class Layouts:
    def __init__(self, source: Graph, handles: Mapping[Value, Handle]) -> None:
        self._handles = handles
        self._contiguous = set(source.inputs)
        for node in source.walk():
            if (info := info_of(node)) is not None and len(node.outputs) == 1:
                operands = {it for it in node.inputs if may_hold(it.type, TENSOR)}
                if gives_contiguous(node, info, operands <= self._contiguous):
                    self._contiguous.add(node.output)

    def _layout(self, value: Value) -> Layout | None:
        x, node = self._handles[value], value.node
        if value in self._contiguous and isinstance(x, Tensor):
            sizes = [maximum(it, 1) for it in x.shape]
            return Layout(x, [size_product(sizes[dim + 1 :]) for dim in range(x.rank)])
        is_reordered = node.kind in ("aten::permute", "aten::transpose")
        base = self._layout(node.input(0)) if is_reordered or node.kind in _KEEP_STORAGE else None
        if base is None or base.strides is None or not is_reordered:
            return base and Layout(base.storage, None)
        strides, (first, *second) = base.strides, [self._handles[it] for it in node.inputs[1:]]
        if not second:
            return Layout(base.storage, [strides[dim] for dim in first])
        strides[first], strides[second[0]] = strides[second[0]], strides[first]
        return base

    def results(self, node: Node, inputs: list[Any]) -> list[Handle] | None:
        """Return the results of a node of one of the `KINDS`, or None if they are not known."""
        if (layout := self._layout(node.input(0))) is None:
            return None
        if node.kind == "aten::stride":
            strides = layout.strides
            return None if strides is None else [strides[inputs[1]] if inputs[1:] else strides]
        _, sizes, steps, offset = inputs
        if not isinstance(sizes, list) or not isinstance(steps, list) or offset is not None:
            return None
        places = cast(0, DType.int64)
        for dim, (size, step) in enumerate(zip(sizes, steps, strict=True)):
            places = places + along(arange(size) * step, dim, len(sizes))
        return [layout.storage.take(places)]
