"""The record that stands in a message for each sort of value."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from ivalue.tensors.basics import is_tensor
from ivalue.types.model import Type
from ivalue.values.class_registry import find_by_class
from ivalue.values.objects import Object
from ivalue.values.tree.tuples import fields_of
from ivalue.wire.array_writing import Elements
from ivalue.wire.forms import builtin, numpy_values, objects, standard, tensors
from ivalue.wire.forms.table import FORMS, TAKERS, Parts, Receiver, class_name, refusal

__all__ = ["FORMS", "Parts", "Receiver", "builtin", "standard", "take_apart"]


def take_apart(value: Any) -> Parts | Elements:
    """Return what to send for `value`, or raise UnsupportedValueError."""
    if isinstance(value, (Parts, Elements)):
        return value
    cls = type(value)
    if (entry := find_by_class(cls)) is not None:
        return objects.take_instance(value, entry)
    if (take := TAKERS.get(class_name(cls))) is not None:
        return take(value)
    if isinstance(value, np.ndarray) or is_tensor(value):
        return tensors.take_tensor(value)
    if isinstance(value, tuple) and (fields := fields_of(value)) is not None:
        return objects.take_named_tuple(value, fields)
    for base, take_derived in _BY_BASE:
        if isinstance(value, base):
            return take_derived(value)
    raise refusal(value, " (ivalue.register and ivalue.custom_class let a class through)")


_BY_BASE: list[tuple[type, Callable[[Any], Parts]]] = [
    (np.generic, numpy_values.take_scalar),
    (np.dtype, numpy_values.take_dtype),
    (Object, objects.take_object),
    (Type, objects.take_type),
    (enum.Enum, objects.take_enum),
]
