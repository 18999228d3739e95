"""`Graph`: the outermost block, which can be copied, verified and printed."""

from __future__ import annotations

from typing import Any

from ivalue.ir.attributes import GraphBase
from ivalue.ir.nodes import Block, copy_blocks
from ivalue.ir.printing import graph_text
from ivalue.ir.verifier import verify
from ivalue.values.collector import collector_paused


class Graph(Block, GraphBase):
    """The outermost block. `str` gives the text form of torch's graphs."""

    __slots__ = ("__weakref__",)

    def __init__(self) -> None:
        super().__init__()

    @collector_paused()
    def clone(self) -> Graph:
        """Return a copy that shares only tensors and other constants."""
        copy = Graph()
        copy_blocks([(self, copy)], {})
        return copy

    __copy__ = clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        return self.clone()

    def verify(self) -> None:
        """Raise GraphError unless the graph is well formed."""
        verify(self)

    def __str__(self) -> str:
        return graph_text(self)
