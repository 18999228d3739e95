"""What `export` promises of its files: their signature, state, sizes, and the check before them."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file
from torch import Tensor, nn

import ivalue
from ivalue.api.export_steps import files
from ivalue.cli import main
from tests.models.comparing import archive
from tests.onnx.exporting import PlainRun
from tests.onnx.layer_checks import Calling

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


def loaded(module, example=None):
    return ivalue.load(archive(module.eval(), example))


class Nested(nn.Module):
    def forward(self, batch: dict[str, Tensor], pair: tuple[Tensor, int], mode: str = "sum"):
        total = batch["b"] * pair[1] - batch["a"] if mode == "sum" else batch["a"]
        return total.size(0), {"total": total, "rest": total + pair[0]}, [pair[0], pair[0]], None


def test_tensors_come_depth_first_and_the_rest_is_fixed(exported, path):
    calls = [({"b": torch.randn(n), "a": torch.randn(n)}, (torch.ones(1), 3)) for n in (2, 5)]
    report = exported(Nested(), calls)
    assert report.inputs == {
        "batch.b": "float32[s0]",
        "batch.a": "float32[s1]",
        "pair.0": "float32[1]",
    }
    tensors = ["output.1.total", "output.1.rest", "output.2.0", "output.2.1"]
    assert list(report.outputs) == [*tensors, "output.0"]
    assert report.fixed == {"pair.1": 3, "mode": "sum"}
    assert json.loads(onnx.load(path).metadata_props[0].value) == report.fixed


def test_a_number_that_differs_between_examples_is_an_input_after_the_tensors(path):
    batch = {"a": X, "b": X}
    report = ivalue.export(
        loaded(Nested()), path, [(batch, (X, 2)), {"batch": batch, "pair": (X, 5)}]
    )
    assert list(report.inputs.items())[-1] == ("pair.1", "int64[]")
    np.testing.assert_allclose(PlainRun(path)(batch, X, np.array(9))[0], X * 8, 1e-6)


def test_only_sizes_that_differ_or_are_named_are_dynamic(path):
    model = loaded(nn.Softmax(1))
    assert ivalue.export(model, path, [(X,)]).inputs == {"input": "float32[2, 3]"}
    with pytest.raises(Exception, match="invalid dimensions"):
        PlainRun(path)(X[:1])
    report = ivalue.export(model, path, [(X,)], dynamic={"input": {0: "batch"}})
    assert (report.inputs["input"], report.outputs["output"]) == ("float32[batch, 3]",) * 2
    assert len(report.sizes["batch"]) == 2


class Product(nn.Module):
    def forward(self, x: Tensor, y: Tensor):
        return x * y


def test_sizes_of_one_name_must_agree(path):
    ivalue.export(loaded(Product()), path, [(X, X)], dynamic={"x": {0: "n"}, "y": {0: "n"}})
    with pytest.raises(Exception, match="expected size 0 of y to equal size 0 of x"):
        PlainRun(path)(X, X[:1])


class Baked(nn.Module):
    def forward(self, x: Tensor):
        return x.reshape(6)


def test_a_size_that_the_model_fixes_is_not_declared_dynamic(path):
    with pytest.raises(ivalue.ExportError, match="no other size for batch"):
        ivalue.export(loaded(Baked()), path, [(X,)], dynamic={"x": {0: "batch"}})


class Stream(nn.Module):
    cache: Tensor | None
    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.cache, self.calls, self.history = None, 0, [torch.zeros(3)]

    def forward(self, x: Tensor):
        cache = self.cache
        joined = x if cache is None else torch.cat([cache, x])[-4:]
        self.cache, self.calls = joined, self.calls + 1
        self.total.add_(x.sum(0))
        return joined * self.calls + self.total

    @torch.jit.export
    def remember(self, x: Tensor):
        self.history.append(x.sum(0))
        return torch.stack(self.history).mean(0)


def test_state_is_passed_from_call_to_call(exported, path):
    calls = [(torch.randn(n, 3),) for n in (1, 2, 3, 1, 5)]
    report = exported(Stream(), calls[:2], calls[2:])
    state = load_file(path.with_suffix(".state.safetensors"))
    assert list(report.inputs) == ["x", *(it for it in report.inputs if it in state)]
    assert {f"next_{it}" for it in state} == report.outputs.keys() - {"output"}
    assert state["state.total"].tolist() == [1, 1, 1]


def test_any_method_is_exported_and_the_model_stays_as_it_was(path):
    model = loaded(Stream())
    report = ivalue.export(model.remember, path, [(X,)])
    assert (report.calls, len(model.history)) == (3, 1)
    assert report.inputs["state.history"] == "a sequence of float32"
    assert list(load_file(report.files[1])) == ["state.history.0"]


class Cell(nn.Module):
    def forward(self, output: Tensor, state: tuple[Tensor, Tensor]):
        return output * state[0] - state[1]


def test_arguments_do_not_take_the_names_of_state_and_outputs(exported):
    report = exported(Cell(), [(torch.randn(2), (torch.randn(2), torch.randn(2)))])
    assert [*report.inputs, *report.outputs] == ["output", "state_0", "state_1", "output_1"]


class Noisy(nn.Module):
    def forward(self, x: Tensor):
        return x + torch.randn_like(x), x * 2


def test_random_outputs_are_reported_as_not_compared(path):
    report = ivalue.export(loaded(Noisy()), path, [(np.zeros(4000, np.float32),)])
    assert report.unchecked == ["output.0"] and "being random: output.0" in str(report)
    noise = PlainRun(path)(np.zeros(4000, np.float32))[0]
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1


class Rare(nn.Module):
    def forward(self, x: Tensor):
        y = torch.special.zeta(x + 3, 2)
        return torch.igamma(y, y).relu() + y


def test_a_refusal_lists_each_operator_with_its_line(path):
    with pytest.raises(ivalue.ExportError) as raised:
        ivalue.export(loaded(Rare()), path, [(X,)])
    text = str(raised.value)
    assert "aten::special_zeta: it has no rule" in text and "aten::igamma: it has no rule" in text
    assert "y = torch.special.zeta(x + 3, 2)" in text and "relu:" not in text


class Smooth(nn.Module):
    def forward(self, x: Tensor):
        return torch.special.spherical_bessel_j0(x).transpose(0, -1)


def test_a_user_supplies_a_rule(path):
    def rule(op, x):
        return op("Sin", x) / x

    ivalue.export(loaded(Smooth()), path, [(X,)], rules={"special_spherical_bessel_j0": rule})
    np.testing.assert_allclose(PlainRun(path)(X)[0], (np.sin(X) / X).T, 1e-5)


def test_a_file_that_is_wrong_replaces_nothing(path):
    path.write_bytes(b"earlier")
    with pytest.raises(ivalue.ExportError, match=r"results \(call 1\): output differs by"):
        ivalue.export(loaded(nn.Tanh()), path, [(X,)], rules={"aten::tanh": lambda op, x: x})
    assert [it.read_bytes() for it in path.parent.iterdir()] == [b"earlier"]


def rounded(x):
    return torch.fake_quantize_per_tensor_affine(x, 0.01, 128, 0, 255)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: (rounded(x), x.tanh()), 0.01, r"output\.1 differs"),
        (lambda x: (x.half(), x.tanh()), 0.005, r"output\.1 differs"),
        (lambda x: x.tanh().masked_fill(x < 0, -1e9), 0.01, "of its largest element"),
        (lambda x: rounded(x.tanh()) + (x == 1) * 9, 0.5, "of its norm"),
    ],
)
def test_nothing_else_in_the_model_hides_a_wrong_rule(path, function, error, message):
    x = torch.linspace(-1, 1, 100)
    model = loaded(Calling(function), (x,))
    ivalue.export(model, path, [(x.numpy(),)])
    rules = {"aten::tanh": lambda op, x: op("Tanh", x) + error}
    with pytest.raises(ivalue.ExportError, match=message):
        ivalue.export(model, path, [(x.numpy(),)], rules=rules)


def test_the_check_tries_sizes_that_no_example_has(path):
    rules = {"aten::tanh": lambda op, x: op("Tanh", x) * x.shape[0] / 2}
    ivalue.export(loaded(nn.Tanh()), path, [(X,)], rules=rules)
    with pytest.raises(ivalue.ExportError, match="call 2, d0 = 3"):
        ivalue.export(loaded(nn.Tanh()), path, [(X,)], rules=rules, dynamic={"input": [0]})


def test_weights_that_protobuf_cannot_hold_go_beside_the_model(exported, path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_MESSAGE", 1000)
    model = nn.Sequential(nn.Linear(200, 100), nn.Linear(100, 9))
    for _ in range(2):
        report = exported(model, [(torch.randn(2, 3, 200),)])
    assert sorted(map(str, path.parent.iterdir())) == report.files == [str(path), f"{path}.data"]
    assert path.stat().st_size < 2000


def test_names_from_the_file_stay_text(exported, path):
    module = nn.Sequential()
    module.add_module("\x1b[2J/x y", nn.Linear(20, 20))
    exported(module, [(torch.randn(1, 20),)], traces=True)
    assert all(it.name.isprintable() for it in onnx.load(path).graph.initializer)


@pytest.mark.parametrize(
    ("examples", "error", "message"),
    [
        (None, ivalue.UsageError, "expected example calls of forward"),
        ((X,), ivalue.UsageError, "each example to be a tuple"),
        ([(X,), (X[0],)], ivalue.UsageError, "the examples differ"),
        ([(X,), (X[:1],)], ivalue.ExportError, "the model raises for example 2"),
    ],
)
def test_bad_examples_are_named(path, examples, error, message):
    with pytest.raises(error, match=message):
        ivalue.export(loaded(Baked()), path, examples)
    assert not list(path.parent.iterdir())


class Halves(nn.Module):
    def forward(self, x, y, *, scale):
        return {"sum": x.reshape(-1, 2, 3).sum(1) * scale + y}


def test_a_pt2_program_brings_its_sizes_and_their_limits(path, tmp_path):
    half = torch.export.Dim("half", min=3, max=8)
    shapes = {"x": {0: 2 * half}, "y": {0: half}, "scale": None}
    arguments = torch.ones(8, 3), torch.ones(4, 3)
    program = torch.export.export(Halves(), arguments, {"scale": 3}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    report = ivalue.export(ivalue.load(tmp_path / "model.pt2"), path)
    assert report.fixed == {"scale": 3} and report.calls == 2
    run, ones = PlainRun(path), np.ones((20, 3), np.float32)
    assert run(ones[:14], ones[:7])[0].tolist() == [[7] * 3] * 7
    for rows, others in (18, 9), (4, 2), (2, 4):
        with pytest.raises(Exception, match="expected"):
            run(ones[:rows], ones[:others])


def test_onnx_can_be_imported_after_an_export(tmp_path):
    (tmp_path / "m.pt").write_bytes(archive(nn.Linear(300, 3)))
    script = """if True:
        import sys, numpy, ivalue
        ivalue.export(ivalue.load("m.pt"), "m.onnx", [(numpy.ones((1, 300), "float32"),)])
        assert "ml_dtypes" not in sys.modules
        import onnx
        assert onnx.onnx_cpp2py_export.checker.ValidationError is onnx.checker.ValidationError
        onnx.checker.check_model(onnx.shape_inference.infer_shapes(onnx.load("m.onnx")), True)
        ivalue.export(ivalue.load("m.pt"), "m.onnx", [(numpy.ones((1, 300), "float32"),)])
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_command_needs_no_torch(path, tmp_path):
    (tmp_path / "m.pt").write_bytes(archive(Product()))
    np.save(tmp_path / "x.npy", X)
    command = "export m.pt model.onnx x.npy y=[2.] --call x.npy [1.,2,3] --dynamic x:0=rows"
    script = (
        "import sys; sys.modules['torch'] = None; from ivalue.cli import main; sys.exit(main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *command.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "input   x       float32[rows, 3]\n  input   y       float32[s0]\n" in done.stdout
    assert main(["export", str(tmp_path / "m.pt"), str(tmp_path / "m.pt"), "1", "2"]) == 2
