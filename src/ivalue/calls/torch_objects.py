"""Packed weights between their form here, which is their state, and torch's own objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ivalue.tensors.bridge import is_torch_instance, require_torch, to_torch
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.types.model import ClassType, Type
from ivalue.values.class_registry import find_by_class, find_by_name, type_name

PACKED_WEIGHTS = tuple(
    f"__torch__.torch.classes.{name}." for name in ("quantized", "rnn", "xnnpack")
)


def holds_packed(declared: Type) -> bool:
    """Whether values of this type are, or contain, packed weights."""
    is_packed = isinstance(declared, ClassType) and declared.name.startswith(PACKED_WEIGHTS)
    return is_packed or any(map(holds_packed, declared.parts))


def _each(value: Any, convert: Callable[[Any], Any]) -> Any:
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value


def to_torch_objects(value: Any) -> Any:
    """Return `value` with torch's objects for packed weights. Each is packed only once."""
    if isinstance(value, np.ndarray):
        return to_torch(value)
    if isinstance(value, TensorRecord):
        return value.to_torch()
    if find_by_class(type(value)) is not None and hasattr(value, "prepared"):
        return value.prepared(_script_object)
    return _each(value, to_torch_objects)


def _script_object(packed: Any) -> Any:
    script_object = require_torch().ScriptObject
    made = script_object.__new__(script_object)
    made.__setstate__((to_torch_objects(packed.state), type_name(type(packed))))
    return made


def from_torch_objects(value: Any) -> Any:
    """Return `value` with our packed weights for torch's objects, so that it can be saved."""
    if not is_torch_instance(value, "ScriptObject"):
        return _each(value, from_torch_objects)
    # Looking for the NumPy kernel of the overload that made it has registered its class.
    entry = find_by_name(value._type().qualified_name())
    return value if entry is None else entry.from_state(from_torch_objects(value.__getstate__()[0]))
