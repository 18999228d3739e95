"""Reading and writing elements by index or mask."""

from __future__ import annotations

from ivalue.operators.abstract import Abstract
from ivalue.operators.rules.call import Call, Shape
from ivalue.operators.rules.table import (
    INT64,
    broadcast_of,
    broadcast_shapes,
    replaced,
    rule,
    shape_of,
    tensor,
    typed,
)
from ivalue.operators.rules.views import flat
from ivalue.types.dtypes import DType
from ivalue.types.model import ListType
from ivalue.types.sizes import Size, unknown


def _indexed(call: Call) -> Shape:
    """The indices broadcast to one shape. It stands in their place, or first if they are apart."""
    shape, at = call.shape, 0
    picked: list[int] = []
    shapes: list[Shape] = []
    for index in call.tensors("indices"):
        is_mask = index is not None and index.dtype in (DType.bool, DType.uint8)
        width = index.rank if is_mask else 1
        if index is not None:
            shapes.append([unknown()] if is_mask else index.shape)
            picked += range(at, at + width)
        at += width
    rest = [size for dim, size in enumerate(shape) if dim not in picked]
    first = picked[0] if picked[-1] - picked[0] < len(picked) else 0
    return [*rest[:first], *broadcast_shapes(*shapes), *rest[first:]]


def _selected(call: Call) -> Shape:
    index = call.tensor("index").known_shape
    count: Size = unknown() if index is None else index[0] if index else 1
    return replaced(call.shape, call.dim(), count) if call.rank else ()


def _taken_along(call: Call) -> Shape:
    indices = call.tensor("indices").shape
    if not call.has("dim"):
        return flat(call, "indices")
    dim = call.dim()
    return broadcast_shapes(replaced(call.shape, dim, 1), indices)


def _rank(call: Call) -> Size:
    shape = call.tensor(0).known_shape
    return unknown() if shape is None else len(shape)


def _places(call: Call) -> Abstract:
    shape, places = call.tensor(0).known_shape, typed(DType.int64, [unknown()])
    return ListType(places) if shape is None else [places] * max(len(shape), 1)


def _one_hot(call: Call) -> Shape:
    classes = call.raw("num_classes")
    return [*call.shape, classes if isinstance(classes, int) and classes >= 0 else unknown()]


def _embedded(call: Call) -> Shape:
    table = call.tensor("weight").known_shape
    return [*call.tensor("indices").shape, unknown() if table is None else table[1]]


rule("index _unsafe_index", tensor(_indexed))
rule("index_select", tensor(_selected))
rule("gather take", tensor(shape_of("index")))
rule("take_along_dim", tensor(_taken_along))
rule("embedding", tensor(_embedded))
rule("one_hot", tensor(_one_hot, INT64))
rule("masked_select", tensor(lambda call: [unknown()]))
rule("nonzero argwhere", tensor(lambda call: [unknown(), _rank(call)], INT64))
rule("nonzero_static", tensor(lambda call: [call.size("size"), _rank(call)], INT64))
rule("nonzero_numpy where", _places)
rule("masked_scatter", tensor(broadcast_of("self", "mask")))
rule(
    """index_put _unsafe_index_put index_add index_copy index_fill index_reduce put scatter
    scatter_add scatter_reduce select_scatter slice_scatter diagonal_scatter as_strided_scatter""",
    tensor(),
)
