"""Which tensors of a graph show the same elements: surely, or perhaps.

A tensor is a `Memory`, or a `View` of one. Where it is not known whether two tensors share their
elements, each has a `Memory` of its own, and the two have an origin in common. A write to one then
makes the other stale, which is an error only if it is read again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from ivalue.ir.nodes import Value

Origin = Hashable
"""An allocation."""


@dataclass(eq=False)
class Memory:
    """A whole tensor, or a container of the run with all the tensors in it."""

    site: Value
    """The value of the source graph that first held it."""
    serial: int
    origins: set[Origin] = field(default_factory=set)
    has_views: bool = False


@dataclass(eq=False)
class View:
    """Elements of `base`, or a list of such views."""

    base: Memory | View
    take: Callable[[Value], Value]
    """Takes the view from a value of the base."""
    put: Callable[[Value, Value], Value] | None
    """Returns a value of the base with the view replaced. None for a list."""


@dataclass(eq=False)
class Tensor:
    """One object of the run. An operator such as `unsqueeze_` changes what it shows."""

    elements: Memory | View
    serial: int
    is_contiguous: bool = False
    """It is sure to be so in torch."""
    is_strided: bool = False
    """It is sure not to be contiguous, unless it is empty."""

    @property
    def memory(self) -> Memory:
        elements = self.elements
        while isinstance(elements, View):
            elements = elements.base
        return elements


class Origins:
    """The memories that may lie in each allocation."""

    def __init__(self) -> None:
        self._memories: dict[Origin, list[Memory]] = defaultdict(list)

    def add(self, memory: Memory, origins: Iterable[Origin]) -> None:
        """Let `memory` lie in these allocations too."""
        new = set(origins) - memory.origins
        memory.origins |= new
        for origin in new:
            self._memories[origin].append(memory)

    def sharing(self, memory: Memory) -> list[Memory]:
        """Return the other memories that may hold elements of this one, oldest first."""
        found = {other for origin in memory.origins for other in self._memories[origin]}
        return sorted(found - {memory}, key=lambda other: other.serial)
