"""Sparse tensors as graph networks use them: built, taken apart, summed and multiplied.

The layouts are COO, and CSR and CSC for single matrices. Indices are checked when they are used.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.kernels.support.accumulating import combine, fold_rows
from ivalue.kernels.support.casting import cast, widen
from ivalue.kernels.support.checks import (
    require,
    require_cpu,
    require_kind,
    require_same_dtype,
    unsupported,
)
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import wrap_dim, wrap_dims
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import BOOL, INT64, accumulating_dtype, dtype_for
from ivalue.tensors.bridge import Array
from ivalue.tensors.sparse import SparseTensor
from ivalue.types.dtypes import Layout

COO, CSR, CSC = Layout.sparse_coo, Layout.sparse_csr, Layout.sparse_csc
_TERMS_AT_ONCE = 1 << 18


def _require_layout(x: Any, *layouts: Layout) -> None:
    if not isinstance(x, SparseTensor) or x.layout not in layouts:
        wanted = " or ".join(layout.name for layout in layouts)
        found = getattr(x, "layout", Layout.strided).name
        raise OperatorError(f"expected a tensor of layout {wanted}, got {found}")


def _entries(x: SparseTensor) -> tuple[Array, Array]:
    """Return the checked indices, a row for each sparse dimension, and the values."""
    _require_layout(x, COO, CSR, CSC)
    if x.layout is not COO and x.parts[1].ndim > 1:
        raise unsupported("a batch of compressed sparse matrices")
    places = x.coordinates()[1]
    return np.array(places, INT64).reshape(len(places), len(x.values)), x.values


def _merged(indices: Array, values: Array, shape: Sequence[int]) -> SparseTensor:
    """Return a COO tensor whose entries are sorted, with those at one place added up."""
    order = np.lexsort(indices[::-1]) if len(indices) else np.arange(len(values))
    indices, is_first = indices[:, order], np.ones(len(order), BOOL)
    is_first[1:] = (indices[:, 1:] != indices[:, :-1]).any(0)
    starts, wide = is_first.nonzero()[0], widen(values[order])
    sums = cast(np.add.reduceat(wide, starts, 0, wide.dtype), values.dtype)
    return SparseTensor(COO, shape, (indices.take(starts, 1), sums), True)


def _in_layout(x: SparseTensor, layout: Layout) -> SparseTensor:
    if x.layout is layout:
        return x
    indices, values = _entries(x)
    if layout is COO:
        return _merged(indices, values, x.shape)
    if layout is CSC:
        return transposed(_in_layout(transposed(x, 0, 1), CSR), 0, 1)
    if layout is not CSR or len(indices) != 2:
        raise unsupported(f"the layout {layout} for {len(indices)} sparse dimensions")
    (rows, columns), values = _merged(indices, values, x.shape).parts
    return SparseTensor(CSR, x.shape, (_row_bounds(rows, x.shape[0]), columns, values))


def _row_bounds(sorted_rows: Array, count: int) -> Array:
    return np.asarray(sorted_rows.searchsorted(np.arange(count + 1)), INT64)


def transposed(x: SparseTensor, first: int, second: int) -> SparseTensor:
    """Return `x` with two of its sparse dimensions exchanged."""
    _require_layout(x, COO, CSR, CSC)
    first, second = wrap_dim(first, len(x.shape)), wrap_dim(second, len(x.shape))
    if first == second:
        return x
    order = list(range(len(x.shape)))
    order[first], order[second] = second, first
    shape = [x.shape[dim] for dim in order]
    if x.layout is not COO:
        require(x.parts[1].ndim == 1 and first + second == 1, "expected rows and columns")
        return SparseTensor(CSR if x.layout is CSC else CSC, shape, x.parts)
    indices, values = x.parts
    require(max(first, second) < len(indices), "only sparse dimensions can be transposed")
    return SparseTensor(COO, shape, (indices[order[: len(indices)]], values.copy()))


def _converted(values: Array, code: int | None, device: Any) -> Array:
    require_cpu(device)
    return values if code is None else cast(values, dtype_for(code))


@kernel(*aten("sparse_coo_tensor.indices_size _sparse_coo_tensor_unsafe"))
def from_entries(indices: Array, values: Array, shape: Sequence[int], *options: Any) -> Any:
    code, _, device, _, is_coalesced = options
    require(indices.dtype == INT64, f"expected indices of dtype int64, got {indices.dtype}")
    parts = indices, np.atleast_1d(_converted(values, code, device))
    return SparseTensor(COO, shape, parts, is_coalesced or len(parts[1]) < 2)


@kernel("aten::sparse_coo_tensor.indices")
def from_entries_alone(indices: Array, values: Array, *options: Any) -> Any:
    require(indices.ndim == 2, f"expected a matrix of indices, got {indices.ndim} dimensions")
    shape = (*(indices.max(1, initial=-1) + 1).tolist(), *values.shape[1:])
    return from_entries(indices, values, shape, *options)


@kernel("aten::sparse_coo_tensor.size")
def without_entries(shape: list[int], *options: Any) -> Any:
    return from_entries(
        np.zeros((len(shape), 0), INT64), np.zeros(0, np.float32), shape, *options, True
    )


def _from_compressed(layout: Layout) -> Function:
    return lambda bounds, plain, values, shape, code, _, device, pinned: SparseTensor(
        layout, shape, (bounds, plain, _converted(values, code, device))
    )


kernel(*aten("sparse_csr_tensor.crow_col_value_size _sparse_csr_tensor_unsafe"))(
    _from_compressed(CSR)
)
kernel(*aten("sparse_csc_tensor.ccol_row_value_size _sparse_csc_tensor_unsafe"))(
    _from_compressed(CSC)
)


@kernel("aten::to_sparse.sparse_dim")
def to_coo(x: Any, sparse_rank: int) -> SparseTensor:
    if isinstance(x, SparseTensor):
        require(sparse_rank == _sparse_rank(x), "cannot change the number of sparse dimensions")
        return _in_layout(x, COO)
    require(min(x.ndim, 1) <= sparse_rank <= x.ndim, f"cannot make {sparse_rank} dimensions sparse")
    is_kept = cast(x, BOOL).any(tuple(range(sparse_rank, x.ndim)))
    return SparseTensor(COO, x.shape, (np.argwhere(is_kept).T.copy(), x[is_kept]), True)


@kernel("aten::to_sparse")
def to_sparse(x: Any, code: int | None, block: Any, dense_rank: int | None) -> SparseTensor:
    if block:
        raise unsupported("a sparse tensor of blocks")
    if not isinstance(x, SparseTensor):
        x = to_coo(x, x.ndim - (dense_rank or 0))
    else:
        require(dense_rank is None, "cannot change the number of dense dimensions")
    return _in_layout(x, COO if code is None else Layout(code))


kernel("aten::to_sparse_csr")(lambda x, dense_rank: to_sparse(x, CSR.code, None, dense_rank))
kernel("aten::to_sparse_csc")(lambda x, dense_rank: to_sparse(x, CSC.code, None, dense_rank))


@kernel("aten::is_coalesced")
def is_coalesced(x: SparseTensor) -> bool:
    _require_layout(x, COO)
    return x.is_coalesced


@kernel("aten::coalesce")
def coalesce(x: SparseTensor) -> SparseTensor:
    return x if is_coalesced(x) else _merged(*_entries(x), x.shape)


def _part(at: int, *layouts: Layout, needs_coalesced: bool = False) -> Function:
    def run(x: SparseTensor) -> Any:
        _require_layout(x, *layouts)
        if needs_coalesced and x.layout is COO and not x.is_coalesced:
            raise OperatorError("the tensor is not coalesced; call coalesce() first")
        return x.parts[at][...]

    return run


_BY_ROW, _BY_COLUMN = (CSR, Layout.sparse_bsr), (CSC, Layout.sparse_bsc)
kernel("aten::_indices")(_part(0, COO))
kernel("aten::_values")(_part(1, COO))
kernel("aten::indices")(_part(0, COO, needs_coalesced=True))
kernel("aten::values")(_part(-1, COO, *_BY_ROW, *_BY_COLUMN, needs_coalesced=True))
kernel("aten::crow_indices")(_part(0, *_BY_ROW))
kernel("aten::col_indices")(_part(1, *_BY_ROW))
kernel("aten::ccol_indices")(_part(0, *_BY_COLUMN))
kernel("aten::row_indices")(_part(1, *_BY_COLUMN))


@kernel("aten::_nnz")
def stored_count(x: SparseTensor) -> Any:
    _require_layout(x, COO, *_BY_ROW, *_BY_COLUMN)
    return x.parts[-2].shape[-1]


@kernel("aten::sparse_dim", "aten::_dimI")
def _sparse_rank(x: Any) -> int:
    if not isinstance(x, SparseTensor):
        return 0
    return len(x.parts[0]) if x.layout is COO else 2


@kernel("aten::dense_dim", "aten::_dimV")
def _dense_rank(x: Any) -> Any:
    batches = x.parts[1].ndim - 1 if isinstance(x, SparseTensor) and x.layout is not COO else 0
    return len(x.shape) - batches - _sparse_rank(x)


@kernel("aten::_convert_indices_from_coo_to_csr")
def compress_rows(rows: Array, count: int, as_int32: bool) -> Array:
    require(rows.ndim == 1, f"expected a vector of rows, got {rows.ndim} dimensions")
    return _row_bounds(rows, count).astype(np.int32 if as_int32 else INT64)


@kernel("aten::_convert_indices_from_csr_to_coo")
def expand_rows(bounds: Array, columns: Array, as_int32: bool, is_transposed: bool) -> Array:
    require(bounds.ndim == columns.ndim == 1, "expected vectors of row bounds and of columns")
    counts = np.diff(bounds)
    require(counts.sum() == len(columns), f"the rows must hold all {len(columns)} columns")
    pair = np.arange(len(counts)).repeat(counts), columns
    return np.array(pair[::-1] if is_transposed else pair, np.int32 if as_int32 else INT64)


@kernel("aten::_sparse_softmax.int")
def sparse_softmax(x: SparseTensor, dim: int, code: int | None) -> SparseTensor:
    """Elements that are not stored count as minus infinity."""
    x = coalesce(x)
    indices, values = x.parts[0], _converted(x.values, code, None)
    require_kind(values.dtype, "f")
    dim, wide = wrap_dim(dim, len(x.shape)), widen(values)
    if dim >= len(indices):
        raise unsupported("softmax along a dense dimension of a sparse tensor")
    lines = np.unique(np.delete(indices, dim, 0), return_inverse=True, axis=1)[1].ravel()

    def over_lines(terms: Array, how: str) -> Array:
        folded = np.zeros_like(terms, order="C")
        combine(folded, math.prod(terms.shape[1:]), lines, terms, how, includes_self=False)
        return folded[lines]

    weights = np.exp(wide - over_lines(wide, "amax"))
    weights /= over_lines(weights, "sum")
    return SparseTensor(COO, x.shape, (indices.copy(), cast(weights, values.dtype)), True)


@kernel("aten::_sparse_sum.dim_dtype")
def sparse_sum(x: SparseTensor, dims: Sequence[int] | None, code: int | None = None) -> Any:
    """The result is dense once no sparse dimension is left."""
    _require_layout(x, COO)
    indices, values = _entries(x)
    rank, dtype = len(indices), accumulating_dtype(values.dtype, code)
    axes = range(len(x.shape)) if dims is None else wrap_dims(dims, len(x.shape))
    kept = [dim for dim in range(rank) if dim not in axes]
    summed = (*([] if kept else [0]), *(dim - rank + 1 for dim in axes if dim >= rank))
    sums = cast(widen(cast(values, dtype)).sum(summed), dtype)
    if not kept:
        return sums
    return _merged(indices[kept], sums, [*(x.shape[dim] for dim in kept), *sums.shape[1:]])


kernel("aten::_sparse_sum.dim")(sparse_sum)
kernel("aten::_sparse_sum", "aten::_sparse_sum.dtype")(
    lambda x, code=None: sparse_sum(x, None, code)
)


def sparse_product(first: Any, second: Any) -> Array:
    """Multiply a sparse matrix and a dense matrix or vector, in either order."""
    if isinstance(second, SparseTensor):
        if isinstance(first, SparseTensor):
            raise unsupported("the product of two sparse tensors")
        return sparse_product(transposed(second, 0, 1), first.T).T.copy()
    indices, values = _entries(first)
    is_matrix = len(indices) == len(first.shape) == 2
    if not is_matrix or second.ndim > 2 or second.shape[:1] != first.shape[1:]:
        raise OperatorError(
            f"cannot multiply a sparse tensor of shape {brief(list(first.shape))} "
            f"by a dense one of shape {list(second.shape)}"
        )
    require_same_dtype(values, second)
    require_kind(values.dtype, "ifc")
    dense = np.ascontiguousarray(widen(second if second.ndim == 2 else second[:, None]))
    result = np.zeros((first.shape[0], dense.shape[1]), dense.dtype)
    step = _TERMS_AT_ONCE // (dense.shape[1] or 1) + 1
    for start in range(0, len(values), step):
        rows, columns = indices[:, start : start + step]
        terms = dense.take(columns, 0)
        terms *= widen(values[start : start + step, None])
        lowest = rows.min()  # sorted entries touch a narrow band of rows
        fold_rows(np.add, result[lowest : rows.max() + 1], rows - lowest, terms)
    return cast(result, values.dtype).reshape(first.shape[0], *second.shape[1:])
