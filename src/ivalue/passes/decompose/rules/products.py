"""Products of matrices and contractions, all by `matmul`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from itertools import combinations
from math import prod
from typing import NamedTuple

from ivalue.errors import OperatorError
from ivalue.operators.dims import wrap_dims
from ivalue.passes.builder.handles import Number, Tensor, emit_tensor, size_product
from ivalue.passes.decompose.operands import (
    cast,
    dim_of,
    is_exact,
    number_of,
    promoted,
    require_sizes,
    stack,
    widened,
)
from ivalue.passes.decompose.rules.shapes import made_by
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, UndecidedError, broadcast

Label = str | int
"""A letter of an equation, or a dimension of its ellipsis counted from the end."""
_USUAL_SIZE = 1000
"""What a symbolic size counts as when products are put in order."""


@normal_form("matmul")
@decomposition("mm bmm mv dot linalg_matmul")
def matmul(x: Tensor, y: Tensor) -> Tensor:
    if y.rank == 1:
        return matmul(x, y[:, None]).squeeze([-1])
    if x.rank == 1:
        return matmul(x[None], y).squeeze([-2])
    return emit_tensor("matmul.", x, y)


def _blend(x: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    """With a `beta` of 0, not even the NaNs of `x` count."""
    product = product * cast(alpha, product.dtype)
    return product if number_of(beta) == 0 else product + x * cast(beta, x.dtype)


@decomposition("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = matmul(x, weight.t())
    return product if bias is None else product + bias


@decomposition("bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = einsum("...i,oij,...j->...o", [x, weight, y])
    return product if bias is None else product + bias


@decomposition("_trilinear")
def trilinear(x: Tensor, y: Tensor, z: Tensor, *dims: list[int]) -> Tensor:
    """Each factor lacks some dimensions of the product, and the result lacks the summed ones."""
    rank = x.rank + len(dims[0])
    labels: list[list[Label]] = [
        [dim for dim in range(rank) if dim not in wrap_dims(absent, rank)] for absent in dims[:4]
    ]
    return contract(list(zip((x, y, z), labels[:3], strict=True)), labels[3])


decomposition("addmm addmv baddbmm")(lambda x, a, b, *scales: _blend(x, matmul(a, b), *scales))
decomposition("addbmm")(lambda x, a, b, *scales: _blend(x, a.tensordot(b, [0, 2], [0, 1]), *scales))
decomposition("addr")(lambda x, a, b, *scales: _blend(x, a.outer(b), *scales))
decomposition("outer ger")(lambda x, y: x[:, None] * y)
decomposition("vdot")(lambda x, y: matmul(x.conj(), y))
decomposition("linalg_vecdot")(lambda x, y, dim: (x.conj() * y).sum([dim], dtype=x.dtype))
decomposition("linalg_multi_dot chain_matmul")(lambda tensors: reduce(matmul, tensors))
decomposition("inner")(lambda x, y: x.tensordot(y, [-1], [-1]) if x.rank and y.rank else x * y)


@decomposition("kron")
def kron(x: Tensor, y: Tensor) -> Tensor:
    rank = max(x.rank, y.rank)
    first, second = ([*[1] * (rank - it.rank), *it.shape] for it in (x, y))
    left = x.reshape([size for it in first for size in (it, 1)])
    right = y.reshape([size for it in second for size in (1, it)])
    return (left * right).reshape([m * n for m, n in zip(first, second, strict=True)])


@decomposition("linalg_cross")
@widened
def linalg_cross(x: Tensor, y: Tensor, dim: int) -> Tensor:
    a, b = ([it.select(dim, at) for at in range(3)] for it in (x, y))
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], dim_of(x, dim))


@decomposition("cross")
def cross(x: Tensor, y: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        if 3 not in x.shape:
            raise UndecidedError("which size is 3")
        dim = x.shape.index(3)
        for size in x.shape[:dim]:
            require_sizes("ne", size, 3, "cross met a size of 3 that was taken to be another")
    return x.linalg_cross(y, dim=dim)


class Labelled(NamedTuple):
    """A tensor with a different label for each dimension."""

    tensor: Tensor
    labels: list[Label]

    def size(self, label: Label) -> Size:
        return self.tensor.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, labels: list[Label]) -> Tensor:
        """Return the tensor with these dimensions, of which those that it lacks have size 1."""
        order = [self.labels.index(it) for it in labels if it in self.labels]
        return self.tensor.permute(order).reshape(list(map(self.size, labels)))

    def keeping(self, wanted: list[Label]) -> Labelled:
        """Sum over the other dimensions."""
        dims = [dim for dim, it in enumerate(self.labels) if it not in wanted]
        summed = self.tensor.sum(dims, dtype=self.tensor.dtype) if dims else self.tensor
        return Labelled(summed, [it for it in self.labels if it in wanted])


def _labelled(x: Tensor, labels: list[Label]) -> Labelled:
    """Take the diagonals that repeated labels ask for, and drop what only broadcasts."""
    for label in dict.fromkeys(labels):
        while len(dims := [dim for dim, it in enumerate(labels) if it == label][:2]) > 1:
            x = x.diagonal(0, *dims)
            labels = [*(it for dim, it in enumerate(labels) if dim not in dims), label]
    if earlier := made_by(x, "aten::permute"):  # so that labels are in the order of memory
        x, labels = earlier[0], [labels[earlier[1].index(dim)] for dim in range(x.rank)]
    kept = [dim for dim, size in enumerate(x.shape) if size != 1]
    return Labelled(x.reshape([x.shape[dim] for dim in kept]), [labels[dim] for dim in kept])


def _usual_count(sizes: Iterable[Size]) -> int:
    return prod(it if isinstance(it, int) else _USUAL_SIZE for it in sizes)


def _contracted(x: Labelled, y: Labelled, wanted: list[Label]) -> Labelled:
    x, y = x.keeping(wanted + y.labels), y.keeping(wanted + x.labels)
    summed = [it for it in x.labels if it not in wanted]
    if not summed:
        labels = [it for it in wanted if it in x.labels + y.labels]
        return Labelled(x.arranged(labels) * y.arranged(labels), labels)
    # The larger factor decides the order, so that it need not be transposed.
    large = max(x, y, key=lambda it: _usual_count(map(it.size, it.labels)))
    summed = [it for it in large.labels if it in summed]
    batch = [it for it in large.labels if it in x.labels and it in y.labels and it in wanted]
    if (large is x) != (large.labels[-1] in summed) and batch:
        x, y = y, x
    rows, columns = ([it for it in a.labels if it not in b.labels] for a, b in ((x, y), (y, x)))
    inner = [broadcast(x.size(it), y.size(it)) for it in summed]

    def as_matrices(part: Labelled, own: list[Label], is_left: bool) -> Tensor:
        lead, sizes = list(map(part.size, batch)), list(map(part.size, own))
        groups = (sizes, inner) if is_left else (inner, sizes)
        tensor = part.arranged(batch + (own + summed if is_left else summed + own))
        return tensor.expand(lead + groups[0] + groups[1]).reshape(
            [*lead, *map(size_product, groups)]
        )

    product = matmul(as_matrices(x, rows, True), as_matrices(y, columns, False))
    shape = [*product.shape[:-2], *map(x.size, rows), *map(y.size, columns)]
    return Labelled(product.reshape(shape), batch + rows + columns)


def contract(operands: list[tuple[Tensor, list[Label]]], output: list[Label]) -> Tensor:
    """Multiply, and sum over the labels that are not in `output`. Cheap pairs go first."""
    parts = [_labelled(*it) for it in operands]

    def wanted_after(*pair: int) -> list[Label]:
        others = [it for at, part in enumerate(parts) if at not in pair for it in part.labels]
        return list(dict.fromkeys(output + others))

    def cost(pair: tuple[int, int]) -> int:
        sizes = {it: parts[at].size(it) for at in pair for it in parts[at].labels}
        return _usual_count(sizes.values())

    while len(parts) > 1:
        first, second = min(combinations(range(len(parts)), 2), key=cost)
        parts[first] = _contracted(parts[first], parts[second], wanted_after(first, second))
        del parts[second]
    return parts[0].keeping(output).arranged(output)


def parse_equation(equation: str, ranks: list[int]) -> tuple[list[list[Label]], list[Label]]:
    """Return the labels of each operand, and those of the result."""

    def labels(term: str, rank: int) -> list[Label]:
        before, dots, after = term.partition("...")
        covered = range(len(before + after) - rank, 0) if dots else ()
        return [*before, *covered, *after]

    terms, arrow, result = equation.replace(" ", "").partition("->")
    inputs = [labels(*it) for it in zip(terms.split(","), ranks, strict=True)]
    if list(map(len, inputs)) != ranks:
        raise OperatorError("the equation does not fit the ranks of the operands")
    covered = len({it for term in inputs for it in term if isinstance(it, int)})
    if not arrow:
        result = "..." + "".join(
            sorted(it for it in terms if it.isalpha() and terms.count(it) == 1)
        )
    return inputs, labels(result, len(result.replace("...", "")) + covered)


@decomposition("einsum")
def einsum(equation: str, tensors: list[Tensor], *_: object) -> Tensor:
    inputs, output = parse_equation(equation, [it.rank for it in tensors])
    summed = [it for term in inputs for it in set(term) if it not in output]
    if summed and len(set(summed)) == len(summed):  # plain sums, which widen integers
        tensors = [cast(it, DType.int64) if is_exact(it) else it for it in tensors]
    return contract(list(zip(promoted(*tensors), inputs, strict=True)), output)


@decomposition("tensordot")
def tensordot(x: Tensor, y: Tensor, x_dims: list[int], y_dims: list[int]) -> Tensor:
    shared = dict(zip(wrap_dims(y_dims, y.rank), wrap_dims(x_dims, x.rank), strict=True))
    left: list[Label] = list(range(x.rank))
    right: list[Label] = [shared.get(dim, x.rank + dim) for dim in range(y.rank)]
    return contract(
        [(x, left), (y, right)], [it for it in left + right if it not in shared.values()]
    )
