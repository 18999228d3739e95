"""Quantized tensors, as their integers with a scale and a zero point that are known ahead.

What does not only move the integers is computed in floats between `dequantize_per_tensor` and
`quantize_per_tensor`. Runtimes fuse the three where they have a kernel for integers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ivalue.backends.onnx.expansions.per_channel import Rounded, byte_dtype, of_channels, rounded
from ivalue.backends.onnx.expansions.table import Record, add_size_queries, expansion
from ivalue.kernels.quantized import derived_forms as forms
from ivalue.kernels.quantized.dynamic import half_weight
from ivalue.kernels.quantized.quantization import quantize
from ivalue.kernels.support.casting import integer_range
from ivalue.kernels.support.packed import Packed, PackedConv, PackedEmbedding
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.handles import BUILDER, Handle, Tensor, call, emit, is_known
from ivalue.passes.decompose.operands import arange, cast, cat
from ivalue.passes.decompose.table import Rule
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.types.dtypes import DType
from ivalue.types.sizes import UndecidedError

FLOAT32 = DType.float32
_INTEGERS = {DType.quint8: DType.uint8, DType.qint8: DType.int8}
_QUANTIZED = {plain: quantized for quantized, plain in _INTEGERS.items()}


@dataclass
class Quantized(Record):
    integers: Tensor
    scale: float
    zero_point: int

    def __post_init__(self) -> None:
        self.shape = self.integers.shape
        self.low, self.high = integer_range(self.integers.dtype.numpy)

    def handle(self) -> Handle:
        parts = self.integers, self.scale, self.zero_point
        return emit("_make_per_tensor_quantized_tensor.", *parts)

    def is_like(self, other: Record | None) -> bool:
        if not isinstance(other, Quantized) or len(other.shape) != len(self.shape):
            return False
        ours, theirs = ((it.scale, it.zero_point, it.low) for it in (self, other))
        return ours == theirs

    def values(self, scale: float | None = None) -> Tensor:
        """Return the real values, or with a `scale` of 1 those in units of its own."""
        mapping = scale or self.scale, self.zero_point, self.low, self.high, self.integers.dtype
        result: Tensor = call(
            "quantized_decomposed::dequantize_per_tensor.", self.integers, *mapping
        )
        return result

    def like(self, values: Tensor, scale: float, zero_point: int) -> Quantized:
        return _quantized(values, scale, zero_point, self.integers.dtype)

    def from_units(self, units: Tensor) -> Quantized:
        return replace(self.like(units, 1.0, self.zero_point), scale=self.scale)

    def clamped(self, low: int, high: int) -> Quantized:
        if (low, high) == (self.low, self.high):
            return self
        return replace(self, integers=self.integers.clamp(int(low), int(high)))


on_quantized = partial(expansion, of=Quantized)
add_size_queries(Quantized)


def _known(array: Any) -> Any:
    return BUILDER.get().known(array)


def of_constant(x: QuantizedTensor) -> Quantized | Rounded:
    if x.dtype not in _INTEGERS:
        raise UndecidedError("bytes")
    if x.axis is not None:
        return of_channels(_known(x.int_repr), _known(x.scale), _known(x.zero_point), x.axis)
    return Quantized(_known(x.int_repr), x.scale, x.zero_point)


def _quantized(x: Tensor, scale: float, zero_point: int, dtype: DType) -> Quantized:
    if not is_known([scale, zero_point]):
        raise UndecidedError("the scale")
    mapping = scale, zero_point, *integer_range(dtype.numpy), dtype
    integers = call("quantized_decomposed::quantize_per_tensor.", x, *mapping)
    return Quantized(integers, scale, zero_point)


def _item(number: Any) -> Any:
    if isinstance(number, Tensor) and number.constant is not None:
        return number.constant.item()
    if not is_known(number):
        raise UndecidedError("a number")
    return number


@expansion("quantize_per_tensor")
def quantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, code: int) -> Quantized | Rounded:
    """Torch rounds after adding the zero point here, which decides ties where that is odd."""
    is_fixed = all(
        is_known(it) or getattr(it, "constant", None) is not None for it in (scale, zero_point)
    )
    if not is_fixed or DType(code) not in _INTEGERS:
        scale, zero_point = (cast(it, FLOAT32).reshape([]) for it in (scale, zero_point))
        return rounded(x, scale, zero_point, code)
    scale, zero_point, dtype = float(_item(scale)), int(_item(zero_point)), _INTEGERS[DType(code)]
    if not zero_point % 2:
        return _quantized(x, scale, zero_point, dtype)
    shifted = _quantized(x * float(1 / np.float32(scale)) + zero_point, 1.0, 0, dtype)
    return Quantized(shifted.integers, scale, zero_point)


@expansion("fake_quantize_per_tensor_affine")
def fake_quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    """With a scale that only a run knows, the decomposition serves."""
    options = float(_item(scale)), int(_item(zero_point)), low, high, byte_dtype(x, low, high)
    integers = call("quantized_decomposed::quantize_per_tensor.", x, *options)
    return Quantized(integers, options[0], options[1]).values()


expansion("_make_per_tensor_quantized_tensor")(lambda x, *it: Quantized(x, *map(_item, it)))
on_quantized("dequantize.self dequantize.tensor")(Quantized.values)
on_quantized("dequantize.list dequantize.tensors")(lambda xs: list(map(_real, xs)))
on_quantized("int_repr")(lambda x: x.integers)
on_quantized("q_scale")(lambda x: x.scale)
on_quantized("q_zero_point")(lambda x: x.zero_point)
on_quantized("numel")(lambda x: x.integers.element_count)


def _real(x: Any) -> Any:
    if isinstance(x, list):
        return list(map(_real, x))
    return x.values() if isinstance(x, Quantized) else x.values if isinstance(x, Rounded) else x


def _joined(
    join: Callable[[list[Tensor]], Tensor], xs: list[Quantized], *mapping: Any
) -> Quantized:
    scale, zero_point = mapping or (None, None)
    scale = xs[0].scale if scale is None else scale
    zero_point = xs[0].zero_point if zero_point is None else zero_point
    if all((it.scale, it.zero_point) == (scale, zero_point) for it in xs):
        return Quantized(join([it.integers for it in xs]), scale, zero_point)
    return xs[0].like(join(_real(xs)), scale, zero_point)


def _rewrapped(result: Any, x: Quantized) -> Any:
    if isinstance(result, list | tuple):
        return [_rewrapped(it, x) for it in result]
    return replace(x, integers=result) if result.dtype is x.integers.dtype else result


def _ordinary(schema: Schema, x: Any, *options: Any) -> Any:
    """Do with a quantized tensor what `derived_forms.py` says of an ordinary operator."""
    name, kernel = schema.name.removeprefix("aten::"), find_kernel(schema.full_name)

    def run(*arguments: Any) -> Any:
        results = BUILDER.get().apply(schema, list(arguments))
        return results[0] if len(results) == 1 else results

    if name in forms.JOINING:
        return _joined(lambda xs: run(xs, *options), x)
    if name in forms.COMPARING:
        return run(*_real([x, *options]))
    if name in forms.SHAPED_LIKE:
        return _rewrapped(run(x.integers, getattr(options[0], "integers", options[0])), x)
    if any(isinstance(it, Quantized) for it in options):
        raise UndecidedError("what to do with two quantized tensors")
    if name in forms.MOVING or (name in ("__interpolate", "pad") and _only_moves(options)):
        return _rewrapped(run(x.integers, *options), x)
    if name in forms.SCALING:
        return x.from_units(run(x.values(1.0), *options))
    if name in forms.CLAMPING and kernel is not None and is_known(options):
        dtype = _QUANTIZED[x.integers.dtype]
        return x.clamped(*forms.clamp_limits(kernel.run, dtype, x.scale, x.zero_point, *options))
    if name in forms.BOUNDED:
        scale, above_least = forms.BOUNDED[name]
        return x.like(run(x.values(), *options), scale, x.low + above_least)
    values, code = run(x.values(), *options), _QUANTIZED[x.integers.dtype].code
    if name in forms.CONVERTING:
        return quantize_per_tensor(values, x.scale, x.zero_point, code)
    return x.like(values, x.scale, x.zero_point)


def _only_moves(options: tuple[Any, ...]) -> bool:
    return any(isinstance(it, str) and it in ("nearest", "reflect", "replicate") for it in options)


def derived_rule(schema: Schema) -> Rule | None:
    is_ordinary = schema.name.removeprefix("aten::") in forms.KNOWN
    return partial(_ordinary, schema) if is_ordinary else None


def _with_relu(names: str, rule: Rule) -> None:
    """Register `names`, with "{}" as nothing and as "_relu"."""

    def rectified(*arguments: Any) -> Quantized:
        x: Quantized = rule(*arguments)
        return x.clamped(x.zero_point, x.high)

    for name in names.split():
        on_quantized(f"quantized::{name.format('')}")(rule)
        on_quantized(f"quantized::{name.format('_relu')}")(rectified)


def _layer(name: str, x: Quantized, packed: Packed, *rest: Any) -> Quantized:
    """Older overloads repeat the packed options before the output's scale and zero point."""
    scale, zero_point = map(_item, rest[-2:])
    result = emit(f"quantized::{name}", x.handle(), packed, scale, zero_point)
    return Quantized(emit("int_repr.", result), scale, zero_point)


