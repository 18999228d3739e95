"""Convert Python values to a given type.

Each type gets its converter once. A converter returns the value itself wherever that fits as it
is, never copies a tensor, and loses nothing: 1.5 is not an int, and neither 2 nor None is a bool.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import ConversionError, describe
from ivalue.tensors.basics import is_tensor, wrap_number
from ivalue.tensors.bridge import as_constant
from ivalue.tensors.decomposing import as_record
from ivalue.tensors.devices import Device
from ivalue.tensors.peeking import peek
from ivalue.tensors.records import UNDEFINED
from ivalue.types import model
from ivalue.types.dtypes import find_dtype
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
from ivalue.values.identity_dict import DICTS
from ivalue.values.inference import Inference, dict_like, infer
from ivalue.values.leaves import (
    FEW,
    INT64,
    INT_PAYLOADS,
    classify,
    common_types,
    enum_type,
    is_device,
    own_type,
    python_number,
)
from ivalue.values.objects import Box, Object, fields_of, make_named_tuple, tuple_like
from ivalue.values.registry import find_by_class, find_by_type_name

# The memo makes a container that occurs twice convert once, and stay one.
_Memo = dict[object, Any]
_Convert = Callable[[Any, _Memo], Any]

_REFUSED: Any = object()
_BYTES_OF_AN_ITEM = 40
_ABSTRACT = {
    *(np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger),
    *(np.inexact, np.floating, np.complexfloating, np.flexible, np.character),
}
_REPEATABLE: dict[Type, type] = {model.INT: int, model.FLOAT: float}


def convert(value: Any, target: Type, *, numbers_as_tensors: bool = False) -> Any:
    """Return the payload that `value` has as a `target`, or raise ConversionError with the path."""
    return _converter(target, numbers_as_tensors)(value, {})


def converter(target: Type, *, numbers_as_tensors: bool = False) -> Callable[[Any], Any]:
    """Return `convert` with its type decided."""
    inner = _converter(target, numbers_as_tensors)
    if target.parts:
        return lambda value: inner(value, {})
    return lambda value: value if own_type(value) is target else inner(value, {})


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
    if isinstance(declared, UnionType):
        member, _ = _choose_member(declared, payload, {})
        return type_of_converted(payload, member)
    return infer(payload)[0]


def _mismatch(target: Type, value: Any) -> ConversionError:
    return ConversionError(f"expected {target}, got {describe(value)}")


def _inference(memo: _Memo) -> Inference:
    """Return the one walk that serves every Any and union of a conversion."""
    inference: Inference = memo.get(Inference) or memo.setdefault(Inference, Inference(None))
    return inference


def _to_any(value: Any, memo: _Memo) -> Any:
    return value if own_type(value) is not None else _inference(memo).run(value)[1]


@lru_cache(maxsize=4096)
def _converter(target: Type, numbers_as_tensors: bool) -> _Convert:
    if target is model.ANY or isinstance(target, TypeVariable):
        return _to_any
    attempt = _attempt_for(target, numbers_as_tensors)
    is_nested = target.depth > 1 and not isinstance(target, OptionalType)
    holds_any = model.ANY in target.parts

    def checked(value: Any, memo: _Memo) -> Any:
        if isinstance(value, Box):
            if holds_any and value._type is target:  # its items may be opaque
                return value._payload
            value = value._payload
        if is_nested and (known := memo.get((id(value), target))) is not None:
            return known[0]
        payload = attempt(value, memo)
        if payload is _REFUSED:
            raise _mismatch(target, value)
        if is_nested:
            memo[id(value), target] = payload, value
        return payload

    return checked


def _attempt_for(target: Type, numbers_as_tensors: bool) -> _Convert:
    """Return a function that converts, or gives `_REFUSED` if the value as a whole is unfit."""
    parts = [_converter(part, numbers_as_tensors) for part in target.parts]
    match target:
        case TensorType():
            return _to_tensor_or_wrapped if numbers_as_tensors else _to_tensor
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
        return _to_scalar
    if target is model.OPAQUE:
        return lambda value, memo: value
    if target.kind in _BY_KIND:
        return _BY_KIND[target.kind]
    return lambda value, memo: _to_named_type(value, target, memo)


def _to_tensor(value: Any, memo: _Memo) -> Any:
    return value if is_tensor(value) else UNDEFINED if value is None else _REFUSED


def _to_tensor_or_wrapped(value: Any, memo: _Memo) -> Any:
    if is_tensor(value) or (number := python_number(value)) is None:
        return _to_tensor(value, memo)
    return _REFUSED if type(number) is int and number not in INT_PAYLOADS else wrap_number(number)


def _is_dense(value: Any) -> bool:
    return is_tensor(value) and as_record(value) is None


def _number_in(value: Any) -> Any:
    """Return the number that a Python or NumPy scalar, or a tensor of one element, holds."""
    if _is_dense(value):
        return python_number(value.item()) if math.prod(value.shape) == 1 else None
    return python_number(value)


def _code_of(value: Any) -> int | None:
    """Return the number of a dtype, ours, torch's or NumPy's, or of another torch constant."""
    if isinstance(value, type) and issubclass(value, np.generic) and value not in _ABSTRACT:
        value = np.dtype(value)
    constant = find_dtype(value) if isinstance(value, np.dtype) else as_constant(value)
    return None if constant is None else constant.code


def _to_int(value: Any, memo: _Memo) -> Any:
    if type(value) is not int:
        number = None if isinstance(value, float) else _number_in(value)
        if number is None:
            number = _code_of(value)
        if not (isinstance(number, int) or (type(number) is float and number.is_integer())):
            return _REFUSED
        value = int(number)
    return value if INT64.start <= value < INT64.stop else _REFUSED


def _to_float(value: Any, memo: _Memo) -> Any:
    number = value if type(value) is float else _number_in(value)
    if isinstance(number, int):
        return float(number) if number.bit_length() < 1024 and float(number) == number else _REFUSED
    return number if type(number) is float else _REFUSED


def _to_complex(value: Any, memo: _Memo) -> Any:
    number = _number_in(value)
    if type(number) is complex:
        return number
    real = _to_float(number, memo)
    return real if real is _REFUSED else complex(real)


def _to_bool(value: Any, memo: _Memo) -> Any:
    number = _number_in(value)
    return bool(number) if number in (0, 1) else _REFUSED


def _to_scalar(value: Any, memo: _Memo) -> Any:
    number = python_number(value)
    if number is None:
        number = _code_of(value)
    if number is None or (type(number) is int and number not in INT_PAYLOADS):
        return _REFUSED
    return number


def _to_str(value: Any, memo: _Memo) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return _REFUSED
    return str.__str__(value) if isinstance(value, str) else _REFUSED


def _to_device(value: Any, memo: _Memo) -> Any:
    return Device(value) if isinstance(value, str) else value if is_device(value) else _REFUSED


_BY_KIND: dict[Kind | None, _Convert] = {
    Kind.NONE: lambda value, memo: None if value is None else _REFUSED,
    Kind.INT: _to_int,
    Kind.DOUBLE: _to_float,
    Kind.COMPLEX: _to_complex,
    Kind.BOOL: _to_bool,
    Kind.STRING: _to_str,
    Kind.BLOB: lambda value, memo: (
        bytes(value) if isinstance(value, bytes | bytearray | memoryview) else _REFUSED
    ),
    Kind.DEVICE: _to_device,
}


def _to_named_type(value: Any, target: Type, memo: _Memo) -> Any:
    """Convert to a type that takes only what is of that type already."""
    if target in (model.ANY_LIST, model.ANY_TUPLE):
        fits = isinstance(value, list if target is model.ANY_LIST else tuple)
        return _to_any(value, memo) if fits else _REFUSED
    if isinstance(target, EnumType) and hasattr(type(value), "__members__"):
        return value if enum_type(type(value)).name == target.name else _REFUSED
    found, payload = classify(value) or (model.OPAQUE, value)
    if isinstance(target, InterfaceType):
        entry = find_by_class(type(value))
        methods = value._signatures() if isinstance(value, Object) else entry and entry.signatures
        fits = is_subtype(found, target, lambda _: methods or ())
    elif isinstance(target, EnumType):
        fits = isinstance(found, EnumType) and found.name == target.name
    else:
        fits = is_subtype(found, target) or type(found) is type(target) is FutureType
    return payload if fits else _REFUSED


def _optional_attempt(target: OptionalType, numbers_as_tensors: bool) -> _Convert:
    inner = _converter(target.item, numbers_as_tensors)

    def attempt(value: Any, memo: _Memo) -> Any:
        try:
            return None if value is None else inner(value, memo)
        except ConversionError as error:
            if error.path or target.item.kind is Kind.DEVICE:
                raise
            return _REFUSED

    return attempt


def _choose_member(target: UnionType, value: Any, memo: _Memo) -> tuple[Type, Any]:
    """Pick the member that the value is by inference, or else a container that it converts to."""
    found, payload = _inference(memo).infer(value)
    for member in target.members:
        if is_subtype(found, member):
            return member, payload
    for member in target.members:
        if (member.parts and member.kind is found.kind) or isinstance(member, InterfaceType):
            try:
                return member, _converter(member, False)(value, memo)
            except ConversionError:
                continue
    return target, _REFUSED


def _each(
    keys: Iterable[Any], items: Iterable[Any], converters: Iterable[_Convert], memo: _Memo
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


def _all_fit(values: Collection[Any], wanted: Type) -> bool:
    """Whether it is plain from their classes that all `values` are of `wanted` as they stand."""
    if not isinstance(wanted, TupleType):
        return common_types(values) in ([wanted], [])
    return (
        wanted.name is None
        and set(map(type, values)) == {tuple}
        and set(map(len, values)) == {len(wanted.items)}
        and not any(part.parts for part in wanted.items)
        and all(map(_all_fit, zip(*values, strict=True), wanted.items))
    )


def _spelled_out(numbers: Any, stored_bytes: int) -> list[Any]:
    size = len(numbers) * _BYTES_OF_AN_ITEM
    limits.current().check_inflation(stored_bytes, size, "a list of numbers")
    return list(numbers)


def _list_attempt(target: ListType, convert_item: _Convert) -> _Convert:
    item = erase(target.item)
    holds_numbers = item in (model.INT, model.FLOAT, model.COMPLEX, model.BOOL, model.SCALAR)
    repeated = None if target.size is None else _REPEATABLE.get(item)

    def attempt(value: Any, memo: _Memo) -> Any:
        if isinstance(value, tuple | set | frozenset):
            value = list(value)
        elif isinstance(value, range):
            value = _spelled_out(value[: sys.maxsize], stored_bytes=0)
        elif holds_numbers and not isinstance(value, list) and _is_dense(value) and value.ndim == 1:
            array = peek(value)
            value = _spelled_out(array, stored_bytes=abs(array.strides[0]) * len(array))
        elif not isinstance(value, list):
            if repeated is None or type(python_number(value)) is not repeated:
                return _REFUSED
            return [convert_item(value, memo)] * (target.size or 0)
        if len(value) > FEW and _all_fit(value, item):
            return value
        if item is model.TENSOR:  # None is an undefined tensor only on its own
            for at, tensor in enumerate(value):
                if tensor is None:
                    raise _mismatch(item, None).at(at)
        return _each(range(len(value)), value, [convert_item] * len(value), memo) or value

    return attempt


def _tuple_attempt(target: TupleType, parts: list[_Convert]) -> _Convert:
    def attempt(value: Any, memo: _Memo) -> Any:
        if not isinstance(value, tuple | list) or len(value) != len(parts):
            return _REFUSED
        fields = fields_of(value) if isinstance(value, tuple) else None
        if target.fields is not None and fields not in (None, target.fields):
            return _REFUSED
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


def _dict_attempt(target: DictType, convert_key: _Convert, convert_value: _Convert) -> _Convert:
    def attempt(value: Any, memo: _Memo) -> Any:
        if not isinstance(value, DICTS):
            if not isinstance(value, Mapping):
                return _REFUSED
            value = dict(value)
        if _all_fit(value.keys(), target.key) and _all_fit(value.values(), target.value):
            return value
        keys = _each(value, value, [convert_key] * len(value), memo)
        values = _each(value, value.values(), [convert_value] * len(value), memo)
        if keys is None and values is None:
            return value
        return dict_like(value, zip(keys or value, values or value.values(), strict=True))

    return attempt
