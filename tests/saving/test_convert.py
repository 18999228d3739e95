"""The `convert` command."""

import argparse
import io
import json
import os
import tracemalloc
from collections import OrderedDict
from functools import partial
from importlib import import_module
from pathlib import PurePosixPath

import numpy as np
import pytest
import safetensors.torch
import torch

import ivalue
from tests.corpus import each_entry
from tests.processes import cli_without_torch
from tests.saving.support import command, doubled
from tests.saving.test_classes import WELL_KNOWN

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        self.head = torch.nn.Linear(3, 3, bias=False)
        self.head.weight = self.body[0].weight
        self.register_buffer("mask", torch.ones(3), persistent=False)

    def forward(self, x):
        return self.head(self.body(x)) * self.mask


@pytest.fixture
def convert(tmp_path, capsys):
    """Save a value, convert it, and return the output's path and what was printed."""

    def run(value, name, *options, status=0, save=torch.save):
        save(value, tmp_path / "in.pt")
        result = command(capsys, "convert", tmp_path / "in.pt", tmp_path / name, *options)
        assert result[0] == status, result[1]
        if status and "--force" not in options:
            assert [path.name for path in tmp_path.iterdir()] == ["in.pt"]
        return tmp_path / name, result[1]

    return run


def read(path):
    return (safetensors.torch.load_file if path.suffix == ".safetensors" else torch.load)(path)


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize("scripted", [False, True])
def test_a_whole_model_becomes_its_state_dict(convert, name, scripted):
    model = Network()
    if scripted:
        path, printed = convert(torch.jit.script(model), name, save=torch.jit.save)
        assert "the code of the script module" in printed
        assert ivalue.diff(read(path), torch.jit.script(model).state_dict()) == []
    else:
        path, printed = convert(model, name)
        assert ivalue.diff(read(path), model.state_dict()) == []
        assert "left out mask, with tensors: not in the module's state dict" in printed
    assert ("under each name: body.0.weight, head.weight" in printed) == (name != "out.pt")


def test_a_clean_file_keeps_everything_as_plain_data(convert):
    state = Network().state_dict()
    options = argparse.Namespace(root=PurePosixPath("/data"), best=np.float32(0.5))
    path, printed = convert({"model": state, "args": options, "ids": np.arange(3)}, "out.pt")
    loaded = read(path)
    assert "left out" not in printed
    assert loaded["args"] == {"root": "/data", "best": 0.5} and loaded["ids"].equal(torch.arange(3))
    assert loaded["model"]._metadata == state._metadata
    assert loaded["model"]["head.weight"].is_set_to(loaded["model"]["body.0.weight"])


def test_safe_mode_accepts_whatever_load_returns(convert):
    path, _ = convert(WELL_KNOWN, "out.pt", save=ivalue.save)
    assert len(read(path)) == len(WELL_KNOWN)
    path, _ = convert(WELL_KNOWN, "out.safetensors", "--left-out-json", save=ivalue.save)
    assert json.loads(path.with_suffix(".safetensors.left-out.json").read_text())


def test_what_is_left_out_is_named_and_can_be_kept_as_json(convert):
    value = {
        "net": {"w": torch.ones(1), "loss": float("nan")},
        "optimizer": {"m": torch.ones(2, 3)},
    }
    value["args"] = argparse.Namespace(layers=[1, 2], name="\x1b[2J")
    value["\x1b[31m"] = 1
    path, printed = convert(value, "out.safetensors", "--select", "net", "--left-out-json")
    assert list(read(path)) == ["w"]
    assert printed.splitlines()[:4] == [
        "left out optimizer, with tensors: not selected",
        "left out args: not selected",
        r"left out \x1b[31m: not selected",
        "left out net.loss: not a tensor",
    ]
    entries = json.loads(path.with_name("out.safetensors.left-out.json").read_text())
    assert {entry["name"]: entry["value"] for entry in entries} == {
        "optimizer": {"m": {"tensor": "float32", "shape": [2, 3]}},
        "args": {"layers": [1, 2], "name": "\x1b[2J"},
        "\x1b[31m": 1,
        "net.loss": "nan",
    }


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize("whole", [False, True])
def test_select_follows_dotted_names_into_modules_and_flat_dicts(convert, name, whole):
    model = Network()
    value = {"runs": [{"a.b": model if whole else model.state_dict()}]}
    path, _ = convert(value, name, "--select", "runs.0.a.b.body.1")
    assert ivalue.diff(read(path), model.body[1].state_dict()) == []


