"""Normalisation, softmax, dropout, recurrent cells and other layers without a sliding window."""

from __future__ import annotations

import math
from functools import partial

from ivalue.passes.builder.handles import (
    Operand,
    Shape,
    Tensor,
    call,
    emit_tensor,
    size_product,
)
from ivalue.passes.decompose.operands import (
    along,
    cast,
    dim_of,
    float_limits,
    full,
    stack,
    where,
    wide_dtype,
    widened,
)
from ivalue.passes.decompose.rules.creation import to
from ivalue.passes.decompose.rules.reductions import peak
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, UndecidedError

MaybeTensor = Tensor | None


def _normal_softmax(name: str, x: Tensor, dim: int, code: int | None = None) -> Tensor:
    if not x.rank:
        return _normal_softmax(name, x[None], 0, code)[0]
    return emit_tensor(f"{name}.int", to(x, code), dim_of(x, dim))


for _name in "softmax", "log_softmax":
    normal_form(f"{_name}.int")(decomposition(f"special_{_name}")(partial(_normal_softmax, _name)))
    decomposition(f"_{_name}")(lambda x, dim, _, name=_name: _normal_softmax(name, x, dim))


@decomposition("softmax.int")
@widened
def softmax(x: Tensor, dim: int, _: None) -> Tensor:
    grown = (x - peak(x, dim)).exp()
    return grown / grown.sum([dim], True)


@decomposition("log_softmax.int")
@widened
def log_softmax(x: Tensor, dim: int, _: None) -> Tensor:
    shifted = x - peak(x, dim)
    return shifted - shifted.exp().sum([dim], True).log()


@decomposition("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, code: int | None = None) -> Tensor:
    """A row in which everything is masked gives zeros."""
    is_empty = x.eq(-math.inf).all(dim, True)
    return where(is_empty, 0, where(is_empty, 0, x).softmax(dim, code))


def _affine(x: Tensor, weight: MaybeTensor, bias: MaybeTensor) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Tensor, *vectors: MaybeTensor) -> list[MaybeTensor]:
    return [None if it is None else along(it, 1, x.rank) for it in vectors]


def _statistics(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor]:
    """Return the mean, and the reciprocal of the standard deviation."""
    mean = x.mean(dims, True)
    return mean, ((x - mean).square().mean(dims, True) + eps).rsqrt()


def _standardized(x: Tensor, dims: list[int], eps: float) -> Tensor:
    mean, scale = _statistics(x, dims, eps)
    return (x - mean) * scale


@decomposition("layer_norm")
@widened
def layer_norm(
    x: Tensor, shape: Shape, weight: MaybeTensor, bias: MaybeTensor, eps: float, _: bool
) -> Tensor:
    return _affine(_standardized(x, list(range(-len(shape), 0)), eps), weight, bias)


@decomposition("native_layer_norm")
def native_layer_norm(
    x: Tensor, shape: Shape, weight: MaybeTensor, bias: MaybeTensor, eps: float
) -> tuple[Tensor, ...]:
    statistics = widened(_statistics)(x, list(range(-len(shape), 0)), eps)
    return x.layer_norm(shape, weight, bias, eps), *statistics


