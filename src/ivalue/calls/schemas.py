"""The public schema: a signature that can bind arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ivalue.types.parsing import Resolver
from ivalue.types.schema import FunctionSchema
from ivalue.types.schema_parsing import read_schema

if TYPE_CHECKING:
    from ivalue.values.box import IValue


class Schema(FunctionSchema):
    """The signature of one overload of an operator, or of a method. `str` gives torch's text."""

    def bind(self, /, *args: Any, **kwargs: Any) -> list[IValue]:
        """Match a call to the arguments: one IValue for each, in order, with defaults filled in.

        Tensors are never copied. A mismatch raises BindError.
        """
        from ivalue.calls.binding import bind, box_arguments

        return box_arguments(self, bind(self, args, kwargs))


def parse_schema(text: str, resolve: Resolver | None = None) -> Schema:
    """Parse `demo::pool(Tensor(a!) x, int[2] k, *, float eps=1e-5) -> Tensor(a!)`.

    A dotted type name is a class, unless `resolve` returns another type for it.
    """
    return read_schema(text, Schema, resolve)
