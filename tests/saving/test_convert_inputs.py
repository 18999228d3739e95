"""What `convert` reads: folders and archives, views of one storage, and damaged files."""

import gzip
import io
import random
import sys
import zipfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

import ivalue
from tests.files.making import saved as by_torch, zipped
from tests.saving.support import command, saved


def deflated(value):
    with zipfile.ZipFile(io.BytesIO(by_torch(value))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return zipped(members, zipfile.ZIP_DEFLATED)


WRITERS = {
    "zip": by_torch,
    "ours": saved,
    "legacy": partial(by_torch, legacy=True),
    "safetensors": safetensors.torch.save,
}
STATE = {f"w{n}": torch.arange(500.0) + 1000 * n for n in range(8)}


def converted(data, format="safetensors", **options):
    left_out = ivalue.convert(data, stream := io.BytesIO(), format=format, **options)
    if format == "safetensors":
        return safetensors.torch.load(stream.getvalue()), left_out
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=format == "torch"), left_out


@pytest.mark.parametrize("format", ["torch", "safetensors"])
@pytest.mark.parametrize("write", [by_torch, WRITERS["legacy"], deflated])
def test_views_of_every_sort_keep_their_values(format, write):
    flat, table = torch.arange(24.0), torch.arange(24).view(4, 6)
    state = {"a": flat[:12].view(3, 4).t(), "b": flat[12:], "b again": flat[12:]}
    state |= {"table": table, "row": table[1], "gaps": torch.arange(9.0)[::2], "none": flat[:0]}
    state |= {"wide": torch.ones(1).expand(3, 3), "conj": torch.tensor([1j]).conj()}
    state |= {"scalar": torch.tensor(2.0), "turned": torch.arange(6).view(2, 3).t()}
    found, _ = converted(write(state), format)
    assert ivalue.diff(found, state) == []
    if format == "torch":
        found["row"][0] = -1
        assert found["table"][1, 0] == -1 and found["b"].is_set_to(found["b again"])


def test_archives_members_and_what_is_not_used(capsys, monkeypatch, tmp_path):
    members = {"a.pt": by_torch(STATE), "b.pt": by_torch({"x": STATE["w0"]}), "README": "text"}
    assert len(converted(zipped(members))[0]) == 9
    found, left_out = converted(zipped(members), member="a.pt")
    assert ivalue.diff(found, STATE) == []
    assert {each.name: each.has_tensors for each in left_out} == {"b.pt": True, "README": False}
    stdin = SimpleNamespace(buffer=io.BytesIO(gzip.compress(by_torch(STATE))))
    monkeypatch.setattr(sys, "stdin", stdin)
    assert command(capsys, "convert", "-", tmp_path / "out.pt")[0] == 0
    assert ivalue.diff(torch.load(tmp_path / "out.pt"), STATE) == []


def test_a_member_with_no_checksum_of_its_own_must_pass_the_archives():
    data = zipped({"model.safetensors": safetensors.torch.save(STATE)})
    with pytest.raises(ivalue.FormatError, match="CRC"):
        converted(data.replace(STATE["w3"][:2].numpy().tobytes(), bytes(8)))


