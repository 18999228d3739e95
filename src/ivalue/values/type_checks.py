"""The one answer to "is this value of this type?", as the value stands.

`conversion` answers another question: what the value would be as that type. Both start with
`known_classes`, which can only say yes, from classes alone and without a walk.
"""

from __future__ import annotations

import re
import types
import typing
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from ivalue.errors import Attribute, ConversionError, describe
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.model import (
    DictType,
    ListType,
    OptionalType,
    TensorType,
    TupleType,
    Type,
    UnionType,
)
from ivalue.types.relations import alternatives, erase, is_subtype
from ivalue.types.sizes import match_sizes
from ivalue.values.class_registry import find_by_class, registered_count
from ivalue.values.conversion import convert
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import CONTAINERS, DICTS
from ivalue.values.known_classes import ClassCheck, class_check
from ivalue.values.leaves import classify
from ivalue.values.objects import Box
from ivalue.values.tree.tuples import fields_of
from ivalue.values.tree.walker import SAME_PLACE, Visit, Walker
from ivalue.values.type_hints import to_type

TORCH_GENERATOR = "torch._C.Generator"
Implements = Callable[[Any, model.InterfaceType], bool]

# These annotations have a list type, but Python lets a tuple stand for them.
_TAKES_TUPLES = re.compile(r"\.\.\.\]|Sequence|Size")


class Mismatch(NamedTuple):
    """The part of a value that is not of the type wanted there."""

    value: Any
    wanted: Type | str
    path: tuple[object, ...] = ()

    def __str__(self) -> str:
        if isinstance(self.wanted, TensorType) and is_tensor(self.value):
            got = TensorType(dtype_of(self.value), tuple(self.value.shape))
            return f"expected {self.wanted.schema_str}, got {got.schema_str}"
        return f"expected {self.wanted}, got {describe(self.value)}"


_Pair = tuple[Any, Type, bool]
"""A value, a type, and whether a tuple will do for a list."""
_Result = Visit[Mismatch | None]


def _converts_to_itself(value: Any, wanted: Type) -> bool:
    return convert(value, wanted) is value


