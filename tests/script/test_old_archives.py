"""Archives of older versions keep the meaning that they had."""

import io
import json
import pickle
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import ivalue
from tests.script.handwritten import forward_of, zipped
from tests.script.oracle import BACK_ENDS, archive_of, assert_same, check, saved, torch_load

SAMPLES = sorted(Path(torch.__file__).parent.glob("bin/upgrader_models/*.ptl"))
INTEGERS = torch.tensor([7, -7, 9]), torch.tensor([2, 2, -4])
FLOATS = tuple(tensor.float() for tensor in INTEGERS)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_the_samples_of_division_in_the_wheel(path):
    types = [str(each.type) for each in ivalue.load(path).forward.schema.arguments[1:]]
    calls = [
        [{"int": -2, "float": 2.5}.get(name, pair[at % 2]) for at, name in enumerate(types)]
        for pair in (INTEGERS, FLOATS, (FLOATS[0], INTEGERS[1]))
    ]
    check(path.read_bytes(), *calls)


@pytest.mark.parametrize("version", [3, 4, 5, 8, 9, 10])
@pytest.mark.parametrize(
    "expression",
    [
        "torch.div(a, b)",
        "torch.div(a, 2)",
        "torch.div(a, torch.item(torch.select(b, 0, 0)))",
        "torch.div_(torch.clone(torch.to(a, 6)), b)",
        'torch.div(a, b, rounding_mode="floor")',
        "torch.full([2], 3, dtype=None, layout=None, device=None, pin_memory=None)",
        "torch.full([2], 3, dtype=3)",
        "torch.gelu(torch.to(a, 6))",
    ],
)
def test_each_version_means_what_it_means_to_torch(expression, version):
    data = forward_of("a: Tensor, b: Tensor) -> Tensor", f"return {expression}", version=version)
    check(data, INTEGERS, FLOATS)


@pytest.mark.parametrize("steps", ["", ", None", ", 3"])
@pytest.mark.parametrize("name", ["linspace", "logspace"])
def test_steps_had_a_default(name, steps):
    data = forward_of("a: float) -> Tensor", f"return torch.{name}(0, a{steps})", version=7)
    expected = getattr(torch, name)(0, 2, 3 if "3" in steps else 100)
    assert ivalue.diff(ivalue.load(data)(2.0), expected, rtol=1e-5) == []


def test_stft_gave_pairs_of_reals_by_default():
    data = forward_of("x: Tensor) -> Tensor", "return torch.stft(x, 4, 2, 4, None, False, True)")
    x = torch.arange(10.0)
    spectrum = torch.stft(x, 4, 2, window=torch.ones(4), center=False, return_complex=True)
    assert ivalue.diff(ivalue.load(data)(x), torch.view_as_real(spectrum), atol=1e-5) == []


def test_operators_that_torch_has_retired():
    sizes = "torch.list_with_default([1], ops.prim.shape(x))"
    returned = f"return (ops.prim.shape(x), {sizes})"
    data = forward_of("x: Tensor) -> Tuple[List[int], List[int]]", returned, version=2)
    check(data, [torch.ones(2, 3)])


def test_saving_keeps_the_version():
    data = forward_of("a: Tensor, b: Tensor) -> Tensor", "return torch.div(a, b)", version=3)
    assert torch_load(saved(ivalue.load(data)))(*INTEGERS).tolist() == [3, -3, -2]


def _model_json(**changes):
    weight = {"dims": ["2", "2"], "strides": ["1", "2"], "dataType": "FLOAT", "requiresGrad": True}
    bias = {"dims": ["2"], "strides": ["1"], "offset": "4", "dataType": "FLOAT"}
    layer = {
        "name": "0",
        "parameters": [
            {"name": "weight", "tensorId": "0", "isBuffer": False},
            {"name": "shift", "tensorId": "1", "isBuffer": True},
        ],
    }
    main = {
        "name": "net",
        "submodules": [layer],
        "attributes": [{"name": "sizes", "type": "List[int]", "id": "0"}],
        "torchscriptArena": {"key": "code/net.py"},
    }
    tensors = [entry | {"data": {"key": "tensors/0"}} for entry in (weight, bias | changes)]
    source = """op_version_set = 0
def forward(self,
    x: Tensor) -> Tensor:
  _0 = getattr(self, "0")
  y = torch.addmm(_0.shift, x, _0.weight, beta=1, alpha=1)
  return torch.view(torch.add(y, CONSTANTS.c1, alpha=1), self.sizes)
"""
    return zipped(
        {
            "version": "1\n",
            "model.json": json.dumps({"mainModule": main, "tensors": tensors}),
            "code/net.py": source,
            "attributes.pkl": pickle.dumps(([2, 1],), 2),
            "tensors/0": np.arange(6, dtype="<f4").tobytes(),
        }
    )


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_model_json(tensors):
    module = ivalue.load(_model_json(), tensors=tensors)
    weights = {name: tensor.tolist() for name, tensor in module.state_dict().items()}
    assert weights == {"0.weight": [[0, 2], [1, 3]], "0.shift": [4, 5]}
    assert module(np.ones((1, 2), "float32")).tolist() == [[9], [15]]
    assert torch_load(saved(module))(torch.ones(1, 2)).tolist() == [[9], [15]]


