"""`Builder`: add typed nodes to a graph, sharing equal ones and computing small constants ahead."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ivalue.calls.registry import find_schema, revision
from ivalue.errors import MissingOperatorError
from ivalue.ir.constants import constant_node, constant_value
from ivalue.ir.graph import Graph
from ivalue.ir.locations import Location
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.overloads import matching_schema
from ivalue.kernels.support.packed import Packed
from ivalue.operators.abstract import Abstract, NumberTensor
from ivalue.operators.binding import ABSENT
from ivalue.operators.op_info import op_info
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.folding import NOT_FOLDED, folded
from ivalue.passes.builder.handles import (
    BUILDER,
    Handle,
    Tensor,
    TypedTuple,
    Unknown,
    is_known,
    type_of,
    typed_tuple,
)
from ivalue.passes.builder.size_values import SizeValues
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import ListType, TensorType, TupleType, Type
from ivalue.types.relations import alternatives, erase, has_variables
from ivalue.types.sizes import SymInt

_DENSE = ("bool", "int", "float", "complex")
_ATOMS = (type(None), bool, int, float, complex, str)


class Step(NamedTuple):
    """The call that a node stands for."""

    schema: Schema
    arguments: list[Handle]
    results: list[Handle]


class Builder:
    """Nodes go at the end of `block`, with `location`. No tensor may be written in place."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.block: Block = self.graph
        self.location: Location | None = None
        self.sizes = SizeValues(self.constant, self.append)
        self.steps: dict[Node, Step] = {}
        self.tensors: dict[Value, Tensor] = {}
        self.loops: dict[Node, tuple[Sequence[Handle], Callable[..., Sequence[Handle]]]] = {}
        """The values that each loop starts with, and what builds its body."""
        self.block_sizes: dict[Block, Any] = {self.graph: self.sizes.sources.maps[0]}
        self._constants: dict[object, Value] = {}
        self._shared: ChainMap[object, list[Handle]] = ChainMap()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make operations on handles add to this builder."""
        token = BUILDER.set(self)
        try:
            yield
        finally:
            BUILDER.reset(token)

    @contextmanager
    def inside(self, block: Block, like: Block | None = None) -> Iterator[None]:
        """Add to an inner block. The sizes that were found in `like` count as found there too."""
        outer = self.block, self.sizes.sources, self._shared
        found = self.block_sizes.setdefault(block, dict(self.block_sizes[like]) if like else {})
        self.block, self._shared = block, self._shared.new_child()
        self.sizes.sources = self.sizes.sources.new_child(found)
        try:
            yield
        finally:
            self.block, self.sizes.sources, self._shared = outer

    @contextmanager
    def unshared(self) -> Iterator[None]:
        """Add every node anew, though an equal one was added before."""
        outer, self._shared = self._shared, ChainMap()
        try:
            yield
        finally:
            self._shared = outer

    def schema_of(self, overload: str) -> Schema:
        return _schema(overload, (), (), revision())

    def append(self, node: Node) -> Node:
        node.location = self.location
        return self.block.append(node)

    def call(
        self, name: str, args: Sequence[Handle], kwargs: Mapping[str, Any], is_normal: bool = False
    ) -> Handle:
        types = () if "." in name else (*args, *kwargs.values())
        schema = _schema(name, tuple(erase(type_of(it)) for it in types), tuple(kwargs), revision())
        given = schema.binder.arrange(args, kwargs)
        arguments = [_as_declared(it, schema, at) for at, it in enumerate(given)]
        results = (self.emit if is_normal else self.apply)(schema, arguments)
        return results[0] if len(results) == 1 else tuple(results)

    def apply(self, schema: Schema, arguments: list[Handle]) -> list[Handle]:
        """Add whatever computes an overload."""
        return self.emit(schema, arguments)

    def emit(self, schema: Schema, arguments: list[Handle]) -> list[Handle]:
        """As `apply`, for arguments that are in the overload's normal form."""
        return self.add(schema, arguments)

    def add(
        self,
        schema: Schema,
        arguments: list[Handle],
        declared: Sequence[Type] | None = None,
        *,
        is_distinct: bool = False,
    ) -> list[Handle]:
        """Add one node, unless its results are known or, without `is_distinct`, there already.

        `declared` has the types of the results, for what no rule infers.
        """
        info = op_info(schema)
        flag = info.is_pure_unless
        is_pure = info.is_pure or (flag is not None and _key(arguments[flag]) in _OFF)
        key = (schema, _key(arguments)) if is_pure and not is_distinct else None
        if key in self._shared:
            return list(self._shared[key])
        if key and (payloads := folded(schema, arguments)) is not NOT_FOLDED:
            return list(map(self.known, payloads))
        wanted: list[Type | None] = [it.type for it in schema.arguments]
        inputs = list(map(self.value_of, arguments, wanted + [None] * len(arguments)))
        declared = [it.type for it in schema.returns] if declared is None else declared
        node = self.append(Node(schema.name, inputs, declared, overload=schema.full_name))
        found = info.infer(list(map(_abstract, arguments)))
        if len(found) != len(declared) or (info.writes and not info.keeps_layouts):
            found = list(declared)
        results = list(map(self.result, node.outputs, found))
        self.steps[node] = Step(schema, arguments, results)
        if key and not any(isinstance(it, Unknown) and it.value.type.parts for it in results):
            self._shared[key] = results
        return list(results)

    def result(self, value: Value, found: Abstract, *, may_name_sizes: bool = False) -> Handle:
        """Give a new value its type, from what is known of it, and return its handle."""
        if isinstance(found, NumberTensor):
            tensor = self.result(value, found.type)
            tensor.number = found.value if self.sizes.is_available(found.value) else None
            return tensor
        if isinstance(found, TensorType):
            return self._tensor(value, found, may_name_sizes)
        if found is model.INT or isinstance(found, SymInt):
            value.type = model.INT
            return self.sizes.define(found if isinstance(found, SymInt) else None, value)
        if isinstance(found, list | tuple):
            return self._unpacked(value, found, may_name_sizes)
        if isinstance(found, TupleType):
            value.type = found
            return self._unpacked(value, found.items, may_name_sizes)
        if found is model.NONE or not isinstance(found, Type):
            return None if found is model.NONE else found
        if found is model.ANY and value.type is not model.ANY and not has_variables(value.type):
            return self.result(value, value.type)
        value.type = found
        return Unknown(value)

    def _tensor(self, value: Value, found: TensorType, may_name_sizes: bool) -> Handle:
        declared = value.type if isinstance(value.type, TensorType) else found
        dtype = found.dtype or declared.dtype
        shape = declared.shape if found.shape is None else found.shape
        if shape is not None:
            define = self.sizes.define
            shape = tuple(
                define(size, (value, dim), may_be_new=may_name_sizes)
                for dim, size in enumerate(shape)
            )
        value.type = TensorType(dtype, shape)
        if dtype is None or shape is None or dtype.category not in _DENSE:
            return Unknown(value)
        self.tensors[value] = Tensor(value, dtype, shape)
        return self.tensors[value]

    def _unpacked(self, value: Value, items: Sequence[Abstract], may_name_sizes: bool) -> Handle:
        is_list = isinstance(items, list)
        parts = value.type.parts * len(items) if is_list else value.type.parts
        parts = parts if len(parts) == len(items) else (model.ANY,) * len(items)
        node = self.append(Node(f"prim::{'List' if is_list else 'Tuple'}Unpack", [value], parts))
        handles = [
            self.result(output, item, may_name_sizes=may_name_sizes)
            for output, item in zip(node.outputs, items, strict=True)
        ]
        return handles if is_list else typed_tuple(handles, value.type)

    def known(self, payload: Any, type: Type | None = None) -> Handle:
        """Return the handle of a constant."""
        if isinstance(payload, list | tuple):
            items = list(map(self.known, payload))
            if isinstance(payload, list):
                return items
            return typed_tuple(items, type) if isinstance(type, TupleType) else tuple(items)
        if not is_tensor(payload):
            is_plain = isinstance(payload, _ATOMS) or type is None or type is model.DEVICE
            return payload if is_plain else Unknown(self.constant(payload, type))
        value = self.constant(payload, model.TENSOR)
        if value in self.tensors:
            return self.tensors[value]
        if not isinstance(payload, np.ndarray):  # a record, which no rule may take for dense
            return Unknown(value)
        tensor = self.result(value, TensorType(dtype_of(payload), payload.shape))
        if isinstance(tensor, Tensor):
            tensor.constant = payload
            if tensor.dtype is DType.int64 and not tensor.rank:
                tensor.number = int(payload)
        return tensor

    def constant(self, payload: Any, type: Type | None = None) -> Value:
        """Return the value of a constant, which stands at the start of the graph."""
        key = _key(payload), type
        if key not in self._constants:
            self._constants[key] = self.graph.prepend(constant_node(payload, type)).output
        return self._constants[key]

    def value_of(self, handle: Handle, wanted: Type | None = None) -> Value:
        """Return a value that holds `handle`. `wanted` decides the type of a list."""
        if wanted is model.SCALAR and type_of(handle) is model.BOOL:  # a graph's Scalar is no bool
            return self.value_of(self.call("Int.bool", [handle], {}))
        if isinstance(handle, Tensor | Unknown):
            return handle.value
        if isinstance(handle, SymInt):
            return self.sizes.value(handle)
        options = () if wanted is None or has_variables(wanted) else alternatives(erase(wanted))
        if not isinstance(handle, list | tuple):
            is_float = model.FLOAT in options and handle.__class__ is int
            return self.constant(float(handle) if is_float else handle)
        sort = ListType if isinstance(handle, list) else TupleType
        found = [it for it in options if isinstance(it, sort)]
        type = found[0] if found and not isinstance(handle, TypedTuple) else erase(type_of(handle))
        if sort is TupleType:
            items = list(map(self.value_of, handle, type.parts))
            return self.append(Node("prim::TupleConstruct", items, [type])).output
        type = ListType(item := type.parts[0])
        if item in (model.INT, model.BOOL) and is_known(handle):
            return self.constant(handle, type)
        items = [self.value_of(it, item) for it in handle]
        return self.append(Node("prim::ListConstruct", items, [type])).output


