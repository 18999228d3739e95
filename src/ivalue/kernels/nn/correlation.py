"""The ways of sliding a bank of filters over a batch.

`plan` picks one for an input's shape. Every result is a new array in C order.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod
from operator import ge, methodcaller

import numpy as np

from ivalue.kernels.nn.blocked_correlation import blocked
from ivalue.kernels.nn.filters import Filters, multiplier, without_idle_taps
from ivalue.kernels.support.layers import Layer, constant, spread
from ivalue.kernels.support.pieces import CACHED_ELEMENTS, in_pieces
from ivalue.kernels.support.windows import Sizes, Window, pad_for, patches, positions
from ivalue.tensors.bridge import Array

_GATHERED_ELEMENTS = 1 << 14


def plan(filters: Filters, shape: Sizes) -> Layer:
    """Return the function that convolves inputs of `shape`: `(batch, channels, *extent)`."""
    groups, outputs, depth = filters.matrices.shape
    window, batch = filters.window, shape[0]
    counts = positions(window, shape[2:])
    places, result_shape = prod(counts), (batch, groups * outputs, *counts)
    if not prod(shape):
        return lambda x: _add_bias(filters, result_shape)(np.zeros(result_shape, x.dtype))
    if any(map(ge, window.before, shape[2:])):
        filters = without_idle_taps(filters, shape[2:], counts)
        depth, window = filters.matrices.shape[2], filters.window
    is_pointwise = counts == shape[2:] and prod(window.size + window.stride) == 1
    is_large = (batch == 1 or places >= 64) and prod(result_shape) > CACHED_ELEMENTS
    if filters.bias is not None and is_large and outputs > (2 if is_pointwise else 1) * depth:
        return _widening(filters, filters.bias, result_shape)
    # A product for each sample repacks the weights each time; one for all transposes the data.
    repacks_less = outputs * depth <= max(1024, 4 * places * (outputs + depth))
    if is_pointwise and (batch == 1 or places >= 64 or repacks_less):
        return _pointwise(filters, result_shape)
    if batch * places * groups * depth <= _GATHERED_ELEMENTS and counts[-1] < 32:
        gather = _gathered_depthwise if filters.is_depthwise else _gathered
        return gather(filters, shape, result_shape)
    has_short_rows = counts[-1] < (32 if window.stride[-1] > 1 and depth > 9 else 16)
    if filters.is_depthwise and shape[1] == groups >= 64 and has_short_rows:
        return _channels_last_depthwise(filters, shape, result_shape)
    return blocked(filters, shape, result_shape)


def _add_bias(filters: Filters, shape: Sizes) -> Layer:
    """Return a function that gives a product its `shape` and adds the bias in place."""
    if filters.bias is None:
        return methodcaller("reshape", shape)
    bias = spread(filters.bias.reshape(-1, *[1] * (len(shape) - 2)), shape)

    def finish(product: Array) -> Array:
        result = product.reshape(shape)
        result += bias
        return result

    return finish


def _pointwise(filters: Filters, result_shape: Sizes) -> Layer:
    matrices, batch = filters.matrices, result_shape[0]
    groups, _, depth = matrices.shape
    finish = _add_bias(filters, result_shape)
    multiply = multiplier(depth)
    shape: Sizes = (batch, groups, depth, -1)
    if batch == groups == 1 and depth > 1 and prod(result_shape) <= CACHED_ELEMENTS:
        # dot starts sooner than matmul, but clears its result first.
        multiply, matrices, shape = np.ndarray.dot, matrices[0], (depth, -1)
    return lambda x: finish(multiply(matrices, np.ascontiguousarray(x).reshape(shape)))


def _widening(filters: Filters, bias: Array, result_shape: Sizes) -> Layer:
    """With more outputs than a patch has inputs, what counts is to write the result only once.

    So the bias is the weight of a row of ones among the patches.
    """
    matrices, window = np.concatenate((filters.matrices, bias), 2), filters.window
    (groups, outputs, depth), batch = matrices.shape, result_shape[0]
    places = prod(result_shape[2:])

    def run(x: Array) -> Array:
        result = np.empty((batch, groups, outputs, places), x.dtype)

        def convolve(samples: slice) -> None:
            view = patches(window, pad_for(window, x[samples]), result_shape[2:])
            view = view.reshape(len(view), groups, -1, *view.shape[2:])
            columns = np.empty((len(view), groups, depth, places), x.dtype)
            columns[:, :, :-1].reshape(view.shape, copy=False)[...] = view
            columns[:, :, -1] = 1
            np.matmul(matrices, columns, result[samples])

        in_pieces(convolve, batch, groups * depth * places)
        return result.reshape(result_shape)

    return run


@lru_cache(maxsize=64)
def _gather_indices(window: Window, shape: Sizes, groups: int, order: Sizes) -> Array:
    """Index each patch, `(batch, groups, depth, places)` in `order`; padding reads one past."""
    size, counts = prod(shape), positions(window, shape[2:])
    indices = patches(window, pad_for(window, np.arange(size).reshape(shape), size), counts)
    return indices.reshape(shape[0], groups, -1, prod(counts)).transpose(order).copy()


def _gatherer(filters: Filters, indices: Array) -> Layer:
    """Rows too short to be copied one by one are read faster through an index."""
    if not any(filters.window.before + filters.window.after):
        return lambda x: x.take(indices, None, None, "wrap")
    zero, join = constant(0, filters.matrices.dtype, (1,)), np.concatenate
    return lambda x: join((x.ravel(), zero)).take(indices, None, None, "wrap")


def _gathered(filters: Filters, shape: Sizes, result_shape: Sizes) -> Layer:
    matrices, batch = filters.matrices, shape[0]
    groups, outputs, depth = matrices.shape
    indices = _gather_indices(filters.window, shape, groups, (1, 2, 0, 3))
    finish = _add_bias(filters, result_shape)
    if batch == groups == 1:
        gather, multiply = _gatherer(filters, indices[0, :, 0]), matrices[0].dot
        return lambda x: finish(multiply(gather(x)))
    gather = _gatherer(filters, indices.reshape(groups, depth, -1))
    split = (groups * outputs, batch, -1)
    return lambda x: finish((matrices @ gather(x)).reshape(split).swapaxes(0, 1).copy())


def _gathered_depthwise(filters: Filters, shape: Sizes, result_shape: Sizes) -> Layer:
    """With one filter a group, a call of BLAS for each group would cost more than its work."""
    groups, _, depth = filters.matrices.shape
    indices = _gather_indices(filters.window, shape, groups, (2, 0, 1, 3))
    weights = np.broadcast_to(filters.matrices.T[..., None], indices.shape).reshape(depth, -1)
    gather = _gatherer(filters, indices.reshape(depth, -1))
    add_up, finish = constant(1, weights.dtype, (depth,)).dot, _add_bias(filters, result_shape)

    def run(x: Array) -> Array:
        terms = gather(x)
        terms *= weights
        return finish(add_up(terms))

    return run


def _channels_last_depthwise(filters: Filters, shape: Sizes, result_shape: Sizes) -> Layer:
    """Where rows are short and channels many, the innermost loop runs along the channels."""
    matrices, bias, window = filters
    groups = len(matrices)
    extent, counts = shape[2:], result_shape[2:]
    # With a stride of 1, the channels of a whole row lie in one run.
    joined = counts[-1] if window.stride[-1] == 1 else 1
    weights = np.tile(matrices[:, 0].T, joined).reshape(*window.size, -1).copy()
    shift = None if bias is None else np.tile(bias.ravel(), joined)
    runs = (*window.size, *counts[:-1], counts[-1] // joined, joined * groups)
    taps = "ijk"[: len(counts)]
    equation, interior = f"n{taps}...c,{taps}c->n...c", (*window.interior(extent), slice(None))
    to_last, to_second = (0, *range(2, len(shape)), 1), (0, -1, *range(1, len(shape) - 1))

    def run(x: Array) -> Array:
        result = np.empty(result_shape, x.dtype)

        def convolve(samples: slice) -> None:
            source = x[samples].transpose(to_last)
            padded = np.zeros((len(source), *window.padded(extent), groups), x.dtype)
            padded[interior] = source
            view = patches(window, padded, counts, trailing=1).reshape(-1, *runs)
            sums = np.einsum(equation, view, weights)
            if shift is not None:
                sums += shift
            result[samples] = sums.reshape(-1, *counts, groups).transpose(to_second)

        in_pieces(convolve, len(x), prod(result_shape[1:]))
        return result

    return run
