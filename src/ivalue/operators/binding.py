"""Match the arguments of a call to a schema.

Binding yields one value for each argument, in the schema's order, with defaults filled in.
Tensors are never copied. A mismatch raises BindError before any kernel starts, so a rejected call
changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from ivalue.errors import Attribute, BindError, ConversionError, brief
from ivalue.tensors.devices import Device
from ivalue.tensors.info import HAVE_INFO, tensor_info
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types import model
from ivalue.types.model import OptionalType, Type
from ivalue.types.relations import has_variables
from ivalue.types.schema import FunctionSchema, without_optional
from ivalue.values.box import IValue
from ivalue.values.conversion import converter, type_of_converted
from ivalue.values.leaves import own_type

Converter = Callable[[Any], Any]


class _Absent:
    """A class of its own, so that no check of an argument's class lets it through."""


ABSENT: Any = _Absent()
"""Stands for an argument that the call leaves out."""
_TO_ANY = converter(model.ANY)


class Binder:
    """Binds calls to one schema."""

    def __init__(self, schema: FunctionSchema) -> None:
        self._schema = schema
        self._positions = {argument.name: at for at, argument in enumerate(schema.arguments)}
        self.positional_count = sum(not each.is_keyword_only for each in schema.arguments)
        required = [at for at, each in enumerate(schema.arguments) if not each.has_default]
        self._fewest = max(required, default=-1) + 1
        self._absent = [ABSENT] * len(schema.arguments)
        self.converters = [
            _kernel_converter(argument.declared_type, schema.allows_numbers_as_tensors)
            for argument in schema.arguments
        ]
        """For each argument, what turns a caller's value into a kernel's."""

    def arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Put the caller's values in the schema's order, unconverted, and varargs after them."""
        schema, most = self._schema, self.positional_count
        if len(args) > most and not schema.is_vararg:
            raise self._error(f"expected at most {most} positional argument(s), got {len(args)}")
        if not kwargs and self._fewest <= len(args) <= most:
            return [*args, *self._absent[len(args) :]]
        values = list(args[:most])
        for name in kwargs:
            if name not in self._positions:
                raise self._error(f"there is no argument {brief(name)}")
            if self._positions[name] < len(values):
                raise self._error(f"the argument {name!r} is given by position and by name")
        for argument in schema.arguments[len(values) :]:
            if argument.name not in kwargs and not argument.has_default:
                raise self._error(f"the argument {argument.name!r} is missing")
            values.append(kwargs.get(argument.name, ABSENT))
        return [*values, *args[most:]]

    def convert(self, arranged: Sequence[Any]) -> list[Any]:
        """Return arranged values as a kernel takes them."""
        return self._apply(self.converters, _TO_ANY, arranged)

    def boxes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[IValue]:
        """Return the IValue of each argument of a call."""
        return self._apply(self._boxers, IValue, self.arrange(args, kwargs))

    @cached_property
    def _boxers(self) -> list[Converter]:
        allowed = self._schema.allows_numbers_as_tensors
        return [boxer(argument.declared_type, allowed) for argument in self._schema.arguments]

    def _apply(
        self, converters: list[Converter], for_varargs: Converter, arranged: Sequence[Any]
    ) -> list[Any]:
        results: list[Any] = []
        arguments = self._schema.arguments
        if len(arranged) > len(converters):
            converters = converters + [for_varargs] * (len(arranged) - len(converters))
        try:
            for at, value in enumerate(arranged):
                results.append(converters[at](arguments[at].default if value is ABSENT else value))
        except ConversionError as error:
            name = arguments[at].name if at < len(arguments) else f"argument {at + 1}"
            raise self._error(error.args[0]).at(Attribute(name), *error.path) from None
        return results

    def _error(self, problem: str) -> BindError:
        return BindError(problem).within(str(self._schema))


@lru_cache(maxsize=1024)
def boxer(declared: Type, numbers_as_tensors: bool) -> Converter:
    """Return `IValue(value, declared)` with its type decided."""
    if declared.kind is None or has_variables(declared):
        return partial(IValue, type=declared, numbers_as_tensors=numbers_as_tensors)
    convert = converter(declared, numbers_as_tensors=numbers_as_tensors)
    fixed, wrap = type_of_converted(None, declared), IValue.wrap
    return lambda value: wrap(fixed, value if own_type(value) is fixed else convert(value))


def is_wrapped_number(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.ndim and tensor_info(value).is_wrapped_number


@lru_cache(maxsize=1024)
def _kernel_converter(declared: Type, numbers_as_tensors: bool) -> Converter:
    inner = without_optional(declared)
    convert = converter(declared, numbers_as_tensors=numbers_as_tensors and inner is model.TENSOR)
    if inner is model.DEVICE:
        return lambda value: None if (device := convert(value)) is None else Device(device)
    if inner is not model.TENSOR:
        return convert
    undefined = None if isinstance(declared, OptionalType) else UNDEFINED

    def convert_tensor(value: Any) -> Any:
        if (
            own_type(value) is model.TENSOR
            and value is not UNDEFINED
            and id(value) not in HAVE_INFO
        ):
            return value
        tensor = convert(value)
        if numbers_as_tensors and is_wrapped_number(tensor):
            return tensor.item()
        return undefined if tensor is UNDEFINED else tensor

    return convert_tensor
