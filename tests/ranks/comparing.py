"""Compare a folder of ranks with its whole tensors, through each way of reading it."""

import numpy as np

import ivalue


def require_equal(got, right):
    assert got.keys() == right.keys()
    for name, tensor in right.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert np.array_equal(got[name], tensor), name


def require_joined(folder, right, tmp_path):
    require_equal(ivalue.state_dict(ivalue.load(folder)), right)
    with ivalue.open(folder) as checkpoint:
        require_equal({name: ref.read() for name, ref in checkpoint.items()}, right)
        for name in (name for name in right if right[name].ndim > 1):
            assert np.array_equal(checkpoint[name][1::2, 1:], right[name][1::2, 1:])
    ivalue.convert(folder, tmp_path / "out.safetensors", force=True)
    require_equal(ivalue.load(tmp_path / "out.safetensors"), right)
