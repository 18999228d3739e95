"""Write graphs in torch's text form. Every name and string comes out as plain ASCII."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING

from ivalue.ir.attributes import AttributeKind
from ivalue.ir.literals import literal_text, name_text, type_text
from ivalue.ir.traversal import descend
from ivalue.types.lexer import quote

if TYPE_CHECKING:
    from ivalue.ir.nodes import Block, Node, Value

_NOT_IN_NAMES = re.compile(r"[^0-9A-Za-z_.]")
_WELL_FORMED = re.compile(r"[0-9]+|[A-Za-z_]\w*(?:\.\w+)*", re.ASCII)
PLAIN_KIND = re.compile(r"[A-Za-z_]\w*::[A-Za-z_]\w*", re.ASCII)


class Names:
    """Gives each value a distinct name: its own where that is free, else a number."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()
        self._numbers = count()

    def __call__(self, value: Value) -> str:
        name = self._names.get(value)
        if name is None:
            name = value.name or ""
            if name and not _WELL_FORMED.fullmatch(name):
                name = _NOT_IN_NAMES.sub("_", name)
                name = name if _WELL_FORMED.fullmatch(name) else ""
            stem = "" if name.isdigit() else name
            while not name or name in self._taken:
                name = f"{stem}{'.' * bool(stem)}{next(self._numbers)}"
            self._taken.add(name)
            name = self._names[value] = "%" + name
        return name

    def listed(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self, values))

    def typed(self, values: Iterable[Value], separator: str = ", ") -> str:
        return separator.join([f"{self(value)} : {type_text(value.type)}" for value in values])


def graph_text(graph: Block) -> str:
    """Return the text of a graph, followed by that of the graphs in its attributes."""
    printer = _Printer()
    printer.graph("", graph)
    for heading, subgraph in printer.subgraphs:
        printer.graph(heading, subgraph)
    return "\n".join(printer.lines) + "\n"


def node_text(node: Node) -> str:
    """Return the text of one node with its blocks."""
    printer = _Printer()
    for block in printer.nodes([node], ""):
        descend(block, printer.block)
    return "\n".join(printer.lines) + "\n"


def operation_text(node: Node, suffix: str = "") -> str:
    """Return a node's kind with its attributes. With a `suffix`, its subgraph is left out."""
    kind, attributes = _kind_text(node.kind + suffix), node.attributes
    if suffix:
        del attributes["Subgraph"]
    if not attributes:
        return kind
    pairs = [f"{name_text(name)}={literal_text(value)}" for name, value in attributes.items()]
    return f"{kind}[{', '.join(pairs)}]"


@lru_cache(maxsize=256)
def _kind_text(kind: str) -> str:
    return kind if PLAIN_KIND.fullmatch(kind) else quote(kind)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.subgraphs: list[tuple[str, Block]] = []
        self._names = Names()
        self._indent = ""

    def graph(self, heading: str, graph: Block) -> None:
        names = self._names = Names()
        inputs = names.typed(graph.inputs, ",\n      ")
        self.lines.append(f"{heading}graph({inputs}):")
        for block in self.nodes(graph.nodes(), "  "):
            descend(block, self.block)
        self.lines.append(f"  return ({names.listed(graph.outputs)})")

    def block(self, block: Block) -> Iterator[Block]:
        indent = self._indent + "  "
        yield from self.nodes(block.nodes(), indent)
        self.lines.append(f"{indent}-> ({self._names.listed(block.outputs)})")

    def nodes(self, nodes: Iterable[Node], indent: str) -> Iterator[Block]:
        """Write some nodes, and yield each of their blocks where its body belongs."""
        names = self._names
        for node in nodes:
            if node.has_attribute("Subgraph") and node.kind_of("Subgraph") is AttributeKind.GRAPH:
                operation = operation_text(node, f"_{len(self.subgraphs)}")
                heading = f"with {operation.partition('[')[0]} = "
                self.subgraphs.append((heading, node.attribute("Subgraph")))
            else:
                operation = operation_text(node)
            outputs = names.typed(node.outputs)
            self.lines.append(f"{indent}{outputs} = {operation}({names.listed(node.inputs)})")
            for number, block in enumerate(node.blocks):
                self._indent = indent + "  "
                self.lines.append(f"{self._indent}block{number}({names.typed(block.inputs)}):")
                yield block
