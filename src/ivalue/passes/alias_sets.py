"""Which values of a graph may be, or hold, one and the same list or tensor.

A group does not say which value came from which. That is enough for a pass that, at a write, only
drops what it knows of every value in the group.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

from ivalue.ir.nodes import Block, Node, Value
from ivalue.passes.node_effects import flows, info_of
from ivalue.types import model
from ivalue.types.model import ClassType, InterfaceType, Type
from ivalue.types.relations import erase

_OPEN_TYPES = (model.ANY, model.ANY_LIST, model.ANY_TUPLE, model.ANY_CLASS, model.OPAQUE)


@lru_cache(maxsize=4096)
def may_hold(declared: Type, held: Type) -> bool:
    """Whether a `declared` value may be or hold one of the erased type `held`.

    Unlike `may_hold_tensors`, this counts the attributes of objects.
    """
    is_open = declared in _OPEN_TYPES or isinstance(declared, ClassType | InterfaceType)
    return is_open or erase(declared) is held or any(may_hold(it, held) for it in declared.parts)


def _connected_values(graph: Block, skipped: Collection[Node]) -> Iterator[Sequence[Value]]:
    """Yield the groups of values between which an object may pass."""
    yield graph.inputs
    for node in graph.walk():
        if node in skipped:
            continue
        if node.blocks:
            yield from flows(node, None)
        elif (info := info_of(node)) is None or info.schema.is_vararg:
            yield *node.inputs, *node.outputs
        else:
            is_storing = any(erase(node.input(at).type) is not model.TENSOR for at in info.writes)
            passed = node.inputs if is_storing else map(node.input, info.aliases)
            yield *passed, *(node.outputs if info.aliases else ())


def sharing(graph: Block, held: Type, skipped: Collection[Node] = ()) -> dict[Value, list[Value]]:
    """Return for each value those that may share with it an object of the type `held`."""
    groups: dict[Value, list[Value]] = {}
    for connected in _connected_values(graph, skipped):
        holders = [groups.setdefault(it, [it]) for it in connected if may_hold(it.type, held)]
        largest = max(holders, key=len, default=[])
        for group in holders:
            if groups[group[0]] is not largest:
                largest += group
                groups.update(dict.fromkeys(group, largest))
    return groups
