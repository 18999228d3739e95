"""Remember the types of empty lists and dicts, which their items cannot tell.

Only code that may ask notes them. They stay plain containers, so the types are kept aside.
"""

from __future__ import annotations

import sys
from typing import Any

from ivalue.ir.nodes import Node
from ivalue.types.model import DictType, ListType, Type
from ivalue.types.relations import erase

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


def noted_type(container: Any) -> Type | None:
    """Return the type of a container that is empty, if it has been noted."""
    entry = _noted.get(id(container))
    return None if entry is None or container else entry[1]
