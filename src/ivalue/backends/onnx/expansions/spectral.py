"""Singular values and symmetric eigenvalues, by Jacobi's rotations in float64.

A singular vector or eigenvector is defined only up to its sign, which may not be LAPACK's.
"""

from __future__ import annotations

from typing import Any

from ivalue.backends.onnx.expansions.table import expansion
from ivalue.operators.dims import wrap_dims
from ivalue.passes.builder.control_flow import loop
from ivalue.passes.builder.handles import Tensor, call
from ivalue.passes.decompose.operands import (
    arange,
    cast,
    cat,
    dtype_or,
    float_limits,
    full,
    real_only,
    where,
)
from ivalue.passes.decompose.rules.factorizations import identities, qr
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, UndecidedError, is_nonnegative, maximum, minimum

FLOAT64 = DType.float64
_MOST_SWEEPS, _ORTHOGONAL, _NEGLIGIBLE = 60, 1e-14, 1e-34


def _norm(a: Tensor) -> Tensor:
    return a.square().sum([-2, -1], True).sqrt()


def _orthogonalized(a: Tensor) -> Tensor:
    """Return the rotation V that makes the columns of `a @ V` orthogonal, the longest first."""
    height, width = a.shape[-2:]
    columns, norm = arange(width), _norm(a)

    def rotate(turn: Size, both: Tensor, has_moved: Tensor) -> list[Any]:
        """Rotate each pair of columns whose indices add up to `turn`."""
        partners = (turn - columns) % width
        other = both.index_select(-1, partners)
        top = both[..., :height, :]
        own, shared = ((top * it).sum([-2], True) for it in (top, other[..., :height, :]))
        theirs = own.index_select(-1, partners)
        moves = columns.ne(partners) & (shared.abs() > _ORTHOGONAL * (own * theirs).sqrt())
        moves &= own.minimum(theirs) > _NEGLIGIBLE
        ratio = (theirs - own) / (2 * shared)
        slope = (ratio.abs() + (1 + ratio * ratio).sqrt()).reciprocal()
        is_rising = where(ratio.eq(0), columns < partners, ratio > 0)
        slope = where(moves, where(is_rising, slope, -slope), 0)
        turned = (both - slope * other) * (1 + slope * slope).rsqrt()
        return [True, turned.reshape(both.shape), has_moved.logical_or(moves.any())]

    def sweep(_: Size, both: Tensor) -> list[Any]:
        both, has_moved = loop(width, True, [both, cast(False, DType.bool)], rotate)
        return [call("Bool.Tensor", has_moved), both]

    start = cat([a / where(norm.eq(0), 1, norm), identities(a, width)], -2)
    both: Tensor = loop(_MOST_SWEEPS, True, [start], sweep)[0]
    order = call("sort.", both[..., :height, :].square().sum([-2], True), -1, True)[1]
    rotation = both[..., height:, :]
    return rotation.gather(-1, order.expand(rotation.shape))


@expansion("linalg_svd")
def svd(a: Tensor, is_full: bool, _: None = None) -> list[Tensor]:
    height, width = real_only(a).shape[-2:]
    if height != width and is_nonnegative(width - height):
        left, values, right = svd(a.mT(), is_full)
        return [right.mT(), values, left.mT()]
    wide = cast(a, FLOAT64)
    right = _orthogonalized(wide)
    # Unlike dividing by the lengths, this gives a whole basis where some of them are zero.
    left, r = qr(wide @ right, "complete" if is_full else "reduced")
    values = r.diagonal(0, -2, -1)
    is_turned = (values < 0).constant_pad_nd([0, width - values.shape[-1]])[..., None, :]
    right = where(is_turned, -right, right)[..., : width if is_full else minimum(height, width)]
    return [cast(it, a.dtype) for it in (left, values.abs(), right.mT())]


@expansion("linalg_svdvals")
def singular_values(a: Tensor, _: None = None) -> Tensor:
    height, width = real_only(a).shape[-2:]
    wide = cast(a.mT() if is_nonnegative(width - height) else a, FLOAT64)
    lengths = (wide @ _orthogonalized(wide)).square().sum([-2]).sqrt()
    return cast(lengths[..., : minimum(height, width)], a.dtype)


