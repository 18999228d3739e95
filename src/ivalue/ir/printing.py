"""Write graphs in torch's text form. Every name and string comes out as plain ASCII."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import count

from ivalue.ir.graph import Block, Graph, Node, Value
from ivalue.ir.literals import literal_text, name_text, type_text
from ivalue.types.lexer import quote

_NOT_IN_NAMES = re.compile(r"[^0-9A-Za-z_.]")
_WELL_FORMED = re.compile(r"[0-9]+|[A-Za-z_]\w*(?:\.\w+)*")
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
            name = stem = _NOT_IN_NAMES.sub("_", value.name or "")
            if not _WELL_FORMED.fullmatch(stem) or stem.isdigit():
                stem, name = "", name if name.isdigit() else ""
            while not name or name in self._taken:
                name = f"{stem}{'.' * bool(stem)}{next(self._numbers)}"
            self._taken.add(name)
            self._names[value] = name
        return "%" + name

    def listed(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self, values))

    def typed(self, values: Iterable[Value], separator: str = ", ") -> str:
        return separator.join(f"{self(value)} : {type_text(value.type)}" for value in values)


def graph_text(graph: Graph) -> str:
    """Return the text of a graph, followed by that of the graphs in its attributes."""
    subgraphs = [("", graph)]
    lines: list[str] = []
    for heading, current in subgraphs:
        names = Names()
        inputs = names.typed(current.inputs, ",\n      ")
        lines.append(f"{heading}graph({inputs}):")
        lines += _lines(current.nodes(), 1, names, subgraphs)
        lines.append(f"  return ({names.listed(current.outputs)})")
    return "\n".join(lines) + "\n"


def node_text(node: Node) -> str:
    """Return the text of one node with its blocks."""
    return "\n".join(_lines(iter([node]), 0, Names(), [("", Graph())])) + "\n"


def operation_text(node: Node, suffix: str = "") -> str:
    """Return a node's kind with its attributes. With a `suffix`, its subgraph is left out."""
    attributes = ", ".join(
        f"{name_text(name)}={literal_text(value)}"
        for name, value in node.attributes.items()
        if not (suffix and name == "Subgraph")
    )
    kind = node.kind + suffix
    return (kind if PLAIN_KIND.fullmatch(kind) else quote(kind)) + (
        attributes and f"[{attributes}]"
    )


def _lines(
    nodes: Iterator[Node], level: int, names: Names, subgraphs: list[tuple[str, Graph]]
) -> Iterator[str]:
    pending: list[tuple[Iterator[Node | Block], int, Block | None]] = [(nodes, level, None)]
    while pending:
        items, level, block = pending[-1]
        indent, item = "  " * level, next(items, None)
        if item is None:
            pending.pop()
            if block is not None:
                yield f"{indent}-> ({names.listed(block.outputs)})"
        elif isinstance(item, Block):
            assert item.owner is not None
            yield f"{indent}block{item.owner.blocks.index(item)}({names.typed(item.inputs)}):"
            pending.append((item.nodes(), level + 1, item))
        else:
            subgraph = item.attributes.get("Subgraph")
            suffix = f"_{len(subgraphs) - 1}" if isinstance(subgraph, Graph) else ""
            operation = operation_text(item, suffix)
            if isinstance(subgraph, Graph):
                subgraphs.append((f"with {operation.partition('[')[0]} = ", subgraph))
            yield f"{indent}{names.typed(item.outputs)} = {operation}({names.listed(item.inputs)})"
            if item.blocks:
                pending.append((iter(item.blocks), level + 1, None))
