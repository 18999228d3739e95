"""Branches and loops, with the types of what they pass on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ivalue.ir.nodes import Node
from ivalue.passes.builder.graph_builder import Builder, same_handle
from ivalue.passes.builder.handles import (
    BUILDER,
    Handle,
    TypedTuple,
    Unknown,
    type_of,
    typed_tuple,
)
from ivalue.types import model
from ivalue.types.model import ListType, TensorType, Type
from ivalue.types.relations import erase, unify


def branch(
    condition: Handle,
    then: Callable[[], Sequence[Handle]],
    otherwise: Callable[[], Sequence[Handle]],
    declared: Sequence[Type | None] | None = None,
) -> list[Handle]:
    """Return what `then` gives if the bool `condition` holds, else what `otherwise` gives."""
    if not isinstance(condition, Unknown):
        return list(then() if condition else otherwise())
    builder: Builder = BUILDER.get()
    node = builder.append(Node("prim::If", [condition.value]))
    sides = []
    for side in then, otherwise:
        with builder.inside(node.add_block()):
            sides.append(side())
    types = declared or [None] * len(sides[0])
    return [merged(builder, node, *it) for it in zip(*sides, types, strict=True)]


def merged(
    builder: Builder, node: Node, first: Handle, second: Handle, type: Type | None
) -> Handle:
    """Return `first` or `second`, as the branch `node` decides."""
    if same_handle(first, second):
        return first
    is_alike = first.__class__ is second.__class__ and isinstance(first, list | tuple)
    if is_alike and len(first) == len(second):
        items = [merged(builder, node, a, b, None) for a, b in zip(first, second, strict=True)]
        if isinstance(first, TypedTuple):
            return typed_tuple(items, erase(first.type))
        return first.__class__(items)
    for block, handle in zip(node.blocks, (first, second), strict=True):
        with builder.inside(block):
            block.add_output(builder.value_of(handle, type))
    values = [block.outputs[-1] for block in node.blocks]
    types = [it.type for it in values if it.node.kind != "prim::Uninitialized"] or [values[0].type]
    found = _joined(types[0], types[-1]) or type or model.ANY
    return builder.result(node.add_output(found), found)


def _joined(first: Type, second: Type) -> Type | None:
    """Tensors, also optional ones, keep what both types know; containers lose such details."""
    are_tensors = isinstance(first, TensorType) and isinstance(second, TensorType)
    keeps_details = are_tensors or first is second or model.NONE in (first, second)
    return unify(first, second) if keeps_details else unify(erase(first), erase(second))


def loop(
    count: Handle,
    condition: Handle,
    carried: Sequence[Handle],
    body: Callable[..., Sequence[Handle]],
    declared: Sequence[Type | None] | None = None,
) -> list[Handle]:
    """Repeat `condition, *carried = body(index, *carried)` while it holds, `count` times at most.

    The body is built again, with wider types for the carried values, until those stay the same.
    """
    builder: Builder = BUILDER.get()
    location, wanted = builder.location, declared or [None] * len(carried)
    inputs = [builder.value_of(count), builder.value_of(condition)]
    inputs += map(builder.value_of, carried, wanted)
    types = [
        (type or it.type) if isinstance(it.type, ListType) else it.type
        for it, type in zip(inputs[2:], wanted, strict=True)
    ]
    while True:
        builder.location = location
        node = builder.append(Node("prim::Loop", inputs))
        with builder.inside(block := node.add_block()):
            index = builder.sizes.fresh()
            builder.sizes.define(index, block.add_input(model.INT), may_be_new=True)
            parameters = [block.add_input(type) for type in types]
            goes_on, *results = body(index, *map(builder.result, parameters, types))
            block.return_node.set_inputs(
                map(builder.value_of, [goes_on, *results], [None, *wanted])
            )
        widened = [
            before
            if _holds(before, after.type)
            else _joined(before, after.type) or type or model.ANY
            for before, after, type in zip(types, block.outputs[1:], wanted, strict=True)
        ]
        if widened == types:
            builder.loops[node] = carried, body
            return [builder.result(node.add_output(type), type) for type in types]
        types = widened
        node.destroy()


def _holds(assumed: Type, found: Type) -> bool:
    return isinstance(assumed, ListType) and erase(assumed) is erase(found)


def as_unknown(builder: Builder, handle: Handle, type: Type) -> Unknown:
    """Return a list that the run builds once, here, so that it may be changed."""
    item = type.parts[0] if isinstance(type, ListType) else type_of(handle).parts[0]
    items = [builder.value_of(it, item) for it in handle]
    return Unknown(builder.append(Node("prim::ListConstruct", items, [ListType(item)])).output)
