"""Scaled dot-product attention."""

from __future__ import annotations

import numpy as np

from ivalue.calls.kernel_table import kernel
from ivalue.errors import OperatorError
from ivalue.kernels.checks import require, require_kind, require_same_dtype
from ivalue.kernels.dropout import dropout
from ivalue.kernels.layers import CACHED_ELEMENTS, tiles
from ivalue.kernels.promotion import BOOL, FLOAT32, Dtype, in_opmath
from ivalue.kernels.softmax import exponentiate
from ivalue.tensors.bridge import Array

_FEWEST_QUERIES = 128
"""Fewer rows at a time make the products slow."""


def additive_mask(is_allowed: Array, dtype: Dtype) -> Array:
    """Return 0 where attention is allowed and -inf elsewhere."""
    return np.where(is_allowed, dtype.type(0), dtype.type(-np.inf))


def attention_weights(
    query: Array, key: Array, mask: Array | None, masked_is_zero: bool
) -> tuple[Array, Array]:
    """Return the weights of a scaled query, not yet divided by their sums, and those sums."""
    scores = np.matmul(query, key.mT, order="C")
    if mask is not None:
        scores += mask
    weights = np.empty_like(scores)
    return weights, exponentiate(scores, -1, weights, masked_is_zero=masked_is_zero)


def attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    scale: float,
    *,
    is_causal: bool = False,
    rate: float = 0,
    masked_is_zero: bool = True,
) -> Array:
    """Attend, holding only a tile of the scores at a time. The result is laid out as `query` is.

    The tensors have the same leading dimensions. `mask` is added to the scores.
    """
    *lead, queries, _ = query.shape
    keys = key.shape[-2]
    result = np.empty_like(query, shape=(*lead, queries, value.shape[-1]))
    if not (keys and result.size):
        return np.zeros_like(result)
    if mask is not None:
        mask = np.broadcast_to(mask, (*lead, queries, keys))
    rows = max(2 * CACHED_ELEMENTS // keys, _FEWEST_QUERIES)
    causal = None
    for piece in tiles((*lead, queries), rows):
        span, seen = range(queries)[piece[-1]], slice(None)
        if is_causal:
            seen = slice(span.stop)  # later keys are masked for the whole tile
            if causal is None or len(span) < queries:
                allowed = np.tri(len(span), min(span.stop, keys), span.start, BOOL)
                causal = additive_mask(allowed, query.dtype)
        bias = causal if mask is None else mask[piece]
        sources = (*piece[:-1], seen)
        weights, totals = attention_weights(
            query[piece] * scale, key[sources], bias, masked_is_zero
        )
        np.divide(dropout(weights, rate, True) @ value[sources], totals, result[piece])
    return result


def _repeat_heads(x: Array, heads: int) -> Array:
    require(x.ndim > 2 and not heads % x.shape[-3], "the key's heads must divide the query's")
    return x if x.shape[-3] == heads else x.repeat(heads // x.shape[-3], -3)


@kernel("aten::scaled_dot_product_attention")
@in_opmath
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
    shares_heads: bool,
) -> Array:
    require_kind(query.dtype, "f")
    require_same_dtype(query, key, value)
    if min(query.ndim, key.ndim, value.ndim) < 2 or key.shape[-2] != value.shape[-2]:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise OperatorError(f"a query, a key and a value cannot have the shapes {shapes}")
    if mask is not None:
        require(not is_causal, "attn_mask cannot be given together with is_causal")
        require(mask.dtype in (BOOL, FLOAT32, query.dtype), "attn_mask has the wrong dtype")
        if mask.dtype == BOOL:
            mask = (
                None
                if mask.shape[-1:] == key.shape[-2:-1] and mask.all()
                else additive_mask(mask, query.dtype)
            )
    if shares_heads:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        lead = np.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
        query, key, value = (np.broadcast_to(x, lead + x.shape[-2:]) for x in (query, key, value))
        query = query.copy()
    if scale is None:
        scale = (query.shape[-1] or 1) ** -0.5
    return attend(query, key, value, mask, scale, is_causal=is_causal, rate=rate)
