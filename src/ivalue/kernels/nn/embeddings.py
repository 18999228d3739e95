"""Embeddings, and bags of them."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.math.norms import renorm
from ivalue.kernels.support.casting import cast, widen
from ivalue.kernels.support.checks import (
    require,
    require_kind,
    require_same_dtype,
    require_writable,
)
from ivalue.kernels.support.layers import require_rank, require_shape
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT32, INT64, promote_types
from ivalue.tensors.bridge import Array

_SUM, _MEAN, _MAX = range(3)
_LARGE_BAG = 512
_GATHERED = 1 << 19


class _IndexOutOfRangeError(OperatorError, IndexError):
    """Torch raises IndexError for a token that its table lacks."""


def check_indices(indices: Array, rows: int) -> None:
    """Refuse anything but 32-bit or 64-bit indices from 0 up to `rows`."""
    if indices.dtype != INT64 and indices.dtype != INT32:
        raise OperatorError(f"expected indices of dtype int64 or int32, got {indices.dtype}")
    # Read as unsigned, a negative index is too large as well, so one pass finds both.
    if indices.size and indices.view(f"u{indices.itemsize}").max() >= rows:
        wrong = indices[(indices < 0) | (indices >= rows)][0]
        raise _IndexOutOfRangeError(f"the index {wrong} is outside a table of {rows} rows")


@kernel("aten::embedding")
def embedding(table: Array, indices: Array, *_gradient_options: object) -> Array:
    require_rank(table, "a weight", 2)
    check_indices(indices, len(table))
    return _rows_at(table, indices)


def _rows_at(table: Array, indices: Array) -> Array:
    # take would first copy the whole of a table that is not in C order.
    return table.take(indices, 0) if table.flags.c_contiguous else table[indices].copy()


@kernel("aten::embedding_renorm_")
def _renorm_rows(table: Array, indices: Array, limit: float, order: float) -> Array:
    require_writable(table)
    used = np.unique(indices)
    table[used] = renorm(embedding(table, used), order, 0, limit)
    return table


kernel("aten::embedding_renorm")(lambda table, *options: _renorm_rows(table.copy(), *options))


@kernel("aten::one_hot")
def one_hot(classes: Array, count: int) -> Array:
    require(classes.dtype == INT64, f"expected classes of dtype int64, got {classes.dtype}")
    if count == -1 and classes.size:
        count = int(classes.max()) + 1
    require(count > 0, "expected a number of classes above zero")
    check_indices(classes, count)
    result = np.zeros((*classes.shape, count), INT64)
    np.put_along_axis(result, classes[..., None], 1, -1)
    return result


def bag_bounds(count: int, offsets: Array, includes_last: bool) -> Array:
    """Return where each bag of `count` indices starts, and then where the last one ends."""
    require_rank(offsets, "offsets", 1)
    require(offsets.dtype in (INT32, INT64), "expected offsets of dtype int64 or int32")
    require(len(offsets) or not includes_last, "include_last_offset needs at least one offset")
    bounds = offsets if includes_last else np.concatenate((offsets, (count,)))
    starts_at_zero = not len(offsets) or offsets[0] == 0
    falls = np.count_nonzero(bounds[1:] < bounds[:-1])
    is_ordered = starts_at_zero and bounds[-1] <= count and not falls
    require(is_ordered, f"expected offsets that rise from 0 to at most {count}")
    return bounds


def _sizes_of(bounds: Array) -> Array:
    return bounds[1:] - bounds[:-1]  # `np.diff` takes five times as long on a few


def reduce_bags(rows: Array, bounds: Array, combine: np.ufunc = np.add) -> Array:
    """Combine the rows between each pair of bounds. An empty bag gives zeros."""
    sizes, width = _sizes_of(bounds), rows.shape[1]
    result = np.zeros((len(sizes), width), rows.dtype)
    ones = np.ones(sizes.max(initial=0), rows.dtype)
    # reduceat walks down one column at a time, so BLAS adds all but small, uneven bags.
    if combine is np.add and bounds[-1] - bounds[0] == len(sizes) * len(ones):
        np.matmul(ones, rows[: bounds[-1]].reshape(len(sizes), len(ones), width), result)
    elif combine is np.add and bounds[-1] * width > _LARGE_BAG * len(sizes):
        for bag, (start, stop) in zip(result, pairwise(bounds.tolist()), strict=True):
            ones[: stop - start].dot(rows[start:stop], bag)
    elif (is_filled := sizes > 0).any():
        result[is_filled] = combine.reduceat(rows[: bounds[-1]], bounds[:-1][is_filled])
    return result


def _bag_sums(table: Array, indices: Array, weights: Array | None, bounds: Array) -> Array:
    """Add up the rows of each bag, gathering only as many at a time as stay in the cache."""
    count = len(bounds) - 1
    step = 1 + _GATHERED * count // (len(indices) * table.shape[1] or 1)
    sums = []
    for first in range(0, count or 1, step):
        some = bounds[first : first + step + 1]
        span = slice(some[0], some[-1])
        rows = widen(_rows_at(table, indices[span]))
        if weights is not None:
            rows *= widen(weights[span])[:, None]
        sums.append(reduce_bags(rows, some - some[0] if first else some))
    return sums[0] if len(sums) == 1 else np.concatenate(sums)


@kernel("aten::embedding_bag", "aten::embedding_bag.padding_idx")
def embedding_bag(
    table: Array,
    indices: Array,
    offsets: Array,
    _scale_grad_by_freq: bool,
    mode: int,
    _sparse: bool,
    sample_weights: Array | None,
    includes_last: bool,
    padding_index: int | None = None,
) -> tuple[Array, Array, Array, Array]:
    """Return the bags, then each index's bag, each bag's size and the rows of its maxima."""
    require_kind(table.dtype, "f")
    require_same_dtype(table, sample_weights)
    require_rank(indices, "indices", 1)
    require_shape(sample_weights, "per_sample_weights", indices.shape)
    require(mode in (_SUM, _MEAN, _MAX), f"there is no mode {mode}")
    require(sample_weights is None or mode == _SUM, "per_sample_weights needs the mode 'sum'")
    index_dtype = promote_types(indices.dtype, offsets.dtype)
    bounds = bag_bounds(len(indices), offsets, includes_last)
    require_rank(table, "a weight", 2)
    check_indices(indices, len(table))
    owners = np.arange(len(bounds) - 1, dtype=index_dtype).repeat(_sizes_of(bounds))
    if padding_index is not None:
        require(-len(table) <= padding_index < len(table), "padding_idx is outside the table")
        is_kept = indices != padding_index % len(table)
        bounds = np.append(0, is_kept.cumsum())[bounds]
        indices = indices[is_kept]
        sample_weights = None if sample_weights is None else sample_weights[is_kept]
    sizes = _sizes_of(bounds).astype(index_dtype)
    if mode != _MAX:
        bags, winners = _bag_sums(table, indices, sample_weights, bounds), sizes.copy()
        if mode == _MEAN:
            bags /= np.maximum(sizes, 1).astype(bags.dtype)[:, None]
    else:
        rows = widen(_rows_at(table, indices))
        bags = reduce_bags(rows, bounds, np.maximum)
        is_maximum = rows[: bounds[-1]] == bags.repeat(sizes, 0)
        places = np.where(is_maximum, np.arange(bounds[-1])[:, None], bounds[-1] - 1)
        winners = np.append(indices, 0)[reduce_bags(places, bounds, np.minimum)]
        winners = (winners * (sizes[:, None] > 0)).astype(index_dtype)
    return cast(bags, table.dtype), owners, sizes, winners


@kernel("aten::_embedding_bag", "aten::_embedding_bag_forward_only")
def _native_embedding_bag(*arguments: Any) -> tuple[Array, Array, Array, Array]:
    """Here a padding index of -1 means none, where above it means the last row."""
    *others, padding_index = arguments
    return embedding_bag(*(others if padding_index < 0 else arguments))
