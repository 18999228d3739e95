"""Casts, new tensors, and operators that only move elements."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from ivalue.backends.onnx.dtypes import element_type
from ivalue.backends.onnx.table import AnyForm, rule
from ivalue.backends.onnx.values import PARTS, Complex, Dims, RunList, Var
from ivalue.backends.onnx.writer import Writer
from ivalue.passes.builder.handles import Tensor, is_known
from ivalue.types.dtypes import DType

TO_THE_END = (1 << 63) - 1
_PAD_MODES = {"reflect": "reflect", "replicate": "edge"}
Sizes = list[Any]


def result_dims(g: Writer) -> Dims:
    dims: Dims | None = getattr(g.results[0], "shape", None)
    return dims or ()


def filled(g: Writer, sizes: Sizes | Var, value: Any, dtype: DType) -> Var | Complex:
    if dtype not in PARTS:
        return g.cast(value, dtype) if sizes == [] else g.full(sizes, value, dtype)
    parts = (value, 0) if isinstance(value, Var) else (value.real, value.imag)
    return Complex(*[g.full(sizes, it, PARTS[dtype]) for it in parts])


@rule("to.dtype")
def to(g: Writer, x: Var, code: int, *_: object) -> Var | Complex:
    if (dtype := DType(code)) not in PARTS:
        return g.cast(x, dtype)
    return Complex(g.cast(x, PARTS[dtype]), g.full(g.op("Shape", x), 0, PARTS[dtype]))


@rule("view.dtype")
def view_bits(g: Writer, x: Var, code: int) -> Var:
    """Between sizes, the last dimension is split or joined as ints, with the low bytes first."""

    def as_dtype(it: Var, dtype: DType) -> Var:
        is_same = it.dtype is dtype
        return it if is_same else g.op("BitCast", it, dtype=dtype, to=element_type(dtype))

    old, new = x.dtype.itemsize, DType(code).itemsize
    if old == new:
        return as_dtype(x, DType(code))
    (*outer, last), count = g.sizes(x), max(old, new) // min(old, new)
    bits = g.cast(as_dtype(x, DType[f"uint{8 * old}"]), DType.uint64)
    shifts = np.arange(count, dtype=np.uint64) * (8 * min(old, new))
    if old > new:
        parts = g.op("BitShift", g.op("Unsqueeze", bits, [-1]), shifts, direction="RIGHT")
        bits = g.reshape(parts, [*outer, last * count])
    else:
        parts = g.reshape(bits, [*outer, last // count, count])
        parts = g.op("BitShift", parts, shifts, direction="LEFT")
        bits = reduce(partial(g.op, "BitwiseOr"), [g.select(parts, -1, at) for at in range(count)])
    return as_dtype(g.cast(bits, DType[f"uint{8 * new}"]), DType(code))


rule("clone")(lambda g, x, *_: x)
rule("scalar_tensor")(lambda g, value, code, *_: filled(g, [], value, DType(code)))
rule("full")(lambda g, sizes, value, code, *_: filled(g, sizes, value, DType(code)))


@rule("arange.start_step")
def arange(g: Writer, start: Any, end: Any, step: Any, code: int, *_: object) -> Var:
    first, last, stride = (g.cast(it, DType(code)) for it in (start, end, step))
    if first.dtype is DType.int64:
        return g.op("Range", first, last, stride)
    # The runtime would add up the steps, and their errors.
    count = g.cast(g.op("Ceil", (last - first) / stride), DType.int64)
    return g.cast(g.op("Range", 0, count, 1), first.dtype) * stride + first


def _random_tensor(kind: str, g: Writer, sizes: Sizes, code: int, *_: object) -> Any:
    if (dtype := DType(code)) in PARTS:
        parts = _random_tensor(kind, g, [*sizes, 2], PARTS[dtype].code)
        return Complex.of_pair(parts * math.sqrt(0.5) if "Normal" in kind else parts)
    inner = dtype if dtype is DType.float64 else DType.float32
    attributes = {"dtype": element_type(inner)}
    return g.cast(g.node(kind, [g.full(sizes, 0, inner)], [inner], attributes)[0], dtype)


rule("rand")(lambda *it: _random_tensor("RandomUniformLike", *it))
rule("randn")(lambda *it: _random_tensor("RandomNormalLike", *it))


@rule("reshape")
def reshape(g: Writer, x: Var, sizes: Sizes) -> Var:
    """ONNX's 0 copies a size, which often leaves a constant that runtimes can fuse."""
    copied = {at for at, pair in enumerate(zip(x.shape, result_dims(g))) if _are_equal(*pair)}  # noqa: B905
    if all(at in copied if isinstance(it, Var) else it != 0 for at, it in enumerate(sizes)):
        return g.op("Reshape", x, [0 if isinstance(it, Var) else it for it in sizes])
    return g.op("Reshape", x, sizes, allowzero=1)


