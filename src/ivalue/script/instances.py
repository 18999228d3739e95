"""Pick out the instances of an archive's classes, for the modules that `ScriptObject` builds on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from ivalue.script.definitions import FunctionDefinition
from ivalue.values.objects import Object

if TYPE_CHECKING:
    from ivalue.script.module import ScriptObject

_NOT_FOR_USERS = ("__init__", "__getstate__", "__setstate__")


class Instance(Object):
    """The base of `ScriptObject`, and of nothing else."""

    __slots__ = ("_attributes",)
    _attributes: dict[str, Any]


def instances_in(found: Iterable[Any]) -> list[ScriptObject]:
    return cast("list[ScriptObject]", [each for each in found if isinstance(each, Instance)])


def methods_in(found: Iterable[Any]) -> list[FunctionDefinition]:
    """Return the methods that a user can call on the objects among `found`."""
    classes = dict.fromkeys(each._definition for each in instances_in(found))
    return [
        method
        for definition in classes
        for name, method in definition.methods.items()
        if name not in _NOT_FOR_USERS
    ]
