"""Determinants, inverses and solutions, by elimination with partial pivoting."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ivalue.passes.builder.control_flow import loop
from ivalue.passes.builder.handles import Tensor, call, emit
from ivalue.passes.decompose.operands import (
    arange,
    broadcast_shape,
    cast,
    full,
    real_only,
    where,
)
from ivalue.passes.decompose.table import decomposition
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, minimum

_MOST_UNROLLED = 4


def for_each(
    count: Size, state: Sequence[Tensor], step: Callable[..., list[Tensor]]
) -> list[Tensor]:
    """Repeat `state = step(index, *state)`, which keeps its shapes, `count` times."""

    def shaped(at: Size, *parts: Tensor) -> list[Tensor]:
        return [new.reshape(old.shape) for new, old in zip(step(at, *parts), state, strict=True)]

    if not isinstance(count, int) or count > _MOST_UNROLLED:
        return loop(count, True, state, lambda *it: [True, *shaped(*it)])
    parts = list(state)
    for at in range(count):
        parts = shaped(at, *parts)
    return parts


def _swapped(x: Tensor, row: Size, other: Tensor) -> Tensor:
    """Exchange a row of each matrix with the one that `other` names for it."""
    rows, other = arange(x.shape[-2]), other[..., None]
    order = where(rows.eq(row), other, where(rows.eq(other), row, rows))
    return x.gather(-2, order[..., None].expand(x.shape))


def _factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return both triangles in one matrix, and the row that each step swapped in."""
    steps = minimum(*real_only(a).shape[-2:])
    rows, columns = arange(a.shape[-2])[:, None], arange(a.shape[-1])

    def eliminate(k: Size, lu: Tensor, pivots: Tensor) -> list[Tensor]:
        chosen = where(rows[:, 0] >= k, lu[..., k].abs(), -1).argmax(-1)
        lu = _swapped(lu, k, chosen)
        row, column = lu[..., k, None, :], lu[..., k, None]
        pivot = row[..., k, None]
        factors = where(rows > k, column / where(pivot.eq(0), 1, pivot), 0)
        lu = where(columns.eq(k) & (rows > k), factors, lu - factors * where(columns > k, row, 0))
        return [lu, where(arange(steps).eq(k), chosen[..., None], pivots)]

    lu, pivots = for_each(steps, [a, full([*a.shape[:-2], steps], 0, DType.int64)], eliminate)
    return lu, pivots


def _substituted(a: Tensor, b: Tensor, is_upper: bool, has_unit_diagonal: bool) -> Tensor:
    """Solve with one triangle of `a`."""
    size = a.shape[-1]
    rows = arange(size)[:, None]

    def settle(at: Size, x: Tensor) -> list[Tensor]:
        k = size - 1 - at if is_upper else at
        row = x[..., k, None, :]
        row = row if has_unit_diagonal else row / a[..., k, k, None, None]
        rest = where(rows < k if is_upper else rows > k, x - a[..., k, None] * row, x)
        return [where(rows.eq(k), row, rest)]

    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    return for_each(size, [b.expand([*batch, *b.shape[-2:]])], settle)[0]


def _solved(lu: Tensor, pivots: Tensor, b: Tensor) -> Tensor:
    b = b.expand([*broadcast_shape(lu.shape[:-2], b.shape[:-2]), *b.shape[-2:]])
    (b,) = for_each(lu.shape[-1], [b], lambda k, x: [_swapped(x, k, pivots[..., k])])
    return _substituted(lu, _substituted(lu, b, False, True), True, False)


def _status(lu: Tensor, checks: bool) -> Tensor:
    """Return LAPACK's `info`: the place of the first zero on the diagonal, counted from 1, or 0."""
    is_zero = lu.diagonal(0, -2, -1).eq(0)
    if checks:
        emit("_assert_scalar.", call("Bool.Tensor", ~is_zero.any()), "the matrix is singular")
    return cast(is_zero.constant_pad_nd([1, 0]).argmax(-1), DType.int32)


@decomposition("_linalg_check_errors")
def require_solved(status: Tensor, *_: object) -> None:
    is_solved = call("Bool.Tensor", ~status.any())
    emit("_assert_scalar.", is_solved, "the matrix is singular, or not positive definite")


@decomposition("linalg_lu_factor_ex")
def lu_factor(a: Tensor, pivots: bool, checks: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    lu, chosen = _factor(a)
    return lu, cast(chosen + 1, DType.int32), _status(lu, checks)


@decomposition("linalg_lu_solve")
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, is_left: bool, is_adjoint: bool) -> Tensor:
    chosen = cast(pivots, DType.int64) - 1
    if is_left and not is_adjoint:
        return _solved(lu, chosen, b)
    inverse = _solved(lu, chosen, call("eye", lu.shape[-1], dtype=lu.dtype))
    inverse = inverse.mH() if is_adjoint else inverse
    return inverse @ b if is_left else b @ inverse


@decomposition("linalg_solve_ex")
def solve(a: Tensor, b: Tensor, is_left: bool, checks: bool = True) -> tuple[Tensor, Tensor]:
    lu, pivots = _factor(a if is_left else a.mT())
    if b.rank == 1 or b.shape == a.shape[:-1]:
        return _solved(lu, pivots, b[..., None])[..., 0], _status(lu, checks)
    solution = _solved(lu, pivots, b) if is_left else _solved(lu, pivots, b.mT()).mT()
    return solution, _status(lu, checks)


@decomposition("linalg_inv_ex")
def inverse(a: Tensor, checks: bool = True) -> tuple[Tensor, Tensor]:
    lu, pivots = _factor(a)
    return _solved(lu, pivots, call("eye", a.shape[-1], dtype=a.dtype)), _status(lu, checks)


@decomposition("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, is_upper: bool, is_left: bool, is_unit: bool) -> Tensor:
    if is_left:
        return _substituted(a, b, is_upper, is_unit)
    return _substituted(a.mT(), b.mT(), not is_upper, is_unit).mT()


def _determinant_factors(a: Tensor) -> Tensor:
    lu, pivots = _factor(a)
    diagonal = lu.diagonal(0, -2, -1)
    return where(pivots.eq(arange(a.shape[-1])), diagonal, -diagonal)


@decomposition("linalg_det det")
def determinant(a: Tensor) -> Tensor:
    if a.shape[-2:] == [3, 3]:
        return (a[..., 0, :] * a[..., 1, :].linalg_cross(a[..., 2, :])).sum([-1])
    if a.shape[-2:] == [2, 2]:
        return a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]
    return _determinant_factors(a).prod(-1)


@decomposition("linalg_slogdet slogdet")
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    factors = _determinant_factors(a)
    return factors.sign().prod(-1), factors.abs().log().sum([-1])


@decomposition("logdet")
def logdet(a: Tensor) -> Tensor:
    sign, size = slogdet(a)
    return sign.log() + size


@decomposition("linalg_matrix_power matrix_power")
def matrix_power(a: Tensor, exponent: int) -> Tensor:
    if exponent < 0:
        return matrix_power(a.linalg_inv(), -exponent)
    if exponent < 2:
        return a if exponent else a.new_ones(a.shape[:-1]).diag_embed()
    half = matrix_power(a @ a, exponent // 2)
    return half @ a if exponent % 2 else half


decomposition("linalg_lu_factor")(lambda a, pivots: lu_factor(a, pivots)[:2])
decomposition("linalg_solve")(lambda a, b, is_left: solve(a, b, is_left)[0])
decomposition("linalg_inv inverse")(lambda a: inverse(a)[0])
