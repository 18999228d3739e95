"""The last step of a pickle: bound its nesting, and leave no stand-in in the value."""

from __future__ import annotations

import gc
from typing import Any

from ivalue import limits
from ivalue.files.storages import StoredData
from ivalue.files.unpickling.builder import Builder
from ivalue.values.foreign import MODULE_TABLES, Foreign, attributes_of, is_module

_STEPS_PER_ATTRIBUTE = 4  # less than the bytes of an attribute earn


def settle(value: Any, builder: Builder) -> Any:
    """Return the finished value, and note the names of the foreign objects in it."""
    for made, _, required in list(builder.unfinished.values()):
        if required:
            builder.build(made, {})
    if not _survey(value, builder):
        return value
    from ivalue.files.unpickling.mending import mend

    return mend(value, builder)


def _survey(value: Any, builder: Builder) -> bool:
    """Go through the value a level at a time, and return whether it holds a stand-in.

    The garbage collector lists the children of a whole level in one call. Every load pays for
    this pass, and the walker would cost as much again as the pickle did.
    """
    holders, replaced = builder.holders | {StoredData}, builder.replaced
    seen: set[int] = set()
    found, has_stand_ins = [value, *builder.hidden], False
    for _ in range(limits.current().depth + 2):
        level = {id(node): node for node in found if type(node) in holders}
        for known in seen.intersection(level):
            del level[known]
        if not level:
            return has_stand_ins
        seen.update(level)
        stale = replaced.keys() & level.keys()
        for identity in stale:
            level[identity] = [replaced[identity][1]]
        classes = set(map(type, level.values()))
        has_stand_ins = has_stand_ins or bool(stale) or StoredData in classes
        if Foreign in classes:
            _note_foreign(level.values(), builder)
        found = gc.get_referents(*level.values())
    raise limits.current().exceeded("depth", "the nesting of the value")


def _note_foreign(nodes: Any, builder: Builder) -> None:
    for node in nodes:
        # A set of arrays is a Foreign only for want of a hash.
        if type(node) is Foreign and node.name not in ("builtins.set", "builtins.frozenset"):
            builder.reading.foreign_names[node.name] = None
            builder.budget.spend(_STEPS_PER_ATTRIBUTE * _count_attributes(node))


def _count_attributes(foreign: Foreign) -> int:
    """Walks list these anew for each object, even where many objects share their tables."""
    attributes = attributes_of(foreign)
    count = len(attributes)
    if is_module(attributes):
        count += sum(len(attributes[table]) for table in MODULE_TABLES)
    return count
