"""The ways of sliding a bank of filters over a batch.

`plan` picks one for an input's shape. Every result is a new array in C order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import prod
from operator import ge, methodcaller
from typing import NamedTuple

import numpy as np

from ivalue.kernels.layers import CACHED_ELEMENTS, Index, Layer, constant, spread, strided, tiles
from ivalue.kernels.pieces import in_pieces
from ivalue.kernels.windows import Sizes, Window, pad_for, patches, positions, tap_slices
from ivalue.tensors.bridge import Array

_GATHERED_ELEMENTS = 1 << 14
_BLOCK_ELEMENTS = 6 * CACHED_ELEMENTS
_FEW_OUTPUTS = 8
"""Up to this many in a group, moving the data costs more than multiplying it."""
_BLOCK_COLUMNS = 512
"""BLAS repacks the weights for each product, which this many columns pay for."""


class Filters(NamedTuple):
    """A convolution's weights and options."""

    matrices: Array
    """Of shape `(groups, outputs of a group, inputs of a group * taps)`."""
    bias: Array | None
    """Of shape `(groups, outputs of a group, 1)`."""
    window: Window

    @property
    def is_depthwise(self) -> bool:
        groups, outputs, _ = self.matrices.shape
        return bool(groups > 1 and outputs == 1)


class _Product(NamedTuple):
    """A way to turn a block of patches into `(groups, outputs of a group, places)`."""

    window: Window
    """Of the patches that it reads."""
    overhang: int
    """How many more rows of patches it reads than it gives."""
    held: int
    """How many elements it holds for each place and group."""
    multiply: Callable[[slice, Array, Array | None], Array]


def plan(filters: Filters, shape: Sizes) -> Layer:
    """Return the function that convolves inputs of `shape`: `(batch, channels, *extent)`."""
    groups, outputs, depth = filters.matrices.shape
    window, batch = filters.window, shape[0]
    counts = positions(window, shape[2:])
    places, result_shape = prod(counts), (batch, groups * outputs, *counts)
    if not prod(shape):
        return lambda x: _add_bias(filters, result_shape)(np.zeros(result_shape, x.dtype))
    if any(map(ge, window.before, shape[2:])):
        filters = _without_idle_taps(filters, shape[2:], counts)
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
    if len(counts) == groups == window.stride[0] == 1 and 2 * _FEW_OUTPUTS < outputs <= 64:
        (taps,), (dilation,) = window.size, window.dilation
        is_long = places >= 8 * taps * max(dilation, 128)
        if is_long and taps >= 7 and taps * dilation >= 128 and shape[1] >= 16:
            return _dilated(filters, result_shape)
    return _blocked(filters, shape, result_shape)


def multiplier(depth: int) -> Callable[[Array, Array], Array]:
    """Return the matrix product over `depth` terms. For one, `matmul` does without BLAS."""
    return np.multiply if depth == 1 else np.matmul


def _without_idle_taps(filters: Filters, extent: Sizes, counts: Sizes) -> Filters:
    """Drop the outer taps that read nothing but padding, as wide dilations do on small images."""
    matrices, bias, window = filters
    kept, sides = [], []
    for axis, (size, _, dilation, before, after) in enumerate(zip(*window, strict=True)):
        used = [tap for tap, _, _ in tap_slices(window, axis, extent[axis], counts[axis])] or [0]
        kept.append(slice(used[0], used[-1] + 1))
        sides.append((before - used[0] * dilation, after - (size - 1 - used[-1]) * dilation))
    taps: Index = (..., *kept)
    weights = matrices.reshape(*matrices.shape[:2], -1, *window.size)[taps]
    if 2 * weights.size > matrices.size or np.min(sides) < 0:
        return filters
    befores, afters = zip(*sides, strict=True)
    narrower = window._replace(size=weights.shape[3:], before=befores, after=afters)
    return Filters(np.ascontiguousarray(weights.reshape(*matrices.shape[:2], -1)), bias, narrower)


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


