"""A graph as a flat list, since `pickle` would recurse along every link between its nodes."""

from __future__ import annotations

import copyreg
from typing import Any

from ivalue.ir.graph import Graph
from ivalue.ir.locations import SourceLine
from ivalue.ir.nodes import Block, Value
from ivalue.stored import stable_name

_Record = tuple[Any, ...]


def flattened(graph: Graph) -> list[list[_Record]]:
    """Return the nodes of each block, outer blocks first, with values as numbers."""
    graph.verify()
    blocks: list[Block] = [graph]
    numbers: dict[Value, int] = {}
    tables: list[list[_Record]] = []
    for block in blocks:
        tables.append(records := [])
        for node in (block.param_node, *block.nodes(), block.return_node):
            numbers.update({value: len(numbers) + value.offset for value in node.outputs})
            inputs = [numbers[value] for value in node.inputs]
            outputs = [(value.type, value.name) for value in node.outputs]
            attributes = [(name, it, node.kind_of(name)) for name, it in node.attributes.items()]
            # Another sort of location may hold on to a whole archive.
            location = node.location if isinstance(node.location, SourceLine) else None
            records.append(
                (node.kind, node.overload, location, inputs, outputs, attributes, len(node.blocks))
            )
            blocks += node.blocks
    return tables


@stable_name()
def rebuilt(tables: list[list[_Record]]) -> Graph:
    graph = Graph()
    blocks: list[Block] = [graph]
    values: list[Value] = []
    for block, records in zip(blocks, tables, strict=False):
        ends = {0: block.param_node, len(records) - 1: block.return_node}
        for at, (kind, overload, location, inputs, outputs, attributes, count) in enumerate(
            records
        ):
            node = ends.get(at) or block.add(kind, location=location, overload=overload)
            node.set_inputs(values[number] for number in inputs)
            values += [node.add_output(*output) for output in outputs]
            for attribute in attributes:
                node.set_attribute(*attribute)
            blocks += [node.add_block() for _ in range(count)]
    return graph


copyreg.pickle(Graph, lambda graph: (rebuilt, (flattened(graph),)))
