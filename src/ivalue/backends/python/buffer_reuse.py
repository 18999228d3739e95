"""Find the intermediate results that an operator may overwrite."""

from __future__ import annotations

import math

from ivalue.ir.nodes import Node, Value
from ivalue.passes.annotations import Annotations
from ivalue.types.model import TensorType

_SHOW_EACH_ELEMENT_ONCE = ("aten::reshape", "aten::unsqueeze", "aten::squeeze", "aten::contiguous")


def dead_operands(notes: Annotations) -> dict[Node, Value]:
    """Return, for each operator that has one, an operand that it may overwrite with its result.

    Only memory that a predicted call made is considered, and only while all that touches it or
    its views is predicted too. So no argument, attribute or returned array is ever overwritten.
    """
    if not notes.predictions:
        return {}
    buffers: dict[Value, frozenset[Value]] = {}
    last_users: dict[Value, Node] = {}
    exposed: set[Value] = set()
    for node in notes.graph.walk():
        if node not in notes.predictions and buffers.keys().isdisjoint(node.inputs):
            continue
        # Other memory counts as a buffer too, or a list that mixes both would seem all the run's.
        used = [buffers.get(value, frozenset([value])) for value in node.inputs]
        exposed.update(value for value in node.inputs if value not in buffers)
        touched = frozenset[Value]().union(*used)
        last_users.update(dict.fromkeys(touched, node))
        predicted = notes.predictions.get(node)
        if predicted is not None:
            viewed = frozenset[Value]().union(*(used[at] for at in predicted.viewed))
            is_new = (
                not predicted.viewed and len(node.outputs) == 1 and node.output in notes.layouts
            )
            buffers.update(
                dict.fromkeys(node.outputs, frozenset(node.outputs) if is_new else viewed)
            )
        elif node.kind in ("prim::ListConstruct", "prim::ListUnpack"):
            buffers.update(dict.fromkeys(node.outputs, touched))
        else:
            exposed |= touched
    for value, behind in buffers.items():
        if any(user.kind == "prim::Return" for user, _ in value.uses):
            exposed |= behind

    dead: dict[Node, Value] = {}
    for buffer, node in last_users.items():
        if buffer in exposed or node.block is not buffer.node.block or len(node.outputs) != 1:
            continue
        operands = {value for value in node.inputs if buffer in buffers.get(value, ())}
        operand, layout = operands.pop(), notes.layouts.get(node.output)
        if (
            not operands
            and layout
            and operand in notes.layouts
            and notes.layouts[operand].lies_like(layout)
        ):
            # A part of a buffer would keep all of it alive, and NumPy is slow on one element.
            size = math.prod(layout.shape)
            if 1 < size == math.prod(notes.layouts[buffer].shape) and len(buffers[operand]) == 1:
                dead[node] = operand
    return dead


def dead_typed_operands(notes: Annotations) -> dict[Node, Value]:
    """As `dead_operands`, for a graph that writes to no tensor and has the types of them all."""
    buffers: dict[Value, Value] = {}
    """For each new tensor and each view of one, that tensor."""
    whole: set[Value] = set()
    last_users: dict[Value, Node] = {}
    exposed = set[Value]()
    for node in notes.graph.walk():
        operation = notes.operations.get(node)
        is_new = operation is not None and operation.info.gives_new_tensors
        is_view = operation is not None and operation.info.is_view and len(node.outputs) == 1
        for value in filter(buffers.__contains__, read_by(node)):
            last_users[buffers[value]] = node
        if is_view and node.input(0) in buffers and isinstance(node.output.type, TensorType):
            buffers[node.output] = buffers[node.input(0)]
            if node.input(0) in whole and node.kind in _SHOW_EACH_ELEMENT_ONCE:
                whole.add(node.output)
        elif not (is_new or notes.is_query(node) or _is_operand_list(notes, node)):
            exposed.update(buffers[it] for it in node.inputs if it in buffers)
        if is_new and len(node.outputs) == 1 and getattr(node.output.type, "shape", None):
            buffers[node.output] = node.output
            whole.add(node.output)
    for value, buffer in buffers.items():
        if any(user.kind == "prim::Return" for user, _ in value.uses):
            exposed.add(buffer)

    dead: dict[Node, Value] = {}
    for buffer, node in last_users.items():
        operands = {value for value in read_by(node) if buffers.get(value) is buffer}
        if buffer in exposed or node.block is not buffer.node.block or len(operands) > 1:
            continue
        operand = operands.pop()
        is_alike = [it.type for it in node.outputs] == [operand.type]
        if is_alike and operand in whole and operand in node.inputs:
            dead.setdefault(node, operand)
    return dead


def _is_operand_list(notes: Annotations, node: Node) -> bool:
    """Whether a node makes a list that only operators with new results read."""
    return node.kind == "prim::ListConstruct" and all(
        user in notes.operations and notes.operations[user].info.gives_new_tensors
        for user, _ in node.output.uses
    )


def read_by(node: Node) -> list[Value]:
    """Return the inputs of a node, and the items of the lists among them."""
    lists = [it.node for it in node.inputs if it.node.kind == "prim::ListConstruct"]
    return [*node.inputs, *(item for listed in lists for item in listed.inputs)]