def _are_equal(first: Any, second: Any) -> bool:
    return first is not None and bool(first == second)


@rule("expand")
def expand(g: Writer, x: Var, sizes: Sizes, *_: object) -> Var:
    if 0 in result_dims(g):  # ONNX Runtime would drop an Expand from 1 to 0, as it adds nothing
        return g.full(sizes, 0, x.dtype)
    own = [*[None] * (len(sizes) - x.rank), *x.shape]
    triples = zip(sizes, own, result_dims(g), strict=True)
    return g.op("Expand", x, [1 if _are_equal(old, new) else it for it, old, new in triples])


@rule("slice.Tensor")
def sliced(g: Writer, x: Var, dim: int, start: Any, end: Any, step: Any) -> Var:
    return g.op("Slice", x, [start], [end], [dim], [step])


@rule("flip")
def flip(g: Writer, x: Var, dims: list[int]) -> Var:
    back = [-1] * len(dims)
    return g.op("Slice", x, back, [-TO_THE_END] * len(dims), dims, back)


rule("unsqueeze")(lambda g, x, dim: g.op("Unsqueeze", x, [dim]))
rule("squeeze.dims")(lambda g, x, dims: g.op("Squeeze", x, dims))
rule("permute")(lambda g, x, dims: g.op("Transpose", x, perm=dims))
rule("select.int")(lambda g, x, dim, at: g.select(x, dim, at))
rule("cat")(lambda g, parts, dim: g.op("Concat", *parts, axis=dim))
rule("split_with_sizes")(lambda g, x, sizes, dim: g.ops("Split", len(sizes), x, sizes, axis=dim))


def _is_real(x: Tensor, *_: object) -> bool:
    return x.dtype not in PARTS


@rule("repeat", when=lambda x, counts: _is_real(x) and x.rank > 0)
def repeat(g: Writer, x: Var, counts: Sizes) -> Var:
    added = list(range(len(counts) - x.rank))
    return g.op("Tile", g.op("Unsqueeze", x, added) if added else x, counts)


rule("tril", when=_is_real)(lambda g, x, k: g.op("Trilu", x, k, upper=0))
rule("triu", when=_is_real)(lambda g, x, k: g.op("Trilu", x, k, upper=1))


def _pads(x: Var, pads: Sizes) -> Sizes:
    """Torch lists both ends of each dimension from the last; ONNX all starts, then all ends."""
    rest = [0] * (x.rank - len(pads) // 2)
    return [*rest, *pads[-2::-2], *rest, *pads[::-2]]


@rule("constant_pad_nd")
def constant_pad(g: Writer, x: Var, pads: Sizes, value: Any) -> Var:
    return g.op("Pad", x, _pads(x, pads), g.cast(value, x.dtype))


def _only_grows(x: Tensor, pads: Sizes, mode: str, _: object) -> bool:
    return _is_real(x) and mode in _PAD_MODES and is_known(pads) and min(pads, default=0) >= 0


@rule("pad", when=_only_grows)
def pad(g: Writer, x: Var, pads: list[int], mode: str, _: object) -> Var:
    return g.op("Pad", x, _pads(x, pads), mode=_PAD_MODES[mode])


# With a list of sizes that only a run knows, so that the rank is not known either

rule("reshape view", of=AnyForm)(lambda g, x, sizes: g.op("Reshape", x, sizes, allowzero=1))
rule("size", of=AnyForm)(lambda g, x: RunList(g.op("Shape", x)))
rule("dim", of=AnyForm)(lambda g, x: g.op("Size", g.op("Shape", x)))
rule("numel", of=AnyForm)(lambda g, x: g.op("Size", x))
