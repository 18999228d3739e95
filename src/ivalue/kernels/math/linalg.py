"""Solving, inverting and determinants, on the LAPACK that NumPy carries."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast, in_opmath
from ivalue.kernels.support.checks import require, require_kind, require_same_dtype
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT64, Dtype, kind_of, opmath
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


def identities(like: Array) -> Array:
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
    return substituted(a, b, upper, unit)


def substituted(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    """Solve with one triangle of `a`, for arguments that have been checked."""
    if (size := a.shape[-1]) <= _LARGEST_FOR_LAPACK:
        try:
            x = _solved_by_lapack(a, b, upper, unit)
            if np.count_nonzero(np.isfinite(x)) == x.size:
                return x
        except np.linalg.LinAlgError:
            pass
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
    is_read, identity = _upper_triangle(a.shape[-1], unit, a.dtype)
    return np.linalg.solve(np.where(is_read, a, identity), b)


@lru_cache(maxsize=32)
def _upper_triangle(size: int, unit: bool, dtype: Dtype) -> tuple[Array, Array]:
    return ~np.tri(size, k=0 if unit else -1, dtype=bool), np.eye(size, dtype=dtype)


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
    return cholesky_solve(identities(factor), factor, upper)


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
    result = identity = identities(exact)
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = identity + exact @ result / term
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
