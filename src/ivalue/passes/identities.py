"""Which values of a graph may be, or hold, one and the same list or tensor."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

from ivalue.errors import Error
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.overloads import node_schema
from ivalue.ir.verifier import STRUCTURAL_KINDS
from ivalue.operators.op_info import OpInfo, op_info
from ivalue.types import model
from ivalue.types.model import ClassType, InterfaceType, Type
from ivalue.types.relations import erase

CALLS = frozenset(
    f"prim::{name}" for name in ("CallMethod", "CallFunction", "fork", "awaitable", "Enter", "Exit")
)
"""They run code that is not in the graph."""
_OPEN_TYPES = (model.ANY, model.ANY_LIST, model.ANY_TUPLE, model.ANY_CLASS, model.OPAQUE)


def info_of(node: Node) -> OpInfo | None:
    """Return the record of an operator's node; None for structure and for unknown operators."""
    try:
        return None if node.kind in STRUCTURAL_KINDS else op_info(node_schema(node))
    except Error:
        return None


@lru_cache(maxsize=4096)
def may_hold(declared: Type, held: Type) -> bool:
    """Whether a value of one type may be or hold a value of the other, which is erased."""
    is_open = declared in _OPEN_TYPES or isinstance(declared, ClassType | InterfaceType)
    return is_open or erase(declared) is held or any(may_hold(it, held) for it in declared.parts)


def _meetings(graph: Block, skipped: Collection[Node]) -> Iterator[Sequence[Value]]:
    """Yield the groups of values between which an object may pass."""
    yield graph.inputs
    for node in graph.walk():
        if node in skipped:
            continue
        if node.kind == "prim::If":
            yield from zip(node.outputs, *(it.outputs for it in node.blocks), strict=True)
        elif node.kind == "prim::Loop":
            body = node.blocks[0]
            ends = node.inputs[2:], body.inputs[1:], body.outputs[1:], node.outputs
            yield from zip(*ends, strict=True)
        elif (info := info_of(node)) is None or info.schema.is_vararg:
            yield *node.inputs, *node.outputs
        else:
            is_storing = any(erase(node.input(at).type) is not model.TENSOR for at in info.writes)
            passed = node.inputs if is_storing else map(node.input, info.aliases)
            yield *passed, *(node.outputs if info.aliases else ())


def sharing(graph: Block, held: Type, skipped: Collection[Node] = ()) -> dict[Value, list[Value]]:
    """Return for each value those that may share with it an object of the type `held`."""
    groups: dict[Value, list[Value]] = {}
    for meeting in _meetings(graph, skipped):
        holders = [groups.setdefault(it, [it]) for it in meeting if may_hold(it.type, held)]
        largest = max(holders, key=len, default=[])
        for group in holders:
            if groups[group[0]] is not largest:
                largest += group
                groups.update(dict.fromkeys(group, largest))
    return groups
