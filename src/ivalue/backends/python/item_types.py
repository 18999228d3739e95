"""Remember the types of the lists and dicts whose items cannot tell them, such as empty ones.

Only code that may ask notes them. They stay plain containers, so the types are kept aside.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ivalue.errors import OperatorError
from ivalue.ir import primitives
from ivalue.ir.linking import Linker
from ivalue.ir.nodes import Node
from ivalue.types.model import ANY, DictType, ListType, TupleType, Type
from ivalue.types.relations import alternatives, erase, is_subtype, only_alternative
from ivalue.values.identity_dict import DICTS

_FEW = 16
_noted: dict[int, tuple[Any, Type]] = {}
_prune_at = _FEW


def _has_items(type: Type) -> bool:
    return isinstance(type, ListType | DictType) or any(map(_has_items, type.parts))


def tests_item_types(node: Node) -> bool:
    """Whether the result of a node may depend on the item type of a list or dict."""
    return node.kind == "prim::isinstance" and any(map(_has_items, node.attribute("types")))


def note_item_type(container: Any, type: Type) -> None:
    """Note the type of a container. It never changes, so the first note stands."""
    global _prune_at
    _noted.setdefault(id(container), (container, erase(type)))
    if len(_noted) > _prune_at:
        # Lists take no weak references, so look for those that only their entry holds.
        alone = _holders(([], type))
        for key, entry in list(_noted.items()):
            if _holders(entry) <= alone:
                _noted.pop(key, None)
        _prune_at = _FEW + 2 * len(_noted)


def _holders(entry: tuple[Any, Type]) -> int:
    return sys.getrefcount(entry[0])


def _may_be(value: Any, wanted: Type) -> bool:
    """Whether no note on `value`, or on what it holds, rules out that it is a `wanted`."""
    if wanted.kind is None and wanted.parts:
        return any(_may_be(value, member) for member in wanted.parts)
    if isinstance(wanted, TupleType) and isinstance(value, tuple):
        return all(map(_may_be, value, wanted.parts))
    if not isinstance(wanted, ListType | DictType) or not isinstance(value, (list, *DICTS)):
        return True
    if (entry := _noted.get(id(value))) is not None:
        return is_subtype(entry[1], wanted)
    if isinstance(value, list) != isinstance(wanted, ListType):
        return False
    if not value:
        raise OperatorError(
            f"cannot tell whether this empty {type(value).__name__} is a {wanted}: "
            "it came from outside the model's code, with no type for its items"
        )
    items = value if isinstance(value, list) else value.values()
    return all(_may_be(item, wanted.parts[-1]) for item in islice(items, 1))


def is_instance(value: Any, types: Sequence[Type], linker: Linker, declared: Type) -> bool:
    """Answer `prim::isinstance` from the value, its declared type and what has been noted of it."""
    if isinstance(value, (list, *DICTS)) and ANY not in alternatives(declared):
        family = ListType if isinstance(value, list) else DictType
        if found := only_alternative(declared, family):
            note_item_type(value, found)
    members = [member for type in types for member in alternatives(type)]
    return primitives.is_instance(value, [it for it in members if _may_be(value, it)], linker)
