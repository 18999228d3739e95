"""Checkpoints as archivers, operating systems and caches hand them on."""

import io
import json
import lzma
import pickle
import tarfile
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ivalue
from tests.files.making import saved, zipped
from tests.saving.support import command

STATE = {"zeros": torch.zeros(2000), "w": torch.arange(3.0)}
DANGEROUS = pickle.dumps(eval, 2)
APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X        " + bytes(140)


def v7_tar(name, data):
    header = tarfile.TarInfo(name)
    header.size = len(data)
    block = bytearray(header.tobuf(tarfile.USTAR_FORMAT))
    block[257:265], block[148:156] = bytes(8), b" " * 8
    block[148:155] = b"%06o\0" % sum(block)
    return bytes(block) + data + bytes(-len(data) % 512 + 1024)


def sparse_tar(data, runs):
    """The first format that GNU tar has for PAX archives."""
    stored = b"".join(data[at : at + size] for at, size in runs)
    header, file = tarfile.TarInfo("model.pt"), io.BytesIO()
    header.size = len(stored)
    header.pax_headers = {
        "GNU.sparse.map": ",".join(f"{at},{size}" for at, size in runs),
        "GNU.sparse.size": str(len(data)),
    }
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(header, io.BytesIO(stored))
    return file.getvalue()


@pytest.mark.parametrize(
    "pack",
    [lambda data: v7_tar("model.pt", data), lambda data: lzma.compress(data, lzma.FORMAT_ALONE)],
)
def test_old_formats_that_python_opens(pack, tmp_path):
    assert ivalue.diff(ivalue.load(pack(saved(STATE))), STATE) == []
    (tmp_path / "upload").write_bytes(pack(DANGEROUS))
    assert ivalue.verify(tmp_path).status == "dangerous"


def test_a_sparse_file_in_a_tar():
    data = saved(STATE)
    hole = data.index(bytes(4096))
    runs = [(0, hole), (hole + 4096, len(data) - hole - 4096)]
    packed = sparse_tar(data, runs)
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert archive.extractfile("model.pt").read() == data
    assert ivalue.diff(ivalue.load(packed), STATE) == [] and ivalue.verify(packed)
    with pytest.raises(ivalue.FormatError, match="sparse file"):
        ivalue.load(sparse_tar(data, [(0, 600), (10, 600)]))
    huge = packed.replace(b"size=%d" % len(data), b"size=9999")
    with ivalue.limits.override(inflation=0, inflation_floor_bytes=100):
        assert ivalue.verify(huge).status == "unreadable"


def test_a_zip_that_python_finds_inside_other_data(tmp_path):
    (path := tmp_path / "upload").write_bytes(b"\1" + zipped({"a.pkl": DANGEROUS}) + b"x" * 60_000)
    assert zipfile.ZipFile(path).read("a.pkl") == DANGEROUS
    assert ivalue.verify(tmp_path).status == "dangerous"


def test_a_sound_archive_that_is_not_read_is_not_called_damaged():
    members = {"model.pt": saved(STATE)}
    encrypted = bytearray(zipped(members))
    encrypted[encrypted.rindex(b"PK\1\2") + 8] |= 1
    for data in zipped(members, zipfile.ZIP_BZIP2), encrypted, b"PK\7\x08" + zipped(members)[:999]:
        verdict = ivalue.verify(bytes(data))
        assert verdict.status == "unreadable" and not verdict.crcs["checked"]


def test_links_that_lead_elsewhere(tmp_path):
    ivalue.save(STATE, tmp_path / "blob", format="safetensors")
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").symlink_to("../blob")
    assert ivalue.verify(folder).status == "unreadable"
    with tarfile.open(tmp_path / "model.tar", "w") as archive:
        archive.add(folder, "model")
    with pytest.raises(ivalue.FormatError, match="a link to one that the archive lacks"):
        ivalue.load(tmp_path / "model.tar")


