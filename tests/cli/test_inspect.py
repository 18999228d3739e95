import copy
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from ivalue.cli import main
from tests.corpus import each_entry
from tests.files.making import archive_of, call, flipped, floats, group, saved, tensor
from tests.processes import cli_without_torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "checkpoint.pt"


@pytest.fixture
def inspect(tmp_path, capsys):
    """Inspect a value or the bytes of a file. Gives the JSON, or lines with single spaces."""

    def run(content, *options, status=0):
        (path := tmp_path / "file").write_bytes(
            content if type(content) is bytes else saved(content)
        )
        assert main(["inspect", str(path), *options]) == status
        printed = capsys.readouterr()
        if "--json" in options:
            return json.loads(printed.out, parse_constant=pytest.fail)
        return list(map(single, (printed.out + printed.err).split("\n")))

    return run


def single(line):
    return " ".join(filter(None, line.split(" ")))


def test_the_example_without_torch():
    done = cli_without_torch("inspect", EXAMPLE)
    lines = list(map(single, done.stdout.splitlines()))
    assert done.returncode == 0
    assert {"epoch int 50", "0.weight float32[16, 2] cpu 128 B", "patience int 5"} <= set(lines)
    assert lines[-3:] == [
        "6 tensors, 160 elements (float32), 640 B of storage",
        "1 foreign name:",
        "__main__.EarlyStopping",
    ]
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(EXAMPLE)


def test_the_saved_device_and_totals_that_count_shared_data_once(inspect):
    view = tensor(4, 0, (2,), (2,), location="cuda:1")
    report = inspect(archive_of(group(view, view), floats(1, 2, 3, 4)), "--json")
    first = report["entries"][1]
    assert (first["path"], first["device"], first["shape"], first["bytes"]) == (
        "0",
        "cuda:1",
        [2],
        8,
    )
    assert (report["totals"]["tensors"], report["totals"]["storage_bytes"]) == (2, 16)


def test_long_runs_fold_unless_all_is_asked_for(inspect):
    weights = {f"layers.{n}.{part}": torch.ones(2) for n in range(50) for part in ("w", "b")}
    value = {"model": weights | {"head": torch.ones(3)}, "losses": list(range(1000))}
    lines = inspect(value)
    assert "... 49 more like it: 1 to 49 196 elements 784 B 97%" in lines
    assert "layers.0.b float32[2] cpu 8 B" in lines and "head float32[3] cpu 12 B" in lines
    assert "losses list of 1,000 [0, 1, 2, 3, 4, 5, 6, 7, ...]" in lines
    assert "layers.49.b float32[2] cpu 8 B" in inspect(value, "--all")
    assert "model.layers.49.b" in [entry["path"] for entry in inspect(value, "--json")["entries"]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_statistics(inspect):
    dense = torch.tensor([[1.0, float("nan")], [-3, 8]])
    value = {
        "nan": dense.t(),
        "half": dense.bfloat16()[1],
        "expanded": dense[0].expand(10**12, 2),
        "long": torch.arange(600_000),
        "only nan": dense[0, 1],
        "sparse": torch.tensor([0, 2.0, 4]).to_sparse(),
        "quantized": torch.quantize_per_tensor(dense[1], 0.5, 0, torch.qint8),
        "empty": torch.ones(0),
    }
    rows = inspect(value, "--stats", "--json")["entries"][1:]
    assert {row["key"]: list(row.get("stats", {}).values()) for row in rows} == {
        "nan": [-3, 8, 2, 1],
        "half": [-3, 8, 2.5, 0],
        "expanded": [1, 1, 1, 10**12],
        "long": [0, 599_999, 299_999.5, 0],
        "only nan": ["nan", "nan", "nan", 1],
        "sparse": [2, 4, 3, 0],
        "quantized": [-3, 8, 2.5, 0],
        "empty": [],
    }
    assert "nan float32[2, 2] cpu 16 B min -3 max 8 mean 2 NaNs 1" in inspect(value, "--stats")


def test_statistics_never_fold_a_tensor_that_is_not_finite(inspect):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(30)))
    model[17].weight.data[0, 0], model[23].bias.data[1] = torch.nan, torch.inf
    for value in model, model.state_dict():
        text = "\n".join(inspect(value, "--stats"))
        assert "NaNs 1" in text and "max inf" in text and "more like it" in text
        assert "2 tensors with NaN or infinity: 17.weight, 23.bias" in text


