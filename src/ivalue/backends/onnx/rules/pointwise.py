"""Operators that work element by element. Those that lack a float64 kernel get a formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ivalue.backends.onnx.dtypes import computing_dtype, has_kernel
from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Var
from ivalue.backends.onnx.writer import SMALL, Writer
from ivalue.passes.builder.handles import Tensor, is_known
from ivalue.types.dtypes import DType

_ERF_IS_ONE = 6.0
_ERF_POINTS = 20
_HUGE = 1e150


def is_single(x: Tensor, *options: Any) -> bool:
    """Whether the runtime's activations take it, with options that are known."""
    return x.dtype in (DType.float32, DType.float16) and is_known(options)


def log1p(g: Writer, x: Var) -> Var:
    """The quotient makes up for the rounding of the sum."""
    grown = x + 1
    plain = g.op("Log", grown)
    return g.where(grown.eq(1), x, g.where(x > _HUGE, plain, plain * (x / (grown - 1))))


def _atan(g: Writer, x: Var) -> Var:
    """Add to the float32 result the tangent of its error."""
    rough = g.cast(g.op("Atan", g.cast(x, DType.float32)), x.dtype)
    x, sin, cos = g.op("Clip", x, -_HUGE, _HUGE), g.op("Sin", rough), g.op("Cos", rough)
    return rough + (x * cos - sin) / (cos + x * sin)


def _cosh(g: Writer, x: Var) -> Var:
    return (g.op("Exp", x) + g.op("Exp", -x)) * 0.5


def _asinh(g: Writer, x: Var) -> Var:
    size = g.op("Abs", x)
    small = log1p(g, size + size * size / (1 + g.op("Sqrt", 1 + size * size)))
    return g.op("Sign", x) * g.where(size > _HUGE, g.op("Log", size) + math.log(2), small)


def _erf(g: Writer, x: Var) -> Var:
    """Its integral by Gauss-Legendre quadrature, of which the integrand's symmetry saves half."""
    points, weights = (it[_ERF_POINTS:] for it in np.polynomial.legendre.leggauss(2 * _ERF_POINTS))
    near = g.op("Clip", x, -_ERF_IS_ONE, _ERF_IS_ONE)
    heights = g.op("Exp", g.op("Unsqueeze", near * near, [-1]) * -(points**2))
    area = g.op("ReduceSum", heights * (weights * (2 / math.sqrt(math.pi))), [-1], keepdims=0)
    return g.where(g.op("Abs", x) >= _ERF_IS_ONE, g.op("Sign", x), near * area)


_IN_FLOAT64: dict[str, Callable[[Writer, Var], Var]] = {
    "Tan": lambda g, x: g.op("Sin", x) / g.op("Cos", x),
    "Atan": _atan,
    "Asin": lambda g, x: _atan(g, x / g.op("Sqrt", (1 - x) * (1 + x))),
    "Acos": lambda g, x: _atan(g, g.op("Sqrt", (1 - x) / (1 + x))) * 2,
    "Cosh": _cosh,
    "Sinh": lambda g, x: g.op("Tanh", x) * _cosh(g, x),
    "Asinh": _asinh,
    "Acosh": lambda g, x: log1p(g, x - 1 + g.op("Sqrt", x - 1) * g.op("Sqrt", x + 1)),
    "Atanh": lambda g, x: (log1p(g, x) - log1p(g, -x)) * 0.5,
    "Erf": _erf,
}


def _function(kind: str, g: Writer, x: Var) -> Var:
    lacks_kernel = x.dtype is DType.float64 and not has_kernel(kind, x.dtype)
    return _IN_FLOAT64[kind](g, x) if lacks_kernel else g.op(kind, x)


