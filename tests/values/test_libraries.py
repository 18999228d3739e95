"""Weights inside other objects: other libraries' classes, saved bytes and constants."""

import copy
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import ivalue
from ivalue import Foreign, diff, state_dict
from ivalue.cli import main
from tests.files.making import saved

RIGHT = {
    "compiled_whole.pt": "compiled_whole",
    "stylegan.pkl": "stylegan",
    "e3nn_whole.pt": "e3nn_whole",
    "tensordict.pt": "tensordict",
    "tensordict_consolidated.pt": "tensordict",
    "bnb4_whole.pt": "bnb4_whole",
}


def command(*arguments):
    return main(list(map(str, arguments)))


@pytest.mark.parametrize("name", RIGHT)
def test_other_libraries_give_their_own_state_dicts(cases, tmp_path, name):
    source, right = cases / "files" / name, cases / "files" / f"{RIGHT[name]}.right.safetensors"
    for tensors in "numpy", "torch":
        assert diff(state_dict(ivalue.load(source, tensors=tensors)), ivalue.load(right)) == []
    with ivalue.open(source) as opened:
        assert diff({key: ref.read() for key, ref in opened.items()}, ivalue.load(right)) == []
    assert command("convert", source, tmp_path / "out.safetensors") == 0
    assert diff(ivalue.load(tmp_path / "out.safetensors"), ivalue.load(right)) == []
    assert command("diff", source, right) == command("inspect", source) == 0


def test_graphs_of_pytorch_geometric_have_their_attributes(cases):
    graphs = ivalue.load(cases / "files" / "pyg.pt")
    assert graphs[0].x.shape == graphs[0]["x"].shape == (3, 2)
    assert list(state_dict(graphs)) == ["0.x", "0.edge_index", "0.y", "1.x"]
    assert {"x", "edge_index"} <= set(dir(graphs[0]))


