"""Random views of random storages, through each writer and each way of reading, beside torch."""

import os
import random
import zipfile

import numpy as np
import pytest
import torch

import ivalue
from ivalue.storage.source import source_at_path
from ivalue.tensors.bridge import to_torch
from tests.files.making import members_of, saved, saved_by_us, zipped

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]
LENGTHS = [255, 256, 1024, 8170, 8192, 70_000]  # around the sizes at which the reading changes
VIEWS = [
    lambda tensor: tensor.detach(),
    lambda tensor: tensor.permute(*range(tensor.ndim)[::-1]),
    lambda tensor: tensor[1:],
    lambda tensor: tensor[..., ::2],
    lambda tensor: tensor.expand(2, *tensor.shape),
    lambda tensor: tensor.unsqueeze(-1),
]
WRITERS = {
    "zip": saved,
    "legacy": lambda value: saved(value, legacy=True),
    "deflated": lambda value: zipped(members_of(saved(value)), zipfile.ZIP_DEFLATED),
    "ours": saved_by_us,
}


def random_tensors(seed):
    chance, generator, tensors = random.Random(seed), torch.Generator().manual_seed(seed), []
    for _ in range(80):
        shape = [chance.choice([0, 1, 1, 2, 3, 4, 5]) for _ in range(chance.randrange(5))]
        shape = [chance.choice(LENGTHS)] if chance.random() < 0.1 else shape
        tensor = (torch.rand(shape, generator=generator) * 50).to(chance.choice(DTYPES))
        tensor = chance.choice(tensors) if tensors and chance.random() < 0.2 else tensor
        is_viewed = tensor.ndim and chance.random() < 0.4
        tensors.append(chance.choice(VIEWS)(tensor) if is_viewed else tensor)
    return {f"layer.{n}": tensor for n, tensor in enumerate(tensors)}


def assert_equal(ours, theirs):
    assert list(ours) == list(theirs)
    for name, tensor in ours.items():
        got = to_torch(tensor.copy()) if type(tensor) is np.ndarray else tensor
        assert got.dtype == theirs[name].dtype and torch.equal(got, theirs[name]), name


def write_to_each(tensors):
    for n, tensor in enumerate(tensors.values()):
        if 0 not in tensor.shape:
            tensor[(0,) * tensor.ndim] = n % 2


def read_each(source):
    with ivalue.open(source) as checkpoint:
        return {name: ref.read() for name, ref in checkpoint.items()}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("writer", WRITERS)
def test_every_way_of_loading_agrees_with_torch(tmp_path, writer, seed):
    (path := tmp_path / "model.pt").write_bytes(WRITERS[writer](tensors := random_tensors(seed)))
    assert_equal(read_each(path), tensors)
    halves = {n: t.half() if t.is_floating_point() else t for n, t in tensors.items()}
    for kind in "numpy", "torch":
        for mmap in False, True:
            assert_equal(ivalue.load(path, tensors=kind, mmap=mmap, dtype="float16"), halves)
            ours, theirs = ivalue.load(path, tensors=kind, mmap=mmap), torch.load(path)
            assert_equal(ours, tensors)
            if kind == "torch":
                assert [t.stride() for t in ours.values()] == [t.stride() for t in theirs.values()]
            write_to_each(ours)  # shows which of them share memory
            write_to_each(theirs)
            assert_equal(ours, theirs)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_cut_off_file_gives_no_unfilled_memory(tmp_path, writer):
    data, chance = WRITERS[writer](random_tensors(0)), random.Random(0)
    for size in [*chance.sample(range(len(data)), 6), len(data) - 1]:
        (path := tmp_path / f"{size}.pt").write_bytes(data[:size])
        for source in path, data[:size]:
            for read in ivalue.load, read_each, lambda source: ivalue.load(source, mmap=True):
                with pytest.raises(ivalue.FormatError):
                    read(source)


@pytest.mark.parametrize("size", [0, 5000])
def test_a_file_that_shrinks_before_it_is_mapped_is_refused(tmp_path, size):
    (path := tmp_path / "model.pt").write_bytes(bytes(100_000))
    with source_at_path(str(path)) as source:
        os.truncate(path, size)
        with pytest.raises(ivalue.FormatError, match="cut off while it was being read"):
            source.mapping()


def test_unaligned_mapped_tensors_keep_the_strides_that_tell_their_format(tmp_path):
    weight = torch.rand(4, 3, 1, 1).to(memory_format=torch.channels_last)
    for shift in range(4):
        (path := tmp_path / f"{shift}.pt").write_bytes(saved([weight, "x" * shift], legacy=True))
        assert ivalue.load(path, tensors="torch", mmap=True)[0].stride() == (3, 1, 3, 3)
