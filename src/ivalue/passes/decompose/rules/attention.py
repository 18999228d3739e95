"""Attention, and the fused layers of `torch.nn` that are made of it."""

from __future__ import annotations

import math
from typing import Any

from ivalue.passes.builder.handles import Tensor, call
from ivalue.passes.decompose.operands import cast, where, wide_dtype, widened
from ivalue.passes.decompose.rules.creation import offsets
from ivalue.passes.decompose.rules.layers import safe_softmax
from ivalue.passes.decompose.table import decomposition
from ivalue.types.dtypes import DType

_KEY_PADDING = 1


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: Any) -> Tensor:
    scale = cast(query.shape[-1], query.dtype).rsqrt() if scale is None else scale
    scores: Tensor = (query * scale) @ key.mT()
    if is_causal:
        scores = where(offsets(*scores.shape[-2:]) <= 0, scores, -math.inf)
    if mask is None:
        return scores
    return where(mask, scores, -math.inf) if mask.dtype is DType.bool else scores + mask


def _for_all_heads(query: Tensor, x: Tensor) -> Tensor:
    return x.repeat_interleave(query.shape[-3] // x.shape[-3], -3)


@decomposition("scaled_dot_product_attention")
@widened
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
) -> Tensor:
    rate, is_causal, scale, shares_heads = options
    if shares_heads:
        key, value = _for_all_heads(query, key), _for_all_heads(query, value)
    scores = _scores(query, key, mask, is_causal, scale)
    weights = scores.softmax(-1) if mask is None else safe_softmax(scores, -1)
    return weights.dropout(rate, True) @ value


@decomposition("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    rate, is_causal, mask, scale = options
    key, value = _for_all_heads(query, key), _for_all_heads(query, value)
    result = query.scaled_dot_product_attention(key, value, mask, rate, is_causal, scale=scale)
    query, key = (cast(it, wide_dtype(query.dtype)) for it in (query, key))
    return result, _scores(query, key, mask, is_causal, scale).logsumexp([-1])


@decomposition("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    in_weight, in_bias, out_weight, out_bias, mask, needs_weights, averages, mask_type = rest
    if query is key is value:
        parts = call("chunk.", query.linear(in_weight, in_bias), 3, -1)
    else:
        weights, biases = (call("chunk.", it, 3, 0) for it in (in_weight, in_bias))
        parts = [
            call("linear.", *it) for it in zip((query, key, value), weights, biases, strict=True)
        ]
    q, k, v = (it.unflatten(-1, [heads, width // heads]).transpose(1, 2) for it in parts)
    if mask is not None:  # here it says what is hidden
        is_by_key = mask.rank == 2 and mask_type == _KEY_PADDING
        mask = ~cast(mask[:, None, None, :] if is_by_key else mask, DType.bool)
    chances = None
    if needs_weights or mask is not None:  # a row that is all hidden gives NaN
        chances = _scores(q, k, mask, False, None).softmax(-1)
    mixed = q.scaled_dot_product_attention(k, v) if chances is None else chances @ v
    result = mixed.transpose(1, 2).flatten(2).linear(out_weight, out_bias)
    if chances is None or not needs_weights:
        return result, None
    return result, chances.mean([1]) if averages else chances


@decomposition("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norms, layers, (mask, mask_type) = rest[7:11], rest[11:15], rest[15:]

    def attend(y: Tensor) -> Tensor:
        options = *projections, mask, False, False, mask_type
        return multi_head_attention(y, y, y, width, heads, *options)[0]

    def feed(y: Tensor) -> Tensor:
        hidden = y.linear(*layers[:2])
        return (hidden.gelu() if uses_gelu else hidden.relu()).linear(*layers[2:])

    for block, norm in (attend, norms[:2]), (feed, norms[2:]):
        if norm_first:
            x = x + block(x.layer_norm([width], *norm, eps))
        else:
            x = (x + block(x)).layer_norm([width], *norm, eps)
    return x
