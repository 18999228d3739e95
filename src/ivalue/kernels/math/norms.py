"""Norms of vectors and matrices, and the distances built on them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.kernels.support.casting import cast, in_opmath, promoted, widen
from ivalue.kernels.support.checks import require, require_kind, require_rank, require_same_dtype
from ivalue.kernels.support.layers import Layer
from ivalue.kernels.support.pieces import CACHED_ELEMENTS, tiles
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import reduced_axes, wrap_dim, wrap_dims
from ivalue.operators.kernel_table import Call, kernel
from ivalue.operators.promotion import Dtype, dtype_for, kind_of, opmath, promote_types, real_dtype
from ivalue.tensors.bridge import Array

Dims = Sequence[int] | None


def _requested_dtype(x: Array, code: int | None) -> Dtype:
    require_kind(x.dtype, "fc")
    if code is None:
        return x.dtype
    dtype = dtype_for(code)
    if kind_of(dtype) != kind_of(x.dtype) or promote_types(x.dtype, dtype) != dtype:
        raise OperatorError(f"cannot take the norm of a {x.dtype} tensor as {dtype}")
    return dtype


def _row_lengths(x: Array) -> Any:
    return np.sqrt(np.vecdot(x, x).real)[..., None]


def _reduce(order: float, axes: tuple[int, ...], x: Array) -> Any:
    sizes = np.abs(x, out=...)
    if order == 0:
        return (sizes != 0).sum(axes, sizes.dtype, keepdims=True)
    if order in (inf, -inf):
        return (sizes.max if order > 0 else sizes.min)(axes, keepdims=True)
    sizes **= order
    return sizes.sum(axes, keepdims=True) ** (1 / order)


def _shaped_norm(
    x: Array, order: Any, dims: Dims = None, keepdim: bool = False, code: int | None = None
) -> Call:
    dtype, axes = _requested_dtype(x, code), reduced_axes(dims, x.ndim)
    order, wide = 2 if order is None else order, opmath(dtype)
    if not x.size and (order < 0 or order == inf) and not all(x.shape[axis] for axis in axes):
        raise OperatorError(f"the norm of order {order} of an empty dimension has no value")
    is_by_rows = order == 2 and axes == (x.ndim - 1,) and x.shape[-1] <= 8192
    reduce: Layer = _row_lengths if is_by_rows else partial(_reduce, order, axes)
    if keepdim and axes and x.dtype == wide:
        return Call(reduce, (x,))
    dropped = () if keepdim else axes
    return Call(lambda x: cast(reduce(cast(x, wide)), real_dtype(dtype)).squeeze(dropped), (x,))


@kernel(
    *aten("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype"),
    shaped=_shaped_norm,
)
def vector_norm(x: Array, *options: Any) -> Array:
    """Take the norm, given its order, and then dimensions, `keepdim` and a dtype if need be."""
    result: Array = _shaped_norm(x, *options).function(x)
    return result


@kernel("aten::norm.ScalarOpt_dtype")
def _norm_as(x: Array, order: Any, dtype: int) -> Array:
    return vector_norm(x, order, None, False, dtype)


@kernel("aten::frobenius_norm.dim")
def frobenius_norm(x: Array, dims: Sequence[int], keepdim: bool) -> Array:
    require(len(dims) <= 2, f"expected at most 2 dimensions, got {len(dims)}")
    return vector_norm(x, 2, dims, keepdim)


@kernel("aten::linalg_matrix_norm", "aten::linalg_matrix_norm.str_ord")
def matrix_norm(
    x: Array, order: Any, dims: Sequence[int], keepdim: bool, dtype: int | None = None
) -> Array:
    require(x.ndim >= 2 and len(dims) == 2, "expected the two dimensions of a matrix")
    x, axes = cast(x, _requested_dtype(x, dtype)), wrap_dims(dims, x.ndim)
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
    return vector_norm(x, order, dims, keepdim, dtype)


@kernel("aten::renorm")
@in_opmath
def renorm(x: Array, order: Any, dim: int, limit: Any) -> Array:
    require(x.ndim > 1, "expected a tensor of at least 2 dimensions")
    require(order > 0 and limit >= 0, "expected a positive order and no negative maxnorm")
    kept = wrap_dim(dim, x.ndim)
    lengths = vector_norm(x, order, [axis for axis in range(x.ndim) if axis != kept], True)
    return np.asarray(x * np.where(lengths > limit, limit / (lengths + 1e-7), 1))


def _difference(first: Array, second: Array) -> Array:
    return np.asarray(np.subtract(*promoted(first, second)))


@kernel("aten::dist")
def dist(first: Array, second: Array, order: Any) -> Array:
    return vector_norm(_difference(first, second), order, None, False)


@kernel("aten::pairwise_distance")
def pairwise_distance(
    first: Array, second: Array, order: float, eps: float, keepdim: bool
) -> Array:
    differences, offset = promoted(_difference(first, second), eps)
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


@kernel("aten::pdist", "aten::_pdist_forward")
def pdist(x: Array, order: float) -> Array:
    require_rank(x, "an input", 2)
    return cdist(x, x, order, 2)[np.triu_indices(len(x), 1)]
