"""Distinct values, and how often values occur."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.kernels.math.sorting import order_of
from ivalue.kernels.support.casting import cast, widen
from ivalue.kernels.support.checks import require, require_kind, require_same_dtype
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import FLOAT32, FLOAT64, INT64
from ivalue.tensors.bridge import Array

Distinct = tuple[Array, Array, Array]


def _distinct(
    x: Array, dim: int | None, sorts: bool, with_inverse: bool = True, with_counts: bool = True
) -> Distinct:
    """Return the distinct elements (or slices along `dim`), the inverse, and the counts."""
    require_kind(x.dtype, "bif")
    if dim is None:
        items, shape, axis = x.ravel(), x.shape, 0
    else:
        require(x.ndim, "a tensor without dimensions has no slices")
        axis = wrap_dim(dim, x.ndim)
        items, shape = x, (x.shape[axis],)
        require(x.size or (x.shape.count(0) == 1 and not shape[0]), "cannot compare empty slices")
    count, counts = items.shape[axis], np.zeros(0, INT64)
    inverse = np.zeros(shape if with_inverse else 0, INT64)
    if not count:
        return items.copy(), inverse, counts
    keys = widen(items if dim is None else np.moveaxis(items, axis, 0).reshape(count, -1))
    order = None
    if sorts and dim is None and not with_inverse and keys is items:
        keys = items = np.sort(items)
    elif sorts:
        order = order_of(keys) if dim is None else np.lexsort(keys.T[::-1])
        keys = keys[order]
    # One flag for the start of each run, and one for the end of the last.
    is_edge, differs = np.ones(count + 1, bool), keys[1:] != keys[:-1]
    is_edge[1:-1] = differs if dim is None else differs.any(1)
    edges = is_edge.nonzero()[0]
    if with_inverse:
        inverse.reshape(-1)[... if order is None else order] = is_edge[:-1].cumsum() - 1
    if with_counts:
        counts = edges[1:] - edges[:-1]
    return items.take(edges[:-1] if order is None else order[edges[:-1]], axis), inverse, counts


@kernel("aten::_unique2")
def unique(x: Array, is_sorted: bool, with_inverse: bool, with_counts: bool) -> Distinct:
    return _distinct(x, None, True, with_inverse, with_counts)


@kernel("aten::unique_consecutive")
def unique_consecutive(x: Array, with_inverse: bool, with_counts: bool, dim: Any) -> Distinct:
    if dim is None or (dim == 0 and x.ndim == 1):
        return _distinct(x, None, False, with_inverse, with_counts)
    return _distinct(x, dim, False)


kernel("aten::_unique")(lambda x, is_sorted, inverse: unique(x, is_sorted, inverse, False)[:2])
# Along a dimension torch returns all three results, whichever were asked for.
kernel("aten::unique_dim")(lambda x, dim, *asked: _distinct(x, dim, True))
kernel("aten::unique_dim_consecutive")(lambda x, dim, *asked: _distinct(x, dim, False))


@kernel("aten::bincount")
def bincount(x: Array, weights: Array | None, least_length: int) -> Array:
    require_kind(x.dtype, "i")
    if weights is None or not x.size:
        return cast(np.bincount(x, minlength=least_length), INT64)
    sums = np.bincount(x, cast(weights, FLOAT64), least_length)
    return cast(sums, FLOAT32 if weights.dtype == FLOAT32 else FLOAT64)


@kernel("aten::histc")
def histc(x: Array, bins: int, low: Any, high: Any) -> Array:
    require_kind(x.dtype, "f")
    require(bins > 0, f"expected a positive number of bins, got {bins}")
    values = widen(x).ravel()
    if low == high and values.size:
        low, high = float(values.min()), float(values.max())
    if low == high:
        low, high = low - 1, high + 1
    require(np.isfinite([low, high]).all() and low < high, f"cannot bin from {low} to {high}")
    start, end = cast(low, values.dtype), cast(high, values.dtype)
    inside = values[(values >= start) & (values <= end)]
    places = np.minimum(((inside - start) * bins / (end - start)).astype(INT64), bins - 1)
    return cast(np.bincount(places, minlength=bins), x.dtype)


@kernel("aten::histogram.bins_tensor")
def histogram(x: Array, edges: Any, weights: Any, density: bool, span: Any = None) -> Any:
    require(x.dtype.char in "fd", f"expected a float or double tensor, got {x.dtype}")
    require_same_dtype(x, weights, edges if isinstance(edges, np.ndarray) else None)
    counts, edges = np.histogram(x, edges, span, density, weights)
    return cast(counts, x.dtype), edges.astype(x.dtype)


kernel("aten::histogram.bin_ct")(
    lambda x, bins, span, weights, density: histogram(x, bins, weights, density, span)
)