@pytest.mark.parametrize("format", ["torch", "safetensors"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_cut_file_gives_exactly_the_tensors_before_the_cut(writer, format):
    data = WRITERS[writer](STATE)
    ends = {name: data.index(t.numpy().tobytes()) + t.nbytes for name, t in STATE.items()}
    margin = 16 if writer in ("zip", "ours") else 0  # the descriptor with the CRC
    cuts = random.Random(0).sample(range(min(ends.values()) + 16, max(ends.values())), 8)
    middle = sorted(ends.values())[4]  # the legacy format orders storages by their addresses
    for cut in *cuts, middle + margin, max(ends.values()) - 1:
        with pytest.raises(ivalue.FormatError):
            converted(data[:cut])
        found, left_out = converted(data[:cut], format, salvage=True)
        whole = {name: t for name, t in STATE.items() if ends[name] + margin <= cut}
        assert ivalue.diff(found, whole) == []
        assert {each.name for each in left_out if each.has_tensors} == STATE.keys() - whole.keys()
    for cut in 40, min(ends.values()) - 1:
        with pytest.raises(ivalue.FormatError):
            converted(data[:cut], format, salvage=True)


@pytest.mark.parametrize("writer", WRITERS)
def test_bytes_after_the_end_are_named(writer):
    found, left_out = converted(WRITERS[writer](STATE) + bytes(70_000), salvage=True)
    assert ivalue.diff(found, STATE) == [] and "not read: the last 7" in str(left_out)


def test_a_tensor_that_fails_its_crc_is_left_out():
    data = by_torch({"net": STATE, "view": STATE["w3"][9:]})
    data = data.replace(STATE["w3"][:2].numpy().tobytes(), bytes(8))
    found, left_out = converted(data, salvage=True)
    assert len(found) == 7 and [each.name for each in left_out] == ["net.w3", "view"]
    assert "CRC" in left_out[0].reason
    assert len(converted(data, drop=["net.w3", "view"])[0]) == 7


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_a_download_that_ends_in_zeros(writer):
    data = WRITERS[writer](STATE)
    cut = len(data) // 2
    found, _ = converted(data[:cut].ljust(len(data), b"\0"), salvage=True)
    assert found and ivalue.diff(found, {name: STATE[name] for name in found}) == []


def test_a_checkpoint_inside_a_tensor_does_not_end_its_record():
    inner = torch.from_numpy(np.frombuffer(by_torch(STATE), np.uint8).copy())
    data = by_torch(state := {"inner": inner, "empty": torch.ones(0), "w": STATE["w1"] + 0.5})
    assert ivalue.diff(converted(data[:-30], salvage=True)[0], state) == []


def test_salvaging_keeps_the_damaged_file(tmp_path):
    (path := tmp_path / "cut.pt").write_bytes(data := by_torch(STATE)[:9000])
    for source in path, tmp_path, data:
        with pytest.raises(ivalue.UsageError, match="another name"):
            ivalue.convert(source, path, salvage=True, force=True)
    shard = path.rename(tmp_path / "cut-00001-of-00001.pt")
    with pytest.raises(ivalue.UsageError, match="another name"):
        ivalue.convert(shard, path, salvage=True, force=True, max_shard_size="1GB")
    assert shard.read_bytes() == data


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize("write", [by_torch, WRITERS["legacy"], deflated])
def test_large_tensors_are_written_block_by_block(tmp_path, monkeypatch, name, write):
    monkeypatch.setattr("ivalue.api.conversion.streaming.BLOCK_BYTES", 1 << 16)
    flat = torch.arange(200_001.0)
    state = {"a": flat[1:100_001].view(100, -1), "b": flat[100_001:], "c": -flat}
    (source := tmp_path / "in.pt").write_bytes(write(state))
    ivalue.convert(source, tmp_path / name, dtype="float64")
    assert (
        ivalue.diff(ivalue.load(tmp_path / name), {k: t.double() for k, t in state.items()}) == []
    )


def test_a_large_tensor_in_a_local_file_must_pass_its_crc(tmp_path):
    data = by_torch({"w": (weight := torch.arange(1e5))})
    (source := tmp_path / "in.pt").write_bytes(
        data.replace(weight[-2:].numpy().tobytes(), bytes(8))
    )
    with pytest.raises(ivalue.FormatError, match="CRC"):
        ivalue.convert(source, tmp_path / "out.pt")
    assert list(tmp_path.iterdir()) == [source]


def test_a_checkpoint_that_was_unzipped(tmp_path):
    state = {**STATE, "large": (large := torch.arange(1e5)), "part": large[5:], "alone": -large}
    with zipfile.ZipFile(io.BytesIO(by_torch(state))) as archive:
        archive.extractall(tmp_path)
    assert ivalue.diff(converted(tmp_path / "archive")[0], state) == []
