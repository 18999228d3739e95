"""The converters of numbers, strings, devices and tensors, from which `conversion` builds all.

Each returns the payload, or `REFUSED` where the value does not fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ivalue.tensors.basics import is_tensor, wrap_number
from ivalue.tensors.bridge import as_constant
from ivalue.tensors.devices import Device
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.tensors.torch_records import as_record
from ivalue.types.dtypes import find_dtype
from ivalue.types.kinds import Kind
from ivalue.values.leaves import INT64, INT_PAYLOADS, is_device, python_number

# The memo makes a container that occurs twice convert once, and stay one.
Memo = dict[object, Any]
Convert = Callable[[Any, Memo], Any]
REFUSED: Any = object()
_ABSTRACT = {
    *(np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger),
    *(np.inexact, np.floating, np.complexfloating, np.flexible, np.character),
}


def to_tensor(value: Any, memo: Memo) -> Any:
    if isinstance(value, np.matrix):  # its `*` multiplies matrices, and it keeps two dimensions
        value = value.A
    return value if is_tensor(value) else UNDEFINED if value is None else REFUSED


def to_tensor_or_wrapped(value: Any, memo: Memo) -> Any:
    if is_tensor(value) or (number := python_number(value)) is None:
        return to_tensor(value, memo)
    return REFUSED if type(number) is int and number not in INT_PAYLOADS else wrap_number(number)


def is_dense(value: Any) -> bool:
    return is_tensor(value) and as_record(value) is None


def _number_in(value: Any) -> Any:
    """Return the number that a Python or NumPy scalar, or a tensor of one element, holds."""
    if is_dense(value):
        return python_number(value.item()) if math.prod(value.shape) == 1 else None
    return python_number(value)


def _code_of(value: Any) -> int | None:
    """Return the number of a dtype, ours, torch's or NumPy's, or of another torch constant."""
    if isinstance(value, type) and issubclass(value, np.generic) and value not in _ABSTRACT:
        value = np.dtype(value)
    constant = find_dtype(value) if isinstance(value, np.dtype) else as_constant(value)
    return None if constant is None else constant.code


def _to_int(value: Any, memo: Memo) -> Any:
    if type(value) is not int:
        number = None if isinstance(value, float) else _number_in(value)
        if number is None:
            number = _code_of(value)
        if not (isinstance(number, int) or (type(number) is float and number.is_integer())):
            return REFUSED
        value = int(number)
    return value if INT64.start <= value < INT64.stop else REFUSED


def _to_float(value: Any, memo: Memo) -> Any:
    number = value if type(value) is float else _number_in(value)
    if isinstance(number, int):
        return float(number) if number.bit_length() < 1024 and float(number) == number else REFUSED
    return number if type(number) is float else REFUSED


def _to_complex(value: Any, memo: Memo) -> Any:
    number = _number_in(value)
    if type(number) is complex:
        return number
    real = _to_float(number, memo)
    return real if real is REFUSED else complex(real)


def _to_bool(value: Any, memo: Memo) -> Any:
    number = _number_in(value)
    return bool(number) if number in (0, 1) else REFUSED


def to_scalar(value: Any, memo: Memo) -> Any:
    number = python_number(value)
    if number is None:
        number = _code_of(value)
    if number is None or (type(number) is int and number not in INT_PAYLOADS):
        return REFUSED
    return number


def _to_str(value: Any, memo: Memo) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return REFUSED
    return str.__str__(value) if isinstance(value, str) else REFUSED


def _to_device(value: Any, memo: Memo) -> Any:
    return Device(value) if isinstance(value, str) else value if is_device(value) else REFUSED


BY_KIND: dict[Kind | None, Convert] = {
    Kind.NONE: lambda value, memo: None if value is None else REFUSED,
    Kind.INT: _to_int,
    Kind.DOUBLE: _to_float,
    Kind.COMPLEX: _to_complex,
    Kind.BOOL: _to_bool,
    Kind.STRING: _to_str,
    Kind.BLOB: lambda value, memo: (
        bytes(value) if isinstance(value, bytes | bytearray | memoryview) else REFUSED
    ),
    Kind.DEVICE: _to_device,
}
