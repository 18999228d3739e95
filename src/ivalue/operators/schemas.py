"""The public schema: a signature that can bind arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property, lru_cache
from typing import Any

from ivalue import limits
from ivalue.errors import BindError, describe
from ivalue.operators.binding import Binder
from ivalue.stored import stable_name
from ivalue.types.parsing import Resolver
from ivalue.types.schema import FunctionSchema
from ivalue.types.schema_parsing import read_schema
from ivalue.values.box import IValue

_LONGEST_CACHED = 1024


@stable_name("ivalue")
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
        return Binder(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, tuple(getattr(self, field.name) for field in fields(self))


def parse_schema(text: str, resolve: Resolver | None = None) -> Schema:
    """Parse `demo::pool(Tensor(a!) x, int[2] k, *, float eps=1e-5) -> Tensor(a!)`.

    A dotted type name is a class, unless `resolve` returns another type for it.
    """
    if resolve is None and isinstance(text, str) and len(text) <= _LONGEST_CACHED:
        return _parse_short(text, limits.current())
    return read_schema(text, Schema, resolve)


@lru_cache(maxsize=1024)
def _parse_short(text: str, in_force: limits.Limits) -> Schema:
    return read_schema(text, Schema)


def choose_overload(
    schemas: Sequence[Schema], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Schema, list[Any]]:
    """Return the first of an operator's overloads that a call binds to, and the arguments."""
    refusals = []
    for schema in schemas:
        try:
            return schema, schema.binder.convert(schema.binder.arrange(args, kwargs))
        except BindError as error:
            refusals.append(error)
    if len(refusals) == 1:
        raise refusals[0]
    given = [*map(describe, args[:20]), *(f"{k}={describe(v)}" for k, v in kwargs.items())]
    reasons = "".join("\n  " + str(refusal).replace("\n", "\n  ") for refusal in refusals)
    raise BindError(f"no overload of {schemas[0].name} takes ({', '.join(given)}):{reasons}")
