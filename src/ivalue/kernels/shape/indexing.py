"""Reading elements by tensors of indices and by masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import BOOL, INT32, INT64, Dtype
from ivalue.tensors.bridge import Array

_ALL = slice(None)
_FEW = 16
_UNSIGNED: dict[Dtype, Any] = {INT64: np.dtype(np.uint64), INT32: np.dtype(np.uint32)}
_REMEMBERED = 8192


def require_indices(index: Array, size: int | None = None) -> None:
    """Refuse other dtypes and, given a `size`, what lies outside it: NumPy wraps negatives."""
    if index.dtype not in _UNSIGNED and index.size:
        raise OperatorError(f"expected indices of dtype int64 or int32, got {index.dtype}")
    if size is None or not index.size:
        return
    if index.size <= _FEW:
        listed = index.ravel().tolist()
        fits = min(listed) >= 0 and max(listed) < size
    else:
        # Read without its sign, a negative index is huge.
        unsigned = index.view(_UNSIGNED[index.dtype])
        largest = unsigned.item(unsigned.argmax())
        fits = largest < size and (largest < 1 << 31 or index.itemsize == 8)
    if not fits:
        wrong = index.min() if index.min() < 0 else index.max()
        raise IndexError(f"the index {wrong} is outside a size of {size}")


def require_mask(mask: Array) -> None:
    if mask.dtype != BOOL:
        raise OperatorError(f"expected a mask of dtype bool, got {mask.dtype}")


def numpy_index(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    """Return torch's list of indices, in which None takes a whole dimension, as NumPy's."""
    converted: list[Any] = []
    for index in indices:
        if index is None:
            converted.append(_ALL)
        elif index.dtype == BOOL or index.dtype == np.uint8:
            converted.append(cast(index, BOOL))
        else:
            require_indices(index)
            converted.append(index)
    return tuple(converted)


@kernel(
    *aten("index.Tensor index.Tensor_hacked_twin"),
    *aten("_unsafe_index.Tensor _unsafe_index.Tensor_hacked_twin"),
)
def index(x: Array, indices: list[Array | None]) -> Array:
    converted = numpy_index(indices)
    given = [at for at, part in enumerate(converted) if part is not _ALL]
    require(given, "expected at least one index")
    require(len(indices) <= x.ndim, "there are more indices than dimensions")
    if len(given) == 1 and converted[given[0]].dtype != BOOL and x.flags.c_contiguous:
        return np.asarray(x.take(converted[given[0]], given[0]))
    return np.asarray(x[converted], order="C")


@kernel("aten::index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    dim = wrap_dim(dim, x.ndim)
    require(index.ndim <= 1, "expected a vector of indices")
    require_indices(index, x.shape[dim] if x.ndim else 1)
    if not x.ndim:
        require(index.size == 1, "a tensor without dimensions takes exactly one index")
        return x.copy()
    if x.flags.c_contiguous:  # `take` would first copy all of any other array
        return x.take(index.ravel(), dim)
    return np.ascontiguousarray(x[(_ALL,) * dim + (index.ravel(),)])


def _new_starts(shape: tuple[int, ...], dim: int, index_shape: tuple[int, ...]) -> Array:
    if len(shape) != len(index_shape) or any(
        at != dim and size > shape[at] for at, size in enumerate(index_shape)
    ):
        raise OperatorError(
            f"an index of shape {list(index_shape)} does not fit the shape {list(shape)} "
            f"apart from dimension {dim}"
        )
    starts = np.zeros((), INT64)
    for at, size in enumerate(index_shape):
        steps = np.arange(1 if at == dim else size) * math.prod(shape[at + 1 :])
        starts = starts[..., None] + steps
    return starts


@lru_cache(64)
def _remembered_starts(shape: tuple[int, ...], dim: int, index_shape: tuple[int, ...]) -> Array:
    """Equal shapes add faster than broadcast ones."""
    return np.broadcast_to(_new_starts(shape, dim, index_shape), index_shape).copy()


def line_starts(shape: tuple[int, ...], dim: int, index_shape: tuple[int, ...]) -> Array:
    """Return where, in a contiguous tensor, the line along `dim` starts that each index is on."""
    is_small = 0 < math.prod(index_shape) <= _REMEMBERED
    return (_remembered_starts if is_small else _new_starts)(shape, dim, index_shape)


def row_places(shape: tuple[int, ...], dim: int, index: Array) -> tuple[Array, int]:
    """Return which rows of a contiguous tensor `gather` and `scatter` mean, and their width.

    A row is one element, unless the index is expanded over the whole of the last dimensions.
    """
    width = 1
    while (
        dim + 1 < index.ndim == len(shape)
        and not index.strides[-1]
        and index.shape[-1] == shape[-1]
    ):
        width, shape, index = width * shape[-1], shape[:-1], index[..., 0]
    starts = line_starts(shape, dim, index.shape)
    require_indices(index, shape[dim])
    step = math.prod(shape[dim + 1 :])
    return np.add(index if step == 1 else index * np.int64(step), starts, order="C"), width


@kernel("aten::gather")
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    dim = wrap_dim(dim, x.ndim)
    if not index.size:
        return np.zeros(index.shape, x.dtype)
    places, width = row_places(x.shape or (1,), dim, index if index.ndim else index[None])
    if not x.flags.c_contiguous and x.size >= 8 * index.size:  # too large to copy for this
        elements = x[np.unravel_index(places, x.shape[: places.ndim])]
        return np.ascontiguousarray(elements).reshape(index.shape)
    return x.reshape(-1, width).take(places, 0).reshape(index.shape)


@kernel("aten::take")
def take(x: Array, index: Array) -> Array:
    require(index.dtype == INT64, f"expected indices of dtype int64, got {index.dtype}")
    return np.asarray(x.take(index))


@kernel("aten::take_along_dim")
def take_along_dim(x: Array, index: Array, dim: int | None) -> Array:
    require(index.dtype == INT64, f"expected indices of dtype int64, got {index.dtype}")
    if dim is None:
        return gather(x.ravel(), 0, index.ravel())
    return np.ascontiguousarray(np.take_along_axis(x, index, dim))


@kernel("aten::masked_select")
def masked_select(x: Array, mask: Array) -> Any:
    require_mask(mask)
    x, mask = np.broadcast_arrays(x, mask)
    return x[mask]


@kernel(*aten("nonzero argwhere"))
def nonzero(x: Array) -> Array:
    places = cast(x, BOOL).ravel().nonzero()[0]  # NumPy's search is quick only in a vector
    result = np.empty((len(places), x.ndim), INT64)
    for dim in range(x.ndim - 1, 0, -1):
        outer = places // (x.shape[dim] or 1)
        result[:, dim], places = places - outer * x.shape[dim], outer
    result[:, :1] = places[:, None]
    return result


@kernel(*aten("nonzero_numpy where"))
def nonzero_by_dimension(x: Array) -> list[Array]:
    return [places.copy() for places in nonzero(np.atleast_1d(x)).T]


@kernel("aten::nonzero_static")
def nonzero_static(x: Array, size: int, filler: int) -> Array:
    result, found = np.full((size, x.ndim), filler, INT64), nonzero(x)[:size]
    result[: len(found)] = found
    return result
