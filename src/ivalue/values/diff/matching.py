"""What `diff` compares: each value's canonical form and content, and which entries pair up."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ivalue.errors import Attribute
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import as_constant
from ivalue.tensors.devices import Device, Stream
from ivalue.tensors.dlpack import transient_array
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.refs import ConvertedRef
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.storage import Storage, as_storage, is_storage
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.tensors.torch_records import as_record
from ivalue.values.class_registry import type_name
from ivalue.values.foreign import Foreign, plain_form, settings_of
from ivalue.values.identity_dict import DICTS
from ivalue.values.leaves import is_device, is_stream, python_number
from ivalue.values.objects import Capsule, EnumValue, Object
from ivalue.values.random_state import random_state_of
from ivalue.values.texts import TextPool
from ivalue.values.tree.node import attribute_entries
from ivalue.values.tree.structure import children
from ivalue.values.tree.walker import ATOMS, SAME_PLACE

_ALREADY_CANONICAL = (np.ndarray, list, tuple, dict)
_MANGLING = re.compile(r"___torch_mangle_\d+\.")  # counts what the process had scripted before
ABSENT: Any = object()
Pairs = Iterable[tuple[object, Any, Any]]


def canonical(value: Any) -> Any:
    """Return one form of a value that NumPy, torch and this library each have a class for."""
    if type(value) in ATOMS or isinstance(value, _ALREADY_CANONICAL):
        return value.A if type(value) is np.matrix else value
    if isinstance(value, ConvertedRef):
        return value.unwrapped()
    if is_tensor(value):
        return as_record(value) or transient_array(value)
    if (number := python_number(value)) is not None:
        return number
    if isinstance(value, str | bytes):
        return str.__str__(value) if isinstance(value, str) else bytes(value)
    if is_device(value):
        return Device(value)
    if is_stream(value):
        return Stream(value.device, value.stream_id)
    return as_storage(value) if is_storage(value) else as_constant(value) or value


def sort_of(value: Any) -> object:
    """Return what two values must have in common for their contents to be compared."""
    for family in (DICTS, list, tuple, np.ndarray):
        if isinstance(value, family):
            return family
    if isinstance(value, Foreign):
        return value.name, value.pickle_form == "global"
    if isinstance(value, Object):
        return Object, _MANGLING.sub("", value._class_type.name)
    if isinstance(value, TensorRecord):
        return type(value), value.dtype, value.shape, getattr(value, "layout", None)
    if isinstance(value, EnumValue | enum.Enum):
        name = value.type.name if isinstance(value, EnumValue) else type_name(type(value))
        return name, value.name
    return "path" if type(value).__module__.startswith("pathlib") else type(value)


def content_of(value: Any) -> Iterable[tuple[object, Any]] | None:
    """Return what is compared inside `value`; None where `==` decides."""
    named: dict[str, Any]
    if isinstance(value, Foreign):
        return [(SAME_PLACE, plain_form(value)), *attribute_entries(settings_of(value))]
    if isinstance(value, QuantizedTensor):
        named = {name: getattr(value, name) for name in ("axis", "scale", "zero_point", "int_repr")}
    elif isinstance(value, SparseTensor):
        named = {"indices": value.parts[:-1], "values": value.values}
    elif isinstance(value, TensorRecord):
        named = {"parts": value.parts}
    elif isinstance(value, Storage):
        named = {"data": value.data}
    elif isinstance(value, Capsule | EnumValue | enum.Enum):
        named = {"value": value.value}
    elif isinstance(value, slice):
        named = {"start": value.start, "stop": value.stop, "step": value.step}
    elif (entries := children(value)) is not None:
        return entries
    elif hasattr(value, "__dataclass_fields__"):
        named = {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    elif (state := random_state_of(value)) is not None:
        named = {"state": state}
    elif not any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1]):  # a live module, say
        try:
            return [(Attribute("state"), value.__reduce_ex__(2)[1:3])]
        except (TypeError, RuntimeError):
            return None
    else:
        return None
    return attribute_entries(named.items())


def _classes_in(key: Any) -> tuple[Any, ...] | None:
    """Return what tells apart keys that Python takes for one, such as 1, 1.0 and True.

    None says that hashing would not find an equal key of another value: a tensor's, or a NaN's.
    """
    pending = [key]
    classes: list[Any] = []
    while pending:
        part = pending.pop()
        if isinstance(part, tuple):
            pending += part
        elif isinstance(part, frozenset):
            classes.append(frozenset((type(canonical(member)), member) for member in part))
        elif isinstance(part, Foreign | Object) or is_tensor(part):
            return None
        elif (number := python_number(part)) is not None:
            if number != number:
                return None
            classes.append(type(number))
    return tuple(classes)


def matched(
    left: Iterable[tuple[Any, Any]], right: Iterable[tuple[Any, Any]], texts: TextPool
) -> Pairs:
    """Pair entries by key. Keys that only identity could match are paired in order."""
    ours, theirs = {}, {}  # type: tuple[dict[Any, Any], dict[Any, Any]]
    for table, entries in ((ours, left), (theirs, right)):
        unhashed = 0
        for key, value in entries:
            if type(key) is str:
                table[texts.shared(key)] = key, value
            elif (classes := _classes_in(key)) is not None:
                slot = texts.shared(canonical(key))
                table[slot if type(slot) is str else (slot, classes)] = key, value
            else:
                table[ABSENT, unhashed, "key"] = Attribute(f"keys()[{unhashed}]"), key
                table[ABSENT, unhashed] = key, value
                unhashed += 1
    for slot, (key, value) in ours.items():
        yield key, value, theirs.pop(slot)[1] if slot in theirs else ABSENT
    for key, value in theirs.values():
        yield key, ABSENT, value


def set_entries(members: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Return a set's members as entries. Objects have no order there, so they go by name."""
    by_name = sorted(members, key=lambda item: item.name if isinstance(item, Foreign) else "")
    return ((item, None if _classes_in(item) is None else item) for item in by_name)


def leaves_equal(left: Any, right: Any) -> bool:
    if type(left).__module__ == "decimal" and (left.is_nan() or right.is_nan()):
        return str(left) == str(right)
    if isinstance(left, np.generic) and left.tobytes() == right.tobytes():  # NaT
        return bool(left.dtype == right.dtype)
    return bool(left == right)
