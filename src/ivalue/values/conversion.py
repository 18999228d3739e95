"""Convert Python values to a given type.

Each type gets its converter once. A converter returns the value itself wherever that fits as it
is, never copies a tensor, and loses nothing: 1.5 is not an int, and neither 2 nor None is a bool.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from ivalue import limits
from ivalue.errors import ConversionError, describe
from ivalue.tensors.dlpack import transient_array
from ivalue.types import model
from ivalue.types.kinds import Kind
from ivalue.types.model import (
    DictType,
    EnumType,
    FutureType,
    InterfaceType,
    ListType,
    OptionalType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    UnionType,
)
from ivalue.types.relations import erase, has_variables, is_subtype
from ivalue.values.class_registry import find_by_class, find_by_type_name
from ivalue.values.identity_dict import DICTS
from ivalue.values.inference import Inference, dict_like, infer
from ivalue.values.known_classes import ClassCheck, class_check
from ivalue.values.leaf_conversion import (
    BY_KIND,
    REFUSED,
    Convert,
    Memo,
    is_dense,
    to_scalar,
    to_tensor,
    to_tensor_or_wrapped,
)
from ivalue.values.leaves import classify, enum_type, own_type, python_number
from ivalue.values.objects import Box, Object, make_named_tuple
from ivalue.values.tree.tuples import fields_of, tuple_like

_BYTES_OF_AN_ITEM = 40
_SEQUENCES = (Kind.LIST, Kind.TUPLE)
_REPEATABLE: dict[Type, type] = {model.INT: int, model.FLOAT: float}


def convert(value: Any, target: Type, *, numbers_as_tensors: bool = False) -> Any:
    """Return the payload that `value` has as a `target`, or raise ConversionError with the path."""
    return (
        value
        if class_check(target).one(value)
        else _converter(target, numbers_as_tensors)(value, {})
    )


def converter(target: Type, *, numbers_as_tensors: bool = False) -> Callable[[Any], Any]:
    """Return `convert` with its type decided."""
    fits, inner = class_check(target).one, _converter(target, numbers_as_tensors)
    return lambda value: value if fits(value) else inner(value, {})


def typed(value: Any, declared: Type, numbers_as_tensors: bool) -> tuple[Type, Any]:
    """Return the type and the payload that `value` has as a `declared`."""
    payload = convert(value, declared, numbers_as_tensors=numbers_as_tensors)
    is_kept = declared.kind is None and isinstance(value, Box) and payload is value._payload
    if is_kept and (has_variables(declared) or value._type.is_subtype_of(declared)):
        return value._type, payload
    return _fixed_type(declared) or type_of_converted(payload, declared), payload


@lru_cache(maxsize=4096)
def _fixed_type(declared: Type) -> Type | None:
    """Return the type that every value of `declared` has, if there is one."""
    if declared.kind is None or has_variables(declared):
        return None
    return model.INT if declared.kind is Kind.INT else erase(declared)


def type_of_converted(payload: Any, declared: Type) -> Type:
    """Return the type of the IValue that holds `payload`, once converted to `declared`."""
    if (fixed := _fixed_type(declared)) is not None:
        return fixed
    if isinstance(declared, OptionalType) and payload is not None:
        return type_of_converted(payload, declared.item)
    if isinstance(declared, UnionType) and own_type(payload) is None:
        member, _ = _choose_member(declared, payload, {})
        return type_of_converted(payload, member)
    return own_type(payload) or infer(payload)[0]


def _mismatch(target: Type, value: Any) -> ConversionError:
    return ConversionError(f"expected {target}, got {describe(value)}")


def _inference(memo: Memo) -> Inference:
    """Return the one walk that serves every Any and union of a conversion."""
    inference: Inference = memo.get(Inference) or memo.setdefault(Inference, Inference(None))
    return inference


def _to_any(value: Any, memo: Memo) -> Any:
    return value if own_type(value) is not None else _inference(memo).run(value)[1]


@lru_cache(maxsize=4096)
def _converter(target: Type, numbers_as_tensors: bool) -> Convert:
    if target is model.ANY or isinstance(target, TypeVariable):
        return _to_any
    attempt = _attempt_for(target, numbers_as_tensors)
    is_nested = target.depth > 1 and not isinstance(target, OptionalType)
    holds_any = model.ANY in target.parts

    def checked(value: Any, memo: Memo) -> Any:
        if isinstance(value, Box):
            if holds_any and value._type is target:  # its items may be opaque
                return value._payload
            value = value._payload
        if is_nested and (known := memo.get((id(value), target))) is not None:
            return known[0]
        payload = attempt(value, memo)
        if payload is REFUSED:
            raise _mismatch(target, value)
        if is_nested:
            memo[id(value), target] = payload, value
        return payload

    return checked


def _attempt_for(target: Type, numbers_as_tensors: bool) -> Convert:
    """Return a function that converts, or gives `REFUSED` if the value as a whole is unfit."""
    parts = [_converter(part, numbers_as_tensors) for part in target.parts]
    match target:
        case TensorType():
            return to_tensor_or_wrapped if numbers_as_tensors else to_tensor
        case OptionalType():
            return _optional_attempt(target, numbers_as_tensors)
        case UnionType():
            return lambda value, memo: _choose_member(target, value, memo)[1]
        case ListType():
            return _list_attempt(target, parts[0])
        case TupleType():
            return _tuple_attempt(target, parts)
        case DictType():
            return _dict_attempt(target, *parts)
    if target is model.SCALAR:
        return to_scalar
    if target is model.OPAQUE:
        return lambda value, memo: value
    if target.kind in BY_KIND:
        return BY_KIND[target.kind]
    return lambda value, memo: _to_named_type(value, target, memo)


def _to_named_type(value: Any, target: Type, memo: Memo) -> Any:
    """Convert to a type that takes only what is of that type already."""
    if target in (model.ANY_LIST, model.ANY_TUPLE):
        fits = isinstance(value, list if target is model.ANY_LIST else tuple)
        return _to_any(value, memo) if fits else REFUSED
    if isinstance(target, EnumType) and hasattr(type(value), "__members__"):
        return value if enum_type(type(value)).name == target.name else REFUSED
    found, payload = classify(value) or (model.OPAQUE, value)
    if isinstance(target, InterfaceType):
        entry = find_by_class(type(value))
        methods = value._signatures() if isinstance(value, Object) else entry and entry.signatures
        fits = is_subtype(found, target, lambda _: methods or ())
    elif isinstance(target, EnumType):
        fits = isinstance(found, EnumType) and found.name == target.name
    else:
        fits = is_subtype(found, target) or type(found) is type(target) is FutureType
    return payload if fits else REFUSED


def _optional_attempt(target: OptionalType, numbers_as_tensors: bool) -> Convert:
    inner = _converter(target.item, numbers_as_tensors)

    def attempt(value: Any, memo: Memo) -> Any:
        try:
            return None if value is None else inner(value, memo)
        except ConversionError as error:
            if error.path or target.item.kind is Kind.DEVICE:
                raise
            return REFUSED

    return attempt


def _choose_member(target: UnionType, value: Any, memo: Memo) -> tuple[Type, Any]:
    """Pick the member that the value is by inference, or else a container that it converts to."""
    found, payload = _inference(memo).infer(value)
    for member in target.members:
        if found.is_subtype_of(member):
            return member, payload
    # A list may stand for a tuple and a tuple for a list, but a member of its own kind comes first.
    kinds = _SEQUENCES if found.kind in _SEQUENCES else (found.kind,)
    for member in sorted(target.members, key=lambda member: member.kind is not found.kind):
        if (member.parts and member.kind in kinds) or isinstance(member, InterfaceType):
            try:
                return member, _converter(member, False)(value, memo)
            except ConversionError:
                continue
    return target, REFUSED


def _each(
    keys: Iterable[Any], items: Iterable[Any], converters: Iterable[Convert], memo: Memo
) -> list[Any] | None:
    """Return the converted items, or None if every one stayed itself."""
    payloads, changed = [], False
    for key, item, convert_item in zip(keys, items, converters, strict=False):
        try:
            payload = convert_item(item, memo)
        except ConversionError as error:
            raise error.at(key) from None
        payloads.append(payload)
        changed |= payload is not item
    return payloads if changed else None


def _flat_check(target: Type) -> ClassCheck:
    """Below the top, a check of nested lists would be repeated for each holder of a shared one."""
    return fit if (fit := class_check(target)).is_flat else ClassCheck()


def _as_list(numbers: Any, stored_bytes: int) -> list[Any]:
    size = len(numbers) * _BYTES_OF_AN_ITEM
    limits.current().check_inflation(stored_bytes, size, "a list of numbers")
    return list(numbers)


def _list_attempt(target: ListType, convert_item: Convert) -> Convert:
    item = erase(target.item)
    holds_numbers = item in (model.INT, model.FLOAT, model.COMPLEX, model.BOOL, model.SCALAR)
    repeated = None if target.size is None else _REPEATABLE.get(item)
    all_fit = _flat_check(item).all

    def attempt(value: Any, memo: Memo) -> Any:
        if isinstance(value, tuple | set | frozenset):
            value = list(value)
        elif isinstance(value, range):
            value = _as_list(value[: sys.maxsize], stored_bytes=0)
        elif holds_numbers and not isinstance(value, list) and is_dense(value) and value.ndim == 1:
            array = transient_array(value)
            value = _as_list(array, stored_bytes=abs(array.strides[0]) * len(array))
        elif not isinstance(value, list):
            if repeated is None or type(python_number(value)) is not repeated:
                return REFUSED
            return [convert_item(value, memo)] * (target.size or 0)
        if all_fit(value):
            return value
        if item is model.TENSOR:  # None is an undefined tensor only on its own
            for at, tensor in enumerate(value):
                if tensor is None:
                    raise _mismatch(item, None).at(at)
        return _each(range(len(value)), value, [convert_item] * len(value), memo) or value

    return attempt


def _tuple_attempt(target: TupleType, parts: list[Convert]) -> Convert:
    def attempt(value: Any, memo: Memo) -> Any:
        if not isinstance(value, tuple | list) or len(value) != len(parts):
            return REFUSED
        fields = fields_of(value) if isinstance(value, tuple) else None
        if target.fields is not None and fields not in (None, target.fields):
            return REFUSED
        items = _each(range(len(value)), value, parts, memo)
        if target.name is not None and target.fields and fields is None:
            entry = find_by_type_name(target.name)
            if entry is not None and getattr(entry.cls, "_fields", None) == target.fields:
                return entry.from_state(items or value)
            return make_named_tuple(target.name, target.fields, items or value)
        if isinstance(value, list):
            return tuple(items or value)
        return value if items is None else tuple_like(value, items)

    return attempt


def _dict_attempt(target: DictType, convert_key: Convert, convert_value: Convert) -> Convert:
    keys_fit, values_fit = _flat_check(target.key).all, _flat_check(target.value).all

    def attempt(value: Any, memo: Memo) -> Any:
        if not isinstance(value, DICTS):
            if not isinstance(value, Mapping):
                return REFUSED
            value = dict(value)
        if keys_fit(value.keys()) and values_fit(value.values()):
            return value
        keys = _each(value, value, [convert_key] * len(value), memo)
        values = _each(value, value.values(), [convert_value] * len(value), memo)
        if keys is None and values is None:
            return value
        return dict_like(value, zip(keys or value, values or value.values(), strict=True))

    return attempt
