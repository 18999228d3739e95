"""Recurrent, mobile, sparse and torchvision layers, and long transforms, which op_db lacks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

pytest.importorskip("onnxruntime")
import ivalue
from ivalue.calls.registry import find_schema
from ivalue.kernels.support.packed import MobileConv, MobileLinear, MobileTransposedConv
from ivalue.operators.kernel_table import find_kernel
from tests.onnx.exporting import PlainRun
from tests.onnx.layer_checks import Calling, exported, operators_of
from tests.onnx.rule_checks import check_call, run_graph
from tests.passes.operator_calls import graph_of

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


class Packing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        out, state = self.layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(out, padding_value=-1.0), state


def sequences(dtype=torch.float32):
    return [(torch.randn(*it, 4, dtype=dtype),) for it in ((5, 3), (2, 4), (7, 1))]


def uneven_sequences():
    lengths = [2, 5, 3], [2, 1, 2, 1], [6]
    return [(x, torch.tensor(it)) for (x,), it in zip(sequences(), lengths, strict=True)]


LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 6, 2, bidirectional=True),
    "LSTM batch first": lambda: nn.LSTM(4, 6, batch_first=True, bias=False),
    "GRU": lambda: nn.GRU(4, 6, 2, bidirectional=True),
    "RNN": lambda: nn.RNN(4, 6, 2),
    "RNN relu": lambda: nn.RNN(4, 6, nonlinearity="relu", bidirectional=True),
    "Loop with projections": lambda: nn.LSTM(4, 6, 2, proj_size=3, bidirectional=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers(name, tmp_path):
    path = exported(Calling(LAYERS[name]()), sequences(), tmp_path)
    assert name.split()[0] in operators_of(path)
    exported(Packing(LAYERS[name]()), uneven_sequences(), tmp_path, is_scripted=True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_keep_float64(kind, tmp_path):
    model = Calling(kind(4, 6, bidirectional=True).double())
    exported(model, sequences(torch.float64), tmp_path, 1e-12)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamically_quantized_recurrent_layers(kind, dtype, tmp_path):
    def quantized(model):
        return torch.ao.quantization.quantize_dynamic(model.eval(), {kind}, dtype)

    exported(quantized(Calling(kind(4, 6, 2, bidirectional=True))), sequences(), tmp_path)
    model = quantized(Packing(kind(4, 6, 2, bidirectional=True)))
    exported(model, uneven_sequences(), tmp_path, is_scripted=True)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_dynamically_quantized_cells(kind, tmp_path):
    model = torch.ao.quantization.quantize_dynamic(Calling(kind(4, 6)), {kind})
    exported(model, [(torch.randn(n, 4),) for n in (3, 5, 1)], tmp_path)


def test_dropout_between_layers_is_refused(tmp_path):
    script = torch.jit.trace(nn.GRU(4, 6, 2, dropout=0.5), sequences()[0], check_trace=False)
    with pytest.raises(ivalue.ExportError, match="call eval"):
        ivalue.export(
            ivalue.load(script.save_to_buffer()), tmp_path / "a.onnx", [(normal(2, 3, 4),)]
        )


@pytest.mark.parametrize("size", [1, 511, 600, 1024, 4099])
@pytest.mark.parametrize("norm", [None, "ortho"])
def test_transforms_of_every_length(size, norm):
    x = normal(2, size, 2)
    check_call("fft_rfft", x, None, 1, norm)
    check_call("fft_ifft", x.view(np.complex64), None, 1, norm)
    check_call("fft_irfft", x.view(np.complex64), size, 1, norm)


@pytest.mark.parametrize("hop", [3, 16, 24])
def test_short_time_transforms(hop, tmp_path):
    def round_trip(x):
        window = torch.hann_window(48)
        spectra = torch.stft(x, 64, hop, 48, window, return_complex=True)
        return spectra.abs(), torch.istft(spectra * 2, 64, hop, 48, window)

    exported(Calling(round_trip), [(torch.randn(2, n),) for n in (200, 333, 97)], tmp_path)


RESIZES = [
    {"mode": mode, **size, **more}
    for size in ({"size": (5, 17)}, {"scale_factor": (2.0, 3.0)}, {"scale_factor": (0.6, 1.05)})
    for mode, more in [
        *[(it, {}) for it in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")],
        *[(it, {"align_corners": True}) for it in ("bilinear", "bicubic")],
        *[(it, {"antialias": True}) for it in ("bilinear", "bicubic")],
    ]
]


def test_every_kind_of_resize(tmp_path):
    def resized(x):
        return [nn.functional.interpolate(x, **it) for it in RESIZES]

    calls = [(torch.randn(1, 2, *it),) for it in ((9, 12), (14, 23), (5, 30))]
    assert "Resize" in operators_of(exported(Calling(resized), calls, tmp_path))


def regions(count, size):
    corners = np.sort(RANDOM.uniform(-2, size + 2, (count, 2, 2)), 1).reshape(count, 4)
    return np.hstack([RANDOM.integers(0, 2, (count, 1)), corners]).astype(np.float32)


@pytest.mark.parametrize("count", [0, 40])
def test_torchvisions_operators(count):
    x, boxes = normal(2, 12, 9, 11), regions(count, 18)
    for threshold in 0.0, 0.3, 1.0:
        corners = np.vstack([boxes[:, 1:], boxes[:5, [3, 4, 1, 2]], boxes[:5, 1:]])
        check_call("torchvision::nms", corners, normal(len(corners)).round(1), threshold)
    for ratio, is_aligned in (2, False), (-1, True), (0, False):
        check_call("torchvision::roi_align", x, boxes, 0.5, 3, 2, ratio, is_aligned)


@pytest.mark.parametrize("is_masked", [False, True])
def test_deformable_convolution(is_masked):
    tensors = map(lambda it: normal(*it), [(2, 4, 7, 8), (6, 2, 3, 2), (2, 24, 4, 6)])  # noqa: C417
    options = 2, 1, 1, 0, 1, 2, 2, 2, is_masked
    check_call("torchvision::deform_conv2d", *tensors, normal(2, 12, 4, 6), normal(6), *options)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("held", torch.randn(4, 4).relu().to_sparse())

    def forward(self, x, edges, weights):
        built = torch.sparse_coo_tensor(edges, weights, [x.size(0), x.size(0)])
        rows, merged = built.to_sparse_csr(), built.coalesce()
        again = torch.sparse_csr_tensor(
            rows.crow_indices(), rows.col_indices(), rows.values() * 2, rows.size()
        )
        products = torch.sparse.mm(built, x), again @ x, torch.mm(x, self.held), built.t() @ x
        parts = merged.indices(), merged.values(), rows.crow_indices(), x.relu().to_sparse()._nnz()
        sums = (
            torch._sparse_sum(built, [1]).to_dense(),
            torch.ops.aten._sparse_softmax(built, 1).to_dense(),
        )
        return products, parts[:3], sums, x * parts[3]


def test_sparse_tensors_that_a_model_holds_or_builds(tmp_path):
    sizes = (5, 12), (3, 7), (9, 20)
    calls = [(torch.randn(n, 4), torch.randint(n, (2, e)), torch.randn(e)) for n, e in sizes]
    exported(Sparse(), calls, tmp_path, is_scripted=True)


def test_a_sparse_result_is_refused(tmp_path):
    script = torch.jit.trace(Calling(torch.Tensor.to_sparse), torch.eye(3), check_trace=False)
    with pytest.raises(ivalue.ExportError, match="sparse"):
        ivalue.export(ivalue.load(script.save_to_buffer()), tmp_path / "a.onnx", [(normal(3, 3),)])


def test_what_rests_on_singular_vectors(tmp_path):
    def fitted(points):
        left, values, right = torch.linalg.svd(points.mT @ points.flip(1))
        spread, axes = torch.linalg.eigh(points.mT @ points)
        return left @ right, values, spread, axes.square(), torch.linalg.pinv(points)

    exported(Calling(fitted), [(torch.randn(2, n, 3),) for n in (6, 9, 5)], tmp_path)


@pytest.mark.parametrize("name", ["roi_pool", "ps_roi_align"])
def test_torchvisions_pools_without_their_by_products(name):
    x, boxes = normal(2, 12, 9, 11), regions(30, 18)
    schema = find_schema(f"torchvision::{name}")
    arguments = [x, boxes, 0.5, 3, 2, 2][: len(schema.arguments)]
    graph, arrays = graph_of(schema, arguments, symbolic=True)
    graph.return_node.set_inputs(graph.outputs[:1])
    expected = find_kernel(schema.full_name).run(*arguments)[0]
    np.testing.assert_allclose(run_graph(graph, arrays)[1][0], expected, atol=1e-5)


def test_mobile_layers():
    image, weight, bias = normal(2, 4, 6, 7), normal(4, 2, 3, 3), normal(4)
    for bounds in (None, None), (0.0, None), (0.0, 6.0):
        linear = MobileLinear((normal(4, 7), bias, *bounds))
        conv = MobileConv((weight, bias, [2, 1], [1, 1], [1, 1], 2, *bounds))
        grown = MobileTransposedConv((weight, None, [2, 2], [1, 1], [1, 0], [1, 1], 2, *bounds))
        check_call("prepacked::linear_clamp_run", image, linear)
        check_call("prepacked::conv2d_clamp_run", image, conv)
        check_call("prepacked::conv2d_transpose_clamp_run", image, grown)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_lowered_form_of_an_lstm(is_reversed):
    weights, state = [normal(12, 4), normal(12, 3), normal(12), normal(12)], [normal(2, 3)] * 2
    options = is_reversed, [], 2, 3, 1, True, False, False, False
    check_call("mkldnn_rnn_layer", normal(5, 2, 4), *weights, *state, *options)


def test_draws_follow_their_weights():
    weights = np.array([[0, 1, 0, 3], [2, 0, 2, 0]], np.float32)
    schema = find_schema("aten::multinomial")
    for rows, count, replaces in (weights, 4000, True), (weights.repeat(4000, 0), 2, False):
        (drawn,) = run_graph(*graph_of(schema, [rows, count, replaces, None], symbolic=True))[1]
        assert replaces or (drawn[:, 0] != drawn[:, 1]).all()
        firsts = drawn if replaces else drawn[:, 0].reshape(2, -1)
        shares = (firsts[..., None] == np.arange(4)).mean(1)
        np.testing.assert_allclose(shares, weights / 4, atol=0.05)
        assert not shares[weights == 0].any()


def test_an_empty_batch_of_sequences_is_an_error_and_no_crash(tmp_path):
    run = PlainRun(exported(Calling(nn.LSTM(4, 3)), sequences(), tmp_path))
    with pytest.raises(Exception, match="at least one sequence"):
        run(normal(2, 0, 4))
