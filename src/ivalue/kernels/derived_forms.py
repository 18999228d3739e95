"""Derive the in-place and `out` overloads of an operator from its functional kernel.

The schemas say which overloads belong together. A derived kernel refuses what torch refuses: a
result of another shape or of a higher kind of dtype, and a target that overlaps an input.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.calls.kernel_table import Call, Kernel, Shaper, all_kernels
from ivalue.calls.schema_table import table_schemas, tags_of
from ivalue.errors import OperatorError
from ivalue.kernels.checks import require_no_partial_overlap, require_writable, unsupported
from ivalue.kernels.promotion import can_cast, cast
from ivalue.tensors.bridge import Array, array_dtype
from ivalue.types.model import TENSOR
from ivalue.types.schema import Argument, FunctionSchema

# These write into an `out` of any dtype that can hold the result, as pointwise operators do.
_CASTING_OUT = frozenset(
    f"aten::{name}"
    for name in ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "diff")
)


@lru_cache(4096)
def derive_kernel(name: str) -> Kernel | None:
    """Return a kernel for the overload `name` if its functional counterpart has one."""
    schemas = table_schemas(name.partition(".")[0])
    schema = next((schema for schema in schemas if schema.full_name == name), None)
    written = [argument for argument in schema.arguments if argument.is_mutable] if schema else []
    if schema is None or not written or any(argument.type is not TENSOR for argument in written):
        return None
    if all(argument.is_keyword_only for argument in written):
        return _derive_out(schema, len(written))
    return _derive_in_place(schema) if written == [schema.arguments[0]] else None


def _functional_forms(name: str) -> list[tuple[FunctionSchema, Kernel]]:
    return [
        (schema, all_kernels()[schema.full_name])
        for schema in (*table_schemas(name), *table_schemas(f"{name}_functional"))
        if schema.full_name in all_kernels() and not schema.is_mutable
    ]


def _types(arguments: Sequence[Argument]) -> list[object]:
    return [argument.type for argument in arguments]


def _derive_in_place(schema: FunctionSchema) -> Kernel | None:
    name = schema.name
    name = name.replace("::__i", "::__") if name.endswith("__") else name.removesuffix("_")
    for functional, base in _functional_forms(name):
        if _types(functional.arguments) == _types(schema.arguments):
            if "inplace_view" in tags_of(schema.full_name):
                return Kernel(lambda x, *options: _adopt_layout(x, base.run(x, *options)))  # noqa: B023
            return _in_place(base)
    return None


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
        function = call.function
        result = function(*call.arguments)
        if (result.shape, result.dtype) != (target.shape, target.dtype):
            return None
        require_writable(target)
        return Call(lambda out, *operands: function(*operands, out=out), (target, *call.arguments))

    return plan


def _store(result: Array, target: Array) -> None:
    if result.shape != target.shape:
        raise OperatorError(
            f"cannot write a result of shape {list(result.shape)} into {list(target.shape)}"
        )
    if not can_cast(result.dtype, target.dtype):
        raise OperatorError(f"cannot write a result of dtype {result.dtype} into {target.dtype}")
    target[...] = cast(result, target.dtype)


def _adopt_layout(array: Array, view: Array) -> Array:
    """Give `array` itself the shape and strides of a view of all its elements."""
    shape, strides = view.shape, view.strides
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        # NumPy checks each assignment, so go by way of strides that fit any shape.
        dense = [array.itemsize] * array.ndim
        for at in range(array.ndim - 1, 0, -1):
            dense[at - 1] = dense[at] * array.shape[at]
        if array.size:
            array.strides = tuple(dense) if array.flags.forc else (0,) * array.ndim
        array.shape = shape
        if array.size:
            array.strides = strides
    return array


def _derive_out(schema: FunctionSchema, count: int) -> Kernel | None:
    inputs = schema.arguments[:-count]
    given = {argument.name for argument in inputs}
    for functional, base in _functional_forms(schema.name):
        shared = [argument for argument in functional.arguments if argument.name in given]
        omitted = [argument for argument in functional.arguments if argument.name not in given]
        if (
            len(functional.returns) == count
            and _types(shared) == _types(inputs)
            and all(argument.is_keyword_only and argument.has_default for argument in omitted)
        ):
            return _with_out(base, functional, [argument.name for argument in inputs])
    return None


def _with_out(base: Kernel, functional: FunctionSchema, names: list[str]) -> Kernel:
    is_pointwise = "pointwise" in tags_of(functional.full_name)
    casts = is_pointwise or base.takes_out or functional.name in _CASTING_OUT
    defaults = {
        each.name: each.default if each.has_default else None for each in functional.arguments
    }

    def run(*arguments: Any) -> Any:
        inputs, targets = arguments[: len(names)], arguments[len(names) :]
        values = defaults | dict(zip(names, inputs, strict=True))
        if "dtype" in values and ("dtype" not in names or values["dtype"] is None):
            values["dtype"] = array_dtype(targets[0]).code
        for target in targets:
            require_writable(target)
            for source in inputs if is_pointwise else ():
                require_no_partial_overlap(target, source)
        results = base.run(*values.values())
        results = results if len(targets) > 1 else [results]
        for result, target in zip(results, targets, strict=True):
            if not casts and result.dtype != target.dtype:
                raise OperatorError(f"expected an out of dtype {result.dtype}, got {target.dtype}")
            resize(target, result.shape)
            _store(result, target)
        return targets if len(targets) > 1 else targets[0]

    return Kernel(run)


def resize(array: Array, shape: Sequence[int]) -> Array:
    """Change the shape of `array` itself. It can grow only from empty, when nothing views it."""
    if array.shape == tuple(shape):
        return array
    if array.flags.c_contiguous and array.size == np.prod(shape):
        return _adopt_layout(array, array.reshape(shape))
    if array.size or not array.flags.owndata:
        raise unsupported(f"resizing an array of shape {list(array.shape)} to {list(shape)}")
    array.resize(shape, refcheck=False)
    return array
