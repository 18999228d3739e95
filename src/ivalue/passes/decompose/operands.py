"""Promotion and other small steps that rules share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from ivalue.operators import promotion
from ivalue.operators.dims import wrap_dim
from ivalue.passes.builder.handles import (
    BUILDER,
    Handle,
    Number,
    Operand,
    Shape,
    Tensor,
    Unknown,
    call,
    emit,
    is_known,
    leaves,
    tensor_op,
)
from ivalue.passes.decompose.table import Rule
from ivalue.types import model
from ivalue.types.dtypes import DType, dtype_from_code, find_dtype
from ivalue.types.sizes import Size, SymInt, UndecidedError, broadcast, is_nonnegative

_STAND_INS: dict[model.Type, Any] = {model.FLOAT: 1.0, model.BOOL: True, model.COMPLEX: 1j}


def _dtype(numpy: Any) -> DType:
    found = find_dtype(numpy)
    assert found is not None
    return found


def common_dtype(*operands: Operand) -> DType:
    """Return torch's dtype for these operands."""

    def promoted(scalar: Any) -> DType:
        return _dtype(promotion.result_type(*[_stand_in(it, scalar) for it in operands]))

    found = promoted(1)
    if any(isinstance(it, Unknown) for it in operands) and found is not promoted(1.0):
        raise UndecidedError("whether a number is an int or a float")
    return found


def _stand_in(operand: Operand, scalar: Any) -> Any:
    if isinstance(operand, Tensor):
        is_constant = operand.constant is not None  # it may be a number that a trace wrapped
        return (
            operand.constant if is_constant else np.empty([0][: operand.rank], operand.dtype.numpy)
        )
    if isinstance(operand, Unknown):
        return _STAND_INS.get(operand.value.type, scalar)
    return 1 if isinstance(operand, SymInt) else operand


def dtype_or(code: int | None, default: DType) -> DType:
    return default if code is None else dtype_from_code(code)


def float_dtype(dtype: DType) -> DType:
    return _dtype(promotion.floating(dtype.numpy))


def wide_dtype(dtype: DType) -> DType:
    """Return the dtype that torch computes in."""
    return _dtype(promotion.opmath(dtype.numpy))


def is_exact(x: Tensor) -> bool:
    return x.dtype.category in ("bool", "int")


def is_complex(x: Tensor) -> bool:
    return x.dtype.category == "complex"


def real_only(x: Tensor) -> Tensor:
    if is_complex(x):
        raise UndecidedError("real numbers")
    return x


def cast(x: Operand, dtype: DType) -> Tensor:
    """Return a tensor, or a number as a tensor without dimensions, in `dtype`."""
    result: Tensor
    if not isinstance(x, Tensor):
        if is_known(x):
            with np.errstate(all="ignore"):
                array = np.array(x).astype(dtype.numpy)
            array.flags.writeable = False
            result = BUILDER.get().known(array)
        else:
            result = emit("scalar_tensor.", x, dtype=dtype)
            result.number = x if isinstance(x, SymInt) and dtype is DType.int64 else None
    elif x.dtype is dtype:
        result = x
    elif is_complex(x) and dtype.category in ("int", "float"):
        result = cast(x.real(), dtype)
    else:
        result = emit("to.dtype", x, dtype)
    return result


def promoted(*operands: Operand) -> list[Tensor]:
    dtype = common_dtype(*operands)
    return [cast(it, dtype) for it in operands]


def floating(x: Tensor) -> Tensor:
    return cast(x, float_dtype(x.dtype))


def pointwise(count: int = 1, *, is_floating: bool = True) -> Callable[[Rule], Rule]:
    """Give a rule its first `count` operands in the dtype that torch computes in."""

    def wrap(rule: Rule) -> Rule:
        @wraps(rule)
        def run(*arguments: Handle) -> Tensor:
            dtype = common_dtype(*arguments[:count])
            dtype = float_dtype(dtype) if is_floating else dtype
            operands = [cast(it, wide_dtype(dtype)) for it in arguments[:count]]
            return cast(rule(*operands, *arguments[count:]), dtype)

        return run

    return wrap


def widened(rule: Rule) -> Rule:
    """Compute in float32 where the first argument is a narrower float, and round at the end."""

    def recast(handle: Handle, convert: Callable[[DType], DType]) -> Handle:
        if isinstance(handle, list | tuple):
            return handle.__class__(recast(it, convert) for it in handle)
        is_float = isinstance(handle, Tensor) and handle.dtype.category == "float"
        return cast(handle, convert(handle.dtype)) if is_float else handle

    @wraps(rule)
    def run(*arguments: Handle) -> Handle:
        dtype = next(it for it in leaves(arguments) if isinstance(it, Tensor)).dtype
        if wide_dtype(dtype) is dtype:
            return rule(*arguments)
        return recast(rule(*recast(arguments, wide_dtype)), lambda _: dtype)

    return run


def number_of(x: Operand) -> Number | None:
    """Return a number, or the element of a constant tensor without dimensions, if it is known."""
    if isinstance(x, Tensor):
        return None if x.constant is None or x.rank else x.constant.item()
    return x if is_known(x) else None


def float_limits(dtype: DType) -> Any:
    if dtype.numpy.isbuiltin == 1:
        return np.finfo(dtype.numpy)
    import ml_dtypes  # slow, and imported already by whoever has such a dtype

    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def where(condition: Tensor, chosen: Operand, other: Operand) -> Tensor:
    return tensor_op("where.self", condition, chosen, other)


def full(shape: Sequence[Size], value: Operand, dtype: DType) -> Tensor:
    if isinstance(value, Tensor) or not is_known(value):
        return cast(value, dtype).expand(list(shape))
    result: Tensor = emit("full.", list(shape), value, dtype=dtype) if shape else cast(value, dtype)
    return result


def zeros_like(x: Tensor) -> Tensor:
    return full(x.shape, 0, x.dtype)


def arange(count: Size, dtype: DType = DType.int64) -> Tensor:
    return cast(emit("arange.start_step", 0, count, 1, dtype=DType.int64), dtype)


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """Return a vector that broadcasts along `dim` of a tensor with `rank` dimensions."""
    return vector[(..., *[None] * (rank - dim - 1))]


def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensor_op("cat.", list(tensors), dim)


def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensor_op("stack.", list(tensors), dim)


def replaced(shape: Shape, dim: int, *sizes: Size) -> Shape:
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: Shape = [1] * rank
    for shape in shapes:
        result = list(map(broadcast, result, [*[1] * (rank - len(shape)), *shape]))
    return result


def dim_of(x: Tensor, dim: int) -> int:
    return wrap_dim(dim, x.rank)


def fixed(size: Size) -> int:
    """Return a size that decides how many nodes a rule adds."""
    if isinstance(size, SymInt):
        raise UndecidedError(f"the size {size}")
    return size


def require_sizes(comparison: str, first: Size, second: Size, message: str) -> None:
    """Make each run check two sizes, as "ne" or another comparison says."""
    if (holds := call(f"{comparison}.int", first, second)) is not True:
        emit("_assert_scalar.", holds, message)


def can_be_one(size: Size) -> bool:
    return isinstance(size, SymInt) and not is_nonnegative(size - 2)
