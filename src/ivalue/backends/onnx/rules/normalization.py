"""Softmax and the normalization layers. In float64 they decompose: ONNX keeps eps in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Var
from ivalue.backends.onnx.writer import Writer
from ivalue.passes.builder.handles import Tensor, is_known, leaves
from ivalue.types.dtypes import DType

rule("softmax.int")(lambda g, x, dim, _: g.op("Softmax", x, axis=dim))
rule("log_softmax.int")(lambda g, x, dim, _: g.op("LogSoftmax", x, axis=dim))


def _is_plain(x: Tensor, *rest: Any) -> bool:
    """Whether all its tensors are float32 or all float16, and its options are known."""
    others = list(leaves(rest))
    is_alike = all(it.dtype is x.dtype if isinstance(it, Tensor) else is_known(it) for it in others)
    return is_alike and x.dtype in (DType.float32, DType.float16) and 0 not in x.shape


def _given_or_filled(g: Writer, given: Var | None, value: int, sizes: list[Any], like: Var) -> Var:
    if given is not None:
        return given
    if any(isinstance(it, Var) for it in sizes):
        return g.full(sizes, value, like.dtype)
    return g.constant(np.full(sizes, value, like.dtype.numpy))


@rule("layer_norm", when=_is_plain)
def layer_norm(g: Writer, x: Var, sizes: list[int], weight: Any, bias: Any, *rest: Any) -> Var:
    weight = _given_or_filled(g, weight, 1, sizes, x)
    return g.op("LayerNormalization", x, weight, bias, axis=-len(sizes), epsilon=float(rest[0]))


@rule("rms_norm", when=_is_plain)
def rms_norm(g: Writer, x: Var, sizes: list[int], weight: Var | None, eps: float | None) -> Var:
    eps = float(np.finfo(np.float32).eps if eps is None else eps)
    return g.op(
        "RMSNormalization",
        x,
        _given_or_filled(g, weight, 1, sizes, x),
        axis=-len(sizes),
        epsilon=eps,
    )


def _affine(g: Writer, x: Var, channels: Any, weight: Var | None, bias: Var | None) -> list[Var]:
    return [
        _given_or_filled(g, weight, 1, [channels], x),
        _given_or_filled(g, bias, 0, [channels], x),
    ]


@rule("batch_norm", when=lambda x, *rest: _is_plain(x, *rest) and not rest[4])
def batch_norm(g: Writer, x: Var, weight: Any, bias: Any, mean: Var, var: Var, *rest: Any) -> Var:
    affine = _affine(g, x, g.size(x, 1), weight, bias)
    return g.op("BatchNormalization", x, *affine, mean, var, epsilon=float(rest[2]))


def _is_by_instance(x: Tensor, *rest: Any) -> bool:
    return _is_plain(x, *rest) and x.rank > 2 and rest[2] is rest[3] is None and rest[4]


@rule("instance_norm", when=_is_by_instance)
def instance_norm(g: Writer, x: Var, weight: Var | None, bias: Var | None, *rest: Any) -> Var:
    affine = _affine(g, x, g.size(x, 1), weight, bias)
    return g.op("InstanceNormalization", x, *affine, epsilon=float(rest[4]))


@rule("group_norm", when=_is_plain)
def group_norm(g: Writer, x: Var, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Var:
    """Runtimes fuse this form, and have no kernel of their own for GroupNormalization."""
    grouped, affine = g.op("Reshape", x, [0, groups, -1]), _affine(g, x, groups, None, None)
    result = g.op("InstanceNormalization", grouped, *affine, epsilon=float(eps))
    result, column = g.op("Reshape", result, g.op("Shape", x)), [-1, *[1] * (x.rank - 2)]
    result = result if weight is None else result * g.reshape(weight, column)
    return result if bias is None else result + g.reshape(bias, column)