class TypeChecker(Walker[Mismatch | None]):
    """Walks pairs of a value and a type.

    With `details`, the dtypes and shapes of tensor types count, and so do the annotations of a
    dataclass. `spend` is told of the steps taken. `implements` decides about interfaces.
    """

    def __init__(
        self,
        *,
        details: bool = False,
        spend: Callable[[int], None] = lambda steps: None,
        implements: Implements = _converts_to_itself,
    ) -> None:
        super().__init__()
        self._details, self._spend, self._implements = details, spend, implements

    def mismatch(self, value: Any, wanted: Type) -> Mismatch | None:
        """Return the first place where `value` is not a `wanted`, or None if it is one."""
        return self.run((value, wanted if self._details else erase(wanted), False))

    def identity(self, node: _Pair) -> Hashable:
        return id(node[0]), node[1], node[2]

    def visit(self, node: _Pair) -> _Result:
        value, wanted, takes_tuples = node
        self._spend(len(wanted.parts))
        if wanted in (model.ANY, model.OPAQUE) or isinstance(wanted, model.TypeVariable):
            return None
        if isinstance(value, Box):
            return (yield from self._boxed(node))
        if isinstance(wanted, OptionalType | UnionType):
            closest = Mismatch(value, wanted)
            for member in alternatives(wanted):
                if (found := (yield SAME_PLACE, (value, member, takes_tuples))) is None:
                    return None
                is_closer = found.path or (isinstance(member, TensorType) and is_tensor(value))
                closest = found if is_closer else closest
            return closest
        if isinstance(wanted, ListType):
            if isinstance(value, list) or (takes_tuples and isinstance(value, tuple)):
                return (yield from self._alike(range(len(value)), value, wanted.item, takes_tuples))
        elif isinstance(wanted, DictType) and isinstance(value, DICTS):
            found = yield from self._alike(value, value, wanted.key, takes_tuples)
            return found or (
                yield from self._alike(value, value.values(), wanted.value, takes_tuples)
            )
        elif isinstance(wanted, TupleType) and isinstance(value, tuple):
            if len(value) == len(wanted.items) and wanted.fields in (None, fields_of(value)):
                return (yield from self._each(range(len(value)), value, wanted.items, takes_tuples))
        elif _is_leaf_of(value, wanted, self._implements):
            has_fields = self._details and isinstance(wanted, model.ClassType)
            return (yield from self._fields(value)) if has_fields else None
        return Mismatch(value, wanted)

    def _boxed(self, node: _Pair) -> _Result:
        """The payload of a box decides, but an empty one proves nothing."""
        box, wanted, takes_tuples = node
        is_declared = is_subtype(box._type, erase(wanted))
        if is_declared and not self._details:
            return None
        found = yield SAME_PLACE, (box._payload, wanted, takes_tuples)
        is_empty = isinstance(box._payload, (list, *DICTS)) and not box._payload
        is_vague = is_declared or model.ANY in (*box._type.parts, *wanted.parts)
        return Mismatch(box, wanted) if is_empty and not is_vague else found

    def _fields(self, instance: Any) -> _Result:
        cls: type = type(instance)
        for field in _declared_fields(cls, registered_count()):
            value = getattr(instance, field.name, field.default)
            is_default = type(value) is type(field.default) and (
                value is field.default or (type(value) in (int, str) and value == field.default)
            )
            if is_default or (field.cls is not None and isinstance(value, field.cls)):
                continue
            step = Attribute(field.name)
            if field.type is None:
                return Mismatch(value, field.cls.__name__, (step,))
            if (found := (yield step, (value, field.type, field.takes_tuples))) is not None:
                return found._replace(path=(step, *found.path))
        return None

    def _alike(self, keys: Iterable[Any], items: Any, wanted: Type, takes_tuples: bool) -> _Result:
        if wanted is model.ANY:
            return None
        if _classes_decide(wanted) and (fit := class_check(wanted)).is_flat:
            self._spend(len(items) * min(wanted.weight, 32) // 8)
            if fit.all(items):
                return None
        return (yield from self._each(keys, items, repeat(wanted), takes_tuples))

    def _each(
        self, keys: Iterable[Any], items: Any, types: Iterable[Type], takes_tuples: bool
    ) -> _Result:
        self._spend(len(items))
        for key, item, wanted in zip(keys, items, types, strict=False):
            if (found := (yield key, (item, wanted, takes_tuples))) is not None:
                return found._replace(path=(key, *found.path))
        return None


def is_of_type(value: Any, wanted: Type, implements: Implements = _converts_to_itself) -> bool:
    """Whether `value` is a `wanted`. An empty container is of every item type."""
    known, leaves, has_parts = _plan(wanted)
    if known(value):
        return True
    if isinstance(value, Box) or (has_parts and isinstance(value, CONTAINERS)):
        return TypeChecker(implements=implements).mismatch(value, wanted) is None
    for leaf in leaves:  # noqa: SIM110  (the built-in takes twice as long on a few)
        if _is_leaf_of(value, leaf, implements):
            return True
    return False


@lru_cache(maxsize=4096)
def _plan(wanted: Type) -> tuple[Callable[[Any], bool], tuple[Type, ...], bool]:
    """Return the check by class, the alternatives of a type, and whether any is a container."""
    members = alternatives(erase(wanted))
    known = class_check(wanted) if _classes_decide(wanted) else ClassCheck()
    has_parts = any(isinstance(member, ListType | DictType | TupleType) for member in members)
    return known.one, members, has_parts


@lru_cache(maxsize=4096)
def _classes_decide(wanted: Type) -> bool:
    """Whether a yes from `class_check` holds: it knows no details, and lets a bool be a Scalar."""
    if wanted is model.SCALAR or isinstance(wanted, model.ClassType):
        return False
    is_detailed = isinstance(wanted, TensorType) and wanted is not model.TENSOR
    return not is_detailed and all(map(_classes_decide, wanted.parts))


class _Field(NamedTuple):
    name: str
    type: Type | None
    cls: Any
    """A class whose instances need no closer look, if the annotation is one."""
    default: Any
    takes_tuples: bool


@lru_cache(maxsize=256)
def _declared_fields(cls: type, registered: int) -> list[_Field]:
    """Return the fields whose annotations can be checked. `registered` only keys the cache."""
    if (entry := find_by_class(cls)) is None or entry.form != "dataclass":
        return []
    import dataclasses

    try:
        hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    except NameError as error:
        raise ConversionError(f"the fields of {entry.name} cannot be checked: {error}") from None
    fields = []
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        try:
            declared = to_type(hint)
        except ConversionError:
            declared = None
        is_opaque = declared is None or declared is model.SCALAR_TYPE
        plain = typing.get_origin(hint) or hint
        is_class = is_opaque and isinstance(plain, type) and plain is not types.UnionType
        if declared is not None or is_class:
            takes_tuples = bool(_TAKES_TUPLES.search(repr(hint)))
            fields.append(
                _Field(
                    field.name, declared, plain if is_class else None, field.default, takes_tuples
                )
            )
    return fields


def is_generator_stand_in(value: object) -> bool:
    """Whether this is what files and messages give for a torch.Generator, without torch."""
    if not isinstance(value, Foreign) or value.name != TORCH_GENERATOR:
        return False
    has_device = value.pickle_form == "call" and list(map(type, value.args)) == [Device]
    match value.state:
        case (int(), int() | None, _):  # the seed, the offset and a tensor
            return has_device
    return False


def _has_details(tensor: Any, wanted: TensorType) -> bool:
    """Strides, devices and gradient flags do not count: they may change on the way."""
    if wanted.dtype not in (None, dtype_of(tensor)):
        return False
    return wanted.shape is None or match_sizes(wanted.shape, tensor.shape, {})


def _is_leaf_of(value: Any, wanted: Type, implements: Implements) -> bool:
    if isinstance(wanted, TensorType):
        return is_tensor(value) and (wanted is model.TENSOR or _has_details(value, wanted))
    if wanted in (model.ANY, model.OPAQUE) or isinstance(wanted, model.TypeVariable):
        return True
    if wanted in (model.ANY_LIST, model.ANY_TUPLE):
        return isinstance(value, list if wanted is model.ANY_LIST else tuple)
    if wanted is model.GENERATOR and is_generator_stand_in(value):
        return True
    try:
        if isinstance(wanted, model.InterfaceType):
            return implements(value, wanted)
        if isinstance(wanted, model.EnumType):
            return _converts_to_itself(value, wanted)
        typed = classify(value)
    except ConversionError:
        return False
    return typed is not None and is_subtype(typed[0], erase(wanted))
