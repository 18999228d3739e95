import gzip
import io
import json
import mmap
import os
import pickle
import random
import struct
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch

import ivalue
from tests.files.making import (
    assert_same_tensor,
    call,
    flipped,
    floats,
    group,
    members_of,
    name,
    saved,
    zipped,
)

VALUE = {"small": torch.tensor([1.5, 2.5]), "long": torch.arange(20_000.0), "step": 3}
SMALL = {"small": VALUE["small"], "other": torch.arange(3), "step": 3}


def assert_loads(source, wanted=VALUE, **options):
    assert ivalue.diff(ivalue.load(source, **options), wanted) == []


def tar_of(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for member, content in members.items():
            header = tarfile.TarInfo(member)
            header.size, header.mtime = len(content), 1.5
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def old_tar():
    """A tensor that is the transpose of a view of a storage, as torch 0.1 wrote it."""
    storage = group(7, "cuda:0", name("torch.cuda.FloatStorage")) + b"." + struct.pack("<q", 5)
    layout = struct.pack("<i4x5q", 2, 2, 2, 1, 2, 0)
    return tar_of(
        {
            "sys_info": pickle.dumps({"little_endian": True}, 2),
            "pickle": b"\x80\x02}U\x01wU\x019Qs.",
            "tensors": b"K\x01." + group(9, 8, name("torch.cuda.FloatTensor")) + b"." + layout,
            "storages": b"K\x01."
            + storage
            + floats(0, 1, 2, 3, 4)
            + pickle.dumps([(8, 7, 1, 4)], 2),
        }
    )


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_the_old_tar(tensors):
    assert ivalue.load(old_tar(), tensors=tensors)["w"].tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_protocol(legacy, protocol):
    assert_loads(saved(VALUE, legacy=legacy, protocol=protocol))


@pytest.mark.parametrize("legacy", [False, True])
def test_every_sort_of_source(tmp_path, legacy):
    data, path = saved(VALUE, legacy=legacy), tmp_path / "модель.bin"
    path.write_bytes(data)
    (tmp_path / "packed").write_bytes(gzip.compress(data))
    with (
        open(path, "rb") as file,
        open(path, "rb", 0) as raw,
        gzip.open(tmp_path / "packed") as packed,
    ):
        for source in path, str(path), data, bytearray(data), io.BytesIO(data), file, raw, packed:
            assert_loads(source, mmap=True)
        assert not file.closed
    with open(path) as text, pytest.raises(ivalue.UsageError, match="binary file"):
        ivalue.load(text)


def test_values_saved_one_after_another_to_an_open_file(tmp_path):
    (tmp_path / "two").write_bytes(b"head" + saved(VALUE, legacy=True) + saved(SMALL, legacy=True))
    with open(tmp_path / "two", "rb") as file:
        file.read(4)
        assert_loads(file)
        assert_loads(file, SMALL)
        with pytest.raises(ivalue.UsageError, match="open at its end"):
            ivalue.load(file)


@pytest.mark.parametrize("legacy", [False, True])
def test_an_owned_value_does_not_depend_on_its_file(tmp_path, legacy):
    (path := tmp_path / "model.pt").write_bytes(saved(VALUE, legacy=legacy))
    found = ivalue.load(path)
    path.write_bytes(b"")
    assert ivalue.diff(found, VALUE) == []
    assert found["small"].flags.writeable and found["long"].flags.writeable
    assert found["long"].ctypes.data % 64 == 0


@pytest.mark.parametrize("mapped", [False, True])
def test_files_are_read_with_the_calls_that_windows_has(tmp_path, monkeypatch, mapped):
    def rewinding(descriptor, *arguments, real=mmap.mmap, **options):
        if descriptor >= 0:
            os.lseek(descriptor, 0, os.SEEK_SET)
        return real(descriptor, *arguments, **options)

    monkeypatch.setattr(mmap, "mmap", rewinding)
    for missing in "pread", "preadv":
        monkeypatch.delattr(os, missing, raising=False)
    tensors = {"small": VALUE["small"], "long": VALUE["long"]}
    legacy, path = saved(tensors, legacy=True), tmp_path / "file"
    for data in (
        saved(tensors),
        legacy,
        safetensors.torch.save(tensors),
        pickle.dumps(tensors),
        old_tar(),
    ):
        path.write_bytes(data)
        assert_loads(path, ivalue.load(data), mmap=mapped)
    path.write_bytes(legacy * 2)
    with path.open("rb") as file:
        for _ in range(2):
            assert_loads(file, tensors, mmap=mapped)
        assert file.read() == b""


def test_long_records_are_read_in_pieces_on_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("ivalue.storage.media._PIECE", 1 << 19)
    value = [torch.arange(1_300_001.0), torch.arange(9_000.0)]
    (path := tmp_path / "long.pt").write_bytes(data := saved(value))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda source: assert_loads(source, value), [path, path, data]))
    assert_loads(zipped(members_of(data), zipfile.ZIP_DEFLATED), value)
    with pytest.raises(ivalue.FormatError, match=r"data/0' is damaged: its CRC"):
        ivalue.load(flipped(data, floats(1_300_000)))