@pytest.mark.parametrize("name", ["rank0_of_1.pt", "weights.index.json"])
def test_the_files_of_macos_are_no_ranks_or_indexes(name, tmp_path, caplog):
    is_index = name.endswith(".json")
    torch.save(STATE, tmp_path / ("a.pt" if is_index else name))
    if is_index:
        (tmp_path / name).write_text(json.dumps({"weight_map": dict.fromkeys(STATE, "a.pt")}))
    for path in list(tmp_path.iterdir()):
        path.with_name("._" + path.name).write_bytes(APPLE_DOUBLE)
    assert ivalue.diff(ivalue.load(tmp_path), STATE) == [] and not caplog.text
    assert ivalue.verify(tmp_path)


def test_load_names_packed_weights_that_it_left(tmp_path, caplog):
    torch.save(STATE, tmp_path / "first.pt")
    (tmp_path / "last.pt.zst").write_bytes(b"\x28\xb5\x2f\xfd" + bytes(20))
    ivalue.load(tmp_path)
    assert "not loaded: last.pt.zst" in caplog.text


def test_a_broken_configuration_that_names_the_weights_is_not_passed_over(tmp_path):
    ivalue.save(STATE, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "other.safetensors",}')
    with pytest.raises(ivalue.FormatError, match=r"(?s)not valid JSON.*config\.json"):
        ivalue.load(tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("state", [STATE, {"w": STATE["w"]}])
def test_one_file_of_a_distributed_checkpoint_points_to_its_folder(state, tmp_path):
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(ivalue.Error, match=r"one rank's part.* its folder"):
        ivalue.convert(tmp_path / "__0_0.distcp", tmp_path / "out.pt")
    assert ivalue.verify(tmp_path / "__0_0.distcp").status != "damaged"


@pytest.mark.parametrize("held", [["a"], ["unlisted"], ["c", "a"]])
def test_a_shard_from_elsewhere_is_not_taken_for_one_without_its_tied_weights(held, tmp_path):
    homes = {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    ivalue.save({"a": STATE["w"]}, tmp_path / "1.safetensors")
    ivalue.save(dict.fromkeys(held, STATE["w"]), tmp_path / "2.safetensors")
    with pytest.raises(ivalue.FormatError, match="lacks 'b' and holds other tensors"):
        ivalue.load(tmp_path)
    assert ivalue.verify(tmp_path).status == "damaged"
    for kept in [], ["c"]:
        ivalue.save(dict.fromkeys(kept, STATE["w"]), tmp_path / "2.safetensors")
        assert list(ivalue.load(tmp_path)) == ["a", *kept]


def test_a_component_whose_weights_were_not_downloaded_is_named(caplog):
    configs = dict.fromkeys(["model_index.json", "vae/config.json", "unet/config.json"], b"{}")
    found = ivalue.load(zipped(configs | {"unet/diffusion_pytorch_model.bin": saved(STATE)}))
    assert list(found) == ["unet"] and caplog.messages == ["the component 'vae' has no weights"]


def test_verify_takes_a_configuration_as_the_member():
    files = {"config.json": b'{"auto_map": {"AutoModel": "a.B"}}', "notes.json": b"{}"}
    assert ivalue.verify(zipped(files), member="config.json").status == "flagged"
    assert ivalue.verify(zipped(files), member="notes.json").status == "clean"


def test_folders_that_differ_only_beside_their_main_weights_do_not_agree(tmp_path, capsys):
    for side, value in ("a", 1.0), ("b", 1.0), ("c", 1.5):
        (tmp_path / side / "2_Dense").mkdir(parents=True)
        ivalue.save(STATE, tmp_path / side / "model.safetensors")
        ivalue.save({"w": torch.tensor([value])}, tmp_path / side / "2_Dense/model.safetensors")
        torch.save({"output_dir": side}, tmp_path / side / "training_args.bin")
    status, text = command(capsys, "diff", tmp_path / "a", tmp_path / "b")
    assert status == 0 and "2_Dense" not in text and "training_args.bin" in text
    status, text = command(capsys, "diff", tmp_path / "a", tmp_path / "c", "--depth", "1")
    assert status == 1 and "['2_Dense/model.safetensors']: this file differs in 1 tensor" in text
    assert command(capsys, "diff", tmp_path / "a", tmp_path / "c", "--atol", "1")[0] == 0