def _transposed_conv(x: Quantized, packed: PackedConv, scale: float, zero_point: int) -> Quantized:
    (weight, bias), skipped = packed.unpack(), len(x.shape) == 3
    *lists, groups, _ = packed.options()
    stride, padding, dilation, extra = (it[skipped:] for it in lists)
    integers = weight.int_repr[:, :, 0] if skipped else weight.int_repr
    mapping = weight.dtype, weight.scale, weight.zero_point, weight.axis
    weight = _real(of_constant(QuantizedTensor(integers, *mapping)))
    options = stride, padding, dilation, True, extra, groups
    return x.like(x.values().convolution(weight, _known(bias), *options), scale, zero_point)


def _in_float(function: Rule, x: Quantized, *options: Any) -> Quantized:
    return x.like(function(*_real([x, *options[:-2]])), *options[-2:])


def _batch_norm(x: Tensor, *options: Any) -> Tensor:
    return x.batch_norm(*options[:4], False, 0.0, options[4], False)


_with_relu("linear{}", partial(_layer, "linear."))
for _rank in 1, 2, 3:
    _with_relu(f"conv{_rank}d{{}}", partial(_layer, f"conv{_rank}d.{'new' * (_rank > 1)}"))
    on_quantized(f"quantized::conv_transpose{_rank}d")(_transposed_conv)
