"""Products of matrices and tensors, and linear algebra."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from math import prod

from ivalue.operators.dims import wrap_dims
from ivalue.operators.rules.call import Call, Key, Shape, Tensor
from ivalue.operators.rules.pointwise import broadcast_all, promote_all
from ivalue.operators.rules.table import (
    INT32,
    INT64,
    DtypeRule,
    Rule,
    asked_or,
    broadcast_shapes,
    common_dtype,
    complex_valued,
    dtype_of,
    no_dimensions,
    real,
    rule,
    same_dtype,
    several,
    shared_dtype,
    tensor,
    typed,
)
from ivalue.operators.strides import einsum_labels
from ivalue.types.dtypes import DType
from ivalue.types.model import Type
from ivalue.types.sizes import Size, UndecidedError, broadcast, minimum, unknown

_TOLERANCES = ("tol", "atol", "rtol", "rcond")
_REAL, _COMPLEX = real(same_dtype), complex_valued(same_dtype)


def _multiplied(first: Shape, second: Shape) -> Shape:
    columns = second[-1:] if len(second) > 1 else ()
    return [*broadcast_shapes(first[:-2], second[:-2]), *first[-2:-1], *columns]


def _of_rank(call: Call, key: Key, rank: int | None) -> Shape:
    """Return the shape of an argument that can only have one rank."""
    if rank is not None and call.tensor(key).known_shape is None:
        return [unknown() for _ in range(rank)]
    return call.tensor(key).shape


def _product(at: int, *ranks: int | None) -> Rule:
    """The product of the arguments at `at` and after it."""

    def shape(call: Call) -> Shape:
        return _multiplied(_of_rank(call, at, ranks[0]), _of_rank(call, at + 1, ranks[1]))

    return tensor(shape, asked_or(dtype_of(at), "out_dtype"))


def _linear(call: Call) -> Shape:
    shape = [*call.shape[:-1], *call.tensor("weight").shape[:-1]]
    if not call.has("bias") or (bias := call.tensor("bias")).known_shape is None:
        return shape
    return broadcast_shapes(shape, bias.shape) if bias.rank > 1 else shape


def _einsum(call: Call) -> Shape:
    shapes = [it.shape for it in call.tensors("tensors")]
    inputs, arrow, output = call["equation"].replace(" ", "").partition("->")
    sizes: dict[object, Size] = {}
    for term, shape in zip(inputs.split(","), shapes, strict=True):
        for label, size in zip(einsum_labels(term, len(shape)), shape, strict=True):
            sizes[label] = broadcast(sizes.get(label, 1), size)
    if not arrow:
        counts = Counter(inputs)
        output = "..." + "".join(sorted(it for it in counts if it.isalpha() and counts[it] == 1))
    hidden = sum(isinstance(label, int) for label in sizes)
    return [sizes[label] for label in einsum_labels(output, len(output) - 3 + hidden)]


def _contracted(call: Call) -> Shape:
    kept: list[Size] = []
    for at in 0, 1:
        shape = call.tensor(at).shape
        dims = wrap_dims(call[2 + at], len(shape))
        kept += [size for dim, size in enumerate(shape) if dim not in dims]
    return kept


def _inner(call: Call) -> Shape:
    first, second = call.shape, call.tensor(1).shape
    return [*first[:-1], *second[:-1]] if first and second else first + second


def _kronecker(call: Call) -> Shape:
    shapes = call.shape, call.tensor(1).shape
    rank = max(map(len, shapes))
    return list(map(prod, zip(*([1] * (rank - len(it)) + it for it in shapes), strict=True)))


def _chained(call: Call) -> Shape:
    first, last = (call.tensors()[at].shape for at in (0, -1))
    return [*first[:-1], *last[1:]]


def _einsum_dtype(call: Call) -> DType:
    """Narrow integers are widened by some sums and not by others."""
    dtype = common_dtype(call.tensors("tensors"))
    if dtype is not common_dtype(call.tensors("tensors"), by_rank=False) or (
        dtype.category in ("bool", "int") and dtype is not DType.int64
    ):
        raise UndecidedError("how the operands are combined")
    return dtype


def _outer(at: int) -> Rule:
    return tensor(lambda call: [*_of_rank(call, at, 1), *_of_rank(call, at + 1, 1)], promote_all)


rule("matmul linalg_matmul quantized:: matmul", _product(0, None, None))
rule("mm", _product(0, 2, 2))
rule("mv", _product(0, 2, 1))
rule("bmm", _product(0, 3, 3))
rule("addmm", _product(1, 2, 2))
rule("addmv", _product(1, 2, 1))
rule("baddbmm", _product(1, 3, 3))
rule("addbmm", tensor(lambda call: [call.tensor(1).shape[1], call.tensor(2).shape[2]]))
rule("dot vdot", tensor(no_dimensions))
rule("outer ger", _outer(0))
rule("addr", _outer(1))
rule("linear", tensor(_linear))
rule("bilinear", tensor(lambda call: [*call.shape[:-1], call.tensor("weight").shape[0]]))
rule("einsum", tensor(_einsum, _einsum_dtype))
rule("tensordot", tensor(_contracted))
rule("inner", tensor(_inner, shared_dtype))
rule("kron", tensor(_kronecker, shared_dtype))
rule("cross linalg_cross", tensor(broadcast_all))
rule("linalg_multi_dot chain_matmul", tensor(_chained, lambda call: call.tensors()[0].dtype))


def _batched(sizes: Callable[[Size, Size, Size], Shape], dtype: DtypeRule = same_dtype) -> Rule:
    """A result for each matrix, from its rows, its columns and the lesser of the two."""

    def shape(call: Call) -> Shape:
        *batch, rows, columns = call.shape
        tolerances = [it.shape for it in map(call.raw, _TOLERANCES) if isinstance(it, Tensor)]
        if any(isinstance(call.raw(key), Type) for key in _TOLERANCES):
            raise UndecidedError("a tolerance")
        batch = broadcast_shapes(batch, *tolerances)
        return [*batch, *sizes(rows, columns, minimum(rows, columns))]

    return tensor(shape, dtype)


def _per_matrix(dtype: DtypeRule = same_dtype) -> Rule:
    return _batched(lambda m, n, k: (), dtype)


def _spectrum(dtype: DtypeRule) -> Rule:
    return _batched(lambda m, n, k: [k], dtype)


_LEFT, _RIGHT = _batched(lambda m, n, k: [m, k]), _batched(lambda m, n, k: [k, n])
_SQUARE_LEFT = _batched(lambda m, n, k: [m, m])
_SQUARE_RIGHT = _batched(lambda m, n, k: [n, n])
_INFO = _per_matrix(INT32)


def _qr(call: Call) -> object:
    mode = call["mode"] if "mode" in call else "reduced" if call["some"] else "complete"
    left = {"reduced": _LEFT, "complete": _SQUARE_LEFT, "r": tensor(lambda it: [0])}[mode]
    return several(left, tensor() if mode == "complete" else _RIGHT)(call)


def _svd(call: Call) -> object:
    if "full_matrices" in call:
        is_full, right = call["full_matrices"], _RIGHT
    else:
        is_full, right = (
            not call["some"] or not call["compute_uv"],
            _batched(lambda m, n, k: [n, k]),
        )
    sides = (_SQUARE_LEFT, _SQUARE_RIGHT) if is_full else (_LEFT, right)
    return several(sides[0], _spectrum(_REAL), sides[1])(call)


def _solution(matrix: Key, right: Key, takes_vectors: bool = False) -> Rule:
    def shape(call: Call) -> Shape:
        a, b = call.tensor(matrix).shape, call.tensor(right).shape
        if takes_vectors and (len(b) == 1 or b == a[:-1]):
            return a[:-1]
        if takes_vectors and len(b) == len(a) - 1 and not all(type(it) is int for it in a + b):
            raise UndecidedError("whether these are vectors")
        return [*broadcast_shapes(a[:-2], b[:-2]), *b[-2:]]

    return tensor(shape)


rule(
    """cholesky linalg_cholesky cholesky_inverse inverse linalg_inv matrix_exp linalg_matrix_exp
    matrix_power linalg_matrix_power""",
    tensor(),
)
rule("linalg_cholesky_ex linalg_inv_ex", several(tensor(), _INFO))
rule("det linalg_det logdet", _per_matrix())
rule("slogdet linalg_slogdet", several(_per_matrix(), _per_matrix(_REAL)))
rule("linalg_cond", _per_matrix(_REAL))
rule("linalg_matrix_rank", _per_matrix(INT64))
rule("pinverse linalg_pinv", _batched(lambda m, n, k: [n, m]))
rule("linalg_eigvalsh linalg_svdvals", _spectrum(_REAL))
rule("linalg_eigvals", _spectrum(_COMPLEX))
rule("linalg_eigh", several(_spectrum(_REAL), tensor()))
rule("linalg_eig", several(_spectrum(_COMPLEX), tensor(dtype=_COMPLEX)))
rule("qr linalg_qr", _qr)
rule("svd linalg_svd", _svd)
rule("linalg_lu_factor", several(tensor(), _spectrum(INT32)))
rule("linalg_lu_factor_ex _lu_with_info", several(tensor(), _spectrum(INT32), _INFO))
rule("linalg_solve", _solution("A", "B", takes_vectors=True))
rule("linalg_solve_ex", several(_solution("A", "B", takes_vectors=True), _INFO))
rule("linalg_solve_triangular linalg_lu_solve", _solution(0, "B"))
rule("cholesky_solve lu_solve", _solution(1, 0))
rule("triangular_solve", several(_solution("A", 0), lambda call: typed(call.dtype, None)))
rule("linalg_tensorinv", tensor(lambda call: call.shape[call["ind"] :] + call.shape[: call["ind"]]))
