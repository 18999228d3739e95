"""The public schema: a signature that can bind arguments."""

from __future__ import annotations

from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ivalue.types.parsing import Resolver
from ivalue.types.schema import FunctionSchema
from ivalue.types.schema_parsing import read_schema

if TYPE_CHECKING:
    from ivalue.calls.binding import Binder
    from ivalue.values.box import IValue


class Schema(FunctionSchema):
    """The signature of one overload of an operator, or of a method. `str` gives torch's text."""

    def bind(self, /, *args: Any, **kwargs: Any) -> list[IValue]:
        """Match a call to the arguments: one IValue for each, in order, with defaults filled in.

        Tensors are never copied. A mismatch raises BindError.
        """
        return self.binder.boxes(args, kwargs)

    @cached_property
    def binder(self) -> Binder:
        """The converters of the arguments, built on first use."""
        from ivalue.calls.binding import Binder

        return Binder(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, tuple(getattr(self, field.name) for field in fields(self))


def parse_schema(text: str, resolve: Resolver | None = None) -> Schema:
    """Parse `demo::pool(Tensor(a!) x, int[2] k, *, float eps=1e-5) -> Tensor(a!)`.

    A dotted type name is a class, unless `resolve` returns another type for it.
    """
    return read_schema(text, Schema, resolve)
