"""The type and the payload of a Python object that holds no other typed values."""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import Any

import numpy as np

from ivalue.errors import ConversionError
from ivalue.tensors.basics import is_tensor, is_tensor_class
from ivalue.tensors.bridge import as_constant, is_torch_instance
from ivalue.tensors.devices import Device, Stream
from ivalue.tensors.storage import is_storage
from ivalue.types import model
from ivalue.types.dtypes import find_dtype
from ivalue.types.model import ClassType, EnumType, FutureType, Type
from ivalue.values.class_registry import find_by_class, type_name
from ivalue.values.foreign import Foreign
from ivalue.values.objects import Capsule, EnumValue, Object
from ivalue.values.references import is_future, is_generator

ATOM_TYPES: dict[type, Type] = {
    type(None): model.NONE,
    bool: model.BOOL,
    int: model.INT,
    float: model.FLOAT,
    complex: model.COMPLEX,
    str: model.STR,
    bytes: model.BYTES,
}
TYPE_OF_CLASS = {cls: found for cls, found in ATOM_TYPES.items() if cls is not int}
"""Where the class alone decides. The classes of tensors join as they are met."""
INT64 = range(-(2**63), 2**63)
INT_PAYLOADS = range(-(2**63), 2**64)
"""Torch holds the upper half as a Scalar only, under a tag of its own."""

FEW = 6
"""Up to this many items, looking at each is quicker than `common_types`."""

# Harmless classes that files hold and no other kind fits. By name, so that none is imported.
_WELL_KNOWN = {
    "builtins": {"set", "frozenset", "bytearray", "range", "slice", "ellipsis"},
    "collections": {"deque"},
    "argparse": {"Namespace"},
    "types": {"SimpleNamespace"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "uuid": {"UUID"},
    "array": {"array"},
    "random": {"Random"},
}
_WELL_KNOWN_PACKAGES = ("pathlib", "datetime", "numpy", "zoneinfo")


def is_device(value: object) -> bool:
    return isinstance(value, Device) or is_torch_instance(value, "device")


def is_stream(value: object) -> bool:
    return isinstance(value, Stream) or is_torch_instance(value, "Stream")


def python_number(value: Any) -> Any:
    """Return the bool, int, float or complex that `value` is, or None if it is no number."""
    if type(value) in (bool, int, float, complex):
        return value
    if isinstance(value, np.generic):
        if isinstance(value, np.timedelta64 | np.datetime64 | np.flexible):
            return None
        number = value.item()  # a long double stays itself, and is no number here
        return number if type(number) in ATOM_TYPES else None
    base: Any = next((cls for cls in (int, float, complex) if isinstance(value, cls)), None)
    return None if base is None else base(value)


def enum_type(cls: type[enum.Enum]) -> EnumType:
    value_types = {ATOM_TYPES.get(type(member.value), model.ANY) for member in cls}
    if len(value_types) > 1 and find_by_class(cls) is None:
        raise ConversionError(f"the values of the enum {cls.__name__} have different types")
    return EnumType(type_name(cls), value_types.pop() if len(value_types) == 1 else model.ANY)


def classify(value: Any) -> tuple[Type, Any] | None:
    """Return the type and payload of anything but a list, tuple, dict or box; None if it has none.

    The payload is `value` itself, except that numbers and strings become Python's own and torch's
    numbered constants become their numbers.
    """
    if (found := own_type(value)) is not None:
        return found, value
    cls = type(value)
    if cls is int:
        return model.INT if value in INT_PAYLOADS else model.OPAQUE, value
    if is_tensor(value):
        return model.TENSOR, value
    if is_device(value):
        return model.DEVICE, value
    if (constant := as_constant(value)) is not None:
        return model.INT, constant.code
    registered = find_by_class(cls)
    if isinstance(value, enum.Enum) and (registered or not isinstance(value, int | str)):
        return enum_type(cls), value
    if registered is not None:
        return ClassType(type_name(cls)), value
    if (number := python_number(value)) is not None:
        return classify(number)
    if isinstance(value, str):
        return model.STR, str.__str__(value)
    if isinstance(value, bytes):
        return model.BYTES, bytes(value)
    found = _handle_type(value)
    return None if found is None else (found, value)


def _type_of_all(cls: type) -> Type | None:
    """Return the type that every instance of `cls` has as it stands, if there is one."""
    if cls not in TYPE_OF_CLASS and is_tensor_class(cls):
        TYPE_OF_CLASS[cls] = model.TENSOR
    return TYPE_OF_CLASS.get(cls)


def own_type(value: Any) -> Type | None:
    """Return the type of a plain number, string or tensor: the common case of `classify`."""
    cls = type(value)
    if cls is int:
        return model.INT if -(2**63) <= value < 2**63 else None
    if cls in TYPE_OF_CLASS:
        return TYPE_OF_CLASS[cls]
    if cls is np.ndarray:
        return None if find_dtype(value.dtype) is None else model.TENSOR
    return _type_of_all(cls) if is_tensor_class(cls) else None


def common_types(values: Collection[Any]) -> list[Type] | None:
    """Return the types among `values` if each has an `own_type`, asking only a few of them."""
    classes = set(map(type, values))
    found = [_type_of_all(cls) for cls in classes - {int, np.ndarray}]
    for cls in classes & {int, np.ndarray}:
        members: Any = values if len(classes) == 1 else [v for v in values if type(v) is cls]
        if cls is np.ndarray:
            found += map(own_type, {array.dtype: array for array in members}.values())
            continue
        try:
            np.fromiter(members, np.int64, len(members))  # quicker than `min` and `max`
        except OverflowError:
            return None
        found.append(model.INT)
    return None if None in found else list(dict.fromkeys(filter(None, found)))


def _handle_type(value: Any) -> Type | None:
    if isinstance(value, Object):
        return value._class_type
    if isinstance(value, EnumValue):
        return value.type
    if is_torch_instance(value, "ScriptObject"):
        return ClassType(value._type().qualified_name())
    for matches, found in (
        (is_stream, model.STREAM),
        (is_storage, model.STORAGE),
        (is_generator, model.GENERATOR),
    ):
        if matches(value):
            return found
    if isinstance(value, Capsule):
        return model.CAPSULE
    if is_future(value):
        return FutureType(model.ANY)
    module, name = type(value).__module__, type(value).__name__
    is_well_known = module.partition(".")[0] in _WELL_KNOWN_PACKAGES
    if isinstance(value, Foreign) or is_well_known or name in _WELL_KNOWN.get(module, ()):
        return model.OPAQUE
    return None
