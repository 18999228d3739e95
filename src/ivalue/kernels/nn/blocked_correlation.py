"""Convolve large inputs by matrix products, a block that fits the cache at a time."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from ivalue.kernels.nn.filters import Filters
from ivalue.kernels.support.layers import Layer, constant
from ivalue.kernels.support.pieces import CACHED_ELEMENTS, Index, tiles
from ivalue.kernels.support.strides import strided
from ivalue.kernels.support.windows import Sizes, Window, pad_for, patches
from ivalue.tensors.bridge import Array

_BLOCK_ELEMENTS = 6 * CACHED_ELEMENTS
_FEW_OUTPUTS = 8
"""Up to this many in a group, moving the data costs more than multiplying it."""
_BLOCK_COLUMNS = 512
"""BLAS repacks the weights for each product, which this many columns pay for."""


class _Product(NamedTuple):
    """A way to turn a block of patches into `(groups, outputs of a group, places)`."""

    window: Window
    """Of the patches that it reads."""
    overhang: int
    """How many more rows of patches it reads than it gives."""
    held: int
    """How many elements it holds for each place and group."""
    multiply: Callable[[slice, Array, Array | None], Array]


def blocked(filters: Filters, shape: Sizes, result_shape: Sizes) -> Layer:
    """Copy patches into columns and multiply them, a block that fits the cache at a time.

    Small samples go together, with the batch as the innermost dimension, which makes both the
    copied rows and the products long.
    """
    groups, outputs, depth = filters.matrices.shape
    batch, counts = shape[0], result_shape[2:]
    places = prod(counts)
    if _suits_dilated(filters, places):
        return _dilated(filters, result_shape)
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


def _suits_dilated(filters: Filters, places: int) -> bool:
    """Whether copying patches would be much of the work, and runs are long enough to move."""
    (groups, outputs, depth), window = filters.matrices.shape, filters.window
    taps, dilation = window.size[0], window.dilation[0]
    return bool(
        len(window.size) == groups == window.stride[0] == 1
        and 2 * _FEW_OUTPUTS < outputs <= 64
        and 7 <= taps <= depth // 16
        and taps * dilation >= 128
        and places >= 8 * taps * max(dilation, 128)
    )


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
