"""LU factorization, which NumPy does not expose, and the solvers that rest on it."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.math.linalg import adjoint, identities, matrices, solve, substituted
from ivalue.kernels.support.checks import require, require_same_dtype
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT32, INT64, kind_of
from ivalue.tensors.bridge import Array

_PANEL = 32
"""How many columns are eliminated before one matrix product updates all that is left."""


@kernel("aten::linalg_lu_factor_ex", "aten::_lu_with_info")
def lu_factor_with_status(x: Array, pivot: bool, check_errors: bool) -> tuple[Array, Array, Array]:
    """Eliminate with partial pivoting. Pivots and the first zero pivot count from 1."""
    require(pivot, "LU without pivoting is not implemented on the CPU")
    *batch, rows, columns = matrices(x).shape
    steps, count = min(rows, columns), math.prod(batch)
    # Transposed, a column is one run of memory, and so is one element of a whole batch.
    work = (x.reshape(count, rows, columns) if batch else x).T.copy()
    pivots = np.empty((steps, *work.shape[2:]), INT32)
    for first in range(0, steps, _PANEL):
        last = min(first + _PANEL, steps)
        _eliminate(work, pivots, first, last)
        if last < columns:
            _update_beyond(work, first, last)
    pivots += 1
    status = np.zeros(batch, INT32)
    if np.count_nonzero(diagonal := work.diagonal()) < diagonal.size:
        is_zero = diagonal.reshape(*batch, steps) == 0
        status[...] = (is_zero.argmax(-1) + 1) * is_zero.any(-1)
        require(not check_errors, "the matrix is singular")
    return work.T.copy().reshape(x.shape), pivots.T.copy().reshape(*batch, steps), status


def _eliminate(work: Array, pivots: Array, first: int, last: int) -> None:
    """Factor the columns from `first` up to `last`. `work` is indexed by column, row and matrix."""
    each = [np.arange(size) for size in work.shape[2:]]
    is_complex = kind_of(work.dtype) == "c"
    for at in range(first, last):
        column, after = work[at, at:], at + 1
        sizes = abs(column.real) + abs(column.imag) if is_complex else abs(column)
        pivots[at] = best = sizes.argmax(0) + at
        row = work[:, best, *each].copy()
        work[:, best, *each] = work[:, at]
        work[:, at] = row
        head, below = row[at, ...], column[1:]
        below /= head if np.count_nonzero(head) == head.size else head + (head == 0)
        if after < last:
            rest = work[after:last, after:]
            rest -= row[after:last, None] * below


def _update_beyond(work: Array, first: int, last: int) -> None:
    """Apply the elimination of the columns from `first` up to `last` to the later ones."""
    for at in range(first, last - 1):
        rest = work[last:, at + 1 : last]
        rest -= work[last:, at, None] * work[at, at + 1 : last]
    transposed = np.moveaxis(work, (0, 1), (-2, -1))
    upper, lower = transposed[..., last:, first:last], transposed[..., first:last, last:]
    transposed[..., last:, last:] -= upper.copy() @ lower.copy()


@kernel("aten::linalg_lu_factor")
def _lu_factor(x: Array, pivot: bool) -> tuple[Array, Array]:
    return lu_factor_with_status(x, pivot, True)[:2]


def _row_order(lu: Array, pivots: Array) -> Array:
    """Return which row of the factored matrix each row of `lu` stands for."""
    *batch, rows, columns = lu.shape
    steps, orders = min(rows, columns), []
    if pivots.dtype != INT32 or pivots.shape != (*batch, steps):
        raise OperatorError(f"expected int32 pivots of shape {[*batch, steps]}")
    for swaps in pivots.reshape(math.prod(batch), steps).tolist():
        orders.append(order := list(range(rows)))
        for at, other in enumerate(swaps):
            if not 0 < other <= rows:
                raise OperatorError(f"expected pivots from 1 to {rows}, got {other}")
            order[at], order[other - 1] = order[other - 1], order[at]
    return np.array(orders, INT64).reshape(*batch, rows)


def _reordered(b: Array, order: Array) -> Array:
    if order.ndim == 1:
        return b.take(order, -2)
    b, places = np.broadcast_arrays(b, order[..., None])
    return np.take_along_axis(b, places, -2)


@kernel("aten::lu_unpack")
def lu_unpack(lu: Array, pivots: Array, data: bool = True, order: bool = True) -> tuple[Array, ...]:
    rows, columns = matrices(lu).shape[-2:]
    steps = min(rows, columns)
    permutation = lower = upper = np.empty(0, lu.dtype)
    if data:
        lower = np.tril(lu[..., :steps], -1) + np.eye(rows, steps, dtype=lu.dtype)
        upper = np.triu(lu[..., :steps, :])
    if order:
        permutation = np.eye(rows, dtype=lu.dtype).take(_row_order(lu, pivots), 0).mT
    return permutation, lower, upper


@kernel("aten::linalg_lu")
def _lu(x: Array, pivot: bool) -> tuple[Array, ...]:
    return lu_unpack(*lu_factor_with_status(x, pivot, False)[:2])


@kernel("aten::linalg_lu_solve")
def lu_solve(lu: Array, pivots: Array, b: Array, left: bool, conjugated: bool) -> Array:
    require_same_dtype(matrices(lu, square=True), b)
    if b.ndim < 2 or b.shape[-2 if left else -1] != lu.shape[-1]:
        raise OperatorError(f"cannot solve {list(lu.shape)} for a shape of {list(b.shape)}")
    if not left:
        return adjoint(lu_solve(lu, pivots, adjoint(b), True, not conjugated))
    order = _row_order(lu, pivots)
    if conjugated:
        halfway = substituted(adjoint(lu), b, upper=False, unit=False)
        x = substituted(adjoint(lu), halfway, upper=True, unit=True)
        return np.ascontiguousarray(_reordered(x, order.argsort()))
    halfway = substituted(lu, _reordered(b, order), upper=False, unit=True)
    return substituted(lu, halfway, upper=True, unit=False)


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
    return _solve_with_status(x, identities(matrices(x, square=True)), True, check_errors)
