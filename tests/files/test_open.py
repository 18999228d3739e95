"""`ivalue.open`: refs give what `load` gives, and read no more than they must."""

import io
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import ivalue
from ivalue.tensors import refs
from ivalue.tensors.joining import Chunk, JoinedRef
from tests.files.making import archive_of, floats, members_of, saved, tensor, zipped

BASE = torch.arange(120.0).reshape(4, 5, 6)
DENSE = {
    "whole": BASE,
    "turned": BASE.permute(2, 0, 1),
    "window": BASE[1:, ::2, 3:],
    "expanded": BASE[0, :1].expand(3, 6),
    "scalar": torch.tensor(2),
    "empty": torch.ones(0, 3),
    "half": BASE[0].bfloat16(),
    "conjugate": (BASE[0] * (1 + 2j)).conj(),
}
OTHERS = {
    "sparse": BASE[0].to_sparse(),
    "quantized": torch.quantize_per_tensor(BASE[0], 0.5, 1, torch.qint8),
    "meta": torch.ones(2, device="meta"),
    "numpy": np.arange(3.0),
    "layer": torch.nn.Linear(2, 2),
}


def big_endian():
    members = members_of(saved({"a": BASE, "b": BASE[1:, 2]}))
    swapped = BASE.numpy().byteswap().tobytes()
    return zipped(members | {"archive/byteorder": b"big", "archive/data/0": swapped})


FILES = {
    "zip": lambda: saved(DENSE | OTHERS),
    "legacy": lambda: saved(DENSE | OTHERS, legacy=True),
    "deflated": lambda: zipped(members_of(saved(DENSE)), zipfile.ZIP_DEFLATED),
    "big-endian": big_endian,
    "safetensors": lambda: safetensors.torch.save({"a": BASE, "b": torch.tensor(1)}),
    "pickle": lambda: pickle.dumps({"a": BASE[1:]}),
}


def random_index(shape, rng):
    def one(size):
        ends = (rng.choice([None, *range(-size - 1, size + 2)]) for _ in range(2))
        part = slice(*ends, rng.choice([None, 1, 2, 3, -1, -2]))
        return rng.randrange(-size, size) if size and rng.random() < 0.3 else part

    items = list(map(one, shape))
    cut = rng.randint(0, len(items))
    return rng.choice([(*items[:cut],), (..., *items[cut:]), (*items[:cut], None, *items[cut:])])


def assert_slices_agree(ref, array, rng):
    for _ in range(40):
        index = random_index(array.shape, rng)
        found, wanted = ref[index], np.asarray(array[index])
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), index
        assert np.array_equal(found, wanted), index
    assert np.array_equal(np.concatenate([each.ravel() for each in ref.blocks()]), array.ravel())


