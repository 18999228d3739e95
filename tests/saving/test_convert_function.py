"""`ivalue.convert`: choosing, renaming, ties, casts and where the output may go."""

import gzip
import io
import json
import subprocess
import sys
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch

import ivalue
from tests.saving.support import command, doubled

ONE = torch.ones(1)
both_formats = pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])


@pytest.fixture
def convert(tmp_path):
    """Return the tensors of the output by name, and what was left out."""

    def run(value, name, **options):
        torch.save(value, tmp_path / "in.pt")
        left_out = ivalue.convert(tmp_path / "in.pt", tmp_path / name, force=True, **options)
        read = torch.load if name.endswith(".pt") else safetensors.torch.load_file
        return ivalue.state_dict(read(tmp_path / name)), left_out

    return run


def checkpoint():
    names = "enc._orig_mod.0.w", "enc._orig_mod.1.w", "encore.w", "head.w", "head.b"
    model = {name: ONE + at for at, name in enumerate(names)}
    return {"model": model, "ema": [ONE + 5, ONE + 6], "epoch": 1}


@both_formats
@pytest.mark.parametrize(
    ("options", "written", "left_out"),
    [
        (
            {"select": ["model"], "drop": ["head.*"], "rename": {r"_orig_mod\.": ""}},
            {"enc.0.w": 1, "enc.1.w": 2, "encore.w": 3},
            {"ema", "epoch", "model.head.w", "model.head.b"},
        ),
        (
            {"select": ["model.head", "ema.1"]},
            {"model.head.w": 4, "model.head.b": 5, "ema.1": 7},
            {"model.enc._orig_mod.0.w", "model.enc._orig_mod.1.w", "model.encore.w"}
            | {"ema.0", "epoch"},
        ),
        (
            {"select": "*.w", "drop": "model.enc"},
            {"model.encore.w": 3, "model.head.w": 4},
            {"model.enc._orig_mod.0.w", "model.enc._orig_mod.1.w", "model.head.b", "ema", "epoch"},
        ),
        ({"drop": ["model", "model.head", "epoch"]}, {"ema.0": 6, "ema.1": 7}, {"model", "epoch"}),
        (
            {"select": "model.enc", "rename": [(r"_orig_mod.(\d)", r"l\1")], "drop": "l0"},
            {"l1.w": 2},
            {"model.encore.w", "model.head.w", "model.head.b", "model.enc.l0.w", "ema", "epoch"},
        ),
    ],
)
def test_choosing_and_renaming(convert, name, options, written, left_out):
    tensors, omissions = convert(checkpoint(), name, **options)
    assert {key: tensor.item() for key, tensor in tensors.items()} == written
    assert sorted(each.name for each in omissions) == sorted(left_out)
    assert all(each.has_tensors == (each.name != "epoch") for each in omissions)


@both_formats
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": ["model", "mode"]}, "no name matches 'mode'"),
        ({"drop": ["ema", "head.*"]}, "no name matches 'head.*'; the first names are 'model.enc"),
        ({"rename": {"decoder": ""}}, "no name matches 'decoder'"),
        ({"rename": {r"\d\.w": "w"}}, "would both be named"),
        ({"rename": {"(": ""}}, "cannot rename"),
        ({"rename": {"w": r"\1"}}, "cannot rename"),
        ({"max_shard_size": "big"}, "expected a size"),
        (
            {"select": "epoch", "max_shard_size": 9},
            "no tensor to write; it would all be left out: model",
        ),
    ],
)
def test_a_mistake_writes_nothing(convert, tmp_path, name, options, message):
    with pytest.raises(ivalue.Error) as raised:
        convert(checkpoint(), name, **options)
    assert message in str(raised.value) and len(list(tmp_path.iterdir())) == 1


def test_the_command_repeats_its_options(tmp_path, capsys):
    torch.save(checkpoint(), source := tmp_path / "in.pt")
    options = ["--select=model", "--select=ema", "--drop=*.enc*", "--drop=ema.0"]
    options += ["--rename", r"(?=\.b)=2"]
    assert command(capsys, "convert", source, out := tmp_path / "o.safetensors", *options)[0] == 0
    assert set(ivalue.load(out)) == {"model.head.w", "model.head2.b", "ema.1"}


def test_what_is_dropped_does_not_return_through_a_cycle(convert, tmp_path):
    value = {"secret": torch.tensor([4321.0]), "part": {"w": ONE}}
    value["part"]["up"] = value
    for options in {"drop": "secret"}, {"select": "par?"}:
        tensors, left_out = convert(value, "out.pt", **options)
        assert list(tensors) == ["part.w"] and [each.name for each in left_out] == ["secret"]
        assert value["secret"].numpy().tobytes() not in (tmp_path / "out.pt").read_bytes()
    with ivalue.limits.override(repeats=999), pytest.raises(ivalue.LimitError):
        convert(doubled([ONE], 60), "out.pt", drop="0")


@both_formats
def test_a_back_reference_is_no_loss(convert, name):
    model = torch.nn.Sequential(torch.nn.LSTM(1, 1), torch.nn.Linear(1, 1))
    vars(model[1]).update(parent=model, peers=[model[0]], own=ONE)
    value = {"model": model}
    value["self"] = value
    tensors, left_out = convert(value, name)
    assert len(tensors) == 6 and [each.name for each in left_out if each.has_tensors] == [
        "model.1.own"
    ]
    assert not any(word in str(left_out) for word in ("parent", "peers", "self", "flat_weights:"))


