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
from ivalue.passes.specialize.views import reshaped
from ivalue.types.dtypes import DType
from ivalue.types.model import TENSOR
from ivalue.types.sizes import Size, maximum

KINDS = ("aten::stride", "aten::as_strided")
_REORDER = ("aten::permute", "aten::transpose")
_RESHAPE = ("aten::view", "aten::unsqueeze", "aten::squeeze", "aten::reshape", "aten::flatten")
_KEEP_STORAGE = ("aten::view", "aten::unsqueeze", "aten::squeeze", "aten::expand")


class Layout(NamedTuple):
    storage: Tensor
    """A contiguous tensor whose first element is that of the tensor."""
    strides: list[Size] | None
    is_exact: bool = True
    """Whether the strides of dimensions of size 1 are torch's too."""


def _dense(x: Tensor) -> Layout:
    sizes = [maximum(it, 1) for it in x.shape]
    return Layout(x, [size_product(sizes[dim + 1 :]) for dim in range(x.rank)])


def _reshaped(kind: str, base: Layout, source: Tensor, result: Tensor) -> Layout | None:
    """Only fixed sizes tell whether a reshape is a view or a copy."""
    layout: list[Any] = [source.shape, base.strides, result.shape]
    if base.strides is None or not all(type(it) is int and it for part in layout for it in part):
        return Layout(base.storage, None) if kind in _KEEP_STORAGE else None
    found = reshaped(*layout)
    return (
        _dense(result)
        if found is None
        else Layout(base.storage, list(found), 1 not in result.shape)
    )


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
        if not isinstance(x, Tensor):
            return None
        if value in self._contiguous:
            return _dense(x)
        is_followed = node.kind in (*_REORDER, *_RESHAPE, *_KEEP_STORAGE)
        if not is_followed or node.overload == "aten::view.dtype":
            return None
        if (base := self._layout(node.input(0))) is None:
            return None
        if node.kind in _RESHAPE:
            return _reshaped(node.kind, base, self._handles[node.input(0)], x)
        if base.strides is None or node.kind not in _REORDER:
            return Layout(base.storage, None)
        strides, (first, *second) = base.strides, [self._handles[it] for it in node.inputs[1:]]
        if not second:
            return base._replace(strides=[strides[dim] for dim in first])
        strides[first], strides[second[0]] = strides[second[0]], strides[first]
        return base

    def results(self, node: Node, inputs: list[Any]) -> list[Handle] | None:
        """Return the results of a node of one of the `KINDS`, or None if they are not known."""
        if (layout := self._layout(node.input(0))) is None:
            return None
        if node.kind == "aten::stride":
            strides = layout.strides if layout.is_exact else None
            return None if strides is None else [strides[inputs[1]] if inputs[1:] else strides]
        _, sizes, steps, offset = inputs
        if not isinstance(sizes, list) or not isinstance(steps, list) or offset is not None:
            return None
        places = cast(0, DType.int64)
        for dim, (size, step) in enumerate(zip(sizes, steps, strict=True)):
            places = places + along(arange(size) * step, dim, len(sizes))
        return [layout.storage.take(places)]
