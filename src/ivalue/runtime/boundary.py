"""Check and convert what goes into a method and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from operator import call
from typing import Any

import numpy as np
from numpy import ndarray

from ivalue.errors import BindError, ConversionError
from ivalue.operators.binding import ABSENT
from ivalue.operators.schemas import Schema
from ivalue.runtime.write_back import writing_back
from ivalue.tensors.bridge import is_torch_tensor, require_torch, to_numpy, to_torch
from ivalue.tensors.devices import Device
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.tensors.torch_records import as_record
from ivalue.types import model
from ivalue.types.model import DictType, ListType, OptionalType, TupleType, Type
from ivalue.values.conversion import converter
from ivalue.values.leaves import FEW, INT64, is_device
from ivalue.values.tree.structure import Substitution
from ivalue.values.tree.tuples import tuple_like

Step = Callable[[Any], Any]


def for_numpy(value: Any) -> Any:
    """Return one value, not a container, as a module on NumPy holds it."""
    if type(value) is np.ndarray:
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    if not is_torch_tensor(value):
        return Device(value) if is_device(value) else value
    if value.requires_grad and require_torch().is_grad_enabled():
        raise BindError(
            "a module on NumPy records no gradients: detach the tensor, "
            'or load the module with tensors="torch"'
        )
    if (record := as_record(value)) is not None:
        return record.with_parts([to_numpy(part) for part in record.parts])
    return to_numpy(value)


def for_torch(value: Any) -> Any:
    """Return one value, not a container, as a module on torch holds it."""
    if isinstance(value, np.ndarray):
        return to_torch(value)
    return Device(value) if type(value).__name__ == "device" else value


def for_torch_caller(value: Any) -> Any:
    return require_torch().device(str(value)) if isinstance(value, Device) else value


def _unchanged(value: Any) -> Any:
    return value


def adapted(value: Any, adapt: Step) -> Any:
    """Return a copy of the containers in `value`, with `adapt` applied to what they hold."""
    return Substitution(adapt).run(value)


def _crossing(declared: Type, adapt: Step, leaves: tuple[Type, ...]) -> Step:
    """Return `adapted` for one type. Lists and dicts are copied, as torch copies them."""
    if declared in leaves:
        return adapt
    steps = [_crossing(part, adapt, leaves) for part in declared.parts]
    is_plain = all(step is _unchanged for step in steps)

    def walked(value: Any) -> Any:
        return None if value is None else adapted(value, adapt)

    if isinstance(declared, ListType):
        copy: Step = list if is_plain else lambda items: list(map(steps[0], items))
        return lambda value: copy(value) if type(value) is list else walked(value)
    if isinstance(declared, DictType) and steps[0] is _unchanged:
        return lambda value: (
            {key: steps[1](item) for key, item in value.items()}
            if type(value) is dict
            else walked(value)
        )
    if is_plain and declared is not model.ANY:
        return _unchanged
    if isinstance(declared, TupleType):
        return lambda value: (
            tuple_like(value, map(call, steps, value))
            if isinstance(value, tuple)
            else walked(value)
        )
    return walked


_PLAIN_CLASSES: dict[Type, type] = {model.FLOAT: float, model.BOOL: bool, model.STR: str}
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhilqefdFD"))
_ONLY_STR = frozenset([str])


def _entering(declared: Type, adapt: Step) -> Step:
    """Return what converts and adapts an argument. What has its final form needs neither."""
    convert = converter(declared)
    cross = _crossing(declared, adapt, (model.TENSOR, model.DEVICE))
    steps = [_entering(part, adapt) for part in declared.parts]

    def other(value: Any) -> Any:
        if declared is model.TENSOR and (value is None or value is UNDEFINED):
            raise ConversionError("the binder knows where the one stands for the other")
        return cross(convert(value))

    match declared:
        case model.TENSOR if adapt is for_numpy:
            return lambda x: x if type(x) is np.ndarray and x.dtype in _PLAIN_DTYPES else other(x)
        case model.INT:
            return lambda n: n if type(n) is int and INT64.start <= n < INT64.stop else other(n)
        case OptionalType():
            return lambda value: None if value is None else steps[0](value)
        case ListType():  # the converter is quicker on a long one
            return lambda items: (
                list(map(steps[0], items))
                if type(items) is list and len(items) <= FEW
                else other(items)
            )
        case DictType() if declared.parts[0] is model.STR:
            return lambda entries: (
                dict(zip(entries, map(steps[1], entries.values()), strict=True))
                if type(entries) is dict and _ONLY_STR.issuperset(map(type, entries))
                else other(entries)
            )
        case TupleType(name=None, fields=None):
            return lambda items: (
                tuple(map(call, steps, items))
                if type(items) is tuple and len(items) == len(steps)
                else other(items)
            )
    plain = require_torch().Tensor if declared is model.TENSOR else _PLAIN_CLASSES.get(declared)
    return lambda value: value if type(value) is plain else other(value)


class Boundary:
    """The edge of one method."""

    def __init__(self, schema: Schema, defaults: Mapping[str, Any], tensors: str) -> None:
        self._binder = schema.binder
        is_torch = tensors == "torch"
        inward, outward = (for_torch, for_torch_caller) if is_torch else (for_numpy, _unchanged)
        parameters = schema.arguments
        self._inward = inward
        self.writing_back = partial(writing_back, tensors)
        self._steps = [_entering(parameter.type, inward) for parameter in parameters]
        takes_arrays = not is_torch and all(it.type is model.TENSOR for it in parameters)
        self._array_count = len(parameters) if takes_arrays else None
        self._defaults = [defaults.get(parameter.name) for parameter in parameters]
        self.result = _crossing(schema.returns[0].type, outward, (model.DEVICE,))

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the arguments of a call in order, as compiled code takes them."""
        if len(args) == self._array_count and not kwargs:
            for array in args:
                if type(array) is not ndarray or array.dtype not in _PLAIN_DTYPES:
                    break
            else:
                return args
        values: Any = args
        if kwargs or len(args) != len(self._steps):
            pairs = zip(self._binder.arrange(args, kwargs), self._defaults, strict=True)
            values = [default if value is ABSENT else value for value, default in pairs]
        try:
            return list(map(call, self._steps, values))
        except ConversionError:  # the binder says which argument it was
            return adapted(self._binder.convert(values), self._inward)
