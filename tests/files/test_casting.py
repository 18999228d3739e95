"""`load(dtype=)` casts as it reads, and gives all else as `load` does."""

import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

import ivalue
from ivalue.formats import unread
from ivalue.formats.zip import record_data
from ivalue.tensors import refs
from tests.files.making import flipped, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KINDS = pytest.mark.parametrize("tensors", ["numpy", "torch"])


def everything(dtype):
    base = torch.arange(24.0, dtype=dtype).reshape(2, 3, 4)
    marked = torch.nn.Parameter(base[0].clone())
    marked.counts = torch.arange(3)
    return {
        "views": [base, base[1:, ::2], base[0, :1].expand(3, 4), base[:0], base[1, 1, 1]],
        "marked": marked,
        "by tensor": {marked: 1, (torch.arange(2),): 2},
        "set": {torch.arange(2)},
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "sparse": base[0].to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.5, 1, torch.qint8),
        "jagged": torch.nested.nested_tensor(
            [torch.arange(2), torch.arange(3)], layout=torch.jagged
        ),
        "others": [np.arange(3.0), torch.float32, torch.Size([2]), torch.arange(2).storage()],
        "generator": torch.Generator().manual_seed(1),
    }


@KINDS
@pytest.mark.parametrize("legacy", [False, True])
def test_the_result_is_that_of_a_file_saved_in_the_dtype(tensors, legacy):
    found = ivalue.load(
        saved(everything(torch.float32), legacy=legacy), dtype="float16", tensors=tensors
    )
    wanted = ivalue.load(saved(everything(torch.float16), legacy=legacy), tensors=tensors)
    assert list(map(type, found.values())) == list(map(type, wanted.values()))
    assert list(map(type, found["others"])) == list(map(type, wanted["others"]))
    assert found["by tensor"][found["marked"]] == 1
    assert ivalue.tensor_info(found["marked"]).attributes["counts"].tolist() == [0, 1, 2]
    if tensors == "torch":
        assert found.pop("generator").initial_seed() == wanted.pop("generator").initial_seed()
        torch.testing.assert_close(found.pop("jagged").unbind(), wanted.pop("jagged").unbind())
    assert ivalue.diff(found, wanted) == []


@KINDS
@pytest.mark.parametrize("save", [saved, pickle.dumps, safetensors.torch.save])
def test_no_original_is_held_whole(save, tensors, monkeypatch):
    sizes, read = [], unread.UnreadBytes.read

    def counted(self, start, count):
        sizes.append(count)
        return read(self, start, count)

    monkeypatch.setattr(refs, "BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr(unread.UnreadBytes, "read", counted)
    weight = torch.rand(5, 1 << 18)
    found = ivalue.load(io.BytesIO(save({"w": weight})), dtype="bfloat16", tensors=tensors)
    assert ivalue.diff(found, {"w": weight.bfloat16()}) == []
    assert sizes == [1 << 20] * 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_what_is_cast_or_not_passes_its_crc(dtype):
    weight = torch.arange(100, 200).to(dtype)
    with pytest.raises(ivalue.FormatError, match="CRC"):
        ivalue.load(flipped(saved([weight]), weight.numpy().tobytes()), dtype="float16")


@KINDS
def test_the_order_of_the_dimensions_in_memory_is_kept(tensors):
    weight = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    found = torch.as_tensor(ivalue.load(saved(weight), dtype="float16", tensors=tensors))
    assert torch.equal(found, weight.half()) and found.stride() == weight.stride()


@pytest.mark.parametrize("shape", [(1_100_003,), (3, 400_001), (2100, 7, 80)])
def test_a_large_tensor_is_cast_in_blocks_and_read_once(tmp_path, monkeypatch, shape):
    torch.save(tensor := torch.randn(shape), path := tmp_path / "large.pt")
    with monkeypatch.context() as patch:
        patch.delattr(record_data.RecordReader, "check")  # a second pass for the CRC
        for dtype in torch.bfloat16, torch.float16:
            assert torch.equal(ivalue.load(path, dtype=dtype, tensors="torch"), tensor.to(dtype))

    data = path.read_bytes()
    at = data.index(tensor.view(-1)[-9:].numpy().tobytes())
    for number in 1e30, 0.5:
        path.write_bytes(data[:at] + np.float32(number).tobytes() + data[at + 4 :])
        with pytest.raises(ivalue.FormatError, match="CRC"):
            ivalue.load(path, dtype="float16")


def test_slices_in_any_order_add_up_to_the_crc(tmp_path, monkeypatch):
    torch.save({"w": torch.rand(6, 50)}, path := tmp_path / "rows.pt")
    passes = []
    with ivalue.open(path) as opened:
        monkeypatch.setattr(record_data.RecordReader, "check", lambda *given: passes.append(given))
        for row in 3, 1, 0, 5, 2, 4:
            opened["w"][row]
        opened["w"].check()
    assert not passes