def test_prefixes_are_stripped_in_order_also_from_the_metadata(convert):
    model = Network()
    wrapped = torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"_orig_mod": model})})
    options = "--strip-prefix", "module.", "--strip-prefix", "_orig_mod."
    loaded = read(convert(wrapped.state_dict(), "out.pt", *options)[0])
    assert ivalue.diff(loaded, model.state_dict()) == []
    assert loaded._metadata == model.state_dict()._metadata


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("value", "options", "status", "message"),
    [
        ({"a": {"b": ONE}, "a.b": ONE + 1}, [], 1, "named 'a.b'"),
        ({"m.w": ONE, "w": ONE + 1}, ["--strip-prefix", "m."], 1, "named 'w'"),
        ({"w": ONE}, ["--strip-prefix", "m."], 2, "no name starts with 'm.'"),
        (
            {"model": {"w": ONE}},
            ["--select", "model.v"],
            2,
            "no 'v' to select in model, which holds",
        ),
        ({"w": ONE.expand(2**20, 2**20)}, [], 1, "inflation"),
        ({"w": ONE.expand(2**20, 2**20)}, ["--max-shard-size", "1GB"], 1, "inflation"),
        (doubled([ONE], 60), [], 1, "repeats"),
    ],
    ids=range(7),
)
def test_refusals_write_nothing(convert, value, options, status, message):
    assert message in convert(value, "out.safetensors", *options, status=status)[1]


def test_heavy_sharing_and_cycles_stay_small(convert):
    value = {"w": ONE, "shared": doubled(["text"], 60)}
    value["self"] = value
    assert convert(value, "out.pt")[0].stat().st_size < 9999
    path, _ = convert(value, "out.safetensors", "--left-out-json")
    assert path.with_name("out.safetensors.left-out.json").stat().st_size < 99_999


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "float8_e5m2"])
def test_casting_rounds_as_torch_does(convert, name, dtype):
    base = torch.randn(1100, 500, generator=torch.Generator().manual_seed(0))
    special = torch.tensor([float("inf"), float("nan"), -0.0, 1e-30])
    state = {"a": base, "b": base[1:].t(), "half": base[0].bfloat16(), "special": special}
    state |= {"count": torch.tensor(2**40), "bits": special.view(torch.int32), "one": base[0, 0]}
    loaded = read(convert(state, name, "--dtype", dtype, save=ivalue.save)[0])
    cast = {
        k: t.to(getattr(torch, dtype)) if t.is_floating_point() else t for k, t in state.items()
    }
    assert ivalue.diff(loaded, cast) == []
    shared = loaded["a"].untyped_storage().data_ptr() == loaded["b"].untyped_storage().data_ptr()
    assert shared or name != "out.pt"


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize(
    ("dtype", "number"),
    [("float16", -65520), ("bfloat16", 3.4e38), ("float32", 1e39), ("float8_e4m3fn", 500)],
)
def test_an_overflow_is_refused(convert, name, dtype, number):
    value = {"fine": torch.tensor([448.0]), "net": {"w": torch.tensor([0, number], dtype=float)}}
    _, printed = convert(value, name, "--dtype", dtype, status=1)
    assert f"{number:g} overflows {dtype} at ['net.w']" in printed


def test_tensors_that_safetensors_cannot_hold_as_they_are(convert):
    eye = torch.eye(2)
    state = {"sparse": eye.to_sparse(), "meta": eye.to("meta"), "z": eye.to(torch.complex128)}
    state["int8"] = torch.quantize_per_channel(eye, eye[0] + 1, eye[0].long(), 0, torch.qint8)
    state["nested"] = torch.nested.nested_tensor([eye[0], eye[1, :1]])
    state["keyed"] = {eye: 1}
    path, printed = convert(state, "out.safetensors")
    assert set(read(path)) == {"int8", "nested.0", "nested.1", "sparse"}
    assert read(path)["sparse"].equal(eye) and read(path)["int8"].equal(state["int8"].dequantize())
    assert all(f"left out {name}, with tensors" in printed for name in ("meta", "z", "keyed"))
    assert "written as dense float32: sparse" in printed
    path, _ = convert(state, "out.pt", "--dtype", "float16")
    assert read(path)["sparse"].dtype == read(path)["meta"].dtype == torch.float16
    assert ivalue.diff(read(path)["int8"], state["int8"]) == []


