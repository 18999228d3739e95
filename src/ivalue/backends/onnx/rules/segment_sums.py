"""Add rows to the rows that indices name, as graph networks do with their messages.

ONNX Runtime's ScatterElements takes ten times as long for an element as a gather or a sum does, and
its ScatterND loses terms on several threads. So each target's rows are gathered and summed.
"""

from __future__ import annotations

from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Var
from ivalue.backends.onnx.writer import Writer
from ivalue.passes.builder.handles import Tensor, size_product
from ivalue.types.dtypes import DType

INT64 = DType.int64
# Sorting an index costs about what scattering this many elements does.
_NARROWEST = 16


def _has_wide_rows(x: Tensor, dim: int, *_: object) -> bool:
    width = size_product(x.shape[1:])
    is_wide = dim == 0 and isinstance(width, int) and width >= _NARROWEST
    return is_wide and x.dtype in (DType.float32, DType.float64)


def _scattered(g: Writer, x: Var, at: Var, values: Var) -> Var:
    return g.op("ScatterElements", x, at, values, axis=0, reduction="add")


@rule("index_add", when=_has_wide_rows)
def index_add(g: Writer, x: Var, _: int, at: Var, source: Var, *rest: object) -> Var:
    """Each target has room for twice the mean number of rows. Any beyond that are scattered."""
    at = g.require_no_negative(at)
    if g.has_one_thread:
        return g.op("ScatterND", x, g.op("Unsqueeze", at, [1]), source, reduction="add")
    targets, count = g.var(g.size(x, 0)), g.var(g.size(at, 0))
    loads = _scattered(g, g.full([targets], 0, INT64), at, g.full([count], 1, INT64))
    most = g.op("Max", g.op("ReduceMax", loads, keepdims=0), 1)
    room = g.op("Min", most, g.op("Div", count * 2, g.op("Max", targets, 1)) + 1)
    # The runtime cannot sort nothing, so one more index is sorted to the end, and dropped.
    padded = g.op("Concat", at, g.ints([targets]), axis=0)
    owners, order = (
        g.op("Slice", it, [0], [-1]) for it in g.ops("TopK", 2, padded, [count + 1], largest=0)
    )
    starts = g.op("CumSum", loads, 0, exclusive=1)
    ranks = g.op("Range", 0, count, 1) - g.op("Gather", starts, owners)
    slots = g.where(ranks < room, owners * room + ranks, targets * room)
    table = g.op("ScatterElements", g.full([targets * room + 1], count, INT64), slots, order)
    table = g.reshape(g.op("Slice", table, [0], [-1]), [targets, room])
    rows = g.op("Concat", source, g.full([1, *g.sizes(x)[1:]], 0, x.dtype), axis=0)
    total = x + g.op("ReduceSum", g.op("Gather", rows, table), [1], keepdims=0)
    late = g.op("Gather", order, g.op("Squeeze", g.op("NonZero", ranks >= room), [0]))
    extra = g.op("Gather", source, late)
    column = g.reshape(g.op("Gather", at, late), [-1, *[1] * (x.rank - 1)])
    return _scattered(g, total, g.op("Expand", column, g.op("Shape", extra)), extra)
