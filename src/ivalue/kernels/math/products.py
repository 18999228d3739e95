"""Products of matrices and vectors, and the linear layer."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast, in_opmath, promoted, widen
from ivalue.kernels.support.checks import (
    require,
    require_kind,
    require_rank,
    require_same_dtype,
    require_shape,
)
from ivalue.kernels.support.layers import Layer, planned_for, spread
from ivalue.kernels.support.pieces import CACHED_ELEMENTS
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import kernel, staged_kernel
from ivalue.operators.promotion import INT32, dtype_for, kind_of
from ivalue.tensors.bridge import Array
from ivalue.tensors.sparse import SparseTensor

_REREAD_ELEMENTS = 1 << 22
"""A matrix up to this size is still in a shared cache when the next row is multiplied by it."""


def plan_affine(matrix: Array, bias: Array | None, shape: tuple[int, ...]) -> Layer:
    """Return `x @ matrix + bias` as a function of any `x` of `shape`."""
    inputs, outputs = matrix.shape
    if not shape or shape[-1] != inputs:
        raise OperatorError(f"expected an input of {inputs} features, got shape {list(shape)}")
    if len(shape) > 2:
        rows, result_shape = (prod(shape[:-1]), inputs), (*shape[:-1], outputs)
        on_rows = plan_affine(matrix, bias, rows)
        return lambda x: on_rows(x.reshape(rows)).reshape(result_shape)
    multiply = _multiplier(matrix, prod(shape[:-1]))
    if bias is None:
        return multiply
    shift = spread(bias, (*shape[:-1], outputs))

    def run(x: Array) -> Array:
        result = multiply(x)
        result += shift
        return result

    return run


def _multiplier(matrix: Array, rows: int) -> Layer:
    """For a few rows, most of a product's time goes to BLAS's repacking of the matrix."""
    if 1 < rows <= 4 and CACHED_ELEMENTS <= matrix.size <= _REREAD_ELEMENTS:
        return partial(np.matvec, matrix.T, order="C")  # which repacks nothing
    if rows * matrix.shape[1] <= CACHED_ELEMENTS:
        return lambda x: x.dot(matrix)  # it starts sooner than matmul, but clears its result first
    return lambda x: x @ matrix


def _for_blas(matrix: Array) -> Array:
    wide = widen(matrix)
    return wide if wide.flags.forc else wide.copy()


@staged_kernel("aten::linear")
def linear(weight: Array, bias: Array | None) -> Layer:
    require_rank(weight, "a weight", 1, 2)
    require_kind(weight.dtype, "ifc")
    require_same_dtype(weight, bias)
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        shift = None if bias is None else widen(bias)
        return planned_for(weight.dtype, partial(plan_affine, _for_blas(weight).T, shift))
    if bias is None:
        return lambda x: matmul(x, weight)
    return lambda x: _add_scaled(bias, matmul(x, weight.T), 1, 1)


@kernel("aten::matmul", "aten::linalg_matmul")
def matmul(first: Any, second: Any) -> Array:
    """Multiply matrices, batches of them or vectors, into a new array in C order."""
    if type(first) is SparseTensor or type(second) is SparseTensor:
        from ivalue.kernels.shape.sparse import sparse_product

        return sparse_product(first, second)
    return _dense_product(first, second)


@in_opmath
def _dense_product(first: Array, second: Array) -> Array:
    if first.dtype != second.dtype or first.dtype.kind == "b":
        require_same_dtype(first, second)
        require_kind(first.dtype, "ifc")
    if first.ndim > 2 and second.ndim == 2:
        return plan_affine(second, None, first.shape)(first)  # one product, not one a matrix
    product: Array = np.matmul(first, second, out=..., order="C")
    return product


def _checked_product(first: Array, second: Array, first_rank: int, second_rank: int) -> Array:
    if len(first.shape) != first_rank or len(second.shape) != second_rank:
        require_rank(first, "a first factor", first_rank)
        require_rank(second, "a second factor", second_rank)
    if first_rank == 3 and len(first) != len(second):
        raise OperatorError(f"expected batches of one size, got {len(first)} and {len(second)}")
    return matmul(first, second)


@kernel("aten::mm", "aten::_sparse_mm")
def mm(first: Array, second: Array) -> Array:
    return _checked_product(first, second, 2, 2)


@kernel("aten::bmm")
def bmm(first: Array, second: Array) -> Array:
    return _checked_product(first, second, 3, 3)


@kernel("aten::_grouped_mm")
def grouped_mm(
    first: Array, second: Array, ends: Array | None, bias: Array | None, code: int | None
) -> Array:
    """Multiply group by group. A batch has a matrix for each group; a matrix is cut at `ends`."""
    require(bias is None, "a grouped product takes no bias")
    require(code is None or dtype_for(code) == first.dtype, "expected the factors' dtype as result")
    require_rank(first, "a first factor", 2, 3)
    require_rank(second, "a second factor", 2, 3)
    if first.ndim == second.ndim == 3:
        require(ends is None, "two batches of matrices take no offsets")
        return bmm(first, second)
    if ends is None or ends.dtype != INT32 or ends.ndim != 1:
        raise OperatorError("expected offsets of one dimension and dtype int32")
    require(all(x.ndim == 2 or len(x) == len(ends) for x in (first, second)), "the groups differ")
    is_stacked = first.ndim == second.ndim
    result = np.zeros((*ends.shape * is_stacked, first.shape[-2], second.shape[-1]), first.dtype)
    for at, span in enumerate(map(slice, [0, *ends], ends)):
        if is_stacked:
            result[at] = mm(first[:, span], second[span])
        elif first.ndim == 2:
            result[span] = mm(first[span], second[at])
        else:
            result[:, span] = mm(first[at], second[:, span])
    return result


kernel("transformers::grouped_mm_fallback")(partial(grouped_mm, bias=None, code=None))


@kernel("aten::mv")
def mv(matrix: Array, vector: Array) -> Array:
    return _checked_product(matrix, vector, 2, 1)


@kernel("aten::dot")
def dot(first: Array, second: Array) -> Array:
    return _checked_product(first, second, 1, 1)


@kernel("aten::vdot")
def vdot(first: Array, second: Array) -> Array:
    return dot(first.conj() if kind_of(first.dtype) == "c" else first, second)


def _add_scaled(addend: Array, product: Array, beta: Any, alpha: Any) -> Array:
    """Turn a new `product` into `beta * addend + alpha * product`. Zero times NaN is zero."""
    require_same_dtype(product, addend)
    if alpha != 1:
        product *= cast(alpha, product.dtype)
    if beta == 0:
        np.broadcast_to(addend, product.shape)
    else:
        product += addend if beta == 1 else addend * cast(beta, product.dtype)
    return product


@kernel("aten::addmm", "aten::_sparse_addmm")
@in_opmath
def addmm(addend: Array, first: Array, second: Array, beta: Any, alpha: Any) -> Array:
    return _add_scaled(addend, mm(first, second), beta, alpha)


@kernel("aten::addmv")
@in_opmath
def addmv(addend: Array, matrix: Array, vector: Array, beta: Any, alpha: Any) -> Array:
    return _add_scaled(addend, mv(matrix, vector), beta, alpha)


@kernel("aten::baddbmm")
@in_opmath
def baddbmm(addend: Array, first: Array, second: Array, beta: Any, alpha: Any) -> Array:
    return _add_scaled(addend, bmm(first, second), beta, alpha)


@kernel("aten::addbmm")
@in_opmath
def addbmm(addend: Array, first: Array, second: Array, beta: Any, alpha: Any) -> Array:
    return _add_scaled(addend, bmm(first, second).sum(0, first.dtype), beta, alpha)


@kernel("aten::outer", "aten::ger")
def outer(first: Array, second: Array) -> Array:
    require_rank(first, "a first factor", 1)
    require_rank(second, "a second factor", 1)
    return np.outer(*promoted(first, second))


@kernel("aten::addr")
def addr(addend: Array, first: Array, second: Array, beta: Any, alpha: Any) -> Array:
    addend, first, second = promoted(addend, first, second)
    kind = kind_of(addend.dtype)
    for factor in beta, alpha:
        allowed = kind == "b" if isinstance(factor, bool) else kind in "fc" or type(factor) is int
        require(allowed, f"the factor {factor} does not suit tensors of dtype {addend.dtype}")
    product = outer(widen(first), widen(second))
    return cast(_add_scaled(widen(addend), product, beta, alpha), addend.dtype)


@kernel("aten::kron")
def kron(first: Array, second: Array) -> Array:
    return np.asarray(np.kron(*promoted(first, second)))


@kernel("aten::bilinear")
@in_opmath
def bilinear(first: Array, second: Array, weight: Array, bias: Array | None) -> Array:
    require_rank(weight, "a weight", 3)
    require_same_dtype(first, second, weight, bias)
    outputs, first_features, second_features = weight.shape
    require_shape(second, "a second input", (*first.shape[:-1], second_features))
    require_shape(bias, "a bias", (outputs,))
    matrix = weight.swapaxes(0, 1).reshape(first_features, outputs * second_features)
    halfway = matmul(first, matrix).reshape(*first.shape[:-1], outputs, second_features)
    result: Array = (halfway @ second[..., None])[..., 0]
    return result if bias is None else result + bias


@kernel("aten::linalg_cross")
@in_opmath
def linalg_cross(first: Array, second: Array, dim: int) -> Array:
    require_same_dtype(first, second)
    require_kind(first.dtype, "ifc")
    require_rank(second, "a second factor", first.ndim)
    axis = wrap_dim(dim, first.ndim)
    require(first.shape[axis] == second.shape[axis] == 3, "expected vectors of length 3")
    return np.ascontiguousarray(np.cross(first, second, axis=axis))


@kernel("aten::cross")
def cross(first: Array, second: Array, dim: int | None) -> Array:
    require(dim is not None or 3 in first.shape, "expected a dimension of size 3")
    return linalg_cross(first, second, first.shape.index(3) if dim is None else dim)


@kernel("aten::linalg_vecdot")
@in_opmath
def vecdot(first: Array, second: Array, dim: int) -> Array:
    require_kind(first.dtype, "fc")
    require_same_dtype(first, second)
    first, second = np.broadcast_arrays(np.atleast_1d(first), second)
    return np.asarray(np.vecdot(np.moveaxis(first, dim, -1), np.moveaxis(second, dim, -1)))


@kernel("aten::linalg_multi_dot")
def multi_dot(factors: list[Array]) -> Array:
    require(len(factors) > 1, "expected at least two tensors")
    require_same_dtype(*factors)
    for at, factor in enumerate(factors):
        require_rank(factor, f"tensor {at}", *((2,) if 0 < at < len(factors) - 1 else (1, 2)))
    return cast(np.linalg.multi_dot([widen(factor) for factor in factors]), factors[0].dtype)


@kernel("aten::chain_matmul")
def chain_matmul(matrices: list[Array]) -> Array:
    for matrix in matrices:
        require_rank(matrix, "a matrix", 2)
    return matrices[0].copy() if len(matrices) == 1 else multi_dot(matrices)


@kernel("aten::_int_mm")
def integer_product(left: Array, right: Array) -> Array:
    for matrix in left, right:
        require_rank(matrix, "a matrix", 2)
        require(matrix.dtype.kind in "iu" and matrix.itemsize == 1, "expected matrices of bytes")
    # BLAS has no integer product, and doubles hold these sums exactly.
    return np.asarray(left.astype(np.float64) @ right.astype(np.float64)).astype(np.int32)


@kernel("aten::_weight_int8pack_mm")
@in_opmath
def product_with_int8_weight(x: Array, weight: Array, scales: Array) -> Array:
    require(weight.dtype == np.int8 and x.ndim == weight.ndim == 2, "expected an int8 matrix")
    return np.asarray(x @ weight.astype(x.dtype).T * scales)