def test_nothing_is_overwritten_unless_told(tmp_path, capsys):
    ivalue.save({"w": np.ones(2)}, path := tmp_path / "a.safetensors", metadata={"by": "us"})
    status, printed = command(capsys, "convert", path, path, "--dtype", "float16")
    assert (status, ivalue.load(path)["w"].dtype) == (1, np.float64) and "--force" in printed
    assert command(capsys, "convert", path, path, "--dtype", "float16", "--force")[0] == 0
    assert ivalue.load(path)["w"].dtype == np.float16
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt", "by": "us"}
    (tmp_path / "b.pt.left-out.json").write_text("mine")
    assert command(capsys, "convert", path, tmp_path / "b.pt", "--left-out-json")[0] == 1
    assert not (tmp_path / "b.pt").exists()


def test_a_damaged_input_is_not_passed_on(convert):
    def save_damaged(value, path):
        torch.save(value, stream := io.BytesIO())
        path.write_bytes(stream.getvalue().replace(b"\x80?" * 8, b"\x80@" * 8, 1))

    value = {"w": torch.ones(99, dtype=torch.bfloat16)}
    assert "CRC" in convert(value, "out.safetensors", status=1, save=save_damaged)[1]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_shards_come_with_their_index(convert, name):
    state = {f"w{n}": torch.full((size,), n).float() for n, size in enumerate([100, 100, 900, 50])}
    path, _ = convert(state, name, "--max-shard-size", "1KB")
    index = json.loads(path.with_name(name + ".index.json").read_text())
    shards = [path.with_stem(f"{path.stem}-0000{n}-of-00003") for n in (1, 1, 2, 3)]
    assert index["weight_map"] == {f"w{n}": shard.name for n, shard in enumerate(shards)}
    assert index["metadata"] == {"total_size": 4600} and not path.exists()
    assert ivalue.diff(read(shards[0]) | read(shards[2]) | read(shards[3]), state) == []
    assert ivalue.diff(ivalue.load(path.parent), state) == []


def test_shards_replace_a_whole_file_only_when_told(tmp_path, capsys):
    ivalue.save(state := {"a": np.ones(9), "b": np.ones(9)}, path := tmp_path / "m.safetensors")
    assert command(capsys, "convert", path, path, "--max-shard-size", "80")[0] == 1
    assert list(tmp_path.iterdir()) == [path]
    assert command(capsys, "convert", path, path, "--max-shard-size", "80", "-f")[0] == 0
    assert not path.exists() and ivalue.diff(ivalue.load(tmp_path), state) == []


def test_modules_that_share_their_parts_without_end_are_refused(convert):
    module = torch.nn.Linear(1, 1)
    for _ in range(40):
        module = torch.nn.Sequential(module, module)
    assert "repeats" in convert(module, "out.pt", "--limit", "repeats=9999", status=1)[1]