@pytest.mark.parametrize("block_bytes", [16, 1 << 24])
@pytest.mark.parametrize("kind", FILES)
def test_refs_give_what_load_gives(kind, block_bytes, monkeypatch):
    monkeypatch.setattr(refs, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr("ivalue.formats.unread.BLOCK_BYTES", block_bytes)
    data, rng = FILES[kind](), random.Random(0)
    wanted = ivalue.state_dict(ivalue.load(data))
    with ivalue.open(data) as checkpoint:
        assert list(checkpoint) == list(wanted)
        for name, ref in checkpoint.items():
            assert isinstance(ref, ivalue.TensorRef) and ref.shape == wanted[name].shape
            assert ivalue.diff(ref.read(), wanted[name]) == []
            if isinstance(wanted[name], np.ndarray):
                assert ref.nbytes == wanted[name].nbytes
                assert_slices_agree(ref, wanted[name], rng)


def test_chunks_are_joined_and_only_those_needed_are_read():
    array, read = BASE.numpy(), []

    def chunk(rows, columns):
        part = array[slice(*rows), slice(*columns)]
        ref = refs.ConvertedRef(part, cast=lambda found: read.append(rows) or found)
        return Chunk((rows[0], columns[0], 0), ref)

    chunks = [chunk(rows, columns) for rows in [(0, 1), (1, 4)] for columns in [(0, 3), (3, 5)]]
    joined = JoinedRef(ivalue.DType.float32, array.shape, chunks)
    assert np.array_equal(joined[0, :2], array[0, :2]) and read == [(0, 1)]
    assert_slices_agree(joined, array, random.Random(1))


class Counting(io.RawIOBase):
    def __init__(self, data):
        self.file, self.count = io.BytesIO(data), 0
        self.seek, self.tell = self.file.seek, self.file.tell

    readable = seekable = lambda self: True

    def readinto(self, target):
        self.count += (count := self.file.readinto(target))
        return count


@pytest.mark.parametrize("save", [saved, safetensors.torch.save])
def test_only_the_bytes_that_are_asked_for_are_read(save):
    file = Counting(save({name: torch.ones(1000, 500) for name in "abcd"}))
    with ivalue.open(file) as checkpoint:
        assert file.count < 200_000
        for job, size in (lambda: checkpoint["b"][2:4], 4000), (checkpoint["c"].read, 2_000_000):
            file.count = 0
            assert job().nbytes == size and file.count <= size + 65_536


@pytest.mark.parametrize("name", ["whole", "window"])
def test_a_tensor_that_is_read_whole_passes_the_crc_of_its_storage(name, monkeypatch):
    monkeypatch.setattr(refs, "BLOCK_BYTES", 64)
    data = saved(DENSE).replace(BASE[0, 0].numpy().tobytes(), bytes(24), 1)
    for job in (lambda ref: ref.read()), (lambda ref: list(ref.blocks())):
        with ivalue.open(data) as checkpoint, pytest.raises(ivalue.FormatError, match="CRC"):
            job(checkpoint[name])
    assert ivalue.open(data)["scalar"].read() == 2


def test_a_ref_is_never_taken_for_its_data(tmp_path):
    torch.save({"w": BASE}, tmp_path / "a.pt")
    with ivalue.open(tmp_path / "a.pt") as checkpoint:
        ref = checkpoint["w"]
        assert ivalue.diff(checkpoint.value, ivalue.open(saved({"w": BASE})).value) == []
        assert ivalue.diff(checkpoint.value, ivalue.open(saved({"w": BASE + 1})).value)
        assert np.array_equal(np.asarray(ref), BASE)
        for send in ivalue.dumps, pickle.dumps:
            with pytest.raises(ivalue.UnsupportedValueError, match="open file"):
                send(ref)
        with pytest.raises(IndexError, match="out of range"):
            ref[4]
        with pytest.raises(ivalue.UsageError, match="integers and slices"):
            ref[[0, 1]]
    with pytest.raises(ivalue.UsageError, match="closed"):
        ref.read()


def test_refs_read_torch_tensors():
    with ivalue.open(saved(DENSE | OTHERS), tensors="torch") as checkpoint:
        assert torch.equal(checkpoint["whole"][::-1], BASE.flip(0))
        assert torch.equal(checkpoint["half"].read(), DENSE["half"])
        assert torch.equal(checkpoint["sparse"].read().to_dense(), BASE[0])
        assert checkpoint["quantized"].read().is_quantized


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_dtype_casts_floats_but_not_the_scales_of_a_quantization(tensors):
    weight, scale = torch.nn.Parameter(BASE[0].bfloat16()), torch.tensor([1e-9])
    codes = {"q.weight": torch.ones(2, dtype=torch.int8), "q.weight_scale": scale}
    data = saved({"a": weight, "tied": weight.data, "sparse": OTHERS["sparse"], **codes})
    wanted = {"a": BASE[0].half(), "tied": BASE[0].half(), "sparse": OTHERS["sparse"].half()}
    loaded = ivalue.load(data, dtype="float16", tensors=tensors)
    with ivalue.open(data, dtype=np.float16, tensors=tensors) as checkpoint:
        assert checkpoint["a"].dtype is ivalue.DType.float16
        for found in loaded, {name: ref.read() for name, ref in checkpoint.items()}:
            assert ivalue.diff(found, wanted | codes) == []
    assert ivalue.tensor_info(loaded["a"]).is_parameter
    loaded["tied"][0, 0] = 9
    assert loaded["a"][0, 0] == 9
    with pytest.raises(ivalue.ConversionError, match=r"overflows float16 at \['big'\]"):
        ivalue.load(saved({"big": torch.tensor([1e9])}), dtype="float16", tensors=tensors)


def test_the_parts_of_one_file():
    parts = ivalue.open(zipped(members_of(saved(BASE)) | {"archive/run.sh": b"true"})).parts
    found = {part.name: (part.kind, part.used) for part in parts}
    assert found["archive/data/0"] == ("tensor data", True)
    assert [name for name in found if not found[name][1]] == ["archive/run.sh"]


def test_torch_load_follows_the_settings_of_torch(tmp_path):
    settings, path = torch.serialization, tmp_path / "a.pt"
    members = members_of(big_endian())
    del members["archive/byteorder"]
    settings.set_default_load_endianness(settings.LoadEndianness.BIG)
    try:
        assert torch.equal(ivalue.torch_load(zipped(members))["a"], BASE)
    finally:
        settings.set_default_load_endianness(None)
    mmap = pytest.importorskip("mmap")
    if hasattr(mmap, "MAP_SHARED"):
        torch.save(BASE, path)
        with settings.set_default_mmap_options(mmap.MAP_SHARED):
            ivalue.torch_load(path, mmap=True).add_(1)
        assert torch.equal(torch.load(path), BASE + 1)


@ivalue.custom_class("opening.Total")
class Total:
    def __init__(self, total: float) -> None:
        self.total = total

    def __getstate__(self) -> torch.Tensor:
        return np.array([self.total])

    def __setstate__(self, state: torch.Tensor) -> None:
        self.total = float(state.sum())


def test_the_code_of_a_custom_class_gets_tensors_and_not_refs():
    body = b"c__torch__.torch.classes.opening\nTotal\n" + b")\x81" + tensor(2, 0, (2,), (1,))
    assert ivalue.open(archive_of(body + b"b", floats(1, 2))).value.total == 3


def test_the_value_reads_tensors_of_the_kind_that_was_asked_for():
    data = saved({"model": [torch.nn.Parameter(BASE)]})
    with ivalue.open(data, tensors="torch") as checkpoint:
        (ref,) = checkpoint.value["model"]
        assert torch.equal(ref.read(), BASE) and torch.equal(ref[1], BASE[1])
        assert ivalue.tensor_info(ref).is_parameter
