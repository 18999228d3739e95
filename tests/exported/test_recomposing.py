"""Layers that decomposing spelled out are one operator again, and only where that is right."""

import pytest

pytest.importorskip("torch")
import torch
import torch.nn.functional as F
from torch.export import Dim

import ivalue
from tests.exported import zoo
from tests.exported.comparing import assert_same, edited, members_of, zipped

pytestmark = pytest.mark.filterwarnings("ignore")
ATTENTION = "aten::scaled_dot_product_attention"


def attend(_, x):
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    is_seen = x[:, None, :, :1] > 0  # which hides whole rows
    return (
        F.scaled_dot_product_attention(heads, heads + 1, heads * 2, is_seen, scale=0.3),
        F.scaled_dot_product_attention(heads, heads + 2, heads[..., :3], is_causal=True),
        F.scaled_dot_product_attention(x, x + 1, x),
    )


@pytest.fixture(scope="module")
def archive():
    sizes = ({1: Dim.AUTO},)
    program = torch.export.export(zoo.Net(attend), (torch.randn(3, 5, 8),), dynamic_shapes=sizes)
    return zoo.saved(program.run_decompositions())


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_each_attention_is_one_node(archive, tensors):
    model = ivalue.load(archive, tensors=tensors)
    assert [len(model.graph.find_all(it)) for it in (ATTENTION, "aten::bmm")] == [3, 0]
    for length in 5, 9:
        x = torch.randn(3, length, 8)
        assert_same(model(x.numpy()), attend(None, x))


@pytest.mark.parametrize("target", ["_softmax", "full_like", "eq.Scalar", "any.dim"])
def test_a_graph_that_only_looks_alike_stays(archive, target):
    def change(document):
        for node in document["graph_module"]["graph"]["nodes"]:
            if f"aten.{target}" in node["target"]:
                node["inputs"][1]["arg"] = {"as_int": 1}

    assert not ivalue.load(edited(archive, change)).graph.find_all(ATTENTION)


def project(_, x):
    weight, bias, rows = x[0], x[0, :, 0], x.flatten(0, 1)
    return (
        F.linear(x, weight, bias),
        F.linear(x, weight),
        F.linear(rows, weight, bias).view(-1, 2),
        F.linear(rows, weight).view(4, 2, 4),
        torch.addmm(bias, rows, weight.T, alpha=2),
        torch.addmm(rows[:, :1], rows, weight.T),
    )


def test_each_linear_layer_is_one_node():
    program = torch.export.export(zoo.Net(project), (x := torch.randn(2, 4, 5),))
    model = ivalue.load(zoo.saved(program.run_decompositions()))
    assert [len(model.graph.find_all(f"aten::{it}")) for it in ("linear", "addmm")] == [4, 2]
    assert_same(model(x.numpy()), project(None, x))


def on_a_gpu(_, x):
    aten, bias = torch.ops.aten, x[..., :4]
    return (
        aten._scaled_dot_product_flash_attention(x, x, x, is_causal=True)[0],
        aten._scaled_dot_product_efficient_attention(x, x, x, bias, False, scale=0.5)[0],
        aten._scaled_dot_product_cudnn_attention(x, x, x, bias, False)[0],
        aten._scaled_dot_product_fused_attention_overrideable(x, x, x, bias)[0],
        aten._scaled_dot_product_attention_math_for_mps(x, x, x, bias)[0],
        aten._euclidean_dist(x, x + 1),
    )


def test_the_operators_of_a_gpu_run_on_the_cpu():
    program = torch.export.export(zoo.Net(on_a_gpu), (x := torch.randn(2, 3, 4, 8),))
    members = members_of(zoo.saved(program))
    members["models/model.json"] = members["models/model.json"].replace(b'"cpu"', b'"cuda"')
    expected = (
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, x[..., :4], scale=0.5),
        *[F.scaled_dot_product_attention(x, x, x, x[..., :4])] * 3,
        torch.cdist(x, x + 1),
    )
    assert_same(ivalue.load(zipped(members))(x.numpy()), expected)


def test_the_layers_of_cudnn_run_on_the_cpu():
    def layers(_, x):
        statistics = x[0, :, 0, 0].abs()
        normalized = torch.batch_norm(x, *[statistics] * 4, False, 0.1, 0.5, True)
        return normalized, torch.grid_sampler(x, x, 0, 0, True)

    def with_cudnn(document):
        nodes = document["graph_module"]["graph"]["nodes"]
        norm, sampler = nodes[-2:]
        norm["target"] = "torch.ops.aten.cudnn_batch_norm.default"
        norm["inputs"][6]["name"] = "exponential_average_factor"
        norm["inputs"][7]["name"] = "epsilon"
        sampler["target"] = "torch.ops.aten.cudnn_grid_sampler.default"
        sampler["inputs"][0]["name"] = "self"
        del norm["inputs"][8:], sampler["inputs"][2:]

    data = zoo.saved(torch.export.export(zoo.Net(layers), (x := torch.randn(2, 3, 4, 2),)))
    assert_same(ivalue.load(edited(data, with_cudnn))(x.numpy()), layers(None, x))
