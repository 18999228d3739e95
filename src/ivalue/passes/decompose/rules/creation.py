"""Casts, copies, new tensors, random draws, and queries that a type answers."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ivalue.operators.dims import wrap_dim
from ivalue.passes.builder.handles import (
    Handle,
    Number,
    Operand,
    Shape,
    Tensor,
    call,
    emit,
    emit_tensor,
    is_known,
    leaves,
    tensor_op,
)
from ivalue.passes.decompose.operands import (
    arange,
    cast,
    common_dtype,
    dtype_or,
    full,
    real_only,
    require_sizes,
    stack,
    where,
    wide_dtype,
)
from ivalue.passes.decompose.table import Rule, decomposition, normal_form
from ivalue.tensors.devices import CPU
from ivalue.types.dtypes import DType, dtype_from_code
from ivalue.types.sizes import Size, UndecidedError, maximum

FLOAT32, FLOAT64, INT64 = DType.float32, DType.float64, DType.int64


def to(x: Tensor, code: int | None, *_: object) -> Tensor:
    return cast(x, dtype_or(code, x.dtype))


def _on(device: Any, x: Tensor) -> Tensor:
    if device is not None and device != CPU:
        raise UndecidedError(f"the device {device}")
    return x


normal_form("to.dtype")(decomposition("to.prim_dtype")(to))
decomposition("to.dtype_layout _to_copy")(lambda x, code, _, on, *rest: _on(on, to(x, code)))
decomposition("to.device to.prim_Device")(lambda x, on, code, *_: _on(on, to(x, code)))
decomposition("to.other type_as")(lambda x, other, *_: cast(x, other.dtype))
for _dtype in list(DType)[: FLOAT64.code + 1]:  # old traces cast with these
    decomposition(f"_cast_{_dtype.scalar_name}")(lambda x, _, dtype=_dtype: cast(x, dtype))
decomposition("copy")(lambda x, source, *_: _fitted(source, x))
decomposition("fill")(lambda x, value: full(x.shape, value, x.dtype))
decomposition("zero")(lambda x: full(x.shape, 0, x.dtype))
normal_form("clone")(lambda x, *_: x)
decomposition(
    """to.prim_other cpu alias contiguous lift lift_fresh lift_fresh_copy _lazy_clone positive
    resolve_conj resolve_neg detach"""
)(lambda x, *_: x)
decomposition("data prim::data")(lambda x: x.detach())


def _fitted(source: Tensor, target: Tensor) -> Tensor:
    kept = source.shape[max(source.rank - target.rank, 0) :]
    return cast(source, target.dtype).reshape(kept).expand(target.shape)


@decomposition("_autocast_to_full_precision")
def to_full_precision(x: Tensor, on_cuda: bool, on_cpu: bool) -> Tensor:
    return cast(x, FLOAT32) if on_cpu and x.dtype in (DType.float16, DType.bfloat16) else x


@decomposition("_autocast_to_reduced_precision")
def to_reduced_precision(x: Tensor, on_cuda: bool, on_cpu: bool, _: int, code: int) -> Tensor:
    return to(x, code) if on_cpu and x.dtype is FLOAT32 else x


# Queries

decomposition("size sym_size")(lambda x: x.shape)
normal_form("size.int")(decomposition("sym_size.int")(lambda x, dim: x.shape[dim]))
decomposition("len.Tensor")(lambda x: x.shape[0])
decomposition("dim")(lambda x: x.rank)
decomposition("numel sym_numel")(lambda x: x.element_count)
decomposition("prim::dtype")(lambda x: x.dtype.code)
decomposition("prim::device")(lambda x: CPU)
decomposition("prim::is_cpu")(lambda x: True)
decomposition("prim::is_cuda prim::is_meta prim::is_mps prim::is_xpu prim::is_quantized")(
    lambda x: False
)
decomposition("is_floating_point")(lambda x: x.dtype.category == "float")
decomposition("is_complex")(lambda x: x.dtype.category == "complex")
decomposition("element_size")(lambda x: x.dtype.itemsize)
decomposition("_shape_as_tensor")(lambda x: call("tensor.", x.shape, dtype=INT64))
normal_form("Int.Tensor")(
    decomposition("IntImplicit")(lambda x: emit("Int.Tensor", x) if x.number is None else x.number)
)
decomposition("FloatImplicit")(partial(call, "Float.Tensor"))
decomposition("is_nonzero")(partial(call, "Bool.Tensor"))
decomposition("_assert_async")(
    lambda x, message="expected a tensor that is not zero": emit(
        "_assert_scalar.", call("Bool.Tensor", x), message
    )
)


@decomposition("_assert_tensor_metadata")
def require_type(
    x: Tensor, shape: Shape | None, strides: object, code: int | None, *_: object
) -> None:
    message = "a tensor does not have the dtype or shape that is expected of it"
    if code not in (None, x.dtype.code) or (shape is not None and len(shape) != x.rank):
        emit("_assert_scalar.", False, message)
    for pair in zip(x.shape, shape or (), strict=False):
        require_sizes("eq", *pair, message)


@decomposition("item _local_scalar_dense ScalarImplicit")
def item(x: Tensor) -> Number:
    name = {"bool": "Bool", "int": "Int", "float": "Float"}[real_only(x).dtype.category]
    return call(f"{name}.Tensor", x)


@decomposition("prim::NumToTensor")
def number_to_tensor(number: Number) -> Tensor:
    dtype = common_dtype(number)
    return cast(number, {FLOAT32: FLOAT64, DType.complex64: DType.complex128}.get(dtype, dtype))


# New tensors


@normal_form("full")
def filled(shape: Shape, value: Number, code: int | None, *_: object) -> Tensor:
    return full(shape, value, common_dtype(value) if code is None else dtype_from_code(code))


normal_form("scalar_tensor")(lambda value, code, *_: cast(value, dtype_or(code, FLOAT32)))
decomposition("full_like")(lambda x, value, code, *_: full(x.shape, value, dtype_or(code, x.dtype)))
decomposition("new_full")(lambda x, shape, it, code, *_: full(shape, it, dtype_or(code, x.dtype)))
for _name, _value in ("zeros", 0), ("empty", 0), ("ones", 1):
    decomposition(_name)(lambda shape, code, *_, v=_value: full(shape, v, dtype_or(code, FLOAT32)))
    decomposition(f"{_name}_like")(lambda x, code, *_, v=_value: x.full_like(v, dtype=code))
    decomposition(f"new_{_name}")(
        lambda x, shape, code, *_, v=_value: x.new_full(shape, v, dtype=code)
    )


@decomposition("tensor as_tensor")
def from_numbers(data: Handle, code: int | None, *_: object) -> Tensor:
    if isinstance(data, Tensor):
        return to(data, code)
    numbers = list(leaves(data))
    if code is None and not numbers:
        raise UndecidedError("the dtype of an empty list")
    dtype = common_dtype(*numbers) if code is None else dtype_from_code(code)

    def built(part: Handle) -> Tensor:
        if not isinstance(part, list):
            return cast(part, dtype)
        return stack(list(map(built, part)), 0) if part else full([0], 0, dtype)

    return cast(data, dtype) if is_known(data) else built(data)


@normal_form("arange.start_step")
def number_range(start: Number, end: Number, step: Number, code: int | None, *_: object) -> Tensor:
    own = common_dtype(start, end, step)
    dtype = dtype_or(code, own)
    if own.category == "float" and dtype.category == "int":
        # Torch cuts the fractions off, and counts first unless the dtype is int64.
        first, last, stride = (call("Int.Tensor", cast(it, FLOAT64)) for it in (start, end, step))
        if dtype is INT64:
            return number_range(first, last, stride, code)
        count = number_range(start, end, step, FLOAT64.code).shape[0]
        return cast(arange(count) * stride + first, dtype)
    # Torch counts in int64 or float64, whatever the dtype.
    inner = FLOAT64 if own.category == "float" else INT64
    return cast(emit("arange.start_step", start, end, step, dtype=inner), dtype)


decomposition("arange")(lambda end, *options: number_range(0, end, 1, *options))
decomposition("arange.start")(lambda start, end, *options: number_range(start, end, 1, *options))
decomposition("_dim_arange")(lambda x, dim: arange(x.shape[wrap_dim(dim, x.rank)]))


@decomposition("range.step")
def closed_range(start: Number, end: Number, step: Number, code: int | None, *_: object) -> Tensor:
    dtype, bounds = dtype_or(code, FLOAT32), [cast(it, FLOAT64) for it in (start, end, step)]
    first, last, stride = (it.trunc() if dtype.category == "int" else it for it in bounds)
    count = call("Int.Tensor", (last - first) / stride + 1)
    return cast(first + arange(count, FLOAT64) * stride, dtype)


decomposition("range.")(lambda start, end, *options: closed_range(start, end, 1, *options))


@decomposition("linspace")
def linspace(start: Operand, end: Operand, steps: Size, code: int | None, *_: object) -> Tensor:
    if common_dtype(start, end).category == "complex":
        raise UndecidedError("a real range")
    start, end, at = cast(start, FLOAT64), cast(end, FLOAT64), arange(steps, FLOAT64)
    dtype, last = dtype_or(code, FLOAT32), maximum(steps - 1, 1)
    if dtype.category == "int":
        start, end = start.trunc(), end.trunc()
    step = (end - start) / last
    return cast(where(at * 2 < last, start + step * at, end - step * (last - at)), dtype)


@decomposition("logspace")
def logspace(
    start: Operand, end: Operand, steps: Size, base: float, code: int | None, *_: object
) -> Tensor:
    dtype = dtype_or(code, FLOAT32)
    if dtype.category == "int":  # torch cuts the fractions off, but not that of a single point
        start, end = cast(start, FLOAT64), cast(end, INT64)
        start = where(cast(steps, INT64) > 1, start.trunc(), start)
    return cast(base ** linspace(start, end, steps, FLOAT64.code), dtype)


def offsets(rows: Size, columns: Size) -> Tensor:
    """Return the matrix of how far each element lies above the diagonal."""
    return arange(columns) - arange(rows)[:, None]


decomposition("eye.m")(lambda n, m, code, *_: cast(offsets(n, m).eq(0), dtype_or(code, FLOAT32)))
decomposition("eye")(lambda n, code, *_: call("eye.m", n, n, dtype=code))
decomposition("tril_indices")(
    lambda n, m, k, code, *_: to((offsets(n, m) <= k).nonzero().t(), code)
)
decomposition("triu_indices")(
    lambda n, m, k, code, *_: to((offsets(n, m) >= k).nonzero().t(), code)
)


def _window(name: str, shape: Rule, *defaults: float) -> None:
    """Register a function of the position, from 0 to 1, and of the window's parameters."""

    @decomposition(name)
    def window(length: Size, *rest: Any) -> Tensor:
        given = rest[:-4]  # four options end each overload
        is_periodic, *parameters = given + (True, *defaults)[len(given) :]
        heights = shape(
            arange(length, FLOAT64) / maximum(length - (not is_periodic), 1), *parameters
        )
        return cast(where(cast(length, INT64).eq(1), 1, heights), dtype_or(rest[-4], FLOAT32))


