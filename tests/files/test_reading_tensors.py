import copy
import io
import pickle
import struct
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import ivalue
from ivalue.tensors.bridge import to_torch_constant
from ivalue.tensors.storage import storage_key
from tests.files.making import (
    archive_of,
    assert_same_tensor,
    call,
    floats,
    group,
    literal,
    name,
    saved,
    storage,
    tensor,
)
from tests.tensors.dtypes import DENSE_DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
either_kind = pytest.mark.parametrize("tensors", ["numpy", "torch"])
either_format = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


@either_kind
def test_every_dtype_that_torch_reads_back(tensors):
    checked = 0
    for dtype in DENSE_DTYPES:
        raw = torch.arange(96, dtype=torch.uint8) % (2 if dtype.name == "bool" else 96)
        original = raw.view(to_torch_constant(dtype)).reshape(2, -1).t()
        try:
            data = saved(original)
        except KeyError:  # torch cannot save its integers of less than a byte
            continue
        assert_same_tensor(ivalue.load(data, tensors=tensors), original)
        checked += 1
    assert checked >= 26


def views():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    return {
        "whole": base,
        "transposed": base.transpose(1, 3),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "sliced": base[1, ::2, 1:, ::3],
        "expanded": base[0, 0, :, :1].expand(7, 4, 9),
        "overlapping": base.flatten().unfold(0, 4, 2),
        "scalar": base[1, 2, 3, 4],
        "empty": base[:, 3:],
        "no_storage": torch.empty(0, 3, dtype=torch.int64),
    }


@either_kind
@either_format
@pytest.mark.parametrize("mmap", [False, True])
def test_views_keep_their_strides_and_their_sharing(tmp_path, tensors, legacy, mmap):
    original, path = views(), tmp_path / "no suffix"
    path.write_bytes(data := saved(original, legacy=legacy))
    found = ivalue.load(path, tensors=tensors, mmap=mmap)
    for key, view in original.items():
        assert_same_tensor(found[key], view)
    assert storage_key(found["whole"]) == storage_key(found["sliced"])
    assert storage_key(found["whole"]) != storage_key(found["channels_last"])
    found["whole"][1, 2, 3, 4] = -1
    assert found["scalar"] == -1
    assert path.read_bytes() == data


@given(st.data())
def test_a_view_is_torchs_or_is_refused_where_it_leaves_its_storage(data):
    shape = tuple(data.draw(st.lists(st.integers(0, 4), max_size=3)))
    strides = tuple(data.draw(st.integers(0, 7)) for _ in shape)
    offset, base = data.draw(st.integers(0, 24)), torch.arange(24.0)
    file = archive_of(tensor(24, offset, shape, strides), base.numpy().tobytes())
    try:
        wanted = base.as_strided(shape, strides, offset)
    except RuntimeError:
        with pytest.raises(ivalue.FormatError, match="does not fit its storage"):
            ivalue.load(file)
    else:
        assert_same_tensor(ivalue.load(file), wanted)
        assert_same_tensor(ivalue.load(file, tensors="torch"), wanted)


@either_kind
def test_conjugate_and_negative_bits(tensors):
    base = torch.tensor([[1 + 2j, 3 - 4j], [5j, -6]])
    original = [base, base.conj(), base.conj().imag, base._neg_view().t(), base.conj()._neg_view()]
    original[2] = original[2].clone()._neg_view()  # torch cannot save two dtypes of one storage
    found = ivalue.load(saved(original), tensors=tensors)
    assert [part.tolist() for part in found] == [part.tolist() for part in original]


@either_kind
def test_parameters_gradient_flags_and_attributes(tensors):
    noted, plain = torch.nn.Parameter(torch.ones(2)), torch.ones(2)
    noted.group, plain.unit = "decay", torch.zeros(1)
    frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    found = ivalue.load(
        saved([noted, frozen, torch.ones(2, requires_grad=True), plain]), tensors=tensors
    )
    infos = list(map(ivalue.tensor_info, found))
    assert [(info.is_parameter, info.requires_grad) for info in infos] == [
        (True, True),
        (True, False),
        (False, True),
        (False, False),
    ]
    assert infos[0].attributes == {"group": "decay"}
    assert infos[3].attributes["unit"].tolist() == [0]
    if tensors == "torch":
        assert found[0].group == "decay" and all(part.is_leaf for part in found)


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


@either_kind
def test_subclasses(tensors):
    original = {"a": torch.arange(3.0).as_subclass(Tagged), "b": Wrapper(torch.arange(2.0))}
    found = ivalue.load(saved(original), tensors=tensors)
    assert ivalue.tensor_info(found["a"]).subclass.endswith(".Tagged")
    assert found["b"].name.endswith(".Wrapper")
    flat = {key: part.tolist() for key, part in ivalue.state_dict(found).items()}
    assert flat == {"a": [0, 1, 2], "b.inner": [0, 1]}


