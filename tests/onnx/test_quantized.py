"""Quantized models give torch's integers, on the operators that runtimes have for them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.nn import functional

pytest.importorskip("onnxruntime")
import ivalue
from ivalue.backends.onnx.sessions import Session
from tests.models.architectures import in_int8
from tests.onnx.layer_checks import Calling, exported, operators_of
from tests.onnx.rule_checks import check_call
from tests.torch_build import IS_REFERENCE_RELEASE

pytestmark = pytest.mark.filterwarnings("ignore")
OPS = torch.ops.quantized
ONE_STEP = 0.02


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def images(channels=4, rank=2):
    return [(torch.randn(n, channels, *[size] * rank),) for n, size in ((2, 8), (3, 10), (1, 12))]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.ReLU6())
        self.last = nn.Linear(16, 5)

    def forward(self, x):
        x = self.first(x)
        x = functional.max_pool2d(torch.cat([x + self.block(x), x], 1), 2)
        return self.last(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def test_a_static_network(tmp_path):
    calls = images()
    operators = operators_of(exported(in_int8(Residual(), calls), calls, tmp_path, ONE_STEP))
    assert operators.count("QLinearConv") == 2
    assert "MatMulInteger" in operators
    assert "Conv" not in operators


def test_the_check_counts_steps_of_a_shallow_network(tmp_path, monkeypatch):
    calls = images()
    model = in_int8(nn.Sequential(nn.Conv2d(4, 6, 3)), calls)
    run = Session.run

    def with_one_element_off(self, arguments):
        (result,) = run(self, arguments)
        result.flat[0] += 4 * np.diff(np.unique(result)).min()
        return [result]

    monkeypatch.setattr(Session, "run", with_one_element_off)
    with pytest.raises(ivalue.ExportError, match=r"by [345] steps of its quantization; 2 are"):
        exported(model, calls, tmp_path, ONE_STEP)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_static_convolutions(rank, tmp_path):
    calls = images(rank=rank)
    layer = getattr(nn, f"Conv{rank}d")(4, 6, 3, stride=2, padding=1, dilation=2, groups=2)
    with torch.no_grad():
        layer.weight[0] *= 1e-12  # whose bias is too many steps of its scale for 32 bits
        layer.bias[0] = 9
    exported(in_int8(nn.Sequential(layer), calls), calls, tmp_path, ONE_STEP)


@pytest.mark.parametrize("rank", [1, 2])
def test_transposed_convolutions(rank, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")  # the others may be wrong
    calls = images(rank=rank)
    layer = getattr(nn, f"ConvTranspose{rank}d")(4, 6, 3, stride=2, padding=1)
    exported(in_int8(nn.Sequential(layer), calls), calls, tmp_path, ONE_STEP)


def test_operators_on_quantized_tensors(tmp_path):
    vector = torch.rand(4) + 0.5

    def applied(x):
        q = torch.quantize_per_tensor(x, 0.037, 101, torch.quint8)
        other = torch.quantize_per_tensor(x.flip(1), 0.0213, 128, torch.quint8)
        results = [
            *(q.relu(), functional.hardtanh(q), q.sigmoid(), q.tanh(), functional.hardsigmoid(q)),
            *(q.clamp(-0.5, 0.7), functional.leaky_relu(q, 0.13), OPS.relu6(q)),
            *(q.transpose(1, 2).reshape(q.size(0), -1), q[:, 1:], *q.chunk(2, 1)),
            functional.pad(q, [1, 2]),
            functional.pad(q, [1, 2, 1, 0], "reflect"),
            functional.avg_pool2d(q, 3),
            functional.max_pool2d(q, 3, 2, 1),
            functional.interpolate(q, scale_factor=2.0),
            functional.channel_shuffle(q, 2),
            OPS.cat([q, other], 1, 0.0411, 90),
            *(it(q, other, 0.0533, 60) for it in (OPS.add, OPS.add_relu, OPS.mul, OPS.matmul)),
            *(it(q, number) for it in (OPS.add_scalar, OPS.mul_scalar) for number in (-7.0, 0.4)),
            OPS.hardswish(q, 0.0171, 30),
            OPS.elu(q, 0.0171, 70),
            OPS.softmax(q, 1, 1 / 256, 0),
            OPS.batch_norm2d(q, vector, vector, vector, vector, 1e-5, 0.05, 100),
            OPS.group_norm(q, 2, vector, vector, 1e-5, 0.05, 100),
        ]
        return [it.dequantize() for it in results]

    exported(Calling(applied), images(), tmp_path, 1e-6)


@pytest.mark.parametrize("config", ["default", "per_channel", "float16"])
def test_dynamic_linear_layers(config, tmp_path):
    config = getattr(quantization, f"{config}_dynamic_qconfig")
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 5)), {nn.Linear: config})
    inputs = [torch.randn(2, 3, 8), torch.randn(4, 2, 8).sign(), torch.zeros(1, 1, 8)]
    inputs += [torch.rand(3, 4, 8) * 1e-4, -torch.rand(2, 2, 8) * 1e5]
    exported(model, [(it,) for it in inputs], tmp_path, 1e-5)


@pytest.mark.parametrize("bits", ["", "_4bit"])
def test_embeddings(bits, tmp_path):
    config = getattr(quantization, f"float_qparams_weight_only_qconfig{bits}")
    bags = nn.EmbeddingBag(9, 8, mode="sum", include_last_offset=True)
    for layer in (
        [bags] if bits else [bags, nn.Embedding(9, 8)]
    ):  # torch converts no other to 4 bits
        model = quantization.quantize_dynamic(Calling(layer), {type(layer): config})
        calls = [(torch.randint(9, (n,)), torch.tensor([0, 2, 2, n])) for n in (5, 7, 3)]
        exported(model, [it[: 1 + hasattr(layer, "mode")] for it in calls], tmp_path)


def test_a_quantized_result_is_refused(tmp_path):
    model = Calling(lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.quint8))
    archive = torch.jit.trace(model, torch.ones(2)).save_to_buffer()
    with pytest.raises(ivalue.ExportError, match="quantized tensors"):
        ivalue.export(ivalue.load(archive), tmp_path / "model.onnx", [(np.ones(2, np.float32),)])


def test_the_operators_of_exported_programs():
    def check(name, *arguments):
        check_call(f"quantized_decomposed::{name}", *arguments)

    x, int8 = torch.randn(4, 8).numpy(), torch.int8
    q, limits = (x * 40).astype(np.int8), (-127, 127, int8)
    scales, zeros = torch.rand(4).numpy() / 20, np.arange(4)
    for mapping, form in ((0.02, 3), ""), ((scales[:1].astype(float), zeros[1:2]), ".tensor"):
        check(f"quantize_per_tensor{form}", x, *mapping, *limits)
        check(f"dequantize_per_tensor{form}", q, *mapping, *limits)
    check("quantize_per_channel", x, scales, zeros, 0, *limits)
    check("dequantize_per_channel", q, scales, zeros, 0, *limits)
    check("dequantize_per_channel", q, scales, None, 0, *limits)
    check("fake_quant_per_channel", x, scales, zeros, 0, -127, 127)
    check("quantize_per_token", x, scales[:, None], zeros[:, None], *limits)
    check("dequantize_per_token", q, scales[:, None], zeros[:, None], *limits, torch.float32)
    groups = np.stack([scales, scales], 1), np.stack([zeros, zeros], 1)
    check("quantize_per_channel_group", x, *groups, *limits, 4)
    check("dequantize_per_channel_group", q, *groups, *limits, 4, torch.float32)
    for name in "choose_qparams", "choose_qparams_symmetric":
        check(f"{name}.tensor", x, -128, 127, 1e-7, int8)
    for name in "choose_qparams_per_token", "choose_qparams_per_token_asymmetric":
        check(name, x, int8)


def test_scales_by_channel_and_scales_that_a_run_chooses(tmp_path):
    scales, zeros = torch.rand(4) / 20, torch.arange(4)

    def applied(x):
        results = [
            torch.quantize_per_channel(x, scales, zeros, 1, torch.qint8),
            torch.quantize_per_tensor(x, x.std() / 50, zeros[3], torch.quint8),
            torch.quantize_per_tensor_dynamic(x, torch.quint8, True),
            torch.quantize_per_tensor_dynamic(x, torch.qint8, False),
        ]
        return [it.dequantize() for it in results], results[0].int_repr()

    exported(Calling(applied), images(), tmp_path, 1e-6)


@pytest.mark.parametrize("is_scripted", [False, True])
def test_a_model_trained_for_quantization_and_not_converted(is_scripted, tmp_path):
    if is_scripted and not IS_REFERENCE_RELEASE:
        pytest.skip("torch 2.14 cannot script its own fused convolution and batch norm")
    calls, mapping = images(), quantization.get_default_qat_qconfig_mapping()
    model = quantize_fx.prepare_qat_fx(Residual(), mapping, calls[0])
    model(*calls[0])
    model.apply(quantization.disable_observer)
    exported(model, calls, tmp_path, ONE_STEP, is_scripted=is_scripted)


class Branching(nn.Module):
    def forward(self, x):
        q = torch.quantize_per_tensor(x, 0.03, 100, torch.quint8)
        if x.size(2) > 9:
            q = functional.max_pool2d(q, 3, 2, ceil_mode=True)
        return q.relu().flatten(1).dequantize()


def test_a_quantized_tensor_passes_through_a_branch(tmp_path):
    exported(Branching(), images(), tmp_path, 1e-6, is_scripted=True)


def test_float_weights_between_rounded_activations_stay_as_they_are(tmp_path):
    def rounded(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.03, 128, 0, 255)

    conv, linear = nn.Conv2d(4, 8, 3), nn.Linear(8, 50)
    layers = Calling(rounded), nn.MaxPool2d(2), conv, Calling(rounded), nn.AdaptiveMaxPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), Calling(rounded), linear, Calling(rounded))
    exported(model, images(), tmp_path, 1e-6)
    model = nn.Sequential(Calling(rounded), linear, Calling(rounded))
    for sizes in (5, 5, 5), (5, 3, 4):
        exported(model, [(torch.randn(n, 3, 8),) for n in sizes], tmp_path, 1e-6)


def test_float_activations_are_not_rounded_for_a_quantized_weight(tmp_path):
    weight, scales, zeros = torch.randn(64, 64), torch.full([64], 0.03), torch.zeros(64).int()

    def products(x):
        rounded = torch.fake_quantize_per_channel_affine(weight, scales, zeros, 1, -128, 127)
        alike = torch.fake_quantize_per_tensor_affine(weight, 0.03, 0, -128, 127)
        return x @ rounded, nn.functional.linear(x, alike), nn.functional.linear(x[0], alike)

    exported(Calling(products), [(torch.randn(1, n, 64),) for n in (2, 3, 4)], tmp_path)


def test_a_reference_model(tmp_path):
    calls, mapping = images(), quantization.get_default_qconfig_mapping()
    (observed := quantize_fx.prepare_fx(Residual().eval(), mapping, calls[0]))(*calls[0])
    exported(quantize_fx.convert_to_reference_fx(observed), calls, tmp_path, ONE_STEP)