@expansion("svd")
def older_svd(a: Tensor, is_reduced: bool, has_vectors: bool) -> list[Tensor]:
    if has_vectors:
        left, values, right = svd(a, not is_reduced)
        return [left, values, right.mT()]
    left, right = (full([*a.shape[:-2], it, it], 0, a.dtype) for it in a.shape[-2:])
    return [left, singular_values(a), right]


@expansion("linalg_eigh")
def eigh(a: Tensor, triangle: str) -> list[Tensor]:
    """Once no eigenvalue is negative, the singular vectors are the eigenvectors."""
    half = cast(real_only(a) if triangle.upper() == "L" else real_only(a).mT(), FLOAT64)
    whole = half.tril() + half.tril(-1).mT()
    vectors = _orthogonalized(2 * _norm(whole) * identities(whole, a.shape[-1]) - whole)
    return [cast(it, a.dtype) for it in ((whole @ vectors * vectors).sum([-2]), vectors)]


expansion("linalg_eigvalsh")(lambda a, triangle: eigh(a, triangle)[0])


def _significant(a: Tensor, values: Tensor, atol: Any, rtol: Any) -> Tensor:
    """Return which singular values or eigenvalues of `a` count as other than zero."""
    atol = cast(0 if atol is None else atol, FLOAT64)
    if rtol is None:
        rounding = cast(maximum(*a.shape[-2:]), FLOAT64) * float(float_limits(a.dtype).eps)
        rtol = where(atol > 0, 0, rounding)
    largest = cast(values.abs().constant_pad_nd([0, 1]).amax([-1]), FLOAT64)
    return values.abs().gt(atol.maximum(largest * rtol)[..., None])


@expansion("linalg_pinv.atol_rtol_float linalg_pinv.atol_rtol_tensor")
def pseudoinverse(a: Tensor, atol: Any, rtol: Any, is_symmetric: bool = False) -> Tensor:
    if is_symmetric:
        values, left = eigh(a, "L")
        right = left.mT()
    else:
        left, values, right = svd(a, False)
    inverted = where(_significant(a, values, atol, rtol), values.reciprocal(), 0)
    result: Tensor = right.mT() * inverted[..., None, :] @ left.mT()
    return result


@expansion("linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor")
def matrix_rank(a: Tensor, atol: Any, rtol: Any, is_symmetric: bool) -> Tensor:
    values = eigh(a, "L")[0] if is_symmetric else singular_values(a)
    return _significant(a, values, atol, rtol).sum([-1])


@expansion("linalg_lstsq")
def least_squares(a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> list[Tensor]:
    """Only the default driver, since the shapes of what the others report depend on the data."""
    if (driver or "gelsy").lower() != "gelsy":
        raise UndecidedError("the default driver")
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    solution = pseudoinverse(a, None, rcond) @ (b[..., None] if is_vector else b)
    rank, nothing = matrix_rank(a, None, rcond, False), full([0], 0, a.dtype)
    ranks = rank.expand(solution.shape[:-2])
    return [solution[..., 0] if is_vector else solution, nothing, ranks, nothing]


@expansion("linalg_matrix_norm linalg_norm")
def spectral_norm(x: Tensor, order: Any, dims: Any, keeps: bool, code: int | None) -> Tensor:
    """The other norms have a decomposition."""
    axes = wrap_dims(range(x.rank) if dims is None else dims, x.rank)
    if len(axes) != 2 or order not in ("nuc", 2, -2):
        raise UndecidedError("a norm of singular values")
    values = singular_values(cast(x, dtype_or(code, x.dtype)).movedim(list(axes), [-2, -1]))
    largest = values.constant_pad_nd([0, 1])[..., 0]
    norms = values.sum([-1]) if order == "nuc" else largest if order > 0 else values[..., -1]
    return (
        norms.reshape([1 if at in axes else it for at, it in enumerate(x.shape)])
        if keeps
        else norms
    )


expansion("nuclear_norm")(lambda x, keeps: spectral_norm(x, "nuc", None, keeps, None))
expansion("nuclear_norm.dim")(lambda x, dims, keeps: spectral_norm(x, "nuc", dims, keeps, None))
expansion("linalg_pinv pinverse")(lambda a, *options: pseudoinverse(a, None, *options))
expansion("linalg_matrix_rank")(lambda a, atol, is_symmetric: matrix_rank(a, atol, 0, is_symmetric))
