"""Cholesky and QR factors, with the signs that LAPACK gives them, and the matrix exponential."""

from __future__ import annotations

from typing import Any

from ivalue.passes.builder.handles import Operand, Tensor, call, emit, tensor_op
from ivalue.passes.decompose.operands import arange, cast, full, real_only, where
from ivalue.passes.decompose.rules.linalg import for_each
from ivalue.passes.decompose.table import decomposition
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, UndecidedError, minimum

_TAYLOR_TERMS = 18


def identities(like: Tensor, size: Size) -> Tensor:
    """Return an identity matrix for each matrix of a batch."""
    eye: Tensor = call("eye", size, dtype=like.dtype)
    return eye.expand([*like.shape[:-2], size, size])


@decomposition("linalg_cholesky_ex")
def cholesky(a: Tensor, is_upper: bool, checks: bool = True) -> tuple[Tensor, Tensor]:
    places = arange(real_only(a).shape[-1])

    def eliminate(k: Size, rest: Tensor) -> list[Tensor]:
        column = (rest[..., k] / rest[..., k, k, None].sqrt())[..., None]
        later = where(places > k, rest - column * column.mT(), rest)
        return [where(places.eq(k), column, later)]

    lower = for_each(a.shape[-1], [a.mT() if is_upper else a], eliminate)[0].tril()
    has_failed = ~(lower.diagonal(0, -2, -1) > 0)
    if checks:
        is_definite = call("Bool.Tensor", ~has_failed.any())
        emit("_assert_scalar.", is_definite, "the matrix is not positive definite")
    status = cast(has_failed.constant_pad_nd([1, 0]).argmax(-1), DType.int32)
    return lower.mT() if is_upper else lower, status


decomposition("linalg_cholesky cholesky")(lambda a, is_upper: cholesky(a, is_upper)[0])


@decomposition("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, is_upper: bool) -> Tensor:
    lower = factor.mH() if is_upper else factor
    half = lower.linalg_solve_triangular(b, upper=False)
    return lower.mH().linalg_solve_triangular(half, upper=True)


decomposition("cholesky_inverse")(
    lambda factor, is_upper: cholesky_solve(identities(factor, factor.shape[-1]), factor, is_upper)
)


@decomposition("triangular_solve")
def triangular_solve(b: Tensor, a: Tensor, is_upper: bool, turns: bool, is_unit: bool) -> Any:
    used = a.mT() if turns else a
    x = used.linalg_solve_triangular(b, upper=is_upper != turns, unitriangular=is_unit)
    return x, a.expand([*x.shape[:-2], *a.shape[-2:]])


@decomposition("linalg_matrix_exp matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    """Halve each matrix until its Taylor series converges quickly, then square it back."""
    exact = cast(real_only(a), DType.float64)
    bound = exact.abs().sum([-2, -1], True).nan_to_num(0.0, 0.0)
    halvings = cast(bound.clamp(1).log2().ceil(), DType.int64)
    exact, result = exact / 2.0 ** cast(halvings, DType.float64), identities(exact, a.shape[-1])
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = identities(exact, a.shape[-1]) + exact @ result / term
    most = call("Int.Tensor", halvings.ravel().constant_pad_nd([0, 1]).amax([0]))
    (result,) = for_each(most, [result], lambda at, x: [where(halvings > at, x @ x, x)])
    return cast(result, a.dtype)


@decomposition("linalg_qr")
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Reflect each column onto the diagonal, and keep the reflections to build Q from."""
    height, width = real_only(a).shape[-2:]
    steps, rows = minimum(height, width), arange(height)[:, None]
    kept = height if mode == "complete" else steps

    def reflected(x: Tensor, normal: Tensor) -> Tensor:
        return x - normal @ (2 * normal.mT() @ x)

    def eliminate(k: Size, r: Tensor, normals: Tensor) -> list[Tensor]:
        head, tail = r[..., k, k, None, None], where(rows > k, r[..., k, None], 0)
        below = tail.square().sum([-2], True)
        length = (head * head + below).sqrt()
        head = head + where(head < 0, -length, length)
        normal = where(below.eq(0), 0, where(rows.eq(k), head, tail) / (head * head + below).sqrt())
        return [reflected(r, normal), where(arange(steps).eq(k), normal, normals)]

    r, normals = for_each(steps, [a, full([*a.shape[:-1], steps], 0, a.dtype)], eliminate)
    if mode == "r":
        return full([0], 0, a.dtype), r[..., :kept, :].triu()
    q = cast(rows.eq(arange(kept)), a.dtype).expand([*a.shape[:-1], kept])
    (q,) = for_each(steps, [q], lambda k, q: [reflected(q, normals[..., steps - 1 - k, None])])
    return q, r[..., :kept, :].triu()


decomposition("qr")(lambda a, is_reduced: qr(a, "reduced" if is_reduced else "complete"))


@decomposition("svd")
def older_svd(a: Tensor, is_reduced: bool, has_vectors: bool) -> list[Tensor]:
    if has_vectors:
        left, values, right = call("linalg_svd.", a, not is_reduced)
        return [left, values, right.mH()]
    left, right = (full([*a.shape[:-2], it, it], 0, a.dtype) for it in a.shape[-2:])
    return [left, a.linalg_svdvals(), right]


def _tolerance(x: Operand | None) -> Tensor | None:
    return None if x is None else cast(x, DType.float64)


@decomposition("pinverse linalg_pinv. linalg_pinv.rcond_tensor")
def pseudoinverse(a: Tensor, rtol: Operand | None, is_symmetric: bool = False) -> Tensor:
    options = {"rtol": _tolerance(rtol), "hermitian": is_symmetric}
    return tensor_op("linalg_pinv.atol_rtol_tensor", a, **options)


@decomposition("linalg_lstsq")
def least_squares(a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> list[Tensor]:
    """Only the default driver, since the shapes of what the others report depend on the data."""
    if (driver or "gelsy").lower() != "gelsy":
        raise UndecidedError("the default driver")
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    solution = pseudoinverse(a, rcond) @ (b[..., None] if is_vector else b)
    rank = call("linalg_matrix_rank.atol_rtol_tensor", a, rtol=_tolerance(rcond))
    ranks, nothing = rank.expand(solution.shape[:-2]), full([0], 0, a.dtype)
    return [solution[..., 0] if is_vector else solution, nothing, ranks, nothing]