FUNCTIONS = {
    kind.lower(): partial(_function, kind)
    for kind in (*_IN_FLOAT64, "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "IsNaN", "IsInf")
}
"""Those that numbers have too."""
for _name, _write in FUNCTIONS.items():
    if _name != "log":
        rule(_name)(_write)


@rule("log")
def log(g: Writer, x: Var) -> Var:
    """ONNX Runtime's float32 sigmoid is exact only beside 1, and gives 0 from -18 on."""
    made = g.makers.get(x)
    logit = made.inputs[0] if made and made.kind == "Sigmoid" else None
    if logit is None or x.dtype is not DType.float32:
        return g.op("Log", x)
    return -softplus(g, -logit, 1, 20)


for _kind in "Neg", "Abs", "Floor", "Ceil", "Round", "Reciprocal", "Sigmoid":
    rule(_kind.lower())(lambda g, x, kind=_kind: g.op(kind, x))
for _name, _kind in {
    "add.Tensor": "Add",
    "sub.Tensor": "Sub",
    "div.Tensor": "Div",
    "eq.Tensor": "Equal",
    "lt.Tensor": "Less",
    "le.Tensor": "LessOrEqual",
    "maximum": "Max",
    "minimum": "Min",
    **{f"logical_{it.lower()}": it for it in ("And", "Or", "Xor")},
    **{f"bitwise_{it.lower()}.Tensor": f"Bitwise{it}" for it in ("And", "Or", "Xor")},
}.items():
    rule(_name)(lambda g, x, y, *_, kind=_kind: g.op(kind, x, y))
rule("logical_not")(lambda g, x: ~x)
rule("bitwise_not")(lambda g, x: g.op("BitwiseNot", x))
rule("relu")(lambda g, x: g.op("Relu", x) if x.dtype.category == "float" else g.op("Max", x, 0))
rule("sign")(lambda g, x: g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype))


@rule("mul.Tensor")
def mul(g: Writer, x: Var, y: Var) -> Var:
    """Runtimes know a normalization that is written by hand by its Div."""
    inverse = g.makers.get(y)
    root = inverse.inputs[0] if inverse and inverse.kind == "Reciprocal" else None
    is_root = root is not None and root in g.makers and g.makers[root].kind == "Sqrt"
    return x / root if is_root and x.dtype is DType.float32 else x * y


@rule("where.self")
def where(g: Writer, condition: Var, x: Var, y: Var) -> Var:
    if x.dtype is DType.bool:
        return (condition & x) | (~condition & y)
    if x.dtype.category != "float" or _may_be_negative_zero(x) == _may_be_negative_zero(y):
        return g.where(condition, x, y)
    # ONNX Runtime keeps the sign of a zero only from the last operand, and swaps them for a Not.
    chosen: Any = condition
    while (made := g.makers.get(chosen)) and made.kind == "Not":
        chosen, x, y = made.inputs[0], y, x
    if _may_be_negative_zero(x):
        chosen, x, y = g.op("Xor", chosen, True), y, x
    return g.where(chosen, x, y)


def _may_be_negative_zero(x: Var) -> bool:
    if x.constant is None or x.constant.size > SMALL:
        return True
    return bool(np.signbit(x.constant[x.constant == 0]).any())


@rule("remainder.Tensor")
def remainder(g: Writer, x: Var, y: Var) -> Var:
    if x.dtype.category == "int":
        if x.dims and y.constant is None:  # the runtime refuses a 0 even with nothing to divide
            y = y + g.cast(g.op("Size", x).eq(0) & y.eq(0), y.dtype)
        return x % y
    left = g.op("Mod", x, y, fmod=1)
    return g.where(((left < 0) & (y > 0)) | ((left > 0) & (y < 0)), left + y, left)


@rule("fmod.Tensor")
def fmod(g: Writer, x: Var, y: Var) -> Var:
    """The runtime would take ints through float64."""
    return x - x / y * y if x.dtype.category == "int" else g.op("Mod", x, y, fmod=1)