def records():
    dense = torch.tensor([[0, 1.5, 0, 0], [2, 0, 0, -3.0]])
    scales, zeros = torch.tensor([0.1, 0.2]), torch.tensor([3, 20])
    return {
        "coo": dense.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((1, 2)),
        "bsc": dense.to_sparse_bsc((2, 2)),
        "qint8": torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8).t(),
        "qint32": torch.quantize_per_tensor(dense, 0.1, 3, torch.qint32)[1],
        "quint4x2": torch.quantize_per_tensor(dense, 0.5, 7, torch.quint4x2),
        "channels": torch.quantize_per_channel(dense, scales, zeros, 0, torch.quint8),
        "float_zeros": torch.quantize_per_channel(dense, scales, zeros.float(), 0, torch.quint8),
    }


@either_format
def test_sparse_and_quantized_tensors(legacy):
    original = records()
    data = saved(original, legacy=legacy)
    plain, native = ivalue.load(data), ivalue.load(data, tensors="torch")
    for key, wanted in original.items():
        assert (native[key].dtype, native[key].layout) == (wanted.dtype, wanted.layout)
        densify = torch.Tensor.dequantize if wanted.is_quantized else torch.Tensor.to_dense
        assert torch.equal(densify(native[key]), densify(wanted)), key
        np.testing.assert_allclose(plain[key].to_dense(), densify(wanted), rtol=1e-6)


def test_meta_and_nested_tensors():
    rows = [torch.ones(2), torch.arange(3.0)]
    meta = torch.nn.Parameter(torch.empty(2, 3, device="meta").t())
    data = saved([meta, torch.nested.nested_tensor(rows)])
    for found_meta, nested in ivalue.load(data), ivalue.load(data, tensors="torch"):
        assert tuple(found_meta.shape) == (3, 2) and ivalue.tensor_info(found_meta).is_parameter
        assert [row.tolist() for row in nested.unbind()] == [row.tolist() for row in rows]


def test_bare_storages_and_torchs_small_values():
    base = torch.arange(3, dtype=torch.int16)
    small = [torch.Size([2, 3]), torch.device("cuda:1"), torch.bfloat16, torch.sparse_csr]
    data = saved(
        [base, base.storage(), torch.ones(1).untyped_storage(), *small, torch.per_tensor_affine]
    )
    array, typed, untyped, *rest = ivalue.load(data)
    assert (typed.dtype, untyped.dtype, untyped.nbytes) == (ivalue.DType.int16, None, 4)
    assert storage_key(array) == storage_key(typed)
    assert rest[:4] == [
        (2, 3),
        ivalue.Device("cuda:1"),
        ivalue.DType.bfloat16,
        ivalue.Layout.sparse_csr,
    ]
    _, typed, untyped, *rest = ivalue.load(data, tensors="torch")
    assert (typed.tolist(), untyped.nbytes()) == ([0, 1, 2], 4)
    assert rest == [*small, torch.per_tensor_affine] and type(rest[0]) is torch.Size


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_as_keys_and_in_sets(protocol):
    key = torch.ones(2)
    table = OrderedDict({"first": 1, key: 2, (key, 0): 3})
    table["self"] = [table]
    first, again, found_key, members = ivalue.load(
        saved([table, table, key, {key}], protocol=protocol)
    )
    assert first is again is first["self"][0]
    assert (first["first"], first[found_key], first[found_key, 0]) == (1, 2, 3)
    assert next(iter(members)) is found_key


@either_kind
@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle_of_tensors(tensors, protocol):
    original = {"w": torch.arange(6.0).reshape(2, 3).t(), "p": torch.nn.Parameter(torch.ones(1))}
    found = ivalue.load(pickle.dumps(original, protocol), tensors=tensors)
    assert_same_tensor(found["w"], original["w"])
    assert ivalue.tensor_info(found["p"]).is_parameter


def test_a_generator_goes_on_where_it_stopped():
    generator = torch.Generator().manual_seed(5)
    torch.rand(3, generator=generator)
    data = saved(generator)
    assert ivalue.load(data).state[0] == 5
    assert torch.equal(*(torch.rand(3, generator=g) for g in (ivalue.torch_load(data), generator)))


@either_kind
@pytest.mark.parametrize("mmap", [False, True])
def test_big_endian_data(tmp_path, tensors, mmap):
    wide = storage(4, "2", "torch.storage.UntypedStorage")
    body = group(
        tensor(2, 0, (2,), (1,)),
        tensor(2, 1, (), ()),
        tensor(1, 0, (1,), (1,), key="1", kind="torch.ComplexFloatStorage"),
        call(
            "torch._utils._rebuild_tensor_v3",
            wide,
            0,
            (2,),
            (1,),
            False,
            None,
            name("torch.uint16"),
        ),
    )
    pair, path = struct.pack(">2f", 1.5, -2), tmp_path / "big.pt"
    path.write_bytes(archive_of(body, pair, pair, struct.pack(">2H", 1, 258), byteorder=b"big"))
    found = ivalue.load(path, tensors=tensors, mmap=mmap)
    assert [part.tolist() for part in found] == [[1.5, -2], -2, [1.5 - 2j], [1, 258]]


