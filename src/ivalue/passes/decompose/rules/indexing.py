"""Operators that read elements at positions which tensors give, or that find such positions."""

from __future__ import annotations

from typing import NamedTuple

from ivalue.passes.builder.handles import (
    Operand,
    Shape,
    Tensor,
    call,
    emit_tensor,
    size_product,
    tensor_op,
)
from ivalue.passes.decompose.operands import (
    arange,
    broadcast_shape,
    cast,
    cat,
    dim_of,
    full,
    replaced,
)
from ivalue.passes.decompose.rules.linalg import for_each
from ivalue.passes.decompose.rules.shapes import made_by
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, maximum

INT64 = DType.int64


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (DType.bool, DType.uint8)


class Subscript(NamedTuple):
    """The indices of advanced indexing, as int64 tensors with the dimensions that they address."""

    x: Tensor
    dims: list[int]
    indices: list[Tensor]

    @classmethod
    def of(cls, x: Tensor, given: list[Tensor | None]) -> Subscript:
        slots: list[Tensor | None] = []
        for index in given:
            if index is None or not is_mask(index):
                slots.append(None if index is None else cast(index, INT64))
                continue
            if not index.rank:
                x, index = x.unsqueeze(len(slots)), index[None]
            slots += call("unbind.int", index.nonzero(), 1)
        dims = [dim for dim, it in enumerate(slots) if it is not None]
        return cls(x, dims, [it for it in slots if it is not None])

    @property
    def index_shape(self) -> Shape:
        return broadcast_shape(*[it.shape for it in self.indices])

    @property
    def place(self) -> int:
        """Where the dimensions of the indices stand in the result."""
        return self.dims[0] if self.dims[-1] - self.dims[0] < len(self.dims) else 0

    def to_front(self) -> Tensor:
        return self.x.movedim(self.dims, list(range(len(self.dims))))

    def moves(self) -> tuple[list[int], list[int]]:
        """Return the dimensions of the indices at the front, and in their place."""
        count = len(self.index_shape)
        return list(range(count)), list(range(self.place, self.place + count))


@normal_form("index.Tensor")
@decomposition("index _unsafe_index")
def index(x: Tensor, given: list[Tensor | None]) -> Tensor:
    subscript = Subscript.of(x, given)
    if len(subscript.dims) > 1:
        found = emit_tensor("index.Tensor", subscript.to_front(), subscript.indices)
        return found.movedim(*subscript.moves())
    if not subscript.dims:
        return x
    return emit_tensor("index.Tensor", subscript.x, [None] * subscript.dims[0] + subscript.indices)


