"""Derivatives of solutions and factorizations. `g` is the gradient of the result `r`.

Most of these operators also have a decomposition, but its loop would keep a matrix for each row.
"""

from __future__ import annotations

from collections.abc import Callable

from ivalue.passes.builder.handles import Handle, Tensor, call
from ivalue.passes.decompose.operands import arange, is_complex, where, zeros_like
from ivalue.passes.differentiate.table import Rule, derivatives
from ivalue.types.sizes import is_nonnegative


def _first(found: Handle) -> Tensor:
    """The `_ex` form of an operator also gives a status."""
    result: Tensor = found[0] if isinstance(found, list) else found
    return result


def _with_adjoints(rule: Callable[..., Tensor]) -> Rule:
    """For a rule that takes and gives torch's gradients. A sweep carries their conjugates."""

    def conjugate(g: Handle) -> Handle:
        if isinstance(g, list):
            return list(map(conjugate, g))
        return g.conj() if g is not None and is_complex(g) else g

    return lambda g, *rest: conjugate(rule(conjugate(g), *rest))


def _inverted(g: Handle, r: Handle, *_: object) -> Tensor:
    return -(_first(r).mT() @ _first(g) @ _first(r).mT())


derivatives("linalg_inv linalg_inv_ex inverse", _inverted)


def _by_right_side(g: Handle, r: Handle, a: Tensor, b: Tensor, is_left: bool, *_: bool) -> Tensor:
    is_vector = _first(r).rank < a.rank
    columns = _first(g)[..., None] if is_vector else _first(g)
    found: Tensor = call("linalg_solve_ex.", a.mT(), columns, left=is_left)[0]
    return found[..., 0] if is_vector else found


def _by_matrix(by_right_side: Tensor, x: Tensor, is_left: bool) -> Tensor:
    """For the solution `x`."""
    return -(by_right_side @ x.mT() if is_left else x.mT() @ by_right_side)


def _solved(g: Handle, r: Handle, a: Tensor, b: Tensor, is_left: bool, *_: bool) -> Tensor:
    pair = _by_right_side(g, r, a, b, is_left), _first(r)
    by_b, x = (it[..., None] if it.rank < a.rank else it for it in pair)
    return _by_matrix(by_b, x, is_left)


def _substituted_back(g: Tensor, r: Tensor, a: Tensor, b: Tensor, *options: bool) -> Tensor:
    is_upper, is_left, is_unit = options
    return a.mT().linalg_solve_triangular(
        g, upper=not is_upper, left=is_left, unitriangular=is_unit
    )


def _by_triangle(g: Tensor, r: Tensor, a: Tensor, b: Tensor, *options: bool) -> Tensor:
    is_upper, is_left, is_unit = options
    whole = _by_matrix(_substituted_back(g, r, a, b, *options), r, is_left)
    return whole.triu(int(is_unit)) if is_upper else whole.tril(-int(is_unit))


derivatives("linalg_solve linalg_solve_ex", _solved, _by_right_side, broadcasts=True)
derivatives("linalg_solve_triangular", _by_triangle, _substituted_back, broadcasts=True)


def _factored(g: Handle, r: Handle, a: Tensor, is_upper: bool, *_: object) -> Tensor:
    """Torch takes the matrix for symmetric, though it reads one triangle."""
    g, lower = (_first(it).mH() if is_upper else _first(it) for it in (g, r))
    inner, inverse = lower.mH() @ g, lower.tril().linalg_inv()
    result: Tensor = inverse.mH() @ (inner.tril() + inner.tril(-1).mH()) @ inverse * 0.5
    return result


def _by_factor(symmetric: Tensor, factor: Tensor, is_upper: bool) -> Tensor:
    """As in torch, the triangle of a Cholesky factor that is not read gets a gradient too."""
    return -(factor @ symmetric if is_upper else symmetric @ factor)