def test_a_system_without_positioned_reads(tmp_path, monkeypatch):
    for function in "pread", "preadv":
        monkeypatch.delattr(os, function, raising=False)
    (path := tmp_path / "model.pt").write_bytes(saved(VALUE))
    assert_loads(path)


def test_a_file_without_crcs():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(VALUE)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_loads(data)


@pytest.mark.parametrize("root", ["", "model/", "downloads/model/", "données/", "model\\"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_that_was_zipped_again(tmp_path, root, compression):
    members = {
        key.replace("archive/", root): data for key, data in members_of(saved(VALUE)).items()
    }
    members = {f"__MACOSX/{root}._data.pkl": b"x", f"{root}data/": b""} | dict(
        reversed(members.items())
    )
    (path := tmp_path / "again.zip").write_bytes(zipped(members, compression))
    for options in {}, {"mmap": True}, {"mmap": True, "tensors": "torch"}:
        assert_loads(path, **options)


def test_the_folder_of_torch_1_4():
    members = members_of(saved(VALUE))
    assert_loads(zipped({key.replace("/data/", "/tensors/"): m for key, m in members.items()}))


def test_appended_members():
    file = io.BytesIO(saved(VALUE))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", "{}")
        archive.comment = b"signed"
    assert_loads(file.getvalue())


def test_offsets_past_4_gib(tmp_path):
    with open(path := tmp_path / "far.pt", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        for member, content in members_of(saved(VALUE)).items():
            archive.writestr(member, content)
            if member.endswith("data.pkl"):  # leaves a hole, which takes no room on the disk
                archive.start_dir = file.seek(2**32, os.SEEK_CUR)
    assert_loads(path)
    assert_loads(path, mmap=True)


@pytest.mark.parametrize(
    "options", [{}, {"mmap": True}, {"tensors": "torch", "mmap": True}], ids=str
)
def test_safetensors(tmp_path, options):
    dtypes = [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
    value = {str(dtype): torch.arange(6.0).reshape(2, 3).to(dtype) for dtype in dtypes}
    value |= {"scalar": torch.tensor(2), "empty": torch.empty(0, 2), "long": VALUE["long"]}
    value["four bits"] = torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file(value, path := tmp_path / "weights", {"format": "pt"})
    found = ivalue.load(path, **options)
    assert found.keys() == value.keys()
    for key, wanted in value.items():
        if wanted.numel():
            assert_same_tensor(found[key], wanted)
    assert not ivalue.IValue(found["long"]).is_alias_of(ivalue.IValue(found["scalar"]))


def safetensors_of(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


ZIP, LEGACY = saved(SMALL), saved(SMALL, legacy=True)
SAFETENSORS = safetensors.torch.save({"small": SMALL["small"]})
CAUSES = {
    "Git LFS pointer": [b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"],
    "HTML page": [b"\n<!DOCTYPE html><html>404</html>", b"\xef\xbb\xbf<HTML>"],
    "XML document": [b"<?xml version='1.0'?><Error><Code>AccessDenied</Code></Error>"],
    "is empty": [b""],
    "is text.*Entry not found": [b"Entry not found"],
    "no checkpoint": [b"\x01\x02\x03", b"N. B. this is a note"],
    "gzip": [gzip.compress(ZIP)[:-9]],
    "zeros": [bytes(4096)],
    "JSON": [b'{"error": "unauthorized"}'],
    "cut off": [
        ZIP[:2],
        ZIP[:-9],
        ZIP[:99],
        LEGACY[:-1],
        LEGACY[:200],
        SAFETENSORS[:-1],
        SAFETENSORS[:20],
        old_tar()[:1700],
    ],
    "joined end to end": [
        ZIP * 2,
        ZIP + saved(1),
        ZIP + ZIP[:99],
        zipped(members_of(ZIP)) * 2,
        LEGACY * 2,
        SAFETENSORS * 2,
        old_tar() * 2,
    ],
    "data/0' is damaged": [flipped(ZIP, floats(1.5))],
    "data.pkl' is damaged": [flipped(ZIP, b"small")],
    "no record 'data/1'": [zipped({k: v for k, v in members_of(ZIP).items() if k[-2:] != "/1"})],
    "has 4 bytes, expected 8": [zipped(members_of(ZIP) | {"archive/data/0": bytes(4)})],
    "byte order": [zipped(members_of(ZIP) | {"archive/byteorder": b"middle"})],
    "version 1 to 10": [zipped(members_of(ZIP) | {"archive/version": b"11"})],
    "compressed with bzip2": [zipped(members_of(ZIP), zipfile.ZIP_BZIP2)],
    "occurs twice": [
        zipped(members_of(ZIP) | {"archive/data/X": b""}).replace(b"data/X", b"data/0")
    ],
    "no checkpoint.*notes.txt": [zipped({"notes.txt": b"x"}), tar_of({"notes.txt": b"x"})],
    "unzipped checkpoint": [members_of(ZIP)["archive/data.pkl"]],
    "joblib.dump": [b"\x80\x04" + call("joblib.numpy_pickle.NumpyArrayWrapper") + bytes(16)],
    "bytes follow": [SAFETENSORS + b"!", pickle.dumps([1]) + b"!"],
    "name twice": [safetensors_of(b'{"a": 1, "a": 2}')],
    "header is damaged": [safetensors_of(b'{"a": ' + b"[" * 100_000)],
    "do not hold float32": [safetensors_of({"a": entry(shape=[3])})],
    "starts at 0, expected 8": [safetensors_of({"a": entry(), "b": entry()})],
    "dtype that torch has": [safetensors_of({"a": entry(dtype="F6_E2M3")})],
    "two offsets": [
        safetensors_of({"a": bad}) for bad in ({}, entry([-1, -2]), entry([2.0]), entry(dtype=[]))
    ],
    "no array can": [safetensors_of({"a": entry([0, 2**62], (0, 0))}, b"")],
}


@pytest.mark.parametrize("cause", CAUSES)
def test_an_error_names_its_cause(cause):
    for data in CAUSES[cause]:
        with pytest.raises(ivalue.FormatError, match=cause):
            ivalue.load(data)


def test_a_missing_file_and_a_folder_of_something_else(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist") as caught:
        ivalue.load(tmp_path / "gone.pt")
    assert isinstance(caught.value, ivalue.Error)
    (tmp_path / "notes.txt").write_text("")
    with pytest.raises(ivalue.FormatError, match="folder"):
        ivalue.load(tmp_path)


def test_a_file_that_is_not_open_for_reading(tmp_path):
    with open(tmp_path / "file", "wb") as file, pytest.raises(ivalue.UsageError, match="reading"):
        ivalue.load(file)
    with pytest.raises(ivalue.UsageError, match="not open"):
        ivalue.load(file)


@pytest.mark.parametrize("legacy", [False, True])
def test_storages_start_on_a_cache_line_unless_they_are_tiny(legacy):
    found = ivalue.load(saved([torch.ones(256 + n * 999) for n in range(12)], legacy=legacy))
    assert [array.ctypes.data % 64 for array in found] == [0] * 12


def test_overlapping_records_are_refused():
    data = bytearray(zipped(members_of(ZIP)))
    entry_at = data.rindex(b"archive/data/0") - 46
    struct.pack_into("<II", data, entry_at + 20, 200, 200)
    with pytest.raises(ivalue.FormatError, match="overlaps"):
        ivalue.load(data)


def test_inflation_is_bounded():
    data = zipped(members_of(saved(torch.zeros(500_000))), zipfile.ZIP_DEFLATED)
    assert not ivalue.load(data).any()
    with ivalue.limits.override(inflation_floor_bytes=1000), pytest.raises(ivalue.LimitError):
        ivalue.load(data)


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_DEFLATED])
def test_a_flipped_bit_in_a_zip_never_gives_a_wrong_value(compression):
    data = ZIP if compression is None else zipped(members_of(ZIP), compression)
    chance, refused = random.Random(0), 0
    for at in range(len(data)):
        try:
            assert_loads(
                data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :], SMALL
            )
        except ivalue.Error:
            refused += 1
    assert refused > len(data) // 3


@pytest.mark.parametrize("data", [ZIP, LEGACY, SAFETENSORS], ids=["zip", "legacy", "safetensors"])
def test_a_file_cut_anywhere_is_refused(data):
    for length in range(len(data)):
        with pytest.raises(ivalue.FormatError):
            ivalue.load(data[:length])


def test_a_storage_view_of_the_legacy_format():
    def reference(view):
        return group("storage", name("torch.FloatStorage"), "7", "cpu", 4, view) + b"Q"

    views = [
        call("torch._utils._rebuild_tensor", reference(v), 0, (2,), (1,))
        for v in (("8", 1, 2), None)
    ]
    preamble = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    data = (
        preamble
        + group(*views)
        + b"."
        + pickle.dumps(["7"], 2)
        + struct.pack("<q4f", 4, 0, 1, 2, 3)
    )
    part, whole = ivalue.load(data)
    assert (part.tolist(), whole.tolist()) == ([1, 2], [0, 1]) and np.shares_memory(part, whole)


ENTRY = '{"dtype":"U8","shape":[0],"data_offsets":[0,0]%s}'


@pytest.mark.parametrize("name", ["a", r"a\"", r"a\\", r"\\\"", r"\u0022"])
@pytest.mark.parametrize("notes", ["null", r'{"x":"\"\"\u0022\\"}'])
def test_a_repeated_name_is_found_in_any_safetensors_header(name, notes):
    def load(*entries):
        listed = "".join(f',"{key}":{entry}' for key, entry in entries)
        return ivalue.load(safetensors_of(f'{{"__metadata__":{notes}{listed}}}'.encode(), b""))

    plain = ENTRY % ""
    assert len(load((name, plain), ("b", ENTRY % ',"unknown":["field"]'))) == 2
    for entries in (
        [(name, plain), (name, plain)],
        [(name, "0"), (name, plain)],
        [(name, ENTRY % ',"shape":[0]')],
        [(name, plain), ("__metadata__", "null")],
        [(name, plain), ("__metadata__", '{"x":"","x":""}')],
    ):
        with pytest.raises(ivalue.FormatError, match="a name twice"):
            load(*entries)
