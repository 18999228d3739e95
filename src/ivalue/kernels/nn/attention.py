"""Scaled dot-product attention."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.nn.dropout import dropout
from ivalue.kernels.nn.softmax import exponentiate
from ivalue.kernels.support.casting import in_opmath
from ivalue.kernels.support.checks import require, require_kind, require_same_dtype
from ivalue.kernels.support.layers import constant
from ivalue.kernels.support.pieces import CACHED_ELEMENTS, Index, tiles
from ivalue.kernels.support.windows import make_window, patches
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import BOOL, FLOAT32, Dtype
from ivalue.tensors.bridge import Array

_FEWEST_QUERIES = 128
"""Fewer rows at a time make the products slow."""


def additive_mask(is_allowed: Array, dtype: Dtype) -> Array:
    """Return 0 where attention is allowed and -inf elsewhere."""
    return np.where(is_allowed, constant(0, dtype), constant(-np.inf, dtype))


def attention_weights(
    query: Array, key: Array, scale: float, mask: Array | None, masked_is_zero: bool
) -> tuple[Array, Array]:
    """Return the weights, not yet divided by their sums, and those sums."""
    factor = constant(scale, query.dtype)
    if _has_few_keys(key):
        scores = np.matmul(query, key.mT, order="C")
        scores *= factor
    else:
        scores = np.matmul(query * factor, key.mT, order="C")
    if mask is not None:
        scores += mask
    weights = np.empty_like(scores)
    return weights, exponentiate(scores, -1, weights, masked_is_zero=masked_is_zero)


def _has_few_keys(key: Array) -> bool:
    """Whether a pass over the scores costs less than one over the short rows of the heads."""
    return bool(key.shape[-2] <= 3 * key.shape[-1])


def _causal_mask(span: range, keys: int, dtype: Dtype) -> Array:
    """Return the mask of the queries in `span`. Each of its rows is the last one, shifted."""
    line = additive_mask(np.arange(keys + len(span) - 1) < span.stop, dtype)
    mask = patches(make_window([len(span)], [1], [0], [1]), line, (keys,))[::-1]
    return mask.copy() if mask.size <= CACHED_ELEMENTS // 8 else mask


@lru_cache(maxsize=32)
def _tiling(
    shape: tuple[int, ...], keys: int, is_causal: bool, dtype: Dtype
) -> list[tuple[Index, Index, Array | None]]:
    """Return each tile's index among the queries and among the keys, and its causal mask."""
    pieces = list(tiles(shape, max(2 * CACHED_ELEMENTS // keys, _FEWEST_QUERIES)))
    if not is_causal:
        return [(piece, piece[:-1], None) for piece in pieces]
    spans = [range(shape[-1])[piece[-1]] for piece in pieces]
    masks = {span: _causal_mask(span, min(span.stop, keys), dtype) for span in set(spans)}
    # Keys past a tile's last query are masked for all of it, so they are left out.
    return [
        (piece, (*piece[:-1], slice(span.stop)), masks[span])
        for piece, span in zip(pieces, spans, strict=True)
    ]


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
    shape, keys = query.shape[:-1], key.shape[-2]
    result = np.empty_like(query, shape=(*shape, value.shape[-1]))
    if not (keys and result.size):
        return np.zeros_like(result)
    tiling = _tiling(shape, keys, is_causal, query.dtype)
    is_tiled = len(tiling) > 1
    if mask is not None and is_tiled:
        mask = np.broadcast_to(mask, (*shape, keys))
    for piece, seen, causal in tiling:
        bias = causal if mask is None else mask[piece] if is_tiled else mask
        weights, totals = attention_weights(query[piece], key[seen], scale, bias, masked_is_zero)
        if rate:
            weights = dropout(weights, rate, True)
        if _has_few_keys(value):
            weights /= totals
            np.matmul(weights, value[seen], result[piece])
        else:
            np.divide(weights @ value[seen], totals, result[piece])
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
        key, value = (np.broadcast_to(x, lead + x.shape[-2:]) for x in (key, value))
        if query.shape[:-2] != lead:
            query = np.broadcast_to(query, lead + query.shape[-2:]).copy()
    if scale is None:
        scale = (query.shape[-1] or 1) ** -0.5
    return attend(query, key, value, mask, scale, is_causal=is_causal, rate=rate)
