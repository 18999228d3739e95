"""What the walkers ask of our own classes, so that they need not know them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ivalue.errors import Attribute
from ivalue.values.tree.walker import Visit

Entries = Iterable[tuple[object, Any]]


class Node:
    """A box, a cell, an object or a Foreign."""

    __slots__ = ()

    def _tree_children(self) -> Entries | None:
        """Return what this holds, as a user would reach it."""
        raise NotImplementedError

    def _tree_contents(self) -> Entries | None:
        """Return all that this holds, also what a user does not see."""
        return self._tree_children()

    def _tree_copy(self, rebuilder: Any) -> Visit[Any]:
        """Return a copy whose parts have been through a `Rebuilder`."""
        raise NotImplementedError

    def _tree_stand_in(self, preparer: Any) -> Visit[Any]:
        """Return what pickles in the place of this, as made by a `Preparer`."""
        raise NotImplementedError


def attribute_entries(pairs: Iterable[tuple[Any, Any]]) -> Entries:
    return ((Attribute(name) if isinstance(name, str) else name, value) for name, value in pairs)
