"""Pointwise composites: activations, elementary functions and the parts of complex numbers."""

from __future__ import annotations

import math

from ivalue.passes.builder.handles import (
    Number,
    Operand,
    Tensor,
    call,
    emit_tensor,
    tensor_op,
)
from ivalue.passes.decompose.operands import (
    broadcast_shape,
    cast,
    common_dtype,
    float_limits,
    floating,
    full,
    is_complex,
    is_exact,
    pointwise,
    promoted,
    real_only,
    stack,
    where,
    wide_dtype,
    zeros_like,
)
from ivalue.passes.decompose.table import Rule, decomposition, normal_form
from ivalue.types.dtypes import DType
from ivalue.types.sizes import UndecidedError

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _on_floats(names: str, rule: Rule, operands: int = 1) -> None:
    decomposition(names)(pointwise(operands)(rule))


_on_floats("rsqrt", lambda x: x.sqrt().reciprocal())
_on_floats("exp2", lambda x: 2.0**x)
_on_floats("log2", lambda x: x.log() / math.log(2))
_on_floats("log10", lambda x: x.log() / math.log(10))
_on_floats("erfc", lambda x: 1 - x.erf())
_on_floats("special_ndtr", lambda x: (1 + (x * math.sqrt(0.5)).erf()) * 0.5)
_on_floats("deg2rad", lambda x: x * (math.pi / 180))
_on_floats("rad2deg", lambda x: x * (180 / math.pi))
_on_floats("frac", lambda x: x - x.trunc())
_on_floats("silu", lambda x: x * x.sigmoid())
_on_floats("mish", lambda x: x * x.softplus().tanh())
_on_floats("log_sigmoid", lambda x: -(-x).softplus())
_on_floats("hardsigmoid", lambda x: (x + 3).hardtanh(0, 6) / 6)
_on_floats("hardswish", lambda x: x * x.hardsigmoid())
_on_floats("leaky_relu", lambda x, slope: where(x > 0, x, x * slope))
_on_floats("hardshrink", lambda x, bound: where(x.abs() <= bound, 0, x))
_on_floats("softshrink", lambda x, bound: where(x.abs() <= bound, 0, x - x.sign() * bound))
_on_floats("special_entr", lambda x: where(x < 0, -math.inf, -x.xlogy(x)))
_on_floats("xlogy special_xlogy", lambda x, y: where(x.eq(0) & ~y.isnan(), 0, x * y.log()), 2)
_on_floats("special_xlog1py", lambda x, y: where(x.eq(0) & ~y.isnan(), 0, x * y.log1p()), 2)
_on_floats("copysign", lambda x, y: where(y.signbit(), -x.abs(), x.abs()), 2)
_on_floats("ldexp", lambda x, y: x * 2.0**y, 2)
decomposition("selu")(lambda x: x.elu(SELU_ALPHA, SELU_SCALE))
decomposition("celu")(lambda x, alpha: x.elu(alpha, 1, 1 / alpha))
decomposition("relu6")(lambda x: x.hardtanh(0, 6))
decomposition("square")(lambda x: x**2)
decomposition("trunc fix")(lambda x: x if is_exact(x) else where(x < 0, x.ceil(), x.floor()))
decomposition("signbit")(lambda x: x < 0 if is_exact(x) else (x < 0) | (x.reciprocal() < 0))
decomposition("isfinite")(lambda x: ~(x.isnan() | x.isinf()))
decomposition("isposinf")(lambda x: x.isinf() & (x > 0))
decomposition("isneginf")(lambda x: x.isinf() & (x < 0))
decomposition("threshold")(lambda x, bound, value: where(x <= bound, cast(value, x.dtype), x))
decomposition("masked_fill")(lambda x, mask, value: where(mask, cast(value, x.dtype), x))
decomposition("heaviside")(lambda x, at_zero: where(x.eq(0), at_zero, cast(x > 0, x.dtype)))
decomposition("fmax")(lambda x, y: where(y.isnan() | (x >= y), x, y))
decomposition("fmin")(lambda x, y: where(y.isnan() | (x <= y), x, y))
decomposition("_add_relu")(lambda x, y, alpha: call("add.Tensor", x, y, alpha=alpha).relu())
decomposition("addcmul")(pointwise(3, is_floating=False)(lambda x, a, b, k: x + a * k * b))
decomposition("addcdiv")(pointwise(3)(lambda x, a, b, k: x + a * k / b))


@decomposition("float_power")
def float_power(x: Operand, y: Operand) -> Tensor:
    dtype = DType.complex128 if common_dtype(x, y).category == "complex" else DType.float64
    return cast(x, dtype) ** cast(y, dtype)


@decomposition("lerp")
@pointwise(3)
def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    span = end - start
    return where(weight.abs() < 0.5, start + weight * span, end - span * (1 - weight))


@decomposition("log1p")
@pointwise()
def log1p(x: Tensor) -> Tensor:
    """The ratio makes up for what the sum has rounded away."""
    total = 1 + x
    ratio = x / (total - 1)
    return where(total.eq(1), x, total.log() * where(ratio.isnan(), 1, ratio))


@decomposition("expm1")
@pointwise()
def expm1(x: Tensor) -> Tensor:
    grown = x.exp()
    return where(x.abs() < 1, (x * 0.5).tanh() * (grown + 1), grown - 1)


