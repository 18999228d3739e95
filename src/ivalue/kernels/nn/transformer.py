"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoder` use in inference.

With a padding mask, the encoder passes its layers a nested tensor of the unpadded sequences.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ivalue.kernels.math.products import linear
from ivalue.kernels.nn.activations import gelu, relu
from ivalue.kernels.nn.attention import additive_mask, attend, attention_weights
from ivalue.kernels.nn.normalization import layer_norm
from ivalue.kernels.support.casting import cast, widen
from ivalue.kernels.support.checks import require, require_rank, require_shape, unsupported
from ivalue.kernels.support.layers import Layer
from ivalue.operators.kernel_table import kernel, staged_kernel
from ivalue.operators.promotion import BOOL, INT64
from ivalue.tensors.bridge import Array
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.tensor_record import UNDEFINED

_PADDING_MASK = 1


def _split_heads(x: Array, heads: int) -> Array:
    return widen(x).reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _join_heads(x: Array, like: Array) -> Array:
    return cast(x.swapaxes(1, 2).reshape(like.shape), like.dtype)


def _score_mask(mask: Array | None, kind: int | None, query: Array) -> Array | None:
    """These operators take any nonzero element, even of a float mask, to forbid attention."""
    if mask is None:
        return None
    bias = additive_mask(mask == 0, query.dtype)
    return bias[:, None, None] if mask.ndim == 2 and kind == _PADDING_MASK else bias


def _check_projection(width: int, heads: int, weight: Array) -> None:
    require(heads > 0 and not width % heads, f"{width} features do not divide into {heads} heads")
    require_shape(weight, "qkv_weight", (3 * width, width))


@staged_kernel("aten::_native_multi_head_attention", varying=(0, 1, 2, 9, 12))
def multi_head_attention(
    width: int,
    heads: int,
    qkv_weight: Array,
    qkv_bias: Array,
    out_weight: Array,
    out_bias: Array,
    need_weights: bool,
    average_weights: bool,
) -> Callable[..., tuple[Array, Any]]:
    _check_projection(width, heads, qkv_weight)
    projections = list(map(linear, np.split(qkv_weight, 3), np.split(qkv_bias, 3)))
    project_out, scale = linear(out_weight, out_bias), (width // heads) ** -0.5

    def run(query: Any, key: Array, value: Array, mask: Array | None, kind: int | None) -> Any:
        if isinstance(query, NestedTensor):
            raise unsupported("multi-head attention on a nested tensor")
        require_rank(query, "a query", 3)
        require(query.shape == key.shape == value.shape, "query, key and value differ in shape")
        pairs = zip(projections, (query, key, value), strict=True)
        q, k, v = (_split_heads(project(x), heads) for project, x in pairs)
        bias = _score_mask(mask, kind, q)
        if not need_weights:
            mixed = attend(q, k, v, bias, scale, masked_is_zero=False)
            return project_out(_join_heads(mixed, query)), UNDEFINED
        weights, totals = attention_weights(q, k, scale, bias, False)
        weights /= totals
        reported = cast(weights.mean(1) if average_weights else weights, query.dtype)
        return project_out(_join_heads(weights @ v, query)), reported

    return run


@staged_kernel("aten::_transformer_encoder_layer_fwd", varying=(0, 18, 19))
def encoder_layer(width: int, heads: int, *parameters: Any) -> Callable[..., Any]:
    """Prepare self-attention and a feed-forward network, each with a residual and a norm."""
    _check_projection(width, heads, parameters[0])
    project_in, project_out = linear(*parameters[0:2]), linear(*parameters[2:4])
    use_gelu, norm_first, eps = parameters[4:7]
    norms = [layer_norm([width], parameters[at], parameters[at + 1], eps) for at in (7, 9)]
    expand, contract = linear(*parameters[11:13]), linear(*parameters[13:15])

    def feed_forward(x: Array) -> Array:
        hidden = expand(x)
        return contract(gelu(hidden, "none", out=hidden) if use_gelu else relu(hidden, out=hidden))

    def residual(block: Layer, norm: Layer, x: Array) -> Array:
        result = block(norm(x) if norm_first else x)
        result += x
        return result if norm_first else norm(result)

    def run(source: Any, mask: Array | None, kind: int | None) -> Any:
        if isinstance(source, NestedTensor):
            return _nest([run(sequence[None], None, None)[0] for sequence in source.unbind()])
        require_rank(source, "an input", 3)

        def attend_to_self(x: Array) -> Array:
            qkv = _split_heads(project_in(x), 3 * heads)
            q, k, v = qkv[:, :heads], qkv[:, heads:-heads], qkv[:, -heads:]
            bias, scale = _score_mask(mask, kind, q), (width // heads) ** -0.5
            return project_out(_join_heads(attend(q, k, v, bias, scale, masked_is_zero=False), x))

        return residual(feed_forward, norms[1], residual(attend_to_self, norms[0], source))

    return run


def _nest(matrices: Sequence[Array]) -> NestedTensor:
    sizes = np.array([matrix.shape for matrix in matrices], INT64)
    strides = np.stack([sizes[:, 1], np.ones_like(sizes[:, 1])], 1)
    counts = sizes.prod(1)
    return NestedTensor(sizes, strides, counts.cumsum() - counts, np.concatenate(matrices, None))


@kernel("aten::_nested_tensor_from_mask_left_aligned")
def _is_left_aligned(x: Array, mask: Array) -> bool:
    require_rank(x, "an input", 3)
    require_shape(mask, "a mask", x.shape[:2])
    require(mask.dtype == BOOL, f"expected a mask of dtype bool, got {mask.dtype}")
    return not (mask[:, 1:] > mask[:, :-1]).any()


@kernel("aten::_nested_tensor_from_mask")
def _nest_by_mask(x: Array, mask: Array, must_be_aligned: bool) -> NestedTensor:
    require(_is_left_aligned(x, mask) or not must_be_aligned, "the mask has gaps")
    lengths = np.logical_and.accumulate(mask, 1).sum(1)
    return _nest([sequence[:length] for sequence, length in zip(x, lengths, strict=True)])


@kernel("aten::to_padded_tensor")
def _to_padded(nested: Any, fill: float, shape: Sequence[int] | None) -> Array:
    require(isinstance(nested, NestedTensor), "expected a nested tensor")
    tensors = nested.unbind()
    least = [len(tensors), *nested.parts[0].max(0).tolist()]
    fits = shape is None or (len(shape) == len(least) and np.greater_equal(shape, least).all())
    require(fits, f"the output size must be at least {least}")
    result = np.full(shape or least, cast(fill, tensors[0].dtype))
    for slot, tensor in zip(result, tensors, strict=False):
        slot[tuple(map(slice, tensor.shape))] = tensor
    return result
