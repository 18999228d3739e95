"""Which bytes are sent, what is copied, and how torch's tensors arrive."""

import collections
import pickle

import numpy as np
import pytest
import torch

import ivalue
from ivalue import DType
from ivalue.tensors.bridge import to_numpy, to_torch_constant
from ivalue.tensors.info import TensorInfo, set_tensor_info
from tests.processes import run_without_torch
from tests.tensors.dtypes import DENSE_DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LARGE = 1 << 15
LIBRARIES = pytest.mark.parametrize("make", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])
SIZES = pytest.mark.parametrize("size", [8, LARGE], ids=["small", "large"])


def sent(value, **options):
    return ivalue.decode(ivalue.encode(value), **options)


def data_bytes(value):
    return sum(map(len, ivalue.encode(value)[1:]))


@SIZES
@pytest.mark.parametrize("dtype", DENSE_DTYPES)
def test_every_dtype_travels_between_both_libraries(dtype, size):
    bits = torch.arange(size * 16).remainder(2).to(torch.uint8)
    tensor = bits.view(to_torch_constant(dtype))
    frames = ivalue.encode(tensor)
    assert all(memoryview(frame).format == "B" for frame in frames)
    array = ivalue.decode(frames, tensors="numpy")
    assert array.dtype == dtype.numpy
    for arrived in ivalue.decode(frames), sent(array, tensors="torch"):
        assert arrived.dtype == tensor.dtype
        assert torch.equal(arrived.view(torch.uint8), bits)


@LIBRARIES
def test_a_large_tensor_is_never_copied(make):
    base = np.zeros((4, LARGE))
    for view in make(base), make(base).T, make(base)[1:3]:
        for wrapped in [view], [view, {1}]:
            arrived = to_numpy(sent(wrapped)[0])
            assert np.shares_memory(arrived, base)
            assert arrived.strides == to_numpy(view).strides


@LIBRARIES
def test_small_tensors_share_one_frame_but_no_storage(make):
    tensors = [make(np.full(3, number, np.int16)) for number in range(1000)]
    frames = ivalue.encode(tensors)
    assert len(frames) == 2
    arrived = ivalue.decode(frames)
    assert [each.tolist() for each in arrived] == [each.tolist() for each in tensors]
    assert len({ivalue.IValue(each).alias_key() for each in arrived}) == 1000


@LIBRARIES
def test_a_view_sends_only_its_own_bytes(make):
    matrix = make(np.arange(1_000_000, dtype=np.float32).reshape(1000, 1000))
    assert data_bytes(matrix[5]) == data_bytes(matrix[:, 5]) == 4000
    assert data_bytes([matrix[0], matrix[999]]) == 8000
    assert sent(matrix[:, 5]).tolist() == matrix[:, 5].tolist()


def test_an_expanded_tensor_stays_expanded():
    tensor = torch.arange(4.0).expand(10**12, 4)
    assert data_bytes(tensor) == 16
    assert ivalue.loads(ivalue.dumps(tensor)).stride() == (0, 1)


def test_fields_left_out_of_a_structured_view_are_not_sent():
    table = np.array([(1, b"secret", 2)], [("a", "i1"), ("b", "S6"), ("c", "i1")])
    assert b"secret" not in ivalue.dumps(table[["a", "c"]])
    assert sent(table[["a", "c"]]).tolist() == [(1, 2)]


@SIZES
@LIBRARIES
def test_overlapping_views_still_overlap(make, size):
    base = make(np.zeros(size * 2))
    data = ivalue.dumps([base[:size], base[size - 2 :: 2], base[:size]])
    head, tail, twin = ivalue.loads(data, writable=True)
    head[-2] = 7
    assert tail[0] == twin[-2] == 7
    assert not base.any()
    assert ivalue.IValue(head).is_alias_of(ivalue.IValue(tail))


def test_a_reversed_view_still_overlaps():
    base = np.arange(6).reshape(2, 3)
    forwards, backwards = sent([base, base[::-1, ::-1]])
    forwards[0, 0] = 9
    assert backwards.tolist() == [[5, 4, 3], [2, 1, 9]]
    assert sent(base[:, ::-1], tensors="torch").tolist() == base[:, ::-1].tolist()


def test_nothing_writable_lies_over_read_only_memory():
    data = ivalue.dumps(np.ones(LARGE))
    whole = np.frombuffer(data, np.uint8)
    array = ivalue.loads(data)
    assert np.shares_memory(array, whole) and not array.flags.writeable
    for copied in ivalue.loads(data, writable=True), ivalue.loads(data, tensors="torch").numpy():
        assert copied.flags.writeable and not np.shares_memory(copied, whole)


