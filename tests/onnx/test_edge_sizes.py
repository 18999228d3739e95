"""At sizes that no example had, a file gives torch's result, or fails where torch does."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

import ivalue
from tests.models.comparing import archive, assert_close
from tests.onnx.exporting import PlainRun
from tests.onnx.layer_checks import Calling

EXPRESSIONS = [
    "x.mean(0)",
    "x.expand_as(y) * 1",
    "x.clone().copy_(y)",
    "x.narrow(0, 1, 2)",
    "x.narrow(0, -2, 2)",
    "x.narrow(0, y.size(0) - 2, 1)",
    "x.unfold(0, 2, 1)",
    "torch.max_pool1d(x.t()[None], 3, 2, 0, 1, True)",
    "torch.avg_pool1d(x.t()[None], 3, 2)",
    "x[y.size(0) - 3 :] + x[-100:2].sum()",
    "torch.where(x > 0, x, y)",
    "(x * 9).long() % -4 + (x.size(0) - y.size(0)) // 2",
    "x[:, :1].squeeze().view(-1)",
    "x[:, None].squeeze().softmax(-1).view(-1, 4)",
    "x.squeeze().sum(0).sum(-1)",
    "x.squeeze(0) + y",
    "torch.arange(x.size(0) - y.size(0))",
    "torch.arange(x.size(0), y.size(0), -2)",
    "torch._C._nn.upsample_nearest1d(x.t()[None], None, [2.0])",
    "x.index_select(0, torch.arange(2) + y.size(0) - 3)",
    "x.gather(1, (y[:1] > 0).long() - (5 - y.size(0)) // 4)",
    "torch.embedding(x, y[:, 0].argsort() - int(y.size(0) == 2))",
    "(x @ y.t()).squeeze().exp().flatten()",
    "x[(x[:, 0] > 0).nonzero().squeeze()].view(-1, 4)",
    "x.squeeze(0).softmax(1)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_small_sizes(expression, path):
    model = torch.jit.CompilationUnit(f"def f(x, y):\n    return {expression}\n").f
    random = np.random.default_rng(0)
    example = [random.standard_normal((4, 4), "float32")] * 2
    sizes = {"x": {0: "rows"}, "y": {0: "others"}}
    ivalue.export(ivalue.load(model.save_to_buffer()), path, [example], dynamic=sizes)
    run = PlainRun(path)
    for rows in product((0, 1, 2, 3, 6), (0, 1, 3)):
        call = [random.standard_normal((it, 4), "float32") for it in rows]
        try:
            with torch.jit.optimized_execution(False):
                expected = model(*map(torch.from_numpy, call)).numpy()
        except RuntimeError:
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                run(*call)
        else:
            assert_close(run(*call), [expected], 1e-5)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.gate = nn.Conv2d(4, 4, 1), nn.Linear(4, 4)

    def forward(self, x):
        x = self.convolution(x)
        gate = self.gate(x.mean([2, 3], keepdim=True).squeeze()).sigmoid()
        return x * gate.view(x.size(0), -1, 1, 1)


@pytest.mark.parametrize("traces", [False, True])
def test_a_batch_of_one_may_be_squeezed_on_the_way(exported, traces):
    model = nn.Sequential(*(Gated() for _ in range(6)))
    calls = [(torch.randn(n, 4, 3, 3),) for n in (1, 2, 5)]
    report = exported(model, calls[:2], calls, traces=traces)
    assert report.outputs == {"output": "float32[s0, 4, 3, 3]"}


def test_a_result_has_one_rank(path):
    model = ivalue.load(archive(Calling(torch.squeeze), (torch.ones(2, 3),)))
    ivalue.export(model, path, [(np.ones((n, 3), "float32"),) for n in (2, 3)])
    with pytest.raises(Exception, match="squeeze met a size of 1"):
        PlainRun(path)(np.ones((1, 3), "float32"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_max_pools_keep_nan_and_infinity(exported, dtype):
    plain = torch.randn(1, 16, 4, 6, dtype=dtype)
    spoiled = plain.clone().index_fill(3, torch.tensor([2]), torch.nan)
    masked = plain.clone().index_fill(3, torch.tensor([0, 1]), -torch.inf)
    pool = nn.MaxPool2d(2, padding=1, return_indices=True)
    exported(pool, [(plain,)], [(spoiled,), (masked,), (spoiled + masked,)], traces=True)


class Extremes(nn.Module):
    def forward(self, x):
        first, second = float(x[0]), float(x[1])
        at = torch.tensor([0, 0, 1, 1])
        scattered = [x.flip(0).scatter_reduce(0, at, x, how) for how in ["amax", "amin"]]
        return torch.cat(scattered), x[3] * max(first, second), x[3] * min(first, second)


def test_other_extremes_treat_nan_as_torchscript_does(exported):
    spoiled = torch.arange(1.0, 5).repeat(4, 1).fill_diagonal_(torch.nan)
    exported(torch.jit.script(Extremes()), [(torch.randn(4),)], [(it,) for it in spoiled])


@pytest.mark.parametrize(
    "expression",
    [
        "x // y",
        "torch.where(y > 0, x, 1.0)",
        "torch.where(y > 0, x, 0.0)",
        "x.masked_fill(y > 0, 0.0)",
        "x.masked_fill(~(y > 0), 0.0)",
        "torch.where(y != 2, x, 1.0)",
    ],
)
def test_infinities_and_signs_of_zero(expression, path):
    model = torch.jit.CompilationUnit(f"def f(x, y):\n    return {expression}\n").f
    special = np.array([-np.inf, -7.5, -2, -0.0, 0, 0.1, 2, 3e38, np.inf, np.nan], "f4")
    x, y = (it.ravel() for it in np.meshgrid(special, special))
    ivalue.export(ivalue.load(model.save_to_buffer()), path, [(np.ones_like(x),) * 2])
    (found,) = PlainRun(path)(x, y)
    expected = model(torch.tensor(x), torch.tensor(y)).numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()
