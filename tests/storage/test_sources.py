"""Streams are read by range, and what is asked for at once is merged."""

import gzip
import io
import random
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch

import ivalue
from ivalue.formats.bulk import Run, aligned_bytes, read_runs
from ivalue.formats.checkpoint import read_source
from ivalue.formats.reading import Access, Reading
from ivalue.storage.folders import LocalFolder
from ivalue.storage.remote import plan_requests
from ivalue.storage.source import source_of_file
from tests.files.making import saved


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        self.count += len(data := super().read(size))
        return data


def files():
    weights = {f"w{n}": torch.rand(3 if n % 2 else 100_000) for n in range(12)}
    arrays = {name: tensor.numpy() for name, tensor in weights.items()}
    return arrays, [saved(weights), saved(weights, legacy=True), safetensors.numpy.save(arrays)]


def test_a_stream_is_listed_from_its_headers_and_loaded_in_one_pass():
    arrays, contents = files()
    for data in contents:
        with source_of_file(stream := Counting(data)) as source:
            assert read_source(source, Reading(Access.SKIPPED)).keys() == arrays.keys()
        assert stream.count < 100_000
        loaded = ivalue.load(stream := Counting(data))
        np.testing.assert_equal(loaded, arrays)
        assert stream.count < len(data) + 100_000
        assert all(each.flags.writeable and each.flags.aligned for each in loaded.values())


def test_a_stream_needs_only_read_seek_and_tell():
    stream = Counting(files()[1][0])
    with ivalue.open(
        SimpleNamespace(read=stream.read, seek=stream.seek, tell=stream.tell)
    ) as opened:
        assert opened["w4"].read().shape == (100_000,)
    assert stream.count < 500_000


def test_a_stream_that_decompresses_loads():
    arrays, contents = files()
    with gzip.open(io.BytesIO(gzip.compress(contents[0], 1))) as stream:
        np.testing.assert_equal(ivalue.load(stream), arrays)


def test_any_mix_of_reads_gives_the_right_bytes():
    chance = random.Random(0)
    data = chance.randbytes(6 << 20)

    def spans():
        starts = [chance.randrange(len(data)) for _ in range(chance.randrange(6))]
        sizes = [chance.choice([0, 9, 5000, 70_000, 3 << 20]) for _ in starts]
        return [(at, min(size, len(data) - at)) for at, size in zip(starts, sizes, strict=True)]

    with source_of_file(Counting(data)) as source:
        for _ in range(40):
            source.prefetch(spans())
            wanted = spans()
            expected = [data[at : at + size] for at, size in wanted]
            runs = [Run(at, size, aligned_bytes(size)) for at, size in wanted]
            read_runs(source, runs, checksum=False)
            assert [run.target.tobytes() for run in runs] == expected
            assert [source.read(*span) for span in wanted] == expected
            with source.sequential(1 << 20, 4 << 20) as ascending:
                assert [ascending.read(*span) for span in wanted] == expected


def test_close_ranges_share_a_request_and_long_ones_are_shared_out():
    assert plan_requests([(900_000, 5), (0, 10), (100, 10)], 16) == [
        [(1, 0, 10), (2, 0, 10)],
        [(0, 0, 5)],
    ]
    assert len(plan_requests([(0, 50 << 20)], 16)) == 1
    assert len(plan_requests([(0, 200 << 20)], 16)) == 16


@pytest.mark.parametrize("name", ["../x", "/etc/passwd", "a/../../x", "C:x", "..\\x", "s3://b/x"])
def test_a_name_cannot_leave_its_folder(tmp_path, name):
    with pytest.raises(ivalue.FormatError, match="inside the folder"):
        LocalFolder(str(tmp_path)).open(name)
