"""What attributes and the items of containers hold at the current point of a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.nodes import Value
from ivalue.passes.specialize.terms import UNKNOWN, Content, Term
from ivalue.types.model import ANY, ListType, Type

Cell = tuple[Term, Any]
"""An object and the name of an attribute, or a container and a key."""
KEYS = object()
"""The key of the cell that holds a container's keys."""


def without_negations(condition: Value) -> tuple[Value | None, bool]:
    """Return the bool under any `not`s, and whether the condition equals it or is its opposite.

    For a constant condition, return None and its value.
    """
    is_same = True
    while condition.node.kind == "aten::__not__":
        condition, is_same = condition.node.input(0), not is_same
    if is_constant(condition):
        return None, constant_value(condition) is is_same
    return condition, is_same


class Store:
    def __init__(self) -> None:
        self.terms: dict[Cell, Term] = {}
        self.facts: dict[Value, bool] = {}
        """The conditions that are known here, because of the branches that lead here."""
        self.replaced: dict[Cell, Term | None] = {}
        """What the cells that the current block has changed held before it."""

    def set(self, cell: Cell, term: Term) -> None:
        if (old := self.terms.get(cell)) is not term:
            self.replaced.setdefault(cell, old)
            self.terms[cell] = term

    @contextmanager
    def trying(self, facts: Mapping[Value, bool]) -> Iterator[None]:
        """Add some facts. Afterwards take them back, with every change to a cell."""
        outer = self.facts, self.replaced
        self.facts, self.replaced = {**self.facts, **facts}, {}
        try:
            yield
        finally:
            self.terms.update((cell, old) for cell, old in self.replaced.items() if old)
            self.facts, self.replaced = outer

    def truth(self, condition: Term) -> bool | None:
        """Return what a condition is known to be here."""
        if condition.value is None:
            return bool(condition.constant)
        base, is_same = without_negations(condition.value)
        known = True if base is None else self.facts.get(base)
        return None if known is None else known is is_same

    def resolved(self, term: Term) -> Term:
        """Return a choice without the options that the facts rule out."""
        if not isinstance(term, Choice):
            return term
        options = [it for it in term.options if self.truth(it[0]) is not False]
        options = [it for it in options if self.truth(it[0])] or options or term.options
        return term if len(options) == len(term.options) else term.among(options)


class Container(Term):
    """A list or dict. While its content is known, its items are cells of the store."""

    __slots__ = ("_store", "is_copied", "item_type")
    content: Content

    def __init__(self, type: Type, value: Value, content: Content, store: Store) -> None:
        super().__init__(type, value, content=content, is_some=True)
        self._store = store
        self.is_copied = False
        """A branch or loop passed it on item by item, so a change would not reach its alias."""
        self.item_type: Type | None = None
        """What all the tensors that were ever in a list have in common, if there were any."""

    @property
    def entries(self) -> dict[Any, Term] | None:
        if not self.content.is_known:
            return None
        terms = self._store.terms
        return {key: terms[self, key] for key in terms[self, KEYS].constant}

    @property
    def items(self) -> list[Term] | None:
        entries = self.entries if isinstance(self.type, ListType) else None
        return None if entries is None else list(entries.values())

    def stand_in(self) -> Any:
        held = self.items if isinstance(self.type, ListType) else self.entries
        return UNKNOWN if held is None else held

    def fill(self, entries: Mapping[Any, Term]) -> None:
        known = self._store.terms.get((self, KEYS))
        if known is None or known.constant != tuple(entries):
            self._store.set((self, KEYS), Term(ANY, constant=tuple(entries)))
        for key, term in entries.items():
            self._store.set((self, key), term)


class Choice(Term):
    """One of several values that differ in rank, dtype, length or class.

    Each option has a flag, and in any run just one of those is true.
    """

    __slots__ = ("options",)

    def __init__(self, value: Value, content: Content, options: list[tuple[Term, Term]]) -> None:
        super().__init__(value.type, value, content=content)
        self.options = options

    def among(self, options: list[tuple[Term, Term]]) -> Term:
        assert self.value is not None and self.content is not None
        return options[0][1] if len(options) == 1 else Choice(self.value, self.content, options)