@decomposition("sinc")
@pointwise()
def sinc(x: Tensor) -> Tensor:
    angle = where(x.eq(0), 1, x) * math.pi
    return where(x.eq(0), 1, angle.sin() / angle)


@decomposition("logit")
@pointwise()
def logit(x: Tensor, eps: float | None) -> Tensor:
    x = x if eps is None else where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


@decomposition("logaddexp")
@pointwise(2)
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    return where(x.isinf() & x.eq(y), x, real_only(x).maximum(y) + (-(x - y).abs()).exp().log1p())


_on_floats("logaddexp2", lambda x, y: (x * math.log(2)).logaddexp(y * math.log(2)) / math.log(2), 2)


@decomposition("hypot")
@pointwise(2)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = x.abs().maximum(y.abs()), x.abs().minimum(y.abs())
    ratio = small / where(large.eq(0), 1, large)
    return where(x.isinf() | y.isinf(), math.inf, large * (1 + ratio * ratio).sqrt())


@decomposition("atan2 arctan2")
@pointwise(2)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    ratio = where(y.eq(0) & ~x.isnan(), 0, where(y.isinf() & x.isinf(), 1, (y / x).abs()))
    return where(x.signbit(), math.pi - ratio.atan(), ratio.atan()).copysign(y)


@decomposition("gelu")
@pointwise()
def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (1 + ((x + x * x * x * GELU_CUBIC) * GELU_SCALE).tanh())
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).erf())


@decomposition("softplus")
@pointwise()
def softplus(x: Tensor, beta: Number, threshold: Number) -> Tensor:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@decomposition("elu")
@pointwise()
def elu(x: Tensor, alpha: Number, scale: Number, input_scale: Number) -> Tensor:
    return where(x > 0, x, (x * input_scale).expm1() * alpha).mul(scale)


@decomposition("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    shape = [weight.element_count, *[1] * (x.rank - 2)] if x.rank > 1 else []
    return where(x > 0, x, x * weight.reshape(shape))


@decomposition("rrelu")
def rrelu(x: Tensor, lower: float, upper: float, training: bool, *_: object) -> Tensor:
    if training:
        return where(x > 0, x, x * x.uniform(lower, upper))
    return x.leaky_relu((lower + upper) / 2)


@decomposition("glu")
def glu(x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * x.narrow(dim, half, half).sigmoid()


@normal_form("clamp.Tensor")
@decomposition("clamp clip")
def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    dtype = common_dtype(*[it for it in (x, low, high) if it is not None])
    operands = [None if it is None else cast(it, dtype) for it in (x, low, high)]
    return emit_tensor("clamp.Tensor", *operands)


@decomposition("clamp.Tensor")
def bounded(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


decomposition("clamp_min")(lambda x, low: clamp(x, low, None))
decomposition("clamp_max")(lambda x, high: clamp(x, None, high))
decomposition("hardtanh")(lambda x, low, high: clamp(x, cast(low, x.dtype), cast(high, x.dtype)))


@decomposition("nan_to_num")
def nan_to_num(x: Tensor, nan: Number, high: Number, low: Number) -> Tensor:
    if is_exact(x):
        return x
    if is_complex(x):
        return nan_to_num(x.view_as_real(), nan, high, low).view_as_complex()
    largest = float(float_limits(x.dtype).max)
    result = where(x.isnan(), 0 if nan is None else nan, x)
    result = where(x.eq(math.inf), largest if high is None else high, result)
    return where(x.eq(-math.inf), -largest if low is None else low, result)


@decomposition("isclose")
def isclose(x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    a, b = (cast(floating(it), wide_dtype(floating(it).dtype)) for it in (x, y))
    distance = (a - b).abs()
    close = x.eq(y) | (distance.isfinite() & (distance <= b.abs() * rtol + atol))
    return close | (x.isnan() & y.isnan()) if equal_nan else close


@decomposition("complex")
def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    shape = broadcast_shape(real.shape, imag.shape)
    return stack([it.expand(shape) for it in promoted(real, imag)], -1).view_as_complex()


@decomposition("angle")
def angle(x: Tensor) -> Tensor:
    if is_complex(x):
        return tensor_op("atan2.", x.imag(), x.real())
    x = floating(x)
    return where(x.isnan(), x, where(x < 0, full([], math.pi, x.dtype), zeros_like(x)))


@decomposition("view.dtype")
def reinterpreted(x: Tensor, code: int) -> Tensor:
    if code != x.dtype.code:
        raise UndecidedError("the bits of a tensor")
    return x


decomposition("real")(lambda x: x.view_as_real()[..., 0] if is_complex(x) else x)
decomposition("imag")(lambda x: x.view_as_real()[..., 1])
decomposition("polar")(lambda size, turn: from_parts(size * turn.cos(), size * turn.sin()))
decomposition("conj _conj conj_physical _conj_physical")(
    lambda x: from_parts(x.real(), -x.imag()) if is_complex(x) else x
)
decomposition("sgn")(lambda x: x / where(x.eq(0), 1, x.abs()) if is_complex(x) else x.sign())
decomposition("isreal")(lambda x: x.imag().eq(0) if is_complex(x) else full(x.shape, 1, DType.bool))
