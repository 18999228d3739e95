"""Boxes, objects and cells in `pickle`: trimmed, out of band, and readable without torch."""

import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch

import ivalue
from ivalue import Cell, Foreign, IValue, Object
from tests.processes import run_without_torch
from tests.wire.samples import Stack, assert_same, samples
from tests.wire.test_tensors import special_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HOLDERS = {
    "box": (IValue, IValue.to_python),
    "object": (lambda items: Object("__torch__.A", {"items": items}), lambda made: made.items),
    "foreign": (lambda items: Foreign("a.B", state=items), lambda made: made.state),
    "cell": (Cell, Cell.take),
    "custom": (Stack, lambda made: made.items),
}
EACH_HOLDER = pytest.mark.parametrize(("hold", "content"), HOLDERS.values(), ids=HOLDERS)


def out_of_band(value):
    """Pickle as Ray does: the buffers come back read-only."""
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return data, [bytes(buffer.raw()) for buffer in buffers]


@pytest.mark.parametrize("protocol", [4, 5])
def test_every_sort_of_value_pickles_in_a_box(protocol):
    values = samples()
    del values["dtypes"]  # the other byte order comes back as this machine's
    assert_same(pickle.loads(pickle.dumps(IValue.opaque(values), protocol)).payload, values)


@EACH_HOLDER
def test_views_are_trimmed_and_out_of_band(hold, content):
    matrix = torch.arange(1_000_000.0).reshape(1000, 1000)
    bits = torch.ones(100, dtype=torch.bfloat16)
    data, buffers = out_of_band(hold([matrix[1], matrix[1, 500:], matrix.numpy()[3:, 0], bits]))
    assert len(data) < 1500
    assert list(map(len, buffers)) == [4000, 3988, 200]
    row, tail, column, arrived_bits = content(pickle.loads(data, buffers=buffers))
    assert torch.equal(row, matrix[1]) and torch.equal(arrived_bits, bits)
    assert np.array_equal(column, matrix[3:, 0])
    row[500] = -1
    assert tail[0] == -1 and IValue(row).is_alias_of(IValue(tail))
    assert np.frombuffer(buffers[0], np.float32)[500] == 1500


@EACH_HOLDER
def test_copies_are_still_copies(hold, content):
    items = [np.ones(2)]
    assert content(copy.copy(hold(items))) is items
    assert not np.shares_memory(content(copy.deepcopy(hold(items)))[0], items[0])


@pytest.mark.parametrize("name", special_tensors())
def test_torch_tensors_of_every_sort(name):
    tensor = special_tensors()[name]
    assert repr(pickle.loads(pickle.dumps(IValue(tensor))).payload) == repr(tensor)


def test_only_state_is_copied_out_of_a_read_only_buffer():
    frozen = np.ones(2)
    frozen.flags.writeable = False
    data, buffers = out_of_band([IValue(np.ones(2)), Stack([np.ones(2), frozen])])
    box, stack = pickle.loads(data, buffers=buffers)
    arrays = box.payload, *stack.items
    assert [array.flags.writeable for array in arrays] == [False, True, False]
    assert np.shares_memory(box.payload, np.frombuffer(buffers[0]))


def test_arrays_that_overlap_still_do_beside_ones_that_stand_alone():
    whole, alone = np.arange(100.0), np.arange(9).astype(">i4")
    sent = [whole[:10], np.ones(2), whole[5:15], whole[50:52], whole[60:70:3], alone, np.ones(())]
    data, buffers = out_of_band(IValue(sent))
    assert sorted(map(len, buffers)) == [8, 16, 16, 32, 36, 120]
    arrived = pickle.loads(data, buffers=buffers).payload
    assert all(map(np.array_equal, arrived, sent)) and np.shares_memory(arrived[0], arrived[2])


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_arrays_in_band_stay_writable(protocol):
    assert pickle.loads(pickle.dumps(IValue(np.ones(2)), protocol)).payload.flags.writeable


def test_what_several_values_share_stays_one():
    tensor, items = torch.ones(2), [1]
    cell = Cell(tensor)
    values = [IValue(tensor), cell, Cell(alias_of=cell), IValue(items), IValue(items)]
    box, cell, alias, first, second = pickle.loads(pickle.dumps(values))
    assert first.payload is second.payload and cell.aliases(alias)
    assert box.payload is cell.take()


def test_a_pickler_that_stays_alive_does_not_affect_others():
    box, pickler = IValue([np.zeros(1)]), pickle.Pickler(io.BytesIO(), 4)
    pickler.dump(box)
    box.payload[0][0] = 1
    box.payload.append(np.ones(1))
    assert_same(pickle.loads(pickle.dumps(box)), box)


def test_cycles():
    parent = Foreign("a.Parent")
    child = Object("__torch__.Child", {"parent": parent})
    parent.state = {"children": [child]}
    arrived = pickle.loads(pickle.dumps(parent))
    assert arrived.children[0].parent is arrived


def test_a_cell_is_read_under_its_borrow():
    cell, buffers = Cell(np.zeros(2)), []
    data = pickle.dumps(cell, 5, buffer_callback=buffers.append)
    with cell.borrow_mut() as array:
        array += 1
        with pytest.raises(ivalue.BorrowError):
            pickle.dumps(cell)
    assert not pickle.loads(data, buffers=buffers).take().any()


def test_a_receiver_without_torch_gets_arrays(tmp_path):
    tensors = special_tensors()
    small = [torch.float16, torch.device("cpu"), torch.Size([1])]
    (tmp_path / "box").write_bytes(pickle.dumps(IValue.opaque([tensors, small]), 5))
    code = """
import pickle, ivalue
tensors, small = pickle.load(open(sys.argv[1], "rb")).payload
print(tensors["coo"], ivalue.tensor_info(tensors["parameter"]).is_parameter, small)
"""
    printed = run_without_torch(code, tmp_path / "box").stdout
    assert printed == "SparseTensor(float32, [2, 2]) True [torch.float16, Device('cpu'), (1,)]\n"


def test_buffers_hold_no_memoryview():
    """Python 3.11 can crash if it collects such a buffer in a cycle."""
    buffers = []
    pickle.dumps(IValue([np.ones(512), torch.ones(512)]), 5, buffer_callback=buffers.append)
    assert [type(held) for held in gc.get_referents(*buffers)] == [np.ndarray, np.ndarray]
