"""Singular values and symmetric eigenvalues, by Jacobi's rotations in float64.

A singular vector or eigenvector is defined only up to its sign, which may not be LAPACK's.
"""

from __future__ import annotations

from typing import Any

from ivalue.passes.builder.control_flow import loop
from ivalue.passes.builder.handles import Tensor, call
from ivalue.passes.decompose.operands import (
    arange,
    cast,
    cat,
    float_limits,
    real_only,
    where,
)
from ivalue.passes.decompose.rules.factorizations import identities, qr
from ivalue.passes.decompose.table import Rule, registering
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, is_nonnegative, maximum, minimum

SPECTRAL: dict[str, Rule] = {}
"""Decompositions for ONNX alone, since their signs are not those of a kernel."""
decomposition = registering(SPECTRAL)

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


@decomposition("linalg_svd")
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


@decomposition("linalg_svdvals")
def singular_values(a: Tensor, _: None = None) -> Tensor:
    height, width = real_only(a).shape[-2:]
    wide = cast(a.mT() if is_nonnegative(width - height) else a, FLOAT64)
    lengths = (wide @ _orthogonalized(wide)).square().sum([-2]).sqrt()
    return cast(lengths[..., : minimum(height, width)], a.dtype)


@decomposition("linalg_eigh")
def eigh(a: Tensor, triangle: str) -> list[Tensor]:
    """Once no eigenvalue is negative, the singular vectors are the eigenvectors."""
    half = cast(real_only(a) if triangle.upper() == "L" else real_only(a).mT(), FLOAT64)
    whole = half.tril() + half.tril(-1).mT()
    vectors = _orthogonalized(2 * _norm(whole) * identities(whole, a.shape[-1]) - whole)
    return [cast(it, a.dtype) for it in ((whole @ vectors * vectors).sum([-2]), vectors)]


decomposition("linalg_eigvalsh")(lambda a, triangle: eigh(a, triangle)[0])


def _significant(a: Tensor, values: Tensor, atol: Any, rtol: Any) -> Tensor:
    """Return which singular values or eigenvalues of `a` count as other than zero."""
    atol = cast(0 if atol is None else atol, FLOAT64)
    if rtol is None:
        rounding = cast(maximum(*a.shape[-2:]), FLOAT64) * float(float_limits(a.dtype).eps)
        rtol = where(atol > 0, 0, rounding)
    largest = cast(values.abs().constant_pad_nd([0, 1]).amax([-1]), FLOAT64)
    return values.abs().gt(atol.maximum(largest * rtol)[..., None])


@decomposition("linalg_pinv.atol_rtol_float linalg_pinv.atol_rtol_tensor")
def pseudoinverse(a: Tensor, atol: Any, rtol: Any, is_symmetric: bool = False) -> Tensor:
    if is_symmetric:
        values, left = eigh(a, "L")
        right = left.mT()
    else:
        left, values, right = svd(a, False)
    inverted = where(_significant(a, values, atol, rtol), values.reciprocal(), 0)
    result: Tensor = right.mT() * inverted[..., None, :] @ left.mT()
    return result


@decomposition("linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor")
def matrix_rank(a: Tensor, atol: Any, rtol: Any, is_symmetric: bool) -> Tensor:
    values = eigh(a, "L")[0] if is_symmetric else singular_values(a)
    return _significant(a, values, atol, rtol).sum([-1])


decomposition("linalg_matrix_rank")(
    lambda a, atol, is_symmetric: matrix_rank(a, atol, 0, is_symmetric)
)
