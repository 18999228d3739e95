"""Complex tensors, as their real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ivalue.backends.onnx.rules.pointwise import FUNCTIONS
from ivalue.backends.onnx.table import RULES, rule
from ivalue.backends.onnx.values import PARTS, Complex, Unsupported, Var
from ivalue.backends.onnx.writer import Writer
from ivalue.types.dtypes import DType
from ivalue.types.symbols import qualified

on_complex = partial(rule, of=Complex)
_LINEAR = """clone neg add.Tensor sub.Tensor where.self reshape unsqueeze squeeze.dims permute
    expand slice.Tensor select.int cat flip split_with_sizes index_select gather index.Tensor
    index_put scatter.src sum.dim_IntList cumsum"""


def _part(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_part(name, it) for it in value]
    return getattr(value, name) if isinstance(value, Complex | complex) else value


def by_parts(name: str, g: Writer, *arguments: Any) -> Any:
    """Apply the rule for real tensors to each part."""
    write = RULES[None, name].write
    real, imag = (write(g, *_part(it, list(arguments))) for it in ("real", "imag"))
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


for _name in qualified(_LINEAR):
    on_complex(_name)(partial(by_parts, _name))
on_complex("constant_pad_nd")(
    lambda g, x, pads, value: by_parts("aten::constant_pad_nd", g, x, pads, complex(value))
)
on_complex("view_as_real")(lambda g, x: x.packed())
on_complex("eq.Tensor")(lambda g, x, y: x.real.eq(y.real) & x.imag.eq(y.imag))


@rule("view_as_complex")
def view_as_complex(g: Writer, pair: Var) -> Complex:
    if pair.dtype not in PARTS.values():
        raise Unsupported(f"ONNX has no form for complex numbers of two {pair.dtype.name}")
    return Complex.of_pair(pair)


@on_complex("scatter_reduce.two")
def scatter_sum(g: Writer, *arguments: Any) -> Any:
    if arguments[4] != "sum":
        raise Unsupported("complex tensors are only added by a scatter")
    return by_parts("aten::scatter_reduce.two", g, *arguments)


@on_complex("to.dtype")
def to(g: Writer, x: Complex, code: int, *_: object) -> Complex | Var:
    if (dtype := DType(code)) in PARTS:
        return Complex(g.cast(x.real, PARTS[dtype]), g.cast(x.imag, PARTS[dtype]))
    return g.cast(x.real, dtype) | g.cast(x.imag, dtype)


def _product(times: Callable[[Var, Var], Var], x: Complex, y: Complex) -> Complex:
    real = times(x.real, y.real) - times(x.imag, y.imag)
    return Complex(real, times(x.real, y.imag) + times(x.imag, y.real))


def _times(x: Complex, y: Complex) -> Complex:
    return _product(Var.__mul__, x, y)


def _scale(g: Writer, x: Complex) -> Var:
    """Return what the parts are divided by so that their squares neither overflow nor vanish."""
    largest = g.op("Max", g.op("Abs", x.real), g.op("Abs", x.imag))
    return g.where(largest.eq(0), 1, largest)


def _magnitude(g: Writer, x: Complex) -> Var:
    scale = _scale(g, x)
    real, imag = x.real / scale, x.imag / scale
    return g.op("Sqrt", real * real + imag * imag) * scale


@on_complex("reciprocal")
def reciprocal(g: Writer, x: Complex) -> Complex:
    size = _magnitude(g, x)
    return Complex(x.real / size / size, -x.imag / size / size)


def _sign_of(g: Writer, x: Var) -> Var:
    return g.where((x < 0) | (1 / x < 0), g.cast(-1, x.dtype), 1)


@on_complex("exp")
def exp(g: Writer, x: Complex) -> Complex:
    size = g.op("Exp", x.real)
    return Complex(size * g.op("Cos", x.imag), size * g.op("Sin", x.imag))


@on_complex("log")
def log(g: Writer, x: Complex) -> Complex:
    slope = FUNCTIONS["atan"](g, g.where(x.imag.eq(0), 0, x.imag / x.real))
    angle = g.where(_sign_of(g, x.real) < 0, slope + _sign_of(g, x.imag) * math.pi, slope)
    return Complex(g.op("Log", _magnitude(g, x)), angle)


@on_complex("sqrt")
def sqrt(g: Writer, x: Complex) -> Complex:
    large = g.op("Sqrt", (_magnitude(g, x) + g.op("Abs", x.real)) * 0.5)
    small, is_left = g.where(large.eq(0), 0, g.op("Abs", x.imag) / (large * 2)), x.real < 0
    imag = g.where(is_left, large, small) * _sign_of(g, x.imag)
    return Complex(g.where(is_left, small, large), imag)


@on_complex("pow.Tensor_Tensor")
def power(g: Writer, x: Complex, y: Complex) -> Complex:
    result = exp(g, _times(y, log(g, x)))
    is_zero = x.real.eq(0) & x.imag.eq(0) & (y.real >= 0) & y.imag.eq(0)
    real = g.where(is_zero, g.cast(y.real.eq(0), y.real.dtype), result.real)
    return Complex(real, g.where(is_zero, 0, result.imag))


@on_complex("tanh")
def tanh(g: Writer, x: Complex) -> Complex:
    """By the formula for a sum, which does not overflow."""
    real, imag = g.op("Tanh", x.real), FUNCTIONS["tan"](g, x.imag)
    return _times(Complex(real, imag), reciprocal(g, Complex(real * 0 + 1, real * imag)))


@on_complex("sigmoid")
def sigmoid(g: Writer, x: Complex) -> Complex:
    half = tanh(g, Complex(x.real * 0.5, x.imag * 0.5))
    return Complex(half.real * 0.5 + 0.5, half.imag * 0.5)


def _trigonometric(first: str, second: str, sign: int, g: Writer, x: Complex) -> Complex:
    """Each of sin, cos, sinh and cosh is two products of a function of each part."""
    even, odd = ("cos", "sin") if first.endswith("h") else ("cosh", "sinh")
    real = FUNCTIONS[first](g, x.real) * FUNCTIONS[even](g, x.imag)
    return Complex(real, FUNCTIONS[second](g, x.real) * FUNCTIONS[odd](g, x.imag) * sign)


for _name, _other in ("sin", "cos"), ("cos", "sin"), ("sinh", "cosh"), ("cosh", "sinh"):
    on_complex(_name)(partial(_trigonometric, _name, _other, -1 if _name == "cos" else 1))
on_complex("mul.Tensor")(lambda g, x, y: _times(x, y))
on_complex("div.Tensor")(lambda g, x, y: _times(x, reciprocal(g, y)))
on_complex("matmul")(lambda g, x, y: _product(Var.__matmul__, x, y))
