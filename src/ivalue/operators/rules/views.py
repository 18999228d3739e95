"""Operators that show or copy the same elements in another shape."""

from __future__ import annotations

from math import prod

from ivalue.operators.abstract import Abstract
from ivalue.operators.dims import window_count, wrap_dim, wrap_dims
from ivalue.operators.rules.call import Call, Key, Shape
from ivalue.operators.rules.numbers import keeping_number
from ivalue.operators.rules.table import (
    MOST_ITEMS,
    Rule,
    ShapeRule,
    asked_or,
    attempt,
    broadcast_shapes,
    complex_valued,
    given,
    real,
    replaced,
    rule,
    same_dtype,
    shape_of,
    tensor,
    typed,
)
from ivalue.types.dtypes import dtype_from_code
from ivalue.types.sizes import Size, UndecidedError, is_nonnegative, maximum, minimum, unknown

# No tensor is this long, and programs write larger ends for "to the end".
_ENDLESS = 1 << 62


def _completed(sizes: Shape, total: Size | None) -> list[Size]:
    """Fill in the size that is -1, or may be, so that there are `total` elements."""
    open_dims = [at for at, size in enumerate(sizes) if not is_nonnegative(size)]
    if -1 in sizes:  # then no other is
        open_dims = [sizes.index(-1)]
    if len(open_dims) != 1 or total is None:
        return [unknown() if at in open_dims else size for at, size in enumerate(sizes)]
    (dim,) = open_dims
    others = prod(replaced(sizes, dim))
    found = total // others
    is_sure = sizes[dim] == -1 or is_nonnegative(others - 1) or found == maximum(sizes[dim], 0)
    return replaced(sizes, dim, found if is_sure else unknown())


def _reshaped(call: Call) -> Shape:
    return _completed(call.size(1), attempt(lambda it: prod(it.shape), call))


def _length(call: Call) -> int:
    (length,) = call.tensor(1).shape
    if not isinstance(length, int) or length > MOST_ITEMS:
        raise UndecidedError("a rank")
    return length


def _unflattened(call: Call) -> Shape:
    dim = call.dim()
    return replaced(call.shape, dim, *_completed(call.size("sizes"), call.shape[dim]))


def _flattened(call: Call) -> Shape:
    if (call["start_dim"], call["end_dim"]) == (0, -1):
        return flat(call)
    shape, start, stop = call.shape, call.dim("start_dim"), call.dim("end_dim") + 1
    return [*shape[:start], prod(shape[start:stop]), *shape[stop:]]


def flat(call: Call, key: Key = 0) -> Shape:
    shape = call.tensor(key).known_shape
    return [unknown() if shape is None else prod(shape)]


def _expanded(call: Call) -> Shape:
    sizes, shape = call.size("size"), call.tensor(0).known_shape or ()
    olds = [*(unknown() for _ in sizes[len(shape) :]), *shape]

    def expanded(size: Size, old: Size) -> Size:
        if size in (-1, old) or (isinstance(old, int) and old != 1):
            return old
        return size if is_nonnegative(size) else unknown()

    return list(map(expanded, sizes, olds))


def _is_one(size: Size) -> bool:
    if not isinstance(size, int) and not is_nonnegative(size - 2):
        raise UndecidedError("whether a size is 1")
    return size == 1


def _squeezed(call: Call) -> Shape:
    dims = call.get("dim", range(call.rank))
    axes = wrap_dims([dims] if isinstance(dims, int) else dims, call.rank)
    return [size for at, size in enumerate(call.shape) if not (at in axes and _is_one(size))]


def inserted(shape: Shape, dim: int, size: Size) -> list[Size]:
    dim = wrap_dim(dim, len(shape) + 1)
    return [*shape[:dim], size, *shape[dim:]]


def _swapped(shape: list[Size], first: int, second: int) -> Shape:
    if len(shape) > 1:
        shape[first], shape[second] = shape[second], shape[first]
    return shape


def _permuted(call: Call) -> Shape:
    shape = call.tensor(0).known_shape
    return [unknown() if shape is None else shape[dim] for dim in call["dims"]]


