"""Layouts, and the promises about what a kernel may read and write."""

import io

import numpy as np
import pytest
from hypothesis import given, strategies as st

import ivalue
from ivalue.tensors.storage import storage_key

torch = pytest.importorskip("torch")
from tests.kernels.mirror import mirrored, refusable  # noqa: E402

aten = ivalue.ops.aten
SIZES = st.integers(-1, 5) | st.sampled_from([2**31, 2**62, -(2**63)])


@given(st.lists(st.tuples(SIZES, SIZES), max_size=3), st.none() | SIZES)
def test_as_strided_stays_inside_its_storage(layout, offset):
    storage = np.arange(1.0, 13.0)
    shape, strides = [size for size, _ in layout], [step for _, step in layout]
    try:
        view = aten.as_strided(storage[2:6], shape, strides, offset)
    except ivalue.OperatorError:
        return
    if view.size:
        assert view[(-1,) * view.ndim] in storage
        assert view[(0,) * view.ndim] == storage[2 if offset is None else offset]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: aten.as_strided(x, [2], [1], 0),
        lambda x: aten.diagonal(x),
        lambda x: aten.expand(x, [1, 3, 3]),
        lambda x: aten.unfold(x.T[:2], 1, 2, 1),
    ],
)
def test_a_view_is_writable_only_if_its_input_is(view):
    x = np.zeros((3, 3))
    assert view(x).flags.writeable
    assert storage_key(view(x)) == storage_key(x)
    x.flags.writeable = False
    assert not view(x).flags.writeable


def test_as_strided_refuses_a_reversed_array():
    with pytest.raises(ivalue.OperatorError, match="reversed array"):
        aten.as_strided(np.arange(6.0)[::-1], [2, 2], [1, 1], 0)


def test_empty_tensors_hold_zeros():
    for _ in range(8):
        np.full(600, 7.0, np.float32)  # leaves a freed block of the right size
        like = np.broadcast_to(np.float32(1), (20, 30))
        made = [aten.empty([600]), aten.empty_like(like), aten.new_empty(like, [600])]
        made += [aten.empty_strided([300], [2]).base, aten.resize_(np.empty(0, "f"), [600])]
        assert not any(array.any() for array in made)


class Growing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.empty(0))

    def forward(self, x):
        if self.total.numel() == 0:
            self.total.resize_(x.shape).zero_()
        return self.total.add_(x).diagonal().clone()


@pytest.mark.parametrize("side", [2, 40])
def test_an_empty_buffer_of_a_model_can_grow(side):
    archive = io.BytesIO()
    torch.jit.save(torch.jit.script(Growing()), archive)
    model = ivalue.load(archive.getvalue())
    for calls in range(1, 6):
        assert model(np.ones((side, side), np.float32)).tolist() == [calls] * side


@pytest.mark.parametrize(
    "change",
    [
        lambda x: aten.resize_(x, [2]),
        lambda x: aten.resize_(x, [20]),
        lambda x: aten.resize_(x[:0], [2]),
        lambda x: aten.set_(x, np.ones(3)),
        lambda x: aten.exp(np.ones(3), out=x),
    ],
)
def test_what_would_move_an_array_is_refused_and_changes_nothing(change):
    x = np.arange(6.0)
    with pytest.raises(ivalue.MissingOperatorError, match="use torch tensors"):
        change(x)
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


def layouts():
    x = torch.arange(120.0).reshape(2, 3, 4, 5)
    last = x.contiguous(memory_format=torch.channels_last)
    return [x, last, last[:, :2], x.transpose(0, 2), x[..., ::2], x[:1].expand(2, 3, 4, 5)]


def test_results_are_views_copies_and_contiguous_where_those_of_torch_are():
    inputs, picks = layouts(), torch.tensor([1, 0])
    formats = (torch.contiguous_format, torch.channels_last, torch.preserve_format)
    with mirrored(checks_layout=True):
        for x in inputs:
            for shape in ((-1,), (x.shape[0], -1), (*x.shape[:2], -1), (-2,)):
                refusable(x.view, shape), refusable(x.reshape, shape)
            for order in formats:
                refusable(x.contiguous, memory_format=order), x.clone(memory_format=order)
                x.to(x.dtype, memory_format=order), x.to(torch.int32, memory_format=order)
            x.flatten(1), x.double(), x.sum(1), x.amax(0), x.max(2), x.cumsum(1), x.sort(1)
            x[:, picks], x[:, picks, :, picks], x.index_select(1, picks), x.flip(1), x.roll(1, 1)
            torch.cat([x, x], 1), torch.stack([x, x], -1), torch.zeros_like(x), x.exp(), x * 2
            x.repeat(1, 2, 1, 1), x.tril(), x.var(1), torch.where(x > 3, x, 0), x.topk(2, 1)


def test_queries_answer_as_torch_does():
    names = "size stride dim numel storage_offset is_contiguous element_size is_floating_point"
    for x in [*layouts(), torch.zeros(3, 4)[1:, None, 2:], torch.zeros(2, 0, 3), torch.tensor(1)]:
        for name in names.split():
            assert getattr(aten, name)(x.numpy()) == getattr(torch.ops.aten, name)(x), name


@pytest.mark.parametrize(
    "name", ["Int", "Float", "Bool", "item", "ScalarImplicit", "IntImplicit", "len"]
)
def test_conversions_to_numbers_answer_and_refuse_as_torch_does(name):
    for data in (2.75, -3, True, [1.5], [1, 2], [], float("nan"), 1e30):
        x, results = torch.tensor(data), []
        for namespace, tensor in ((torch.ops.aten, x), (aten, x.numpy())):
            operator = getattr(namespace, name)
            try:
                results.append(repr(getattr(operator, "Tensor", operator)(tensor)))
            except (RuntimeError, TypeError, ValueError):
                results.append("refused")
        assert results[0] == results[1], data


def test_tensor_takes_its_dtype_from_its_numbers():
    for data, dtype in (([[1, 2]], "int64"), ([0.5], "float32"), (True, "bool"), (2.5, "float32")):
        assert (aten.tensor(data).dtype, aten.tensor(data).tolist()) == (dtype, data)
    with pytest.raises(ivalue.OperatorError):
        aten.tensor([[1], [2, 3]])


def test_other_devices_and_layouts_are_refused():
    with pytest.raises(ivalue.MissingOperatorError, match="cuda"):
        aten.zeros([1], device="cuda")
    with pytest.raises(ivalue.MissingOperatorError, match="sparse_coo"):
        aten.zeros([1], layout=ivalue.Layout.sparse_coo)


@pytest.mark.parametrize("record", [ivalue.UNDEFINED, ivalue.MetaTensor(ivalue.DType.int8, [], [])])
def test_a_tensor_that_is_no_array_is_never_wrapped_in_one(record):
    x = np.ones(1)
    calls = [aten.atleast_2d, aten._to_copy, aten.ravel, aten.clone, aten.exp, aten.zeros_like]
    calls += [lambda y: aten.copy(y, x), lambda y: aten.hstack([y]), lambda y: aten.fliplr(y)]
    calls += [lambda y: aten.vstack([y]), lambda y: aten.resize_as_(y, y), lambda y: aten.add(x, y)]
    for call in calls:
        with pytest.raises(ivalue.OperatorError):
            call(record)