rule("div.Tensor_mode")(lambda g, x, y, mode: x // y if mode == "floor" else x / y)


@rule("pow.Tensor_Tensor")
def power(g: Writer, x: Var, y: Var) -> Var:
    """Ints go by repeated squaring, since the runtime would take them through float64."""
    if x.dtype.category != "int":
        return g.op("Pow", x, g.cast(y, computing_dtype("Pow", y.dtype)))

    def step(_: Var, result: Var, base: Var, left: Var) -> list[Any]:
        result, left = g.where((left % 2).eq(1), result * base, result), left / 2
        return [g.op("ReduceMax", left, keepdims=0) > 0, result, base * base, left]

    base, exponent = (g.cast(it, DType.int64) for it in (x, y))
    start = g.where((exponent < 0) & ~g.op("Abs", base).eq(1), g.var(0), 1)
    return g.cast(g.loop(64, True, [start, base, g.op("Abs", exponent)], step)[0], x.dtype)


def _power_of_two(g: Writer, count: Var, dtype: DType) -> Var:
    """Return 0 for a count that shifts every bit out."""
    bits = 8 * dtype.itemsize
    table = np.array([*(1 << at for at in range(bits)), 0], np.uint64).astype(np.int64)
    count = g.cast(count, DType.int64)
    return g.op("Gather", table, g.op("Clip", count, -1, bits))


@rule("bitwise_left_shift.Tensor")
def shift_left(g: Writer, x: Var, count: Var) -> Var:
    return g.cast(g.cast(x, DType.int64) * _power_of_two(g, count, x.dtype), x.dtype)


@rule("bitwise_right_shift.Tensor")
def shift_right(g: Writer, x: Var, count: Var) -> Var:
    wide, divisor = g.cast(x, DType.int64), _power_of_two(g, count, x.dtype)
    sign = -g.cast(wide < 0, DType.int64)
    return g.cast(g.where(divisor > 0, wide // g.op("Max", divisor, 1), sign), x.dtype)


@rule("clamp.Tensor", when=lambda x, *bounds: not any(it is not None and it.rank for it in bounds))
def clamp(g: Writer, x: Var, low: Var | None, high: Var | None) -> Var:
    """A bound that is left out would stand for the largest finite number."""
    if x.dtype.category == "float":
        return g.op(
            "Clip", x, -math.inf if low is None else low, math.inf if high is None else high
        )
    return g.op("Clip", x, low, high)


# Activations that runtimes fuse with the layer before them

rule("gelu", when=is_single)(lambda g, x, form: g.op("Gelu", x, approximate=form))
rule("leaky_relu", when=is_single)(lambda g, x, slope: g.op("LeakyRelu", x, alpha=float(slope)))
rule("hardsigmoid", when=is_single)(lambda g, x: g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
rule("hardswish", when=is_single)(lambda g, x: g.op("HardSwish", x))
rule("mish", when=is_single)(lambda g, x: x * g.op("Tanh", g.op("Softplus", x)))


@rule("elu", when=lambda x, *options: is_single(x, *options) and options[1:] == (1, 1))
def elu(g: Writer, x: Var, alpha: float, *_: float) -> Var:
    return g.op("Elu", x, alpha=float(alpha))


@rule(
    "softplus", when=lambda x, beta, limit: is_single(x, beta, limit) and limit >= 20 and beta > 0
)
def softplus(g: Writer, x: Var, beta: float, _: float) -> Var:
    """Past such a threshold, float32 does not tell the curve from the line."""
    # ONNX Runtime's own Softplus takes four times as long as these steps do.
    scaled = x if beta == 1 else x * beta
    grown = g.op("Exp", g.op("Min", scaled, 20.0))
    total = grown + 1.0
    curve = g.op("Max", g.op("Log", total) + (grown - (total - 1.0)) / total, scaled)
    return curve if beta == 1 else curve / beta


@rule("prelu", when=lambda x, weight: is_single(x) and x.rank > 1)
def prelu(g: Writer, x: Var, weight: Var) -> Var:
    return g.op("PRelu", x, g.reshape(weight, [-1, *[1] * (x.rank - 2)]))
