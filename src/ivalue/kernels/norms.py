"""Norms of vectors and matrices, and the distances built on them."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np

from ivalue.calls.kernel_table import kernel
from ivalue.errors import OperatorError, brief
from ivalue.kernels.checks import (
    reduced_axes,
    require,
    require_kind,
    require_same_dtype,
    wrap_dim,
    wrap_dims,
)
from ivalue.kernels.layers import CACHED_ELEMENTS, require_rank, tiles
from ivalue.kernels.promotion import (
    cast,
    dtype_for,
    in_opmath,
    kind_of,
    promote_types,
    promoted,
    real_dtype,
    widen,
)
from ivalue.tensors.bridge import Array

Dims = Sequence[int] | None


def _as_requested(x: Array, code: int | None) -> Array:
    require_kind(x.dtype, "fc")
    if code is None:
        return x
    dtype = dtype_for(code)
    if kind_of(dtype) != kind_of(x.dtype) or promote_types(x.dtype, dtype) != dtype:
        raise OperatorError(f"cannot take the norm of a {x.dtype} tensor as {dtype}")
    return cast(x, dtype)


def _reduce(x: Array, order: float, axes: tuple[int, ...]) -> Any:
    if order == 2 and axes == (x.ndim - 1,) and x.shape[-1] <= 8192:
        return np.sqrt(np.vecdot(x, x, keepdims=True).real)
    sizes = np.abs(x, out=...)
    if order == 0:
        return (sizes != 0).sum(axes, sizes.dtype, keepdims=True)
    if order in (inf, -inf):
        return (sizes.max if order > 0 else sizes.min)(axes, keepdims=True)
    sizes **= order
    return sizes.sum(axes, keepdims=True) ** (1 / order)


@kernel("aten::linalg_vector_norm")
def vector_norm(x: Array, order: Any, dims: Dims, keepdim: bool, dtype: int | None = None) -> Array:
    x = _as_requested(x, dtype)
    axes = reduced_axes(dims, x.ndim)
    if not x.size and (order < 0 or order == inf) and not all(x.shape[axis] for axis in axes):
        raise OperatorError(f"the norm of order {order} of an empty dimension has no value")
    result = cast(_reduce(widen(x), order, axes), real_dtype(x.dtype))
    return result if keepdim else result.squeeze(axes)


@kernel("aten::norm.Scalar", "aten::norm.ScalarOpt_dim", "aten::norm.ScalarOpt_dim_dtype")
def norm(
    x: Array, order: Any, dims: Dims = None, keepdim: bool = False, dtype: int | None = None
) -> Array:
    return vector_norm(x, 2 if order is None else order, dims, keepdim, dtype)


@kernel("aten::norm.ScalarOpt_dtype")
def _norm_as(x: Array, order: Any, dtype: int) -> Array:
    return norm(x, order, None, False, dtype)


@kernel("aten::frobenius_norm.dim")
def frobenius_norm(x: Array, dims: Sequence[int], keepdim: bool) -> Array:
    require(len(dims) <= 2, f"expected at most 2 dimensions, got {len(dims)}")
    return vector_norm(x, 2, dims, keepdim)


@kernel("aten::linalg_matrix_norm", "aten::linalg_matrix_norm.str_ord")
def matrix_norm(
    x: Array, order: Any, dims: Sequence[int], keepdim: bool, dtype: int | None = None
) -> Array:
    require(x.ndim >= 2 and len(dims) == 2, "expected the two dimensions of a matrix")
    x, axes = _as_requested(x, dtype), wrap_dims(dims, x.ndim)
    if order == "fro":
        return vector_norm(x, 2, axes, keepdim)
    if order in (1, -1, inf, -inf):
        lengths = vector_norm(x, 1, [axes[abs(order) == inf]], True)
    elif order in (2, -2, "nuc"):
        require(widen(x) is x, f"singular values are not defined for dtype {x.dtype}")
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        lengths = np.moveaxis(values[..., None], (-2, -1), axes)
    else:
        raise OperatorError(f"a matrix has no norm of order {brief(order)}")
    if order == "nuc" or (order > 0 and not lengths.size):
        return vector_norm(lengths, 1, axes, keepdim)
    return vector_norm(lengths, inf if order > 0 else -inf, axes, keepdim)


@kernel("aten::nuclear_norm.dim")
def nuclear_norm(x: Array, dims: Sequence[int], keepdim: bool) -> Array:
    return matrix_norm(x, "nuc", dims, keepdim)


@kernel("aten::nuclear_norm")
def _nuclear_norm_of_matrix(x: Array, keepdim: bool) -> Array:
    require_rank(x, "a matrix", 2)
    return nuclear_norm(x, (0, 1), keepdim)


@kernel("aten::linalg_norm", "aten::linalg_norm.ord_str")
def linalg_norm(x: Array, order: Any, dims: Dims, keepdim: bool, dtype: int | None) -> Array:
    count = x.ndim if dims is None else len(dims)
    if dims is not None or order is not None:
        require(count in (1, 2), f"expected a vector or a matrix, got {count} dimensions")
    if isinstance(order, str) or (order is not None and count == 2):
        return matrix_norm(x, order, dims or (0, 1), keepdim, dtype)
    return norm(x, order, dims, keepdim, dtype)


@kernel("aten::renorm")
@in_opmath
def renorm(x: Array, order: Any, dim: int, limit: Any) -> Array:
    require(x.ndim > 1, "expected a tensor of at least 2 dimensions")
    require(order > 0 and limit >= 0, "expected a positive order and no negative maxnorm")
    kept = wrap_dim(dim, x.ndim)
    lengths = vector_norm(x, order, [axis for axis in range(x.ndim) if axis != kept], True)
    return np.asarray(x * np.where(lengths > limit, limit / (lengths + 1e-7), 1))


@kernel("aten::dist")
def dist(first: Array, second: Array, order: Any) -> Array:
    return vector_norm(np.subtract(*promoted(first, second), out=...), order, None, False)


@kernel("aten::pairwise_distance")
def pairwise_distance(
    first: Array, second: Array, order: float, eps: float, keepdim: bool
) -> Array:
    differences, offset = promoted(np.subtract(*promoted(first, second), out=...), eps)
    return vector_norm(np.add(differences, offset, out=...), order, [-1], keepdim)


@kernel("aten::cosine_similarity")
def cosine_similarity(first: Array, second: Array, dim: int, eps: float) -> Array:
    first, second = np.broadcast_arrays(*promoted(first, second))
    require_kind(first.dtype, "f")
    require(eps >= 0, f"expected no negative eps, got {eps}")
    one, other = (
        x / np.maximum(vector_norm(x, 2, [dim], True), eps) for x in map(widen, (first, second))
    )
    return cast(np.sum(one * other, reduced_axes([dim], first.ndim)), first.dtype)


@kernel("aten::cdist", "aten::_cdist_forward")
@in_opmath
def cdist(first: Array, second: Array, order: float, compute_mode: int | None) -> Array:
    require_kind(first.dtype, "f")
    require_same_dtype(first, second)
    require(
        min(first.ndim, second.ndim) >= 2 and first.shape[-1] == second.shape[-1],
        "expected two matrices with the same number of columns",
    )
    require(order >= 0, f"expected no negative order, got {order}")
    require(compute_mode in (None, 0, 1, 2), f"there is no compute mode {compute_mode}")
    rows, (columns, features) = first.shape[-2], second.shape[-2:]
    if order == 2 and (compute_mode == 1 or (not compute_mode and max(rows, columns) > 25)):
        squares = (-2 * first) @ second.mT
        squares += np.vecdot(first, first)[..., None]
        squares += np.vecdot(second, second)[..., None, :]
        return np.asarray(np.sqrt(squares.clip(0, inf, squares), squares))
    batch = np.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    result = np.zeros((*batch, rows, columns), first.dtype)
    if features and result.size:
        for (piece,) in tiles((rows,), 4 * CACHED_ELEMENTS // (prod(batch) * columns * features)):
            differences = first[..., piece, None, :] - second[..., None, :, :]
            result[..., piece, :] = vector_norm(differences, order, [-1], False)
    return result


@kernel("aten::pdist")
def pdist(x: Array, order: float) -> Array:
    require_rank(x, "an input", 2)
    return cdist(x, x, order, 2)[np.triu_indices(len(x), 1)]
