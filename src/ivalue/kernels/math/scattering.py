"""Writing elements by tensors of indices, by masks and through views.

Each is written as its in-place form, which costs only what it touches.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.math.arithmetic import multiply
from ivalue.kernels.math.comparisons import choose
from ivalue.kernels.shape.copies import fill_value
from ivalue.kernels.shape.indexing import numpy_index, require_indices, require_mask, row_places
from ivalue.kernels.shape.views import along, as_strided, diagonal, select, slice_along
from ivalue.kernels.support.accumulating import combine
from ivalue.kernels.support.casting import cast, checked_number
from ivalue.kernels.support.checks import require, require_same_dtype, require_writable
from ivalue.kernels.support.memory import CONTIGUOUS, LARGE, copy_in_format
from ivalue.kernels.support.pointwise import aten
from ivalue.kernels.support.strides import element_strides, storage_bytes, storage_offset
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import INT64, Operand
from ivalue.tensors.bridge import Array
from ivalue.tensors.views import strided_view


def _updating(names: str, memory_format: int | None = None) -> Function:
    """Register a function that changes its first argument as the kernel that changes a copy."""

    def register(update: Function) -> Function:
        def run(x: Array, *arguments: Any, out: Any = ...) -> Array:
            target = x if out is x else copy_in_format(x, memory_format)
            update(target, *arguments)
            return target

        kernel(*aten(names), takes_out=True)(run)
        return update

    return register


@_updating("index_put index_put.hacked_twin _unsafe_index_put _unsafe_index_put.hacked_twin")
def index_put(x: Array, indices: list[Array | None], values: Array, accumulate: bool) -> None:
    require(0 < len(indices) <= x.ndim, "expected from one index to one for each dimension")
    index = numpy_index(indices)
    if values.size == 1 and not accumulate and values.dtype != x.dtype:
        masks = [part for part in indices if part is not None]
        if len(masks) == 1 and masks[0].dtype.kind == "b":  # torch runs this as masked_fill
            values = checked_number(values.item(), x.dtype)
    require_same_dtype(x, values)
    if not accumulate:
        x[index] = values
    elif len(index) < x.ndim and values.size >= LARGE and all(map(_is_positions, indices)):
        _add_slices(x, index, values)
    else:
        np.add.at(x, index, values)


def _is_positions(index: Array | None) -> bool:
    return index is not None and index.dtype.kind == "i"


def _add_slices(x: Array, index: tuple[Array, ...], values: Array) -> None:
    """Do what `np.add.at` does, which is quick only where the indices name single elements."""
    outer, inner = x.shape[: len(index)], x.shape[len(index) :]
    np.empty(outer, "V0")[index]  # refuses an index that is out of range
    places = np.asarray(np.ravel_multi_index(index, outer, "wrap"))
    combine(x, math.prod(inner), places, np.broadcast_to(values, places.shape + inner), "sum")


@kernel(*aten("_index_put_impl_ _index_put_impl_.hacked_twin"))
def index_put_in_place(
    x: Array, indices: Any, values: Array, accumulate: bool, unsafe: bool
) -> Any:
    require_writable(x)
    index_put(x, indices, values, accumulate)
    return x


@kernel(*aten("masked_fill.Scalar masked_fill.Tensor"))
def masked_fill(x: Array, mask: Array, value: Operand) -> Array:
    require_mask(mask)
    return np.asarray(choose(mask, fill_value(value, x.dtype), x), order="C")


@kernel("aten::masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    require_mask(mask)
    require_same_dtype(x, source)
    x, mask = np.broadcast_arrays(x, mask)
    result, count = x.copy(), np.count_nonzero(mask)
    require(count <= source.size, f"the mask takes {count} elements from {source.size}")
    result[mask] = source.ravel()[:count]
    return result


@_updating("scatter_reduce.two", CONTIGUOUS)
def scatter(
    x: Array, dim: int, index: Array, source: Operand, how: str | None, includes_self: bool = True
) -> None:
    dim = wrap_dim(dim, x.ndim)
    if not isinstance(source, np.ndarray):
        source = np.broadcast_to(checked_number(source, x.dtype), index.shape)
    require_same_dtype(x, source)
    if not index.size:
        return
    if not (x.ndim and index.ndim and source.ndim):
        x, index, source = np.atleast_1d(x, index, source)
    places, width = row_places(x.shape, dim, index)
    is_larger = source.shape != index.shape and source.ndim == index.ndim
    values = source[tuple(map(slice, index.shape))] if is_larger else source
    if values.shape != index.shape:
        raise OperatorError(
            f"the index {list(index.shape)} exceeds the source {list(source.shape)}"
        )
    if how is not None:
        combine(x, width, places, values, how, includes_self)
    elif x.flags.c_contiguous:
        rows = x.reshape(-1) if width == 1 else x.reshape(-1, width)
        rows[places] = values.reshape(places.shape + rows.shape[1:])
    else:
        x[np.unravel_index(places, x.shape[: places.ndim])] = values


_updating("scatter.src scatter.value", CONTIGUOUS)(lambda *arguments: scatter(*arguments, None))
_updating("scatter_add", CONTIGUOUS)(lambda *arguments: scatter(*arguments, "sum"))


@_updating("scatter.reduce scatter.value_reduce", CONTIGUOUS)
def scatter_combining(x: Array, dim: int, index: Array, source: Operand, how: str) -> None:
    require(how in ("add", "multiply"), f"expected reduce 'add' or 'multiply', got {how!r}")
    scatter(x, dim, index, source, "sum" if how == "add" else "prod")


def _slices(x: Array, dim: int, index: Array, source: Array) -> tuple[Array, int, Array, Array]:
    """Check that `source` has one slice of `x` for each index; give them all a dimension."""
    dim = wrap_dim(dim, x.ndim)
    require(index.ndim <= 1, "expected a vector of indices")
    require_same_dtype(x, source)
    if not (x.ndim and index.ndim and source.ndim):
        x, index, source = np.atleast_1d(x, index, source)
    require_indices(index, x.shape[dim])
    shape = (*x.shape[:dim], len(index), *x.shape[dim + 1 :])
    if source.shape != shape:
        raise OperatorError(f"expected a source of shape {list(shape)}, got {list(source.shape)}")
    return x, dim, index, source


@_updating("index_reduce", CONTIGUOUS)
def index_reduce(x: Array, dim: int, index: Array, source: Array, *reduction: Any) -> None:
    x, dim, index, source = _slices(x, dim, index, source)
    places = np.arange(math.prod(x.shape[:dim]))[:, None] * x.shape[dim] + index if dim else index
    combine(x, math.prod(x.shape[dim + 1 :]), places, source, *reduction)


@_updating("index_add", CONTIGUOUS)
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: Any) -> None:
    scaled = source if alpha == 1 else multiply(source, checked_number(alpha, source.dtype))
    index_reduce(x, dim, index, scaled, "sum")


@_updating("index_copy", CONTIGUOUS)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> None:
    x, dim, index, source = _slices(x, dim, index, source)
    x[along(dim, index)] = source


@_updating("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(x: Array, dim: int, index: Array, value: Operand) -> None:
    require(index.ndim <= 1 and index.dtype == INT64, "expected a vector of int64 indices")
    np.atleast_1d(x)[along(wrap_dim(dim, x.ndim), index)] = fill_value(value, x.dtype)


@_updating("put")
def put(x: Array, index: Array, source: Array, accumulate: bool) -> None:
    require_same_dtype(x, source)
    require(index.dtype == INT64 and index.size == source.size, "expected an int64 for each value")
    if accumulate:
        combine(x, 1, index, source, "sum")
    elif index.size:
        x.put(index, source)


def _through(view: Function) -> Function:
    def update(x: Array, source: Array, *options: Any) -> None:
        target = view(x, *options)
        require(source.shape == target.shape, f"expected a source of shape {list(target.shape)}")
        target[...] = cast(source, x.dtype)

    return update


_updating("slice_scatter")(_through(lambda x, *options: slice_along(*options)(x)))
_updating("select_scatter")(_through(lambda x, *options: select(*options)(x)))
_updating("diagonal_scatter")(_through(diagonal))


@kernel("aten::as_strided_scatter")
def as_strided_scatter(x: Array, source: Array, *layout: Any) -> Array:
    """The layout counts from the start of the storage, so all of that is copied."""
    storage = storage_bytes(x).copy()
    result = strided_view(storage, x.dtype, storage_offset(x), x.shape, element_strides(x))
    _through(as_strided)(result, source, *layout)
    return result


@kernel("aten::fill_diagonal_")
def fill_diagonal(x: Array, value: Any, wraps: bool) -> Array:
    require_writable(x)
    np.fill_diagonal(x, checked_number(value, x.dtype), wraps)
    return x
