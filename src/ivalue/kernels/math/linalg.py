"""Solving, inverting and determinants, on the LAPACK that NumPy carries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast, in_opmath
from ivalue.kernels.support.checks import require, require_kind, require_same_dtype
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT32, INT64, kind_of, opmath
from ivalue.tensors.bridge import Array

_TAYLOR_TERMS = 18
_LARGEST_FOR_LAPACK = 128
"""Beyond this order, factoring a triangle again costs more than a step in Python for each row."""


def matrices(x: Array, *, square: bool = False) -> Array:
    """Return `x`, refusing what is not a batch of matrices in single or double precision."""
    require_kind(x.dtype, "fc")
    if opmath(x.dtype) != x.dtype:
        raise OperatorError(f"linear algebra does not take dtype {x.dtype}")
    _require_matrix_shape(x, square)
    return x


def _require_matrix_shape(x: Array, square: bool) -> None:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise OperatorError(f"expected {'square ' * square}matrices, got shape {list(x.shape)}")


def adjoint(x: Array) -> Array:
    return x.mT.conj()


def _identities(like: Array) -> Array:
    return np.broadcast_to(np.eye(like.shape[-1], dtype=like.dtype), like.shape).copy()


@kernel("aten::linalg_inv", "aten::inverse")
def inverse(x: Array) -> Array:
    return np.linalg.inv(matrices(x, square=True))


@kernel("aten::linalg_det", "aten::det")
def determinant(x: Array) -> Array:
    return np.asarray(np.linalg.det(matrices(x, square=True)))


@kernel("aten::linalg_slogdet", "aten::slogdet")
def slogdet(x: Array) -> tuple[Array, Array]:
    sign, logarithm = np.linalg.slogdet(matrices(x, square=True))
    return np.asarray(sign), np.asarray(logarithm)


@kernel("aten::logdet")
def logdet(x: Array) -> Array:
    sign, logarithm = slogdet(x)
    return np.asarray(np.log(sign) + logarithm)


@kernel("aten::linalg_solve")
def solve(a: Array, b: Array, left: bool = True) -> Array:
    require_same_dtype(matrices(a, square=True), b)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        require(left, "left=False needs a matrix on the right-hand side")
        return np.linalg.solve(a, b[..., None])[..., 0]
    return np.linalg.solve(a, b) if left else np.linalg.solve(a.mT, b.mT).mT


@kernel("aten::linalg_solve_triangular")
def solve_triangular(a: Array, b: Array, upper: bool, left: bool, unit: bool) -> Array:
    require_same_dtype(matrices(a, square=True), matrices(b))
    if not left:
        return solve_triangular(a.mT, b.mT, not upper, True, unit).mT
    size = a.shape[-1]
    require(b.shape[-2] == size, f"expected a right-hand side of {size} rows, got {b.shape[-2]}")
    if size <= _LARGEST_FOR_LAPACK:
        with suppress(np.linalg.LinAlgError):
            if np.isfinite(x := _solved_by_lapack(a, b, upper, unit)).all():
                return x
    # Substitute row by row, so that a zero on the diagonal gives infinities, as in torch.
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x = np.broadcast_to(b, batch + b.shape[-2:]).copy()
    for at in reversed(range(size)) if upper else range(size):
        row, known = slice(at, at + 1), slice(at + 1, None) if upper else slice(at)
        x[..., row, :] -= a[..., row, known] @ x[..., known, :]
        if not unit:
            x[..., row, :] /= a[..., row, row]
    return x


def _solved_by_lapack(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    """NumPy has only the general solver, which for an upper triangle is plain substitution."""
    if not upper:
        flipped = _solved_by_lapack(a[..., ::-1, ::-1], b[..., ::-1, :], True, unit)
        return flipped[..., ::-1, :].copy()
    is_read, identity = _upper_triangle(a.shape[-1], unit)
    return np.linalg.solve(np.where(is_read, a, identity), b)


@lru_cache(maxsize=32)
def _upper_triangle(size: int, unit: bool) -> tuple[Array, Array]:
    return ~np.tri(size, k=0 if unit else -1, dtype=bool), np.eye(size, dtype=bool)


@kernel("aten::triangular_solve")
def _triangular_solve(
    b: Array, a: Array, upper: bool, transpose: bool, unit: bool
) -> tuple[Array, Array]:
    x = solve_triangular(matrices(a).mT if transpose else a, b, upper != transpose, True, unit)
    return x, np.broadcast_to(a, x.shape[:-2] + a.shape[-2:]).copy()


@kernel("aten::cholesky_solve")
def cholesky_solve(b: Array, factor: Array, upper: bool) -> Array:
    lower = adjoint(matrices(factor)) if upper else factor
    halfway = solve_triangular(lower, b, False, True, False)
    return solve_triangular(adjoint(lower), halfway, True, True, False)


@kernel("aten::cholesky_inverse")
def cholesky_inverse(factor: Array, upper: bool) -> Array:
    require(matrices(factor, square=True).diagonal(0, -2, -1).all(), "the factor is singular")
    return cholesky_solve(_identities(factor), factor, upper)


@kernel("aten::linalg_lu_factor_ex")
def lu_factor_with_status(x: Array, pivot: bool, check_errors: bool) -> tuple[Array, Array, Array]:
    """Eliminate with partial pivoting. Pivots and the first zero pivot count from 1."""
    require(pivot, "LU without pivoting is not implemented on the CPU")
    *batch, rows, columns = matrices(x).shape
    steps, count = min(rows, columns), math.prod(batch)
    lu, each = x.reshape(count, rows, columns).copy(), np.arange(count)
    pivots, is_complex = np.empty((count, steps), INT32), kind_of(x.dtype) == "c"
    for at in range(steps):
        column, rest = lu[:, at:, at], slice(at + 1, None)
        sizes = abs(column.real) + abs(column.imag) if is_complex else abs(column)
        pivots[:, at] = best = at + sizes.argmax(1)
        lu[each, best], lu[:, at] = lu[:, at].copy(), lu[each, best]
        head, below = column[:, :1], column[:, 1:]
        np.divide(below, head, out=below, where=head != 0)
        lu[:, rest, rest] -= below[:, :, None] * lu[:, None, at, rest]
    pivots += 1
    is_zero = lu.diagonal(0, 1, 2) == 0
    status = np.zeros(count, INT32)
    if is_zero.any():
        status[:] = (is_zero.argmax(1) + 1) * is_zero.any(1)
    require(not (check_errors and status.any()), "the matrix is singular")
    return lu.reshape(x.shape), pivots.reshape(*batch, steps), status.reshape(batch)


@kernel("aten::linalg_lu_factor")
def _lu_factor(x: Array, pivot: bool) -> tuple[Array, Array]:
    return lu_factor_with_status(x, pivot, True)[:2]


@kernel("aten::lu_unpack")
def lu_unpack(lu: Array, pivots: Array, data: bool = True, order: bool = True) -> tuple[Array, ...]:
    *batch, rows, columns = matrices(lu).shape
    steps = min(rows, columns)
    permutation = lower = upper = np.empty(0, lu.dtype)
    if data:
        lower = np.tril(lu[..., :steps], -1) + np.eye(rows, steps, dtype=lu.dtype)
        upper = np.triu(lu[..., :steps, :])
    if order:
        problem = f"expected int32 pivots from 1 to {rows}"
        require(pivots.dtype == INT32 and pivots.shape == (*batch, steps), problem)
        orders = []
        for swaps in pivots.reshape(math.prod(batch), steps).tolist():
            require(not swaps or 0 < min(swaps) <= max(swaps) <= rows, problem)
            orders.append(held := list(range(rows)))
            for at, other in enumerate(swaps):
                held[at], held[other - 1] = held[other - 1], held[at]
        sources = np.array(orders, INT64).reshape(*batch, rows)
        permutation = np.eye(rows, dtype=lu.dtype).take(sources, 0).mT
    return permutation, lower, upper


@kernel("aten::linalg_lu")
def _lu(x: Array, pivot: bool) -> tuple[Array, ...]:
    return lu_unpack(*lu_factor_with_status(x, pivot, False)[:2])


@kernel("aten::linalg_lu_solve")
def lu_solve(lu: Array, pivots: Array, b: Array, left: bool, conjugated: bool) -> Array:
    if not left:
        return adjoint(lu_solve(lu, pivots, adjoint(matrices(b)), True, not conjugated))
    permutation = lu_unpack(lu, pivots, False)[0]
    if conjugated:
        halfway = solve_triangular(adjoint(lu), b, False, True, False)
        return np.asarray(permutation @ solve_triangular(adjoint(lu), halfway, True, True, True))
    halfway = solve_triangular(lu, permutation.mT @ matrices(b), False, True, True)
    return solve_triangular(lu, halfway, True, True, False)


kernel("aten::_lu_with_info")(lu_factor_with_status)
kernel("aten::lu_solve")(lambda b, lu, pivots: lu_solve(lu, pivots, b, True, False))


@kernel("aten::linalg_solve_ex")
def _solve_with_status(a: Array, b: Array, left: bool, check_errors: bool) -> tuple[Array, Array]:
    with suppress(np.linalg.LinAlgError):  # only a factorization says which matrix is singular
        return solve(a, b, left), np.zeros(a.shape[:-2], INT32)
    lu, pivots, status = lu_factor_with_status(matrices(a, square=True), True, check_errors)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return lu_solve(lu, pivots, b[..., None], left, False)[..., 0], status
    return lu_solve(lu, pivots, b, left, False), status


@kernel("aten::linalg_inv_ex")
def _inverse_with_status(x: Array, check_errors: bool) -> tuple[Array, Array]:
    return _solve_with_status(x, _identities(matrices(x, square=True)), True, check_errors)


@kernel("aten::linalg_matrix_power", "aten::matrix_power")
@in_opmath
def matrix_power(x: Array, power: int) -> Array:
    _require_matrix_shape(x, True)
    return np.linalg.matrix_power(x if power >= 0 else inverse(x), abs(power)).copy()


@kernel("aten::linalg_matrix_exp", "aten::matrix_exp")
def matrix_exp(x: Array) -> Array:
    """Halve each matrix until its Taylor series converges quickly, then square it back."""
    require_kind(x.dtype, "fc")
    _require_matrix_shape(x, True)
    exact = x.astype(complex if kind_of(x.dtype) == "c" else float)
    halvings = np.frexp(abs(exact).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0))[1]
    halvings = np.maximum(halvings, 0)
    exact /= 2.0**halvings
    result = identities = _identities(exact)
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = identities + exact @ result / term
    for done in range(halvings.max(initial=0)):
        result = np.where(halvings > done, result @ result, result)
    return cast(result, x.dtype)


@kernel("aten::linalg_tensorinv")
def tensorinv(x: Array, split: int) -> Array:
    return np.linalg.tensorinv(matrices(x), split)


@kernel("aten::linalg_tensorsolve")
def tensorsolve(a: Array, b: Array, dims: Sequence[int] | None) -> Array:
    require_kind(a.dtype, "fc")
    require_same_dtype(a, b)
    return np.linalg.tensorsolve(a, b, None if dims is None else [dim % a.ndim for dim in dims])


@kernel("aten::linalg_vander")
def vandermonde(x: Array, count: int | None) -> Any:
    require_kind(x.dtype, "ifc")
    points = np.atleast_1d(cast(x, INT64) if kind_of(x.dtype) == "i" else x)
    count = points.shape[-1] if count is None else count
    require(count > 1, f"expected more than one column, got {count}")
    powers = points[..., None].repeat(count, -1)
    powers[..., 0] = 1
    return powers.cumprod(-1)
