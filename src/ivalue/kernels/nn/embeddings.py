"""Embeddings, and bags of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.math.norms import renorm
from ivalue.kernels.nn.bags import Bags, bag_sums, bags_at, reduce_bags, rows_at
from ivalue.kernels.shape.indexing import require_indices
from ivalue.kernels.support.casting import cast, widen
from ivalue.kernels.support.checks import (
    require,
    require_kind,
    require_rank,
    require_same_dtype,
    require_shape,
    require_writable,
)
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT32, INT64
from ivalue.tensors.bridge import Array

_SUM, _MEAN, _MAX = range(3)


class _IndexOutOfRangeError(OperatorError, IndexError):
    """Torch raises IndexError for a token that its table lacks."""


def check_indices(indices: Array, rows: int) -> None:
    """Refuse anything but 32-bit or 64-bit indices from 0 up to `rows`."""
    if indices.dtype != INT64 and indices.dtype != INT32:
        raise OperatorError(f"expected indices of dtype int64 or int32, got {indices.dtype}")
    try:
        require_indices(indices, rows)
    except IndexError:
        wrong = indices[(indices < 0) | (indices >= rows)][0]
        problem = f"the index {wrong} is outside a table of {rows} rows"
        raise _IndexOutOfRangeError(problem) from None


@kernel("aten::embedding")
def embedding(table: Array, indices: Array, *_gradient_options: object) -> Array:
    require_rank(table, "a weight", 2)
    check_indices(indices, len(table))
    return rows_at(table, indices)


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
    if indices.ndim != 1 or table.ndim != 2:
        require_rank(indices, "indices", 1)
        require_rank(table, "a weight", 2)
    if sample_weights is not None:
        require_same_dtype(table, sample_weights)
        require_shape(sample_weights, "per_sample_weights", indices.shape)
        require(mode == _SUM, "per_sample_weights needs the mode 'sum'")
    if not _SUM <= mode <= _MAX:
        raise OperatorError(f"there is no mode {mode}")
    if offsets.itemsize < indices.itemsize and offsets.dtype == INT32:
        offsets = offsets.astype(INT64)
    bags = bags_at(offsets, len(indices), includes_last)
    check_indices(indices, len(table))
    owners = bags.owners.copy()
    if padding_index is not None:
        require(-len(table) <= padding_index < len(table), "padding_idx is outside the table")
        is_kept = indices != padding_index % len(table)
        bags = Bags.between(np.append(0, is_kept.cumsum())[bags.bounds].astype(offsets.dtype))
        indices = indices[is_kept]
        sample_weights = None if sample_weights is None else sample_weights[is_kept]
    if mode == _MAX:
        result, winners = _bag_maxima(table, indices, bags)
    else:
        result, winners = bag_sums(table, indices, sample_weights, bags), bags.sizes.copy()
        if mode == _MEAN:
            result /= bags.common_size or np.maximum(bags.sizes, 1).astype(result.dtype)[:, None]
    return cast(result, table.dtype), owners, bags.sizes.copy(), winners


def _bag_maxima(table: Array, indices: Array, bags: Bags) -> tuple[Array, Array]:
    """Return the maxima, and the first index that gives each."""
    count = len(bags.owners)
    rows = widen(rows_at(table, indices[:count]))
    maxima = reduce_bags(np.maximum, rows, bags)
    places = np.where(rows == maxima.repeat(bags.sizes, 0), np.arange(count)[:, None], count - 1)
    winners = np.append(indices, 0)[reduce_bags(np.minimum, places, bags)]
    return maxima, (winners * (bags.sizes[:, None] > 0)).astype(bags.sizes.dtype)


@kernel("aten::_embedding_bag", "aten::_embedding_bag_forward_only")
def _native_embedding_bag(*arguments: Any) -> tuple[Array, Array, Array, Array]:
    """Here a padding index of -1 means none, where above it means the last row."""
    *others, padding_index = arguments
    return embedding_bag(*(others if padding_index < 0 else arguments))
