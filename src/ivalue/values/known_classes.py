"""Tell from their classes alone that values are of a type just as they stand.

A yes spares a type check, a conversion or an inference its work on each item. A no says nothing.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from functools import lru_cache
from itertools import chain
from typing import Any

from ivalue.types import model
from ivalue.types.model import ClassType, DictType, ListType, OptionalType, TupleType, Type
from ivalue.types.relations import alternatives, erase
from ivalue.values.class_registry import find_by_class
from ivalue.values.leaves import ATOM_TYPES, FEW, common_types, own_type

_HEAVIEST = 32  # each item of a tuple is checked, though all may be one long list
_FAMILIES: dict[Type, set[Type]] = {
    model.SCALAR: {model.BOOL, model.INT, model.FLOAT, model.COMPLEX},
    model.ANY: {*ATOM_TYPES.values(), model.TENSOR},
}


class ClassCheck:
    """The check for one type. This base says no to everything."""

    is_flat = True
    """A value holds no list or dict, so the time to check it does not depend on the value."""

    def one(self, value: Any) -> bool:
        return False

    def all(self, values: Collection[Any]) -> bool:
        """Check many values a level at a time, and a list or dict that they share only once."""
        if len(values) > FEW or not self.is_flat:
            return self._many(values)
        for value in values:  # noqa: SIM110  (the built-in takes twice as long on a few)
            if not self.one(value):
                return False
        return True

    def _many(self, values: Collection[Any]) -> bool:
        return all(map(self.one, values))


class _Leaf(ClassCheck):
    def __init__(self, types: Collection[Type]) -> None:
        self._types = frozenset(types)

    def one(self, value: Any) -> bool:
        return own_type(value) in self._types

    def _many(self, values: Collection[Any]) -> bool:
        found = common_types(values)
        return found is not None and self._types.issuperset(found)


class _CustomClass(ClassCheck):
    def __init__(self, name: str) -> None:
        self._name = name

    def one(self, value: Any) -> bool:
        entry = find_by_class(type(value))
        return entry is not None and entry.form == "custom_class" and entry.name == self._name


class _Optional(ClassCheck):
    def __init__(self, item: ClassCheck) -> None:
        self._item, self.is_flat = item, item.is_flat

    def one(self, value: Any) -> bool:
        return value is None or self._item.one(value)

    def _many(self, values: Collection[Any]) -> bool:
        return self._item.all([value for value in values if value is not None])


class _Tuple(ClassCheck):
    def __init__(self, *items: ClassCheck) -> None:
        self._items, self.is_flat = items, all(item.is_flat for item in items)

    def one(self, value: Any) -> bool:
        if type(value) is not tuple or len(value) != len(self._items):
            return False
        for at, item in enumerate(self._items):  # noqa: SIM110
            if not item.one(value[at]):
                return False
        return True

    def _many(self, values: Collection[Any]) -> bool:
        return (
            set(map(type, values)) <= {tuple}
            and set(map(len, values)) <= {len(self._items)}
            and all(map(ClassCheck.all, self._items, zip(*values, strict=True)))
        )


class _List(ClassCheck):
    is_flat = False

    def __init__(self, item: ClassCheck) -> None:
        self._item = item

    def one(self, value: Any) -> bool:
        return type(value) is list and self._item.all(value)

    def _many(self, values: Collection[Any]) -> bool:
        return set(map(type, values)) <= {list} and self._item.all([*chain(*_distinct(values))])


class _Dict(ClassCheck):
    is_flat = False
    _CLASSES = frozenset({dict, OrderedDict})

    def __init__(self, key: ClassCheck, value: ClassCheck) -> None:
        self._key, self._value = key, value

    def one(self, value: Any) -> bool:
        is_dict = type(value) in self._CLASSES
        return is_dict and self._key.all(value) and self._value.all(value.values())

    def _many(self, values: Collection[Any]) -> bool:
        dicts = _distinct(values)
        return (
            self._CLASSES.issuperset(map(type, dicts))
            and self._key.all([*chain(*dicts)])
            and self._value.all([*chain(*map(dict.values, dicts))])
        )


def _distinct(values: Collection[Any]) -> Collection[Any]:
    return dict(zip(map(id, values), values, strict=True)).values()


@lru_cache(maxsize=4096)
def class_check(target: Type) -> ClassCheck:
    """Return the check for the values that converting to `target` would leave as they are."""
    if target.weight > _HEAVIEST:
        return ClassCheck()
    match target := erase(target):
        case OptionalType(item):
            return _Optional(class_check(item))
        case TupleType(items, name=None):
            return _Tuple(*map(class_check, items))
        case ListType(item):
            return _List(class_check(item))
        case DictType(key, value):
            return _Dict(class_check(key), class_check(value))
        case ClassType(name):
            return _CustomClass(name)
        case model.TypeVariable():
            return class_check(model.ANY)
    return _Leaf(_FAMILIES.get(target) or alternatives(target))
