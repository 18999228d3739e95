import numpy as np
import pytest

import ivalue
from ivalue.operators.kernel_table import find_kernel

aten = ivalue.ops.aten


def floats(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def test_nothing_is_derived_for_what_has_no_functional_kernel():
    for name in ("aten::no_such_", "aten::add_.no_such", "aten::set_", "aten::hash_tensor.out"):
        assert find_kernel(name) is None


def test_an_in_place_form_writes_through_a_view_and_returns_it():
    x = floats(2, 3)
    column = x[:, 1]
    assert aten.mul_(column, 10) is column
    assert aten.cumsum_(column, 0) is column
    assert x.tolist() == [[0, 10, 2], [3, 50, 5]]


def test_a_wider_result_of_the_same_kind_is_rounded_into_place():
    x = floats(2)
    aten.add_(x, np.float64([0.5, 0.25]))
    assert (x.dtype, x.tolist()) == (np.float32, [0.5, 1.25])
    assert aten.gt_(x, 1).tolist() == [0.0, 1.0]


@pytest.mark.parametrize(
    ("make", "call", "message"),
    [
        (lambda: np.arange(3), lambda x: aten.div_(x, 2), "dtype float32 into int64"),
        (lambda: np.arange(3), lambda x: aten.clamp_(x, 1, 1.5), "dtype float32 into int64"),
        (lambda: floats(3), lambda x: aten.add_(x, floats(2, 3)), r"shape \[2, 3\] into \[3\]"),
        (lambda: floats(4), lambda x: aten.add_(x[1:], x[:-1]), "overlaps"),
        (lambda: floats(2, 2), lambda x: aten.copy_(x, x.T), "overlaps"),
        (lambda: floats(4), lambda x: aten.neg.out(x[1:], out=x[:-1]), "overlaps"),
        (lambda: floats(3), lambda x: aten.add_(aten.expand(x, [2, 3]), 1), "expanded"),
        (lambda: floats(3), lambda x: aten.zero_(np.broadcast_to(x, 3)), "read-only"),
        (lambda: floats(3), lambda x: aten.add.out(floats(4), 1, out=x), "cannot be resized"),
        (lambda: floats(3), lambda x: aten.sort.values(-x, values=x, indices=x), "dtype int64"),
    ],
)
def test_a_refused_write_changes_nothing(make, call, message):
    x = make()
    with pytest.raises(ivalue.OperatorError, match=message):
        call(x)
    assert x.tolist() == make().tolist()


def test_an_empty_out_grows_and_chooses_the_dtype_of_a_sum():
    out = np.empty(0, np.float64)
    assert aten.sum.IntList_out(floats(2, 3), [0], out=out) is out
    assert out.tolist() == [3, 5, 7]


@pytest.mark.parametrize("view", [np.copy, np.asfortranarray, lambda x: x[::2, 1:], np.transpose])
def test_in_place_views_change_the_array_object_itself(view):
    x = view(floats(4, 3))
    expected = x.T[None].copy()
    assert aten.unsqueeze_(aten.t_(x), 0) is x
    assert x.tolist() == expected.tolist()
    assert aten.squeeze_(x, 0).shape == expected.shape[1:]


def test_an_expanded_tensor_can_be_filled():
    x = np.ones((2, 1), np.float32)
    expanded = aten.expand(x, [3, 2, 4])
    assert aten.fill_(expanded, 7) is expanded
    assert x.tolist() == [[7], [7]]
    assert not aten.zero_(expanded).any()