@decomposition("rms_norm")
def rms_norm(x: Tensor, shape: Shape, weight: MaybeTensor, eps: float | None) -> Tensor:
    wide = cast(x, wide_dtype(x.dtype))
    eps = float(float_limits(wide.dtype).eps) if eps is None else eps
    scale = (wide.square().mean(list(range(-len(shape), 0)), True) + eps).rsqrt()
    return cast(_affine(wide * scale, weight, None), x.dtype)


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.reshape([x.shape[0], groups, x.shape[1] // groups * size_product(x.shape[2:])])


@decomposition("group_norm")
@widened
def group_norm(
    x: Tensor, groups: int, weight: MaybeTensor, bias: MaybeTensor, eps: float, _: bool
) -> Tensor:
    scaled = _standardized(_grouped(x, groups), [2], eps).reshape(x.shape)
    return _affine(scaled, *_by_channel(x, weight, bias))


@decomposition("native_group_norm")
def native_group_norm(
    x: Tensor, weight: MaybeTensor, bias: MaybeTensor, *rest: Operand
) -> list[Tensor]:
    groups, eps = rest[-2:]
    statistics = widened(_statistics)(_grouped(x, groups), [2], eps)
    return [x.group_norm(groups, weight, bias, eps), *(it[..., 0] for it in statistics)]


@widened
def _running_norm(
    x: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mean: MaybeTensor,
    variance: MaybeTensor,
    uses_input: bool,
    momentum: float,
    eps: float,
    _: bool,
    dims: list[int],
) -> Tensor:
    weight, bias, mean, variance = _by_channel(x, weight, bias, mean, variance)
    if uses_input:
        if mean is not None or variance is not None:
            raise UndecidedError("how to update running statistics")
        return _affine(_standardized(x, dims, eps), weight, bias)
    assert mean is not None and variance is not None
    return _affine(x - mean, _affine((variance + eps).rsqrt(), weight, None), bias)


decomposition("batch_norm")(lambda x, *it: _running_norm(x, *it, [0, *range(2, x.rank)]))
decomposition("instance_norm")(lambda x, *it: _running_norm(x, *it, list(range(2, x.rank))))


@decomposition("_native_batch_norm_legit_no_training")
def inference_batch_norm(x: Tensor, *rest: Operand) -> tuple[Tensor, Tensor, Tensor]:
    nothing = full([0], 0, x.dtype)
    return x.batch_norm(*rest[:4], False, *rest[-2:], False), nothing, nothing


@decomposition("native_batch_norm")
def native_batch_norm(x: Tensor, *rest: Operand) -> tuple[Tensor, ...]:
    if not rest[4]:
        return inference_batch_norm(x, *rest)
    statistics = widened(_statistics)(x, [0, *range(2, x.rank)], rest[-1])
    return x.batch_norm(*rest, False), *(it.ravel() for it in statistics)


decomposition("_native_batch_norm_legit.no_stats")(
    lambda x, weight, bias, *options: native_batch_norm(x, weight, bias, None, None, *options)
)


@decomposition("_native_batch_norm_legit_functional")
def functional_batch_norm(x: Tensor, *rest: Operand) -> tuple[Tensor, ...]:
    """Its last results are the next running mean and variance."""
    weight, bias, mean, variance, is_training, momentum, eps = rest
    if not is_training:
        return *inference_batch_norm(x, *rest), mean, variance
    data, dims = cast(x, mean.dtype).detach(), [0, *range(2, x.rank)]
    running = mean.lerp(data.mean(dims), momentum), variance.lerp(data.var(dims, True), momentum)
    return *native_batch_norm(x, weight, bias, None, None, True, momentum, eps), *running


def _dropout(kept_dims: int | None, x: Tensor, rate: float, is_training: bool) -> Tensor:
    if not is_training or rate == 0:
        return x
    shape = x.shape if kept_dims is None else [*x.shape[:kept_dims], *[1] * (x.rank - kept_dims)]
    kept = full(shape, 0, x.dtype).bernoulli(1 - rate)
    return x * (kept if rate == 1 else kept / (1 - rate))


decomposition("dropout")(partial(_dropout, None))
decomposition("feature_dropout")(partial(_dropout, 2))


@decomposition("native_dropout")
def native_dropout(x: Tensor, rate: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    scales = _dropout(None, full(x.shape, 1, x.dtype), rate, is_training is not False)
    return x * scales, scales.ne(0)


@decomposition("alpha_dropout feature_alpha_dropout")
def alpha_dropout(x: Tensor, rate: float, is_training: bool) -> Tensor:
    if is_training and rate:
        raise UndecidedError("how to draw its noise")
    return x


@decomposition("lstm_cell")
@widened
def lstm_cell(x: Tensor, state: list[Tensor], *weights: MaybeTensor) -> tuple[Tensor, Tensor]:
    gates = x.linear(*weights[::2]) + state[0].linear(*weights[1::2])
    enter, forget, update, leave = call("chunk.", gates, 4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * update.tanh()
    return leave.sigmoid() * cell.tanh(), cell


@decomposition("gru_cell")
@widened
def gru_cell(x: Tensor, hidden: Tensor, *weights: MaybeTensor) -> Tensor:
    outer, inner = (
        call("chunk.", it, 3, -1) for it in (x.linear(*weights[::2]), hidden.linear(*weights[1::2]))
    )
    reset, keep = ((outer[at] + inner[at]).sigmoid() for at in (0, 1))
    new: Tensor = (outer[2] + reset * inner[2]).tanh()
    return new.addcmul(hidden - new, keep)


decomposition("rnn_tanh_cell")(lambda x, h, *w: (x.linear(*w[::2]) + h.linear(*w[1::2])).tanh())
decomposition("rnn_relu_cell")(lambda x, h, *w: (x.linear(*w[::2]) + h.linear(*w[1::2])).relu())


@decomposition("pixel_shuffle")
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    channels //= factor * factor
    blocks = x.reshape([size_product(batch) * channels, factor, factor, height, width])
    return blocks.permute([0, 3, 1, 4, 2]).reshape(
        [*batch, channels, height * factor, width * factor]
    )


@decomposition("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = x.reshape([size_product(batch) * channels, height, factor, width, factor])
    return blocks.permute([0, 2, 4, 1, 3]).reshape([*batch, channels * factor**2, height, width])


decomposition("channel_shuffle native_channel_shuffle")(
    lambda x, groups: x.unflatten(1, [groups, -1]).transpose(1, 2).reshape(x.shape)
)


@decomposition("affine_grid_generator")
def affine_grid(theta: Tensor, size: Shape, aligns_corners: bool) -> Tensor:
    def centres(count: Size) -> Tensor:
        steps = cast(count, theta.dtype)
        line: Tensor = call("linspace.", -1, 1, count, dtype=theta.dtype)
        return line * ((steps > 1) if aligns_corners else (steps - 1) / steps)

    axes = call("meshgrid.", list(map(centres, size[2:])))
    points = stack([*axes[::-1], axes[0].ones_like()], -1).flatten(0, -2)
    return (points @ theta.mT()).reshape([size[0], *size[2:], len(axes)])


@decomposition("fake_quantize_per_tensor_affine")
@widened
def fake_quantize(x: Tensor, scale: Operand, zero: Operand, low: int, high: int) -> Tensor:
    scale, zero = (cast(it, DType.float32) for it in (scale, zero))
    steps = ((x * scale.reciprocal()).round() + zero).clamp(low, high)
    return cast((steps - zero) * scale, x.dtype).reshape(x.shape)


@decomposition("fake_quantize_per_channel_affine")
def fake_quantize_channels(x: Tensor, scale: Tensor, zero: Tensor, dim: int, *ends: int) -> Tensor:
    result: Tensor = fake_quantize(x, *(along(it, dim, x.rank) for it in (scale, zero)), *ends)
    return result