def test_data_is_aligned():
    value = ["odd", np.ones(3, np.int8), np.ones(LARGE * 2 + 1, np.int8), np.ones(LARGE, complex)]
    data = np.frombuffer(ivalue.dumps(value), np.uint8)
    for array in ivalue.loads(data)[2:]:
        assert (array.ctypes.data - data.ctypes.data) % 64 == 0
    shifted = memoryview(bytearray(1) + data.data)[1:]
    assert all(array.flags.aligned for array in ivalue.loads(shifted)[1:])
    assert ivalue.loads(shifted, tensors="torch")[3].data_ptr() % 16 == 0


def special_tensors():
    dense = torch.tensor([[0.0, 1.5], [2.0, 0.0]])
    channels = torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.qint8
    return {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "bsc": dense.to_sparse_bsc((1, 2)),
        "quantized": torch.quantize_per_tensor(dense, 0.5, 3, torch.quint8),
        "channels": torch.quantize_per_channel(dense, *channels),
        "nested": torch.nested.nested_tensor([dense[0], dense[1, :1]]),
        "meta": torch.empty(2, 3, device="meta").t(),
        "conjugated": torch.tensor([1 + 2j]).conj(),
        "channels last": torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(dense),
        "frozen": torch.nn.Parameter(dense.to(torch.bfloat16), requires_grad=False),
        "leaf": dense.clone().requires_grad_(),
    }


@pytest.mark.parametrize("name", special_tensors())
def test_torch_tensors_of_every_sort(name):
    tensor = special_tensors()[name]
    without_torch = sent(tensor, tensors="numpy")
    assert not isinstance(without_torch, torch.Tensor)
    for arrived in sent(tensor), sent(without_torch, tensors="torch"):
        assert type(arrived) is type(tensor)
        assert repr(arrived) == repr(tensor)
        if tensor.layout is torch.strided and not tensor.is_nested:
            assert arrived.stride() == tensor.stride()


def test_the_gradient_flag_is_kept_where_gradients_are_off():
    leaf = torch.ones(1, requires_grad=True)
    with torch.no_grad():
        assert sent(leaf).requires_grad


def test_attributes_of_a_torch_tensor_are_kept():
    tensor = torch.ones(1)
    tensor.tag = {"a": 1}
    assert sent(tensor).tag == {"a": 1}
    assert ivalue.tensor_info(sent(tensor, tensors="numpy")).attributes == {"tag": {"a": 1}}


def test_a_module_loads_the_state_dict_that_was_sent():
    source, target = (torch.nn.BatchNorm1d(2) for _ in range(2))
    source(torch.randn(4, 2))
    state = sent(source.state_dict())
    assert state._metadata == source.state_dict()._metadata
    target.load_state_dict(state)
    assert torch.equal(target.running_var, source.running_var)


def test_torchs_small_values():
    value = [torch.float16, torch.strided, torch.channels_last, torch.device("cuda:1")]
    value += [torch.per_tensor_affine, torch.Size([2])]
    assert [(type(each), each) for each in sent(value)] == [(type(each), each) for each in value]
    assert sent(value, tensors="numpy")[::3] == [DType.float16, ivalue.Device("cuda:1")]
    assert sent(torch.Stream(device="cpu")) == ivalue.Stream("cpu", 0)
    assert sent(torch.ones(2, 2).max(0)).indices.tolist() == [0, 0]


def test_torchs_storages_and_generators():
    tensor, generator = torch.arange(4, dtype=torch.int16), torch.Generator().manual_seed(5)
    view, untyped, typed, twin = sent(
        [tensor[1:], tensor.untyped_storage(), tensor.storage(), generator]
    )
    assert (typed.dtype, typed.tolist()) == (torch.int16, [0, 1, 2, 3])
    assert view.data_ptr() == untyped.data_ptr() + 2
    assert torch.rand(1, generator=twin) == torch.rand(1, generator=generator)


def test_a_storage_that_is_part_of_a_tensor_keeps_its_size():
    whole = np.arange(4, dtype=np.uint8)
    assert sent([whole, ivalue.Storage(whole[2:])], tensors="torch")[1].tolist() == [2, 3]


def test_what_was_a_numpy_array_in_a_file_stays_one():
    array = np.ones(2)
    set_tensor_info(array, TensorInfo(is_numpy_array=True))
    arrived = sent([array, np.array(["a"]), np.ones(2, ">f4")], tensors="torch")
    assert list(map(type, arrived)) == [np.ndarray, np.ndarray, torch.Tensor]