def test_a_failure_in_a_late_shard_leaves_no_early_one(convert):
    state = {"a": torch.ones(9), "b": torch.full((9,), 1e9)}
    convert(state, "m.safetensors", "--max-shard-size", "1", "--dtype", "float16", status=1)


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize("columns", [4096, 4000])
def test_memory_does_not_grow_with_the_tensors(tmp_path, capsys, name, columns):
    torch.save({"w": torch.zeros(4096, 4096)[:, :columns].T}, tmp_path / "in.pt")
    tracemalloc.start()
    status, _ = command(
        capsys, "convert", tmp_path / "in.pt", tmp_path / name, "--dtype", "float16"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0 and peak < 24e6


def test_it_needs_no_torch(tmp_path):
    torch.save(model := Network(), tmp_path / "in.pt")
    done = cli_without_torch(
        "convert", tmp_path / "in.pt", tmp_path / "out.pt", "--dtype", "bfloat16"
    )
    assert done.returncode == 0, done.stderr
    assert ivalue.diff(read(tmp_path / "out.pt"), model.bfloat16().state_dict()) == []


@each_entry(lambda entry: entry["format"] != "torchscript" or not entry.get("trained"))
def test_real_files_convert_to_both_formats(entry, tmp_path, capsys):
    expected = ivalue.state_dict(ivalue.load(entry["path"]))
    for path in (tmp_path / "out.pt", tmp_path / "out.safetensors"):
        status, printed = command(capsys, "convert", entry["path"], path)
        if not expected and path.suffix == ".safetensors":
            assert status == 1 and "no tensor to write" in printed
            continue
        assert status == 0, printed
        assert ivalue.diff(ivalue.state_dict(read(path)), expected) == []


def test_tensors_in_keys_and_in_attributes_of_dicts_are_named(convert):
    state = OrderedDict(w=ONE)
    state.scale, state._metadata = ONE + 1, {"": {"version": 1}}
    _, printed = convert({"state": state, "by": {(ONE + 2,): 1}}, "out.safetensors")
    assert "left out state.scale, with tensors" in printed and "_metadata" not in printed
    assert "left out by.tuple#0, with tensors" in printed
    assert read(convert(state, "out.pt", "--strip-prefix", "w")[0]).scale == 2


def test_selecting_inside_a_module_names_what_its_state_dict_lacks(convert):
    assert "left out mask, with tensors" in convert(Network(), "out.pt", "--select", "body")[1]


def test_a_gpu_checkpoint_lands_on_the_cpu(convert, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    value = [Network(), torch.eye(2).to_sparse(), torch.ones(1).untyped_storage(), {ONE: 1}]
    assert b"cuda" not in convert(value, "out.pt")[0].read_bytes()


@pytest.mark.parametrize("failing", range(6))
def test_old_and_new_shards_are_never_seen_together(tmp_path, capsys, monkeypatch, failing):
    sharding = tmp_path / "m.safetensors", "--max-shard-size", "1", "-f"
    ivalue.save(state := {"a": np.ones(9), "b": np.ones(9)}, sharding[0])
    command(capsys, "convert", sharding[0], *sharding)
    before, replace, indexed = sorted(tmp_path.iterdir()), os.replace, []

    def interrupted(source, target):
        replace(source, target)
        indexed.append((tmp_path / "m.safetensors.index.json").exists())
        if indexed[-1]:  # what a kill at this moment would leave
            assert len({array.dtype for array in ivalue.load(tmp_path).values()}) == 1
        if len(indexed) == failing + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    assert command(capsys, "convert", tmp_path, *sharding, "--dtype", "float16")[0] == 130
    assert sorted(tmp_path.iterdir()) == before and ivalue.diff(ivalue.load(tmp_path), state) == []
    assert command(capsys, "convert", tmp_path, *sharding, "--dtype", "float16")[0] == 0
    assert sorted(tmp_path.iterdir()) == before and ivalue.load(tmp_path)["a"].dtype == np.float16


def test_shards_of_an_earlier_run_are_named(convert):
    state = {"a": torch.ones(9), "b": torch.ones(9)}
    convert(state, "m.bin", "--max-shard-size", "1")
    printed = convert(state, "m.bin", "--max-shard-size", "1MB", "-f")[1]
    kept = [line for line in printed.splitlines() if line.startswith("kept")]
    assert len(kept) == 2 and all("of-00002.bin" in line for line in kept)


def test_an_index_is_no_name_for_the_output(convert):
    assert "name m.bin as the output" in convert({"w": ONE}, "m.bin.index.json", status=2)[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_whole_quantized_model_loads_again(convert):
    import_module("ivalue.kernels.support.packed")  # its classes then stand for the packed weights
    model, other = (
        torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4)))
        for _ in range(2)
    )
    other.load_state_dict(read(convert(model, "out.pt")[0]))
    assert other(torch.ones(1, 4)).equal(model(torch.ones(1, 4)))
    weight, _ = read(convert(model[0]._packed_params._packed_params, "packed.pt")[0])[0]
    assert weight.equal(model[0].weight())


