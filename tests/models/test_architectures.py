from functools import partial

import pytest
import torch
from torch import nn

from tests.models import architectures as nets
from tests.models.comparing import archive, assert_runs_like_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
SMALL_STAGES = (1, 8, 1, 1), (4, 12, 2, 2), (4, 16, 1, 2)


def images(channels, height, width):
    return lambda batch: (torch.randn(batch, channels, height, width),)


def padded_tokens(batch, length=9):
    lengths = torch.randint(2, length, (batch, 1))
    lengths[-1] = length
    return torch.randint(1, 50, (batch, length)) * (torch.arange(length) < lengths)


def sentence_pairs(batch):
    return padded_tokens(batch), torch.randint(1, 50, (batch, 6))


def masked_tokens(batch):
    tokens = padded_tokens(batch)
    return tokens, (tokens != 0).long()


NETWORKS = {
    "resnet": (partial(nets.ResNet18, 8, 10), images(3, 64, 48)),
    "mobilenet_v2": (partial(nets.mobilenet, SMALL_STAGES, 32, 10), images(3, 48, 48)),
    "mobilenet_v3": (partial(nets.mobilenet, SMALL_STAGES, 32, 10, True), images(3, 33, 47)),
    "unet": (partial(nets.UNet, 4), images(3, 30, 37)),
    "detector": (nets.DetectorHead, images(8, 12, 16)),
    "transformer": (nets.Translator, sentence_pairs),
    "fused_transformer": (partial(nets.Translator, batch_first=True), sentence_pairs),
    "pre_norm_transformer": (
        partial(nets.Translator, batch_first=True, norm_first=True, activation="gelu"),
        sentence_pairs,
    ),
    "lstm_tagger": (nets.Tagger, lambda batch: (padded_tokens(batch),)),
    "gru_tagger": (partial(nets.Tagger, nn.GRU), lambda batch: (padded_tokens(batch),)),
}


def calls_of(make_inputs, other_batch=3):
    """Enough calls of one shape for code specialised to it to run, then another shape."""
    return [make_inputs(batch) for batch in (2, 2, 2, 2, 2, other_batch)]


@pytest.mark.parametrize("is_traced", [False, True], ids=["scripted", "traced"])
@pytest.mark.parametrize("name", NETWORKS)
def test_network(name, is_traced):
    build, make_inputs = NETWORKS[name]
    data = archive(nets.with_trained_norms(build()), make_inputs(2) if is_traced else None)
    assert_runs_like_torch(data, calls_of(make_inputs, 2 if is_traced and "tagger" in name else 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_network_in_another_precision(dtype):
    calls = calls_of(lambda batch: (torch.randn(batch, 3, 16, 16, dtype=dtype),))
    data = archive(nets.with_trained_norms(nets.UNet(4)).to(dtype), calls[0])
    assert_runs_like_torch(data, calls, tolerance=8 * max(torch.finfo(dtype).eps, 1e-12))


def test_network_saved_in_training_mode_uses_the_batchs_statistics():
    assert_runs_like_torch(archive(nets.UNet(4)), calls_of(images(3, 12, 12)))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "vit"])
def test_traced_from_transformers(kind, attention):
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind == "vit":
        sizes |= {"image_size": 32, "patch_size": 8, "intermediate_size": 64}
    else:
        sizes |= {"vocab_size": 50, "intermediate_size": 64}
    config = AutoConfig.for_model(kind, initializer_range=0.2, **sizes)
    model = AutoModel.from_config(config, attn_implementation=attention)
    model = nets.FirstOutput(model, **({"use_cache": False} if kind == "gpt2" else {})).eval()
    make_inputs = images(3, 32, 32) if kind == "vit" else masked_tokens
    assert_runs_like_torch(archive(model, make_inputs(2)), calls_of(make_inputs))


# Rounding noise can move an activation to the next of its 128 or 256 levels.
QUANTIZED_TOLERANCE = 0.03


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["lstm_tagger", "gru_tagger"])
def test_dynamically_quantized_network(name, dtype):
    build, make_inputs = NETWORKS[name]
    model = torch.ao.quantization.quantize_dynamic(build().eval(), dtype=dtype)
    tolerance = QUANTIZED_TOLERANCE if dtype == torch.qint8 else 1e-4
    assert_runs_like_torch(archive(model), calls_of(make_inputs), tolerance=tolerance)


@pytest.mark.parametrize("is_traced", [False, True], ids=["scripted", "traced"])
@pytest.mark.parametrize("name", ["resnet", "mobilenet_v3"])
def test_statically_quantized_network(name, is_traced):
    build, make_inputs = NETWORKS[name]
    model = nets.in_int8(nets.with_trained_norms(build()), [make_inputs(8)])
    data = archive(model, make_inputs(2) if is_traced else None)
    assert_runs_like_torch(data, calls_of(make_inputs), tolerance=QUANTIZED_TOLERANCE)
