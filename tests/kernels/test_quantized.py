"""Quantized operators, each run through torch and through ours by the same code."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

import ivalue
from ivalue.kernels.support import packed
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.torch_records import as_record
from tests.models.comparing import as_arrays, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUINT8, QINT8 = 13, 12


class Side:
    """Makes the same tensors and calls, in torch or on NumPy."""

    def __init__(self, is_torch):
        self.wrap = torch.from_numpy if is_torch else np.asarray
        ops = torch.ops if is_torch else ivalue.ops
        self.aten, self.quantized = ops.aten, ops.quantized

    def noise(self, *shape):
        return self.wrap(np.random.default_rng(shape).standard_normal(shape, np.float32))

    def activations(self, *shape, scale=0.05):
        return self.aten.quantize_per_tensor(self.noise(*shape), scale, 60, QUINT8)

    def weights(self, *shape, by_channel=False):
        if not by_channel:
            return self.aten.quantize_per_tensor(self.noise(*shape), 0.07, 0, QINT8)
        scales, zeros = np.linspace(0.06, 0.1, shape[0]), np.zeros(shape[0], np.int64)
        return self.aten.quantize_per_channel(
            self.noise(*shape), self.wrap(scales), self.wrap(zeros), 0, QINT8
        )


def assert_agree(compute):
    theirs, ours = compute(Side(True)), compute(Side(False))
    if not getattr(theirs, "is_quantized", False):
        assert_close(ours, as_arrays(theirs), 1e-5)
        return
    assert isinstance(ours, QuantizedTensor)
    assert (ours.scale, ours.zero_point) == (pytest.approx(theirs.q_scale()), theirs.q_zero_point())
    assert ours.shape == theirs.shape
    # A value half way between two levels may round either way.
    errors = abs(ours.int_repr.astype(int) - theirs.int_repr().numpy())
    assert errors.max() <= 1
    assert errors.mean() < 0.02


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("name", ["linear_dynamic", "linear_relu_dynamic"])
@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1, 9), (1, -9), (1e-4, 0), (0, 0)])
def test_dynamic_linear(name, by_channel, factor, offset):
    def compute(s):
        weights = s.quantized.linear_prepack(
            s.weights(7, 40, by_channel=by_channel), s.noise(7) * factor
        )
        return getattr(s.quantized, name)(s.noise(3, 5, 40) * factor + offset, weights, True)

    assert_agree(compute)


def test_half_precision_linear():
    def compute(s):
        weights = s.quantized.linear_prepack_fp16(s.noise(7, 40), s.noise(7))
        result = s.quantized.linear_dynamic_fp16(s.noise(5, 40), weights)
        return result, s.quantized.linear_unpack_fp16(weights)

    assert_agree(compute)


@pytest.mark.parametrize(
    ("name", "gates"), [("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)]
)
def test_dynamic_cells(name, gates):
    def compute(s):
        bias, state = s.noise(5 * gates), s.noise(2, 5)
        weights = [s.quantized.linear_prepack(s.weights(5 * gates, n), bias) for n in (4, 5)]
        cell = getattr(s.quantized, f"quantized_{name}_cell_dynamic")
        return cell(
            s.noise(2, 4), [state, state] if name == "lstm" else state, *weights, bias, bias
        )

    assert_agree(compute)


def test_embeddings():
    def compute(s):
        scales, zeros = abs(s.noise(9)) / 50 + 0.02, s.noise(9) + 100
        table = s.quantized.embedding_bag_prepack(
            s.aten.quantize_per_channel(s.noise(9, 8), scales, zeros, 0, QUINT8)
        )
        indices, offsets = s.wrap(np.array([8, 0, 3, 3, 1])), s.wrap(np.array([0, 2, 2]))
        bags = s.quantized.embedding_bag_byte(
            table, indices, offsets, per_sample_weights=s.noise(5)
        )
        return bags, s.quantized.embedding_byte(table, indices)

    assert_agree(compute)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", ["conv{}d", "conv{}d_relu", "conv_transpose{}d"])
def test_static_convolutions(name, rank):
    def compute(s):
        is_transposed = "transpose" in name
        pack = getattr(s.quantized, name.removesuffix("_relu").format(rank) + "_prepack")
        weight = s.weights(4, 2, *[3] * rank, by_channel=not is_transposed)
        lists = [[2] * rank, *[[1] * rank] * (2 + is_transposed)]
        weights = pack(weight, s.noise(4), *lists, 2)
        return getattr(s.quantized, name.format(rank))(
            s.activations(2, 4, *[7] * rank), weights, 0.2, 100
        )

    assert_agree(compute)


OF_ONE_TENSOR = {
    "linear": lambda s, x: s.quantized.linear(
        x, s.quantized.linear_prepack(s.weights(5, 8), s.noise(5)), 0.1, 90
    ),
    "add_relu": lambda s, x: s.quantized.add_relu(
        x, s.activations(2, 4, 6, 8, scale=0.033), 0.07, 50
    ),
    "mul": lambda s, x: s.quantized.mul(x, s.activations(2, 4, 1, 1), 0.031, 50),
    "add_scalar": lambda s, x: s.quantized.add_scalar(x, 1.0),
    "add_large_scalar": lambda s, x: s.quantized.add_scalar(x, 7.0),
    "mul_scalar": lambda s, x: s.quantized.mul_scalar(x, -0.5),
    "cat": lambda s, x: s.quantized.cat([x, s.activations(2, 1, 6, 8, scale=0.02)], 1, 0.033, 70),
    "hardswish": lambda s, x: s.quantized.hardswish(x, 0.031, 20),
    "batch_norm": lambda s, x: s.quantized.batch_norm2d(x, *[abs(s.noise(4))] * 4, 1e-5, 0.04, 99),
    "layer_norm": lambda s, x: s.quantized.layer_norm(
        x, [8], s.noise(8), s.noise(8), 1e-5, 0.04, 99
    ),
    "relu_": lambda s, x: [s.aten.relu_(x), x][1],
    "hardtanh": lambda s, x: s.aten.hardtanh(x, 0.0, 1.0),
    "sigmoid": lambda s, x: s.aten.sigmoid(x),
    "tanh": lambda s, x: s.aten.tanh(x),
    "max_pool": lambda s, x: s.aten.max_pool2d(x, [3, 3], [2, 2], [1, 1]),
    "avg_pool": lambda s, x: s.aten.avg_pool2d(x, [2, 2]),
    "adaptive_avg_pool": lambda s, x: s.aten.adaptive_avg_pool2d(x, [1, 1]),
    "upsample": lambda s, x: s.aten.upsample_nearest2d(x, [12, 16]),
    "flatten": lambda s, x: s.aten.flatten(x, 1),
    "stack": lambda s, x: s.aten.stack([x, s.activations(2, 4, 6, 8, scale=0.02)], 1),
    "view_as": lambda s, x: s.aten.view_as(x, s.activations(8, 48)),
    "repeat_interleave": lambda s, x: s.aten.repeat_interleave(x, 2, 1),
    "topk": lambda s, x: s.aten.topk(x, 3)[0],
    "comparisons": lambda s, x: (s.aten.gt(x, 0.12), s.aten.eq(x, s.aten.relu(x))),
    "relu6": lambda s, x: s.quantized.relu6(s.activations(500, scale=0.01)),
    "readers": lambda s, x: (
        s.aten.int_repr(x),
        s.aten.q_zero_point(x),
        s.aten.dequantize(x),
        s.aten.size(x),
    ),
    "dynamic_mapping": lambda s, x: s.aten.quantize_per_tensor_dynamic(s.noise(50), QINT8, True),
    "fake": lambda s, x: s.aten.fake_quantize_per_tensor_affine(s.noise(50), 0.01, 3, -128, 127),
}


@pytest.mark.parametrize("name", OF_ONE_TENSOR)
def test_static_operator(name):
    assert_agree(lambda s: OF_ONE_TENSOR[name](s, s.activations(2, 4, 6, 8)))


def test_ties_round_as_in_torch_under_an_odd_zero_point():
    if torch.quantize_per_tensor(torch.tensor(0.5), 1.0, 1, torch.qint8).int_repr() != 2:
        pytest.skip("this torch rounds before it adds the zero point, where FBGEMM rounds after")

    def results(s):
        x = s.wrap(np.arange(-64, 64, dtype=np.float32).reshape(2, 64) / 4)
        fine = s.aten.quantize_per_tensor(x, 0.25, 65, QUINT8)
        return (
            s.aten.quantize_per_tensor(x, 0.5, 33, QINT8),
            s.aten.quantize_per_channel(x, s.wrap(np.ones(2)), s.wrap(np.full(2, 33)), 0, QUINT8),
            s.quantized.cat([fine, fine], 0, 0.5, 33),
            s.quantized.add(fine, fine, 1.0, 33),
            s.aten.hardtanh(fine, -0.375, 0.625),
            s.aten.constant_pad_nd(fine, [1, 1], 0.625),
            s.aten.threshold(fine, 0, 0.625),
        )

    for ours, theirs in zip(results(Side(False)), results(Side(True)), strict=True):
        np.testing.assert_array_equal(ours.int_repr, theirs.int_repr())


def test_each_version_of_a_convolutions_state_means_the_same():
    weight, bias = Side(False).weights(2, 1, 3, 3), np.ones(2, "f")
    numbers = [2, 1, 2, 3, 4, 5, 6, 0, 0, 2, 0]
    pairs = [[np.array([n]), np.array([n + 1])] for n in (1, 3, 5)]
    for state in (
        (weight, bias, *pairs, np.array([2])),
        ("2", [np.array(numbers, np.int16), weight], [bias]),
        (3, numbers, [None, weight, bias]),
    ):
        conv = pickle.loads(pickle.dumps(packed.PackedConv2d(state)))
        assert conv.options() == ([1, 2], [3, 4], [5, 6], [0, 0], 2, False)
        assert ivalue.diff(conv.unpack(), (weight, bias)) == []


@pytest.mark.parametrize("state", [None, (), (1, 2), [np.ones(1), None], ("2", [], [])])
@pytest.mark.parametrize("cls", [packed.PackedLinear, packed.PackedConv2d, packed.PackedCell])
def test_a_malformed_state_is_refused(cls, state):
    with pytest.raises(ivalue.Error, match="is not the state of"):
        cls(state)


def test_mobile_layers_are_clamped_convolutions_and_products():
    s, mobile = Side(True), ivalue.ops.prepacked
    tensors = x, weight, bias = s.noise(1, 4, 6, 6), s.noise(4, 4, 3, 3), s.noise(4)
    array, *arrays = as_arrays(tensors)
    conv = mobile.conv2d_clamp_prepack(*arrays, [2, 2], [1, 1], [1, 1], 1, 0, 6)
    grow = mobile.conv2d_transpose_clamp_prepack(*arrays, [2, 2], [1, 1], [1, 0], [1, 2], 1, 0)
    dense = mobile.linear_clamp_prepack(array[0, :, 0], arrays[1])
    ours = (
        mobile.conv2d_clamp_run(array, conv),
        mobile.conv2d_transpose_clamp_run(array, grow),
        mobile.linear_clamp_run(array, dense),
    )
    theirs = (
        functional.conv2d(x, weight, bias, 2, 1).clamp(0, 6),
        functional.conv_transpose2d(x, weight, bias, 2, 1, (1, 0), 1, (1, 2)).relu(),
        functional.linear(x, x[0, :, 0], bias),
    )
    assert_close(ours, as_arrays(theirs), 1e-5)


def test_embeddings_of_four_bits():
    s = Side(True)
    scales, zeros = abs(s.noise(9)) / 9 + 0.2, s.noise(9) + 8
    table = torch.quantize_per_channel(s.noise(9, 8), scales, zeros, 0, torch.quint4x2)
    indices, record = torch.tensor([[8, 0, 3], [3, 1, 1]]), as_record(table)
    theirs = s.quantized.embedding_bag_4bit(s.quantized.embedding_bag_prepack(table), indices)
    ours = ivalue.ops.quantized.embedding_bag_prepack(record.with_parts(as_arrays(record.parts)))
    ours = ivalue.ops.quantized.embedding_bag_4bit(ours, indices.numpy())
    assert_close(ours, theirs.numpy(), 1e-5)