def test_a_key_that_is_a_foreign_call_of_a_tensor(convert):
    value = {ivalue.Foreign("a.f", args=(np.ones(1),)): 1}
    path, printed = convert(value, "out.pt", save=partial(ivalue.save, keep_foreign=True))
    assert read(path) == {"a.f#0": 1} and "left out a.f#0, with tensors" in printed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_tie_of_bfloat16_is_rounded_as_torch_rounds_it(dtype, tmp_path):
    upper = np.arange(0x7F7F, dtype=np.uint32)[:, None] << 16
    bits = upper + np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    numbers = torch.from_numpy(np.tile(bits.view(np.float32), (8, 1))).to(dtype)
    state = {"up": numbers, "down": (-numbers).t()}
    torch.save(state, source := tmp_path / "in.pt")
    cli_without_torch("convert", source, tmp_path / "out.safetensors", "--dtype", "bfloat16")
    for name, found in safetensors.torch.load_file(tmp_path / "out.safetensors").items():
        assert torch.equal(found.view(torch.int16), state[name].bfloat16().view(torch.int16))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2"])
@pytest.mark.parametrize("beside", [0.0, float("inf")])
def test_doubles_near_a_tie_are_rounded_as_torch_rounds_them(convert, dtype, beside):
    ties = 1 + torch.arange(4096, dtype=torch.float64) / 4096
    numbers = torch.cat([ties - 1e-12, ties + 1e-12, ties.new_tensor([beside])])
    found = read(convert({"w": numbers}, "out.safetensors", "--dtype", dtype)[0])
    assert ivalue.diff(found, {"w": numbers.to(getattr(torch, dtype))}) == []


@pytest.mark.parametrize("number", [1e300, (2 - 2**-8) * 2.0**127 * (1 - 1e-12)])
def test_a_double_that_overflows_bfloat16_is_refused(convert, number):
    state = {"w": torch.tensor([number], dtype=torch.float64)}
    assert state["w"].bfloat16().isinf().all()
    assert f"{number:g} overflows" in convert(state, "out.pt", "--dtype", "bfloat16", status=1)[1]


def test_lists_that_an_array_has_no_bytes_for_are_bounded(convert):
    assert "listing arrays" in convert(np.zeros((10**6, 0), "U1"), "out.pt", status=1)[1]
    assert read(convert(np.zeros((2, 0), "U1"), "out.pt")[0]) == [[], []]


def test_on_windows_an_input_that_is_replaced_is_not_mapped(tmp_path, capsys, monkeypatch):
    def mapped(*arguments, **options):
        raise AssertionError("Windows could not replace this file")

    weight = torch.arange(1e5)
    torch.save(state := {"w": weight, "part": weight[3:]}, path := tmp_path / "in.pt")
    monkeypatch.setattr("ivalue.api.conversion.streaming._MAY_MAP", False)
    monkeypatch.setattr("ivalue.api.conversion.streaming.MOST_IN_MEMORY", 0)
    monkeypatch.setattr("ivalue.storage.source.Source.mapped", mapped)
    assert command(capsys, "convert", path, path, "--force")[0] == 0
    assert ivalue.diff(torch.load(path), state) == []


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 1), (2, 1, 4, 5), (64, 32, 8, 8)])
def test_a_torch_file_keeps_the_strides_of_channels_last(tmp_path, shape, dtype):
    weight = torch.empty(shape, memory_format=torch.channels_last).uniform_()
    torch.save({"w": weight, "t": torch.rand(3, 4).t()}, tmp_path / "in.pt")
    ivalue.convert(tmp_path / "in.pt", tmp_path / "out.pt", dtype=dtype)
    found = torch.load(tmp_path / "out.pt")
    assert (found["w"].stride(), found["t"].stride()) == (weight.stride(), (1, 4))
    assert torch.equal(found["w"], weight.half() if dtype else weight)


def test_an_expanded_tensor_that_must_be_spelled_out_is_refused(tmp_path):
    torch.save({"a": torch.ones(1, dtype=torch.complex64).expand(2**26).conj()}, tmp_path / "in.pt")
    with pytest.raises(ivalue.LimitError, match="spelled out"):
        ivalue.convert(tmp_path / "in.pt", tmp_path / "out.pt")
    assert os.listdir(tmp_path) == ["in.pt"]
