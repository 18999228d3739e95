"""Cholesky, QR, eigenvalue and singular value decompositions, and what rests on them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import brief
from ivalue.kernels.math.linalg import adjoint, inverse, matrices
from ivalue.kernels.math.norms import matrix_norm
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require, require_same_dtype
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT32, INT64, complex_dtype, real_dtype
from ivalue.tensors.bridge import Array


@kernel("aten::linalg_cholesky", "aten::cholesky")
def cholesky(x: Array, upper: bool) -> Array:
    return np.linalg.cholesky(matrices(x, square=True), upper=upper)


@kernel("aten::linalg_cholesky_ex")
def _cholesky_with_status(x: Array, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    """Factor column by column, to report the first minor that is not positive definite."""
    lower = np.tril(adjoint(matrices(x, square=True)) if upper else matrices(x, square=True))
    status = np.zeros(x.shape[:-2], INT32)
    for at in range(x.shape[-1]):
        column = lower[..., at:, at]
        column -= np.vecdot(lower[..., at, None, :at], lower[..., at:, :at])
        status[(status == 0) & ~(column[..., 0].real > 0)] = at + 1
        column /= np.sqrt(column[..., :1].real)
    require(not (check_errors and status.any()), "the matrix is not positive definite")
    return adjoint(lower) if upper else lower, status


@kernel("aten::linalg_qr")
def qr(x: Array, mode: str) -> tuple[Array, Array]:
    require(mode in ("reduced", "complete", "r"), f"there is no mode {brief(mode)}")
    q, r = np.linalg.qr(matrices(x), "complete" if mode == "complete" else "reduced")
    return np.empty(0, x.dtype) if mode == "r" else q, r


@kernel("aten::geqrf")
def householder_qr(x: Array) -> tuple[Array, Array]:
    reflectors, scales = np.linalg.qr(matrices(x), "raw")
    return reflectors.swapaxes(-1, -2), scales


kernel("aten::qr")(lambda x, some: qr(x, "reduced" if some else "complete"))


@kernel("aten::linalg_eigh")
def eigh(x: Array, triangle: Any) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(matrices(x, square=True), triangle)
    return values, vectors


@kernel("aten::linalg_eigvalsh")
def eigvalsh(x: Array, triangle: Any) -> Array:
    return np.linalg.eigvalsh(matrices(x, square=True), triangle)


@kernel("aten::linalg_eig")
def eig(x: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eig(matrices(x, square=True))
    return cast(values, complex_dtype(x.dtype)), cast(vectors, complex_dtype(x.dtype))


@kernel("aten::linalg_eigvals")
def eigvals(x: Array) -> Array:
    return cast(np.linalg.eigvals(matrices(x, square=True)), complex_dtype(x.dtype))


@kernel("aten::linalg_svd")
def svd(x: Array, full: bool, driver: str | None = None) -> tuple[Array, Array, Array]:
    require(driver is None, "a driver can be chosen only on CUDA")
    require(np.isfinite(matrices(x)).all(), "cannot decompose a matrix that holds NaN or infinity")
    left, values, right = np.linalg.svd(x, full)
    return left, values, right


@kernel("aten::linalg_svdvals")
def svdvals(x: Array, driver: str | None = None) -> Array:
    require(driver is None, "a driver can be chosen only on CUDA")
    return np.linalg.svdvals(matrices(x))


@kernel("aten::svd")
def _older_svd(x: Array, some: bool, with_vectors: bool) -> tuple[Array, Array, Array]:
    if with_vectors:
        left, values, right = svd(x, not some)
        return left, values, adjoint(right)
    left, right = (
        np.zeros((*x.shape[:-2], size, size), x.dtype) for size in matrices(x).shape[-2:]
    )
    return left, svdvals(x), right


def _significant(x: Array, values: Array, atol: Any, rtol: Any) -> Array:
    """Return which singular values or eigenvalues of `x` count as other than zero."""
    atol = np.asarray(0.0 if atol is None else atol)
    if rtol is None:
        rtol = np.where(atol > 0, 0, np.finfo(values.dtype).eps * max(x.shape[-2:]))
    cutoff = np.maximum(atol, rtol * abs(values).max(-1, initial=0))
    return np.asarray(abs(values) > cutoff[..., None])


@kernel("aten::linalg_matrix_rank.atol_rtol_float", "aten::linalg_matrix_rank.atol_rtol_tensor")
def matrix_rank(x: Array, atol: Any, rtol: Any, hermitian: bool) -> Array:
    values = eigvalsh(x, "L") if hermitian else svdvals(x)
    return np.asarray(_significant(x, values, atol, rtol).sum(-1, INT64))


@kernel("aten::linalg_matrix_rank", "aten::linalg_matrix_rank.tol_tensor")
def _matrix_rank_by_tolerance(x: Array, tolerance: Any, hermitian: bool) -> Array:
    return matrix_rank(x, tolerance, 0, hermitian)


@kernel("aten::linalg_pinv.atol_rtol_float", "aten::linalg_pinv.atol_rtol_tensor")
def pseudoinverse(x: Array, atol: Any, rtol: Any, hermitian: bool) -> Array:
    if hermitian:
        values, left = eigh(x, "L")
        right = adjoint(left)
    else:
        left, values, right = svd(x, False)
    inverted = np.where(_significant(x, values, atol, rtol), 1 / values, 0)
    return np.asarray(adjoint(right) * inverted[..., None, :] @ adjoint(left))


@kernel("aten::linalg_pinv", "aten::linalg_pinv.rcond_tensor", "aten::pinverse")
def _pseudoinverse_by_condition(x: Array, rcond: Any, hermitian: bool = False) -> Array:
    return pseudoinverse(x, None, rcond, hermitian)


@kernel("aten::linalg_lstsq")
def least_squares(a: Array, b: Array, rcond: float | None, driver: str | None) -> tuple[Array, ...]:
    """Solve through the singular values; the driver decides only what else is reported."""
    driver = (driver or "gelsy").lower()
    require(driver in ("gels", "gelsy", "gelsd", "gelss"), f"there is no driver {brief(driver)}")
    require_same_dtype(matrices(a), b)
    require(0 <= a.ndim - b.ndim <= 1, "the right-hand side has the wrong number of dimensions")
    is_vector, (rows, columns) = b.ndim == 1 or b.shape == a.shape[:-1], a.shape[-2:]
    targets = b[..., None] if is_vector else b
    a = np.broadcast_to(a, np.broadcast_shapes(a.shape[:-2], targets.shape[:-2]) + a.shape[-2:])
    solution, rank = (
        pseudoinverse(a, None, rcond, False) @ targets,
        matrix_rank(a, None, rcond, False),
    )
    residuals = values = np.empty(0, real_dtype(a.dtype))
    if rows > columns and driver != "gelsy" and (rank == columns).all():
        residuals = np.square(abs(a @ solution - targets)).sum(-2)
    if driver in ("gelsd", "gelss"):
        values = svdvals(a)
    rank = np.empty(0, INT64) if driver == "gels" else rank
    return solution[..., 0] if is_vector else solution, residuals, rank, values


@kernel("aten::linalg_cond", "aten::linalg_cond.p_str")
def condition(x: Array, order: Any) -> Array:
    if not matrices(x).size:
        return np.zeros(x.shape[:-2], real_dtype(x.dtype))
    if order in (None, 2, -2):
        values = svdvals(x)
        return np.asarray((values[..., 0] / values[..., -1]) ** (-1 if order == -2 else 1))
    is_singular = np.linalg.slogdet(matrices(x, square=True))[0] == 0
    inverted = inverse(
        np.where(is_singular[..., None, None], np.eye(x.shape[-1], dtype=x.dtype), x)
    )
    first, second = (matrix_norm(each, order, (-2, -1), False) for each in (x, inverted))
    return np.where(is_singular, np.inf, first * second)
