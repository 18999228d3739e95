"""`ivalue inspect`, `graph` and `run` on script modules."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import ivalue
from ivalue.cli import main
from tests.processes import cli_without_torch
from tests.script.handwritten import archive_from, forward_of
from tests.script.oracle import archive_of


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2, bias=False)
        self.layer.weight.data = torch.eye(2)
        self.register_buffer("total", torch.zeros(2))
        self.calls, self.log = 0, ["made"]

    def forward(self, x: Tensor, scale: float = 1.0):
        self.calls += 1
        self.log.append("called")
        return self.total.add_(self.layer(x) * scale)

    @torch.jit.export
    def mixed(self, named: dict[str, Tensor], label: str, n: int | None = None):
        return {"sum": named["a"] + named["b"]}, label, n


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("commands") / "model.pt"
    path.write_bytes(archive_of(Model()))
    return path


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()[status != 0]

    return run


def test_inspect(command, path):
    facts = json.loads(command("inspect", path, "--json"))["script"]
    assert facts["methods"][0] == "forward(x: Tensor, scale: float = 1.) -> Tensor"
    assert facts["changed_attributes"] == ["total", "calls", "log"]
    assert {"aten::linear", "aten::add_.Tensor"} <= set(facts["operators"])
    text = command("inspect", path)
    assert "total, calls, log" in text
    assert "missing on NumPy: none" in text


@pytest.mark.parametrize("options", [["inspect"], ["inspect", "--stats"], ["graph"]])
def test_looking_runs_no_code_and_prints_no_control_codes(command, tmp_path, options):
    members = """
    def forward(self, x: Tensor, s: str="\x1b[2J") -> Tensor:
      return ops.lost.operator(x, "\x1b[2J")
    def broken(self) -> int:
      return \x1b
    def __setstate__(self, n: int) -> NoneType:
      print("it ran")
      while True:
        pass
      return None
    """
    (tmp_path / "odd.pt").write_bytes(archive_from(members, 1))
    text = command(*options, "odd.pt")
    assert "lost::operator" in text
    assert "it ran" not in text
    assert "\x1b" not in text
    assert options == ["graph"] or "cannot be read: __torch__.M.broken" in text


def test_graph(command, path, tmp_path):
    assert ivalue.ir.parse(command("graph", path)).find_all("prim::CallMethod")
    assert "aten::linear" in command("graph", path, "--inline")
    assert "aten::linear" in command("graph", path, "-m", "layer.forward")
    assert command("graph", path, "--code", "-m", "mixed").startswith("def mixed(")
    command("graph", path, "-o", "drawing.dot")
    assert (tmp_path / "drawing.dot").read_text() == command("graph", path, "--dot")
    assert "it has: forward, mixed" in command("graph", path, "-m", "other", status=2)
    assert "would replace" in command("graph", path, "-o", path, status=2)


def test_a_picture_needs_graphviz(command, path, tmp_path):
    if shutil.which("dot"):
        command("graph", path, "-o", "picture.svg")
        assert "<svg" in (tmp_path / "picture.svg").read_text()
    else:
        assert "Graphviz" in command("graph", path, "-o", "picture.svg", status=1)


def test_run_takes_files_and_literals(command, path):
    np.save("x.npy", np.array([1, 2], "float32"))
    torch.save({"a": torch.ones(1), "b": torch.ones(1)}, "named.pt")
    assert command("run", path, "x.npy", "-2") == "array([-2., -4.], dtype=float32)\n"
    assert command("run", path, "scale=3", "[1., 0]", "--tensors", "torch") == "tensor([3., 0.])\n"
    assert "[2.], dtype=float32)}, 'a=b', 4)" in command(
        "run", path, "-m", "mixed", "named.pt", "a=b", "n=4"
    )
    assert "[2., 3.]" in command("run", path, "-m", "mixed", "{'a': 'x.npy', 'b': 1}", "text")


def test_run_takes_quoted_text_and_either_byte_order(command, path):
    np.save("x.npy", np.array([1, 2], ">f4"))
    assert command("run", path, "x.npy") == "array([1., 2.], dtype=float32)\n"
    assert "}, 'None', None)" in command("run", path, "-m", "mixed", "{'a': 1, 'b': 1}", "'None'")


def test_run_writes_no_file_that_its_suffix_belies(command, path, tmp_path):
    (tmp_path / "narrow.pt").write_bytes(archive_of(lambda x: x.bfloat16(), torch.ones(1)))
    assert "cannot hold bfloat16" in command("run", "narrow.pt", "1.", "-o", "y.npy", status=2)
    assert "ends in .npy" in command("run", path, "[1., 2.]", "-o", "y.onnx", status=2)
    assert not list(tmp_path.glob("y.*"))


def test_run_does_not_replace_its_inputs(command, path):
    np.save("x.npy", np.ones(2, "float32"))
    for argument, output in ("x.npy", "x.npy"), ("x=x.npy", "./x.npy"), ("x.npy", path):
        assert "would replace" in command("run", path, argument, "-o", output, status=2)


def test_run_saves_the_result(command, path):
    for name in "y.npy", "y.pt", "y.safetensors":
        command("run", path, "[1., 2.]", "-o", name)
    assert np.load("y.npy").tolist() == torch.load("y.pt").tolist() == [1, 2]
    assert ivalue.load("y.safetensors")["tensor"].tolist() == [1, 2]


def test_run_says_what_is_wrong(command, path, tmp_path):
    (tmp_path / "empty.npy").write_bytes(b"")
    np.save("objects.npy", np.array([{}]))
    torch.save({}, "plain.pt")
    assert "'x' is missing" in command("run", path, status=1)
    assert "Python literal, got 'one'" in command("run", path, "one", status=2)
    assert "self.layer(x)" in command("run", path, "[1., 2., 3.]", status=1)
    assert "expected a TorchScript archive" in command("run", "plain.pt", status=1)
    for name in "empty.npy", "objects.npy":
        assert "expected an array of numbers" in command("run", path, name, status=1)
    mixed = "-m", "mixed", "{'a': 1, 'b': 1}", "text"
    assert "save it as .pt" in command("run", path, *mixed, "-o", "y.npy", status=2)


def test_run_needs_no_torch(path):
    assert cli_without_torch("run", path, "[1., 2.]").stdout == "array([1., 2.], dtype=float32)\n"


def test_run_prints_a_shared_part_unless_it_is_repeated_beyond_use(command, tmp_path):
    (tmp_path / "echo.pt").write_bytes(forward_of("x: Any) -> Any", "return x"))
    value = [0] * 3
    ivalue.save([value, value], "twice.pt")
    assert command("run", "echo.pt", "twice.pt") == "[[0, 0, 0], [0, 0, 0]]\n"
    for _ in range(80):
        value = [value, value]
    ivalue.save(value, "doubled.pt")
    assert "repeats=" in command("run", "echo.pt", "doubled.pt", status=1)
    command("run", "echo.pt", "doubled.pt", "-o", "y.pt")
    assert ivalue.diff(ivalue.load("y.pt"), value) == []


def test_run_does_not_spell_out_a_huge_expanded_result(command, tmp_path):
    (tmp_path / "echo.pt").write_bytes(forward_of("x: Any) -> Any", "return x"))
    torch.save(torch.ones(1).expand(2**40), "long.pt")
    torch.save(torch.ones(1).expand([2] * 40), "deep.pt")
    assert "1., ..., 1." in command("run", "echo.pt", "long.pt")
    assert "repeats=" in command("run", "echo.pt", "deep.pt", status=1)
    assert "inflation=" in command("run", "echo.pt", "long.pt", "-o", "y.npy", status=1)
    assert not (tmp_path / "y.npy").exists()


def test_run_does_not_drop_a_mask(command, tmp_path):
    (tmp_path / "echo.pt").write_bytes(forward_of("x: Any) -> Any", "return x"))
    torch.save(np.ma.array([1.0, 2.0], mask=[True, False]), "masked.pt")
    assert "save it as .pt" in command("run", "echo.pt", "masked.pt", "-o", "y.npy", status=2)


class Several(torch.nn.Module):
    def forward(self, x: torch.Tensor, y: torch.Tensor, times: int = 1):
        return (x - y) * times, x

    @torch.jit.export
    def total(self, parts: dict[str, torch.Tensor]):
        return {"file": parts["a"] + parts["b"]}


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_run_takes_and_writes_npz_files(tmp_path, monkeypatch, capsys, tensors):
    def run(*arguments, status=0):
        options = ["--tensors", tensors, "-o", "out.npz"]
        assert main(["run", "m.pt", *arguments, *options]) == status
        with np.load("out.npz") as result:
            return {name: array.tolist() for name, array in result.items()}

    monkeypatch.chdir(tmp_path)
    torch.jit.script(Several()).save("m.pt")
    np.savez("named.npz", y=[1.0], times=3, x=[5.0])
    np.savez_compressed("ordered.npz", [5.0], [1.0])
    np.savez("one.npz", anything=[1.0])
    np.savez("parts.npz", a=[1.0], b=[2.0])
    np.savez("objects.npz", x=np.array([{}]))
    assert run("named.npz") == {"arr_0": [12], "arr_1": [5]}
    assert run("ordered.npz", "2")["arr_0"] == [8]
    assert run("one.npz", "y=one.npz")["arr_0"] == [0]
    assert run("parts.npz", "-m", "total") == {"file": [3]}
    run("parts.npz", status=2), run("objects.npz", status=1)
    assert "named as the method's arguments" in capsys.readouterr().err


def test_graph_shows_the_true_values_of_constants(command, tmp_path):
    mean, path = torch.tensor([0.25, 0.5]), tmp_path / "traced.pt"
    path.write_bytes(archive_of(lambda x: x / 255.0 - mean, torch.ones(2)))
    printed = command("graph", path)
    assert "value=255." in printed and "0.25  0.5" in printed
