"""Checkpoints in several files."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint

import ivalue
from ivalue.formats.reading import Access, Reading
from ivalue.formats.zip.lone_tensors import lone_tensor
from ivalue.storage.source import source_in_memory
from tests.files.making import flipped
from tests.processes import cli_without_torch
from tests.saving import two_ranks
from tests.saving.support import command

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")
STATE = {"b": torch.ones(2), "a": torch.zeros(3), "c": torch.arange(2)}
WEIGHT_MAP = {"b": "one.safetensors", "a": "two.bin", "c": "one.safetensors"}


@pytest.fixture
def index(tmp_path):
    (folder := tmp_path / "model").mkdir()
    safetensors.torch.save_file({"b": STATE["b"], "c": STATE["c"]}, folder / "one.safetensors")
    torch.save({"a": STATE["a"]}, folder / "two.bin")
    return listing(folder / "model.safetensors.index.json", WEIGHT_MAP)


def listing(path, weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return path


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"tensors": "torch"}])
def test_an_index_or_its_folder_loads_as_one_dict(index, options):
    for path in (index, index.parent):
        loaded = ivalue.load(path, **options)
        assert ivalue.diff(loaded, STATE) == [] and list(loaded) == list(STATE)
        assert isinstance(loaded["b"], torch.Tensor) == ("tensors" in options)


def test_a_tensor_that_the_index_forgot_is_not_dropped(index):
    listing(index, {"a": "./two.bin", "b": "one.safetensors"})
    assert ivalue.diff(ivalue.load(index), STATE) == []


def test_an_index_as_other_programs_write_it(index):
    text = json.dumps(
        {"metadata": {"total_size": float("nan")}, "weight_map": WEIGHT_MAP}, indent=1
    )
    index.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert ivalue.diff(ivalue.load(index), STATE) == []


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_an_index_that_powershell_wrote_again(index, encoding):
    wanted = ivalue.load(index)
    index.write_text(index.read_text(), encoding)
    assert ivalue.diff(ivalue.load(index), wanted) == []


def test_a_missing_shard(index):
    (index.parent / "two.bin").unlink()
    with pytest.raises(ivalue.MissingFileError, match=r"'two\.bin' is missing"):
        ivalue.load(index)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {"z": "two.bin"}}', "'two.bin' lacks 'z'"),
        ('{"weight_map": {"a": "two.bin", "a": "one.safetensors"}}', "'a' twice"),
        ('{"weight_map": {"a": 3}}', "the name of a shard"),
        ('{"weight_map": {"a": "."}}', "not a regular file"),
        ('{"weight_map": {"a": "model.safetensors.index.json"}}', "JSON"),
        ('{"weight_map": {"a": "two.bin"', "not valid JSON"),
        ('{"weight_map": ' + "[" * 100_000, "not valid JSON"),
        ('{"architectures": []}', 'no "weight_map"'),
    ],
    ids=range(8),
)
def test_a_bad_index_is_named(index, text, message):
    index.write_text(text)
    with pytest.raises(ivalue.FormatError, match=message):
        ivalue.load(index)


def test_no_name_leads_out_of_the_folder(index, tmp_path):
    outside = shutil.copy(index.parent / "two.bin", tmp_path)
    for name in ("../two.bin", "..\\two.bin", str(outside), "C:two.bin", "two.bin\0"):
        with pytest.raises(ivalue.FormatError, match="inside the folder"):
            ivalue.load(listing(index, {"a": name}))


@posix
def test_links_may_not_lead_out_but_the_cache_of_the_hub_loads(index, tmp_path):
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for blob in index.parent.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    assert ivalue.diff(ivalue.load(snapshot / index.name), STATE) == []
    (snapshot / index.name).unlink()
    with pytest.raises(ivalue.FormatError, match="leads out of the folder"):
        ivalue.load(listing(snapshot / index.name, WEIGHT_MAP))
    os.mkfifo(index.parent / "pipe")
    with pytest.raises(ivalue.FormatError, match="not a regular file"):
        ivalue.load(listing(index, {"a": "pipe"}))


def test_a_folder_of_something_else(index):
    shutil.copy(index, index.with_name("other.index.json"))
    assert list(ivalue.load(index.parent)) == list(STATE)  # transformers' own name wins
    index.rename(index.with_name("third.index.json"))
    with pytest.raises(ivalue.FormatError, match="several indexes"):
        ivalue.load(index.parent)


@pytest.fixture(scope="module")
def saved_by_two_ranks(tmp_path_factory):
    if not torch.distributed.is_available():
        pytest.skip("this torch has no torch.distributed")
    folder = tmp_path_factory.mktemp("distributed") / "checkpoint"
    loopback = next(name for _, name in socket.if_nameindex() if name.lower().startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    script = [sys.executable, two_ranks.__file__]
    ranks = [subprocess.Popen([*script, rank, folder], env=environment) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.fixture
def folder(saved_by_two_ranks, tmp_path):
    return shutil.copytree(saved_by_two_ranks, tmp_path / "checkpoint")


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"tensors": "torch"}])
def test_a_distributed_checkpoint_loads_whole_and_nested(folder, options):
    loaded = ivalue.load(folder, **options)
    assert ivalue.diff(loaded, two_ranks.state()) == []
    kinds = set(map(type, ivalue.state_dict(loaded).values()))
    assert kinds == {torch.Tensor if "tensors" in options else np.ndarray}
    assert ivalue.torch_load(folder)["step"] == 7


def test_every_command_takes_both_kinds(folder, index, tmp_path, capsys):
    assert cli_without_torch("convert", folder, tmp_path / "whole.pt").returncode == 0
    assert ivalue.diff(torch.load(tmp_path / "whole.pt"), two_ranks.state()) == []
    assert command(capsys, "diff", folder, tmp_path / "whole.pt") == (0, "")
    assert command(capsys, "convert", index, tmp_path / "whole.safetensors")[0] == 0
    assert command(capsys, "diff", index, tmp_path / "whole.safetensors")[0] == 0
    for path in (folder, index):
        assert command(capsys, "verify", path)[0] == 0
        assert command(capsys, "inspect", path)[0] == 0
    assert "rows.weight" in command(capsys, "inspect", folder)[1]


def test_files_of_a_distributed_checkpoint_that_are_cut_off_or_missing(folder):
    data = folder / "__1_0.distcp"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ivalue.FormatError, match=r"'__1_0\.distcp' is cut off"):
        ivalue.load(folder)
    data.unlink()
    with pytest.raises(ivalue.MissingFileError, match=r"__1_0\.distcp"):
        ivalue.load(folder)
    (folder / ".metadata").unlink()
    with pytest.raises(ivalue.FormatError, match=r"has no \.metadata"):
        ivalue.load(folder)


def overlap(metadata, tensor, place):
    moved = next(key for key, info in metadata.storage_data.items() if info is place)
    tensor.chunks[1].offsets = torch.Size([2, 0])
    metadata.storage_data[type(moved)(moved.fqn, [2, 0])] = metadata.storage_data.pop(moved)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda whole, tensor, place: tensor.chunks.pop(),
            "a chunk is missing: they hold 21 of 35",
        ),
        (lambda whole, tensor, place: whole.state_dict_metadata.update(twin=tensor), "one list"),
        (overlap, "overlaps one, and one is missing"),
        (lambda whole, tensor, place: whole.storage_data.clear(), "no place for"),
        (lambda whole, tensor, place: setattr(tensor, "size", (4, 7)), "outside the shape"),
        (lambda whole, tensor, place: setattr(tensor, "size", (2**40, 7)), "inflation"),
        (lambda whole, tensor, place: setattr(tensor.properties, "dtype", torch.int32), "of int32"),
        (lambda whole, tensor, place: setattr(place, "relative_path", "../x"), "inside the folder"),
        (lambda whole, tensor, place: setattr(place, "offset", place.offset + 1), "shares bytes"),
        (lambda whole, tensor, place: setattr(place, "transform_descriptors", ["z"]), "extensions"),
        (lambda whole, tensor, place: whole.planner_data.update(step=("model",)), "one place"),
        (lambda whole, tensor, place: whole.planner_data.update(step=("x", 2**40)), "repeats"),
    ],
    ids=range(12),
)
def test_metadata_that_does_not_describe_whole_tensors(folder, edit, message):
    metadata = pickle.loads((folder / ".metadata").read_bytes())  # written by this test
    tensor = metadata.state_dict_metadata["model.rows.weight"]
    index = next(
        i for i in metadata.storage_data if (i.fqn, i.offset) == ("model.rows.weight", (3, 0))
    )
    edit(metadata, tensor, metadata.storage_data[index])
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ivalue.Error, match=message):
        ivalue.load(folder)


def test_two_shards_may_hold_one_name_only_with_one_value(index):
    torch.save({"a": STATE["a"], "b": STATE["b"]}, index.with_name("two.bin"))
    assert ivalue.diff(ivalue.load(index), STATE) == []
    torch.save({"a": STATE["a"], "b": STATE["b"] + 1}, index.with_name("two.bin"))
    with pytest.raises(ivalue.FormatError, match="two shards hold 'b', with different values"):
        ivalue.load(index)


def test_large_tensors_are_joined_without_a_temporary_file(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ivalue.formats.whole_tensors.MOST_IN_MEMORY", 0)
    assert command(capsys, "convert", folder, tmp_path / "whole.pt")[0] == 0
    assert ivalue.diff(torch.load(tmp_path / "whole.pt"), two_ranks.state()) == []
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert command(capsys, "diff", folder, tmp_path / "whole.pt")[0] == 0
    assert command(capsys, "convert", folder, tmp_path / "other.pt")[0] == 0
    assert ivalue.load(folder, mmap=True)["step"] == 7


@pytest.fixture
def alike(tmp_path):
    """A checkpoint whose chunks share their layouts, and what it holds."""
    kinds = [torch.rand(3, 4), torch.rand(4, 3).t(), torch.rand(5).bfloat16(), torch.rand(20_000)]
    state = {f"{n}": kinds[n % 4] + n for n in range(16)}
    with warnings.catch_warnings(action="ignore"):  # that there is only one process
        torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path)
    return tmp_path, state


@pytest.mark.parametrize("options", [{}, {"tensors": "torch"}, {"mmap": True}])
def test_chunks_of_one_layout_keep_their_own_data(alike, options):
    folder, state = alike
    assert ivalue.diff(ivalue.load(folder, **options), state) == []
    with ivalue.open(folder) as opened:
        assert ivalue.diff({name: ref.read() for name, ref in opened.items()}, state) == []
        assert np.array_equal(opened["15"][7:9], state["15"][7:9])


def test_a_known_layout_hides_no_damage(alike):
    folder, state = alike
    data = (path := folder / "__0_0.distcp").read_bytes()
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    piece = next(info for index, info in metadata.storage_data.items() if index.fqn == "12")
    sound = data[piece.offset :][: piece.length]
    layout = lone_tensor(source_in_memory(sound), Reading(Access.SKIPPED))

    def outcome(read):
        try:
            return read().tolist()
        except ivalue.Error:
            return None

    found = []
    for at, byte in enumerate(sound):
        damaged = sound[:at] + bytes([byte ^ 1]) + sound[at + 1 :]
        if (ref := layout.find_in(source_in_memory(damaged), Reading())) is not None:
            found.append(outcome(ref.read))
            assert found[-1] == outcome(partial(ivalue.load, damaged)), at
    assert found.count(None) == state["12"].nbytes + 4 < len(found) < 200

    path.write_bytes(flipped(data, state["12"].numpy().tobytes()))
    with pytest.raises(ivalue.FormatError, match=r"(?s)CRC.*12"):
        ivalue.load(folder)
