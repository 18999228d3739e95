"""Short programs give torch's results at sizes that no example had, after any fusing."""

import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ivalue
from ivalue.calls.registry import find_schema
from tests.models.comparing import as_arrays, assert_close
from tests.onnx.exporting import assert_file_gives
from tests.onnx.layer_checks import Calling
from tests.onnx.rule_checks import check_call, problem_of

# ONNX Runtime would take each of these for a pattern that computes something else.
LOOKALIKES = [
    "x * (1 // x.size(0) * 7) + 1 % x.size(0)",
    "torch.div(torch.tensor(1), i + 1, rounding_mode='trunc') * (i + 5)",
    "torch.ones(1, 1, 1) / x.exp() * x",
    "centred / (centred.pow(4).mean(-1, True) + 0.1).sqrt() * scale + scale",
    "square * (square.pow(2).mean(-1) + 0.1).rsqrt() * scale",
    "torch.fake_quantize_per_tensor_affine(rounded, 0.1, 9, 0, 255)",
    "(x - 20).sigmoid().log()",
    "torch.cat([scale[None].sin().expand(0, 4), x]) + x[:, :1].expand(-1, 0).sum()",
    "torch.cat([x.sum(0).tile([0]), scale])",
]
# ONNX Runtime crashes on a product with a cast of a tensor whose first dimension was moved.
MOVED = [
    "cube.transpose(0, 1).double() @ square.double()",
    "square.double() @ cube.permute(1, 2, 0).double()",
    "cube.transpose(0, 1).half() @ torch.eye(4).half()",
    "torch._C._nn.linear(cube.half().transpose(0, 1), torch.eye(4).half(), scale.half())",
    "torch.eye(4).half() @ cube.half().transpose(0, 1).transpose(1, 2)",
    "cube.half().transpose(0, 1).float() @ square",
    "cube.transpose(0, 1).relu().double() @ square.double()",
    "cube.transpose(0, 2).double().transpose(1, 2) @ square.double()",
    "torch.linalg.matrix_norm(cube, 'nuc', [-1, 0])",
]
OTHERS = [
    "x * divmod(x.size(0), -3)[0] + divmod(x.size(0), -3)[1]",
    "x * math.gcd(x.size(0), -6) + math.gcd(x.size(0), 0)",
    "x * sorted(x.shape)[0] + sum([bool(it.sum() > 0) for it in x])",
    "torch.hstack([it for it in x]) + torch.hstack([it[None] for it in x])",
    "torch.column_stack([it for it in x]) + torch.dstack([it[None] for it in x])",
    "torch.range(1, x.size(0))",
    "torch.range(0.5, x.size(0) + 2.7, 1.5, dtype=torch.int32)",
    "torch.arange(-2.5, x.size(0) + 0.5, 1.5, dtype=torch.int64)",
    "torch.arange(-2.5, x.size(0) + 0.5, 1.5, dtype=torch.int32)",
    "torch.logspace(1.5, 2.7, x.size(0), dtype=torch.int64)",
    "torch.cov(square.half(), aweights=scale + 1)",
    "torch.cat(torch._unique2(i, True, False, True))",
    "torch.kaiser_window(x.size(0) + 9) + torch.bartlett_window(x.size(0) + 9, False)",
    "torch.kaiser_window(x.size(0), False, 40.0)",
    "torch._cast_Long(x * 9)",
    "torch.native_dropout(x, 0.5, False)[0]",
    "torch.stack(torch._aminmax(x, 1)) + torch._aminmax(x)[1]",
    "torch.special.log_ndtr(x.double() * 20) * torch.special.erfcx(x.double() * 3).log()",
    "torch.constant_pad_nd(x.t(), [1, 0]).as_strided([2, 3], [1, 2])",
]
SOURCE = """
def f(x, i):
    scale, square = torch.arange(4.0), x[:1] + torch.eye(4)
    centred, rounded = x - x.mean(-1, True), torch.fake_quantize_per_tensor_affine(x, .5, 3, 0, 255)
    cube = x[:, None] * square
    return {}
"""


def calls_of(*counts):
    torch.manual_seed(0)
    return [(torch.randn(it, 4), torch.randint(0, 3, (it,))) for it in counts]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", LOOKALIKES + MOVED + OTHERS)
