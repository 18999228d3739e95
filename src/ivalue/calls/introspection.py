"""What `inspect.signature` says of an operator."""

from __future__ import annotations

import keyword
from inspect import Parameter, Signature
from typing import Any

from ivalue.types.schema import FunctionSchema

_MORE = Parameter("args", Parameter.VAR_POSITIONAL)
_MORE_BY_NAME = Parameter("kwargs", Parameter.VAR_KEYWORD)


class SchemaSignature:
    """The `__signature__` of an operator. Unlike a property, it leaves that of its class alone."""

    def __get__(self, instance: Any, owner: type | None = None) -> Signature | None:
        return None if instance is None else python_signature(*instance._more_schemas())


def python_signature(schema: FunctionSchema, *others: FunctionSchema) -> Signature:
    """Return the signature of one overload, with types as text. Several have none in common."""
    if others:
        return Signature([_MORE, _MORE_BY_NAME])
    by_position: list[Parameter] = []
    by_name: list[Parameter] = []
    for argument in schema.arguments:
        # Python cannot name an argument `from`, as `uniform_` does.
        is_reserved = keyword.iskeyword(argument.name)
        if is_reserved and argument.is_keyword_only:
            continue
        parameter = Parameter(
            argument.name + "_" * is_reserved,
            Parameter.KEYWORD_ONLY if argument.is_keyword_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default if argument.has_default else Parameter.empty,
            annotation=argument.declared_type.schema_str,
        )
        (by_name if argument.is_keyword_only else by_position).append(parameter)
        if is_reserved:
            by_position = [each.replace(kind=Parameter.POSITIONAL_ONLY) for each in by_position]
    is_complete = len(by_position) + len(by_name) == len(schema.arguments)
    parameters = by_position + [_MORE] * schema.is_vararg + by_name
    return Signature(
        parameters + [_MORE_BY_NAME] * (not is_complete),
        return_annotation=str(schema).rpartition(") -> ")[2],
        __validate_parameters__=False,  # a schema may have a default before a required argument
    )
