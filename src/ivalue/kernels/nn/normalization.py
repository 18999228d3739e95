"""Batch, instance, layer, group, RMS and weight normalisation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.math.norms import vector_norm
from ivalue.kernels.support.casting import cast, in_opmath, widen
from ivalue.kernels.support.checks import (
    dtype_mismatch,
    require,
    require_kind,
    require_shape,
    require_writable,
)
from ivalue.kernels.support.layers import Layer, constant, planned, spread, widened
from ivalue.kernels.support.pieces import CACHED_ELEMENTS, LONGEST_DOT, in_pieces
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import kernel, staged_kernel
from ivalue.operators.promotion import Dtype, opmath
from ivalue.tensors.bridge import Array

Maybe = Array | None
_FAR_FROM_ZERO = 32**2
"""The square of a mean, counted in deviations, up to which its rounding does not show."""


def _parameter_dtype(*parameters: Maybe) -> Dtype | None:
    dtypes = [parameter.dtype for parameter in parameters if parameter is not None]
    require(len(set(dtypes)) < 2, "expected parameters of one dtype")
    return dtypes[0] if dtypes else None


def _normalizer(plan: Callable[[Array], Layer], *parameters: Maybe) -> Layer:
    """Guard a layer that computes in float32 or more. Narrow inputs may meet float32 weights."""
    dtype = _parameter_dtype(*parameters)

    def shaped(x: Array) -> Layer:
        require_kind(x.dtype, "f")
        if dtype is not None and dtype not in (x.dtype, opmath(x.dtype)):
            raise dtype_mismatch(dtype, x.dtype)
        return widened(plan(x), x.dtype)

    return planned(shaped)


def _flat(parameter: Maybe) -> Maybe:
    return None if parameter is None else widen(parameter).reshape(-1)


@lru_cache(maxsize=64)
def _centring(size: int, dtype: Dtype) -> Callable[[Array, Maybe], tuple[Array, Array, Array]]:
    """Return a function from rows to the rows less their means, the means and the variances."""
    is_short = size <= LONGEST_DOT
    part = size if is_short else next(n for n in range(LONGEST_DOT, 0, -1) if not size % n)
    count, ones = constant(size, dtype), constant(1, dtype, (part, 1))

    def in_parts(rows: Array) -> Array:
        return rows.reshape(len(rows), size // part, part)

    def centre_roughly(rows: Array, out: Maybe) -> tuple[Array, Array, Array]:
        means = rows.dot(ones) if is_short else (in_parts(rows) @ ones).sum(1)
        means /= count
        centred = np.subtract(rows, means, out, order="C")
        if is_short:
            squares = np.vecdot(centred, centred)
        else:
            squares = np.vecdot(in_parts(centred), in_parts(centred)).sum(1)
        squares /= count
        return centred, means, squares[:, None]

    def centre(rows: Array, out: Maybe) -> tuple[Array, Array, Array]:
        centred, means, variances = centre_roughly(rows, out)
        # In a row that is nearly constant, the mean's rounding error is much of what is left.
        if not np.vdot(means, means / variances) < _FAR_FROM_ZERO:
            _, errors, variances = centre_roughly(centred, centred)
            np.add(means, errors, means, where=np.isfinite(errors))
        return centred, means, variances

    return centre


def _scale_and_shift(values: Array, weight: Maybe, bias: Maybe) -> Array:
    if weight is not None:
        values *= weight
    if bias is not None:
        values += bias
    return values


def _rows(x: Array, shape: tuple[int, ...]) -> Array:
    if not shape or x.shape[-len(shape) :] != shape:
        raise OperatorError(f"expected an input of shape [*, {list(shape)}], got {list(x.shape)}")
    return x.reshape(prod(x.shape[: -len(shape)]), prod(shape))


@staged_kernel("aten::layer_norm")
def layer_norm(
    normalized_shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float, _cudnn: bool = False
) -> Layer:
    shape = tuple(normalized_shape)
    require_shape(weight, "a weight", shape)
    require_shape(bias, "a bias", shape)

    def plan(x: Array) -> Layer:
        full, (count, size), dtype = x.shape, _rows(x, shape).shape, opmath(x.dtype)
        is_tiled = x.size > 2 * CACHED_ELEMENTS
        scale, shift = (
            each if each is None else spread(each, (count, size))
            for each in map(_flat, (weight, bias))
        )
        centre, offset = _centring(size, dtype), constant(eps, dtype)

        def normalize(rows: Array, out: Maybe = None) -> Array:
            centred, _, deviations = centre(rows, out)
            deviations += offset
            centred /= np.sqrt(deviations, deviations)
            return _scale_and_shift(centred, scale, shift)

        def normalize_tiles(rows: Array) -> Array:
            result = np.empty(rows.shape, dtype)
            in_pieces(lambda piece: normalize(rows[piece], result[piece]), count, size)
            return result

        on_rows: Layer = normalize_tiles if is_tiled else normalize
        return lambda x: on_rows(x.reshape(count, size)).reshape(full)

    return _normalizer(plan, weight, bias)


def _statistics(rows: Array, eps: float, shape: Sequence[int], dtype: Dtype) -> tuple[Array, Array]:
    """Return the means and the inverse deviations, as the native operators report them."""
    _, means, variances = _centring(rows.shape[1], opmath(rows.dtype))(widen(rows), None)
    return cast(means.reshape(shape), dtype), cast((variances + eps).reshape(shape) ** -0.5, dtype)


@kernel("aten::native_layer_norm")
def native_layer_norm(
    x: Array, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> tuple[Array, Array, Array]:
    result = layer_norm(shape, weight, bias, eps)(x)
    kept = (*x.shape[: -len(shape)], *[1] * len(shape))
    rows, dtype = _rows(x, tuple(shape)), _parameter_dtype(weight, bias) or x.dtype
    means, inverse_deviations = _statistics(rows, eps, kept, dtype)
    if not x.size:
        means[...] = 0
    return result, means, inverse_deviations


@kernel("aten::rms_norm")
def rms_norm(x: Array, shape: Sequence[int], weight: Maybe, eps: float | None) -> Array:
    require_kind(x.dtype, "fc")
    require_shape(weight, "a weight", tuple(shape))
    rows = _rows(widen(x), tuple(shape))
    eps = float(np.finfo(rows.dtype).eps) if eps is None else eps
    mean_squares = np.vecdot(rows.conj(), rows)[:, None] / rows.shape[1]
    result = _scale_and_shift(rows / np.sqrt(mean_squares + eps), _flat(weight), None)
    return cast(result.reshape(x.shape), x.dtype)


def _by_channel(x: Array, *parameters: Maybe) -> Array:
    """View `x` as `(batch, channels, places)`, checking that the parameters fit the channels."""
    if x.ndim < 2:
        raise OperatorError(f"expected a batch of channels, got shape {list(x.shape)}")
    batch, channels = x.shape[:2]
    for parameter in parameters:
        if parameter is not None and parameter.size != channels:
            raise OperatorError(f"expected an input of {parameter.size} channels, got {channels}")
    return x.reshape(batch, channels, prod(x.shape[2:]))


def _plan_groups(
    shape: tuple[int, ...], dtype: Dtype, groups: int, weight: Maybe, bias: Maybe, eps: float
) -> Callable[[Array], tuple[Array, Array, Array]]:
    """Plan to normalise each group of each sample, and also return their means and variances."""
    batch, channels, places = shape
    count, size = batch * groups, channels // groups
    centre, offset = _centring(size * places, dtype), constant(eps, dtype)
    scales, shifts = (
        each
        if each is None
        else widen(each).reshape(1, -1).repeat(batch, 0).reshape(count, size, 1)
        for each in (weight, bias)
    )

    def run(x: Array) -> tuple[Array, Array, Array]:
        rows, result = x.reshape(count, size * places), np.empty((count, size * places), dtype)
        means, variances = np.empty((count, 1), dtype), np.empty((count, 1), dtype)
        by_channel = result.reshape(count, size, places)

        def normalize(piece: slice) -> None:
            _, means[piece], variances[piece] = centre(rows[piece], result[piece])
            scale = (1 if scales is None else scales[piece]) / np.sqrt(
                variances[piece, None] + offset
            )
            _scale_and_shift(by_channel[piece], scale, shifts if shifts is None else shifts[piece])

        in_pieces(normalize, *rows.shape)
        return (
            result.reshape(x.shape),
            means.reshape(batch, groups),
            variances.reshape(batch, groups),
        )

    return run


@staged_kernel("aten::group_norm")
def group_norm(groups: int, weight: Maybe, bias: Maybe, eps: float, _cudnn: bool = False) -> Layer:
    def plan(x: Array) -> Layer:
        shape = _by_channel(x, weight, bias).shape
        require(groups > 0 and not x.shape[1] % groups, f"the channels have no {groups} groups")
        normalize = _plan_groups(shape, opmath(x.dtype), groups, weight, bias, eps)
        return lambda x: normalize(x)[0]

    return _normalizer(plan, weight, bias)


@kernel("aten::native_group_norm")
def native_group_norm(
    x: Array,
    weight: Maybe,
    bias: Maybe,
    batch: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> tuple[Array, Array, Array]:
    result = group_norm(groups, weight, bias, eps)(x)
    rows = x.reshape(batch * groups, channels // groups * places)
    return result, *_statistics(
        rows, eps, (batch, groups), _parameter_dtype(weight, bias) or x.dtype
    )


def _track(running: Maybe, observed: Array, momentum: float) -> None:
    if running is not None:
        require_writable(running)
        running[...] = (1 - momentum) * widen(running) + momentum * observed


def _with_running_statistics(
    weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, eps: float
) -> Callable[[Array], Layer]:
    if mean is None or variance is None:
        raise OperatorError("running_mean and running_var are needed in evaluation mode")
    for parameter in weight, bias, variance:
        require(parameter is None or parameter.size == mean.size, "the parameters differ in size")
    scale = _scale_and_shift(1 / np.sqrt(widen(variance) + eps), _flat(weight), None)
    shift = _scale_and_shift(-widen(mean), scale, _flat(bias))

    def plan(x: Array) -> Layer:
        _by_channel(x, scale)
        along = (-1, *[1] * (x.ndim - 2))
        factor, term = (spread(each.reshape(along), x.shape) for each in (scale, shift))
        return lambda x: _scale_and_shift(np.multiply(x, factor, order="C"), None, term)

    return plan


def _with_own_statistics(
    across_batch: bool,
    weight: Maybe,
    bias: Maybe,
    mean: Maybe,
    variance: Maybe,
    momentum: float,
    eps: float,
) -> Layer:
    def run(x: Array) -> Array:
        planes = _by_channel(x, weight, bias, mean, variance)
        batch, channels, places = planes.shape
        if across_batch:
            planes = planes.swapaxes(0, 1).reshape(1, channels, -1)
        normalize = _plan_groups(planes.shape, x.dtype, channels, weight, bias, eps)
        result, means, variances = normalize(planes)
        count = np.asarray(planes.shape[2], x.dtype)
        _track(mean, means.mean(0), momentum)
        _track(variance, variances.mean(0) * count / (count - 1), momentum)
        if across_batch:
            result = np.ascontiguousarray(result.reshape(channels, batch, places).swapaxes(0, 1))
        return result.reshape(x.shape)

    return run


def _channel_norm(across_batch: bool) -> Callable[..., Layer]:
    def prepare(
        weight: Maybe,
        bias: Maybe,
        mean: Maybe,
        variance: Maybe,
        training: bool,
        momentum: float,
        eps: float,
        _cudnn: bool = False,
    ) -> Layer:
        parameters = weight, bias, mean, variance
        if not training:
            plan = _with_running_statistics(*parameters, eps)
            return _normalizer(lambda x: plan(x) if x.size else np.copy, *parameters)
        layer = _with_own_statistics(across_batch, *parameters, momentum, eps)
        return _normalizer(lambda x: layer if x.size else np.copy, *parameters)

    return prepare


batch_norm = staged_kernel("aten::batch_norm")(_channel_norm(across_batch=True))
staged_kernel("aten::instance_norm")(_channel_norm(across_batch=False))


@kernel("aten::native_batch_norm", "aten::_native_batch_norm_legit")
def native_batch_norm(
    x: Array,
    weight: Maybe,
    bias: Maybe,
    mean: Maybe,
    variance: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, Array, Array]:
    result = batch_norm(weight, bias, mean, variance, training, momentum, eps)(x)
    dtype = _parameter_dtype(weight, bias, mean, variance) or x.dtype
    if not training:
        return result, np.empty(0, dtype), np.empty(0, dtype)
    return result, *_statistics(x.swapaxes(0, 1).reshape(x.shape[1], -1), eps, (-1,), dtype)


@kernel("aten::_native_batch_norm_legit_no_training")
def _native_batch_norm_in_evaluation(
    x: Array, weight: Maybe, bias: Maybe, mean: Array, variance: Array, momentum: float, eps: float
) -> tuple[Array, Array, Array]:
    return native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@kernel("aten::norm_except_dim")
def norm_except_dim(x: Array, power: int, dim: int) -> Array:
    if dim == -1:
        return vector_norm(x, power, None, False)
    kept = wrap_dim(dim, x.ndim)
    return vector_norm(
        x[None], power, [at for at in range(x.ndim + 1) if at != kept + 1], True
    ).squeeze(0)


@kernel("aten::_weight_norm")
@in_opmath
def weight_norm(direction: Array, length: Array, dim: int) -> Array:
    return np.asarray(direction * (length / norm_except_dim(direction, 2, dim)))
