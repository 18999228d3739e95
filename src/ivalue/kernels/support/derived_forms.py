"""Derive the in-place, `out` and `_copy` overloads of an operator from its functional kernel.

The schemas say which overloads belong together. A derived kernel refuses what torch refuses: a
result of another shape or of a higher kind of dtype, and a target that overlaps an input.
"""

from __future__ import annotations

from typing import Any

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require_no_partial_overlap, require_writable
from ivalue.kernels.support.pointwise import aten
from ivalue.kernels.support.strides import adopt_layout, resize
from ivalue.operators.functional_forms import (
    changes_layout,
    functional_forms,
    functional_name,
    overload_like,
)
from ivalue.operators.kernel_table import Call, Kernel, Shaper, find_kernel
from ivalue.operators.promotion import can_cast
from ivalue.operators.schema_table import operator_name, table_schemas, tags_of
from ivalue.operators.schemas import Schema
from ivalue.tensors.bridge import Array, array_dtype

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
    if not schema.is_mutable:
        return _derive_copy(schema) if schema.name.endswith("_copy") else None
    for functional in functional_forms(schema):
        if (base := find_kernel(functional.full_name)) is None:
            continue
        if schema.arguments[0].is_mutable and not schema.arguments[0].is_keyword_only:
            return _derive_in_place(schema, base)
        names = [argument.name for argument in schema.arguments if not argument.is_mutable]
        return _with_out(base, functional, names)
    return None


def _derive_copy(schema: Schema) -> Kernel | None:
    name = schema.name.removesuffix("_copy")
    is_reshape = schema.full_name == "aten::view_copy"  # a copy can have any shape
    viewing = overload_like(schema, "aten::reshape" if is_reshape else name)
    if viewing is None or (base := find_kernel(viewing.full_name)) is None:
        return None

    def run(*arguments: Any) -> Any:
        views = base.run(*arguments)
        return [view.copy() for view in views] if isinstance(views, list) else views.copy()

    return Kernel(run)


def _derive_in_place(schema: Schema, base: Kernel) -> Kernel:
    if changes_layout(schema):
        return Kernel(lambda x, *options: adopt_layout(x, base.run(x, *options)))
    return _filling(_in_place(base)) if functional_name(schema) in _FILLS else _in_place(base)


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


def _with_out(base: Kernel, functional: Schema, names: list[str]) -> Kernel:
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
