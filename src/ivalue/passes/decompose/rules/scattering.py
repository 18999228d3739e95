"""Operators that give a tensor with some of its elements replaced or combined with others."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from ivalue.passes.builder.handles import (
    Number,
    Operand,
    Tensor,
    call,
    emit_tensor,
    tensor_op,
)
from ivalue.passes.decompose.operands import (
    along,
    arange,
    broadcast_shape,
    cast,
    cat,
    dim_of,
    full,
    is_exact,
    replaced,
    where,
)
from ivalue.passes.decompose.rules.indexing import Subscript, is_mask, vector_behind
from ivalue.passes.decompose.rules.shapes import diagonal_positions
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, UndecidedError, is_nonnegative

INT64 = DType.int64
_REDUCTIONS = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}


@normal_form("index_put")
@decomposition("_unsafe_index_put")
def index_put(x: Tensor, given: list[Tensor | None], values: Tensor, accumulates: bool) -> Tensor:
    values, present = cast(values, x.dtype), [it for it in given if it is not None]
    if len(present) == 1 and is_mask(mask := present[0]):
        rest = x.rank - mask.rank - given.index(mask)
        if all(it == 1 for it in values.shape[: max(values.rank - rest, 0)]):
            values = values.reshape(values.shape[max(values.rank - rest, 0) :])
            chosen = cast(mask, DType.bool)[(..., *[None] * rest)]
            return where(chosen, x + values if accumulates else values, x)
    subscript = Subscript.of(x, given)
    front, count = subscript.to_front(), len(subscript.dims)
    others = front.shape[count:]
    shape = [*others[: subscript.place], *subscript.index_shape, *others[subscript.place :]]
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    values = values.movedim(*subscript.moves()[::-1])
    result = emit_tensor("index_put.", front, subscript.indices, values, bool(accumulates))
    return result.movedim(list(range(count)), subscript.dims).reshape(x.shape)


def _put_along(
    x: Tensor, dim: int, positions: Tensor, values: Tensor, adds: bool = False
) -> Tensor:
    if not x.rank:
        return _put_along(x[None], 0, positions, values, adds)[0]
    return index_put(x, [*[None] * dim_of(x, dim), positions.ravel()], values, adds)


@normal_form("index_add")
def index_add(x: Tensor, dim: int, positions: Tensor, source: Tensor, alpha: Number) -> Tensor:
    if not x.rank:
        return index_add(x[None], 0, positions, source.ravel(), alpha)[0]
    positions, source = cast(positions, INT64).ravel(), source * cast(alpha, x.dtype)
    return emit_tensor("index_add.", x, dim_of(x, dim), positions, source.atleast_1d())


decomposition("index_add")(lambda x, dim, at, source, _: _put_along(x, dim, at, source, True))
decomposition("index_copy")(_put_along)
decomposition("put")(
    lambda x, at, source, adds: _put_along(x.ravel(), 0, at, source.ravel(), adds).reshape(x.shape)
)


@decomposition("index_fill")
def index_fill(x: Tensor, dim: int, at: Tensor, value: Operand) -> Tensor:
    value = cast(value, x.dtype)
    if value.constant is not None:
        return _put_along(x, dim, at, value)
    # By a mask, so that a repeated index counts once in the gradient of the value.
    is_filled = _put_along(full(x.shape, False, DType.bool), dim, at, cast(True, DType.bool))
    return where(is_filled, value, x)


@decomposition("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = broadcast_shape(x.shape, mask.shape)
    positions = mask.expand(shape).ravel().nonzero()[:, 0]
    taken = source.ravel()[: positions.shape[0]].reshape(positions.shape)
    return _put_along(x.expand(shape).ravel(), 0, positions, taken).reshape(shape)


@normal_form("slice_scatter")
def slice_scatter(
    x: Tensor, source: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    part = x.slice(dim, start, end, step)
    source = cast(source, x.dtype)
    if part is x:
        return source.reshape(x.shape)
    return emit_tensor("slice_scatter.", x, source, dim_of(x, dim), start, end, step)


@decomposition("slice_scatter")
def with_slice(
    x: Tensor, source: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    if step != 1:
        return _put_along(x, dim, arange(x.shape[dim]).slice(0, start, end, step), source)
    before = x.slice(dim, 0, 0 if start is None else start)
    after = x.slice(dim, before.shape[dim] + source.shape[dim], None)
    return cat([before, source, after], dim).reshape(x.shape)


@decomposition("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    dim = dim_of(x, dim)
    if not isinstance(index, int) and not is_nonnegative(index):
        return _put_along(x, dim, cast(index, INT64), source.unsqueeze(dim))
    start = index if is_nonnegative(index) else index + x.shape[dim]
    return slice_scatter(x, source.unsqueeze(dim), dim, start, start + 1, 1)


@decomposition("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = x.movedim([first, second], [0, 1])
    positions = diagonal_positions(x.shape[0], x.shape[1], offset)
    return index_put(x, [*positions], source.movedim(-1, 0), False).movedim([0, 1], [first, second])


def _source_for(positions: Tensor, source: Operand, dtype: DType) -> Tensor:
    """Return the elements of `source` that a scatter reads."""
    if not isinstance(source, Tensor) or not source.rank:
        return full(positions.shape, source, dtype)
    return source[tuple(map(slice, positions.shape))].reshape(positions.shape)


def _scatter(x: Tensor, dim: int, positions: Tensor, source: Operand, how: str | None) -> Tensor:
    if 0 in positions.shape:
        return x
    if not x.rank or not positions.rank:
        return _scatter(x.ravel(), 0, positions.ravel(), source, how).reshape(x.shape)
    dim, source = dim_of(x, dim), _source_for(positions, source, x.dtype)
    if how == "sum" and (vector := vector_behind(positions, dim, x.shape)) is not None:
        return index_add(x, dim, vector, source, 1)
    if how is None:
        return emit_tensor("scatter.src", x, dim, cast(positions, INT64), source)
    return emit_tensor("scatter_reduce.two", x, dim, cast(positions, INT64), source, how)


def _neutral(how: str, dtype: DType) -> Number:
    if how not in ("amax", "amin"):
        return int(how == "prod")
    if dtype.category == "int":
        return int(getattr(np.iinfo(dtype.numpy), "min" if how == "amax" else "max"))
    return how == "amin" if dtype is DType.bool else -math.inf if how == "amax" else math.inf


@normal_form("scatter_reduce.two")
def scatter_reduce(
    x: Tensor, dim: int, positions: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor:
    how = _REDUCTIONS.get(how, how)
    if not include_self:
        x = _scatter(x, dim, positions, _neutral(how, x.dtype), None)
    if how != "mean":
        return _scatter(x, dim, positions, source, how)
    total = _scatter(x, dim, positions, source, "sum")
    count = _scatter(x.full_like(int(include_self)), dim, positions, 1, "sum").clamp_min(1)
    return total // count if is_exact(x) else total / count


normal_form("scatter.src")(decomposition("scatter.value")(partial(_scatter, how=None)))
decomposition("scatter")(lambda x, dim, at, it, how: _scatter(x, dim, at, it, _REDUCTIONS[how]))
decomposition("scatter_add")(lambda x, dim, at, source: _scatter(x, dim, at, source, "sum"))


@decomposition("index_reduce")
def index_reduce(
    x: Tensor, dim: int, positions: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor:
    if x.rank:
        positions = along(positions.ravel(), dim_of(x, dim), x.rank).expand(source.shape)
    return scatter_reduce(x, dim, positions, source, how, include_self)


@decomposition("segment_reduce")
def segment_reduce(
    x: Tensor,
    how: str,
    lengths: Tensor | None,
    _: object,
    offsets: Tensor | None,
    dim: int,
    unsafe: bool,
    initial: Number | None,
) -> Tensor:
    dim, how = dim_of(x, dim), _REDUCTIONS.get(how, how)
    if dim:
        raise UndecidedError("segments that differ from row to row")
    if offsets is not None:
        lengths = offsets.diff()
        x = x[call("Int.Tensor", offsets[0]) :]
    assert lengths is not None
    positions = tensor_op("repeat_interleave.Tensor", lengths)
    x = x[: positions.shape[0]].reshape(replaced(x.shape, 0, positions.shape[0]))
    start = _neutral(how, x.dtype) if initial is None else initial
    empty = full(replaced(x.shape, 0, lengths.shape[0]), start, x.dtype)
    total = index_reduce(empty, 0, positions, x, "sum" if how == "mean" else how, True)
    counts = along(lengths if initial is None else lengths.clamp_min(1), 0, x.rank)
    return total / cast(counts, x.dtype) if how == "mean" else total


@decomposition("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    positions: Tensor,
    offsets: Tensor,
    scales_gradient: bool,
    mode: int,
    is_sparse: bool,
    factors: Tensor | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """The last three results serve torch's own backward pass, and are left empty."""
    count = positions.shape[0]
    bag_count = offsets.shape[0] - int(has_last_offset)
    starts = full([count + 1], 0, INT64).index_add(0, offsets, full(offsets.shape, 1, INT64))
    # What is padding, or lies behind the last offset, goes to one more bag, which is dropped.
    bags = (starts[:count].cumsum(0) - 1).reshape([count])
    if padding is not None and not (isinstance(padding, int) and padding < 0):
        bags = where(positions.eq(padding), bag_count, bags)
    rows = weight.embedding(positions, -1, scales_gradient)
    rows = rows if factors is None else rows * factors[:, None]
    empty = full([bag_count + 1, weight.shape[1]], 0, weight.dtype)
    result = index_reduce(empty, 0, bags, rows, ("sum", "mean", "amax")[mode], mode == 0)
    return result[:bag_count], *[full([0], 0, offsets.dtype)] * 3


@decomposition("embedding_bag.padding_idx")
def padded_embedding_bag(weight: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """Only here does a negative padding count from the end. Elsewhere it stands for none."""
    *rest, padding = options
    is_from_end = isinstance(padding, int) and padding < 0
    rest.append(padding + weight.shape[0] if is_from_end else padding)
    return embedding_bag(weight, *rest)
