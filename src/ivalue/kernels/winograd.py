"""Convolve with filters of 3 x 3 in a quarter of the multiplications: Winograd's F(4, 3).

A tile of 6 x 6 inputs and a filter are each taken to 36 terms. The products of those terms, summed
over the channels, go back to 4 x 4 outputs. Every one of these steps is a product for BLAS.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from math import isfinite

import numpy as np

from ivalue.kernels import correlation
from ivalue.kernels.filters import Filters
from ivalue.kernels.layers import CACHED_ELEMENTS, Layer, strided, tiles
from ivalue.kernels.promotion import FLOAT32
from ivalue.kernels.windows import Sizes, Window, positions
from ivalue.tensors.bridge import Array

_POINTS = 0, 0.625, -0.625, 1.5, -1.5
"""With these, rounding errors are a fifth of those with the usual 0, 1, -1, 2, -2."""
_FOUR_FLOATS = np.dtype(np.complex128)
"""Moves a row of a tile's outputs as one element."""
_BLOCK_TILES = 64
_KEPT_FILTERS = 1 << 15
"""The terms take four times the memory of the filters, so those of more are made at each call."""


def _evaluation(coefficients: int) -> Array:
    """Return the matrix that evaluates a polynomial at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


_FROM_INPUTS = np.linalg.inv(_evaluation(6)).T.astype(FLOAT32, order="C")
_FROM_FILTER, _TO_OUTPUTS = (np.kron(*[_evaluation(n)] * 2).astype(FLOAT32) for n in (3, 4))


def planner(filters: Filters) -> Callable[[Sizes], Layer]:
    """Return `correlation.plan` for these filters, with this method in the cases where it wins."""
    plan_direct = partial(correlation.plan, filters)
    if not _suits(filters):
        return plan_direct
    outputs, inputs = filters.matrices.shape[1], filters.matrices.shape[2] // 9
    is_kept = inputs * outputs <= _KEPT_FILTERS

    def transform() -> Array:
        by_input = filters.matrices.reshape(outputs, inputs, 9).swapaxes(0, 1).reshape(-1, 9)
        return np.reshape(_FROM_FILTER @ by_input.T, (36, inputs, outputs))

    terms = cache(transform) if is_kept else transform

    def plan(shape: Sizes) -> Layer:
        direct, (height, width) = plan_direct(shape), positions(filters.window, shape[2:])
        count = -(-height // 4) * -(-width // 4)
        if shape[0] * count < (9 if is_kept else 48) or height * width < 11 * count:
            return direct

        def run(x: Array) -> Array:
            result = _convolve(x, terms(), filters, height, width)
            return direct(x) if result is None else result

        return run

    return plan


def _suits(filters: Filters) -> bool:
    matrices, _, window = filters
    (groups, outputs, depth), is_square = matrices.shape, window[:3] == ((3, 3), (1, 1), (1, 1))
    inputs = depth // 9
    if not (is_square and groups == 1 and matrices.dtype == FLOAT32):
        return False
    # Sums of whole numbers are exact the direct way, and masks and quantized layers count on it.
    return bool(inputs * outputs > 15 * (inputs + outputs) and (matrices[0, 0] % 1).any())


def _convolve(x: Array, terms: Array, filters: Filters, height: int, width: int) -> Array | None:
    """Return None if an output is not finite, since here that spreads to the rest of its tile."""
    (_, inputs, outputs), down, across = terms.shape, -(-height // 4), -(-width // 4)
    result = np.empty((len(x), outputs, 4 * down, 4 * across), FLOAT32)
    by_tile = result.view(_FOUR_FLOATS).reshape(len(x), outputs, down, 4, across)
    count = max(8 * CACHED_ELEMENTS // (36 * max(inputs, outputs)), _BLOCK_TILES, outputs)
    for samples, rows in tiles((len(x), down), count // across):
        target = by_tile[samples, :, rows].transpose(4, 0, 2, 1, 3)
        padded = _padded_rows(x[samples], filters.window, range(down)[rows], across)
        values = (_input_terms(padded) @ terms).reshape(36, -1).T @ _TO_OUTPUTS
        if not isfinite(np.vdot(values, values)):
            return None
        target[...] = values.view(_FOUR_FLOATS).reshape(target.shape)
    kept = np.ascontiguousarray(result[:, :, :height, :width])
    if filters.bias is not None:
        kept += filters.bias[..., None]
    return kept


def _padded_rows(x: Array, window: Window, rows: range, across: int) -> Array:
    """Return what some rows of tiles cover, as `(samples, height, channels, width)`."""
    top, left = window.before
    padded = np.zeros((len(x), 4 * len(rows) + 2, x.shape[1], 4 * across + 2), FLOAT32)
    start = 4 * rows.start - top
    inside = x[:, :, max(start, 0) : max(start + padded.shape[1], 0)].swapaxes(1, 2)
    padded[:, max(-start, 0) :][:, : inside.shape[1], :, left : left + x.shape[3]] = inside
    return padded


def _input_terms(padded: Array) -> Array:
    """Return `(36, tiles, channels)`. Tiles are ordered by column, then sample, then row."""
    samples, height, channels, width = padded.shape
    down, across, line = height // 4, width // 4, channels * width
    halfway = np.empty((6, samples, down, line), FLOAT32)
    bands = strided(padded, (samples, down, 6, line), (height * line, 4 * line, line, 1))
    np.matmul(_FROM_INPUTS, bands, halfway.transpose(1, 2, 0, 3))
    lines = samples * down * channels
    terms = np.empty((6, 6, across, lines), FLOAT32)
    bands = strided(halfway, (6, across, 6, lines), (lines * width, 4, 1, width))
    np.matmul(_FROM_INPUTS, bands, terms.swapaxes(1, 2))
    return terms.reshape(36, -1, channels)
