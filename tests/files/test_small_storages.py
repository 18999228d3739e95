"""A small tensor that fills its storage is the root of every later view of that storage."""

import numpy as np
import pytest
import torch

import ivalue
from ivalue.tensors.storage import storage_root


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
@pytest.mark.parametrize("step", [1, -1])
def test_views_share_with_a_whole_tensor_in_either_order(tmp_path, dtype, step):
    whole = torch.arange(12).reshape(3, 4).to(dtype)
    saved = [whole, whole[1], whole.t(), whole.view(12), whole[2, 3]][::step]
    torch.save([*saved, whole.clone()], path := tmp_path / "views.pt")
    *views, other = ivalue.load(path)
    assert len({id(storage_root(view)) for view in views}) == 1
    assert not np.shares_memory(storage_root(other), storage_root(views[0]))
    assert all(each.flags.writeable and each.flags.aligned for each in (*views, other))

    views[::step][0][1:] = whole[1:] = 0
    ivalue.save(views, path)
    again = torch.load(path)
    assert len({each.untyped_storage().data_ptr() for each in again}) == 1
    for got, expected in zip(again, saved, strict=True):
        assert got.stride() == expected.stride() and torch.equal(got, expected)


def test_a_view_does_not_take_the_facts_of_the_whole_tensor(tmp_path):
    whole = torch.ones(4, requires_grad=True)
    torch.save([whole, whole.detach()], path := tmp_path / "flags.pt")
    assert [ivalue.tensor_info(each).requires_grad for each in ivalue.load(path)] == [True, False]
