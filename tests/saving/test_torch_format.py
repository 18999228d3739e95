"""The default format, judged by torch.load."""

import gc
import io
import struct
import weakref
import zipfile
from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import ivalue
from tests.corpus import each_entry
from tests.processes import run_without_torch
from tests.saving.support import doubled, saved, storage_bytes, through_ivalue, through_torch
from tests.tensors.dtypes import DENSE_DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def raw(tensor):
    return bytes(tensor.untyped_storage())


@pytest.mark.parametrize("dtype", DENSE_DTYPES, ids=str)
def test_every_dtype_reaches_torch_from_arrays_and_from_tensors(dtype, tmp_path):
    data = bytes(n % 2 for n in range(6 * dtype.itemsize))
    array = np.frombuffer(data, dtype.numpy).reshape(2, 3)
    tensor = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype.name)).view(2, 3)
    ivalue.save({"nested": [(array,), {"tensor": tensor}]}, tmp_path / "a.pt")
    for mmap in (False, True):
        (first,), second = torch.load(tmp_path / "a.pt", mmap=mmap)["nested"]
        for loaded in (first, second["tensor"]):
            assert (loaded.dtype, loaded.shape, raw(loaded)) == (tensor.dtype, (2, 3), data)


def test_records_are_stored_aligned_and_promise_no_layout():
    data = saved({"é" * n: np.ones(n, np.uint8) for n in range(70)})
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert archive.testzip() is None
        assert "archive/.format_version" not in archive.namelist()
        for record in archive.infolist():
            lengths = struct.unpack_from("<2H", data, record.header_offset + 26)
            assert (record.header_offset + 30 + sum(lengths)) % 64 == 0
            assert record.compress_type == zipfile.ZIP_STORED


@pytest.mark.parametrize("format", ["torch", "libtorch"])
def test_tensors_in_front_of_very_many_other_values(format):
    base = np.arange(4)
    value = [base[:3], base[1:], *([] for _ in range(70_000))]
    first, second, *_ = through_ivalue(value, format=format)
    assert second.tolist() == [1, 2, 3] and np.shares_memory(first, second)


def test_every_dtype_in_one_file():
    value = [np.zeros(2, dtype.numpy) for dtype in DENSE_DTYPES * 2]
    assert ivalue.diff(through_torch(value), value) == []


def test_more_records_than_a_plain_zip_can_count():
    from ivalue.formats.zip.writer import ZipWriter

    stream = io.BytesIO()
    archive = ZipWriter(stream)
    for number in range(66_000):
        archive.add(str(number), b"x")
    archive.add("version", b"3\n")
    archive.finish()
    stream.seek(0)
    assert torch._C.PyTorchFileReader(stream).get_record("65999") == b"x"


class SparseFile:
    """Leaves holes for zeros, so that a file of over 4 GiB costs no disk."""

    def __init__(self, file):
        self.file = file

    def write(self, data):
        if len(data) >= 1 << 20 and not (data[0] or data[-1]):
            self.file.seek(len(data), io.SEEK_CUR)
        else:
            self.file.write(data)


def test_a_storage_over_4_gib_and_one_behind_it(tmp_path):
    large = np.zeros(2**32 + 2**20, np.uint8)
    large[-1] = 7
    with open(tmp_path / "large.pt", "wb") as file:
        ivalue.save({"large": large, "behind": np.arange(3)}, SparseFile(file))
    path = tmp_path / "large.pt"
    for loaded in (torch.load(path, mmap=True), ivalue.load(path, mmap=True)):
        assert (len(loaded["large"]), loaded["large"][-1]) == (len(large), 7)
        assert loaded["behind"].tolist() == [0, 1, 2]
    with zipfile.ZipFile(path) as archive:
        assert archive.read("archive/data/1") == np.arange(3).tobytes()


