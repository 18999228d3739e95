"""Keep the current value of each tensor as the new graph grows."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.verifier import refusal
from ivalue.passes.functionalize.aliasing import Memory, Origin, Origins, Tensor, View
from ivalue.passes.functionalize.emitter import Emitter
from ivalue.types.model import TensorType


@dataclass
class Changes:
    """What a block did to the memories that are older than it."""

    values: dict[Memory, Value] = field(default_factory=dict)
    stale: dict[Memory, Node] = field(default_factory=dict)
    """Each with the node that may have written to it."""


class Tracker:
    def __init__(self, out: Emitter) -> None:
        self.out, self.origins, self.serials = out, Origins(), count()
        self.values: ChainMap[Memory, Value] = ChainMap()
        self.stale: ChainMap[Memory, Node] = ChainMap()
        self._views: ChainMap[tuple[View, Value], Value] = ChainMap()
        """The value of a view, by that of its base."""
        self._block_start = 0
        self.containers: set[Memory] = set()
        """Those into which tensors have been put."""

    def new(
        self, site: Value, value: Value, origins: Iterable[Origin] = (), is_contiguous: bool = False
    ) -> Tensor:
        """Return a tensor that is new, or else lies in one of `origins`."""
        memory = Memory(site, next(self.serials))
        self.origins.add(memory, [memory, *origins])
        self.values[memory] = value
        return Tensor(memory, memory.serial, is_contiguous)

    def view(self, view: View, value: Value, is_contiguous: bool = False) -> Tensor:
        self._views[view, self._value_of(view.base)] = value
        tensor = Tensor(view, next(self.serials), is_contiguous)
        tensor.memory.has_views = True
        return tensor

    def read(self, tensor: Tensor, reader: Node | None) -> Value:
        """Return the current value. Without a `reader`, only its shape and dtype need be right."""
        if reader is not None and (writer := self.stale.get(tensor.memory)) is not None:
            raise refusal(
                f"cannot tell whether {writer.kind} writes to a tensor that is used afterwards, "
                "since the two may or may not share memory",
                writer,
                reader,
            )
        return self._value_of(tensor.elements)

    def _value_of(self, elements: Memory | View) -> Value:
        chain: list[View] = []
        while isinstance(elements, View):
            chain.append(elements)
            elements = elements.base
        value = self.values[elements]
        for view in reversed(chain):
            if (view, value) not in self._views:
                self._views[view, value] = view.take(value)
            value = self._views[view, value]
        return value

    def write(self, tensor: Tensor, value: Value, writer: Node) -> None:
        elements = tensor.elements
        while isinstance(elements, View):
            assert elements.put is not None
            value, elements = elements.put(self._value_of(elements.base), value), elements.base
        self.values[elements] = value
        self._mark_others_stale(elements, writer)
        for memory in elements, *self.origins.sharing(elements):
            payload = constant_value(memory.site) if is_constant(memory.site) else None
            if (memory is elements and payload is not None) or _is_writable(payload):
                raise refusal(f"{writer.kind} may write to a constant of the model", writer)

    def change_layout(self, tensor: Tensor, view: Tensor, writer: Node) -> None:
        """Make `tensor` show what `view` shows."""
        if tensor.serial < self._block_start:
            raise refusal(f"{writer.kind} changes a tensor's shape on some paths only", writer)
        tensor.elements, tensor.is_contiguous = view.elements, view.is_contiguous
        tensor.is_strided = view.is_strided
        self._mark_others_stale(tensor.memory, writer)  # one of them may be this very object

    def _mark_others_stale(self, memory: Memory, writer: Node) -> None:
        self.stale.update(dict.fromkeys(self.origins.sharing(memory), writer))

    def store(self, container: Tensor, origins: set[Origin]) -> None:
        """Note that a list, dict or object now holds tensors from `origins`."""
        for memory in container.memory, *self.origins.sharing(container.memory):
            if not isinstance(memory.site.type, TensorType):
                self.origins.add(memory, origins)
                self.containers.add(memory)

    @contextmanager
    def inside(self, block: Block, start: int) -> Iterator[Changes]:
        """Add to an inner block. Changes to what is older than `start` are known at the end."""
        outer = self.out.block, self._block_start, self.values, self.stale, self._views
        self.out.block, self._block_start = block, start
        self.values, self.stale = self.values.new_child(), self.stale.new_child()
        self._views = self._views.new_child()
        yield (changes := Changes())
        changes.values = {it: new for it, new in self.values.maps[0].items() if it.serial < start}
        changes.stale = {it: node for it, node in self.stale.maps[0].items() if it.serial < start}
        self.out.block, self._block_start, self.values, self.stale, self._views = outer


def _is_writable(payload: object) -> bool:
    return isinstance(payload, np.ndarray) and payload.flags.writeable