def test_a_process_without_torch_reads_and_answers(tmp_path):
    path = tmp_path / "message"
    path.write_bytes(ivalue.dumps([special_tensors(), torch.float32, torch.Generator()]))
    code = """
import pathlib, ivalue
path = pathlib.Path(sys.argv[1])
try:
    ivalue.loads(path.read_bytes())
except ivalue.DependencyError as error:
    print(error)
path.write_bytes(ivalue.dumps(ivalue.loads(path.read_bytes(), tensors="numpy")))
"""
    assert 'tensors="numpy"' in run_without_torch(code, path).stdout
    tensors, dtype, _ = ivalue.loads(path.read_bytes(), tensors="torch")
    assert repr(tensors) == repr(special_tensors())
    assert dtype is torch.float32


@pytest.mark.parametrize("wrap", [list, collections.deque])
def test_a_tensor_can_be_resized_after_it_was_sent(wrap):
    small, large = torch.ones(2), torch.ones(LARGE)
    frames, data = ivalue.encode(wrap([small])), ivalue.dumps(wrap([large]))
    pickled = pickle.dumps(ivalue.IValue(small), 5)
    for tensor in small, large:
        tensor.resize_(LARGE * 2).zero_()
    assert ivalue.decode(frames)[0].all() and ivalue.loads(data)[0].all()
    assert pickle.loads(pickled).payload.all()


@pytest.mark.parametrize("part", [np.s_[3], np.s_[:, ::2]], ids=["small", "with gaps"])
def test_a_storage_of_which_nothing_is_lent_can_still_be_resized(part):
    matrix = torch.ones(512, 512)
    frames, buffers = ivalue.encode(matrix[part]), []
    data = pickle.dumps(ivalue.IValue(matrix[part]), 5, buffer_callback=buffers.append)
    matrix.resize_(1024, 1024).zero_()
    assert ivalue.decode(frames).all() and pickle.loads(data, buffers=buffers).payload.all()


def test_lent_memory_is_never_freed_by_a_resize():
    base = torch.ones(LARGE)
    windows = [base[start : start + 2048] for start in range(0, LARGE, 1024)]
    frames = ivalue.encode([torch.from_dlpack(base[:8]), *windows])
    with pytest.raises(RuntimeError, match="not resizable"):
        base.untyped_storage().resize_(0)
    assert ivalue.decode(frames)[1].data_ptr() == base.data_ptr()


def test_a_tensor_inside_vmap_is_refused():
    with pytest.raises(ivalue.UnsupportedValueError, match="no elements"):
        torch.vmap(ivalue.dumps)(torch.ones(2, 2))


@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict, collections.Counter])
def test_tensors_as_keys_arrive_without_torch(mapping):
    key = torch.ones(2)
    array, arrived = sent([key, mapping({key: 1, (key, 2): 2})], tensors="numpy")
    assert (arrived[array], arrived[array, 2]) == (1, 2)


def test_a_boxed_generator_passes_through_a_receiver_without_torch():
    generator = torch.Generator().manual_seed(5)
    torch.randn(3, generator=generator)
    box = ivalue.IValue([generator])
    relayed = sent(box, tensors="numpy")
    assert relayed.type is box.type and isinstance(sent(relayed).payload[0], ivalue.Foreign)
    (twin,) = sent(relayed, tensors="torch").payload
    assert twin.initial_seed() == 5
    assert torch.randn(1, generator=twin) == torch.randn(1, generator=generator)


def test_frames_outlive_the_tensor_that_they_view():
    tensor = torch.ones(LARGE * 64)
    frames = ivalue.encode(tensor)
    tensor.set_(torch.zeros(1))
    assert ivalue.decode(frames).all()


def test_a_tensor_whose_storage_was_freed_is_refused():
    base = torch.ones(4)
    views = base[:2], base[2:]
    base.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises(ivalue.UnsupportedValueError, match=r"freed or shrunk at \[0\]"):
            ivalue.dumps([view])


def test_nothing_is_read_beyond_a_storage_that_was_shrunk():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(8)
    with pytest.raises(ivalue.UnsupportedValueError, match="shrunk"):
        ivalue.dumps(tensor)


def test_a_conjugated_view_travels_beside_its_base():
    base = torch.tensor([1j, 2j])
    assert [each.tolist() for each in sent([base, base.conj(), base[1:]])] == [
        [1j, 2j],
        [-1j, -2j],
        [2j],
    ]


class OnAccelerator(torch.Tensor):
    """Claims not to be on the CPU, so that it is copied to the host as a GPU's tensor is."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False


def test_views_on_an_accelerator_still_overlap_beside_other_tensors():
    whole = torch.arange(6.0)
    far = [view.as_subclass(OnAccelerator) for view in (whole[:4], whole[2:], torch.ones(2))]
    first, near, second, lone = sent([far[0], torch.zeros(2), *far[1:]])
    assert [x.tolist() for x in (first, near, second, lone)] == [
        [0, 1, 2, 3],
        [0, 0],
        [2, 3, 4, 5],
        [1, 1],
    ]
    assert second.data_ptr() == first[2:].data_ptr()