_with_relu(
    "batch_norm{} batch_norm1d{} batch_norm2d{} batch_norm3d{}", partial(_in_float, _batch_norm)
)
_with_relu("add{}", partial(_in_float, Tensor.__add__))
_with_relu("mul{}", partial(_in_float, Tensor.__mul__))
_with_relu("cat{}", lambda xs, dim, *mapping: _joined(partial(cat, dim=dim), xs, *mapping))
_IN_FLOAT: dict[str, Rule] = {
    **{it: partial(call, it) for it in ("matmul", "softmax", "sigmoid", "hardswish", "prelu")},
    "leaky_relu": lambda x, slope, _in_place: x.leaky_relu(slope),
    "layer_norm": lambda x, *options: x.layer_norm(*options),
    "group_norm": lambda x, *options: x.group_norm(*options),
    "instance_norm": lambda x, *options: x.group_norm(x.shape[1], *options),
}
for _name, _function in _IN_FLOAT.items():
    on_quantized(f"quantized::{_name}")(partial(_in_float, _function))
on_quantized("quantized::elu")(
    lambda x, scale, zero_point, *options: x.like(x.values().elu(*options), scale, zero_point)
)


@on_quantized("quantized::relu6")
def relu6(x: Quantized, _in_place: bool) -> Quantized:
    six = quantize(np.array(6, np.float32), x.scale, x.zero_point, _QUANTIZED[x.integers.dtype])
    return x.clamped(x.zero_point, six.int_repr.item())


def _with_number(name: str, x: Quantized, number: Any) -> Quantized:
    """The kernel is asked what becomes of each integer, and of the scale."""
    dtype, kernel = x.integers.dtype, find_kernel(f"quantized::{name}.Scalar")
    assert kernel is not None
    every = np.arange(x.low, x.high + 1).astype(dtype.numpy)
    found = kernel.run(
        QuantizedTensor(every, _QUANTIZED[dtype], x.scale, x.zero_point), _item(number)
    )
    if (found.int_repr != every).any():
        x = replace(
            x, integers=_known(found.int_repr).index([cast(x.integers, DType.int64) - x.low])
        )
    return Quantized(x.integers, found.scale, found.zero_point)


for _name in "add", "mul":
    _with_relu(f"{_name}{{}}.Scalar {_name}_scalar{{}}", partial(_with_number, _name))


@expansion("quantized::embedding_byte quantized::embedding_4bit")
def embedding(packed: PackedEmbedding, indices: Tensor, is_pruned: bool) -> Tensor:
    table = packed.unpack()
    if is_pruned or table.axis != 0:
        raise UndecidedError("a whole table, quantized row by row")
    scales = table.scale.astype(np.float32)[:, None]
    parts = table.int_repr.reshape(len(scales), -1), scales, -table.zero_point[:, None] * scales
    is_paired = table.dtype is DType.quint4x2  # whose scales torch keeps in half precision
    numbers = [half_weight(it) if is_paired else it.astype(np.float32) for it in parts[1:]]
    rows, scale, offset = (_known(it).embedding(indices) for it in (parts[0], *numbers))
    rows = cast(rows, FLOAT32)
    if is_paired:
        upper = (rows / 16).floor()
        rows = call("stack.", [rows - upper * 16, upper], -1).flatten(-2)
    result: Tensor = rows * scale + offset
    return result


@expansion("quantized::embedding_bag_byte quantized::embedding_bag_4bit")
def embedding_bag(packed: PackedEmbedding, indices: Tensor, offsets: Any, *options: Any) -> Tensor:
    """Torch sums the bags whatever the mode."""
    _, _, is_pruned, weights, mapping, includes_last = options
    rows = embedding(packed, indices, is_pruned or mapping is not None)
    rows = rows if weights is None else rows * weights.reshape([*indices.shape, 1])
    if indices.rank == 2 and offsets is None:
        return rows.sum([1])
    rows = rows.flatten(0, -2)
    every = arange(rows.shape[0], offsets.dtype)
    bags: Tensor = call("embedding_bag.", rows, every, offsets, include_last_offset=includes_last)[
        0
    ]
    return bags
