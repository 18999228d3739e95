"""The normal forms of the core's pointwise operators, and the other names that they go by."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from ivalue.passes.builder.handles import (
    Number,
    Operand,
    Tensor,
    call,
    emit,
    emit_tensor,
    tensor_op,
)
from ivalue.passes.decompose.operands import (
    broadcast_shape,
    cast,
    common_dtype,
    float_dtype,
    floating,
    full,
    is_complex,
    is_exact,
    number_of,
    promoted,
    where,
    wide_dtype,
)
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, SymInt, is_nonnegative

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def _size_in(x: Operand) -> Size | None:
    """Return the int that an operand is, so that the arithmetic of traced sizes stays symbolic."""
    if isinstance(x, Tensor):
        return x.number
    return x if type(x) in (int, SymInt) else None


def _binary(
    name: str,
    x: Operand,
    y: Operand,
    on_sizes: Callable[[Size, Size], Size] | None = None,
    dtype: DType | None = None,
) -> Tensor:
    dtype = dtype or common_dtype(x, y)
    first, second = _size_in(x), _size_in(y)
    if on_sizes and first is not None and second is not None and dtype is DType.int64:
        return cast(on_sizes(first, second), dtype)
    if dtype is DType.bool:
        return tensor_op(f"logical_{_ON_BOOLS[name.partition('.')[0]]}.", x, cast(y, dtype))
    # Torch does not round a number to a narrow float before it computes with it.
    has_number = any(not isinstance(it, Tensor) or it.dtype.itemsize > 2 for it in (x, y))
    inner = wide_dtype(dtype) if has_number else dtype
    return cast(emit_tensor(name, cast(x, inner), cast(y, inner)), dtype)


def _scaled(x: Operand, y: Operand, alpha: Number) -> Operand:
    if number_of(alpha) == 1:
        return y
    dtype = common_dtype(x, y)
    return cast(cast(y, wide_dtype(dtype)) * cast(alpha, wide_dtype(dtype)), dtype)


@normal_form("add.Tensor")
@decomposition("add.Scalar")
def add(x: Operand, y: Operand, alpha: Number) -> Tensor:
    return _binary("add.Tensor", x, _scaled(x, y, alpha), operator.add, common_dtype(x, y))


@normal_form("sub.Tensor")
@decomposition("sub.Scalar subtract")
def sub(x: Operand, y: Operand, alpha: Number) -> Tensor:
    return _binary("sub.Tensor", x, _scaled(x, y, alpha), operator.sub, common_dtype(x, y))


@normal_form("mul.Tensor")
@decomposition("mul.Scalar multiply")
def mul(x: Operand, y: Operand) -> Tensor:
    if number_of(x) == 1 or number_of(y) == 1:
        return cast(y if number_of(x) == 1 else x, common_dtype(x, y))
    return _binary("mul.Tensor", x, y, operator.mul)


@normal_form("div.Tensor div.Tensor_mode")
@decomposition("div.Scalar div.Scalar_mode divide true_divide")
def div(x: Operand, y: Operand, mode: str | None = None) -> Tensor:
    dtype = common_dtype(x, y)
    if mode is None:
        if number_of(y) == 1:
            return cast(x, float_dtype(dtype))
        return _binary("div.Tensor", x, y, dtype=float_dtype(dtype))
    first, second = _size_in(x), _size_in(y)
    is_size = first is not None and second is not None and second != 0 and dtype is DType.int64
    if is_size and (mode == "floor" or all(map(is_nonnegative, (first, second)))):
        return cast(first // second, dtype)  # type: ignore[operator]
    if dtype.category == "int":
        return emit_tensor("div.Tensor_mode", *promoted(x, y), rounding_mode=mode)
    x, y = cast(x, wide_dtype(dtype)), cast(y, wide_dtype(dtype))
    if mode == "trunc":
        return cast(cast(x / y, dtype).trunc(), dtype)
    # The quotient of what is left after the remainder is whole but for its rounding.
    left, plain = x.fmod(y), x / y
    is_rounded_up = ((left < 0) & (y > 0)) | ((left > 0) & (y < 0))
    quotient = ((x - left) / y).round() - cast(is_rounded_up, x.dtype)
    signed = where(quotient.abs() > 0, quotient, plain * 0)
    return cast(where(y.eq(0), plain, signed).detach(), dtype)


def _sign_rule(name: str, x: Operand, y: Operand) -> Tensor:
    on_sizes = operator.mod if name == "remainder.Tensor" and _size_in(y) != 0 else None
    return _binary(name, x, y, on_sizes)


for _name in "remainder", "fmod":
    normal_form(f"{_name}.Tensor")(decomposition(_name)(partial(_sign_rule, f"{_name}.Tensor")))
decomposition("floor_divide")(lambda x, y: div(x, y, "floor"))
decomposition("rsub")(lambda x, y, alpha: sub(y, x, alpha))

_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0: lambda x: full(x.shape, 1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.sqrt().reciprocal(),
    -1: lambda x: x.reciprocal(),
    -2: lambda x: (x * x).reciprocal(),
}


@normal_form("pow.Tensor_Tensor")
@decomposition("pow")
def power(x: Operand, y: Operand) -> Tensor:
    dtype, exponent = common_dtype(x, y), number_of(y)
    if exponent in _POWERS and (dtype.category != "int" or exponent in (0, 1, 2, 3)):
        return cast(_POWERS[exponent](cast(x, wide_dtype(dtype))), dtype)
    return _binary("pow.Tensor_Tensor", x, y)


normal_form("maximum")(decomposition("max.other")(partial(_binary, "maximum.")))
normal_form("minimum")(decomposition("min.other")(partial(_binary, "minimum.")))


def _compare(name: str, x: Operand, y: Operand) -> Tensor:
    dtype = common_dtype(x, y)
    dtype = DType.uint8 if dtype is DType.bool and name != "eq" else dtype
    return emit_tensor(f"{name}.Tensor", cast(x, dtype), cast(y, dtype))


for _name, _aliases in ("eq", ""), ("lt", "less"), ("le", "less_equal"):
    normal_form(f"{_name}.Tensor")(decomposition(f"{_name} {_aliases}")(partial(_compare, _name)))
decomposition("gt greater")(lambda x, y: _compare("lt", y, x))
decomposition("ge greater_equal")(lambda x, y: _compare("le", y, x))
decomposition("ne not_equal")(lambda x, y: ~_compare("eq", x, y))


def _logical(name: str, *operands: Operand) -> Tensor:
    return emit_tensor(f"logical_{name}.", *[cast(it, DType.bool) for it in operands])


def _bitwise(name: str, *operands: Operand) -> Tensor:
    if common_dtype(*operands) is DType.bool:
        return _logical(name, *operands)
    return emit_tensor(f"bitwise_{name}.{'Tensor' * (name != 'not')}", *promoted(*operands))


for _name in "not", "and", "or", "xor":
    normal_form(f"logical_{_name}")(partial(_logical, _name))
normal_form("bitwise_not")(partial(_bitwise, "not"))
for _name, _short in {
    **{it: it for it in ("and", "or", "xor")},
    "left_shift": "lshift",
    "right_shift": "rshift",
}.items():
    normal_form(f"bitwise_{_name}.Tensor")(_rule := partial(_bitwise, _name))
    decomposition(f"bitwise_{_name} __{_short}__")(_rule)


@normal_form("where.self")
@decomposition("where.ScalarSelf where.ScalarOther where.Scalar")
def choose(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    x, y = promoted(x, y)
    if condition.constant is not None and condition.constant.all() == condition.constant.any():
        chosen: Tensor = x if condition.constant.all() else y
        return chosen.expand(broadcast_shape(condition.shape, x.shape, y.shape))
    return emit_tensor("where.self", cast(condition, DType.bool), x, y)


def _on_floats(name: str, x: Tensor) -> Tensor:
    return emit_tensor(f"{name}.", floating(x))


def _rounding(name: str, x: Tensor) -> Tensor:
    return x if is_exact(x) else emit_tensor(f"{name}.", x)


def _classifying(name: str, x: Tensor) -> Tensor:
    if is_complex(x):
        return _classifying(name, x.real()) | _classifying(name, x.imag())
    return full(x.shape, False, DType.bool) if is_exact(x) else emit_tensor(f"{name}.", x)


for _name in ["reciprocal", "sqrt", "exp", "log", "erf", "sigmoid"]:
    normal_form(_name)(partial(_on_floats, _name))
for _name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]:
    normal_form(_name)(partial(_on_floats, _name))
    normal_form(f"a{_name}")(decomposition(f"arc{_name}")(partial(_on_floats, f"a{_name}")))
for _name in "floor", "ceil", "round":
    normal_form(_name)(partial(_rounding, _name))
for _name in "isnan", "isinf":
    normal_form(_name)(partial(_classifying, _name))


@normal_form("round.decimals")
@decomposition("special_round")
def round_to(x: Tensor, decimals: int) -> Tensor:
    wide, scale = cast(x, wide_dtype(x.dtype)), 10.0 ** abs(decimals)
    rounded = (wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale
    return cast(rounded, x.dtype)


@normal_form("abs")
@decomposition("absolute prim::abs")
def absolute(x: Tensor) -> Tensor:
    return tensor_op("hypot.", x.real(), x.imag()) if is_complex(x) else emit_tensor("abs.", x)


@normal_form("neg")
@decomposition("negative")
def negative(x: Tensor) -> Tensor:
    return emit_tensor("neg.", x) if x.number is None else cast(-x.number, x.dtype)


normal_form("sign")(lambda x: x if x.dtype is DType.bool else emit("sign.", x))
for _alias in ["erf", "erfc", "exp2", "expm1", "log1p", "logit", "sinc"]:
    decomposition(f"special_{_alias}")(partial(call, f"{_alias}."))
decomposition("special_expit")(partial(call, "sigmoid."))
