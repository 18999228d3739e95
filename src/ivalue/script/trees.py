"""Keep a module and all that it holds ready to run."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from ivalue.errors import MissingOperatorError
from ivalue.script import restoring, weights
from ivalue.values.registry import find_by_name

if TYPE_CHECKING:
    from ivalue.script.module import ScriptObject


class Tree:
    """Shared by the objects under one root, so that a call on any of them prepares them all."""

    def __init__(self, root: ScriptObject) -> None:
        self._root = weakref.ref(root)
        self.epoch = -1
        """The epoch of the runtime that the tree is ready for."""
        self.awaited: set[str] = set()
        """The custom classes of which it holds instances that could not be made."""
        self.obstacle: MissingOperatorError | None = None
        """Why some object's `__setstate__` could not run."""

    def root(self, member: ScriptObject) -> ScriptObject:
        root = self._root()
        return member if root is None else root

    def prepare(self, member: ScriptObject) -> None:
        """Finish what loading had to leave, and make writable what calls may write."""
        runtime = member._code.runtime
        is_complete = self.obstacle is None and not any(map(find_by_name, self.awaited))
        if is_complete and self.epoch == runtime.epoch:
            return
        with runtime.lock:
            found = self._completed(member)
            written = weights.with_aliases(weights.held_in(found, runtime.written), found)
            if any(map(weights.is_frozen, written)):
                weights.replace(found, weights.copies_of(written))
            self.epoch = runtime.epoch

    def _completed(self, member: ScriptObject) -> list[Any]:
        code = member._code
        roots = [self.root(member), member, code.constants]
        found = weights.contents(roots)
        if instances := restoring.revived(found):
            weights.replace(found, instances)
            code.constants[:] = weights.Substitution(instances).run(code.constants)
            code.runtime.start_over()
        self.obstacle = None
        unrestored = list(filter(restoring.is_unrestored, self.adopt(found)))
        for target in reversed(unrestored):
            self.obstacle = restoring.restore(target) or self.obstacle
        if instances or unrestored:
            found = weights.contents(roots)
        self.awaited = {value.name for value in found if restoring.is_absent_instance(value)}
        return found

    def adopt(self, found: list[Any]) -> list[ScriptObject]:
        """Make the objects among `found` members of this tree, and return them."""
        from ivalue.script.module import ScriptObject

        members = [value for value in found if isinstance(value, ScriptObject)]
        for each in members:
            object.__setattr__(each, "_tree", self)
        return members
