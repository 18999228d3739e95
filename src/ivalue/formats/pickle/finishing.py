"""The last step of a pickle: bound its nesting, and leave no stand-in in the value."""

from __future__ import annotations

import gc
from typing import Any

from ivalue import limits
from ivalue.formats.pickle.builder import Builder
from ivalue.formats.storages import StoredData
from ivalue.values.foreign import MODULE_TABLES, Foreign, attributes_of, is_module
from ivalue.values.tree.walker import SAME_PLACE, Visit, Walker

_STEPS_PER_ATTRIBUTE = 4  # fewer than the budget allows for its bytes
_USUAL_TUPLE_LEVELS = 3


def finish(value: Any, builder: Builder) -> Any:
    """Return the finished value, and note the names of the foreign objects in it."""
    for made, _, required in list(builder.unfinished.values()):
        if required:
            builder.build(made, {})
    if not _scan(value, builder):
        return value
    from ivalue.formats.pickle.placeholders import replace_placeholders

    return replace_placeholders(value, builder)


def _scan(value: Any, builder: Builder) -> bool:
    """Go through the value a level at a time, and return whether it holds a stand-in.

    The garbage collector lists the children of a whole level in one call. Every load pays for
    this pass, and the walker would cost as much again as the pickle did.
    """
    holders, replaced = builder.holders | {StoredData}, builder.replaced
    seen: set[int] = set()
    found, has_stand_ins, tuples = [value, *builder.hidden], False, list[Any]()
    for _ in range(limits.current().depth + 2):
        level = {id(node): node for node in found if type(node) in holders}
        for known in seen.intersection(level):
            del level[known]
        if not level:
            _check_tuples(tuples)
            return has_stand_ins
        seen.update(level)
        stale = replaced.keys() & level.keys()
        for identity in stale:
            level[identity] = [replaced[identity][1]]
        classes = set(map(type, level.values()))
        has_stand_ins = has_stand_ins or bool(stale) or StoredData in classes
        if Foreign in classes:
            _note_foreign(level.values(), builder)
        if any(issubclass(cls, tuple) for cls in classes):
            tuples += filter(tuple.__instancecheck__, level.values())
        found = gc.get_referents(*level.values())
    raise limits.current().exceeded("depth", "the nesting of the value")


def _check_tuples(tuples: list[Any]) -> None:
    """Bound the longest way through tuples, where the scan knows only the shortest to each.

    A chain whose links are also listed is shallow to every walk, and other containers may form
    one. But Python hashes a tuple by plain recursion, which a long chain would crash.
    """
    if len(tuples) <= limits.current().depth:
        return
    for _ in range(_USUAL_TUPLE_LEVELS):
        held = filter(tuple.__instancecheck__, gc.get_referents(*tuples))
        tuples = list({id(each): each for each in held}.values())
    levels = _TupleLevels()
    for each in tuples:
        count = _USUAL_TUPLE_LEVELS + levels.run(each)
        limits.current().check("depth", count, "the nesting of tuples")


class _TupleLevels(Walker[int]):
    """Counts the levels of tuples below a tuple."""

    def visit(self, node: Any) -> Visit[int]:
        count = 0
        for item in filter(tuple.__instancecheck__, node):
            count = max(count, 1 + (yield SAME_PLACE, item))
        return count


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
