"""Which values of a graph a gradient can flow between."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.traversal import reached
from ivalue.operators.facts import Reads
from ivalue.passes.alias_sets import may_hold, sharing
from ivalue.passes.node_effects import flows, info_of
from ivalue.types import model
from ivalue.types.model import TensorType, Type
from ivalue.types.relations import erase

DETACHING = ("aten::detach", "aten::data", "prim::data")
READING_ONLY_TYPES = frozenset(
    f"aten::{name}"
    for stem in ("zeros", "ones", "empty", "full", "rand", "randn")
    for name in (f"{stem}_like", f"new_{stem}")
)
_GIVE_TYPE_OF_OTHER = ("aten::to", "aten::type_as", "aten::expand_as", "aten::view_as")


@lru_cache(maxsize=4096)
def may_have_gradient(type: Type) -> bool:
    if isinstance(type, TensorType):
        return type.dtype is None or type.dtype.category in ("float", "complex")
    return any(map(may_have_gradient, type.parts)) or (
        not type.parts and may_hold(type, model.TENSOR)
    )


class Dependence:
    """It errs on the side of a flow. In a graph with writes, order does not count."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._aliases: dict[Type, dict[Value, list[Value]]] = {}
        self._later: dict[Value, list[Value]] = defaultdict(list)
        self._earlier: dict[Value, list[Value]] = defaultdict(list)
        for node in block.walk():
            for target, source in self._edges(node):
                if may_have_gradient(target.type) and may_have_gradient(source.type):
                    self._later[source].append(target)
                    self._earlier[target].append(source)

    def _edges(self, node: Node) -> Iterator[tuple[Value, Value]]:
        if node.kind == "prim::Loop" and not node.blocks[0].outputs:  # it is still being built
            yield from zip(node.blocks[0].inputs[1:], node.inputs[2:], strict=True)
            return
        if node.blocks:
            yield from flows(node, None)
            return
        info = info_of(node)
        if node.kind in DETACHING or node.kind in READING_ONLY_TYPES:
            return
        if info is not None and info.reads is not Reads.DATA:
            return
        sources = node.inputs[:1] if node.kind in _GIVE_TYPE_OF_OTHER else node.inputs
        yield from ((target, source) for target in node.outputs for source in sources)
        stores = (0,) if node.kind == "prim::SetAttr" else ()
        for at in info.writes if info is not None and info.has_record else stores:
            written, others = node.input(at), [it for it in sources if it is not node.input(at)]
            if any(may_have_gradient(it.type) for it in others):
                yield from ((it, other) for it in self._same_as(written) for other in others)

    def _same_as(self, value: Value) -> list[Value]:
        held = erase(value.type)
        if held is model.TENSOR:  # a write through a view changes what it is a view of
            chain = [value]
            while (info := info_of(chain[-1].node)) is not None and 0 in info.aliases:
                chain.append(chain[-1].node.input(0))
            return chain
        if held not in self._aliases:
            self._aliases[held] = sharing(self._block, held)
        return self._aliases[held].get(value, [value])

    def after(self, values: Iterable[Value]) -> set[Value]:
        """Return some values, and all that depends on them."""
        return set(reached(values, self._later.get))

    def before(self, values: Iterable[Value]) -> set[Value]:
        """Return some values, and all that they depend on."""
        return set(reached(values, self._earlier.get))
