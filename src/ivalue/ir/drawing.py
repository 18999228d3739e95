"""Draw a graph in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Iterator

from ivalue.errors import printable
from ivalue.ir.constants import is_constant
from ivalue.ir.literals import literal_text, type_text
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.printing import Names, operation_text
from ivalue.ir.traversal import descend

_LONGEST_LABEL = 120
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(graph: Block) -> str:
    """Return DOT source: a box for each node, a frame for each block, an edge for each use.

    Constants are written into the boxes that use them. Text from the graph occurs in labels only.
    """
    drawing = _Drawing()
    descend(graph, drawing.block)
    style = 'node [shape=box, style=rounded, fontname="monospace"];'
    return "\n  ".join(["digraph {", style, *drawing.boxes, *drawing.edges]) + "\n}\n"


def _label(text: str) -> str:
    short = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."
    return f'label="{printable(short).translate(_ESCAPES)}"'


class _Drawing:
    def __init__(self) -> None:
        self.boxes: list[str] = []
        self.edges: list[str] = []
        self._names = Names()
        self._literals: dict[Value, str] = {}
        self._ids: dict[object, str] = {}

    def _id(self, drawn: object) -> str:
        return self._ids.setdefault(drawn, f"n{len(self._ids)}")

    def block(self, block: Block) -> Iterator[Block]:
        add = self.boxes.append
        for value in block.inputs:
            add(f"{self._id(value)} [{_label(self._names.typed([value]))}, shape=ellipse];")
        for node in block.nodes():
            if node.kind != "prim::Constant":
                add(self._node(node, operation_text(node)))
            for number, inner in enumerate(node.blocks):
                add(f"subgraph cluster_{self._id(inner)} {{")
                add(f"{_label(f'{node.kind} block{number}')};")
                yield inner
                add("}")
                self.edges.append(
                    f"{self._id(inner.return_node)} -> {self._id(node)} [style=dashed];"
                )
        add(self._node(block.return_node, "return" if block.owner is None else "->"))

    def _node(self, node: Node, operation: str) -> str:
        for value in node.inputs:
            if not is_constant(value):
                source = value if value.node.kind == "prim::Param" else value.node
                label = _label(type_text(value.type))
                self.edges.append(f"{self._id(source)} -> {self._id(node)} [{label}];")
        assigned = self._names.listed(node.outputs) + " = " * bool(node.outputs)
        operands = ", ".join(map(self._operand, node.inputs))
        return f"{self._id(node)} [{_label(f'{assigned}{operation}({operands})')}];"

    def _operand(self, value: Value) -> str:
        if not is_constant(value):
            return self._names(value)
        if value not in self._literals:
            held = next(iter(value.node.attributes.values()), None)
            self._literals[value] = literal_text(held)[:_LONGEST_LABEL]
        return self._literals[value]
