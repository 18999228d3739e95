"""Einstein summation, tensor contraction and covariance."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from math import prod
from string import ascii_letters
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast, in_opmath, promoted, widen
from ivalue.kernels.support.checks import (
    require,
    require_kind,
    require_same_dtype,
    require_shape,
)
from ivalue.operators.dims import wrap_dims
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT64, floating, kind_of, result_type
from ivalue.tensors.bridge import Array

_WORTH_PLANNING = 1 << 18
_TWO_TERMS = re.compile("([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)")


def _sum_dropped_ellipsis(equation: str, operands: list[Array]) -> Any:
    """Torch sums over an ellipsis that the output leaves out; NumPy refuses to."""
    inputs, arrow, output = equation.partition("->")
    drops = bool(arrow) and "..." in inputs and "..." not in output
    is_large = len(operands) > 1 and prod(x.size for x in operands) > _WORTH_PLANNING
    result = np.einsum(
        f"{inputs}->...{output}" if drops else equation, *operands, optimize=is_large
    )
    extra = tuple(range(np.ndim(result) - len(output))) if drops else ()
    return result.sum(extra, result.dtype) if extra else result


@lru_cache(maxsize=128)
def _as_matmul(equation: str, *shapes: tuple[int, ...]) -> Callable[[Array, Array], Array] | None:
    """Plan the usual contraction of two tensors once. NumPy would plan it at every call."""
    if not (match := _TWO_TERMS.fullmatch(equation)):
        return None
    first, second, output = match.groups()
    if (len(first), len(second)) != tuple(map(len, shapes)):
        return None
    sizes = dict(zip(first + second, chain(*shapes), strict=True))
    batch = [c for c in output if c in first and c in second]
    rows, columns = ([c for c in output if c in x and c not in batch] for x in (first, second))
    summed = [c for c in first if c in second and c not in output]
    orders = batch + rows + summed, batch + summed + columns, batch + rows + columns
    is_plain = all(
        sorted(order) == sorted(term) == sorted(set(term))
        for order, term in zip(orders, (first, second, output), strict=True)
    )
    if not (is_plain and summed and rows + columns and tuple(map(sizes.get, first)) == shapes[0]):
        return None
    lead = [sizes[c] for c in batch]
    height, depth, width = (prod(sizes[c] for c in part) for part in (rows, summed, columns))
    left, right = list(map(first.index, orders[0])), list(map(second.index, orders[1]))
    shape, last = [sizes[c] for c in orders[2]], list(map(orders[2].index, output))

    def contract(one: Array, other: Array) -> Array:
        one, other = one.transpose(left), other.transpose(right)
        product: Array = one.reshape(*lead, height, depth) @ other.reshape(*lead, depth, width)
        return product.reshape(shape).transpose(last)

    return contract


def _sums_alone(equation: str) -> bool:
    """Whether a dimension is summed within one operand, and not by a product of two."""
    inputs, arrow, output = equation.partition("->")
    terms = inputs.split(",")
    dropped = (
        set(inputs) - set(output)
        if arrow
        else {c for c in inputs if c != "." and inputs.count(c) > 1}
    )
    return any(sum(letter in term for term in terms) == 1 for letter in dropped - {","})


@kernel("aten::einsum")
def einsum(equation: str, operands: list[Array], _path: Sequence[int] | None = None) -> Array:
    require(operands, "expected at least one operand")
    if len({x.dtype for x in operands}) > 1:
        inputs, arrow, output = equation.partition("->")
        letters = [letter for letter in inputs if letter in ascii_letters]
        shared = {letter for letter in letters if letters.count(letter) > 1}
        if shared - set(output if arrow else ""):  # a contraction is a matrix product in torch
            require_same_dtype(*operands)
        operands = promoted(*operands)
    equation, dtype = equation.replace(" ", ""), operands[0].dtype
    if kind_of(dtype) in "bi" and _sums_alone(equation):
        dtype = INT64  # as torch's sum does
    if len(operands) == 2 and (contract := _as_matmul(equation, *[x.shape for x in operands])):
        return cast(contract(*map(widen, operands)), dtype)
    return cast(_sum_dropped_ellipsis(equation, [widen(cast(x, dtype)) for x in operands]), dtype)


@kernel("aten::tensordot")
@in_opmath
def tensordot(
    first: Array, second: Array, first_dims: Sequence[int], second_dims: Sequence[int]
) -> Array:
    require_same_dtype(first, second)
    require_kind(first.dtype, "ifc")
    require(len(first_dims) == len(second_dims), "the lists of dimensions differ in length")
    axes = wrap_dims(first_dims, first.ndim), wrap_dims(second_dims, second.ndim)
    for one, other in zip(*axes, strict=True):
        if first.shape[one] == 1:
            second = second.sum(other, second.dtype, keepdims=True)
        elif second.shape[other] == 1:
            first = first.sum(one, first.dtype, keepdims=True)
    return np.tensordot(first, second, axes)


@kernel("aten::inner")
def inner(first: Array, second: Array) -> Array:
    if not first.ndim or not second.ndim:
        return np.asarray(np.multiply(*promoted(first, second)))
    if first.shape[-1] != second.shape[-1]:
        raise OperatorError(f"the last sizes differ: {first.shape[-1]} and {second.shape[-1]}")
    return tensordot(first, second, [-1], [-1])


@kernel("aten::cov")
def covariance(x: Array, correction: int, counts: Array | None, importances: Array | None) -> Array:
    require(x.ndim <= 2, f"expected at most 2 dimensions, got {x.ndim}")
    require_kind(x.dtype, "ifc")
    dtype = floating(x.dtype) if importances is None else result_type(np.atleast_1d(x), importances)
    rows = widen(cast(np.atleast_2d(x), floating(dtype)))
    weights = np.ones(rows.shape[1], rows.real.dtype)
    for given, kinds in (counts, "i"), (importances, "f"):
        if given is not None:
            require_kind(given.dtype, kinds)
            require_shape(np.atleast_1d(given), "weights", weights.shape)
            require((given >= 0).all(), "the weights must not be negative")
            weights *= widen(given)
    total = weights.sum()
    require(total or not weights.size, "the weights add up to zero")
    lost = 1 if importances is None else (weights * widen(importances)).sum() / total
    centred = rows - (rows * weights).sum(1, keepdims=True) / total
    result = centred @ (centred * weights).T.conj() / max(total - correction * lost, 0)
    return cast(result.squeeze(), dtype)


@kernel("aten::corrcoef")
def correlation_coefficients(x: Array) -> Array:
    matrix = covariance(x, 1, None, None)
    deviations = np.sqrt(np.diagonal(widen(np.atleast_2d(matrix))).real)
    result = widen(matrix) / deviations[:, None] / deviations
    parts = result.view(deviations.dtype)
    parts.clip(-1, 1, parts)
    return cast(result.reshape(matrix.shape), matrix.dtype)


@kernel("aten::_trilinear")
@in_opmath
def trilinear(first: Array, second: Array, third: Array, *axes: Any) -> Array:
    *absent, summed, _unrolled = axes
    rank = first.ndim + len(absent[0])
    operands: list[Any] = []
    require_same_dtype(first, second, third)

    def others(dims: Sequence[int]) -> list[int]:
        return [axis for axis in range(rank) if axis not in wrap_dims(dims, rank)]

    for tensor, dims in zip((first, second, third), absent, strict=True):
        operands += [tensor, others(dims)]
    return np.array(np.einsum(*operands, others(summed), optimize=True), order="C")