def test_tensors_beside_the_items_of_a_dict_are_named(convert):
    counter = defaultdict(partial(torch.clone, ONE), a=Counter(b=1))
    _, left_out = convert(counter, "out.pt")
    assert [(each.name, each.has_tensors) for each in left_out] == [("default_factory", True)]


def test_tied_weights_are_written_as_transformers_writes_them(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=9, n_positions=4)
    (model := transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path)
    torch.save(dict(sorted(model.state_dict().items())), source := tmp_path / "in.pt")
    theirs = ivalue.load(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    left_out = ivalue.convert(
        source, tmp_path / "model.fp32.safetensors", tied_once=True, max_shard_size=500
    )
    assert list(map(repr, left_out)) == ["left out lm_head.weight: tied to transformer.wte.weight"]
    assert ivalue.diff(ivalue.load(list(left_out.files)[-1]), theirs) == []
    again = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, variant="fp32")
    assert ivalue.diff(again.state_dict(), model.state_dict()) == []


@both_formats
@pytest.mark.parametrize("dtype", ["float16", "float32", "float8_e4m3fn"])
def test_a_cast_keeps_scales_and_packed_bits(convert, name, dtype):
    bits = torch.arange(-8, 8, dtype=torch.int16).mul(4001).view(torch.bfloat16)
    kept = {"a.weight": bits, "a.weight.absmax": ONE * 1e-9, "alias": bits.detach()}
    kept |= {"b.weight": ONE.to(torch.float8_e5m2), "b.weight_scale": ONE.double() * 2e-8}
    value = {"net": kept | {"b.bias": ONE.double()}}
    tensors, left_out = convert(value, name, select="net", dtype=dtype, rename={"_scale": "_s"})
    assert tensors.pop("b.bias").dtype == getattr(torch, dtype) and "not cast" in str(left_out)
    assert ivalue.diff(tensors, {key.replace("_scale", "_s"): t for key, t in kept.items()}) == []


@pytest.mark.parametrize("name", ["m.onnx", "m.NPZ", "m.gguf", "m.pt.gz"])
def test_the_suffix_of_another_format_is_refused(tmp_path, name):
    ivalue.save({"w": ONE}, source := tmp_path / "in.pt")
    for write in partial(ivalue.save, {"w": ONE}), partial(ivalue.convert, source):
        with pytest.raises(ivalue.UsageError, match="cannot write the format"):
            write(tmp_path / name)
    assert list(tmp_path.iterdir()) == [source]
    ivalue.convert(source, tmp_path / name, format="torch")
    with gzip.open(tmp_path / name, "wb") as stream:
        ivalue.save({"w": ONE}, stream)
    assert torch.load(io.BytesIO(gzip.decompress((tmp_path / name).read_bytes())))["w"] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX names")
@pytest.mark.parametrize("name", ["a\u00a0b.pt", "a\\b.pt", "c:3.pt"])
def test_an_input_is_not_replaced_by_shards_that_cannot_be_read(tmp_path, name):
    ivalue.save({"w": ONE}, path := tmp_path / name)
    with pytest.raises(ivalue.UsageError, match="plainer name"):
        ivalue.convert(path, path, max_shard_size="1KB", force=True)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/stdout")
@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_gets_only_the_file(tmp_path, name):
    ivalue.save({"w": np.ones(2), "epoch": 1}, source := tmp_path / "in.pt")
    arguments = [sys.executable, "-m", "ivalue", "convert", source, name, "--format", "safetensors"]
    done = subprocess.run(arguments, capture_output=True, check=True)
    assert list(safetensors.torch.load(done.stdout)) == ["w"] and b"left out epoch" in done.stderr


def test_metadata_that_is_not_kept_is_named(tmp_path):
    metadata = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [0]}}), "by": "us"}
    ivalue.save({"w": ONE}, source := tmp_path / "in.safetensors", metadata=metadata)
    (lost,) = ivalue.convert(source, path := tmp_path / "out.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"by": "us", "format": "pt"} and "DCP_SHARDING" in lost.name
    assert ivalue.convert(source, io.BytesIO())[0].value == metadata


@both_formats
@pytest.mark.parametrize("shard_size", [None, 16])
def test_an_average_loads_into_its_model(tmp_path, name, shard_size):
    def network():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model.temperature = torch.nn.Parameter(torch.rand(()))
        return model

    states = [network().state_dict() for _ in range(2)]
    for at, state in enumerate(states):
        torch.save(state, tmp_path / f"{at}.pt")
    first, second = (ivalue.load(tmp_path / f"{at}.pt") for at in range(2))
    average = {key: (first[key] + second[key]) / 2 for key in first}
    ivalue.save(type(first)(average), tmp_path / name, max_shard_size=shard_size)
    read = torch.load if name == "out.pt" else safetensors.torch.load_file
    files = tmp_path.glob(name.replace(".", "*."))
    (model := network()).load_state_dict({k: t for path in files for k, t in read(path).items()})
    assert model.temperature == (states[0]["temperature"] + states[1]["temperature"]) / 2


@pytest.mark.parametrize("option", [{"select": 3}, {"drop": [None]}, {"rename": "a=b"}])
def test_an_option_of_the_wrong_form_is_named(option, tmp_path):
    ivalue.save({"a": np.ones(2)}, tmp_path / "in.pt")
    with pytest.raises(ivalue.UsageError, match=f"^{next(iter(option))} must"):
        ivalue.convert(tmp_path / "in.pt", tmp_path / "out.pt", **option)
