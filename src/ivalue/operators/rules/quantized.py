"""Quantized operators, and others whose weights are packed. Those must be constants here."""

from __future__ import annotations

from typing import Any

from ivalue.operators.abstract import Abstract
from ivalue.operators.rules.call import Call, Shape
from ivalue.operators.rules.images import convolved
from ivalue.operators.rules.table import (
    FLOAT32,
    asked_or,
    attempt,
    broadcast_of,
    rule,
    same_dtype,
    tensor,
    typed,
)
from ivalue.types.dtypes import DType
from ivalue.types.model import Type
from ivalue.types.sizes import Size, UndecidedError, unknown

_RANKS = ("", "1d", "2d", "3d")
_QUANTIZED = {DType.uint8: DType.quint8, DType.int8: DType.qint8, DType.int32: DType.qint32}


def _packed(call: Call, at: int = 1) -> Any:
    if isinstance(packed := call.raw(at), Type) or not hasattr(packed, "state"):
        raise UndecidedError("packed weights")
    return packed


def _linear(call: Call) -> Shape:
    outputs: Size | None = attempt(lambda it: _packed(it).state[0].shape[0], call)
    return [*call.shape[:-1], unknown() if outputs is None else outputs]


def _or_rank(call: Call, shape: Shape | None) -> Shape:
    return shape or [unknown() if at else size for at, size in enumerate(call.shape)]


def _quantized_convolution(call: Call) -> Shape:
    """Weights of one dimension are packed with a height of 1."""
    packed, skipped = _packed(call), call.rank == 3
    *lists, groups, is_transposed = packed.options()
    stride, padding, dilation, extra = (it[skipped:] for it in lists)
    weight = packed.weight().shape
    weight = [*weight[:2], *weight[2 + skipped :]]
    extra = extra if is_transposed else None
    return convolved(call.shape, weight, stride, padding, dilation, extra, groups)


def _mobile_convolution(call: Call) -> Shape:
    weight, _, stride, padding, *extra, dilation, groups, _, _ = _packed(call).state
    output_padding = extra[0] if extra else None
    return convolved(call.shape, weight.shape, stride, padding, dilation, output_padding, groups)


def _integers(call: Call) -> Abstract:
    """The narrower dtypes, which pack several integers in a byte, are left open."""
    (dtype,) = (plain for plain, quantized in _QUANTIZED.items() if quantized is call.dtype)
    return typed(dtype, call.tensor(0).known_shape)


def _width(call: Call) -> Size:
    width: Size | None = attempt(lambda it: _packed(it, 0).unpack().shape[1], call)
    return unknown() if width is None else width


def _bags(call: Call) -> Shape:
    if call.tensor("indices").rank == 2:
        return [call.tensor("indices").shape[0], _width(call)]
    return [call.tensor("offsets").shape[0] - call["include_last_offset"], _width(call)]


def _variants(*patterns: str) -> str:
    return "quantized:: " + " ".join(it.format(relu) for it in patterns for relu in ("", "_relu"))


rule(
    "quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic",
    tensor(dtype=asked_or(same_dtype)),
)
rule(
    "_make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor",
    tensor(dtype=lambda call: _QUANTIZED[call.dtype]),
)
rule("dequantize.self dequantize.tensor", tensor(dtype=FLOAT32))
rule(
    "dequantize.list dequantize.tensors",
    lambda call: [typed(DType.float32, it.known_shape) for it in call.tensors()],
)
rule("q_per_channel_scales q_per_channel_zero_points", lambda call: typed(None, [unknown()]))
rule("int_repr", _integers)
rule("fake_quantize_per_tensor_affine fake_quantize_per_channel_affine", tensor())
rule(
    """quantized_decomposed:: quantize_per_tensor quantize_per_channel quantize_per_token
    quantize_per_channel_group convert_element_type""",
    tensor(dtype=asked_or(same_dtype)),
)
rule(
    """quantized_decomposed:: dequantize_per_tensor dequantize_per_channel
    fake_quant_per_channel""",
    tensor(dtype=asked_or(FLOAT32, "out_dtype")),
)
rule(
    "quantized_decomposed:: dequantize_per_token dequantize_per_channel_group",
    tensor(dtype=asked_or(FLOAT32, "output_dtype")),
)
rule(
    "quantized_decomposed:: choose_qparams choose_qparams_symmetric",
    lambda call: (typed(DType.float64, [1]), typed(DType.int64, [1])),
)
rule("fused_moving_avg_obs_fake_quant", tensor())
rule(_variants("add{}", "mul{}"), tensor(broadcast_of(0, 1)))
rule(
    _variants("add_scalar{}", "mul_scalar{}", *(f"batch_norm{it}{{}}" for it in _RANKS)),
    tensor(),
)
rule(
    """quantized:: elu hardswish leaky_relu prelu relu6 sigmoid softmax group_norm instance_norm
    layer_norm""",
    tensor(),
)
rule(_variants("linear{}"), tensor(_linear))
rule(_variants("linear{}_dynamic", "linear{}_dynamic_fp16"), tensor(_linear, FLOAT32))
rule("prepacked:: linear_clamp_run", tensor(_linear))
rule(
    _variants("conv1d{}", "conv2d{}", "conv3d{}")
    + " conv_transpose1d conv_transpose2d conv_transpose3d",
    tensor(lambda call: _or_rank(call, attempt(_quantized_convolution, call))),
)
rule(
    "prepacked:: conv2d_clamp_run conv2d_transpose_clamp_run",
    tensor(lambda call: _or_rank(call, attempt(_mobile_convolution, call))),
)
rule(
    "quantized:: embedding_byte embedding_4bit",
    tensor(lambda call: [*call.tensor("indices").shape, _width(call)], FLOAT32),
)
rule("quantized:: embedding_bag_byte embedding_bag_4bit", tensor(_bags, FLOAT32))
