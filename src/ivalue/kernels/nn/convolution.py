"""Convolutions in one to three dimensions: grouped, dilated and transposed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.kernels.nn.correlation import plan
from ivalue.kernels.nn.filters import Filters, multiplier
from ivalue.kernels.support.casting import widen
from ivalue.kernels.support.checks import (
    require,
    require_kind,
    require_rank,
    require_same_dtype,
    require_shape,
)
from ivalue.kernels.support.layers import Layer, planned_for
from ivalue.kernels.support.pieces import tiles
from ivalue.kernels.support.windows import Sizes, Window, add_patches, make_window
from ivalue.operators.dims import per_dimension, transposed_extent
from ivalue.operators.kernel_table import staged_kernel
from ivalue.tensors.bridge import Array

Ints = Sequence[int]
_COLUMNS = 2048


def _planned(weight: Array, channels: int, plan_batch: Callable[[Sizes], Layer]) -> Layer:
    def check_and_plan(shape: Sizes) -> Layer:
        if len(shape) == weight.ndim - 1:
            batched = check_and_plan((1, *shape))
            return lambda x: batched(x[None])[0]
        if len(shape) != weight.ndim or shape[1] != channels:
            raise OperatorError(
                f"expected an input of {weight.ndim} dimensions and {channels} channels for a "
                f"weight of shape {list(weight.shape)}, got shape {list(shape)}"
            )
        require(all(shape[2:]) or not shape[0] * channels, "only an input's batch may be empty")
        return plan_batch(shape)

    return planned_for(weight.dtype, check_and_plan)


def _check_weights(weight: Array, bias: Array | None, groups: int) -> None:
    require_rank(weight, "a weight", 3, 4, 5)
    require_kind(weight.dtype, "ifc")
    require_same_dtype(weight, bias)
    if groups < 1 or len(weight) < groups or len(weight) % groups:
        raise OperatorError(f"a weight of shape {list(weight.shape)} has no {groups} groups")


def _named_padding(window: Window, name: str) -> Window:
    if name == "valid":
        return window
    require(name == "same", f"expected the padding 'valid' or 'same', got {brief(name)}")
    require(prod(window.stride) == 1, "the padding 'same' needs a stride of 1")
    before = tuple((reach - 1) // 2 for reach in window.reach)
    return window._replace(before=before, after=tuple(reach // 2 for reach in window.reach))


@staged_kernel("aten::_convolution_mode")
def convolve(
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Layer:
    """Prepare a convolution of as many dimensions as `weight` has beyond its first two."""
    _check_weights(weight, bias, groups)
    require_shape(bias, "a bias", weight.shape[:1])
    if isinstance(padding, str):
        window = _named_padding(make_window(weight.shape[2:], stride, (0,), dilation), padding)
    else:
        window = make_window(weight.shape[2:], stride, padding, dilation)
    outputs = len(weight) // groups
    filters = Filters(
        np.ascontiguousarray(widen(weight)).reshape(groups, outputs, prod(weight.shape[1:])),
        None if bias is None else widen(bias).reshape(groups, outputs, 1),
        window,
    )
    return _planned(weight, weight.shape[1] * groups, partial(plan, filters))


def convolve_transposed(
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Layer:
    """Prepare a transposed convolution: each input adds a weighted patch to the output."""
    _check_weights(weight, bias, groups)
    channels, inputs = weight.shape[1] * groups, len(weight) // groups
    require_shape(bias, "a bias", (channels,))
    window = make_window(weight.shape[2:], stride, padding, dilation)
    extra = per_dimension(output_padding, len(window.size), "output_padding")
    require(
        all(0 <= e < max(s, d) for e, s, d in zip(extra, *window[1:3], strict=True)),
        "the output padding must be smaller than the stride or the dilation, and not negative",
    )
    matrices = widen(weight).reshape(groups, inputs, prod(weight.shape[1:])).mT
    shift = None if bias is None else widen(bias).reshape(-1, *[1] * len(extra))
    multiply = multiplier(inputs)
    batch_last = (*range(1, weight.ndim), 0)

    def plan_transposed(shape: Sizes) -> Layer:
        batch, counts = shape[0], shape[2:]
        geometry = window.reach, window.stride, window.before, extra
        extent = tuple(map(transposed_extent, counts, *geometry))
        require(min(extent) >= 0, f"the output would have the size {list(extent)}")
        if not min(extent):
            return lambda x: np.empty((batch, channels, *extent), x.dtype)

        # Small samples go together, with the batch innermost, so that rows and products are long.
        together = _COLUMNS // (prod(counts) or 1)
        is_joint = batch > 1 and (together >= 16 or min(together, batch) >= 4)
        pieces = list(tiles((batch,), together if is_joint else 1))

        def run(x: Array) -> Array:
            result = np.empty((batch, channels, *extent), x.dtype)
            for piece in pieces:
                source, target = x[piece].transpose(batch_last), result[piece].transpose(batch_last)
                samples = target.shape[-1:] if is_joint else ()
                sliding = window.extended() if samples else window
                spread = multiply(matrices, source.reshape(groups, inputs, prod(source.shape[1:])))
                spread = spread.reshape(channels, *sliding.size, *counts, *samples)
                add_patches(
                    sliding, spread, extent + samples, target if samples else target[..., 0]
                )
            if shift is not None:
                result += shift
            return result

        return run

    return _planned(weight, len(weight), plan_transposed)


@staged_kernel("aten::convolution", "aten::_convolution", "aten::_convolution.deprecated")
def convolution(
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *_cudnn_flags: bool,
) -> Layer:
    if transposed:
        return convolve_transposed(weight, bias, stride, padding, output_padding, groups, dilation)
    return convolve(weight, bias, stride, padding, dilation, groups)


def _of_rank(rank: int, prepare: Callable[..., Layer]) -> Callable[..., Layer]:
    def prepare_checked(weight: Array, *options: object) -> Layer:
        require_rank(weight, "a weight", rank + 2)
        return prepare(weight, *options)

    return prepare_checked


for _rank in (1, 2, 3):
    staged_kernel(f"aten::conv{_rank}d", f"aten::conv{_rank}d.padding")(_of_rank(_rank, convolve))
    _name = f"aten::conv_transpose{_rank}d" + (".input" if _rank > 1 else "")
    staged_kernel(_name)(_of_rank(_rank, convolve_transposed))
