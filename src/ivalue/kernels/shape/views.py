"""Operators whose result shares the memory of their input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.checks import require, require_kind
from ivalue.kernels.support.memory import LARGE, contiguous_copy
from ivalue.kernels.support.pointwise import aten
from ivalue.kernels.support.strides import element_strides, restrided, storage_bytes, storage_offset
from ivalue.operators.dims import wrap_dim, wrap_dims
from ivalue.operators.kernel_table import Call, Function, kernel, shaped_kernel, staged_kernel
from ivalue.operators.promotion import dtype_for, kind_of
from ivalue.tensors.bridge import Array
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.views import strided_view

_ALL = slice(None)
_MAX_RANK = 64


def along(dim: int, index: Any) -> tuple[Any, ...]:
    """Return the NumPy index that applies `index` to dimension `dim` and always gives an array."""
    if 0 <= dim < _MAX_RANK:
        return (_ALL,) * dim + (index, ...)
    if -_MAX_RANK <= dim < 0:
        return (..., index) + (_ALL,) * (-1 - dim)
    raise OperatorError(f"no tensor has a dimension {dim}")


@staged_kernel("aten::slice.Tensor")
def slice_along(dim: int, start: int | None, end: int | None, step: int) -> Function:
    if step <= 0:
        raise OperatorError(f"the step of a slice must be positive, got {step}")
    return itemgetter(along(dim, slice(start, end, step)))


@staged_kernel("aten::select.int")
def select(dim: int, index: int) -> Function:
    return itemgetter(along(dim, index))


@staged_kernel("aten::unsqueeze")
def unsqueeze(dim: int) -> Function:
    return itemgetter(along(dim, None))


@kernel("aten::narrow", "aten::narrow.Tensor")
def narrow(x: Array, dim: int, start: Any, length: int) -> Any:
    if type(start) is not int:
        require(not start.ndim and kind_of(start.dtype) == "i", "start must be a single integer")
        start = int(start)
    size = x.shape[dim]
    if not (-size <= start <= size and 0 <= length <= (-start if start < 0 else size - start)):
        raise OperatorError(f"{length} elements from {start} do not fit a dimension of size {size}")
    start += size if start < 0 else 0
    return x[along(dim, slice(start, start + length))]


def _reshaped(x: Array, shape: Sequence[int], copy: bool | None) -> Array:
    if shape and min(shape) < -1:  # NumPy would infer any negative size
        raise OperatorError(f"the shape {list(shape)} has a negative size")
    return x.reshape(shape, copy=copy)


@kernel("aten::reshape")
def reshape(x: Array, shape: Sequence[int]) -> Array:
    try:
        return _reshaped(x, shape, None if x.size < LARGE else False)
    except ValueError:
        return contiguous_copy(x).reshape(shape)


@kernel("aten::view", "aten::_unsafe_view")
def view(x: Array, shape: Sequence[int]) -> Array:
    try:
        return _reshaped(x, shape, False)
    except ValueError as error:
        raise OperatorError(
            f"cannot view the shape {list(x.shape)} with strides {element_strides(x)} as "
            f"{list(shape)}: {error}"
        ) from None


kernel("aten::view_as")(lambda x, other: view(x, other.shape))
kernel("aten::reshape_as")(lambda x, other: reshape(x, other.shape))
kernel("aten::_reshape_from_tensor")(lambda x, shape: reshape(x, shape.tolist()))
kernel("aten::_reshape_copy")(lambda x, shape: reshape(x.copy(), shape))
kernel("aten::ravel")(lambda x: x.ravel())
kernel(*aten("alias detach"), "prim::data", "aten::data")(
    lambda x: x if type(x) is SparseTensor else x[...]
)
kernel(*aten("lift lift_fresh resolve_conj resolve_neg"))(lambda x: x)


@kernel("aten::positive")
def positive(x: Array) -> Array:
    require_kind(x.dtype, "ifc")
    return x


@kernel("aten::flatten.using_ints")
def flatten(x: Array, first: int, last: int) -> Array:
    shape = x.shape
    first, last = wrap_dim(first, len(shape)), wrap_dim(last, len(shape)) + 1
    if first >= last:
        raise OperatorError("start_dim cannot come after end_dim")
    return reshape(x, (*shape[:first], math.prod(shape[first:last]), *shape[last:]))


@kernel("aten::unflatten.int")
def unflatten(x: Array, dim: int, sizes: list[int]) -> Array:
    dim = wrap_dim(dim, x.ndim)
    require(sizes, "sizes must not be empty")
    # The dimension is divided by itself, because the others may be empty.
    parts = reshape(np.empty(x.shape[dim], "V0"), sizes).shape
    return x.reshape((*x.shape[:dim], *parts, *x.shape[dim + 1 :]))


kernel("aten::squeeze")(lambda x: x.squeeze()[...])


@kernel("aten::squeeze.dim")
def squeeze(x: Array, dim: int) -> Array:
    if not x.ndim:
        wrap_dim(dim, 0)
    elif x.shape[wrap_dim(dim, x.ndim)] == 1:
        return x.squeeze(dim)
    return x[...]


@kernel("aten::squeeze.dims")
def squeeze_several(x: Array, dims: list[int]) -> Array:
    axes = [dim for dim in wrap_dims(dims, x.ndim) if x.ndim and x.shape[dim] == 1]
    return x.squeeze(tuple(axes))[...]


@kernel("aten::permute")
def permute(x: Array, dims: list[int]) -> Array:
    return x.transpose(dims)


@kernel(*aten("transpose.int swapaxes swapdims"))
def transpose(x: Any, first: int, second: int) -> Any:
    if type(x) is SparseTensor:
        from ivalue.kernels.shape.sparse import transposed

        return transposed(x, first, second)
    if x.ndim:
        return x.swapaxes(first, second)
    wrap_dim(first, 0), wrap_dim(second, 0)
    return x[...]


@kernel("aten::t")
def transpose_matrix(x: Any) -> Any:
    if len(x.shape) > 2:
        raise OperatorError(f"expected at most 2 dimensions, got {len(x.shape)}")
    return transpose(x, 0, -1) if type(x) is SparseTensor else x.T


@kernel("aten::mT", "aten::mT.a")
def transpose_matrices(x: Array) -> Array:
    return x.mT if x.ndim else x[...]


kernel("aten::numpy_T", "aten::numpy_T.a")(lambda x: x.T)


@kernel(*aten("movedim.int movedim.intlist moveaxis.int moveaxis.intlist"))
def move_dims(x: Array, source: Any, destination: Any) -> Array:
    return (
        np.moveaxis(x, source, destination)
        if x.ndim
        else np.moveaxis(x[None], source, destination)[0, ...]
    )


@kernel("aten::expand")
def expand(x: Array, sizes: Sequence[int], implicit: bool = False) -> Array:
    added = len(sizes) - x.ndim
    shape, strides = list(sizes), [0] * len(sizes)
    fits = added >= 0 and min(sizes[:added], default=0) >= 0
    for at, (size, step) in enumerate(zip(x.shape, x.strides, strict=True) if fits else (), added):
        if shape[at] in (size, -1):
            shape[at], strides[at] = size, step
        elif size != 1 or shape[at] < 0:
            fits = False
    if not fits:
        raise OperatorError(f"cannot expand the shape {list(x.shape)} to {list(sizes)}")
    return restrided(x, shape, strides)


kernel("aten::broadcast_to")(expand)
expand_as = kernel("aten::expand_as")(lambda x, other: expand(x, other.shape))


@kernel("aten::broadcast_tensors")
def broadcast(tensors: list[Array]) -> list[Array]:
    shape = np.broadcast_shapes(*[tensor.shape for tensor in tensors])
    return [expand(tensor, shape) for tensor in tensors]


@kernel("aten::meshgrid", "aten::meshgrid.indexing")
def meshgrid(tensors: list[Array], indexing: str = "ij") -> list[Array]:
    require(indexing in ("ij", "xy"), f"expected indexing 'ij' or 'xy', got {indexing!r}")
    require(tensors, "expected at least one tensor")
    for tensor in tensors:
        require(tensor.ndim <= 1, f"expected vectors, got {tensor.ndim} dimensions")
        require(tensor.dtype == tensors[0].dtype, "expected tensors of one dtype")
    places = list(range(len(tensors)))
    if indexing == "xy":
        places[:2] = places[1::-1]
    return broadcast(
        [
            tensor.reshape(tensor.size, *[1] * (len(tensors) - 1 - place))
            for tensor, place in zip(tensors, places, strict=True)
        ]
    )


def at_least(x: Array, rank: int) -> Any:
    return x if x.ndim >= rank else getattr(np, f"atleast_{rank}d")(x)


def _register_at_least(rank: int) -> None:
    kernel(f"aten::atleast_{rank}d")(lambda x: at_least(x, rank))
    kernel(f"aten::atleast_{rank}d.Sequence")(lambda xs: [at_least(x, rank) for x in xs])


for _rank in (1, 2, 3):
    _register_at_least(_rank)


@kernel("aten::diagonal", "aten::linalg_diagonal")
def diagonal(x: Array, offset: int, first: int, second: int) -> Array:
    offset = max(-(2**31) + 1, min(offset, 2**31 - 1))
    result = x.diagonal(offset, first, second)
    # NumPy's own diagonal is read-only.
    return restrided(result, result.shape, result.strides, writeable=x.flags.writeable)


@kernel("aten::unfold")
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    dim = wrap_dim(dim, x.ndim)
    length = x.shape[dim] if x.ndim else 1
    if not 0 <= size <= length or step <= 0:
        raise OperatorError(f"cannot cut windows of {size}, {step} apart, from {length} elements")
    if not x.ndim:
        return x[None][:size]
    shape, strides = [*x.shape, size], [*x.strides, x.strides[dim]]
    shape[dim] = (length - size) // step + 1
    strides[dim] *= min(step, length)
    return restrided(x, shape, strides)


def _replay_layout(name: str, run: Function) -> None:
    """These views start where their input does, so a shape and strides say it all."""

    @shaped_kernel(name)
    def shaped(x: Array, *options: Any) -> Call | None:
        if not (x.flags.forc and x.size):  # NumPy checks that a view fits only into one block
            return None
        result = run(x, *options)
        return Call(np.ndarray, (result.shape, x.dtype, x, 0, result.strides))


_replay_layout("aten::expand", expand)
_replay_layout("aten::expand_as", expand_as)
_replay_layout("aten::unfold", unfold)


@kernel("aten::as_strided")
def as_strided(x: Array, shape: list[int], strides: list[int], offset: int | None = None) -> Array:
    if any(step < 0 and size > 1 for size, step in zip(x.shape, x.strides, strict=True)):
        raise OperatorError("a reversed array lies in memory as no tensor does; copy it first")
    start = storage_offset(x) if offset is None else offset
    try:
        return strided_view(storage_bytes(x), x.dtype, start, shape, strides)
    except ValueError as error:
        raise OperatorError(str(error)) from None


kernel("aten::_reshape_alias")(as_strided)


@kernel("aten::view.dtype")
def reinterpret(x: Array, code: int) -> Array:
    return x.view(dtype_for(code))