def test_parameters_and_the_metadata_of_a_state_dict_survive_without_torch(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].bias.requires_grad_(False)
    state = model.state_dict(keep_vars=True)
    state["leaf"] = torch.ones(2, requires_grad=True)
    torch.save(state, tmp_path / "a.pt")
    code = "import ivalue; ivalue.save(ivalue.load(sys.argv[1]), sys.argv[2])"
    run_without_torch(code, tmp_path / "a.pt", tmp_path / "b.pt")
    for loaded in (torch.load(tmp_path / "b.pt"), through_torch(state)):
        assert ivalue.diff(loaded, state) == []
        assert (type(loaded), loaded._metadata) == (OrderedDict, state._metadata)
        assert [(type(t), t.requires_grad) for t in loaded.values()] == [
            (type(t), t.requires_grad) for t in state.values()
        ]


def test_attributes_of_tensors_are_kept():
    plain, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    plain.note, parameter.note = [torch.zeros(1)], "frozen"
    for loaded in (
        through_torch([plain, parameter]),
        through_torch(through_ivalue([plain, parameter])),
    ):
        assert loaded[0].note == [torch.zeros(1)]
        assert (type(loaded[1]), loaded[1].note) == (torch.nn.Parameter, "frozen")


@pytest.mark.parametrize("format", ["torch", "libtorch", "safetensors"])
def test_saving_leaves_no_mark_on_a_tensor_and_keeps_no_hold_of_it(format):
    tensor = torch.ones(2)
    assert ivalue.diff(through_ivalue({"a": tensor}, format=format), {"a": tensor}) == []
    tensor.resize_(1000)  # Tensor.numpy() would have forbidden this
    alive = weakref.ref(tensor)
    del tensor
    assert alive() is None and gc.isenabled()


