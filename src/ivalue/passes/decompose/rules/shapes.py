"""Views, joins and rearrangements."""

from __future__ import annotations

from itertools import accumulate, pairwise

from ivalue.operators.dims import wrap_dim, wrap_dims
from ivalue.passes.builder.handles import (
    BUILDER,
    Handle,
    Shape,
    Tensor,
    call,
    emit,
    emit_tensor,
    size_product,
)
from ivalue.passes.decompose.operands import (
    arange,
    broadcast_shape,
    can_be_one,
    cast,
    cat,
    common_dtype,
    dim_of,
    fixed,
    full,
    replaced,
    require_sizes,
    stack,
    where,
)
from ivalue.passes.decompose.rules.creation import offsets
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.sizes import Size, SymInt, is_nonnegative, maximum, minimum

TO_THE_END = (1 << 63) - 1
_RESHAPES = ("aten::reshape", "aten::unsqueeze", "aten::squeeze.dims")


def made_by(x: Tensor, *overloads: str) -> list[Handle] | None:
    """Return the arguments of the call that made a tensor, if it is of one of these overloads."""
    step = BUILDER.get().steps.get(x.value.node)
    return step.arguments if step and step.schema.full_name in overloads else None


@normal_form("reshape")
@decomposition("view _unsafe_view _reshape_copy")
def reshape(x: Tensor, shape: Shape) -> Tensor:
    while earlier := made_by(x, *_RESHAPES):
        x = earlier[0]
    rest = size_product([it for it in shape if it != -1])
    sizes = [x.element_count // rest if it == -1 else it for it in shape]
    if sizes == x.shape:
        return x
    if size_product(sizes) == x.element_count and -1 not in sizes:
        # A run need not work out the one size that the others settle.
        is_settled = sum(isinstance(it, SymInt) for it in sizes) == 1 and 0 not in sizes
        is_fixed = all(isinstance(it, int) for it in sizes)
        if is_settled or is_fixed:
            shape = [-1 if isinstance(it, SymInt) else it for it in sizes]
    return emit_tensor("reshape.", x, shape)


@decomposition("flatten")
def flatten(x: Tensor, start: int, end: int) -> Tensor:
    start, end, shape = dim_of(x, start), dim_of(x, end), x.shape
    return reshape(x, [*shape[:start], size_product(shape[start : end + 1]), *shape[end + 1 :]])


@decomposition("unflatten")
def unflatten(x: Tensor, dim: int, sizes: Shape) -> Tensor:
    rest = size_product([it for it in sizes if it != -1])
    sizes = [x.shape[dim] // rest if it == -1 else it for it in sizes]
    return reshape(x, replaced(x.shape, dim_of(x, dim), *sizes))


@normal_form("squeeze.dims")
@decomposition("squeeze")
def squeeze(x: Tensor, dims: int | list[int] | None = None) -> Tensor:
    listed = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    chosen = sorted(wrap_dims(listed, x.rank)) if x.rank else []
    for size in filter(can_be_one, (x.shape[dim] for dim in chosen)):
        require_sizes("ne", size, 1, "squeeze met a size of 1 that was taken to be larger")
    ones = [dim for dim in chosen if x.shape[dim] == 1]
    return emit_tensor("squeeze.dims", x, ones) if ones else x


@normal_form("permute")
def permute(x: Tensor, dims: list[int]) -> Tensor:
    dims = list(wrap_dims(dims, x.rank))
    if earlier := made_by(x, "aten::permute"):
        x, dims = earlier[0], [earlier[1][dim] for dim in dims]
    return x if dims == list(range(x.rank)) else emit_tensor("permute.", x, dims)


@decomposition("transpose swapaxes swapdims")
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    swap = {dim_of(x, first): dim_of(x, second), dim_of(x, second): dim_of(x, first)}
    return permute(x, [swap.get(dim, dim) for dim in range(x.rank)])


@decomposition("movedim moveaxis")
def movedim(x: Tensor, sources: int | list[int], targets: int | list[int]) -> Tensor:
    old, new = (wrap_dims([it] if isinstance(it, int) else it, x.rank) for it in (sources, targets))
    moved = dict(zip(new, old, strict=True))
    others = (dim for dim in range(x.rank) if dim not in old)
    return permute(x, [moved[dim] if dim in moved else next(others) for dim in range(x.rank)])


@normal_form("expand")
@decomposition("broadcast_to")
def expand(x: Tensor, shape: Shape, *_: object) -> Tensor:
    own = [*[1] * (len(shape) - x.rank), *x.shape]
    shape = [mine if size == -1 else size for size, mine in zip(shape, own, strict=True)]
    if shape == x.shape:
        return x
    return emit_tensor("expand.", (made_by(x, "aten::expand") or [x])[0], shape)


normal_form("unsqueeze")(lambda x, dim: emit("unsqueeze.", x, wrap_dim(dim, x.rank + 1)))
decomposition("view_as reshape_as")(lambda x, other: reshape(x, other.shape))
decomposition("ravel")(lambda x: reshape(x, [x.element_count]))
decomposition("expand_as")(lambda x, other: expand(x, other.shape))
decomposition("t numpy_T")(lambda x: permute(x, list(range(x.rank))[::-1]))
decomposition("mT")(lambda x: transpose(x, -2, -1))
decomposition("mH adjoint matrix_H")(lambda x: transpose(x, -2, -1).conj())
decomposition("broadcast_tensors")(
    lambda tensors: [expand(x, broadcast_shape(*[it.shape for it in tensors])) for x in tensors]
)


def at_least(rank: int, x: Handle) -> Handle:
    if isinstance(x, list):
        return [at_least(rank, it) for it in x]
    if x.rank >= rank:
        return x
    return at_least(2, x)[..., None] if rank == 3 else x[(None,) * (rank - x.rank)]


for _rank in 1, 2, 3:
    decomposition(f"atleast_{_rank}d")(lambda x, rank=_rank: at_least(rank, x))


# Parts


@normal_form("slice.Tensor")
def sliced(x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    dim, size = dim_of(x, dim), x.shape[dim]
    start, end = 0 if start is None else start, TO_THE_END if end is None else end
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        start, end, _ = slice(start, end).indices(size)
        end = max(start, end)
    if start == 0 and step == 1 and (end == TO_THE_END or is_nonnegative(end - size)):
        return x
    return emit_tensor("slice.Tensor", x, dim, start, end, step)


@decomposition("narrow narrow_copy")
def narrow(x: Tensor, dim: int, start: Size | Tensor, length: Size) -> Tensor:
    start = call("Int.Tensor", start) if isinstance(start, Tensor) else start
    if not is_nonnegative(start):
        start = start + x.shape[dim] * minimum(maximum(-start, 0), 1)
    return sliced(x, dim, start, start + length, 1)


@normal_form("select.int")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    dim, size = dim_of(x, dim), x.shape[dim]
    if isinstance(size, int) and isinstance(index, int) and -size <= index < 0:
        index += size
    return emit_tensor("select.int", x, dim, index)


@normal_form("split_with_sizes")
def split_at(x: Tensor, sizes: Shape, dim: int) -> list[Tensor]:
    parts: list[Tensor] = emit("split_with_sizes.", x, sizes, dim_of(x, dim))
    return parts


@decomposition("split_with_sizes")
def consecutive_slices(x: Tensor, sizes: Shape, dim: int) -> list[Tensor]:
    return [sliced(x, dim, *span, 1) for span in pairwise([0, *accumulate(sizes)])]


@decomposition("split unsafe_split unsafe_split_with_sizes")
def split(x: Tensor, step: Size | Shape, dim: int) -> list[Tensor]:
    if isinstance(step, list):
        return split_at(x, step, dim)
    size = x.shape[dim]
    if size in (0, step):
        return [x]
    count = fixed(size // step if size % step == 0 else (size + step - 1) // step)
    return split_at(x, [*[step] * (count - 1), size - step * (count - 1)], dim)


@decomposition("chunk unsafe_chunk")
def chunk(x: Tensor, count: int, dim: int) -> list[Tensor]:
    size = x.shape[dim]
    step = (size + count - 1) // count
    if isinstance(size, int):
        return split(x, step, dim) if size else [x] * count
    last = size - step * (count - 1)
    if size % count != 0:
        require_sizes(
            "gt", last, 0, f"a size is too small for the {count} chunks that are expected"
        )
    return split_at(x, [*[step] * (count - 1), last], dim)


@decomposition("tensor_split.sections tensor_split.indices")
def tensor_split(x: Tensor, at: int | Shape, dim: int) -> list[Tensor]:
    if not isinstance(at, list):
        size, at = x.shape[dim], fixed(at)
        at = [size // at * n + minimum(size % at, n) for n in range(1, at)]
    return [sliced(x, dim, *span, 1) for span in pairwise([0, *at, None])]


decomposition("hsplit")(lambda x, at: tensor_split(x, at, min(x.rank - 1, 1)))
decomposition("vsplit")(lambda x, at: tensor_split(x, at, 0))
decomposition("dsplit")(lambda x, at: tensor_split(x, at, 2))
decomposition("unbind")(lambda x, dim: [select(x, dim, at) for at in range(fixed(x.shape[dim]))])


# Joins


@normal_form("cat")
@decomposition("concat concatenate")
def joined(tensors: list[Tensor], dim: int) -> Tensor:
    dtype = common_dtype(*tensors)
    tensors = [it for it in tensors if it.shape != [0]] or tensors[:1]
    dim = dim_of(tensors[0], dim) if tensors[0].shape != [0] else 0
    parts = [cast(it, dtype) for it in tensors if it.shape[dim] != 0] or [cast(tensors[0], dtype)]
    result: Tensor = emit("cat.", parts, dim) if len(parts) > 1 else parts[0]
    return result


decomposition("stack")(lambda tensors, dim: cat([it.unsqueeze(dim) for it in tensors], dim))
decomposition("vstack row_stack")(lambda tensors: cat(at_least(2, tensors), 0))
decomposition("dstack")(lambda tensors: cat(at_least(3, tensors), 2))
decomposition("hstack")(lambda tensors: cat(at_least(1, tensors), int(tensors[0].rank > 1)))
decomposition("column_stack")(
    lambda tensors: cat([x if x.rank > 1 else x.ravel()[:, None] for x in tensors], 1)
)


@decomposition("repeat")
def repeat(x: Tensor, counts: Shape) -> Tensor:
    own = [*[1] * (len(counts) - x.rank), *x.shape]
    pairs = list(zip(counts, own, strict=True))
    spread = reshape(x, [size for it in own for size in (1, it)])
    return reshape(expand(spread, [it for pair in pairs for it in pair]), [m * n for m, n in pairs])


decomposition("tile")(lambda x, counts: repeat(x, [*[1] * (x.rank - len(counts)), *counts]))


@decomposition("meshgrid")
def meshgrid(vectors: list[Tensor], indexing: str = "ij") -> list[Tensor]:
    shape = [it.element_count for it in vectors]
    grids = [
        expand(reshape(it, replaced([1] * len(shape), dim, shape[dim])), shape)
        for dim, it in enumerate(vectors)
    ]
    return [transpose(it, 0, 1) for it in grids] if indexing == "xy" and grids[1:] else grids


@decomposition("cartesian_prod")
def cartesian_prod(vectors: list[Tensor]) -> Tensor:
    return stack([it.ravel() for it in meshgrid(vectors)], 1) if vectors[1:] else vectors[0]


@decomposition("block_diag")
def block_diag(tensors: list[Tensor]) -> Tensor:
    blocks = at_least(2, tensors)
    edges = [0, *accumulate(it.shape[1] for it in blocks)]
    pairs = zip(blocks, pairwise(edges), strict=True)
    return cat([it.constant_pad_nd([start, edges[-1] - end]) for it, (start, end) in pairs], 0)


# Reordering


@normal_form("flip")
def flip(x: Tensor, dims: list[int]) -> Tensor:
    dims = [dim for dim in sorted(wrap_dims(dims, x.rank)) if x.rank and x.shape[dim] != 1]
    return emit_tensor("flip.", x, dims) if dims else x


@decomposition("roll")
def roll(x: Tensor, shifts: Shape, dims: list[int]) -> Tensor:
    if not dims:
        return reshape(roll(x.ravel(), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        start = -shift % maximum(size, 1)
        x = cat([sliced(x, dim, start, size, 1), sliced(x, dim, 0, start, 1)], dim).reshape(x.shape)
    return x


@decomposition("rot90")
def rot90(x: Tensor, turns: int, dims: list[int]) -> Tensor:
    flipped = flip(x, [[], dims[1:], dims, dims[:1]][turns % 4])
    return transpose(flipped, *dims) if turns % 2 else flipped


def _shifted(x: Tensor, dims: list[int] | None, sign: int) -> Tensor:
    dims = list(range(x.rank)) if dims is None else dims
    return roll(x, [sign * (x.shape[dim] // 2) for dim in dims], dims) if dims else x


decomposition("fliplr")(lambda x: flip(x, [1]))
decomposition("flipud")(lambda x: flip(x, [0]))
decomposition("fft_fftshift")(lambda x, dims: _shifted(x, dims, 1))
decomposition("fft_ifftshift")(lambda x, dims: _shifted(x, dims, -1))


# Diagonals and triangles


def diagonal_positions(rows: Size, columns: Size, offset: int) -> list[Tensor]:
    down, right = max(-offset, 0), max(offset, 0)
    at = arange(maximum(minimum(rows - down, columns - right), 0))
    return [at + down, at + right]


@decomposition("diagonal linalg_diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = movedim(x, [first, second], [-2, -1])
    rows, columns = diagonal_positions(x.shape[-2], x.shape[-1], offset)
    return flatten(x, -2, -1).index_select(-1, rows * x.shape[-1] + columns)


@decomposition("diag_embed")
def diag_embed(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    size = x.shape[-1] + abs(offset)
    row = x.constant_pad_nd([max(offset, 0), max(-offset, 0)])[..., None, :]
    square = where(offsets(size, size).eq(offset), row, full([], 0, x.dtype))
    return movedim(square, [-2, -1], [first, second])


decomposition("diag")(lambda x, offset: x.diag_embed(offset) if x.rank == 1 else x.diagonal(offset))
decomposition("diagflat")(lambda x, offset: x.ravel().diag_embed(offset))
decomposition("tril")(lambda x, k: where(offsets(*x.shape[-2:]) <= k, x, full([], 0, x.dtype)))
decomposition("triu")(lambda x, k: where(offsets(*x.shape[-2:]) >= k, x, full([], 0, x.dtype)))