def _cosines(at: Tensor, *weights: float) -> Any:
    return sum((at * (2 * math.pi * n)).cos() * ((-1) ** n * it) for n, it in enumerate(weights))


def _kaiser(at: Tensor, beta: float) -> Tensor:
    """Sum the series of Bessel's I0, whose terms are negligible from a little past `beta` on."""
    steps = arange(int(abs(beta)) + 20, FLOAT64) + 1

    def bessel(square: Tensor) -> Tensor:
        return (square[..., None] / (steps * steps * 4)).cumprod(-1).sum([-1]) + 1

    return bessel(at * (1 - at) * (4 * beta**2)) / bessel(cast(beta**2, FLOAT64))


_window("hann_window", _cosines, 0.5, 0.5)
_window("hamming_window", _cosines, 0.54, 0.46)
_window("blackman_window", _cosines, 0.42, 0.5, 0.08)
_window("bartlett_window", lambda at: 1 - (at * 2 - 1).abs())
_window("kaiser_window", _kaiser, 12.0)


@decomposition("fft_fftfreq")
def frequencies(n: Size, spacing: float, code: int | None, *_: object) -> Tensor:
    at = arange(n, dtype_or(code, FLOAT32))
    return where(at < (n + 1) // 2, at, at - n) / n / spacing


decomposition("fft_rfftfreq")(
    lambda n, spacing, code, *_: arange(n // 2 + 1, dtype_or(code, FLOAT32)) / n / spacing
)


# Random draws


def _draw(name: str, shape: Shape, dtype: DType, generator: object = None) -> Tensor:
    if generator is not None:
        raise UndecidedError("a generator")
    return emit_tensor(f"{name}.", shape, dtype=dtype)


for _name in "rand", "randn":
    normal_form(_name)(
        lambda shape, *rest, name=_name: _draw(name, shape, dtype_or(rest[-4], FLOAT32), *rest[:-4])
    )
    decomposition(f"{_name}_like")(
        lambda x, *rest, name=_name: _draw(name, x.shape, dtype_or(rest[-5], x.dtype), *rest[:-5])
    )


@decomposition("uniform")
def uniform(x: Tensor, low: Number, high: Number, generator: object) -> Tensor:
    return _draw("rand", x.shape, x.dtype, generator).mul(cast(high, x.dtype) - low).add(low)


@decomposition("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def normal(mean: Operand, std: Operand, generator: object) -> Tensor:
    shaped = tensor_op("add.Tensor", mean, std)
    return _draw("randn", shaped.shape, shaped.dtype, generator).mul(std).add(mean)


decomposition("normal_functional")(lambda x, mean, *rest: normal(x.full_like(mean), *rest))
decomposition("normal.float_float")(
    lambda mean, std, shape, generator, code, *_: normal(
        full(shape, mean, dtype_or(code, FLOAT32)), std, generator
    )
)
decomposition("exponential")(
    lambda x, rate, generator: -(-x.uniform(generator=generator)).log1p() / rate
)


@decomposition("bernoulli.p bernoulli.Tensor")
def bernoulli(x: Tensor, chance: Operand, generator: object) -> Tensor:
    dtype = wide_dtype(x.dtype) if x.dtype.category == "float" else FLOAT32
    return cast(_draw("rand", x.shape, dtype, generator) < chance, x.dtype)


decomposition("bernoulli")(lambda x, generator: bernoulli(x, x, generator))


@decomposition("randint.low")
def randint(low: Size, high: Size, shape: Shape, code: int | None, *_: object) -> Tensor:
    drawn = cast((_draw("rand", shape, FLOAT64) * (high - low)).floor(), INT64)
    return cast(drawn + low, dtype_or(code, INT64))


def _options(rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the dtype, layout, device and pinning, for an overload that takes no more."""
    if len(rest) > 4:
        raise UndecidedError("a generator")
    return rest


decomposition("randint")(lambda high, shape, *rest: randint(0, high, shape, *_options(rest)))
decomposition("randperm")(
    lambda n, *rest: cast(_draw("rand", [n], FLOAT64).argsort(), dtype_or(_options(rest)[0], INT64))
)
