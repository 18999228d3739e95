"""Archives that were made for another device or build of torch, or whose names are not ASCII."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ivalue
from tests.script.handwritten import forward_of
from tests.script.oracle import BACK_ENDS, archive_of, assert_same, converted, saved


class OnGpu(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * self.weight + torch.ones(2, device="cuda:0")


@pytest.mark.parametrize("map_location", ["meta", {"cpu": "meta"}])
def test_new_tensors_follow_the_map_location(map_location):
    module = ivalue.torch_load(archive_of(OnGpu()), map_location=map_location)
    assert module(torch.ones(2, device="meta")).is_meta


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.层 = nn.Linear(2, 2)
        self.register_buffer("ÀΩ", torch.full([2], 3.0))

    def forward(self, x):
        return self.层(x * self.ÀΩ)


def test_attributes_whose_names_are_not_ascii():
    eager, x = Named(), torch.ones(1, 2)
    module = ivalue.load(saved(ivalue.load(archive_of(eager))))
    assert_same(module(x), eager(x).detach(), "numpy")


@pytest.mark.parametrize("tensors", BACK_ENDS)
def test_mobile_layers_run_on_both_kinds_of_tensor(tensors):
    layers = {
        "conv2d": "w, b, [2, 2], [1, 1], [1, 1], 1, 0, 6",
        "conv2d_transpose": "w, b, [2, 2], [1, 1], [1, 0], [1, 2], 1, 0.",
        "linear": "torch.view(w, [-1, 6])",
    }
    calls = [
        f"ops.prepacked.{name}_clamp_run(x, ops.prepacked.{name}_clamp_prepack({arguments}))"
        for name, arguments in layers.items()
    ]
    signature = "x: Tensor, w: Tensor, b: Tensor) -> List[Tensor]"
    module = ivalue.load(forward_of(signature, f"return [{', '.join(calls)}]"), tensors=tensors)
    x, w, b = arguments = torch.randn(1, 4, 6, 6), torch.randn(4, 4, 3, 3), torch.randn(4)
    expected = [
        functional.conv2d(x, w, b, 2, 1).clamp(0, 6),
        functional.conv_transpose2d(x, w, b, 2, 1, (1, 0), 1, (1, 2)).relu(),
        functional.linear(x, w.view(-1, 6)),
    ]
    assert module.missing() == []
    for _ in range(3):
        assert_same(module(*converted(arguments, tensors)), expected, tensors)
