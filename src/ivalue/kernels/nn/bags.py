"""Bags: runs of consecutive indices, whose rows of a table are combined into one."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import widen
from ivalue.kernels.support.checks import require, require_rank
from ivalue.kernels.support.layers import constant
from ivalue.operators.promotion import INT32, INT64, Dtype, opmath
from ivalue.tensors.bridge import Array

_MOST_CACHED_INDICES = 1 << 12
_LARGE = 1 << 14
"""For this many gathered elements, the work costs more than a few calls of NumPy."""
_LEAST_GROUP = 8
"""How many bags of each size make it worth sorting them by size."""
_GATHERED = 1 << 17
"""How many elements are gathered at a time, so that they are still in the cache when added."""


class Bags(NamedTuple):
    """How indices divide into bags. The arrays may be cached, so a kernel returns copies."""

    bounds: Array
    """Where each bag starts, and then where the last one ends."""
    sizes: Array
    owners: Array
    """The bag of each index."""
    common_size: int
    """The size of all bags if they have one, or else 0."""

    @classmethod
    def between(cls, bounds: Array) -> Bags:
        sizes = bounds[1:] - bounds[:-1]
        if np.count_nonzero(bounds[1:] < bounds[:-1]):
            raise OperatorError("expected offsets that never fall")
        owners = np.arange(len(sizes), dtype=bounds.dtype).repeat(sizes)
        largest = sizes.item(sizes.argmax()) if len(sizes) else 0
        return cls(bounds, sizes, owners, largest if largest * len(sizes) == len(owners) else 0)


def bags_at(offsets: Array, count: int, includes_last: bool) -> Bags:
    """Check the offsets at which `count` indices are cut, and return the bags in their dtype."""
    require_rank(offsets, "offsets", 1)
    if (number := len(offsets) - includes_last) > 0 and number <= count <= _MOST_CACHED_INDICES:
        even_offsets, bags = _even_bags(count, number, offsets.dtype, includes_last)
        if offsets.tobytes() == even_offsets:
            return bags
    _require_offset_dtype(offsets.dtype)
    require(number >= 0, "include_last_offset needs at least one offset")
    bounds = np.empty(number + 1, offsets.dtype)
    bounds[-1], bounds[: len(offsets)] = count, offsets
    if (len(offsets) and bounds.item(0)) or bounds.item(-1) > count:
        raise OperatorError(f"expected offsets that rise from 0 to at most {count}")
    return Bags.between(bounds)


def _require_offset_dtype(dtype: Dtype) -> None:
    require(dtype in (INT64, INT32), "expected offsets of dtype int64 or int32")


@lru_cache(maxsize=32)
def _even_bags(count: int, number: int, dtype: Dtype, includes_last: bool) -> tuple[bytes, Bags]:
    """Return the offsets that a matrix of indices has, and its bags. Most calls give these."""
    _require_offset_dtype(dtype)
    bounds = np.arange(number + 1, dtype=dtype) * (count // number)
    bounds[-1] = count
    return bounds[: number + includes_last].tobytes(), Bags.between(bounds)


def rows_at(table: Array, indices: Array) -> Array:
    """Return a copy in C order of the rows at `indices`."""
    # take would first copy the whole of a table that is not in C order.
    return table.take(indices, 0) if table.flags.c_contiguous else table[indices].copy()


def reduce_bags(combine: np.ufunc, rows: Array, bags: Bags) -> Array:
    """Combine the rows of each bag, one column at a time. An empty bag gives zeros."""
    rows, starts, sizes = rows[: len(bags.owners)], bags.bounds[:-1], bags.sizes
    if np.count_nonzero(sizes) == len(sizes):
        return combine.reduceat(rows, starts)
    result, is_filled = np.zeros((len(sizes), rows.shape[1]), rows.dtype), sizes > 0
    result[is_filled] = combine.reduceat(rows, starts[is_filled])
    return result


def bag_sums(table: Array, indices: Array, weights: Array | None, bags: Bags) -> Array:
    """Return the weighted sum of the rows of each bag, in float32 or wider."""
    count, width, size = len(bags.owners), table.shape[1], bags.common_size
    if count < len(indices):
        indices, weights = indices[:count], None if weights is None else weights[:count]
    if count * width < _LARGE:
        if not size:
            return reduce_bags(np.add, _weighted_rows(table, indices, weights), bags)
        factors = None if weights is None else weights.reshape(-1, size).T
        return _column_sums(table, indices.reshape(-1, size).T, factors)
    sums = np.empty((len(bags.sizes), width), opmath(table.dtype))
    largest = size or bags.sizes.max()
    if size * width >= _LARGE or (not size and len(sums) < _LEAST_GROUP * largest):
        _sum_one_by_one(table, indices, weights, bags, sums)
        return sums
    for members, places in _groups(bags):
        tokens, factors = indices.take(places), None if weights is None else weights.take(places)
        step = max(1, _GATHERED // (len(places) * width or 1))
        for first in range(0, len(members), step):
            piece = slice(first, first + step)
            some = None if factors is None else factors[:, piece]
            sums[piece if size else members[piece]] = _column_sums(table, tokens[:, piece], some)
    return sums


def _sum_one_by_one(
    table: Array, indices: Array, weights: Array | None, bags: Bags, sums: Array
) -> None:
    ones, first, last = np.ones(bags.sizes.max(), sums.dtype), 0, -1
    for out, (start, stop) in zip(sums, pairwise(bags.bounds.tolist()), strict=True):
        if stop > last:
            first, last = start, max(stop, start + _GATHERED // table.shape[1])
            some = None if weights is None else weights[first:last]
            rows = _weighted_rows(table, indices[first:last], some)
        ones[: stop - start].dot(rows[start - first : stop - first], out)


def _groups(bags: Bags) -> Iterator[tuple[Array, Array]]:
    """Yield the bags of each size, and a matrix with a column of positions for each."""
    order = bags.sizes.argsort(stable=True)
    sizes, starts = bags.sizes[order], bags.bounds[order]
    changes = (sizes[1:] != sizes[:-1]).nonzero()[0] + 1
    for first, last in pairwise([0, *changes.tolist(), len(order)]):
        yield order[first:last], starts[first:last] + np.arange(sizes[first])[:, None]


def _weighted_rows(table: Array, indices: Array, weights: Array | None) -> Array:
    rows = widen(rows_at(table, indices))
    if weights is not None:
        rows *= widen(weights)[..., None]
    return rows


def _column_sums(table: Array, indices: Array, weights: Array | None) -> Array:
    """Add up the rows that each column of `indices` names, all in one call of BLAS."""
    rows = _weighted_rows(table, indices, weights)
    size, count, width = rows.shape
    ones = constant(1, rows.dtype, (size,))
    sums: Array = ones.dot(rows.reshape(size, count * width))
    return sums.reshape(count, width)
