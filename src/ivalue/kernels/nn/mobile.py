"""The fused layers that `optimize_for_mobile` puts in a model."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Any

from ivalue.kernels.math.products import linear
from ivalue.kernels.nn.activations import hardtanh
from ivalue.kernels.nn.convolution import convolve, convolve_transposed
from ivalue.kernels.support.layers import Layer
from ivalue.kernels.support.packed import MobileConv, MobileLinear, MobileTransposedConv, Packed
from ivalue.operators.kernel_table import kernel
from ivalue.tensors.bridge import Array


def _prepare(packed: Packed) -> Layer:
    *options, low, high = packed.state
    if isinstance(packed, MobileTransposedConv):
        options[5:] = options[6], options[5]  # the operator takes its groups before its dilation
        layer = convolve_transposed(*options)
    else:
        layer = convolve(*options) if isinstance(packed, MobileConv) else linear(*options)
    if low is None and high is None:
        return layer
    bounds = -inf if low is None else low, inf if high is None else high

    def run(x: Array) -> Any:
        result = layer(x)
        return hardtanh(result, *bounds, out=result)

    return run


def _pack(cls: type[Packed], *state: Any) -> Packed:
    return cls(tuple(item.copy() if hasattr(item, "copy") else item for item in state))


def _run(x: Array, packed: Packed) -> Array:
    return packed.prepared(_prepare)(x)


_CLASSES = {"linear": MobileLinear, "conv2d": MobileConv, "conv2d_transpose": MobileTransposedConv}
for _name, _cls in _CLASSES.items():
    kernel(f"prepacked::{_name}_clamp_prepack")(partial(_pack, _cls))
    kernel(f"prepacked::{_name}_clamp_run")(_run)
