"""Files that users really save meet no default limit, and get torch's answer."""

import io
import pickle
import zipfile
from collections import defaultdict, deque

import numpy as np
import pytest
import torch

import ivalue
from ivalue.formats.audit.auditor import Auditor
from ivalue.formats.checkpoint import read_source
from ivalue.formats.reading import Reading
from ivalue.storage.source import source_at_path
from tests.files.making import members_of, saved, zipped


def rezipped(value):
    return zipped(members_of(saved(value)), zipfile.ZIP_DEFLATED)


def boxed(item):
    box = np.empty(1, object)
    box[0] = item
    return box


@pytest.mark.parametrize("wrap", [lambda x: defaultdict(dict, a=x), lambda x: deque([x]), boxed])
def test_wide_containers_are_not_deep(wrap):
    value = defaultdict(dict, {n: wrap(wrap(wrap(n))) for n in range(1500)})
    assert ivalue.diff(ivalue.load(saved(value)), value) == []


def test_a_wide_tree_whose_nodes_know_their_parents_loads():
    root = defaultdict(dict)
    root.update({n: defaultdict(dict, parent=root) for n in range(2500)})
    loaded = ivalue.load(saved(root))
    assert len(loaded) == 2500
    assert loaded[2499]["parent"] is loaded


@pytest.mark.parametrize("order", ["down", "up", "shuffled"])
def test_a_long_chain_is_refused_in_whatever_order_it_is_linked(order):
    def get(index):
        return b"j" + index.to_bytes(4, "little")

    links = list(range(1, 1200))[:: -1 if order == "up" else 1]
    if order == "shuffled":
        np.random.default_rng(0).shuffle(links)
    made = b"\x80\x04ccollections\ndeque\n\x94(" + b"h\0)R\x94" * 1200 + b"l"
    data = made + b"".join(get(n) + get(n + 1) + b"a0" for n in links) + b"."
    with pytest.raises(ivalue.LimitError):
        ivalue.load(data)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((2048, 1024), "f4"),
        lambda: np.ones((2048, 1024), "f4"),
        lambda: [np.zeros(2000) for _ in range(500)],
        lambda: [0.0] * 300_000,
        lambda: [None, 0, False] * 300_000,
        lambda: " " * 3_000_000,
    ],
)
def test_a_checkpoint_that_compresses_well_loads_when_zipped_again(make):
    np.testing.assert_array_equal(ivalue.load(rezipped(value := make())), value)


def test_a_compressed_pickle_of_many_objects_is_still_refused():
    members = members_of(saved(None)) | {"archive/data.pkl": b"\x80\x02(" + b"]" * 10**6 + b"l."}
    with pytest.raises(ivalue.LimitError, match="parsed_inflation"):
        ivalue.load(zipped(members, zipfile.ZIP_DEFLATED))


def jagged_tensors():
    values, offsets = torch.rand(6, 2), torch.tensor([0, 2, 6])
    from_jagged = torch.nested.nested_tensor_from_jagged
    plain = torch.nested.nested_tensor(
        [torch.ones(2), torch.rand(3)], layout=torch.jagged, requires_grad=True
    )
    with_holes = from_jagged(values, offsets, torch.tensor([1, 3]))
    return [plain, with_holes, from_jagged(values, offsets).transpose(1, 2)]


def test_jagged_tensors_load_as_torch_has_them():
    wanted = jagged_tensors()
    for got, expected in zip(ivalue.torch_load(saved(wanted)), wanted, strict=True):
        assert (got.layout, got.requires_grad) == (torch.jagged, expected.requires_grad)
        assert got.is_leaf
        torch.testing.assert_close(got.unbind(), expected.unbind())


def test_without_torch_a_jagged_tensor_is_a_nested_one_with_the_same_rows():
    data = saved(wanted := jagged_tensors())
    for found in ivalue.load(data), ivalue.open(data).value:
        assert ivalue.tensor_info(found[0]).requires_grad
        for got, expected in zip(found, wanted, strict=True):
            assert [row.tolist() for row in got.unbind()] == [r.tolist() for r in expected.unbind()]
    ivalue.save(found[1], file := io.BytesIO())
    torch.testing.assert_close(ivalue.torch_load(file.getvalue()).unbind(), wanted[1].unbind())


def test_a_jagged_tensor_that_reaches_past_its_values_is_refused():
    tensor = torch.nested.nested_tensor_from_jagged(torch.rand(6), torch.tensor([0, 2, 7]))
    for load in ivalue.load, ivalue.torch_load:
        with pytest.raises(ivalue.FormatError, match="reach outside"):
            load(saved(tensor))


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn, torch.uint16])
def test_the_safe_mode_verdict_is_torchs(tmp_path, suffix, legacy, dtype):
    path = tmp_path / f"file{suffix}"
    path.write_bytes(saved(torch.ones(2).to(dtype), legacy=legacy))
    with source_at_path(str(path)) as source:
        read_source(source, Reading(audit=(audit := Auditor(safe_mode=True))))
    try:
        torch.load(path, weights_only=True)
    except Exception:
        assert audit.safe_mode_refusal is not None
    else:
        assert audit.safe_mode_refusal is None


@pytest.mark.parametrize("protocol", range(6))
def test_operands_may_lie_across_the_windows_of_a_pickle(protocol):
    sizes = [*range(0, 300, 7), 8100, 8192, 70_000, (1 << 20) + 1]
    value = [["é" * size, b"\n" * size, size / 3, 2**70 + size] * 3 for size in sizes]
    assert ivalue.load(pickle.dumps(value, protocol)) == value