def test_tensors_of_torch_npu_load(cases):
    assert ivalue.load(cases / "files" / "npu.pt")["fc.weight"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_compiled_module_answers_for_the_one_inside():
    layers = nn.Sequential(nn.Linear(2, 3))
    compiled = Foreign(
        "torch._dynamo.eval_frame.OptimizedModule", (ivalue.load(saved(layers)), None), form="call"
    )
    assert list(state_dict(compiled)) == ["_orig_mod.0.weight", "_orig_mod.0.bias"]
    assert compiled[0].weight.shape == (3, 2) and compiled.training
    other = copy.deepcopy(compiled)
    other[0].bias[0] += 1
    assert [each.name for each in diff(compiled, other)] == ["_orig_mod.0.bias"]


def test_a_container_keeps_its_other_tensors_and_its_settings_count():
    def batch(size):
        state = {"_tensordict": {"x": np.ones(2)}, "_batch_size": size, "_index": np.ones(1)}
        return Foreign("tensordict._reductions._make_td", (None, state), form="call")

    assert list(state_dict(batch((2,)))) == ["x", "_index"]
    assert [each.name for each in diff(batch((2,)), batch(()))] == ["_batch_size.0"]


@pytest.mark.parametrize("leaf", [("torch.float32", [3], 0, 8, 0), ("x", [2], 0, 8, 0), (), None])
def test_a_layout_that_does_not_fit_keeps_its_bytes(leaf):
    metadata = {"cls_metadata": {}, "leaves": {"x": leaf}}
    name = "tensordict._reductions._rebuild_tensordict_files_consolidated"
    assert list(state_dict(Foreign(name, (metadata, np.zeros(8, np.uint8)), form="call"))) == ["1"]


WRITERS = [saved, lambda value: saved(value, legacy=True), pickle.dumps]


@pytest.mark.parametrize("write", WRITERS)
def test_every_job_looks_into_saved_bytes(write, tmp_path, capsys):
    for name, fill in ("a", 1.0), ("b", 2.0):
        inner = write({"net": nn.Linear(1, 1, bias=False), "w": torch.full((2,), fill)})
        torch.save({"kept": (inner,), "config": pickle.dumps({"lr": 1})}, tmp_path / name)
    a, b = ivalue.load(tmp_path / "a"), ivalue.load(tmp_path / "b")
    assert type(a["kept"][0]) is bytes
    assert list(state_dict(a)) == ["kept.0.net.weight", "kept.0.w"]
    assert [each.name for each in diff(a, b)] == ["kept.0.net.weight", "kept.0.w"]
    assert command("convert", tmp_path / "b", tmp_path / "out.safetensors") == 0
    assert ivalue.load(tmp_path / "out.safetensors")["kept.0.w"].tolist() == [2, 2]
    capsys.readouterr()
    for job in "inspect", "verify":
        command(job, tmp_path / "a", "--json")
        assert "torch.nn.modules.linear.Linear" in json.dumps(json.loads(capsys.readouterr().out))


def test_nested_tensors_are_of_the_kind_of_the_others():
    found = state_dict({"a": saved(torch.ones(1)), "b": torch.ones(1)})
    assert list(map(type, found.values())) == [torch.Tensor] * 2


@pytest.mark.parametrize("kind", [bytes, bytearray])
@pytest.mark.parametrize("protocol", [0, 1, 2])
def test_pickles_of_any_protocol_are_looked_into(protocol, kind):
    value = {"net": kind(pickle.dumps({"w": torch.ones(2)}, protocol)), "text": b"cat\ndog\nend."}
    assert list(state_dict(value)) == list(ivalue.open(saved(value))) == ["net.w"]


def test_skorch_models_have_weights(cases):
    found = state_dict(ivalue.load(cases / "public" / "skorch-dev__skorch" / "model_0.5.0.pkl"))
    assert "cuda_dependent_attributes_.module_.sequential.0.weight" in found


def test_other_bytes_stay_bytes_and_a_damaged_checkpoint_is_an_error():
    with zipfile.ZipFile(pictures := io.BytesIO(), "w") as archive:
        archive.writestr("cat.png", "no cat")
    assert state_dict([b"\x80\x02 by chance", pictures.getvalue(), b""]) == {}
    with pytest.raises(ivalue.FormatError, match="kept as bytes"):
        state_dict([saved(torch.ones(99))[:-300]])


def test_nesting_is_bounded():
    value = torch.ones(1)
    for _ in range(9):
        value = pickle.dumps([value])
    with pytest.raises(ivalue.LimitError, match="archive_depth"):
        state_dict(value)


@pytest.mark.filterwarnings("ignore")
def test_the_constants_of_a_frozen_module_are_its_weights(tmp_path, capsys):
    layer, path = nn.Linear(3, 2).eval(), tmp_path / "frozen.pt"
    torch.jit.save(
        torch.jit.freeze(torch.jit.trace(nn.Sequential(layer).eval(), torch.ones(3))), path
    )
    module = ivalue.load(path)
    assert module.state_dict() == {}  # as in torch
    assert diff(list(state_dict(module).values()), [layer.weight, layer.bias]) == []
    assert command("convert", path, tmp_path / "out.safetensors") == 0
    assert list(ivalue.load(tmp_path / "out.safetensors")) == ["CONSTANTS.c0", "CONSTANTS.c1"]
    capsys.readouterr()
    assert command("inspect", path) == 0
    assert "CONSTANTS.c0" in capsys.readouterr().out


def test_a_foreign_shows_and_offers_what_it_holds():
    layers = ivalue.load(saved(nn.ModuleDict({"head": nn.Linear(3, 2, bias=False)})))
    assert repr(layers) == "Foreign(torch.nn.modules.container.ModuleDict, head=<Linear>)"
    assert repr(layers.head).endswith(
        "weight=float32[2, 3], bias=None, in_features=3, out_features=2)"
    )
    assert "head" in dir(layers) and {"weight", "in_features"} <= set(dir(layers.head))
    hostile = Foreign("a.B", state={"\x1b[2J": "\x1b" * 999} | dict.fromkeys("abcdefgh", 1))
    assert repr(hostile).isprintable() and repr(hostile).endswith(", ...)")
