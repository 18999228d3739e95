"""Sparse tensors that a model holds or builds, as their entries. Products gather and scatter."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ivalue.backends.onnx.expansions.table import Record, add_size_queries, expansion
from ivalue.operators.dims import wrap_dim, wrap_dims
from ivalue.passes.builder.handles import BUILDER, Shape, Tensor, call, size_product
from ivalue.passes.decompose.operands import along, arange, cast, dtype_or, fixed, full, stack
from ivalue.tensors.sparse import SparseTensor
from ivalue.types.dtypes import DType, Layout
from ivalue.types.sizes import Size, UndecidedError, maximum

COO, CSR, CSC = Layout.sparse_coo, Layout.sparse_csr, Layout.sparse_csc
INT64 = DType.int64


@dataclass
class Sparse(Record):
    layout: Layout
    shape: Shape
    places: list[Tensor]
    """The indices of the entries in each sparse dimension, whatever the layout."""
    values: Tensor
    is_coalesced: bool = False
    kind = "sparse tensors"


on_sparse = partial(expansion, of=Sparse)
add_size_queries(Sparse)


def of_constant(x: SparseTensor) -> Sparse:
    if x.layout not in (COO, CSR, CSC) or (x.layout is not COO and x.parts[1].ndim > 1):
        raise UndecidedError("single matrices without blocks")
    dtype = x.parts[0].dtype
    *places, values = BUILDER.get().known([*np.array(x.coordinates()[1], dtype), x.values])
    return Sparse(x.layout, list(x.shape), places, values, x.is_coalesced)


@expansion("sparse_coo_tensor.indices_size _sparse_coo_tensor_unsafe")
def from_entries(indices: Tensor, values: Tensor, shape: Shape, code: Any, *rest: Any) -> Sparse:
    places = [indices[at] for at in range(fixed(indices.shape[0]))]
    return Sparse(COO, shape, places, cast(values, dtype_or(code, values.dtype)), bool(rest[-1]))


@expansion("sparse_coo_tensor.indices")
def from_entries_alone(indices: Tensor, values: Tensor, *options: Any) -> Sparse:
    ends = (indices + 1).constant_pad_nd([0, 1]).amax([1])
    shape = [maximum(call("Int.Tensor", ends[at]), 0) for at in range(fixed(ends.shape[0]))]
    return from_entries(indices, values, [*shape, *values.shape[1:]], *options)


def _lines(bounds: Tensor, count: Size) -> Tensor:
    return cast(bounds[1:].searchsorted(arange(count, bounds.dtype), right=True), bounds.dtype)


def _bounds(lines: Tensor, count: Size) -> Tensor:
    ones = full(lines.shape, 1, INT64)
    return cast(full([count + 1], 0, INT64).index_add(0, lines + 1, ones).cumsum(0), lines.dtype)


def _from_compressed(
    layout: Layout, bounds: Tensor, plain: Tensor, values: Tensor, shape: Shape, code: Any, *_: Any
) -> Sparse:
    if plain.rank > 1:
        raise UndecidedError("single matrices")
    places = [_lines(bounds, plain.shape[0]), plain][:: 1 if layout is CSR else -1]
    return Sparse(layout, shape, places, cast(values, dtype_or(code, values.dtype)))


expansion("sparse_csr_tensor.crow_col_value_size _sparse_csr_tensor_unsafe")(
    partial(_from_compressed, CSR)
)
expansion("sparse_csc_tensor.ccol_row_value_size _sparse_csc_tensor_unsafe")(
    partial(_from_compressed, CSC)
)
expansion("_convert_indices_from_coo_to_csr")(
    lambda rows, count, is_short: cast(_bounds(rows, count), DType.int32 if is_short else INT64)
)


@expansion("_convert_indices_from_csr_to_coo")
def expand_rows(bounds: Tensor, columns: Tensor, is_short: bool, is_transposed: bool) -> Tensor:
    pair = [_lines(bounds, columns.shape[0]), columns][:: -1 if is_transposed else 1]
    return cast(stack(pair, 0), DType.int32 if is_short else INT64)


def _flat_places(places: list[Tensor], shape: Shape, count: Size) -> Tensor:
    total = full([count], 0, INT64)
    for it, size in zip(places, shape, strict=False):
        total = total * size + it
    return total


def _added(values: Tensor, places: Tensor, count: Size) -> Tensor:
    return full([count, *values.shape[1:]], 0, values.dtype).index_add(0, places, values)


@on_sparse("coalesce")
def coalesce(x: Sparse) -> Sparse:
    if x.is_coalesced:
        return x
    flat = _flat_places(x.places, x.shape, x.values.shape[0])
    distinct, owners, _ = call("_unique2.", flat, True, True)
    sizes = x.shape[: len(x.places)]
    places = [distinct // size_product(sizes[at + 1 :]) % size for at, size in enumerate(sizes)]
    return Sparse(COO, x.shape, places, _added(x.values, owners, distinct.shape[0]), True)


@on_sparse("transpose.int")
def transposed(x: Sparse, first: int = 0, second: int = 1) -> Sparse:
    first, second = (wrap_dim(it, len(x.shape)) for it in (first, second))
    shape, places = list(x.shape), list(x.places)
    shape[first], shape[second] = shape[second], shape[first]
    places[first], places[second] = places[second], places[first]
    layout = {CSR: CSC, CSC: CSR}.get(x.layout, COO)
    return x if first == second else Sparse(layout, shape, places, x.values)


def _in_layout(x: Sparse | Tensor, layout: Layout, dense_rank: int | None = None) -> Sparse:
    if isinstance(x, Tensor):
        rank = x.rank - (dense_rank or 0)
        found = x.ne(0).reshape([*x.shape[:rank], size_product(x.shape[rank:])]).any(-1).nonzero()
        places = [found[:, at] for at in range(rank)]
        x = Sparse(COO, x.shape, places, x.index(places), True)
    if x.layout is layout:
        return x
    if layout is CSC:
        return transposed(_in_layout(transposed(x), CSR))
    if layout is not COO and (layout is not CSR or len(x.places) != 2):
        raise UndecidedError("single matrices without blocks")
    return replace(coalesce(x), layout=layout)


def _part(layout: Layout, read: Any, x: Sparse) -> Any:
    if x.layout is not layout:
        raise UndecidedError(f"a tensor of layout {layout.name}")
    return read(x)


for _of in None, Sparse:
    expansion("to_sparse.sparse_dim", _of)(lambda x, n: _in_layout(x, COO, len(x.shape) - n))
    expansion("to_sparse", _of)(
        lambda x, code, _, rank: _in_layout(x, COO if code is None else Layout(code), rank)
    )
    expansion("to_sparse_csr", _of)(lambda x, rank: _in_layout(x, CSR, rank))
    expansion("to_sparse_csc", _of)(lambda x, rank: _in_layout(x, CSC, rank))
on_sparse("t")(transposed)
on_sparse("detach clone")(lambda x, *_: x)
on_sparse("values _values")(lambda x: x.values)
on_sparse("_nnz")(lambda x: x.values.shape[0])
on_sparse("indices _indices")(partial(_part, COO, lambda x: stack(x.places, 0)))
on_sparse("col_indices")(partial(_part, CSR, lambda x: x.places[1]))
on_sparse("row_indices")(partial(_part, CSC, lambda x: x.places[0]))
on_sparse("crow_indices")(partial(_part, CSR, lambda x: _bounds(x.places[0], x.shape[0])))
on_sparse("ccol_indices")(partial(_part, CSC, lambda x: _bounds(x.places[1], x.shape[1])))


@on_sparse("to_dense")
def to_dense(x: Sparse, code: int | None = None, *_: Any) -> Tensor:
    flat, count = _flat_places(x.places, x.shape, x.values.shape[0]), x.shape[: len(x.places)]
    dense = _added(x.values, flat, size_product(count)).reshape(x.shape)
    return cast(dense, dtype_or(code, dense.dtype))


@on_sparse("mm matmul mv _sparse_mm")
def product(first: Any, second: Any) -> Tensor:
    if isinstance(first, Tensor) and first.rank <= 2:
        return product(transposed(second), first.t()).t()
    if not isinstance(second, Tensor) or second.rank > 2:
        raise UndecidedError("a dense matrix or vector")
    rows, columns = first.places
    terms = second.index_select(0, columns) * along(first.values, 0, second.rank)
    return _added(terms, rows, first.shape[0])


@on_sparse("addmm _sparse_addmm")
def add_product(x: Tensor, first: Any, second: Any, beta: Any, alpha: Any) -> Tensor:
    scaled: Tensor = product(first, second) * alpha
    return scaled if beta == 0 else scaled + x * beta


@on_sparse("_sparse_sum.dim")
def sparse_sum(x: Sparse, dims: list[int]) -> Sparse | Tensor:
    rank, axes = len(x.places), wrap_dims(dims, len(x.shape))
    kept = [dim for dim in range(rank) if dim not in axes]
    summed = [*[0] * (not kept), *(dim - rank + 1 for dim in axes if dim >= rank)]
    sums = x.values.sum(summed) if summed else x.values
    shape = [*(x.shape[dim] for dim in kept), *sums.shape[1:]]
    return coalesce(Sparse(COO, shape, [x.places[dim] for dim in kept], sums)) if kept else sums


on_sparse("_sparse_sum.dim_dtype")(
    lambda x, dims, code: sparse_sum(replace(x, values=cast(x.values, DType(code))), dims)
)


@on_sparse("_sparse_softmax.int")
def sparse_softmax(x: Sparse, dim: int, code: int | None) -> Sparse:
    """Elements that are not stored count as minus infinity."""
    x, dim = coalesce(x), wrap_dim(dim, len(x.shape))
    values = cast(x.values, dtype_or(code, x.values.dtype))
    places, sizes = list(x.places), x.shape[: len(x.places)]
    del places[dim], sizes[dim]
    lines, count = _flat_places(places, sizes, values.shape[0]), size_product(sizes)
    peaks = full([count, *values.shape[1:]], -np.inf, values.dtype)
    weights = (values - peaks.index_reduce(0, lines, values, "amax").index([lines])).exp()
    return replace(x, values=weights / _added(weights, lines, count).index([lines]))
