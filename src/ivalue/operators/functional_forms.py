"""Which overload computes what an in-place, `out` or `_copy` overload gives. The schemas say."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from ivalue.operators.schema_table import table_schemas, tags_of
from ivalue.operators.schemas import Schema
from ivalue.types.model import TENSOR
from ivalue.types.schema import Argument


def functional_name(schema: Schema) -> str:
    """Return an operator's name without the mark of working in place."""
    name = schema.name
    if not schema.is_mutable:
        return name
    return name.replace("::__i", "::__") if name.endswith("__") else name.removesuffix("_")


def changes_layout(schema: Schema) -> bool:
    """Whether an overload makes its first argument another view, as `unsqueeze_` does."""
    return "inplace_view" in tags_of(schema.full_name)


def _pure_overloads(name: str) -> list[Schema]:
    schemas = (*table_schemas(name), *table_schemas(f"{name}_functional"))
    return [schema for schema in schemas if not schema.is_mutable]


def _types(arguments: Sequence[Argument]) -> list[object]:
    return [argument.type for argument in arguments]


def overload_like(schema: Schema, name: str) -> Schema | None:
    """Return the overload of `name` that writes nothing and takes what `schema` takes."""
    wanted = _types(schema.arguments)
    return next((it for it in _pure_overloads(name) if _types(it.arguments) == wanted), None)


@lru_cache(maxsize=1024)
def functional_forms(schema: Schema) -> tuple[Schema, ...]:
    """Return the overloads that return what an in-place or `out` overload writes."""
    written = [argument for argument in schema.arguments if argument.is_mutable]
    if not written or any(argument.type is not TENSOR for argument in written):
        return ()
    if not all(argument.is_keyword_only for argument in written):
        found = overload_like(schema, functional_name(schema))
        return (found,) if found and written == [schema.arguments[0]] else ()
    inputs = schema.arguments[: -len(written)]
    given = {argument.name for argument in inputs}
    return tuple(
        form
        for form in _pure_overloads(schema.name)
        if len(form.returns) == len(written)
        and _types([it for it in form.arguments if it.name in given]) == _types(inputs)
        and all(
            it.name in given or (it.is_keyword_only and it.has_default) for it in form.arguments
        )
    )
