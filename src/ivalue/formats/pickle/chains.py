"""Bound the chains of containers that Python frees by plain recursion, which a long one crashes.

They are bounded while they are built, since a pickle that fails later frees them too.
"""

from __future__ import annotations

from ivalue import limits
from ivalue.values.keys import KeyGuard


class Chains:
    """Knows, by their ids, which of these containers hold which."""

    def __init__(self, budget: KeyGuard) -> None:
        self._budget = budget
        self._held: set[int] = set()
        self._holders: dict[int, set[int]] = {}
        self._heights: dict[int, int] = {}
        self._unmeasured: list[tuple[int, list[int]]] = []

    def __contains__(self, held: int) -> bool:
        return held in self._held

    def link(self, holder: int, held: list[int]) -> None:
        """Note what `holder` now holds. Raise LimitError if that makes a chain too long."""
        self._held.update(held)
        self._unmeasured.append((holder, held))
        if len(self._held) >= limits.current().depth:  # fewer cannot form one
            for link in self._unmeasured:
                self._measure(*link)
            self._unmeasured.clear()

    def _measure(self, holder: int, held: list[int]) -> None:
        for each in held:
            self._holders.setdefault(each, set()).add(holder)
        height = 1 + max(self._heights.get(each, 0) for each in held)
        # Depth first through all that holds it, and not round a cycle.
        path, waiting = dict[int, None](), [iter((holder,))]
        while waiting:
            if (node := next(waiting[-1], None)) is None:
                waiting.pop()
                if path:
                    path.popitem()
            elif node not in path and self._heights.get(node, 0) < height + len(path):
                self._heights[node] = height + len(path)
                limits.current().check("depth", height + len(path), "the nesting of the value")
                self._budget.spend(len(holders := self._holders.get(node, ())))
                path[node] = None
                waiting.append(iter(holders))
