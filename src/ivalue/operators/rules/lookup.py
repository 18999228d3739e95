"""Find the rule of an overload, or derive it from that of the functional form, and apply it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

from ivalue.operators.abstract import Abstract, NumberTensor
from ivalue.operators.build_lock import import_package
from ivalue.operators.functional_forms import functional_name
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.rules.call import Call
from ivalue.operators.rules.table import BUILTIN_RULES, RULES, Rule, attempt, tensor, typed
from ivalue.operators.schema_table import table_schemas
from ivalue.operators.schemas import Schema
from ivalue.types import model
from ivalue.types.model import ListType, TensorType
from ivalue.types.relations import has_variables
from ivalue.types.sizes import Size, SymInt, is_nonnegative, maximum, unknown

Fresh = Callable[[bool], SymInt]
"""Makes a symbol that is not in use yet, which is signed if the argument is true."""

import_package("ivalue.operators.rules")


@lru_cache(maxsize=4096)
def find_rule(schema: Schema, keeps_layouts: bool) -> Rule | None:
    """Return the rule of one of torch's overloads. It `keeps_layouts` as `OpInfo` says."""
    if is_builtin(schema.full_name):
        return BUILTIN_RULES.get(schema.full_name) or BUILTIN_RULES.get(schema.name)
    if any(it.is_mutable and it.is_keyword_only for it in schema.arguments):
        return _writing_out(schema)
    if keeps_layouts and [it.type for it in schema.returns] == [model.TENSOR]:
        return tensor()
    stem = functional_name(schema) if schema.is_mutable else schema.name.removesuffix("_copy")
    keys = schema.full_name, schema.name, f"{stem}.{schema.overload_name}", stem
    return next((RULES[key] for key in keys if key in RULES), None)


def _writing_out(schema: Schema) -> Rule | None:
    """An `out` tensor keeps its dtype, and takes the shape of the functional result."""
    outs = [it.name for it in schema.arguments if it.is_mutable and it.is_keyword_only]
    inputs = [(it.name, it.type) for it in schema.arguments if it.name not in outs]
    for functional in table_schemas(schema.name):
        if [(it.name, it.type) for it in functional.arguments] == inputs:
            break
    else:
        return None
    inner = None if functional.is_mutable else find_rule(functional, False)
    if inner is None or [it.type for it in schema.returns] != [model.TENSOR] * len(outs):
        return None

    def results(call: Call) -> Abstract:
        found = infer(functional, inner, call.arguments[: len(inputs)], None)
        types = [
            typed(call.tensor(name).known_dtype, getattr(it, "type", it).shape)
            for name, it in zip(outs, found, strict=True)
        ]
        return tuple(types) if len(types) > 1 else types[0]

    return results


def infer(
    schema: Schema, rule: Rule | None, arguments: Sequence[Abstract], fresh: Fresh | None
) -> list[Abstract]:
    """Return each result as `rule` gives it, or else as the schema declares it."""

    def listed(call: Call) -> list[Abstract]:
        assert rule is not None
        return list(rule(call)) if len(schema.returns) > 1 else [rule(call)]

    found = attempt(listed, Call(schema, arguments)) if rule and schema.returns else None
    # An operator's rule also meets those of its overloads that return something else.
    if found is None or not _fits(found, schema):
        return [model.ANY if has_variables(it.type) else it.type for it in schema.returns]
    return list(map(_Namer(fresh).named, found))


def _fits(results: list[Abstract], schema: Schema) -> bool:
    return len(results) == len(schema.returns) and all(
        isinstance(result, TensorType | NumberTensor) == (declared.type is model.TENSOR)
        for result, declared in zip(results, schema.returns, strict=True)
        if not has_variables(declared.type)
    )


class _Namer:
    """Gives each size that depends on an `unknown()` a fresh symbol, or leaves it open."""

    def __init__(self, fresh: Fresh | None) -> None:
        self._fresh = fresh
        self._names: dict[SymInt, SymInt] = {}

    def named(self, value: Abstract) -> Abstract:
        match value:
            case TensorType(dtype, tuple(shape)):
                return typed(dtype, [self._size(_clamped(it)) for it in shape])
            case ListType(item):  # an unknown size may differ from item to item
                return ListType(_Namer(None).named(item))
            case NumberTensor(number):
                found = self._size(number)
                return value.type if found is None else NumberTensor(found)
            case SymInt():
                found = self._size(value)
                return model.INT if found is None else found
        return type(value)(map(self.named, value)) if type(value) in (list, tuple) else value

    def _size(self, size: Size | None) -> Size | None:
        if not isinstance(size, SymInt) or not size.is_unknown:
            return size
        if self._fresh is not None and size not in self._names:
            self._names[size] = self._fresh(not is_nonnegative(size))
        return self._names.get(size)


def _clamped(size: Size | None) -> Size | None:
    """Spell out that a size is not negative, so that a `view` to it is known not to get -1."""
    if size is None or is_nonnegative(size):
        return size
    clamped = maximum(size, 0)
    return clamped if is_nonnegative(clamped) else unknown()