def _dilated(filters: Filters, result_shape: Sizes) -> Layer:
    """Convolve long signals with no copy for each tap.

    Cut into runs as long as the dilation, and stored run by run with the channels of each together,
    a signal holds each patch in one piece. Several stretches side by side widen the products.
    """
    matrices, bias, window = filters
    (taps,), (dilation,), (_, outputs, depth) = window.size, window.dilation, matrices.shape
    channels, places = depth // taps, result_shape[2]
    matrix = matrices.reshape(outputs, channels, taps).swapaxes(1, 2).reshape(outputs, depth)
    stretches = max(1, min(_BLOCK_COLUMNS // 2, places // (8 * taps)) // dilation)
    width = stretches * dilation
    runs = -(-places // (width * max(2, places // (width * 4 * taps))))
    block = runs * width
    # The last block reaches back over the one before it, so that all have one shape.
    starts = [min(start, places - block) for start in range(0, places, block)]

    whole_run = np.dtype((np.void, dilation * matrix.itemsize))  # is moved as one element

    def by_run(signal: Array, count: int, start: int) -> Array:
        steps = dilation, signal.shape[1], runs * dilation, 1
        view = strided(signal, (count, len(signal), stretches, dilation), steps, start)
        return view.view(whole_run)[..., 0]

    def run(x: Array) -> Array:
        result = np.empty(result_shape, x.dtype)
        for source, target in zip(pad_for(window, x), result, strict=True):
            for start in starts:
                stored = by_run(source, runs + taps - 1, start).copy().view(x.dtype)
                product = matrix @ strided(
                    stored, (runs, depth, width), (channels * width, width, 1)
                )
                by_run(target, runs, start)[...] = product.view(whole_run)
        if bias is not None:
            result += bias
        return result

    return run


def _blocked(filters: Filters, shape: Sizes, result_shape: Sizes) -> Layer:
    """Copy patches into columns and multiply them, a block that fits the cache at a time.

    Small samples go together, with the batch as the innermost dimension, which makes both the
    copied rows and the products long.
    """
    groups, outputs, depth = filters.matrices.shape
    batch, counts = shape[0], result_shape[2:]
    places = prod(counts)
    columns = _BLOCK_COLUMNS * (4 if outputs > _FEW_OUTPUTS else 1)
    together = min(batch, max(columns // places, _BLOCK_ELEMENTS // (groups * depth * places)))
    if places >= 32 and together < (16 if prod(filters.window.stride) > 2 and shape[1] > 1 else 8):
        together = 1
    pieces = [(piece, len(range(batch)[piece])) for (piece,) in tiles((batch,), together)]
    sizes = {samples for _, samples in pieces}
    convolvers = {n: _block_convolver(filters, shape[2:], counts, n) for n in sizes}
    batch_last = (*range(1, len(shape) + 1), 0)

    def run(x: Array) -> Array:
        result = np.empty(result_shape, x.dtype)
        sources = x.reshape(batch, groups, -1, *shape[2:]).transpose(batch_last)
        targets = result.reshape(batch, groups, outputs, *counts).transpose(batch_last)
        for piece, samples in pieces:
            convolvers[samples](sources[..., piece], targets[..., piece])
        return result

    return run


def _patch_product(filters: Filters) -> _Product:
    """Copy whole patches into columns, and multiply them by the weights."""
    matrices, _, window = filters

    def multiply(group: slice, view: Array, out: Array | None) -> Array:
        columns = view.copy().reshape(len(view), matrices.shape[2], -1)
        product: Array = np.matmul(matrices[group], columns, out)
        return product

    return _Product(window, 0, matrices.shape[2], multiply)


def _row_product(filters: Filters, row: int) -> _Product:
    """Copy one row of each patch, multiply it by every row of the filters, and add the results.

    With few outputs a group, that moves far less than copying whole patches does.
    """
    matrices, _, window = filters
    (groups, outputs, depth), height = matrices.shape, window.size[0]
    by_row = matrices.reshape(groups, outputs, -1, height, prod(window.size[1:])).swapaxes(2, 3)
    by_row = by_row.reshape(groups, outputs * height, -1)
    ones, overhang = constant(1, matrices.dtype, (height,)), window.reach[0] - 1

    def multiply(group: slice, view: Array, out: Array | None) -> Array:
        terms = by_row[group] @ view.copy().reshape(len(view), depth // height, -1)
        between_groups, between_terms, step = terms.strides
        shape = len(view), outputs, height, terms.shape[2] - overhang * row
        lower = between_terms + window.dilation[0] * row * step
        strides = between_groups, height * between_terms, lower, step
        product: Array = np.matmul(ones, np.ndarray(shape, terms.dtype, terms, 0, strides), out)
        return product

    flat = window._replace(size=(1, *window.size[1:]))
    return _Product(flat, overhang, depth // height + outputs * height, multiply)


def _block_convolver(
    filters: Filters, extent: Sizes, counts: Sizes, samples: int
) -> Callable[[Array, Array], None]:
    """Return a function of a source and a target that convolves one into the other.

    Source and target are each `(groups, channels, *extent, samples)`.
    """
    matrices, bias, window = filters
    groups, outputs, depth = matrices.shape
    padded_extent, computed = window.padded(extent), counts
    # Running on through the padding joins the rows of a patch into one copy. What that adds is
    # dropped, and costs less than starting each row while a group has few outputs.
    surplus = (padded_extent[-1] - counts[-1]) * samples
    if len(counts) > 1 and prod(window.stride) == 1 and 0 < surplus * (outputs + 8) < 200:
        computed = (*counts[:-1], padded_extent[-1])
        padded_extent = (padded_extent[0] + 1, *padded_extent[1:])
    row, height = prod(computed[1:]) * samples, window.size[0]
    by_rows = (
        window.stride[0] == 1
        and window.reach[0] <= counts[0]
        and outputs <= 2 * _FEW_OUTPUTS
        and depth * (height - 1) >= 2 * outputs * height**2
    )
    copied, overhang, held, multiply = (
        _row_product(filters, row) if by_rows else _patch_product(filters)
    )
    columns = max(
        _BLOCK_ELEMENTS // held, _BLOCK_COLUMNS * (outputs > _FEW_OUTPUTS), 4 * overhang * row
    )
    group_pieces = [index for (index,) in tiles((groups,), columns // (row * counts[0]))]
    patch = (slice(None),) * (2 + len(counts))
    row_pieces = [
        (rows, (*patch, slice(rows.start, rows.stop + overhang)))
        for (rows,) in tiles(counts[:1], columns // row)
    ]
    viewed = (computed[0] + overhang, *computed[1:])
    interior: Index = (*window.interior(extent), slice(None))
    kept, unflattened = np.s_[..., : counts[-1], :], (outputs, -1, *computed[1:], samples)
    is_direct, is_padded = samples == 1 and computed == counts, padded_extent != extent

    def convolve(source: Array, target: Array) -> None:
        if is_padded or samples > 1:
            shape = group_pieces[0].stop, source.shape[1], *padded_extent, samples
            padded = np.zeros(shape, source.dtype)  # each block of groups overwrites its inside
            inside = padded[interior]
        else:
            padded, inside = np.ascontiguousarray(source), None
        view = patches(copied, padded, viewed, trailing=1)
        for group in group_pieces:
            part = source[group]
            count = len(part)
            if inside is not None:
                inside[:count] = part
            windows = view[group] if inside is None else view[:count]
            for rows, read in row_pieces:
                into = target[group, :, rows]
                out = into.reshape(count, outputs, -1) if is_direct else None
                product = multiply(group, windows[read], out)
                if bias is not None:
                    product += bias[group]
                if not is_direct:
                    into[...] = product.reshape(count, *unflattened)[kept]

    return convolve
