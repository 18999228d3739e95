"""Records, views and the bridge, against torch."""

import gc
import random

import numpy as np
import pytest
import torch

import ivalue
from ivalue.tensors.bridge import to_numpy, to_torch
from ivalue.tensors.info import HAVE_INFO, set_tensor_info
from ivalue.tensors.torch_records import as_record
from ivalue.tensors.views import strided_view
from tests.tensors.dtypes import DENSE_DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def dense(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).relu()


def batched():
    return (dense(2, 4, 6) + 1) * (dense(4, 6) > 0)


SPARSE = {
    "coo": lambda: dense(4, 6).to_sparse(),
    "hybrid": lambda: dense(4, 6, 2).to_sparse(2),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (3,)),
    "scalar": lambda: torch.tensor(2.0).to_sparse(),
    "empty": lambda: torch.zeros(0, 3).to_sparse(),
    "csr": lambda: dense(4, 6).to_sparse_csr(),
    "csc": lambda: dense(4, 6).to_sparse_csc(),
    "bsr": lambda: dense(4, 6).to_sparse_bsr((2, 3)),
    "bsc": lambda: dense(4, 6).to_sparse_bsc((2, 3)),
    "batched csr": lambda: batched().to_sparse_csr(),
    "batched bsc": lambda: batched().to_sparse_bsc((2, 2)),
    "hybrid csr": lambda: dense(4, 6, 2).to_sparse_csr(dense_dim=1),
}


def on_numpy(tensor):
    record = as_record(tensor)
    return record.with_parts([to_numpy(part) for part in record.parts])


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_records(name):
    tensor = SPARSE[name]()
    record = on_numpy(tensor)
    np.testing.assert_array_equal(record.to_dense(), tensor.to_dense().numpy(), strict=True)
    torch.testing.assert_close(record.to_torch(), tensor)


@pytest.mark.parametrize("index", [-1, 3])
def test_sparse_indices_are_checked_before_use(index):
    record = ivalue.SparseTensor(ivalue.Layout.sparse_coo, (3,), [np.array([[index]]), np.ones(1)])
    for use in (record.to_dense, record.to_torch):
        with pytest.raises(ivalue.ConversionError, match="outside"):
            use()


SCALES = torch.tensor([0.1, 0.2, 0.3])
QUANTIZED = {
    "qint8": lambda x: torch.quantize_per_tensor(x, 0.1, -3, torch.qint8),
    "transposed": lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.quint8).t()[1:],
    "qint32": lambda x: torch.quantize_per_tensor(x, 0.001, 0, torch.qint32),
    "four bits": lambda x: torch.quantize_per_tensor(x, 0.2, 1, torch.quint4x2),
    "two bits": lambda x: torch.quantize_per_tensor(x, 0.5, 1, torch.quint2x4),
    "channels": lambda x: torch.quantize_per_channel(x, SCALES, torch.arange(3), 0, torch.qint8),
    "float zeros": lambda x: torch.quantize_per_channel(x, SCALES, SCALES, 0, torch.quint8),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_records(name):
    tensor = QUANTIZED[name](dense(3, 5))
    record = on_numpy(tensor)
    np.testing.assert_allclose(record.dequantize(), tensor.dequantize(), rtol=1e-6, strict=True)
    assert record.to_torch().qscheme() == tensor.qscheme()
    assert torch.equal(record.to_torch().dequantize(), tensor.dequantize())


def test_meta_and_nested_records():
    meta = torch.empty(2, 3, device="meta").t()
    assert as_record(meta).to_torch().stride() == meta.stride()
    pieces = [dense(2, 3), dense(1, 3)]
    record = on_numpy(torch.nested.nested_tensor(pieces))
    assert ivalue.diff(record.unbind(), pieces) == []
    assert ivalue.diff(list(record.to_torch().unbind()), pieces) == []


@pytest.mark.parametrize("dtype", DENSE_DTYPES, ids=str)
def test_the_bridge_shares_memory_for_every_dtype(dtype):
    tensor = torch.zeros(3, 2 * dtype.itemsize, dtype=torch.uint8).view(getattr(torch, dtype.name))
    array = to_numpy(tensor.t())
    back = to_torch(array)
    assert array.dtype == dtype.numpy
    assert (back.dtype, back.data_ptr(), back.stride()) == (tensor.dtype, tensor.data_ptr(), (1, 2))


def test_the_bridge_copies_what_torch_cannot_view():
    frozen = np.arange(3.0)
    frozen.flags.writeable = False
    for array in (frozen, frozen.copy()[::-1], frozen.astype(">f8")):
        assert to_torch(array).tolist() == array.tolist()
        assert not np.shares_memory(to_torch(array).numpy(), array)


def test_no_view_reaches_outside_its_storage():
    rng, root = random.Random(0), np.arange(24, dtype=np.int32)
    numbers = [-1, 0, 0, 1, 1, 2, 3, 5, 12, 2**31, 2**62, 2**64]
    for _ in range(2000):
        offset, rank = rng.choice(numbers), rng.randrange(3)
        shape, strides = rng.choices(numbers[:9], k=rank), rng.choices(numbers, k=rank)
        try:
            view = strided_view(root, root.dtype, offset, shape, strides)
        except ivalue.FormatError:
            continue
        for place in np.ndindex(*shape):
            assert view[place] == offset + sum(i * s for i, s in zip(place, strides, strict=True))


def test_info_lives_as_long_as_its_tensor():
    array = np.ones(1)
    set_tensor_info(array, ivalue.TensorInfo(is_parameter=True))
    key = id(array)
    assert ivalue.tensor_info(array).is_parameter
    assert not ivalue.tensor_info(array[:]).is_parameter
    del array
    gc.collect()
    assert key not in HAVE_INFO
    assert ivalue.tensor_info(torch.nn.Parameter(torch.ones(1)))[:2] == (True, True)
