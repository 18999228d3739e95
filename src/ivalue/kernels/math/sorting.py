"""Sorting, and what is read off an order. NaN is the greatest value; ties keep their order."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.math.arithmetic import interpolated
from ivalue.kernels.math.reductions import picked
from ivalue.kernels.shape.copies import contiguous
from ivalue.kernels.shape.indexing import line_starts
from ivalue.kernels.support.casting import cast, promoted, widen
from ivalue.kernels.support.checks import require, require_kind, require_same_dtype
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import FLOAT32, INT32, INT64
from ivalue.tensors.bridge import Array

_WORTH_PACKING = 512
_WORTH_SEARCHING = 1 << 14
_FEW = 16


def _keys(rows: Array) -> Array | None:
    """Return integers of 32 bits that are ordered as `rows` are, if there are such."""
    if rows.dtype == FLOAT32:
        bits = (rows + np.float32(0)).view(INT32)  # -0.0 becomes 0.0
        return np.where(rows == rows, bits ^ (bits >> 31 & 0x7FFFFFFF), 0x7FFFFFFF)
    # NumPy sorts narrower integers by radix, which is stable.
    is_wide = rows.dtype in (INT32, INT64)
    return rows if is_wide and rows.min() >= -(2**31) and rows.max() < 2**31 else None


def order_of(rows: Array, descending: bool = False) -> Array:
    """Return the positions that sort the last dimension, with ties in their order."""
    length = rows.shape[-1]
    if rows.size >= _WORTH_PACKING and length < 2**32 and (keys := _keys(rows)) is not None:
        # NumPy's vectorised sort is not stable, so each key and its position become one integer.
        packed: Array = (~keys if descending else keys).astype(INT64, order="C")
        packed <<= 32
        packed |= np.arange(length)
        packed.sort()
        packed &= 0xFFFFFFFF
        return packed
    if descending:
        from_end: Array = rows[..., ::-1].argsort(stable=True)[..., ::-1]
        return np.asarray(length - 1 - from_end)
    return rows.argsort(stable=True)


def _taken(rows: Array, positions: Array) -> Array:
    """Return the elements at `positions` along the last dimension."""
    if rows.ndim == 1 or not positions.size:
        return rows.ravel()[positions]
    return rows.take(positions + line_starts(rows.shape, rows.ndim - 1, positions.shape))


def _reordered(x: Array, dim: int, choose: Function) -> tuple[Array, Array]:
    """Return the elements at the positions that `choose` gives for each row, and the positions."""
    require_kind(x.dtype, "bif")
    dim = wrap_dim(dim, x.ndim)
    if not x.ndim:
        values, positions = _reordered(x[None], 0, choose)
        return values.reshape(()), positions.reshape(())
    if dim != x.ndim - 1:
        values, positions = _reordered(contiguous(x.swapaxes(dim, -1)), -1, choose)
        return contiguous(values.swapaxes(dim, -1)), contiguous(positions.swapaxes(dim, -1))
    positions = np.ascontiguousarray(choose(widen(x)), INT64)
    return _taken(x, positions), positions


@kernel("aten::sort")
def sort(x: Array, dim: int, descending: bool) -> tuple[Array, Array]:
    return _reordered(x, dim, lambda rows: order_of(rows, descending))


kernel("aten::sort.stable")(lambda x, stable, dim, descending: sort(x, dim, descending))
kernel("aten::argsort")(lambda x, dim, descending: sort(x, dim, descending)[1])
kernel("aten::argsort.stable")(lambda x, stable, dim, descending: sort(x, dim, descending)[1])
kernel("aten::msort")(lambda x: sort(x, 0, False)[0])


def _length(x: Array, dim: int) -> int:
    dim = wrap_dim(dim, x.ndim)
    return x.shape[dim] if x.ndim else 1


def _one_by_one(rows: Array, count: int, largest: bool) -> Array | None:
    """Find each extreme in turn, and mask it with an infinity. None if one is that, or NaN."""
    left = np.array(rows, order="C").reshape(-1, rows.shape[-1])
    starts, struck = np.arange(0, left.size, left.shape[1]), -np.inf if largest else np.inf
    positions = np.empty((len(left), count), INT64)
    for rank in range(count):
        positions[:, rank] = found = left.argmax(1) if largest else left.argmin(1)
        found += starts
        if not np.isfinite(left.take(found)).all():
            return None
        left.put(found, struck)
    return positions.reshape(*rows.shape[:-1], count)


@kernel("aten::topk")
def topk(x: Array, count: int, dim: int, largest: bool, is_sorted: bool) -> tuple[Array, Array]:
    require_kind(x.dtype, "if")
    length = _length(x, dim)
    if not 0 <= count <= length:
        raise OperatorError(f"cannot take the top {count} of {length} elements")

    def choose(rows: Array) -> Array:
        if count == 1 and (largest or rows.dtype.kind != "f"):  # `argmin` would choose NaN
            return np.asarray((rows.argmax if largest else rows.argmin)(-1, keepdims=True))
        if not count or count * 4 > length or rows.size < _WORTH_PACKING:
            return order_of(rows, largest)[..., : count if x.ndim else 1]
        is_few = count <= _FEW and rows.size >= _WORTH_SEARCHING and rows.dtype.kind == "f"
        if is_few and (found := _one_by_one(rows, count, largest)) is not None:
            return found
        parted = rows.argpartition(length - count if largest else count - 1)
        kept = np.sort(parted[..., length - count :] if largest else parted[..., :count])
        return _taken(kept, order_of(_taken(rows, kept), largest))

    return _reordered(x, dim, choose)


@kernel("aten::kthvalue")
def kthvalue(x: Array, rank: int, dim: int, keepdim: bool) -> tuple[Array, Array]:
    require_kind(x.dtype, "if")
    require(1 <= rank <= _length(x, dim), f"k={rank} is out of range for dimension {dim}")
    return picked(x, dim, keepdim, lambda rows: order_of(rows)[:, rank - 1])


def _register_median(name: str, skips_nan: bool) -> None:
    def choose(rows: Array) -> Array:
        numbers = (rows == rows).sum(-1, keepdims=True)
        # The first NaN stands right after the numbers.
        middle = (np.where(numbers, numbers, rows.shape[-1]) - 1) // 2
        rank = middle if skips_nan else np.where(numbers < rows.shape[-1], numbers, middle)
        return _taken(order_of(rows), rank)[:, 0]

    @kernel(f"aten::{name}.dim")
    def along_dim(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        require_kind(x.dtype, "if")
        return picked(x, dim, keepdim, choose)

    kernel(f"aten::{name}")(
        lambda x: along_dim(x.ravel(), 0, False)[0] if x.size else cast(np.nan, x.dtype)
    )


_register_median("median", False)
_register_median("nanmedian", True)


def _last_of_commonest(rows: Array) -> Array:
    order = order_of(rows)
    values, places = _taken(rows, order), np.arange(rows.shape[-1])
    run_starts = np.maximum.accumulate(places * (values != np.roll(values, 1, -1)), -1)
    return _taken(order, (places - run_starts).argmax(-1, keepdims=True))[:, 0]


@kernel("aten::mode")
def mode(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    require_kind(x.dtype, "bif")
    return picked(x, dim, keepdim, _last_of_commonest)


_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _quantile(skips_nan: bool) -> Function:
    def run(x: Array, q: Any, dim: int | None, keepdim: bool, interpolation: str) -> Array:
        require(x.size and x.dtype.char in "fd", "expected a float or double tensor with elements")
        q = np.asarray(q, x.dtype) if isinstance(q, float) else q
        require_same_dtype(x, q)
        require(q.ndim <= 1 and ((q >= 0) & (q <= 1)).all(), "expected quantiles from 0 to 1")
        if interpolation not in ("linear", "midpoint", *_ROUNDINGS):
            raise OperatorError(f"unknown interpolation {interpolation!r}")
        axes = range(x.ndim) if dim is None else [wrap_dim(dim, x.ndim)]
        shape = [
            1 if at in axes else n for at, n in enumerate(x.shape) if keepdim or at not in axes
        ]
        rows = x.ravel() if dim is None or not x.ndim else np.moveaxis(x, dim, -1)
        rows = np.sort(rows.reshape(-1, rows.shape[-1]))
        numbers = (rows == rows).sum(-1, keepdims=True)
        ranks = q.ravel() * np.maximum(numbers - 1, 0).astype(x.dtype)
        if not skips_nan:
            ranks = np.where(numbers < rows.shape[-1], rows.shape[-1] - 1, ranks)
        below = _ROUNDINGS.get(interpolation, np.floor)(ranks)
        result = _taken(rows, below.astype(INT64))
        if interpolation not in _ROUNDINGS:
            weight = ranks - below if interpolation == "linear" else np.array(0.5, x.dtype)
            result = interpolated(result, _taken(rows, np.ceil(ranks).astype(INT64)), weight)
        return np.ascontiguousarray(result.T).reshape((*q.shape, *shape))

    return run


kernel(*aten("quantile quantile.scalar"))(_quantile(False))
kernel(*aten("nanquantile nanquantile.scalar"))(_quantile(True))


@kernel(*aten("searchsorted.Tensor searchsorted.Scalar"))
def searchsorted(
    edges: Array, values: Any, as_int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    require(side in (None, "right") or (side == "left" and not right), f"side={side!r} is invalid")
    if sorter is not None:
        require(sorter.dtype == INT64 and sorter.shape == edges.shape, "sorter must fit the edges")
        require(not sorter.size or sorter.min() >= 0, "an index in sorter is negative")
        edges = np.take_along_axis(edges, sorter, -1)
    edges, values = map(widen, promoted(edges, values))
    require_kind(edges.dtype, "if")
    towards: Any = side or ("right" if right else "left")
    dtype = INT32 if as_int32 else INT64
    if edges.ndim == 1:
        return np.asarray(edges.searchsorted(values, towards), dtype)
    if not edges.ndim or edges.shape[:-1] != values.shape[:-1]:
        raise OperatorError(
            f"expected edges that are a vector or match the values {list(values.shape)} in all "
            f"but the last dimension, got {list(edges.shape)}"
        )
    result = np.empty(values.shape, dtype)
    for row in np.ndindex(edges.shape[:-1]):
        result[row] = edges[row].searchsorted(values[row], towards)
    return result


@kernel(*aten("bucketize.Tensor bucketize.Scalar"))
def bucketize(values: Any, edges: Array, as_int32: bool, right: bool) -> Array:
    require(edges.ndim == 1, f"expected a vector of boundaries, got {edges.ndim} dimensions")
    return searchsorted(edges, values, as_int32, right, None, None)
