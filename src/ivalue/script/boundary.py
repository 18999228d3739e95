"""Check and convert what goes into a method and what comes out."""

from __future__ import annotations

from collections.abc import Callable
from operator import call
from typing import Any

import numpy as np

from ivalue.calls.schemas import Schema
from ivalue.errors import BindError, ConversionError
from ivalue.script.definitions import FunctionDefinition
from ivalue.script.weights import Substitution
from ivalue.tensors.bridge import is_torch_tensor, require_torch, to_numpy, to_torch
from ivalue.tensors.devices import Device
from ivalue.tensors.records import as_record
from ivalue.types import model
from ivalue.types.model import DictType, ListType, TupleType, Type
from ivalue.types.schema import Argument, freeze
from ivalue.values.leaves import is_device
from ivalue.values.objects import tuple_like

Step = Callable[[Any], Any]


def schema_of(function: FunctionDefinition, first: int = 0) -> Schema:
    """Return the schema of a function, from its parameter number `first` on."""
    arguments = tuple(
        Argument(name, declared)
        if default is None
        else Argument(name, declared, True, freeze(function.defaults[name]))
        for name, declared, default in function.parameters[first:]
    )
    return Schema(function.name, "", arguments, (Argument("", function.result),))


def for_numpy(value: Any) -> Any:
    """Return one value, not a container, as a module on NumPy holds it."""
    if type(value) is np.ndarray:
        return value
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


def _for_torch_caller(value: Any) -> Any:
    return require_torch().device(str(value)) if isinstance(value, Device) else value


def _unchanged(value: Any) -> Any:
    return value


class _Crossing(Substitution):
    def __init__(self, adapt: Step) -> None:
        super().__init__({})
        self._adapt = adapt

    def leaf(self, node: Any) -> Any:
        return self._adapt(node)


def adapted(value: Any, adapt: Step) -> Any:
    """Return a copy of the containers in `value`, with `adapt` applied to what they hold."""
    return _Crossing(adapt).run(value)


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


class Boundary:
    """The edge of one method."""

    def __init__(self, function: FunctionDefinition, tensors: str) -> None:
        self._binder = schema_of(function, first=1).binder
        is_torch = tensors == "torch"
        inward, outward = (for_torch, _for_torch_caller) if is_torch else (for_numpy, _unchanged)
        types = [parameter.type for parameter in function.parameters[1:]]
        self._adapters = [_crossing(each, inward, (model.TENSOR, model.DEVICE)) for each in types]
        self._steps = list(map(_chained, self._binder.converters, self._adapters))
        self.result = _crossing(function.result, outward, (model.DEVICE,))
        # Any value of one of these classes is of its type, so it passes with no conversion.
        classes: dict[Type, type] = {model.FLOAT: float, model.BOOL: bool, model.STR: str}
        classes |= {model.TENSOR: require_torch().Tensor} if is_torch else {}
        self._classes = [classes.get(declared) for declared in types]

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the arguments of a call in order, as compiled code takes them."""
        if not kwargs and len(args) == len(self._steps):
            if list(map(type, args)) == self._classes:
                return args
            try:
                return list(map(call, self._steps, args))
            except ConversionError:
                pass  # the binder says which argument it was
        values = self._binder.convert(self._binder.arrange(args, kwargs))
        return list(map(call, self._adapters, values))


def _chained(convert: Step, adapt: Step) -> Step:
    return convert if adapt is _unchanged else lambda value: adapt(convert(value))
