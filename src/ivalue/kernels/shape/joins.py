"""Joining tensors, and splitting them into views."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.shape.views import along, at_least, meshgrid
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require
from ivalue.kernels.support.memory import CONTIGUOUS, suggested_format
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import Call, Function, kernel, shaped_kernel
from ivalue.operators.promotion import INT64, promote_types
from ivalue.tensors.bridge import Array

Bounds = Iterable[int | None]


def _in_one_dtype(tensors: list[Array]) -> list[Array]:
    if not tensors:
        raise OperatorError("expected at least one tensor")
    dtype, is_mixed = tensors[0].dtype, False
    for tensor in tensors:
        if tensor.dtype is not dtype:
            dtype, is_mixed = promote_types(dtype, tensor.dtype), True
    return [cast(tensor, dtype) for tensor in tensors] if is_mixed else tensors


@kernel(*aten("cat concat concatenate"))
def cat(tensors: list[Array], dim: int) -> Array:
    tensors = _in_one_dtype(tensors)
    try:
        joined = np.concatenate(tensors, dim)
    except ValueError:
        # An empty vector may stand beside tensors of any shape.
        kept = [tensor for tensor in tensors if tensor.shape != (0,)]
        joined = np.concatenate(kept, dim) if kept else tensors[0].copy()
    # NumPy follows the layout of the inputs, and torch only where all are channels last.
    if joined.flags.c_contiguous or all(suggested_format(x) != CONTIGUOUS for x in tensors):
        return joined
    return joined.copy()


@shaped_kernel("aten::cat")
def _shaped_cat(tensors: list[Array], dim: int) -> Call | None:
    if any(x.dtype != tensors[0].dtype or not x.size for x in tensors):
        return None
    is_same = np.concatenate(tensors, dim).strides == cat(tensors, dim).strides
    return Call(np.concatenate, (tensors, dim)) if is_same else None


@kernel("aten::stack")
def stack(tensors: list[Array], dim: int) -> Array:
    new_dimension = along(dim, None)
    return np.ascontiguousarray(cat([tensor[new_dimension] for tensor in tensors], dim))


@shaped_kernel("aten::stack")
def _shaped_stack(tensors: list[Array], dim: int) -> Call | None:
    """Alike tensors stack along the first dimension as the rows of a nested list do."""
    is_alike = all(x.dtype == tensors[0].dtype and x.flags.c_contiguous for x in tensors)
    is_first = not wrap_dim(dim, stack(tensors, dim).ndim)
    return Call(np.array, (tensors,)) if is_alike and is_first else None


@kernel("aten::hstack")
def stack_horizontally(tensors: list[Array]) -> Array:
    lifted = [at_least(tensor, 1) for tensor in tensors]
    return cat(lifted, int(bool(lifted) and lifted[0].ndim > 1))


kernel(*aten("vstack row_stack"))(lambda tensors: cat([at_least(x, 2) for x in tensors], 0))
kernel("aten::dstack")(lambda tensors: cat([at_least(x, 3) for x in tensors], 2))
kernel("aten::column_stack")(
    lambda tensors: cat([x if x.ndim > 1 else x.reshape(x.size, 1) for x in tensors], 1)
)


@kernel("aten::block_diag")
def block_diag(tensors: list[Array]) -> Array:
    if not tensors:
        return np.zeros((1, 0), np.float32)
    require(all(tensor.ndim <= 2 for tensor in tensors), "expected at most 2 dimensions")
    blocks = [np.atleast_2d(tensor) for tensor in _in_one_dtype(tensors)]
    result = np.zeros(np.sum([block.shape for block in blocks], 0), blocks[0].dtype)
    corner = result
    for block in blocks:
        rows, columns = block.shape
        corner[:rows, :columns] = block
        corner = corner[rows:, columns:]
    return result


@kernel("aten::cartesian_prod")
def cartesian_product(tensors: list[Array]) -> Array:
    require(all(tensor.ndim == 1 for tensor in tensors), "expected vectors")
    if len(tensors) == 1:
        return tensors[0]
    return stack([grid.ravel() for grid in meshgrid(tensors)], 1)


def _splitting(names: str) -> Callable[[Function], Function]:
    """Register a kernel that cuts where a function of the length, and of its option, says."""

    def register(find_bounds: Function) -> Function:
        def plan(x: Array, option: Any, dim: int) -> list[Any]:
            bounds = find_bounds(_length(x, dim), option)
            before = (slice(None),) * (dim % x.ndim)
            return [(*before, slice(start, end)) for start, end in pairwise(bounds)]

        def shaped(x: Array, option: Any, dim: int) -> Call | None:
            is_known = not isinstance(option, np.ndarray)
            return Call(_pieces, (x, plan(x, option, dim))) if is_known else None

        def run(x: Array, option: Any, dim: int) -> list[Array]:
            return _pieces(x, plan(x, option, dim))

        return kernel(*aten(names), shaped=shaped)(run)

    return register


def _pieces(x: Array, indices: list[Any]) -> list[Array]:
    return [x[index] for index in indices]


def _length(x: Array, dim: int) -> int:
    if not x.ndim:
        raise OperatorError("cannot split a tensor without dimensions")
    size: int = x.shape[wrap_dim(dim, x.ndim)]
    return size


def _equal_bounds(length: int, size: int) -> Bounds:
    if size < 0 or (length and not size):
        raise OperatorError(f"cannot split {length} elements into pieces of {size}")
    return range(0, length + size, size) if length else (0, 0)


_splitting("split.Tensor unsafe_split.Tensor")(_equal_bounds)


@_splitting("split split.sizes split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(length: int, sizes: list[int]) -> Bounds:
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise OperatorError(f"cannot split {length} elements into pieces of {sizes}")
    return accumulate(sizes, initial=0)


@_splitting("chunk unsafe_chunk")
def chunk(length: int, count: int) -> Bounds:
    if count <= 0:
        raise OperatorError(f"expected a positive number of chunks, got {count}")
    return _equal_bounds(length, -(-length // count)) if length else [0] * (count + 1)


@_splitting("tensor_split.sections tensor_split.indices tensor_split.tensor_indices_or_sections")
def tensor_split(length: int, cuts: Any) -> Bounds:
    if isinstance(cuts, np.ndarray):
        require(cuts.dtype == INT64 and cuts.ndim <= 1, "expected an int64 number or vector")
        cuts = cuts.tolist()
    if not isinstance(cuts, int):
        return [0, *cuts, None]
    require(cuts > 0, f"expected a positive number of sections, got {cuts}")
    size, longer = divmod(length, cuts)
    return [at * size + min(at, longer) for at in range(cuts + 1)]


def _split_along(dim: int, least_rank: int) -> Function:
    def run(x: Array, cuts: Any) -> Any:
        require(x.ndim >= least_rank, f"expected at least {least_rank} dimensions, got {x.ndim}")
        axis = min(dim, x.ndim - 1)
        if isinstance(cuts, int) and (not cuts or x.shape[axis] % cuts):
            raise OperatorError(f"cannot split {x.shape[axis]} elements into {cuts} equal pieces")
        return tensor_split(x, cuts, axis)

    return run


kernel(*aten("hsplit.int hsplit.array"))(_split_along(1, 1))
kernel(*aten("vsplit.int vsplit.array"))(_split_along(0, 2))
kernel(*aten("dsplit.int dsplit.array"))(_split_along(2, 3))


@kernel("aten::unbind.int")
def unbind(x: Array, dim: int) -> list[Array]:
    return [x[along(dim, at)] for at in range(_length(x, dim))]
