"""Find the intermediate results that an operator may overwrite."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import partial

from ivalue.ir.nodes import Node, Value
from ivalue.passes.annotations import Annotations
from ivalue.passes.layouts import Layout
from ivalue.types.kinds import Kind

_SHOW_EACH_ELEMENT_ONCE = ("aten::reshape", "aten::unsqueeze", "aten::squeeze", "aten::contiguous")


def dead_operands(notes: Annotations, is_typed: bool) -> dict[Node, Value]:
    """Return, for each operator that has one, an operand that it may overwrite with its result.

    Only memory that an operator made is considered, and only while all that touches it or its views
    is known. So no argument, attribute or returned array is ever overwritten. Predictions tell
    that, or else records and types if the graph `is_typed`.
    """
    if not (is_typed or notes.predictions):
        return {}
    buffers: dict[Value, frozenset[Value]] = {}
    last_users: dict[Value, Node] = {}
    exposed: set[Value] = set()
    for node in notes.graph.walk():
        viewed = _viewed(notes, node, is_typed)
        if viewed is None and buffers.keys().isdisjoint(node.inputs):
            continue
        # Other memory counts as a buffer too, or a list that mixes both would seem all the run's.
        used = [buffers.get(value, frozenset([value])) for value in node.inputs]
        exposed.update(value for value in node.inputs if value not in buffers)
        touched = frozenset[Value]().union(*used)
        last_users.update(dict.fromkeys(touched, node))
        if viewed:
            behind = frozenset[Value]().union(*(used[at] for at in viewed))
            buffers.update(dict.fromkeys(node.outputs, behind))
        elif viewed is not None:
            # Several results may share their memory, so they count as other memory.
            if [it.type.kind for it in node.outputs] == [Kind.TENSOR]:
                buffers[node.output] = frozenset(node.outputs)
        elif node.kind in ("prim::ListConstruct", "prim::ListUnpack"):
            buffers.update(dict.fromkeys(node.outputs, touched))
        else:
            exposed |= touched
    for value, behind in buffers.items():
        if any(user.kind == "prim::Return" for user, _ in value.uses):
            exposed |= behind

    dead: dict[Node, Value] = {}
    fits = _has_type_of_result if is_typed else partial(_lies_like_result, notes.layouts)
    for buffer, node in last_users.items():
        if buffer in exposed or node.block is not buffer.node.block or len(node.outputs) != 1:
            continue
        operand, *others = {value for value in node.inputs if buffer in buffers.get(value, ())}
        if not others and len(buffers[operand]) == 1 and fits(operand, buffer, node.output):
            dead[node] = operand
    return dead


def _viewed(notes: Annotations, node: Node, is_typed: bool) -> Collection[int] | None:
    """Return the inputs that the results may view, or None if the node may do more than that."""
    if node in notes.predictions:
        return notes.predictions[node].viewed
    info = notes.operations[node].info if is_typed and node in notes.operations else None
    return info.aliases if info and (info.gives_new_tensors or info.is_view) else None


def _lies_like_result(
    layouts: dict[Value, Layout], operand: Value, buffer: Value, result: Value
) -> bool:
    """A part of a buffer would keep all of it alive, and NumPy is slow on one element."""
    return (
        layouts.keys() >= {operand, buffer, result}
        and layouts[operand].lies_like(layouts[result])
        and 1 < math.prod(layouts[result].shape) == math.prod(layouts[buffer].shape)
    )


def _has_type_of_result(operand: Value, buffer: Value, result: Value) -> bool:
    whole = operand
    while whole.node.kind in _SHOW_EACH_ELEMENT_ONCE:
        whole = whole.node.input(0)
    has_dimensions = bool(getattr(buffer.type, "shape", None))
    return whole is buffer and has_dimensions and operand.type == result.type