@pytest.mark.parametrize("change", [{"offset": "5"}, {"dims": None}, {"dataType": "STRING"}])
def test_a_damaged_model_json_is_refused(change):
    with pytest.raises(ivalue.FormatError, match=r"does not fit|model.json is damaged"):
        ivalue.load(_model_json(**change))


@pytest.mark.parametrize("tensors", BACK_ENDS)
def test_retired_transforms_and_reductions(tensors):
    x = torch.arange(30.0).reshape(3, 5, 2).sin()
    pairs, spectrum = torch.view_as_real, torch.view_as_complex(x)
    expected = {
        "torch.rfft(x, 2, True, True)": pairs(torch.fft.rfft2(x, norm="ortho")),
        "torch.rfft(x, 1, False, False)": pairs(torch.fft.fft(x)),
        "torch.irfft(torch.rfft(x, 3), 3, False, True, [3, 5, 2])": x,
        "torch.irfft(torch.rfft(x, 2, True, False), 2, True, False)": x,
        "torch.irfft(torch.rfft(torch.select(x, 2, 0), 1), 1)": x[..., 0],
        "torch.fft(x, 2)": pairs(torch.fft.fft2(spectrum)),
        "torch.ifft(x, 1, True)": pairs(torch.fft.ifft(spectrum, norm="ortho")),
        "torch.frobenius_norm(x)": x.norm(),
        "torch.max_values(x, [0, 2])": x.amax((0, 2)),
        "torch.min_values(x, [1], True)": x.amin(1, True),
        "torch.symeig(torch.slice(x, 1, 0, 2, 1))[0]": torch.linalg.eigvalsh(x[:, :2], "U"),
    }
    data = forward_of("x: Tensor) -> List[Tensor]", f"return [{', '.join(expected)}]", version=2)
    assert_same(ivalue.load(data, tensors=tensors)(x), list(expected.values()), tensors)


@pytest.mark.parametrize("tensors", BACK_ENDS)
def test_retired_linear_algebra(tensors):
    def run(expression, *operands):
        data = forward_of("a: Tensor, b: Tensor) -> Any", f"return {expression}", version=2)
        result = ivalue.load(data, tensors=tensors)(*operands)
        return tree_map(torch.as_tensor, result)

    torch.manual_seed(0)
    a, b, tall = torch.randn(4, 4), torch.randn(4, 2), torch.randn(4, 3)
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
    close(run("torch.solve(b, a)", a, b), (a.inverse() @ b, torch.linalg.lu_factor(a)[0]))
    solution, factors = run("torch.lstsq(b, a)", tall, b)
    close((solution[:3], factors), (torch.linalg.lstsq(tall, b)[0], torch.geqrf(tall)[0]))
    close(solution[3:].square().sum(0), (tall @ solution[:3] - b).square().sum(0))
    close(run("torch.lstsq(b, a)", tall.T, b[:3])[0], tall.T.pinverse() @ b[:3])
    values, vectors = run("torch.eig(a, True)", turn := torch.tensor([[1.0, -2], [3, 1]]), b)
    first = torch.view_as_complex(vectors.contiguous())
    close(turn.cfloat() @ first, torch.view_as_complex(values.contiguous())[0] * first)
    assert run("torch.eig(a)", a, b)[1].shape == (0,)
    ranks = "[torch.matrix_rank(a), torch.matrix_rank(a, True), torch.matrix_rank(a, 2., False)]"
    assert run(ranks, torch.tensor([3.0, 1, 0]).diag(), b) == [2, 2, 1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tensors", BACK_ENDS)
def test_a_quantized_lstm_took_a_list_of_layers(tensors):
    lines = [
        "layers = []",
        "q = torch.quantize_per_tensor(w, 0.125, 0, 12)",
        *["_0 = torch.append(layers, ops.quantized.linear_prepack(q, None))"] * 2,
        "y, _1, _2 = torch.quantized_lstm(x, [x, x], layers, True, 1, 0., False, False, False,"
        " dtype=12, use_dynamic=True)",
        "return y",
    ]
    data = forward_of("x: Tensor, w: Tensor) -> Tensor", *lines, version=2)
    x, w = torch.tensor([[[0.5, -1]]]), torch.arange(-8, 8).reshape(8, 2) / 8
    expected = torch.lstm(x, [x, x], [w, w], False, 1, 0.0, False, False, False)[0]
    assert ivalue.diff(ivalue.load(data, tensors=tensors)(x, w), expected, atol=0.02) == []


def test_a_name_with_a_double_quote_is_refused_as_in_torch():
    model = torch.nn.Sequential()
    model.add_module('a"b', torch.nn.Linear(1, 1))
    with pytest.raises(ivalue.Error, match="double quote"):
        ivalue.load(archive_of(model))


def test_references_to_storages_had_a_sixth_item():
    layer = torch.nn.Linear(3, 2)
    with zipfile.ZipFile(io.BytesIO(archive_of(layer))) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    records["data.pkl"] = records["data.pkl"].replace(b"tQ", b"NtQ")
    assert ivalue.load(zipped(records)).weight.tolist() == layer.weight.tolist()
