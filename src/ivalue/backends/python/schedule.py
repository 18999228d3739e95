"""Number a graph's nodes in the order of their code, and find where each value is last needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import count

from ivalue.backends.python.templates import Template
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.traversal import descend

_DEEPEST_EXPRESSION = 12


class Schedule:
    """`start` and `end` enclose the positions of all that is inside a node.

    A node in `nested` has no statement of its own: it is written into the one that uses it.
    """

    def __init__(self, graph: Block, templates: Mapping[Node, Template]) -> None:
        self.start: dict[Node, int] = {}
        self.end: dict[Node, int] = {}
        self.nested: set[Node] = set()
        self.last_use: dict[Value, int] = {}
        self._positions = count()
        descend(graph, self._number)
        self._find_last_uses(templates)

    def _number(self, block: Block) -> Iterator[Block]:
        for node in (block.param_node, *block.nodes(), block.return_node):
            position = self.start[node] = next(self._positions)
            if node.blocks:
                yield from node.blocks
                position = next(self._positions)
            self.end[node] = position

    def _find_last_uses(self, templates: Mapping[Node, Template]) -> None:
        last_use = self.last_use
        depths: dict[Node, int] = {}
        for node, position in reversed(self.start.items()):
            template = templates.get(node)
            if template is not None and template.is_total and node.output.use_count == 1:
                user, offset = node.output.uses[0]
                depth = depths.get(user, 0) + 1
                is_near = user.block is node.block and depth <= _DEEPEST_EXPRESSION
                if is_near and _is_evaluated_once(user, offset, templates.get(user)):
                    self.nested.add(node)
                    depths[node], position = depth, last_use[node.output]
            for value in node.inputs:
                if last_use.get(value, -1) < position:
                    last_use[value] = position


def _is_evaluated_once(user: Node, offset: int, template: Template | None) -> bool:
    if template is None:
        # A loop's trip count and condition are read after its carried values are assigned.
        return user.kind != "prim::Loop" or offset >= 2
    if template.fallback is not None:
        return False
    return len(user.inputs) > 8 or template.text.count(f"{{{offset}}}") == 1
