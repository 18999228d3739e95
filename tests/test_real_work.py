"""Everyday jobs from end to end, in processes that have no torch."""

import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

import ivalue
from tests.processes import cli_without_torch, run_without_torch

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, *arguments):
    code = "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    return run_without_torch(code, EXAMPLES / name, *arguments).stdout


def test_find_the_layer_that_went_nan(tmp_path):
    network = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(40))).bfloat16()
    network[27].weight.data[1, 2] = torch.nan
    path = tmp_path / "run.pt"
    torch.save({"model": network.state_dict()}, path)
    assert run_example("find_nan.py", path) == "'model.27.weight': 1 of 16 are not finite\n"
    lines = cli_without_torch("inspect", "--stats", path).stdout.splitlines()
    assert any("27.weight" in line and "NaNs 1" in line for line in lines)


def test_dynamics_conserves_the_energy_while_the_neighbours_change(tmp_path):
    path = tmp_path / "potential.pt"
    subprocess.run([sys.executable, EXAMPLES / "make_potential.py", path], check=True)
    rows = [map(float, it.split()) for it in run_example("dynamics.py", path).splitlines()[1:]]
    _, pairs, potentials, totals = zip(*rows, strict=True)
    assert len(set(pairs)) > 3
    assert max(totals) - min(totals) < 0.01 < 10 < max(potentials) - min(potentials)


def test_change_one_weight_for_torch(tmp_path):
    source, target = EXAMPLES / "checkpoint.pt", tmp_path / "edited.pt"
    run_example("change_one_weight.py", source, "model", "0.bias", target)
    edited = torch.load(target)
    assert not edited["0.bias"].any()
    assert [each.path for each in ivalue.diff(ivalue.load(source)["model"], edited)] == [
        ("0.bias",)
    ]


def test_turn_a_lightning_checkpoint_into_safetensors(corpus, tmp_path):
    source = corpus / "chemprop__chemprop" / "example_model_v2_classification_mol.pt"
    target = tmp_path / "model.safetensors"
    done = cli_without_torch("convert", source, target, "--select", "state_dict")
    assert done.returncode == 0, done.stderr
    assert ivalue.diff(ivalue.load(source)["state_dict"], safetensors.torch.load_file(target)) == []


USER_CODE = """
from typing import assert_type

import numpy as np

import ivalue


@ivalue.operator("demo::scale")
def scale(x: ivalue.Tensor, by: float = 2.0) -> ivalue.Tensor:
    return x * by


@ivalue.custom_class("demo.Counter")
class Counter:
    def __init__(self, start: int) -> None:
        self.count = start


checkpoint = ivalue.load("run.pt", mmap=True)
ivalue.save(ivalue.state_dict(checkpoint["model"]), "weights.safetensors")
assert_type(ivalue.load("run.pt", typed=True), ivalue.IValue)
assert_type(ivalue.IValue([1]).to_int_list(), list[int])
assert_type(ivalue.dumps(ivalue.decode(ivalue.encode(checkpoint))), bytes)
assert_type(ivalue.diff(1, 2)[0], ivalue.Difference)
assert_type(ivalue.inspect("model.pt"), ivalue.Summary)
assert_type(Counter(1).count, int)
ivalue.ops.aten.add.Tensor(scale(np.ones(2)), 1)
with ivalue.limits.override(depth=10), ivalue.Cell(np.ones(2)).borrow() as held:
    print(held, [node.kind for node in ivalue.ir.parse("").nodes()])
assert_type(ivalue.IValue([1]).to(list[int]), list[int])
borrow: ivalue.Borrow = ivalue.Cell(ivalue.DType(6)).borrow()
record = ivalue.Object("a.B")
record.x = record.y
ivalue.lode("run.pt")  # type: ignore[attr-defined]
ivalue.load("run.pt", tensors="jax")  # type: ignore[call-overload]
"""


def test_a_users_code_type_checks(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    # The project's settings keep the checker out of torch, and share their cache.
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    done = subprocess.run(command, cwd=EXAMPLES.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
