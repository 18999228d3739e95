"""Find the intermediate results that an operator may overwrite."""

from __future__ import annotations

import math

from ivalue.ir.nodes import Node, Value
from ivalue.passes.annotations import Annotations


def dead_operands(notes: Annotations) -> dict[Node, Value]:
    """Return, for each operator that has one, an operand that it may overwrite with its result.

    Only memory that a probed operator made is considered, and only while all that touches it or
    its views is probed too. So no argument, attribute or returned array is ever overwritten.
    """
    if not notes.probes:
        return {}
    buffers: dict[Value, frozenset[Value]] = {}
    last_users: dict[Value, Node] = {}
    exposed: set[Value] = set()
    for node in notes.graph.walk():
        if node not in notes.probes and buffers.keys().isdisjoint(node.inputs):
            continue
        # Other memory counts as a buffer too, or a list that mixes both would seem all the run's.
        used = [buffers.get(value, frozenset([value])) for value in node.inputs]
        exposed.update(value for value in node.inputs if value not in buffers)
        touched = frozenset[Value]().union(*used)
        last_users.update(dict.fromkeys(touched, node))
        probe = notes.probes.get(node)
        if probe is not None:
            viewed = frozenset[Value]().union(*(used[at] for at in probe.viewed))
            is_new = not probe.viewed and len(node.outputs) == 1 and node.output in notes.layouts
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
        if not operands and layout is not None and notes.layouts.get(operand) == layout:
            # A part of a buffer would keep all of it alive, and NumPy is slow on one element.
            size = math.prod(layout.shape)
            if 1 < size == math.prod(notes.layouts[buffer].shape) and len(buffers[operand]) == 1:
                dead[node] = operand
    return dead
