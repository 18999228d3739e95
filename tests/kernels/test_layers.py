"""Layers on the sizes, layouts and values that `op_db`'s small samples never reach."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ivalue
from ivalue.operators.kernel_table import find_kernel
from ivalue.tensors.bridge import to_numpy
from tests.kernels.mirror import Mirror

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def mirror():
    """Repeats each operator of the test on our kernels, which must agree with torch's."""
    torch.manual_seed(0)
    with Mirror() as active:
        yield active
    assert not active.failures
    assert not active.missing
    assert sum(not outcome.is_refusal for outcome in active.outcomes) > len(active.outcomes) / 2


def noise(*shape, scale=1):
    rng = np.random.default_rng(shape)
    return torch.from_numpy(rng.standard_normal(shape, np.float32) * np.float32(scale))


def may_refuse():
    return contextlib.suppress(RuntimeError)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_of_random_geometry(mirror, rank, transposed):
    pick = random.Random(rank).choice

    def each(*choices):
        return [pick(choices) for _ in range(rank)]

    for _ in range(60):
        groups, inputs, outputs = pick([1, 1, 2, 24]), pick([1, 1, 3, 12]), pick([1, 1, 2, 20])
        sizes = [(1, 5, 40, 3000), (1, 7, 14, 45), (2, 5, 11)][rank - 1]
        x = noise(pick([1, 2, 9] if groups > 2 else [1, 2, 19]), groups * inputs, *each(*sizes))
        sides = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        weight, bias = noise(*sides, *each(1, 2, 3, 3, 5)), pick([None, noise(groups * outputs)])
        stride, padding = pick([[1] * rank, each(1, 2, 3)]), each(0, 1, 1, 2)
        if transposed:
            padding = [
                min(pad, (size - 1) // 2) for pad, size in zip(padding, x.shape[2:], strict=True)
            ]
        extra = [pick(range(step)) * transposed for step in stride]
        if x.numel() * outputs < 1e6:
            x = pick([x, x.transpose(1, -1).contiguous().transpose(1, -1)])
            with may_refuse():
                aten.convolution(
                    x, weight, bias, stride, padding, each(1, 1, 2), transposed, extra, groups
                )


def test_pointwise_and_long_transposed_convolutions(mirror):
    for batch, size in (1, 3), (1, 40), (9, 3), (9, 12):
        functional.conv2d(noise(batch, 48, size, size), noise(40, 48, 1, 1), noise(40))
    functional.conv_transpose1d(noise(2, 5, 30), noise(5, 1, 100), stride=16, padding=7)


@pytest.mark.parametrize("extent", [(13,), (7, 9), (3, 5, 4)])
def test_depthwise_convolutions_of_many_channels(mirror, extent):
    rank = len(extent)
    x, weight = noise(9, 70, *extent), noise(70, 1, *(3, 2, 3)[:rank])
    for stride, dilation, bias in (1, 1, noise(70)), (2, 1, noise(70)), (1, 2, None):
        options = [stride] * rank, [2] * rank, [dilation] * rank, False, [0] * rank, 70
        aten.convolution(x, weight, bias, *options)


def test_convolutions_of_many_inputs_to_few_outputs(mirror):
    functional.conv2d(noise(2, 32, 30, 41), noise(16, 32, 3, 3), noise(16), padding=1)


def test_pointwise_convolutions_that_widen(mirror):
    for inputs, groups in (1, 1), (5, 1), (3, 2):
        x = noise(3, inputs * groups, 20, 30)
        functional.conv2d(x, noise(40, inputs, 1, 1), noise(40), groups=groups)


@pytest.mark.parametrize("offsets", [[0, 50, 100], [0, 3, 3, 120], range(0, 150, 4), [0] * 3])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_equal_and_unequal_sizes(offsets, mode):
    arguments = noise(40, 64), torch.arange(150) * 7 % 40, torch.tensor(offsets)
    code = ["sum", "mean", "max"].index(mode)
    got = ivalue.call("aten::embedding_bag", *[x.numpy() for x in arguments], False, code)[0]
    np.testing.assert_allclose(got, aten.embedding_bag(*arguments, False, code)[0], atol=1e-4)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pools_of_random_geometry(mirror, rank):
    pick = random.Random(rank).choice
    for _ in range(40):
        x = noise(2, pick([1, 40]), *[pick([3, 8, 13, 60 // rank]) for _ in range(rank)]).round()
        x = pick([x, x.masked_fill(x > 1, torch.nan)])
        size, stride, padding, outputs = (
            [pick(choices) for _ in range(rank)]
            for choices in ([2, 3, 3, 8], [1, 2, 3], [0, 1], [1, 2, 5])
        )
        options, ceil = (size, stride, padding), pick([False, True])
        getattr(aten, f"adaptive_avg_pool{rank}d")(x, outputs)
        getattr(aten, f"adaptive_max_pool{rank}d")(x, outputs)
        with may_refuse():
            getattr(aten, f"max_pool{rank}d")(x, *options, [1], ceil)
            getattr(aten, f"max_pool{rank}d_with_indices")(x, *options, [pick([1, 2])], ceil)
            if all(n >= k for n, k in zip(x.shape[2:], size, strict=True)):
                getattr(aten, f"avg_pool{rank}d")(x, *options, ceil, pick([False, True]))


ACTIVATIONS = """relu relu6 hardtanh leaky_relu elu selu celu silu gelu mish hardswish hardsigmoid
softplus logsigmoid softshrink hardshrink"""


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_activation_over_its_whole_range(name):
    magnitudes = torch.cat([torch.linspace(0, 12, 40_000), torch.logspace(-30, 30, 500)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan])])
    expected = getattr(functional, name)(x.double())
    overload = name.replace("logsigmoid", "log_sigmoid")
    for part in slice(None), slice(None, None, 41):
        got = ivalue.call(f"aten::{overload}", x.numpy()[part])
        np.testing.assert_allclose(got, expected[part], rtol=1e-6, atol=4e-7)


def test_prelu_with_any_slopes(mirror):
    for slopes in [0.25], [0.0], [0.5, 1.0, 0.1], [-0.5, 0.0, 2.0]:
        functional.prelu(noise(2, 3, 12_000), torch.tensor(slopes))


@pytest.mark.parametrize("offset", [0, -200, 200])
def test_softmax_of_large_and_masked_scores(mirror, offset):
    x = noise(700, 3, 50, scale=8) + offset
    x[1, :, ::2] = x[2] = -torch.inf
    for dim in range(3):
        x.softmax(dim), x.log_softmax(dim), aten._safe_softmax(x, dim)


def test_norms_of_large_inputs_far_from_zero(mirror):
    x = noise(3, 8, 70, 130) + 30
    functional.layer_norm(x, [130], noise(130), noise(130))
    functional.layer_norm(x.mT, [8, 130, 70])
    functional.layer_norm(noise(2, 8209), [8209])  # a prime
    functional.group_norm(x, 2, noise(8), noise(8))
    functional.instance_norm(x, noise(8), noise(8).abs(), noise(8), noise(8))
    functional.batch_norm(x, noise(8), noise(8).abs(), training=True)
    aten._weight_norm(x, noise(3, 1, 1, 1), 0)


@pytest.mark.parametrize(("queries", "keys"), [(20, 20), (300, 600), (600, 300)])
def test_attention_in_tiles(mirror, queries, keys):
    query, key, value = noise(2, 3, queries, 8, scale=9), noise(2, 3, keys, 8), noise(2, 3, keys, 5)
    mask = noise(2, 1, queries, keys) > 0
    mask[0, 0, 3] = False
    for options in (
        {},
        {"is_causal": True},
        {"attn_mask": mask},
        {"attn_mask": noise(queries, keys)},
    ):
        functional.scaled_dot_product_attention(query, key, value, **options)


@pytest.mark.parametrize("need_weights", [False, True])
def test_fused_attention_with_each_kind_of_mask(mirror, need_weights):
    x, weights = noise(2, 5, 8), (noise(24, 8), noise(24), noise(8, 8), noise(8))
    future, padding = torch.ones(5, 5).triu(1) > 0, torch.arange(5) >= torch.tensor([[5], [3]])
    merged = (future | padding[:, None, None]).expand(2, 2, 5, 5)
    for mask, kind in (None, None), (future, 0), (padding, 1), (merged, 2), (merged * -1e9, 2):
        aten._native_multi_head_attention(
            x, x, x, 8, 2, *weights, mask, need_weights, kind == 1, kind
        )


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.LSTM, {"bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
        (nn.RNN, {"bidirectional": True}),
    ],
)
def test_recurrent_layers_on_padded_and_packed_sequences(mirror, layer, options):
    module = layer(4, 5, num_layers=2, dropout=0.5, **options).eval()
    module(noise(6, 3, 4), module(noise(6, 3, 4))[1])
    packed = nn.utils.rnn.pack_sequence([noise(n, 4) for n in (2, 6, 1, 6)], enforce_sorted=False)
    nn.utils.rnn.pad_packed_sequence(module(packed, module(packed)[1])[0], total_length=8)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_saturated_gates(mirror, layer):
    layer(4, 5)(noise(6, 3, 4, scale=1e4))


@pytest.mark.parametrize("layer", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_recurrent_cells(mirror, layer, dtype):
    cell, x = layer(4, 5, dtype=dtype), noise(3, 4).to(dtype)
    state = cell(x, cell(x))
    with pytest.raises(RuntimeError):
        cell(x[:1], state)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
def test_interpolation_by_sizes_and_factors(mirror, mode):
    x = noise(2, 3, 37, 61)
    targets = [
        {"size": (100, 23)},
        {"size": (37, 1)},
        *({"scale_factor": f} for f in (0.3, 1.01, 1.7, 3)),
    ]
    for target in targets:
        functional.interpolate(x, mode=mode, **target)
        if mode.startswith("bi"):
            functional.interpolate(x, mode=mode, align_corners=True, **target)
            functional.interpolate(x, mode=mode, antialias=True, **target)


@pytest.mark.parametrize(
    ("size", "factor", "mode", "aligned"),
    [
        (7, None, "nearest", None),
        (None, [1.5, 2.0], "bilinear", True),
        ([2, 3], None, "area", None),
    ],
)
def test_interpolation_as_older_archives_call_it(size, factor, mode, aligned):
    x = noise(1, 2, 5, 6)
    got = ivalue.call("aten::__interpolate", x.numpy(), size, factor, mode, aligned)
    np.testing.assert_allclose(
        got, functional.interpolate(x, size, factor, mode, aligned), atol=1e-6
    )


def test_fold_and_spectrogram_round_trips(mirror):
    x, window = noise(2, 3, 9, 11), torch.from_numpy(np.hanning(400).astype("f"))
    functional.fold(functional.unfold(x, (2, 3), 2, 1, (1, 2)), (9, 11), (2, 3), 2, 1, (1, 2))
    spectra = torch.stft(noise(2, 4000), 512, 160, 400, window, return_complex=True)
    torch.istft(spectra, 512, 160, 400, window, length=4100)
    torch.stft(noise(4000), 64, window=noise(64), center=False, return_complex=False)


@pytest.mark.parametrize("name", ["dropout", "feature_dropout", "alpha_dropout"])
def test_dropout_in_training_keeps_the_mean(name):
    ivalue.manual_seed(0)
    x = noise(200, 200, 2).numpy() + (name != "alpha_dropout")
    dropped = ivalue.call(f"aten::{name}", x, 0.25, True)
    values, counts = np.unique(dropped, return_counts=True)
    assert counts.max() / x.size == pytest.approx(0.25, abs=0.01), values[counts.argmax()]
    assert dropped.mean() == pytest.approx(x.mean(), abs=0.02)


def test_a_token_outside_the_table_is_an_index_error():
    for token in -1, 3:
        with pytest.raises(IndexError, match=f"index {token} is outside a table of 3 rows"):
            ivalue.call("aten::embedding", np.ones((3, 2), "f"), np.array([0, token]))


def test_a_prepared_layer_serves_threads_and_refuses_other_dtypes():
    layer = find_kernel("aten::conv2d").prepare(noise(4, 3, 3, 3).numpy(), None, [1], [1], [1], 1)
    inputs = [noise(1, 3, size, size).numpy() for size in range(3, 60)]
    with ThreadPoolExecutor(4) as pool:
        assert ivalue.diff(list(pool.map(layer, inputs)), list(map(layer, inputs))) == []
    with pytest.raises(ivalue.Error, match="dtype float32, got float64"):
        layer(inputs[-1].astype(float))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fractional_windows_are_placed_in_the_inputs_precision(dtype):
    x = torch.randn(4, 8, 16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    samples = torch.rand(4, 8, 2, generator=torch.Generator().manual_seed(1)).to(dtype) * 0.9
    expected, _ = torch.ops.aten.fractional_max_pool2d(x, [2, 2], [8, 8], samples)
    found, _ = ivalue.ops.aten.fractional_max_pool2d(to_numpy(x), [2, 2], [8, 8], to_numpy(samples))
    assert ivalue.diff(found, expected) == []


@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [
        ((1, 32, 12, 12), 40, 1),
        ((9, 40, 7, 11), 32, 0),
        ((2, 32, 70, 45), 32, (0, 2)),
        ((1, 32, 8, 300), 32, (9, 1)),
        ((12, 190, 8, 8), 180, "same"),
    ],
)
def test_convolutions_of_many_channels_by_3_x_3(mirror, shape, outputs, padding):
    x, weight = noise(*shape), noise(outputs, shape[1], 3, 3)
    functional.conv2d(x, weight, noise(outputs), padding=padding)
    functional.conv2d(x.contiguous(memory_format=torch.channels_last), weight, padding=padding)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e6, 1e15, 1e30])
def test_an_extreme_input_reaches_only_the_outputs_that_read_it(value):
    x, weight = noise(1, 32, 16, 16), noise(32, 32, 3, 3)
    x[0, 3, 5, 6] = value
    got = ivalue.ops.aten.conv2d(x.numpy(), weight.numpy())
    np.testing.assert_allclose(got, functional.conv2d(x, weight), rtol=1e-4, atol=1e-4)


def test_a_convolution_is_zero_where_each_term_is():
    x, weight = noise(1, 64, 16, 16).relu(), noise(64, 64, 3, 3)
    x[..., 10:] = 0
    for filters in weight, nn.init.dirac_(weight.clone()) / 3:
        got = ivalue.ops.aten.conv2d(x.numpy(), filters.numpy())
        np.testing.assert_array_equal(got == 0, functional.conv2d(x, filters) == 0)


def test_convolutions_of_whole_numbers_are_exact():
    mask, ones = (noise(1, 32, 16, 16) > 2.5).float(), torch.ones(32, 32, 3, 3)
    got = ivalue.ops.aten.conv2d(mask.numpy(), ones.numpy())
    np.testing.assert_array_equal(got, functional.conv2d(mask, ones))


@pytest.mark.parametrize(("taps", "dilation", "length"), [(13, 10, 14_001), (7, 300, 19_000)])
def test_dilated_convolutions_of_long_signals(mirror, taps, dilation, length):
    x, weight = noise(2, 16, length), noise(20, 16, taps)
    functional.conv1d(x, weight, noise(20), dilation=dilation)
    functional.conv1d(x[1:].double(), weight.double(), padding=5, dilation=dilation)


def test_convolutions_of_few_inputs_to_many_outputs(mirror):
    functional.conv2d(noise(70, 1, 12, 15), noise(32, 1, 3, 3), noise(32), padding=1)
    functional.conv1d(noise(3, 4, 2000), noise(40, 2, 5), noise(40), stride=3, groups=2)


@pytest.mark.parametrize("rows", [2, 4, 5])
def test_linear_layers_of_a_few_rows(mirror, rows):
    functional.linear(noise(rows, 200), noise(300, 200), noise(300))
    noise(200, rows).T @ noise(200, 300)


def test_lstm_of_a_wide_batch(mirror):
    nn.LSTM(4, 40)(noise(3, 20, 4))


@pytest.mark.parametrize(
    ("layer", "options"),
    [(nn.LSTM, {}), (nn.LSTM, {"bias": False}), (nn.LSTM, {"proj_size": 40}), (nn.GRU, {})],
)
def test_narrow_layers_on_many_sequences(mirror, layer, options):
    module = layer(20, 48, num_layers=2, bidirectional=True, batch_first=True, **options)
    module(noise(12, 13, 20), module(noise(12, 12, 20))[1])
    lengths = [14, 14, 9, 5, 5, 5, 4, 3, 3, 2, 1, 1]
    module(nn.utils.rnn.pack_sequence([noise(length, 20) for length in lengths]))


def test_grouped_products_in_each_form(mirror):
    ends = torch.tensor([4, 4, 12], dtype=torch.int32)
    aten._grouped_mm(noise(12, 8), noise(3, 16, 8).mT, ends)
    aten._grouped_mm(noise(3, 4, 8), noise(8, 12), ends)
    aten._grouped_mm(noise(4, 12), noise(12, 8), ends)
    aten._grouped_mm(noise(3, 4, 8).bfloat16(), noise(3, 8, 16).bfloat16())


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sampling_of_many_small_images(mirror, mode):
    functional.grid_sample(noise(400, 1, 4, 5), noise(400, 7, 7, 2), mode, align_corners=True)


def test_convolutions_whose_outer_taps_read_only_padding(mirror):
    weight, bias = noise(6, 4, 3, 3), noise(6)
    for extent in (8, 8), (8, 20), (1, 1):
        functional.conv2d(noise(2, 4, *extent), weight, bias, padding=12, dilation=12)
    functional.conv2d(noise(2, 4, 1, 2), weight, bias, stride=2, padding=1)
    functional.conv1d(noise(2, 4, 4), noise(6, 4, 2), bias, padding=5, dilation=10)


def test_pools_of_long_windows(mirror):
    x = noise(2, 3, 50, 400)
    for pool in functional.avg_pool2d, functional.max_pool2d:
        pool(x, (40, 160), (5, 80))
        pool(x, (35, 50), (7, 70), (17, 9), ceil_mode=True)


@pytest.mark.parametrize(
    "equation",
    ["bij,bjk->bik", "bij,bkj->kbi", "bij,ijk->kb", "bij,bjk->ik", "bii,bik->bk", "bij,bjk->bk"],
)
def test_einsum_of_two_tensors(equation):
    for first, second in [(3, 3, 3), (3, 3, 3)], [(3, 1, 1), (3, 3, 3)], [(3, 3, 3), (1, 3, 3)]:
        x, y = noise(*first), noise(*second).flip(1)
        got = ivalue.ops.aten.einsum(equation, [x.numpy(), y.numpy()])
        np.testing.assert_allclose(got, torch.einsum(equation, x, y), atol=1e-5)


def test_grid_points_far_outside_sample_zero(mirror):
    grid = torch.tensor([-1e9, -7, -1.2, 0, 1.2, 7, 1e9])
    functional.grid_sample(noise(2, 3, 4, 5), torch.cartesian_prod(grid, grid).expand(2, 1, -1, 2))


def test_a_transposed_convolution_may_be_empty():
    x, weight = torch.ones(2, 2, 8, 1), torch.ones(2, 2, 2, 2)
    ours = ivalue.ops.aten.conv_transpose2d(x.numpy(), weight.numpy(), None, [1, 1], [1, 1])
    assert ours.shape == torch.conv_transpose2d(x, weight, None, 1, 1).shape
