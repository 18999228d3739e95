"""What is known of all the graphs of one model. Each is verified and scanned once."""

from __future__ import annotations

from collections.abc import Callable

from ivalue.calls.registry import Backend
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Linker
from ivalue.ir.nodes import Node
from ivalue.types.model import Type


class KnownGraphs:
    def __init__(self, linker: Linker, tensors: Backend) -> None:
        self.linker, self.tensors = linker, tensors
        self._sizes: dict[Graph, int] = {}
        self.assigned: set[tuple[Type, str]] = set()
        """The attributes that the graphs met so far may assign, by class and name."""
        self.stores_own_strides = False
        """Specialised code may have stored tensors whose strides are not torch's."""
        self.tracks_all_writes = False
        """Two attributes may share memory in torch and not here, so only plain code may run."""
        self.on_tracking: list[Callable[[], None]] = []
        """What drops specialised code, once `tracks_all_writes` is set."""

    def track_all_writes(self) -> None:
        self.tracks_all_writes = True
        for drop in self.on_tracking:
            drop()

    def checked_size(self, graph: Graph) -> int:
        """Verify a graph, once, and return how many nodes it has."""
        if graph not in self._sizes:
            graph.verify()
            self.note_nodes(nodes := list(graph.walk()))
            self._sizes[graph] = len(nodes)
        return self._sizes[graph]

    def note_nodes(self, nodes: list[Node]) -> None:
        stores = [node for node in nodes if node.kind == "prim::SetAttr"]
        self.assigned.update((it.input(0).type, it.attribute("name")) for it in stores)
