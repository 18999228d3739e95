"""Layers with quantized weights and float32 inputs: linear, recurrent and embedding.

The integers are multiplied as float32, in which BLAS adds them without rounding up to 2**24.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ivalue.errors import brief
from ivalue.kernels.math.products import linear, plan_affine
from ivalue.kernels.nn.activations import relu
from ivalue.kernels.nn.bags import bag_sums, bags_at
from ivalue.kernels.nn.embeddings import check_indices
from ivalue.kernels.nn.recurrent import register_stack
from ivalue.kernels.nn.recurrent_cells import CELLS, Cell, CellWeights, single_step
from ivalue.kernels.quantized.quantization import centred, choose_mapping, quantized
from ivalue.kernels.support.checks import require, require_rank, require_shape, unsupported
from ivalue.kernels.support.layers import Layer, planned_for
from ivalue.kernels.support.packed import PackedCell, PackedEmbedding, PackedLinear
from ivalue.operators.kernel_table import kernel, staged_kernel
from ivalue.operators.promotion import FLOAT32
from ivalue.tensors.basics import clone
from ivalue.tensors.bridge import Array
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.types.dtypes import DType

_LARGEST_HALF = 65504


def integer_matrix(packed: PackedLinear) -> tuple[Array, Array]:
    """Return the weight as a matrix to multiply rows by, in units of the returned scales."""
    weight = quantized(packed.state[0])
    require(len(weight.shape) == 2 and not weight.axis, "expected a matrix, quantized by rows")
    require_shape(packed.bias(), "a bias", weight.shape[:1])
    return centred(weight).T, np.asarray(weight.scale, FLOAT32)[()]


def half_weight(weight: Array) -> Array:
    return weight.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16).astype(FLOAT32)


def _prepare_linear(packed: PackedLinear, reduce_range: bool) -> Layer:
    weight, bias = packed.state
    if not isinstance(weight, QuantizedTensor):
        return linear(half_weight(weight), bias)
    matrix, weight_scales = packed.prepared(integer_matrix)
    most, single, one = 127 if reduce_range else 255, np.float32, np.float32(1)

    def plan(shape: tuple[int, ...]) -> Layer:
        multiply = plan_affine(matrix, None, shape)

        def run(x: Array) -> Array:
            exact, zero_point = choose_mapping(x, 0, most)
            scale, zero = single(exact), np.array(zero_point, FLOAT32)
            units = x * (one / scale)
            # Torch rounds after adding the zero point, and can overshoot only at the top.
            units += zero
            np.rint(units, units)
            if not reduce_range:
                units.clip(0, most, units)
            units -= zero
            result = multiply(units)
            result *= weight_scales * scale
            if bias is not None:
                result += bias
            return result

        return run

    return planned_for(FLOAT32, plan)


@staged_kernel("quantized::linear_dynamic", "quantized::linear_dynamic_fp16")
def linear_dynamic(packed: PackedLinear, reduce_range: bool = False) -> Layer:
    return packed.prepared(_prepare_linear, reduce_range)


@kernel("quantized::linear_relu_dynamic", "quantized::linear_relu_dynamic_fp16")
def _linear_relu_dynamic(x: Array, packed: PackedLinear, reduce_range: bool = False) -> Any:
    result = linear_dynamic(packed, reduce_range)(x)
    return relu(result, out=result)


@kernel("quantized::linear_prepack")
def _pack_linear(weight: Any, bias: Array | None) -> PackedLinear:
    require(quantized(weight).dtype is DType.qint8, f"expected a qint8 weight, got {weight.dtype}")
    return PackedLinear((clone(weight), bias))


@kernel("quantized::linear_prepack_fp16")
def _pack_half_linear(weight: Array, bias: Array | None) -> PackedLinear:
    require_rank(weight, "a weight", 2)
    return PackedLinear((half_weight(weight), bias))


@kernel("quantized::linear_unpack", "quantized::linear_unpack_fp16")
def _unpack_linear(packed: PackedLinear) -> tuple[Any, Any]:
    return clone(packed.state[0]), packed.bias()


@kernel("quantized::make_quantized_cell_params_dynamic")
def _pack_cell(w_ih: Any, w_hh: Any, b_ih: Array, b_hh: Array, reduce_range: bool) -> PackedCell:
    return PackedCell(("quantized_dynamic", [b_ih, b_hh], [], [int(reduce_range)], [w_ih, w_hh]))


@kernel("quantized::make_quantized_cell_params_fp16")
def _pack_half_cell(w_ih: Any, w_hh: Any) -> PackedCell:
    return PackedCell(("quantized_fp16", [], [], [], [w_ih, w_hh]))


def _cell_weights(w_ih: PackedLinear, w_hh: PackedLinear, reduce_range: bool) -> CellWeights:
    from_input, from_hidden = (linear_dynamic(w, reduce_range) for w in (w_ih, w_hh))
    return CellWeights(FLOAT32, w_ih.state[0].shape[0], lambda _: from_input, lambda _: from_hidden)


def _split_cells(_cell: Cell, params: list[Any], _biases: bool, count: int) -> list[CellWeights]:
    require(len(params) == count, f"expected {count} cells, got {len(params)}")
    cells = []
    for packed in params:
        kind, _, _, flags, weights = packed.state
        if kind not in ("quantized_dynamic", "quantized_fp16"):
            raise unsupported(f"a recurrent cell of the kind {brief(kind)}")
        cells.append(_cell_weights(weights[0], weights[1], any(flags)))
    return cells


def _prepare_cell(cell: Cell, w_ih: Any, w_hh: Any, *_packed_biases: Array) -> Callable[..., Any]:
    return single_step(cell, _cell_weights(w_ih, w_hh, reduce_range=True))


for _name, _cell in CELLS.items():
    staged_kernel(f"quantized::quantized_{_name}_cell_dynamic", varying=(0, 1))(
        partial(_prepare_cell, _cell)
    )
for _name in ("lstm", "gru"):
    register_stack(f"aten::quantized_{_name}", CELLS[_name], _split_cells)


@kernel("quantized::embedding_bag_prepack")
def _pack_embedding(weight: Any) -> PackedEmbedding:
    bits = 4 if quantized(weight).dtype is DType.quint4x2 else 8
    return PackedEmbedding((1, [clone(weight)], [], [bits]))


kernel("quantized::embedding_bag_unpack")(lambda packed: clone(packed.unpack()))


@kernel("quantized::embedding_byte", "quantized::embedding_4bit")
def _embed(packed: PackedEmbedding, indices: Array, is_pruned: bool) -> Array:
    table = quantized(packed.unpack())
    if is_pruned or table.axis != 0 or len(table.shape) != 2:
        raise unsupported("an embedding that is pruned, or not quantized row by row,")
    check_indices(indices, table.shape[0])
    rows, scales, zeros = (
        table.int_repr,
        table.scale[indices, None],
        table.zero_point[indices, None],
    )
    offsets = -zeros * scales
    if table.dtype is DType.quint4x2:  # whose scales and offsets torch keeps in half precision
        pairs = rows.reshape(table.shape[0], -1)[indices, :, None] >> np.arange(0, 8, 4) & 15
        rows = pairs.reshape(*indices.shape, table.shape[1])
        return np.asarray(rows * half_weight(scales) + half_weight(offsets), FLOAT32)
    return np.asarray(rows[indices] * scales + offsets, FLOAT32)


@kernel("quantized::embedding_bag_byte", "quantized::embedding_bag_4bit")
def _embed_bags(
    packed: PackedEmbedding,
    indices: Array,
    offsets: Array | None,
    _scale_grad_by_freq: bool,
    _mode: int,
    is_pruned: bool,
    sample_weights: Array | None,
    mapping: Array | None,
    includes_last: bool,
) -> Array:
    """Sum the bags, as torch does whatever the mode."""
    rows = _embed(packed, indices.ravel(), is_pruned or mapping is not None)
    weights = None if sample_weights is None else sample_weights.reshape(len(rows))
    if offsets is None:
        require_rank(indices, "indices without offsets", 2)
        offsets, includes_last = np.arange(len(indices)) * indices.shape[1], False
    return bag_sums(rows, np.arange(len(rows)), weights, bags_at(offsets, len(rows), includes_last))