def test_a_module_has_its_settings_on_one_line_and_hides_no_hook_or_buffer(inspect):
    layer = torch.nn.Linear(2, 3, bias=False)
    layer.register_buffer("mask", torch.ones(3), persistent=False)
    layer.register_forward_hook(single)
    lines = inspect(layer)
    assert lines[1] == "nn.Linear(bias=None, in_features=2, out_features=3) 9 elements 36 B"
    assert lines[3:5] == ["mask float32[3] cpu 12 B", "_forward_hooks OrderedDict of 1"]
    assert "in_features" in [entry["key"] for entry in inspect(layer, "--json")["entries"]]


def test_a_fold_gives_the_size_of_all_that_it_hides(inspect):
    state = {n: {"step": 1, "mean": torch.ones(25)} for n in range(12)}
    words = {"".join("abcdefghij"[int(digit)] for digit in str(n)): n for n in range(1000)}
    assert {"... 11 more like it: 1 to 11 275 elements 1.1 kB 92%", "... 992 more"} <= set(
        inspect([state, words])
    )


def test_data_is_read_only_for_statistics(inspect):
    damaged = flipped(saved({"w": torch.tensor([1.5])}), floats(1.5))
    assert "w float32[1] cpu 4 B" in inspect(damaged)
    assert "'archive/data/0' is damaged" in inspect(damaged, "--stats", status=1)[0]


def test_sharing_and_cycles_are_shown_once(inspect):
    shared = [np.array(["a"]), float("inf")]
    shared.append(shared)
    lines = inspect({"a": shared, "b": shared})
    assert lines[3:7] == [
        "0 ndarray <U1[1] 4 B",
        "1 float inf",
        "2 list, the same as a",
        "b list, the same as a",
    ]
    assert len(inspect(archive_of(b"K\x00\x85" + b"2\x86" * 200), "--json")["entries"]) < 500


def test_the_long_names_of_adapters_are_whole(inspect):
    weights = {"base_model.model." * 8 + "lora_A.weight": torch.ones(1)}
    value, (name,) = {"model": weights, "ema": copy.deepcopy(weights)}, weights
    assert inspect(value).count(f"{name} float32[1] cpu 4 B") == 2
    assert inspect(value, "--json")["entries"][-1]["path"] == f"ema.{name}"


def test_names_stay_text(inspect):
    name = "\x1b[2J\r\u202e"
    data = archive_of(group({name: name}, call(f"a{name}.b")))
    assert all(line.isprintable() for line in inspect(data))
    assert inspect(data, "--json")["entries"][2]["key"] == name


def test_safetensors_metadata(inspect):
    assert "metadata format: pt" in inspect(
        safetensors.torch.save({"w": torch.ones(1)}, {"format": "pt"})
    )


def test_an_error_is_one_message(inspect):
    lines = inspect(b"version https://git-lfs.github.com/spec/v1\n", status=1)
    assert lines[0].startswith("ivalue inspect: the file is a Git LFS pointer") and len(lines) == 3


@each_entry(lambda entry: entry["format"] == "torchscript" and not entry.get("trained"))
def test_real_script_archives(entry, inspect):
    report = inspect(entry["path"].read_bytes(), "--json")
    assert report["formats"] == ["torchscript"] and report["script"]


def test_one_line_is_not_folded_into_another(inspect):
    state = {name: torch.ones(1) for name in "abcdefghijklmnopqrstuvwxyz"}
    state |= {"0.weight": torch.ones(2), "1.weight": torch.ones(2)}
    assert not any("more" in line for line in inspect(state))


def test_tied_weights_count_once(tmp_path, capsys):
    weight = torch.ones(4, 4)
    state = {"embed": weight, "head": weight.detach(), "other": torch.ones(4, 4)}
    torch.save(state, tmp_path / "tied.pt")
    assert main(["inspect", str(tmp_path / "tied.pt")]) == 0
    assert "3 tensors, 32 elements" in capsys.readouterr().out
