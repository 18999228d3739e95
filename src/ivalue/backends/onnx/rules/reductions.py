"""Reductions, running sums and sorting."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Var
from ivalue.backends.onnx.writer import Writer
from ivalue.passes.builder.handles import Tensor
from ivalue.passes.decompose.operands import wide_dtype
from ivalue.types.dtypes import DType
from ivalue.types.sizes import is_nonnegative


def _reduced(g: Writer, kind: str, x: Var, dims: list[int], keepdim: bool) -> Var:
    return g.op(kind, x, dims, keepdims=int(keepdim))


@rule("sum.dim_IntList")
def total(g: Writer, x: Var, dims: list[int], keepdim: bool, *_: object) -> Var:
    return _reduced(g, "ReduceSum", x, dims, keepdim)


def _has_no_gap(x: Tensor, dims: list[int], *_: object) -> bool:
    return x.dtype.category == "float" and all(x.shape[dim] != 0 for dim in dims)


@rule("mean.dim", when=_has_no_gap)
def mean(g: Writer, x: Var, dims: list[int], keepdim: bool, _: object) -> Var:
    made = g.makers.get(x)
    is_square = made is not None and made.kind == "Mul" and made.inputs[0] is made.inputs[1]
    # Runtimes know a normalization that is written by hand by its Pow.
    terms = g.op("Pow", made.inputs[0], 2) if made and is_square and x.dtype is DType.float32 else x
    if (power := g.makers.get(terms)) and power.kind == "Pow":
        exponent: Any = getattr(power.inputs[1], "constant", None)
        if not (keepdim and np.array_equal(exponent, 2)):  # ONNX Runtime does not check these
            count = math.prod(g.size(x, dim) for dim in dims)
            summed = total(g, g.cast(x, wide_dtype(x.dtype)), dims, keepdim)
            return g.cast(summed / g.cast(count, summed.dtype), x.dtype)
    result = _reduced(g, "ReduceMean", terms, dims, keepdim)
    # The runtime gives 0 for the mean of nothing, and torch NaN.
    sizes = [x.shape[dim] for dim in dims]
    if all(it is not None and is_nonnegative(it - 1) for it in sizes):
        return result
    is_empty = g.op("Size", x).eq(0)
    return result + g.where(is_empty, g.cast(math.nan, x.dtype), 0)


@rule("prod.dim_int")
def product(g: Writer, x: Var, dim: int, keepdim: bool, _: object) -> Var:
    return _reduced(g, "ReduceProd", x, [dim], keepdim)


def _extreme(kind: str, g: Writer, x: Var, dims: list[int], keepdim: bool) -> Var:
    for dim in dims:
        if (size := x.shape[dim]) is None or not is_nonnegative(size - 1):
            g.require(g.size(x, dim) > 0, "an empty dimension has no largest or least element")
    result = _reduced(g, kind, x, dims, keepdim)
    if x.dtype.category != "float":
        return result
    has_nan = _reduced(g, "ReduceMax", g.cast(g.op("IsNaN", x), DType.float32), dims, keepdim) > 0
    return g.where(has_nan, math.nan, result)


rule("amax")(lambda *it: _extreme("ReduceMax", *it))
rule("amin")(lambda *it: _extreme("ReduceMin", *it))
rule("cumsum")(lambda g, x, dim, _: g.op("CumSum", x, dim))


def _ordered(g: Writer, x: Var, nan: float = math.inf) -> Var:
    """The runtime's order says nothing of NaN, so it takes the place of an infinity."""
    if x.dtype.category != "float":
        return x
    x = g.cast(x, DType.float64 if x.dtype is DType.float64 else DType.float32)
    largest = float(np.finfo(x.dtype.numpy).max)
    return g.where(g.op("IsNaN", x), nan, g.op("Clip", x, -largest, largest))


@rule("argmax")
def argmax(g: Writer, x: Var, dim: int, keepdim: bool) -> Var:
    return g.op("ArgMax", _ordered(g, x), axis=dim, keepdims=int(keepdim))


@rule("argmin")
def argmin(g: Writer, x: Var, dim: int, keepdim: bool) -> Var:
    return g.op("ArgMin", _ordered(g, x, -math.inf), axis=dim, keepdims=int(keepdim))


@rule("topk")
def topk(g: Writer, x: Var, k: Any, dim: int, largest: bool, *_: object) -> list[Var]:
    positions = g.ops("TopK", 2, _ordered(g, x), [k], axis=dim, largest=int(largest))[1]
    return [g.op("GatherElements", x, positions, axis=dim), positions]


@rule("sort.stable")
def sort(g: Writer, x: Var, _: bool, dim: int, descending: bool) -> list[Var]:
    """ONNX puts equal elements in the order of their positions."""
    return topk(g, x, g.size(x, dim), dim, descending)


def _is_plain_norm(x: Tensor, order: Any, *_: object) -> bool:
    return x.dtype in (DType.float32, DType.float64) and order in (1, 2)


@rule("linalg_vector_norm", when=_is_plain_norm)
def vector_norm(g: Writer, x: Var, order: float, dims: list[int], keepdim: bool, _: object) -> Var:
    return _reduced(g, f"ReduceL{int(order)}", x, dims, keepdim)