def test_a_script(expression, path):
    model = torch.jit.CompilationUnit(SOURCE.format(expression)).f
    calls = calls_of(2, 3, 1, 9)
    ivalue.export(ivalue.load(model.save_to_buffer()), path, as_arrays(calls[:2]))
    with torch.jit.optimized_execution(False):
        assert_file_gives(path, as_arrays(calls), [model(*it).numpy() for it in calls])


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch, self.instance = nn.BatchNorm1d(4), nn.InstanceNorm1d(1, affine=True)

    def forward(self, x, _):
        return self.batch(x), self.instance(x[:, None]), self.batch.running_var * 1


def checked(x, _):
    torch._check_tensor_all(x < math.inf)
    return torch.linalg.inv(x.t() @ x + torch.eye(4))


DECOMPOSED = {
    "norms": Norms,
    "checks": lambda: Calling(checked),
    "bilinear": lambda: Calling(lambda x, _: functional.bilinear(x, x, x[0] * torch.ones(3, 4, 4))),
    "pdist": lambda: Calling(lambda x, _: functional.pdist(x.t())),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DECOMPOSED)
def test_what_torch_leaves_after_decomposing(name, path):
    model, calls = DECOMPOSED[name](), calls_of(3, 3, 3)
    torch.export.save(
        torch.export.export(model, calls[0]).run_decompositions(), file := io.BytesIO()
    )
    ivalue.export(ivalue.load(file.getvalue()), path)
    assert_file_gives(path, as_arrays(calls), [as_arrays(model(*it)) for it in calls])


@pytest.mark.parametrize("new", ["uint8", "int8", "int16", "float16", "int32", "float32", "int64"])
@pytest.mark.parametrize("old", ["int8", "float32", "int64"])
def test_a_view_of_the_bits(old, new):
    x = np.random.default_rng(0).integers(-120, -70, (3, 16), "int8").view(old)
    check_call("view.dtype", x, ivalue.types.dtypes.DType[new].code)


def test_the_grouped_product_of_transformers():
    random, name = np.random.default_rng(0), "transformers::grouped_mm_fallback"
    x, weights = random.standard_normal((5, 3), "float32"), random.standard_normal((3, 3, 2), "f")
    ends = np.array([2, 2, 5], "int32")
    assert problem_of(find_schema(name), [x, weights, ends], symbolic=False) is None
    expected = np.concatenate([x[:2] @ weights[0], x[2:] @ weights[2]])
    assert_close(ivalue.call(name, x, weights, ends), expected, 1e-6)


class Windows(nn.Module):
    """As Longformer cuts its sequences."""

    def forward(self, x):
        heads = (x.transpose(0, 1) + 0).contiguous().view(8, 2, 2, 3).permute(1, 2, 0, 3)
        rows = heads.reshape(4, 8, 3)
        return (
            rows.view(4, 2, 4, 3).as_strided([4, 3, 4, 3], [3, 24, 12, 1]) * 1,
            functional.pad(rows, [0, 0, 2, 2]).as_strided([4, 4, 6, 3], [36, 6, 3, 1]) * 1,
            heads.reshape(32, 3).as_strided([3, 2], [2, 5]) * 1,
        )


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2)

    def forward(self, x):
        rows = x.permute(1, 0, 2)
        return self.attention(rows + 1, rows + 2, rows)[0], self.attention(x[0], x[1], x[1])[0]


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(0)

    def forward(self, x):
        if self.last.numel() == 0 or self.last.size(0) != x.size(0):
            self.last = torch.zeros_like(x)
        self.last = self.last * 0.5 + x
        return self.last


class Turns(nn.Module):
    def forward(self, x):
        return (x * 2).transpose_(0, 1).unsqueeze_(0)


@pytest.mark.parametrize("engine", ["numpy", "onnxruntime"])
@pytest.mark.parametrize("kind", [Windows, Attends, Filter, Turns])
def test_a_module(kind, engine):
    torch.manual_seed(0)
    model = kind().eval()
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    ours = ivalue.load(file.getvalue(), engine=engine)
    for x in torch.randn(4, 2, 8, 6):
        with torch.no_grad():
            assert_close(ours(x.numpy()), as_arrays(model(x)), 1e-4)
