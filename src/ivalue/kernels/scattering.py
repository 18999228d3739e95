"""Writing elements by tensors of indices, by masks and through views.

Each is written as its in-place form, which costs only what it touches.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ivalue.calls.kernel_table import Function, kernel
from ivalue.errors import OperatorError
from ivalue.kernels.arithmetic import multiply
from ivalue.kernels.checks import require, require_same_dtype, require_writable, wrap_dim
from ivalue.kernels.comparisons import choose
from ivalue.kernels.copies import fill_value
from ivalue.kernels.indexing import flat_places, numpy_index, require_indices, require_mask
from ivalue.kernels.memory import copy_in_format
from ivalue.kernels.pointwise import aten
from ivalue.kernels.promotion import INT64, Operand, cast, checked_number, kind_of, widen
from ivalue.kernels.views import along, diagonal, select, slice_along
from ivalue.tensors.bridge import Array

_COMBINERS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "amax": np.maximum,
    "amin": np.minimum,
}


def _updating(names: str) -> Function:
    """Register a function that changes its first argument as the kernel that changes a copy."""

    def register(update: Function) -> Function:
        def run(x: Array, *arguments: Any, out: Any = ...) -> Array:
            target = x if out is x else copy_in_format(x, None)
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
    if accumulate:
        np.add.at(x, index, values)
    else:
        x[index] = values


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


def _combine(x: Array, places: Array, values: Array, how: str, includes_self: bool = True) -> None:
    """Fold `values` into the elements at the flat `places`: `ufunc.at` is quick only on vectors."""
    if how not in _COMBINERS:
        raise OperatorError(f"expected a reduction among {', '.join(_COMBINERS)}, got {how!r}")
    places, values = places.ravel(), widen(values).ravel()
    flat = widen(x).ravel()
    if not includes_self:
        # Taking the greatest or least may start from any of the values.
        flat[places] = {"sum": 0, "mean": 0, "prod": 1}.get(how, values)
    _COMBINERS[how].at(flat, places, values)
    if how == "mean":
        counts = np.maximum(np.bincount(places, minlength=flat.size) + includes_self, 1)
        flat[...] = flat // counts if kind_of(x.dtype) in "bi" else flat / counts
    if not np.may_share_memory(flat, x):
        x[...] = flat.reshape(x.shape)


@_updating("scatter_reduce.two")
def scatter(
    x: Array, dim: int, index: Array, source: Operand, how: str | None, includes_self: bool = True
) -> None:
    dim = wrap_dim(dim, x.ndim)
    if not isinstance(source, np.ndarray):
        source = np.broadcast_to(checked_number(source, x.dtype), index.shape)
    require_same_dtype(x, source)
    if not index.size:
        return
    x, index, source = np.atleast_1d(x, index, source)
    places = flat_places(x.shape, dim, index)
    values = source[tuple(map(slice, index.shape))] if source.ndim == index.ndim else source
    if values.shape != index.shape:
        raise OperatorError(
            f"the index {list(index.shape)} exceeds the source {list(source.shape)}"
        )
    if how is None:
        x.put(places, values)
    else:
        _combine(x, places, values, how, includes_self)


_updating("scatter.src scatter.value")(lambda *arguments: scatter(*arguments, None))
_updating("scatter_add")(lambda *arguments: scatter(*arguments, "sum"))


@_updating("scatter.reduce scatter.value_reduce")
def scatter_combining(x: Array, dim: int, index: Array, source: Operand, how: str) -> None:
    require(how in ("add", "multiply"), f"expected reduce 'add' or 'multiply', got {how!r}")
    scatter(x, dim, index, source, "sum" if how == "add" else "prod")


def _slices(x: Array, dim: int, index: Array, source: Array) -> tuple[Array, int, Array, Array]:
    """Check that `source` has one slice of `x` for each index; give them all a dimension."""
    dim = wrap_dim(dim, x.ndim)
    require(index.ndim <= 1, "expected a vector of indices")
    require_same_dtype(x, source)
    x, index, source = np.atleast_1d(x, index, source)
    require_indices(index, x.shape[dim])
    shape = (*x.shape[:dim], len(index), *x.shape[dim + 1 :])
    require(source.shape == shape, f"expected a source of shape {shape}, got {source.shape}")
    return x, dim, index, source


@_updating("index_reduce")
def index_reduce(x: Array, dim: int, index: Array, source: Array, *reduction: Any) -> None:
    x, dim, index, source = _slices(x, dim, index, source)
    inner = math.prod(x.shape[dim + 1 :])
    slices = np.arange(math.prod(x.shape[:dim]))[:, None] * x.shape[dim] + index
    _combine(x, slices[..., None] * inner + np.arange(inner), source, *reduction)


@_updating("index_add")
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: Any) -> None:
    scaled = source if alpha == 1 else multiply(source, checked_number(alpha, source.dtype))
    index_reduce(x, dim, index, scaled, "sum")


@_updating("index_copy")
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
        _combine(x, index, source, "sum")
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


@kernel("aten::fill_diagonal_")
def fill_diagonal(x: Array, value: Any, wraps: bool) -> Array:
    require_writable(x)
    np.fill_diagonal(x, checked_number(value, x.dtype), wraps)
    return x
