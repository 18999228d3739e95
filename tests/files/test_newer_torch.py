"""Files from a torch that is newer than the oracle."""

import io
import zipfile

import numpy as np
import pytest
import torch

import ivalue


def saved_as(dtype_name):
    """Return a file of two bfloat16 pairs, 1+2j and 3-4j, that names this dtype."""
    pairs = torch.tensor([1, 2, 3, -4], dtype=torch.bfloat16)
    torch.save(pairs.view(torch.uint32), source := io.BytesIO())
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"uint32", dtype_name))
    return target.getvalue()


def test_complex_bfloat16_loads_and_is_saved_and_sent(tmp_path):
    array = ivalue.load(saved_as(b"bcomplex32"))
    assert array.astype(np.complex64).tolist() == [1 + 2j, 3 - 4j]
    ivalue.save(array, tmp_path / "again.pt")
    assert ivalue.diff(ivalue.load(tmp_path / "again.pt"), array) == []
    assert ivalue.diff(ivalue.loads(ivalue.dumps(array)), array) == []


@pytest.mark.skipif(hasattr(torch, "bcomplex32"), reason="needs a torch without it")
def test_a_dtype_that_the_installed_torch_lacks_is_named():
    with pytest.raises(ivalue.DependencyError, match="bcomplex32 needs a newer torch"):
        ivalue.load(saved_as(b"bcomplex32"), tensors="torch")


def test_an_unknown_dtype_is_named():
    with pytest.raises(ivalue.FormatError, match=r"'torch\.float3'.*newer torch"):
        ivalue.load(saved_as(b"float3"))
