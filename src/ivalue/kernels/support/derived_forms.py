"""Derive the in-place, `out` and `_copy` overloads of an operator from its functional kernel.

The schemas say which overloads belong together. A derived kernel refuses what torch refuses: a
result of another shape or of a higher kind of dtype, and a target that overlaps an input.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require_no_partial_overlap, require_writable
from ivalue.kernels.support.memory import adopt_layout, resize
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.kernel_table import Call, Kernel, Shaper, find_kernel
from ivalue.operators.promotion import can_cast
from ivalue.operators.schema_table import operator_name, table_schemas, tags_of
from ivalue.tensors.bridge import Array, array_dtype
from ivalue.types.model import TENSOR
from ivalue.types.schema import Argument, FunctionSchema

# These write into an `out` of any dtype that can hold the result, as pointwise operators do.
_CASTING_OUT = frozenset(aten("cat concat concatenate stack hstack vstack dstack diff"))
# These accumulate in the dtype of their `out`, as factories make that dtype.
_ACCUMULATING = frozenset(aten("sum nansum mean nanmean prod cumsum cumprod"))
# These write one value everywhere, so it does not matter that elements share memory.
_FILLS = frozenset(aten("fill zero"))


def derive_kernel(name: str) -> Kernel | None:
    """Return a kernel for the overload `name` if its functional counterpart has one."""
    schemas = table_schemas(operator_name(name))
    schema = next((schema for schema in schemas if schema.full_name == name), None)
    if schema is None:
        return None
    written = [argument for argument in schema.arguments if argument.is_mutable]
    if not written:
        return _derive_copy(schema) if schema.name.endswith("_copy") else None
    if any(argument.type is not TENSOR for argument in written):
        return None
    if all(argument.is_keyword_only for argument in written):
        return _derive_out(schema, len(written))
    return _derive_in_place(schema) if written == [schema.arguments[0]] else None


def _functional_forms(name: str) -> list[FunctionSchema]:
    schemas = (*table_schemas(name), *table_schemas(f"{name}_functional"))
    return [schema for schema in schemas if not schema.is_mutable]


def _types(arguments: Sequence[Argument]) -> list[object]:
    return [argument.type for argument in arguments]


def _counterpart(schema: FunctionSchema, name: str) -> Kernel | None:
    """Return the kernel of the functional overload of `name` that takes what `schema` takes."""
    for functional in _functional_forms(name):
        if _types(functional.arguments) == _types(schema.arguments):
            return find_kernel(functional.full_name)
    return None


def _derive_copy(schema: FunctionSchema) -> Kernel | None:
    name = schema.name.removesuffix("_copy")
    is_reshape = schema.full_name == "aten::view_copy"  # a copy can have any shape
    base = _counterpart(schema, "aten::reshape" if is_reshape else name)
    if base is None:
        return None

    def run(*arguments: Any) -> Any:
        views = base.run(*arguments)
        return [view.copy() for view in views] if isinstance(views, list) else views.copy()

    return Kernel(run)


def _derive_in_place(schema: FunctionSchema) -> Kernel | None:
    name = schema.name
    name = name.replace("::__i", "::__") if name.endswith("__") else name.removesuffix("_")
    base = _counterpart(schema, name)
    if base is None:
        return None
    if "inplace_view" in tags_of(schema.full_name):
        return Kernel(lambda x, *options: adopt_layout(x, base.run(x, *options)))
    return _filling(_in_place(base)) if name in _FILLS else _in_place(base)


def _filling(base: Kernel) -> Kernel:
    def run(target: Array, *value: Any) -> Array:
        distinct = target
        if not target.flags.forc:
            distinct = target[tuple(slice(None if step else 1) for step in target.strides)]
        base.run(distinct, *value)
        return target

    return Kernel(run)


def _in_place(base: Kernel) -> Kernel:
    compute, takes_out = base.run, base.takes_out

    def run(target: Array, *others: Any) -> Array:
        require_writable(target)
        for other in others:
            require_no_partial_overlap(target, other)
        result = compute(target, *others, out=target) if takes_out else compute(target, *others)
        if result is not target:
            _store(result, target)
        return target

    return Kernel(run, shaped=None if base.shaped is None else _shaped_in_place(base.shaped))


def _shaped_in_place(shaped: Shaper) -> Shaper:
    def plan(target: Array, *others: Any) -> Call | None:
        call = shaped(target, *others)
        if call is None or not call.takes_out or not any(x is target for x in call.arguments):
            return None
        require_writable(target)
        function = call.function
        result = function(*call.arguments)
        if (result.shape, result.dtype) != (target.shape, target.dtype):
            return None
        return Call(lambda out, *operands: function(*operands, out=out), (target, *call.arguments))

    return plan


def _store(result: Array, target: Array) -> None:
    if result.shape != target.shape:
        raise OperatorError(
            f"cannot write a result of shape {list(result.shape)} into {list(target.shape)}"
        )
    _require_castable(result, target)
    target[...] = cast(result, target.dtype)


def _require_castable(result: Array, target: Array) -> None:
    if not can_cast(result.dtype, target.dtype):
        raise OperatorError(f"cannot write a result of dtype {result.dtype} into {target.dtype}")


def _derive_out(schema: FunctionSchema, count: int) -> Kernel | None:
    inputs = schema.arguments[:-count]
    given = {argument.name for argument in inputs}
    for functional in _functional_forms(schema.name):
        shared = [argument for argument in functional.arguments if argument.name in given]
        omitted = [argument for argument in functional.arguments if argument.name not in given]
        if (
            len(functional.returns) == count
            and _types(shared) == _types(inputs)
            and all(argument.is_keyword_only and argument.has_default for argument in omitted)
            and (base := find_kernel(functional.full_name)) is not None
        ):
            return _with_out(base, functional, [argument.name for argument in inputs])
    return None


def _with_out(base: Kernel, functional: FunctionSchema, names: list[str]) -> Kernel:
    is_pointwise = "pointwise" in tags_of(functional.full_name)
    casts = is_pointwise or base.takes_out or functional.name in _CASTING_OUT
    defaults = {
        each.name: each.default if each.has_default else None for each in functional.arguments
    }
    takes_dtype = "dtype" in defaults and ("dtype" not in names or functional.name in _ACCUMULATING)
    if takes_dtype:
        defaults["dtype"] = None

    def run(*arguments: Any) -> Any:
        inputs, targets = arguments[: len(names)], arguments[len(names) :]
        values = defaults | dict(zip(names, inputs, strict=True))
        if takes_dtype and values["dtype"] is None:
            values["dtype"] = array_dtype(targets[0]).code
        for target in targets:
            require_writable(target)
            for source in inputs:
                require_no_partial_overlap(target, source)
        results = base.run(*values.values())
        results = results if len(targets) > 1 else [results]
        pairs = list(zip(results, targets, strict=True))
        for result, target in pairs:
            if not casts and result.dtype != target.dtype:
                raise OperatorError(f"expected an out of dtype {result.dtype}, got {target.dtype}")
            _require_castable(result, target)
        for result, target in pairs:
            resize(target, result.shape)
        for result, target in pairs:
            _store(result, target)
        return targets if len(targets) > 1 else targets[0]

    return Kernel(run)