@pytest.mark.parametrize("left", [0, 32])
@pytest.mark.parametrize("cut", [slice(None), slice(1, None), slice(None, None, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_whose_storage_was_freed_or_shrunk_is_refused(left, cut, dtype):
    tensor = torch.ones(17, dtype=dtype)[cut]
    tensor.untyped_storage().resize_(left)  # as sharded training does between steps
    with pytest.raises(ivalue.UnsupportedValueError, match="storage was freed"):
        saved([tensor])


def test_the_saved_device_is_kept():
    array = np.ones(2, np.float32)
    ivalue.tensors.info.set_tensor_info(array, ivalue.TensorInfo(device=ivalue.Device("cuda:1")))
    places = []
    torch.load(io.BytesIO(saved(array)), map_location=lambda data, at: places.append(at) or data)
    assert places == ["cuda:1"]


def unusual_tensors():
    matrix = torch.arange(16.0).view(4, 4).tril()
    scales = torch.tensor([0.1, 0.2, 0.3, 0.4])
    yield from (matrix.to_sparse(), matrix.to_sparse_csr(), matrix.to_sparse_csc())
    yield from (matrix.to_sparse_bsr((2, 2)), matrix.to_sparse_bsc((2, 2)))
    for dtype in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2):
        yield torch.quantize_per_tensor(matrix, 0.5, 1, dtype)
    yield torch.quantize_per_tensor(matrix, 0.5, 1, torch.qint8)[1:, ::2]
    yield torch.quantize_per_channel(matrix, scales, torch.arange(4), 1, torch.qint8)
    yield torch.quantize_per_channel(matrix, scales, scales, 0, torch.quint8)
    yield torch.nested.nested_tensor([matrix[0], matrix[1, :2]])
    yield torch.empty(2, 3, device="meta").t()
    yield torch.tensor([1 + 2j]).conj()
    yield torch.tensor([1 + 2j]).conj().imag
    yield from (torch.empty(0, 3), torch.tensor(2.5), torch.nn.Parameter(matrix.to_sparse()))


def test_tensors_that_are_not_plain():
    for tensor in unusual_tensors():
        for loaded in (through_torch(tensor), through_torch(through_ivalue(tensor))):
            assert ivalue.diff(loaded, tensor) == []
            assert (type(loaded), loaded.layout) == (type(tensor), tensor.layout)


def test_plain_values_that_safe_mode_knows():
    value = [
        *(None, True, -1, 2**31, -(2**63), 2**64, 10**100, 1.5, float("nan"), 1 - 2j, "\ud800é"),
        *(b"", b"\xff\0", bytearray(b"ab"), {1, "a", (2, 3)}, set(), Counter("aab"), (), (1,) * 9),
        *(torch.Size([2]), torch.float16, torch.sparse_coo, torch.per_tensor_affine),
        *(torch.device("cuda:1"), torch.device("cpu"), {(1, 2): 3, None: 4}),
    ]
    for loaded in (through_torch(value), through_torch(through_ivalue(value))):
        assert ivalue.diff(loaded, value) == []
        assert list(map(type, loaded)) == list(map(type, value))


def test_long_containers_of_plain_values():
    words = [f"é{n}\ud800" for n in range(1001)]
    value = [words, dict(zip(words, range(2**62, 2**63), strict=False)), [0.5, None, True] * 99]
    value += [[2**70] * 99, [1, 1.0] * 99, value[0]]
    for loaded in (through_torch(value), through_ivalue(value)):
        assert ivalue.diff(loaded, value) == [] and loaded[0] is loaded[-1]
    assert len(saved(["long" * 9999] * 9999)) < 99_999


def test_what_safe_mode_would_refuse_for_its_class_alone_is_written_plain():
    class Settings(dict):
        pass

    value = [np.float32(0.5), np.int8(3), np.True_, np.str_("a"), Settings(a=1)]
    value += [namedtuple("Point", "x y")(1, 2), ivalue.IValue([1]), ivalue.Cell("held")]
    loaded = through_torch(value)
    assert loaded == [0.5, 3, True, "a", {"a": 1}, (1, 2), [1], "held"]
    assert list(map(type, loaded)) == [float, int, bool, str, dict, tuple, list, str]


def test_a_bare_storage_still_backs_its_tensor():
    tensor = torch.arange(4.0)
    value = {"view": tensor[1:3], "storage": tensor.storage()}
    for loaded in (through_torch(value), through_torch(through_ivalue(value))):
        loaded["view"][0] = 9
        assert loaded["storage"].tolist() == [0, 9, 2, 3]


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
class TestViews:
    def test_only_the_bytes_that_views_reach_are_written(self, make):
        secret = np.full((100, 100), 0x55, np.uint8)
        secret[3, :5] = secret[10:20, 7] = secret[50:60:3, 50:60:2] = 1
        base = make(secret)
        views = [base[3, :5], base[10:20, 7], base[50:60:3, 50:60:2]]
        assert b"".join(storage_bytes(saved(views))) == b"\1" * 35
        assert ivalue.diff(through_torch(views), views) == []

    def test_tied_and_overlapping_views_share_memory_again(self, make):
        base = make(np.arange(24.0).reshape(4, 6))
        loaded = through_torch({"a": base[:3], "tied": base[:3], "b": base[2:].T})
        loaded["a"][2, 1] = -1
        assert loaded["tied"][2, 1] == loaded["b"][1, 0] == -1

    def test_one_object_stays_one_object(self, make):
        tensor = make(np.ones(2))
        first, second = through_torch([tensor, tensor])
        assert first is second


def test_views_of_different_dtypes_share_memory_again():
    floats = torch.ones(4)
    loaded = through_torch([floats, floats.view(torch.int32), floats.view(torch.uint8)[1:]])
    assert loaded[1].tolist() == floats.view(torch.int32).tolist()
    loaded[1].zero_()
    assert not loaded[0].any() and not loaded[2].any()


def test_strides_are_kept_and_an_expanded_view_stays_small():
    last = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    huge = np.broadcast_to(np.float32(3), (2**20, 2**20))
    loaded = through_torch([last, huge])
    assert (loaded[0].stride(), loaded[1].stride(), loaded[1][5, 5]) == (last.stride(), (0, 0), 3)


steps = st.sampled_from([1, 1, 2, 3, -1, -2])
slices = st.builds(slice, st.none() | st.integers(0, 5), st.none() | st.integers(0, 5), steps)


@given(
    st.sampled_from(["<f4", ">f4", ">i2", ">c8", "u1"]),
    st.lists(st.tuples(st.tuples(slices, slices, slices), st.permutations(range(3))), max_size=4),
)
def test_any_views_of_one_array_come_out_right(dtype, cuts):
    base = np.arange(120).astype(dtype).reshape(4, 5, 6)
    views = [base[index].transpose(order) for index, order in cuts]
    assert [each.tolist() for each in through_torch(views)] == [each.tolist() for each in views]


def test_sharing_and_cycles_of_containers_are_kept():
    ring = {"items": []}
    ring["items"] += [ring, (ring["items"],)]
    loaded = through_torch([ring, doubled([1], 200)])
    assert loaded[0]["items"][0] is loaded[0] and loaded[0]["items"][1][0] is loaded[0]["items"]
    assert loaded[1][0] is loaded[1][1]


def test_equal_values_give_equal_bytes():
    code = (
        "import hashlib, io, ivalue, numpy as np; stream = io.BytesIO()\n"
        "ivalue.save([set('abcdef'), {('x', 1), ('y', 2), None}, np.arange(3)], stream)\n"
        "print(hashlib.sha256(stream.getvalue()).hexdigest())"
    )
    prints = [run_without_torch(code, env={"PYTHONHASHSEED": seed}).stdout for seed in "12"]
    assert prints[0] == prints[1]
    word, pair = "ab" * 9, (0.9, 0.999)
    assert saved([word, word, pair, pair]) == saved([word, "".join(word), pair, (*pair[:1], 0.999)])
    assert saved({"a": np.arange(3)}) == saved({"a": torch.arange(3)})


def facts(value):
    tensors = ivalue.state_dict(value).values()
    return [(type(t), t.dtype, t.requires_grad) for t in tensors], getattr(value, "_metadata", None)


@each_entry(lambda entry: entry["format"] != "torchscript")
def test_real_files_come_through_load_and_save(entry):
    loaded = ivalue.load(entry["path"])
    data = saved(loaded, keep_foreign=True)
    assert ivalue.diff(ivalue.load(data), loaded) == []
    try:
        original = torch.load(entry["path"], map_location="cpu", weights_only=True)
    except Exception:
        return  # torch's safe mode refuses the original too
    again = torch.load(io.BytesIO(saved(loaded)), map_location="cpu")
    assert ivalue.diff(again, original) == []
    assert (type(again), facts(again)) == (type(original), facts(original))


def records():
    return [{"step": n, "ids": [n, {"a": None}], "size": (1, "a")} for n in range(40)]


@pytest.mark.parametrize("order", [1, -1])
def test_long_lists_of_records_keep_their_sharing(order):
    log, twice, looped = records(), records(), records()
    twice[3]["ids"], looped[5]["ids"] = twice[4]["ids"], looped
    for part in (log[7], log[7]["ids"][1], list(log)):
        first, second = through_torch([log, part][::order])[::order]
        assert first == log and second == part
        assert second is first[7] or second is first[7]["ids"][1] or second[7] is first[7]
    assert through_torch(log) == log
    twice, looped = through_torch(twice), through_torch(looped)
    assert twice[3]["ids"] is twice[4]["ids"] and looped[5]["ids"] is looped


def test_records_give_the_same_bytes_whichever_tuples_and_strings_python_shares():
    apart = [{"".join("step"): tuple(range(2))} for _ in range(40)]
    assert saved(apart) == saved([{"step": (0, 1)} for _ in range(40)])


def test_long_lists_of_records_stay_within_the_limits():
    assert len(saved([{"text": text} for text in ["long" * 9999] * 999])) < 99_999
    with ivalue.limits.override(depth=2), pytest.raises(ivalue.LimitError):
        saved(records())


@pytest.mark.parametrize("format", ["torch", "libtorch"])
def test_large_views_with_gaps_or_the_other_byte_order(format):
    base = np.arange(4 << 19, dtype=np.float32).reshape(4, 1, 512, 1024)
    views = [base[..., ::2], base.T[::2], base[::-1], base.astype(">f4"), base.astype(">f4").T]
    for view in (*views, np.broadcast_to(base[..., ::2], (2, 4, 3, 512, 512))):
        assert np.array_equal(through_ivalue(view, format=format), view)


def test_a_checkpoint_that_was_placed_on_the_cpu_opens_without_a_gpu():
    array = np.ones(2, np.float32)
    ivalue.tensors.info.set_tensor_info(array, ivalue.TensorInfo(device=ivalue.Device("cuda:1")))
    assert through_torch(ivalue.torch_load(saved(array), map_location="cpu")).is_cpu
