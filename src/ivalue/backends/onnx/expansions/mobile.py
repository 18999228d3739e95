"""The fused layers that `optimize_for_mobile` puts in a model."""

from __future__ import annotations

from functools import partial

from ivalue.backends.onnx.expansions.table import expansion
from ivalue.kernels.nn.mobile import unpacked
from ivalue.kernels.support.packed import Packed
from ivalue.passes.builder.handles import BUILDER, Tensor, tensor_op


def run(name: str, x: Tensor, packed: Packed) -> Tensor:
    options, low, high = unpacked(packed)
    x = tensor_op(name, x, *BUILDER.get().known(options))
    if high is None and low in (None, 0):
        return x if low is None else x.relu()
    return x.clamp(low, high)


expansion("prepacked::linear_clamp_run")(partial(run, "linear."))
expansion("prepacked::conv2d_clamp_run")(partial(run, "conv2d."))
expansion("prepacked::conv2d_transpose_clamp_run")(partial(run, "conv_transpose2d.input"))