@lru_cache(maxsize=4096)
def _schema(
    name: str, types: tuple[Type, ...], keywords: tuple[str, ...], _revision: int
) -> Schema:
    qualified = name if "::" in name else f"aten::{name}"
    if "." not in name:
        return matching_schema(qualified, types, keywords)
    if (schema := find_schema(qualified.removesuffix("."))) is None:
        raise MissingOperatorError(f"the overload {qualified} is not known")
    return schema


def _as_declared(handle: Handle, schema: Schema, at: int) -> Handle:
    if at >= len(schema.arguments):
        return handle
    argument = schema.arguments[at]
    handle = argument.default if handle is ABSENT else handle
    if isinstance(handle, DType):
        return handle.code
    if isinstance(handle, int | SymInt) and argument.num_elements > 0:
        return [handle] * argument.num_elements
    return list(handle) if isinstance(handle, tuple) and "[" in argument.type.schema_str else handle


def _abstract(handle: Handle) -> Abstract:
    if isinstance(handle, list | tuple):
        return (list if isinstance(handle, list) else tuple)(map(_abstract, handle))
    if isinstance(handle, Tensor) and handle.number is not None:
        return NumberTensor(handle.number)
    if isinstance(handle, Unknown) and handle.value.node.kind == "prim::Constant":
        payload = constant_value(handle.value)
        return payload if isinstance(payload, Packed) else handle.value.type
    return handle.value.type if isinstance(handle, Tensor | Unknown) else handle


def _key(handle: Handle) -> object:
    """Return what is equal only for the same value. A container of the run may change."""
    if isinstance(handle, list | tuple):
        return handle.__class__, *map(_key, handle)
    if isinstance(handle, Tensor):
        return handle.value
    if isinstance(handle, Unknown):
        is_fixed = isinstance(handle.value.type, TensorType) or not handle.value.type.parts
        return handle.value if is_fixed else object()
    if isinstance(handle, np.ndarray) and handle.size == 1:
        return handle.dtype, handle.shape, handle.tobytes()
    if isinstance(handle, float | complex):
        return repr(handle)  # keeps the zeros apart, and NaN equal to itself
    return (handle.__class__, handle) if handle.__hash__ and not is_tensor(handle) else id(handle)


_OFF = tuple(map(_key, (False, 0, 0.0)))


def same_handle(first: Handle, second: Handle) -> bool:
    """Whether two handles stand for the same value in every run."""
    return first is second or _key(first) == _key(second)