OLD_VIEW = group(storage(2), 0, (2,), (1,))
OLD_TENSOR = name("torch.FloatTensor") + b")R" + OLD_VIEW + b"b"
OLD_FORMS = {
    "lists": (call("torch.FloatTensor", [1.0, 2.0]), False),
    "state": (OLD_TENSOR, False),
    "first rebuilder": (name("torch._utils._rebuild_tensor") + OLD_VIEW + b"R", False),
    "variable": (
        name("torch.nn.parameter.Parameter")
        + b")\x81"
        + group(OLD_TENSOR, None, None, True, False)
        + b"b",
        True,
    ),
    "parameter call": (call("torch.nn.parameter.Parameter", OLD_TENSOR, True), True),
    "xla": (
        call(
            "torch._utils._rebuild_device_tensor_from_numpy",
            literal(np.array([1, 2], np.float64)),
            name("torch.float32"),
            "xla:0",
            False,
        ),
        False,
    ),
}


@either_kind
@pytest.mark.parametrize("form", OLD_FORMS)
def test_the_forms_of_other_versions_and_backends(form, tensors):
    body, is_parameter = OLD_FORMS[form]
    first, second = ivalue.load(archive_of(body + b"q\x00h\x00\x86", floats(1, 2)), tensors=tensors)
    assert first is second and first.tolist() == [1, 2] and first.dtype.itemsize == 4
    assert ivalue.tensor_info(first).is_parameter == is_parameter


def test_the_dialect_of_cpp_keeps_its_types():
    value = {"ints": [1, 2], "empty": []}
    data = torch._C._pickle_save(
        (value | {"empty": [3]}, [torch.ones(2)], [0.5], [True], 2**40, 1j)
    )
    found = ivalue.load(data, typed=True)
    assert str(found.type) == (
        "Tuple[Dict[str, List[int]], List[Tensor], List[float], List[bool], int, complex]"
    )
    assert found.to_python()[2:] == ([0.5], [True], 2**40, 1j)
    tagged = archive_of(call("torch.jit._pickle.restore_type_tag", [], "List[Optional[str]]"))
    assert str(ivalue.load(tagged, typed=True).type) == "List[Optional[str]]"


def test_the_tensors_that_only_cpp_reads_back():
    original = records()
    wanted = [
        original["coo"],
        original["csr"],
        original["channels"],
        torch.ones(2, dtype=torch.uint16),
    ]
    assert ivalue.diff(ivalue.load(torch._C._pickle_save(wanted)), wanted) == []


def test_a_type_tag_that_lies_is_refused():
    data = archive_of(call("torch.jit._pickle.build_intlist", ["one"]))
    with pytest.raises(ivalue.FormatError, match=r"recorded as 'List\[int\]'"):
        ivalue.load(data, typed=True)


def test_placement_is_that_of_torch_load():
    data = archive_of(tensor(2, 1, (1,), (1,), location="cuda:1"), floats(1, 2))
    assert ivalue.load(data, tensors="torch").device.type == "cpu"
    assert ivalue.tensor_info(ivalue.load(data)).device == ivalue.Device("cuda:1")
    assert ivalue.load(data, tensors="torch", device="meta").is_meta
    for place in "cpu", torch.device("cpu"), {"cuda:1": "cpu"}, lambda kept, _: kept, "meta":
        ours, theirs = ivalue.torch_load(data, place), torch.load(io.BytesIO(data), place)
        assert (ours.device, ours.storage_offset()) == (theirs.device, theirs.storage_offset())
    assert ivalue.tensor_info(ivalue.torch_load(data, "cpu")).device.type == "cpu"
    if torch.cuda.device_count() < 2:
        with pytest.raises(ivalue.UsageError, match="map_location"):
            ivalue.torch_load(data)
    with pytest.raises(ivalue.UsageError, match='tensors="torch"'):
        ivalue.load(data, device="cuda")


def test_torch_load_refuses_foreign_objects_unless_allowed():
    data = saved(torch.nn.Linear(2, 2))
    with pytest.raises(pickle.UnpicklingError, match=r"torch.nn.modules.linear.Linear"):
        ivalue.torch_load(data, weights_only=False)
    assert isinstance(ivalue.torch_load(data, allow_foreign=True).weight, torch.nn.Parameter)


@either_format
def test_training_resumes_as_from_torch_load(legacy):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()

    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
    model = torch.nn.Sequential(*layers)
    step(model, optimizer := torch.optim.Adam(model.parameters()))
    data = saved([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], legacy=legacy)
    results = []
    for load in torch.load, ivalue.torch_load:
        with warnings.catch_warnings(action="ignore"):
            weights, moments, random_state = load(io.BytesIO(data))
        assert weights._metadata["1"] == {"version": 2}
        resumed = copy.deepcopy(model)
        resumed.load_state_dict(weights)
        (optimizer := torch.optim.Adam(resumed.parameters())).load_state_dict(moments)
        torch.set_rng_state(random_state)
        step(resumed, optimizer)
        results.append(resumed.state_dict())
    assert ivalue.diff(*results) == [] != ivalue.diff(results[0], model.state_dict())