def _solved_by_factor(g: Tensor, r: Tensor, b: Tensor, factor: Tensor, is_upper: bool) -> Tensor:
    half = g.cholesky_solve(factor, is_upper) @ r.mH()
    return _by_factor(half + half.mH(), factor, is_upper)


derivatives("cholesky linalg_cholesky linalg_cholesky_ex", _with_adjoints(_factored))
derivatives(
    "cholesky_solve",
    _with_adjoints(lambda g, r, b, *factor: g.cholesky_solve(*factor)),
    _with_adjoints(_solved_by_factor),
    broadcasts=True,
)
derivatives(
    "cholesky_inverse",
    _with_adjoints(lambda g, r, *factor: _by_factor(r @ (g + g.mH()) @ r, *factor)),
)


def _gaps(values: Tensor) -> Tensor:
    """Return the differences of all pairs, with ones on the diagonal."""
    at = arange(values.shape[-1])
    return where(at.eq(at[:, None]), 1, values[..., None, :] - values[..., None])


def _skew(x: Tensor) -> Tensor:
    return x - x.mH()


def _eigen(g: list[Tensor | None], r: list[Tensor], *_: object) -> Tensor:
    """The eigenvalues alone have a derivative also where some are equal."""
    (by_values, by_vectors), (values, vectors) = g, r
    terms = [] if by_values is None else [vectors * by_values[..., None, :]]
    if by_vectors is not None:
        terms.append(vectors @ (_skew(vectors.mH() @ by_vectors) * 0.5 / _gaps(values)))
    return sum(terms[1:], terms[0]) @ vectors.mH()


def _singular(g: list[Tensor | None], r: list[Tensor], *_: object) -> Tensor:
    values, count = r[1], r[1].shape[-1]
    left, right = r[0][..., :count], r[2][..., :count, :].mH()
    by_values = zeros_like(values) if g[1] is None else g[1]
    if g[0] is None and g[2] is None:
        return left * by_values[..., None, :] @ right.mH()
    by_left = zeros_like(left) if g[0] is None else g[0][..., :count]
    by_right = zeros_like(right) if g[2] is None else g[2][..., :count, :].mH()
    turn_left, turn_right = _skew(left.mH() @ by_left), _skew(right.mH() @ by_right)
    row, column = values[..., None, :], values[..., None]
    inner = (turn_left * row + column * turn_right) / _gaps(values * values)
    if is_complex(left):  # the diagonal holds the change of the phases
        at = arange(count)
        inner = where(at.eq(at[:, None]), turn_left / (row * 2), inner)
    result: Tensor = left @ (inner + by_values.diag_embed()) @ right.mH()
    # The vectors of the longer side can also turn out of the space that they span.
    if g[0] is not None and not is_nonnegative(count - left.shape[-2]):
        result += (by_left - left @ (left.mH() @ by_left)) / row @ right.mH()
    if g[2] is not None and not is_nonnegative(count - right.shape[-2]):
        result += left @ ((by_right - right @ (right.mH() @ by_right)) / row).mH()
    return result


def _pseudoinverted(g: Tensor, r: Tensor, a: Tensor, *_: object) -> Tensor:
    """Unlike the derivative of the singular vectors, this holds where singular values are equal."""
    outside_range, outside_rows = g.mH() @ r @ r.mH(), r.mH() @ r @ g.mH()
    outside = outside_range - a @ (r @ outside_range) + outside_rows - outside_rows @ r @ a
    return outside - r.mH() @ g @ r.mH()


derivatives("linalg_eigh", _with_adjoints(_eigen))
derivatives(
    "linalg_eigvalsh",
    _with_adjoints(lambda g, r, *given: _eigen([g, None], call("linalg_eigh.", *given))),
)
derivatives("linalg_svd", _with_adjoints(_singular))
derivatives(
    "linalg_svdvals",
    _with_adjoints(lambda g, r, a, _: _singular([None, g, None], call("linalg_svd.", a, False))),
)
derivatives(
    "linalg_pinv.atol_rtol_float linalg_pinv.atol_rtol_tensor", _with_adjoints(_pseudoinverted)
)
