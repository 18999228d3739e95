"""Register Python functions as operators."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ivalue.calls.overloads import Overload, find_overload
from ivalue.calls.registry import add_operator
from ivalue.calls.signatures import Adapter, Signature, as_kernel
from ivalue.errors import RegistrationError, describe
from ivalue.operators.kernel_table import Function
from ivalue.operators.schema_table import operator_name, table_schemas
from ivalue.operators.schemas import Schema, parse_schema
from ivalue.types import model
from ivalue.types.model import ListType, TupleType, Type
from ivalue.types.schema import AliasInfo, Argument, without_optional
from ivalue.values.type_hints import to_type

_NAME = re.compile(r"\s*([^\W\d]\w*::[^\W\d]\w*(?:\.(?!__)[^\W\d]\w*)?)\s*(\(.*)?", re.DOTALL)


def operator(declaration: str, *, mutates: Collection[str] = ()) -> Callable[[Function], Overload]:
    """Register the decorated function as an operator, and return its checked, callable overload.

    `declaration` is a whole schema, or a name such as "demo::scale" or "demo::scale.rows". With a
    name, the schema comes from the annotations, and `mutates` lists the arguments that the function
    writes to. The name of one of torch's overloads supplies the NumPy kernel that it lacks.
    """
    match = _NAME.fullmatch(declaration) if isinstance(declaration, str) else None
    if match is None:
        raise RegistrationError(
            f'expected a name such as "demo::scale", or a schema, got {describe(declaration)}'
        )
    full_name = match[1].removesuffix(".default")
    known = [
        each for each in table_schemas(operator_name(full_name)) if each.full_name == full_name
    ]
    given = parse_schema(declaration, to_type) if match[2] else next(iter(known), None)
    if known and given != known[0]:
        raise RegistrationError(f"{full_name} has another schema already: {known[0]}")
    if given is not None and mutates:
        raise RegistrationError(f"the schema of {full_name} says what it writes; leave out mutates")

    def register(function: Function) -> Overload:
        if given is None:
            written = {mutates} if isinstance(mutates, str) else set(mutates)
            schema, adapters = _infer(full_name, function, written, sys._getframe(1).f_locals)
        else:
            schema, adapters = given, {}
        add_operator(schema, as_kernel(function, schema, adapters))
        overload = find_overload(full_name)
        overload.stand_for(function)
        return overload

    return register


def _infer(
    full_name: str, function: Function, written: set[str], scope: Mapping[str, Any]
) -> tuple[Schema, dict[int, Adapter]]:
    signature = Signature(function, scope)
    if unknown := written - {argument.name for argument in signature.arguments}:
        raise RegistrationError(f"{full_name} has no argument {unknown.pop()!r} to mutate")
    arguments = tuple(
        _written(argument, f"a{at}") if argument.name in written else argument
        for at, argument in enumerate(signature.arguments)
    )
    returns = tuple(Argument("", declared) for declared in _results(signature.result()))
    name, _, overload_name = full_name.partition(".")
    return Schema(name, overload_name, arguments, returns), signature.adapters


def _written(argument: Argument, alias_set: str) -> Argument:
    alias = AliasInfo(frozenset([alias_set]), frozenset([alias_set]), is_write=True)
    inner = without_optional(argument.type)
    if isinstance(inner, ListType) and without_optional(inner.item) is model.TENSOR:
        return argument._replace(item_alias=alias)
    return argument._replace(alias=alias)


def _results(annotated: Type) -> tuple[Type, ...]:
    if isinstance(annotated, TupleType) and annotated.name is None and len(annotated.items) > 1:
        return annotated.items
    return () if annotated is model.NONE else (annotated,)
