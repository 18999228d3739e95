"""Joining, splitting, padding, repeating and rearranging."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

from ivalue.operators.dims import wrap_dim
from ivalue.operators.rules.call import Call, Shape, Tensor
from ivalue.operators.rules.table import (
    INT64,
    MOST_ITEMS,
    ShapeRule,
    common_dtype,
    pieces,
    replaced,
    rule,
    several,
    tensor,
)
from ivalue.operators.rules.views import at_least, diagonal_length, inserted, slice_length
from ivalue.types.dtypes import DType
from ivalue.types.model import ListType
from ivalue.types.sizes import Size, UndecidedError, is_nonnegative, maximum, unknown


def agreed(*sizes: Size) -> Size:
    """Return the most telling of sizes that must be equal."""
    return min(sizes, key=lambda it: 0 if isinstance(it, int) else 1 + it.is_unknown)


def _joined(call: Call) -> list[Tensor]:
    """A list of unknown length counts as one item, and one of which only the dtype is known."""
    listed = call.raw(0)
    if not isinstance(listed, ListType):
        return call.tensors()
    item: Any = listed.item
    return [Tensor(item), Tensor(type(item)(item.dtype))]


def _joined_dtype(call: Call) -> DType:
    return common_dtype(_joined(call), by_rank=False)


def _concatenated(shapes: Sequence[Shape | None], dim: int, is_alike: bool = False) -> Shape:
    """An empty vector may stand beside tensors of any shape."""
    known = [shape for shape in shapes if shape is not None]
    rank = max(map(len, known))
    if rank == 1:
        is_vector = is_alike or any(is_nonnegative(shape[0] - 1) for shape in known)
        if len(known) < len(shapes) and not is_vector:
            raise UndecidedError("a rank")
        return [sum(shape[0] for shape in known) if len(known) == len(shapes) else unknown()]
    columns = list(zip(*(shape for shape in known if len(shape) == rank), strict=True))
    dim = wrap_dim(dim, rank)
    total = sum(columns[dim]) if len(known) == len(shapes) else unknown()
    return replaced([agreed(*column) for column in columns], dim, total)


def _cat(call: Call) -> Shape:
    shapes = [it.known_shape for it in _joined(call)]
    return _concatenated(shapes, call["dim"], isinstance(call.raw(0), ListType))


def _stack(call: Call) -> Shape:
    tensors = _joined(call)
    shapes = [it.known_shape for it in tensors if it.known_shape is not None]
    if not shapes:
        raise UndecidedError("a rank")
    count = unknown() if isinstance(call.raw(0), ListType) else len(tensors)
    return inserted([agreed(*it) for it in zip(*shapes, strict=True)], call["dim"], count)


def _stacked_along(dim: int, raised: Callable[[Shape], Shape]) -> ShapeRule:
    def shape(call: Call) -> Shape:
        is_open = isinstance(call.raw(0), ListType)
        shapes = [raised(it.shape) for it in _joined(call)[: 1 if is_open else None]]
        along = dim if len(shapes[0]) > 1 else 0
        return _concatenated([*shapes, *[None] * is_open], along, is_open)

    return shape


def _as_columns(shape: Shape) -> Shape:
    return [prod(shape), 1] if len(shape) < 2 else shape


def _block_diagonal(call: Call) -> Shape:
    return [sum(it) for it in zip(*(at_least(it.shape, 2) for it in call.tensors()), strict=True)]


def _split_by(lengths: Callable[[Call, Size], Sequence[Size]], dim: int | None = None) -> Any:
    def shapes(call: Call) -> list[Shape] | tuple[Size, ...]:
        shape = call.shape
        at = call.dim() if dim is None else min(dim, len(shape) - 1)
        try:
            return [replaced(shape, at, length) for length in lengths(call, shape[at])]
        except UndecidedError:
            return tuple(replaced(shape, at, unknown()))

    return pieces(shapes)


def _count(count: Size) -> int:
    if not isinstance(count, int) or count > MOST_ITEMS:
        raise UndecidedError("a length")
    return count


def _of_length(size: Size, step: Size) -> Sequence[Size]:
    if not is_nonnegative(size - 1) and size != 0:
        raise UndecidedError("a length")
    count = _count((size + step - 1) // step if size != 0 else 1)
    return [*[step] * (count - 1), size - step * (count - 1)]


def _split(call: Call, size: Size) -> Sequence[Size]:
    given = call.size(1)
    return given if isinstance(given, list) else _of_length(size, given)


def _chunk(call: Call, size: Size) -> Sequence[Size]:
    count = _count(call.size("chunks"))
    if size % count == 0:  # an empty tensor also gives that many
        return [size // count] * count
    return _of_length(size, (size + count - 1) // count)


def _sections(call: Call, size: Size) -> Sequence[Size]:
    given = call.size(1)
    if isinstance(given, list):
        return [slice_length(size, *ends) for ends in pairwise([None, *given, None])]
    return [(size + given - 1 - at) // given for at in range(_count(given))]


def _unbound(call: Call) -> list[Shape] | tuple[Size, ...]:
    count, shape = call.shape[call.dim()], replaced(call.shape, call.dim())
    return [shape] * count if isinstance(count, int) and count <= MOST_ITEMS else tuple(shape)


def _padded(call: Call) -> Shape:
    shape = call.shape
    if isinstance(call.raw(1), ListType):
        return [unknown() for _ in shape]
    widths = call.size(1)
    for at in range(len(widths) // 2):
        shape[-1 - at] += widths[2 * at] + widths[2 * at + 1]
    return shape


def _tiled(call: Call) -> Shape:
    shape, counts = call.shape, call.size(1)
    rank = max(len(shape), len(counts))
    padded = ([*[1] * (rank - len(it)), *it] for it in (shape, counts))
    return list(map(prod, zip(*padded, strict=True)))


def _interleaved(call: Call) -> Shape:
    shape, dim = (call.shape, call.dim()) if call.has("dim") else ([prod(call.shape)], 0)
    total = call.size("output_size")
    if not isinstance(repeats := call.raw("repeats"), Tensor):
        total = shape[dim] * call.size("repeats")
    elif repeats.value is not None:
        total = shape[dim] * repeats.value
    return replaced(shape, dim, unknown() if total is None else total)


def _diag(call: Call) -> Shape:
    shape, offset = call.shape, call["diagonal"]
    if len(shape) == 2:
        return [diagonal_length(shape[0], shape[1], offset)]
    return [shape[0] + abs(offset)] * 2


def _diag_embedded(call: Call) -> Shape:
    *shape, last = call.shape
    for dim in sorted([call.dim("dim1", 1), call.dim("dim2", 1)]):
        shape.insert(dim, last + abs(call["offset"]))
    return shape


def _rotated(call: Call) -> Shape:
    shape, (first, second) = call.shape, call["dims"]
    if call["k"] % 2:
        shape[first], shape[second] = shape[second], shape[first]
    return shape


def _shuffled(call: Call) -> Shape:
    (*batch, channels, height, width), factor = call.shape, call[1]
    if "upscale_factor" in call:
        return [*batch, channels // factor**2, height * factor, width * factor]
    return [*batch, channels * factor**2, height // factor, width // factor]


def _padded_sequences(call: Call) -> Shape:
    if isinstance(call.raw(0), ListType):
        return [unknown(), unknown(), *_joined(call)[0].shape[1:]]
    shapes = [it.shape for it in call.tensors()]
    longest: Size = 0
    for shape in shapes:
        longest = maximum(longest, shape[0])
    return inserted([longest, *shapes[0][1:]], 0 if call["batch_first"] else 1, len(shapes))


def _unpacked(call: Call) -> Shape:
    steps = call.tensor("batch_sizes").shape[0]
    length = maximum(steps, call.size("total_length"))
    return inserted([length, *call.shape[1:]], 0 if call["batch_first"] else 1, unknown())


def _any_length(call: Call) -> Shape:
    return [unknown()]


def _pairs(call: Call) -> Shape:
    sizes = [it.shape[0] for it in call.tensors()]
    return [prod(sizes), len(sizes)] if len(sizes) > 1 else sizes


rule("cat concat concatenate quantized:: cat cat_relu", tensor(_cat, _joined_dtype))
rule("stack", tensor(_stack, _joined_dtype))
for _names, _dim, _rank in ("hstack", 1, 1), ("vstack row_stack", 0, 2), ("dstack", 2, 3):
    rule(_names, tensor(_stacked_along(_dim, partial(at_least, rank=_rank)), _joined_dtype))
rule("column_stack", tensor(_stacked_along(1, _as_columns), _joined_dtype))
rule("block_diag", tensor(_block_diagonal, _joined_dtype))
rule("cartesian_prod", tensor(_pairs, _joined_dtype))
rule("split unsafe_split split_with_sizes unsafe_split_with_sizes", _split_by(_split))
rule("chunk unsafe_chunk", _split_by(_chunk))
rule("tensor_split", _split_by(_sections))
for _dim, _names in enumerate(("vsplit", "hsplit", "dsplit")):
    rule(_names, _split_by(_sections, _dim))
rule("unbind", pieces(_unbound))
rule(
    """pad constant_pad_nd _pad_circular reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d""",
    tensor(_padded),
)
rule("repeat tile", tensor(_tiled))
rule("repeat_interleave", tensor(_interleaved))
rule("flip fliplr flipud roll tril triu channel_shuffle native_channel_shuffle", tensor())
rule("rot90", tensor(_rotated))
rule("diag", tensor(_diag))
rule("diag_embed", tensor(_diag_embedded))
rule("diagflat", tensor(lambda call: [prod(call.shape) + abs(call["offset"])] * 2))
rule("pixel_shuffle pixel_unshuffle", tensor(_shuffled))
rule("pad_sequence", tensor(_padded_sequences, lambda call: _joined(call)[0].dtype))
rule(
    "_pack_padded_sequence",
    several(tensor(lambda call: [unknown(), *call.shape[2:]]), tensor(_any_length, INT64)),
)
rule("_pad_packed_sequence", several(tensor(_unpacked), tensor(_any_length, INT64)))
