"""Forms of boxes, cells, named tuples, enums, and objects with or without a registered class."""

from __future__ import annotations

import enum
from collections import defaultdict
from types import NoneType
from typing import Any

from ivalue.errors import Attribute, UnsupportedValueError, WireError, brief, describe
from ivalue.types.model import EnumType, Type
from ivalue.types.parsing import parse_type
from ivalue.values.box import IValue
from ivalue.values.cells import Cell, Group
from ivalue.values.class_registry import RegisteredClass, find_by_name, find_by_type_name, type_name
from ivalue.values.foreign import CONTENT_FIELDS, Foreign
from ivalue.values.identity_dict import DICTS
from ivalue.values.leaves import enum_type
from ivalue.values.objects import EnumValue, Object, make_named_tuple
from ivalue.values.tree.walker import SAME_PLACE
from ivalue.values.type_checks import TypeChecker, is_generator_stand_in
from ivalue.wire.expected_types import require_type
from ivalue.wire.forms.table import (
    OPTIONAL_DICT,
    OPTIONAL_STR,
    Parts,
    Receiver,
    attributes_of,
    builds,
    named_pairs,
    refusal,
    takes,
)
from ivalue.wire.forms.tensors import take_generator_stand_in


def take_type(described: Type) -> Parts:
    return Parts("type", [described.exact_str])


@builds("type", str)
def _type(receiver: Receiver, text: str) -> Type:
    return parse_type(text)


@takes(IValue)
def _take_box(box: IValue) -> Parts:
    return Parts("ivalue", [box.type, box.payload])


@builds("ivalue", Type, object)
def _box(receiver: Receiver, declared: Type, payload: Any) -> IValue:
    if declared.kind is None:
        raise WireError(f"no value has exactly the type {declared}")
    if TypeChecker not in receiver.shared:
        receiver.shared[TypeChecker] = TypeChecker(spend=receiver.budget.spend)
    require_type(receiver.shared[TypeChecker], payload, declared)
    return IValue.wrap(declared, payload)


@builds("cell", object, ...)
def _cell(receiver: Receiver, content: Any, numbers: list[Any]) -> Cell:
    if not {int}.issuperset(map(type, numbers)):
        raise WireError("expected the numbers of groups of aliases")
    groups = receiver.shared.setdefault(Group, defaultdict(Group))
    # As bytes, whose hashes a message cannot steer.
    return Cell.in_groups(content, [groups[number.to_bytes(9, signed=True)] for number in numbers])


def take_named_tuple(items: tuple[Any, ...], fields: tuple[str, ...]) -> Parts:
    attributes = zip(fields, items, strict=True)
    return Parts("named_tuple", [type_name(type(items))], attributes=attributes)


@builds("named_tuple", str, ...)
def _named_tuple(receiver: Receiver, name: str, rest: list[Any]) -> Any:
    items = named_pairs(rest)
    entry = find_by_type_name(name)
    if entry is not None and getattr(entry.cls, "_fields", None) == tuple(items):
        return entry.from_state(tuple(items.values()))
    return make_named_tuple(name, items, items.values())


def take_enum(member: enum.Enum) -> Parts:
    """Take apart a member of an enum that is not registered."""
    if isinstance(member, int | str):
        return Parts("value", [member.value])
    return _take_enum_value(EnumValue(enum_type(type(member)), member.name, member.value))


@takes(EnumValue)
def _take_enum_value(member: EnumValue) -> Parts:
    return Parts("enum", [member.type, member.name, member.value])


@builds("enum", EnumType, str, object)
def _enum(receiver: Receiver, declared: EnumType, name: str, value: Any) -> Any:
    entry = find_by_type_name(declared.name)
    if entry is not None and entry.form == "enum":
        return _member(receiver, entry.name, name, value)
    return EnumValue(declared, name, value)


def take_object(instance: Object) -> Parts:
    if any(instance._signatures()):
        raise UnsupportedValueError(
            f"{instance!r} cannot be sent, since it has methods and a message holds no code (send "
            "its file, its ivalue.state_dict or ivalue.to_plain of it, or pickle it)"
        )
    return Parts("object", [instance._class_type.name], attributes=attributes_of(instance))


@builds("object", str, ...)
def _object(receiver: Receiver, name: str, rest: list[Any]) -> Any:
    if (entry := find_by_name(name)) is not None and entry.form == "custom_class":
        raise WireError(f"expected the state of the custom class {name}, got bare attributes")
    return Object(name, named_pairs(rest))


def take_instance(instance: Any, entry: RegisteredClass) -> Parts:
    if entry.form == "custom_class" and entry.set_state is None:
        raise refusal(instance, ": it has no __getstate__ and __setstate__")
    state = entry.get_state(instance)
    if entry.form == "enum":
        return Parts("member", [entry.name, instance.name, state if type(state) is int else None])
    if entry.form == "dataclass":
        return Parts("dataclass", [entry.name], attributes=state.items())
    return Parts("instance", [entry.name], [(SAME_PLACE, state)])


def _registered(name: str, *forms: str) -> RegisteredClass:
    entry = find_by_name(name)
    if entry is None:
        raise WireError(
            f"the message holds an object of the class {brief(name)}, which is not registered "
            "here (see ivalue.register and ivalue.custom_class)"
        )
    if entry.form not in forms:
        raise WireError(f"{entry.name} is registered here as another sort of class: {entry.form}")
    return entry


@builds("dataclass", str, ...)
def _dataclass(receiver: Receiver, name: str, rest: list[Any]) -> Any:
    return _registered(name, "dataclass").from_state(named_pairs(rest))


@builds("instance", str, object)
def _instance(receiver: Receiver, name: str, state: Any) -> Any:
    receiver.spend_on(state)
    return _registered(name, "named_tuple", "custom_class").from_state(state)


@builds("member", str, OPTIONAL_STR, object)
def _member(receiver: Receiver, name: str, member: str | None, number: Any) -> Any:
    entry = _registered(name, "enum")
    if member in entry.cls.__members__:
        return entry.cls.__members__[member]
    if not issubclass(entry.cls, enum.Flag) or type(number) is not int:
        raise WireError(f"{entry.name} has no member {brief(member)}")
    return entry.from_state(number)


@takes(Foreign)
def _take_foreign(foreign: Foreign) -> Parts:
    if is_generator_stand_in(foreign):
        return take_generator_stand_in(foreign)
    content = [(Attribute(field), getattr(foreign, field)) for field in CONTENT_FIELDS]
    return Parts("foreign", [foreign.name, foreign.pickle_module, foreign.pickle_form], content)


@builds(
    "foreign",
    *(str, str, str),
    *((Foreign, NoneType), tuple, OPTIONAL_DICT, (list, NoneType), (*DICTS, NoneType), object),
)
def _foreign(receiver: Receiver, name: str, module: str, form: Any, *content: Any) -> Foreign:
    if form not in ("global", "call", "new"):
        raise WireError(f"expected the form of a foreign object, got {describe(form)}")
    foreign = Foreign(name, form=form, module=module)
    for field, value in zip(CONTENT_FIELDS, content, strict=True):
        setattr(foreign, field, value)
    return foreign