def index_along(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """Return `x` with the dimensions of `positions` in place of `dim`."""
    return index(x, [*[None] * dim, positions])


@normal_form("index_select")
def index_select(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    if not x.rank:
        return index_select(x[None], 0, positions).reshape([])
    return emit_tensor("index_select.", x, dim_of(x, dim), cast(positions, INT64).ravel())


def vector_behind(positions: Tensor, dim: int, shape: Shape) -> Tensor | None:
    """Return the vector that `positions` repeats, if they cover `shape` outside of `dim`."""
    if replaced(positions.shape, dim) != replaced(shape, dim):
        return None
    source = (made_by(positions, "aten::expand") or [positions])[0]
    own = [*[1] * (positions.rank - source.rank), *source.shape]
    is_vector = own == replaced([1] * len(own), dim, positions.shape[dim])
    return source.ravel() if is_vector else None


@normal_form("gather")
def gather(x: Tensor, dim: int, positions: Tensor, *_: object) -> Tensor:
    if 0 in positions.shape:
        return full(positions.shape, 0, x.dtype)
    if not x.rank or not positions.rank:
        return gather(x.ravel(), 0, positions.ravel()).reshape(positions.shape)
    dim = dim_of(x, dim)
    if (vector := vector_behind(positions, dim, x.shape)) is not None:
        return index_select(x, dim, vector)
    return emit_tensor("gather.", x, dim, cast(positions, INT64))


@decomposition("take_along_dim")
def take_along_dim(x: Tensor, positions: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return take_along_dim(x.ravel(), positions.ravel(), 0)
    dim = dim_of(x, dim)
    shape = broadcast_shape(replaced(x.shape, dim, 1), positions.shape)
    positions = (positions % maximum(x.shape[dim], 1)).expand(shape)
    return gather(x.expand(replaced(shape, dim, x.shape[dim])), dim, positions)


@decomposition("embedding")
def embedding(weight: Tensor, positions: Tensor, *_: object) -> Tensor:
    return index_select(weight, 0, positions.ravel()).reshape([*positions.shape, *weight.shape[1:]])


@decomposition("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shape(x.shape, mask.shape)
    return index(x.expand(shape).ravel(), [mask.expand(shape).ravel()])


@decomposition("one_hot")
def one_hot(x: Tensor, classes: Size) -> Tensor:
    classes = call("Int.Tensor", x.max()) + 1 if classes == -1 else classes
    # Indexing refuses a class that is out of range.
    return cast(embedding(arange(classes), x)[..., None].eq(arange(classes)), INT64)


@normal_form("nonzero")
@decomposition("argwhere")
def nonzero(x: Tensor) -> Tensor:
    return emit_tensor("nonzero.", cast(x, DType.bool))


decomposition("take")(lambda x, positions: index(x.ravel(), [positions]))
decomposition("where nonzero_numpy")(lambda x: call("unbind.int", x.atleast_1d().nonzero(), 1))


@decomposition("repeat_interleave.Tensor")
def repeated_positions(counts: Tensor, total: Size | None) -> Tensor:
    ends = counts.cumsum(0)
    total = maximum(call("Int.Tensor", counts.sum()), 0) if total is None else total
    steps = full([total + 1], 0, INT64).index_add(0, ends, full(ends.shape, 1, INT64))
    return cast(steps[:total].cumsum(0), counts.dtype)


@decomposition("repeat_interleave")
def repeat_interleave(x: Tensor, counts: Operand, dim: int | None, total: Size | None) -> Tensor:
    x, dim = (x.ravel(), 0) if dim is None else (x, dim_of(x, dim))
    size = x.shape[dim]
    if isinstance(counts, Tensor):
        positions = tensor_op("repeat_interleave.Tensor", counts.expand([size]), output_size=total)
        return index_select(x, dim, positions)
    spread = x.unsqueeze(dim + 1).expand(replaced(x.shape, dim, size, counts))
    return spread.reshape(replaced(x.shape, dim, size * counts))


@decomposition("searchsorted")
def searchsorted(
    bounds: Tensor, x: Operand, is_int32: bool, right: bool, side: str | None, order: Tensor | None
) -> Tensor:
    """Count the bounds below each value, which takes their product in time."""
    bounds = bounds if order is None else gather(bounds, -1, order)
    bounds, x = bounds[..., None, :] if bounds.rank > 1 else bounds, _as_column(x)
    is_after = bounds > x if right or side == "right" else bounds >= x
    return cast((~is_after).sum([-1]), DType.int32 if is_int32 else INT64)


def _as_column(x: Operand) -> Operand:
    return x[..., None] if isinstance(x, Tensor) else x


decomposition("bucketize")(
    lambda x, bounds, is_int32, right: searchsorted(bounds, x, is_int32, right, None, None)
)


@decomposition("isin")
def isin(x: Operand, members: Operand, is_unique: bool, inverts: bool) -> Tensor:
    members = members.ravel() if isinstance(members, Tensor) else members
    found = tensor_op("eq.Tensor", _as_column(x), members).any(-1)
    return ~found if inverts else found


@decomposition("unique_consecutive")
def unique_consecutive(
    x: Tensor, has_inverse: bool, has_counts: bool, dim: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.ravel() if dim is None else x.movedim(dim, 0)
    differs = rows[1:].ne(rows[:-1])
    differs = differs.flatten(1).any(1) if rows.rank > 1 else differs
    is_first = cat([full([1], True, DType.bool), differs], 0)[: rows.shape[0]]
    starts = is_first.nonzero()[:, 0]
    inverse = (is_first.cumsum(0) - 1).reshape(x.shape if dim is None else rows.shape[:1])
    edges = cat([starts, full([1], rows.shape[0], INT64)], 0)
    counts, nothing = (edges[1:] - edges[:-1]).reshape(starts.shape), full([0], 0, INT64)
    # Torch then gives all three, whatever is asked for.
    is_whole = dim is not None and (dim, x.rank) != (0, 1)
    return (
        index_select(rows, 0, starts).movedim(0, dim or 0),
        inverse if has_inverse or is_whole else nothing,
        counts if has_counts or is_whole else nothing,
    )


@decomposition("_unique2")
def unique(x: Tensor, _: bool, has_inverse: bool, has_counts: bool) -> tuple[Tensor, ...]:
    ordered, order = call("sort.", x.ravel())
    values, inverse, counts = unique_consecutive(ordered, has_inverse, has_counts, None)
    if has_inverse:
        inverse = inverse.scatter(0, order, inverse).reshape(x.shape)
    return values, inverse, counts


@decomposition("unique_dim")
def unique_slices(x: Tensor, dim: int, *_: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Stable sorts by each element, from the last to the first, put the slices in order."""
    dim = dim_of(x, dim)
    count, width = x.shape[dim], size_product(replaced(x.shape, dim))
    keys = x.movedim(dim, 0).reshape([count, width])

    def sorted_by(at: Size, order: Tensor) -> list[Tensor]:
        column = index_select(keys[:, width - 1 - at], 0, order)
        return [index_select(order, 0, call("sort.stable", column, stable=True)[1])]

    (order,) = for_each(width, [arange(count)], sorted_by)
    values, inverse, counts = unique_consecutive(index_select(x, dim, order), True, True, dim)
    return values, inverse.scatter(0, order, inverse), counts


decomposition("unique_dim_consecutive")(lambda x, dim, *_: unique_consecutive(x, True, True, dim))
decomposition("_unique")(lambda x, is_sorted, inverse: unique(x, is_sorted, inverse, False)[:2])


@decomposition("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    length = maximum(
        call("Int.Tensor", cat([cast(x, INT64) + 1, full([1], least, INT64)], 0).max()), 0
    )
    if weights is None:
        weights = full(x.shape, 1, INT64)
    elif weights.dtype is not DType.float32:
        weights = cast(weights, DType.float64)
    return full([length], 0, weights.dtype).index_add(0, cast(x, INT64), weights)
