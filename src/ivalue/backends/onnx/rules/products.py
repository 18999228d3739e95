"""Matrix products, linear layers and attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Var
from ivalue.backends.onnx.writer import Writer
from ivalue.passes.builder.handles import Tensor, is_known
from ivalue.types.dtypes import DType

_KEEP_QUANTIZATION = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


def was_integers(g: Writer, x: Var | None) -> bool:
    while (made := None if x is None else g.makers.get(x)) and made.kind in _KEEP_QUANTIZATION:
        x = made.inputs[0]
    return made is not None and made.kind == "DequantizeLinear"


def kept_in_floats(g: Writer, x: Var, weight: Var) -> Var:
    """Hide that `x` was integers unless `weight` was too, or ONNX Runtime would round that."""
    return g.op("Sum", x) if was_integers(g, x) and not was_integers(g, weight) else x


def _unrounded(g: Writer, x: Var, y: Var) -> tuple[Var, Var]:
    """In a matrix product, a weight that was integers gets the activations rounded too."""
    return kept_in_floats(g, x, y), kept_in_floats(g, y, x)


def _has_moved_batches(g: Writer, x: Var | None) -> bool:
    if (made := g.batch_transpose(x)) is None:
        return False
    return made.attributes["perm"][0] != 0 or _has_moved_batches(g, made.inputs[0])


@rule("matmul")
def matmul(g: Writer, x: Var, y: Var) -> Var:
    if x.dtype is DType.float16 and (_has_moved_batches(g, x) or _has_moved_batches(g, y)):
        # ONNX Runtime would add these casts itself, in the place that `Writer.cast` avoids.
        return g.cast(matmul(g, g.cast(x, DType.float32), g.cast(y, DType.float32)), x.dtype)
    return g.op("MatMul", *_unrounded(g, x, y))


def _is_matrix_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_alike = bias is None or (bias.dtype is x.dtype and bias.rank == 1)
    return x.rank == weight.rank == 2 and x.dtype.category == "float" and is_alike


@rule("linear", when=_is_matrix_layer)
def linear(g: Writer, x: Var, weight: Var, bias: Var | None) -> Var:
    """Other ranks decompose into MatMul and Add, which is the form that runtimes look for."""
    return g.op("Gemm", *_unrounded(g, x, weight), bias, transB=1)


def _is_standard(query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any) -> bool:
    rate, is_causal, scale, shares_heads = options
    if not is_known(options) or rate or query.dtype not in (DType.float32, DType.float16):
        return False
    if any(it.rank != 4 or 0 in it.shape for it in (query, key, value)):
        return False
    has_heads = key.shape[1] == value.shape[1] and (shares_heads or key.shape[1] == query.shape[1])
    is_one_batch = query.shape[0] == key.shape[0] == value.shape[0]
    has_scale = scale is None or scale > 0
    return has_heads and is_one_batch and has_scale and not (is_causal and mask is not None)


@rule("scaled_dot_product_attention", when=_is_standard)
def attention(g: Writer, query: Var, key: Var, value: Var, mask: Var | None, *options: Any) -> Var:
    _, is_causal, scale, _ = options
    attributes: dict[str, Any] = {"is_causal": int(is_causal), "scale": scale and float(scale)}
    if mask is None:
        return g.op("Attention", query, key, value, **attributes)
    # A query that may see nothing gives zeros. Runtimes give NaN, so its mask is lifted.
    is_open = mask if mask.dtype is DType.bool else ~mask.eq(-math.inf)
    sees = g.op("ReduceMax", g.cast(is_open, DType.float32), [-1] if mask.rank else None)
    is_bias = mask.constant is not None and mask.dtype is not DType.bool
    may_be_blind = not (is_bias and np.isfinite(mask.constant).all())  # type: ignore[arg-type]
    is_whole = mask.shape[-2:] == [query.shape[2], key.shape[2]]
    if mask.dtype is DType.bool:
        mask = g.where(mask | sees.eq(0), g.cast(0, query.dtype), -math.inf)
    elif may_be_blind:
        mask = g.where(sees.eq(0), 0, mask)
    # The runtime does not broadcast the last two dimensions of a mask.
    if not is_whole:
        mask = g.op("Expand", mask, [g.size(query, 2), g.size(key, 2)])
    result = g.op("Attention", query, key, value, g.cast(mask, query.dtype), **attributes)
    return result * g.cast(sees, query.dtype) if may_be_blind else result
