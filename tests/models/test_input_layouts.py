"""Code that has been specialised to one kind of input must serve every other kind as well."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
import torch
from torch import nn

import ivalue
from tests.models.architectures import with_trained_norms
from tests.models.comparing import archive, as_arrays, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
IMAGES, SEQUENCES = (3, 64, 9, 12), (3, 5, 8)


class FirstResult(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


LAYERS = {
    "conv": (lambda: nn.Sequential(nn.Conv2d(64, 5, 3, 1, 1), nn.BatchNorm2d(5)), IMAGES),
    "small_conv": (lambda: nn.Conv1d(5, 4, 3), SEQUENCES),
    "pointwise": (lambda: nn.Conv2d(64, 160, 1), IMAGES),
    "depthwise": (lambda: nn.Conv2d(64, 64, 3, 1, 1, groups=64), IMAGES),
    "transposed": (lambda: nn.ConvTranspose2d(64, 4, 4, 2, 1), IMAGES),
    "unit_pool": (lambda: nn.MaxPool2d(1), IMAGES),
    "global_pool": (lambda: nn.AdaptiveAvgPool2d(1), IMAGES),
    "group_norm": (lambda: nn.GroupNorm(4, 64), IMAGES),
    "layer_norm": (lambda: nn.LayerNorm(8), SEQUENCES),
    "activations": (lambda: nn.Sequential(nn.GELU(), nn.ELU(), nn.PReLU(), nn.ReLU()), IMAGES),
    "softmax": (lambda: nn.Softmax(1), IMAGES),
    "padding": (lambda: nn.ReflectionPad2d(2), IMAGES),
    "resizing": (lambda: nn.Upsample(scale_factor=2.0, mode="bilinear"), IMAGES),
    "linear": (lambda: nn.Linear(8, 4), SEQUENCES),
    "lstm": (lambda: FirstResult(nn.LSTM(8, 4, batch_first=True)), SEQUENCES),
    "gru": (lambda: FirstResult(nn.GRU(8, 4, batch_first=True)), SEQUENCES),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), SEQUENCES),
}


def layouts_of(x):
    """Return arrays equal to `x`: read-only, in Fortran's order, reversed and with gaps."""
    frozen = x.copy()
    frozen.flags.writeable = False
    return [x, frozen, np.asfortranarray(x), np.flip(np.flip(x).copy()), x.repeat(2, -1)[..., ::2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_each_call_gets_a_new_and_right_result(name, dtype):
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    layer, tensor = with_trained_norms(build()).to(dtype), torch.randn(shape, dtype=dtype)
    with torch.no_grad():
        x, expected = as_arrays((tensor, layer(tensor)))
    model, inputs = ivalue.load(archive(layer)), layouts_of(x)
    results = [model(each) for each in inputs for _ in range(4)]
    with ThreadPoolExecutor(3) as pool:
        results += pool.map(model, inputs * 2)
    assert_close(results, [expected] * len(results), 1e-5 if dtype is torch.float32 else 4e-3)
    assert not any(np.may_share_memory(*pair) for pair in combinations([x, *results], 2))
    assert_close(inputs, [as_arrays(tensor)] * len(inputs), 0)
    assert_close([model(x[:0]) for _ in range(4)], [expected[:0]] * 4, 0)
