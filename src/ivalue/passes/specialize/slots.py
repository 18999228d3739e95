"""Follow the attributes of objects through a run, so that reading one costs nothing or one load."""

from __future__ import annotations

from ivalue.ir.nodes import Node
from ivalue.passes.specialize.assumptions import Assumptions
from ivalue.passes.specialize.residual import Residual
from ivalue.passes.specialize.terms import Term
from ivalue.types.model import ClassType

Slots = dict[tuple[Term, str], Term]


class Attributes:
    """`slots` holds what has been read or assigned on every path to the current node."""

    def __init__(self, residual: Residual, assumptions: Assumptions) -> None:
        self._residual, self._assumptions = residual, assumptions
        self.slots: Slots = {}
        self.assigned: list[str | None] = []
        """The name in each assignment so far; None where any attribute may have changed."""
        self._stale: set[tuple[ClassType | None, str | None]] = set()

    def get(self, node: Node, owner: Term) -> Term:
        name = node.attribute("name")
        found = self.slots.get((owner, name))
        if found is None and owner.entry is not None:
            changes = {(owner.type, name), (None, name), (None, None)}
            if self._stale.isdisjoint(changes):
                found = self._assumptions.attribute(owner.entry, name, node.output.type)
        if found is None:
            load = self._residual.copy(node, [self._residual.escaped(owner)])
            found = self.slots[owner, name] = self._residual.unknown(load.output)
        return found

    def assign(self, node: Node, owner: Term, assigned: Term) -> None:
        residual, name = self._residual, node.attribute("name")
        residual.effects.append(residual.copy(node, map(residual.escaped, (owner, assigned))))
        # Two terms may be one object, so this goes for every object of the class.
        self._stale.add((owner.type if isinstance(owner.type, ClassType) else None, name))
        self.assigned.append(name)
        self.drop({name})
        self.slots[owner, name] = assigned

    def forget_everything(self) -> None:
        """Allow for code that is not followed here, which may change any object or list."""
        self._stale.add((None, None))
        self.assigned.append(None)
        self.slots = {}
        self._residual.forget(self._residual.outside_lists)

    def drop(self, names: set[str | None]) -> None:
        self._residual.spend(len(self.slots) // 32)
        kept = {} if None in names else self.slots
        self.slots = {key: term for key, term in kept.items() if key[1] not in names}
