"""The fused layers that `optimize_for_mobile` puts in a model.

Most builds of torch lack them, so these kernels take torch tensors too.
"""

from __future__ import annotations

from copy import copy
from functools import partial
from math import inf
from typing import Any

from ivalue.kernels.math.products import linear
from ivalue.kernels.nn.activations import hardtanh
from ivalue.kernels.nn.convolution import convolve, convolve_transposed
from ivalue.kernels.support.layers import Layer
from ivalue.kernels.support.packed import MobileConv, MobileLinear, MobileTransposedConv, Packed
from ivalue.operators.kernel_table import kernel
from ivalue.tensors.bridge import Array, is_torch_tensor, require_torch


def unpacked(packed: Packed) -> tuple[list[Any], Any, Any]:
    """Return the arguments of the plain operator, after its input, and the bounds of the output."""
    *options, low, high = packed.state
    if isinstance(packed, MobileTransposedConv):
        options[5:] = options[6], options[5]  # the operator takes its groups before its dilation
    return options, low, high


def _prepare_on_torch(packed: Packed) -> Layer:
    torch, (options, low, high) = require_torch(), unpacked(packed)
    layer = {
        MobileLinear: torch.nn.functional.linear,
        MobileConv: torch.conv2d,
        MobileTransposedConv: torch.conv_transpose2d,
    }[type(packed)]
    if low is None and high is None:
        return lambda x: layer(x, *options)
    return lambda x: layer(x, *options).clamp_(low, high)


def _prepare(packed: Packed) -> Layer:
    options, low, high = unpacked(packed)
    if isinstance(packed, MobileTransposedConv):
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
    return cls(tuple(item.clone() if is_torch_tensor(item) else copy(item) for item in state))


def _run(x: Array, packed: Packed) -> Array:
    return packed.prepared(_prepare_on_torch if is_torch_tensor(x) else _prepare)(x)


_CLASSES = {"linear": MobileLinear, "conv2d": MobileConv, "conv2d_transpose": MobileTransposedConv}
for _name, _cls in _CLASSES.items():
    kernel(f"prepacked::{_name}_clamp_prepack")(partial(_pack, _cls))
    kernel(f"prepacked::{_name}_clamp_run")(_run)
