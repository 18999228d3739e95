"""Gathers and scatters."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import PARTS, Var
from ivalue.backends.onnx.writer import Writer
from ivalue.types.dtypes import DType

_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


@rule("embedding", when=lambda weight, *_: weight.dtype not in PARTS)
def embedding(g: Writer, weight: Var, positions: Var, *_: object) -> Var:
    return g.op("Gather", weight, g.require_no_negative(positions))


@rule("index_select")
def index_select(g: Writer, x: Var, dim: int, positions: Var) -> Var:
    return g.op("Gather", x, g.require_no_negative(positions), axis=dim)


@rule("gather")
def gather(g: Writer, x: Var, dim: int, positions: Var, *_: object) -> Var:
    return g.op("GatherElements", x, g.require_no_negative(positions), axis=dim)


def _coordinates(g: Writer, indices: list[Var]) -> Var:
    if any(it.dims != indices[0].dims or None in it.shape for it in indices[1:]):
        shape = g.op("Shape", reduce(Var.__add__, indices))
        indices = [g.op("Expand", it, shape) for it in indices]
    columns = [g.op("Unsqueeze", it, [-1]) for it in indices]
    return g.op("Concat", *columns, axis=-1) if columns[1:] else columns[0]


@rule("index.Tensor")
def index(g: Writer, x: Var, indices: list[Any]) -> Var:
    if all(it is None for it in indices[:-1]):
        return g.op("Gather", x, indices[-1], axis=len(indices) - 1)
    return g.op("GatherND", x, _coordinates(g, indices))


@rule("index_put")
def index_put(g: Writer, x: Var, indices: list[Var], values: Var, accumulates: bool) -> Var:
    if not accumulates:
        return g.op("ScatterND", x, _coordinates(g, indices), values)
    # ONNX Runtime's ScatterND adds on several threads at once, and loses terms at equal indices.
    sizes, count = g.sizes(x), len(indices)
    if count == indices[0].rank == 1:
        column = g.reshape(indices[0], [-1, *[1] * (x.rank - 1)])
        return _scattered(g, x, 0, g.op("Expand", column, g.op("Shape", values)), values, "sum")
    rows: Any = 0
    for size, at in zip(sizes, indices, strict=False):
        rows = rows * size + g.op("Gather", g.op("Range", 0, g.var(size), 1), at)
    table = g.op("Flatten", x, axis=count)
    values = g.op("Flatten", values, axis=values.rank - (x.rank - count))
    spread = g.op("Expand", g.reshape(rows, [-1, 1]), g.op("Shape", values))
    return g.reshape(_scattered(g, table, 0, spread, values, "sum"), sizes)


def _scattered(g: Writer, x: Var, dim: int, positions: Var, source: Var, how: str) -> Var:
    is_narrow = x.dtype.category == "float" and x.dtype.itemsize < 4
    inner = DType.float32 if is_narrow else DType.int32 if x.dtype is DType.bool else x.dtype
    operands = g.cast(x, inner), positions, g.cast(source, inner)
    return g.cast(g.op("ScatterElements", *operands, axis=dim, reduction=_REDUCTIONS[how]), x.dtype)


@rule("scatter.src")
def scatter(g: Writer, x: Var, dim: int, positions: Var, source: Var) -> Var:
    return g.op("ScatterElements", x, g.require_no_negative(positions), source, axis=dim)


@rule("scatter_reduce.two")
def scatter_reduce(g: Writer, x: Var, dim: int, at: Var, source: Var, how: str, _: bool) -> Var:
    result = _scattered(g, x, dim, g.require_no_negative(at), source, how)
    if how not in ("amax", "amin") or x.dtype.category != "float":
        return result

    def with_nan() -> list[Var]:
        flags = g.op("IsNaN", x), g.op("IsNaN", source)
        return [g.where(_scattered(g, flags[0], dim, at, flags[1], "amax"), math.nan, result)]

    # The runtime passes over NaN. A sum shows whether there may be any.
    total = g.op("ReduceSum", source, keepdims=0) + g.op("ReduceSum", x, keepdims=0)
    return g.branch(g.op("IsNaN", total), with_nan, lambda: [g.op("Identity", result)])[0]


@rule("nonzero")
def nonzero(g: Writer, x: Var) -> Var:
    if not x.rank:
        return g.full([g.cast(x, DType.int64), 0], 0, DType.int64)
    return g.op("Transpose", g.op("NonZero", x), perm=[1, 0])
