"""The instances of a model's classes, apart from what users may do with them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ivalue.runtime.code import ModelCode
from ivalue.runtime.definitions import ClassDefinition, FunctionDefinition
from ivalue.values.objects import Object

_NOT_FOR_USERS = ("__init__", "__getstate__", "__setstate__")


class Instance(Object):
    """An object of a class that a model defines."""

    __slots__ = ("_attributes", "_code", "_definition", "_trainable")
    _attributes: dict[str, Any]
    _code: ModelCode
    _definition: ClassDefinition
    _trainable: frozenset[str]
    """The attributes that required gradients when they were saved."""


def instances_in(found: Iterable[Any]) -> list[Instance]:
    return [each for each in found if isinstance(each, Instance)]


def methods_in(found: Iterable[Any]) -> list[FunctionDefinition]:
    """Return the methods that a user can call on the objects among `found`."""
    classes = dict.fromkeys(each._definition for each in instances_in(found))
    return [
        method
        for definition in classes
        for name, method in definition.methods.items()
        if name not in _NOT_FOR_USERS
    ]
