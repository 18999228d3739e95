"""safetensors files, judged by that format's own library."""

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import ivalue
from ivalue import DType
from tests.saving.support import saved


def test_every_dtype_that_the_format_has(tmp_path):
    state = {
        dtype.name: np.frombuffer(b"\1\0" * 3 * dtype.itemsize, dtype.numpy).reshape(2, 3)
        for dtype in DType
        if dtype.safetensors_name
    }
    ivalue.save(state, tmp_path / "a.safetensors")
    assert ivalue.diff(safetensors.torch.load_file(tmp_path / "a.safetensors"), state) == []
    loaded = ivalue.load(tmp_path / "a.safetensors", mmap=True)
    assert ivalue.diff(loaded, state) == [] and list(loaded) == list(state)
    assert all(array.flags.aligned for array in loaded.values())


def test_views_come_out_in_row_major_order_and_tied_ones_under_each_name():
    large = np.arange(600_000, dtype=">f4").reshape(2, 600, 500)
    tensor = torch.arange(6.0).view(2, 3).t()
    state = {"turned": large.T, "cut": large[::-1, :, ::3], "a": tensor, "b": tensor}
    state |= {"scalar": np.array(2), "none": np.ones((0, 2)), "é": np.broadcast_to(1.0, (2, 2))}
    assert ivalue.diff(safetensors.torch.load(saved(state, format="safetensors")), state) == []


def test_metadata_tells_transformers_the_format(tmp_path):
    ivalue.save({}, tmp_path / "a.SafeTensors", metadata={"licence": "MIT"})
    with safetensors.safe_open(tmp_path / "a.SafeTensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "licence": "MIT"}
    with pytest.raises(ivalue.UsageError, match="only safetensors"):
        saved({}, metadata={"licence": "MIT"})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([np.ones(1)], "flat dict"),
        ({"epoch": 3}, r"only tensors, got int 3 at \['epoch'\]"),
        ({"model": {"w": np.ones(1)}}, r"got dict.* at \['model'\]"),
        ({1: np.ones(1)}, "cannot name a tensor 1"),
        ({"__metadata__": np.ones(1)}, "cannot name"),
        ({"\ud800": np.ones(1)}, "not valid Unicode"),
        ({"z": np.ones(1, np.complex128)}, r"no dtype complex128 at \['z'\]"),
        ({"s": torch.eye(2).to_sparse()}, "only dense"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(value, message):
    with pytest.raises(ivalue.UnsupportedValueError, match=message):
        saved(value, format="safetensors")


def test_a_few_bytes_are_not_spelled_out_without_bound():
    block = np.zeros(1 << 20, np.uint8)
    for state in ({"a": np.broadcast_to(1.0, (2**40,))}, {str(n): block for n in range(1000)}):
        with pytest.raises(ivalue.LimitError):
            saved(state, format="safetensors")