def _moved(call: Call) -> Shape:
    shape, lists = call.shape, [[it] if isinstance(it, int) else it for it in (call[1], call[2])]
    sources, targets = (wrap_dims(dims, len(shape)) for dims in lists)
    order = [dim for dim in range(len(shape)) if dim not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return [shape[dim] for dim in order] if shape else ()


def slice_length(size: Size, start: Size | None, end: Size | None, step: Size = 1) -> Size:
    """Return the length of a slice as Python has it, for a step above zero."""
    starts: list[Size] = [0]
    ends = [size]
    for places, place in (starts, start), (ends, end):
        if place is None or (places is ends and is_nonnegative(place - _ENDLESS)):
            continue
        if not is_nonnegative(place) and not is_nonnegative(-1 - place):
            return unknown()
        places.append(place if is_nonnegative(place) else size + place)
    span = size
    for first in starts:
        for last in ends:
            span = minimum(span, last - first)
    return (maximum(span, 0) + step - 1) // step


def _sliced(call: Call) -> Shape:
    shape, dim, step = call.shape, call.dim(), call.size("step")
    length = attempt(lambda it: slice_length(shape[dim], it.size(2), it.size(3), step), call)
    return replaced(shape, dim, unknown() if length is None else length)


def _unfolded(call: Call) -> Shape:
    shape, dim, size = call.shape, call.dim(1), call.size("size")
    if not shape:
        return [size]
    return [*replaced(shape, dim, window_count(shape[dim], size, call.size("step"))), size]


def diagonal_length(rows: Size, columns: Size, offset: int) -> Size:
    return maximum(minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)


def _diagonal(call: Call) -> Shape:
    shape, dims = call.shape, (call.dim("dim1"), call.dim("dim2"))
    length = diagonal_length(shape[dims[0]], shape[dims[1]], call["offset"])
    return [*(size for at, size in enumerate(shape) if at not in dims), length]


def _as_dtype(call: Call) -> Shape:
    shape, itemsize = call.shape, dtype_from_code(call["dtype"]).itemsize
    return [*shape[:-1], *(size * call.dtype.itemsize // itemsize for size in shape[-1:])]


def at_least(shape: Shape, rank: int) -> list[Size]:
    """Return the shape that `atleast_1d` and its kin give."""
    raised = [*[1] * (min(rank, 2) - len(shape)), *shape]
    return raised + [1] * (rank - len(raised))


def _at_least(call: Call) -> Abstract:
    rank = int(call.schema.name[-2])
    if "tensors" not in call:
        return tensor(lambda it: at_least(it.shape, rank))(call)
    return [typed(it.known_dtype, at_least(it.shape, rank)) for it in call.tensors()]


def _all_shaped(shape: ShapeRule) -> Rule:
    return lambda call: [typed(it.known_dtype, attempt(shape, call)) for it in call.tensors()]


def _grid(call: Call) -> Shape:
    sizes = [prod(it.shape) for it in call.tensors()]
    return _swapped(sizes, 0, 1) if call.get("indexing") == "xy" else sizes


def _common(call: Call) -> Shape:
    return broadcast_shapes(*(it.shape for it in call.tensors()))


rule("alias data detach lift lift_fresh _lazy_clone prim:: data", keeping_number(tensor()))
rule("view reshape _unsafe_view _reshape_alias _reshape_copy", tensor(_reshaped))
rule("view.dtype", tensor(_as_dtype, asked_or(same_dtype)))
rule("view_as reshape_as expand_as resize_as", tensor(shape_of(1)))
rule("as_strided resize", tensor(given("size")))
rule("_reshape_from_tensor", tensor(lambda call: [unknown() for _ in range(_length(call))]))
rule("unflatten", tensor(_unflattened))
rule("flatten.using_ints", tensor(_flattened))
rule("ravel", tensor(flat))
rule("expand broadcast_to", tensor(_expanded))
rule("squeeze", tensor(_squeezed))
rule("unsqueeze", tensor(lambda call: inserted(call.shape, call["dim"], 1)))
rule("t numpy_T matrix_H", tensor(lambda call: call.shape[::-1]))
rule("mT mH adjoint", tensor(lambda call: _swapped(call.shape, -2, -1)))
rule("transpose swapaxes swapdims", tensor(lambda call: _swapped(call.shape, call[1], call[2])))
rule("permute", tensor(_permuted))
rule("movedim moveaxis", tensor(_moved))
rule("select", tensor(lambda call: replaced(call.shape, call.dim())))
rule("slice", tensor(_sliced))
rule("narrow", tensor(lambda call: replaced(call.shape, call.dim(), call.size("length"))))
rule("unfold", tensor(_unfolded))
rule("diagonal linalg_diagonal", tensor(_diagonal))
rule("view_as_real", tensor(lambda call: [*call.shape, 2], real(same_dtype)))
rule("view_as_complex", tensor(lambda call: call.shape[:-1], complex_valued(same_dtype)))
rule("atleast_1d atleast_2d atleast_3d", _at_least)
rule("meshgrid", _all_shaped(_grid))
rule("broadcast_tensors", _all_shaped(_common))
