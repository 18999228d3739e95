import numpy as np
import pytest
import torch

import ivalue
from ivalue import IValue, ops, parse_schema

POOL = parse_schema("demo::pool(Tensor(a!) x, int[2] k, *, float eps=1e-5) -> Tensor(a!)")
X = np.ones(3, np.float32)


def payloads(values):
    return [value.payload for value in values]


def test_defaults_are_filled_in_and_numbers_repeat():
    x, k, eps = POOL.bind(X, 3)
    assert x.to_tensor() is X
    assert (k.to_int_list(), eps.to_double()) == ([3, 3], 1e-5)
    assert payloads(POOL.bind(k=(1, 2), eps=1, x=X)[1:]) == [[1, 2], 1.0]


def test_each_call_gets_its_own_default():
    schema = parse_schema('a::f(int[] k=[1], Device d="cpu", (int, int) p=[1, 2]) -> ()')
    schema.bind()[0].to_list().append(2)
    assert payloads(schema.bind()) == [[1], ivalue.Device("cpu"), (1, 2)]


def test_arguments_may_be_ivalues_and_be_called_self():
    schema = parse_schema("a::f(int self, Any what, ...) -> ()")
    opaque = IValue.opaque(object())
    bound = schema.bind(IValue(1), opaque, "more", 2.5)
    assert [str(value.type) for value in bound] == ["int", "PyObject", "str", "float"]
    assert payloads(schema.bind(self=1, what=2)) == [1, 2]


@pytest.mark.parametrize(
    ("args", "kwargs", "problem"),
    [
        ((X,), {}, "the argument 'k' is missing"),
        ((X, 1, 0.5), {}, "expected at most 2 positional argument(s), got 3"),
        ((X, 1), {"k": 2}, "the argument 'k' is given by position and by name"),
        ((X, 1), {"epsilon": 2}, "there is no argument 'epsilon'"),
        ((X, [1, 2.5]), {}, "expected int, got float 2.5 at k[1]"),
        ((1.0, 1), {}, "expected Tensor, got float 1.0 at x"),
    ],
)
def test_a_mismatch_says_what_and_where(args, kwargs, problem):
    with pytest.raises(ivalue.BindError) as caught:
        POOL.bind(*args, **kwargs)
    assert str(caught.value) == f"{problem}\n  in {POOL}"


def test_the_path_leads_inside_the_argument():
    schema = parse_schema("demo::resize(Tensor x, Dict(str, int[]) sizes) -> Tensor")
    with pytest.raises(
        TypeError, match=r"expected int, got str '3' at sizes\['crop'\]\[1\]"
    ) as caught:
        schema.bind(X, {"crop": [1, "3"]})
    assert caught.value.path == ("sizes", "crop", 1)


def test_foreach_add():
    schema = ops.aten._foreach_add_.Tensor.schema
    tensors, other, alpha = schema.bind([], None)
    assert tensors.is_tensor_list() and other.is_undefined_tensor() and alpha.to_int() == 1
    assert [argument.is_mutable for argument in schema.arguments] == [True, False, False]
    with pytest.raises(ivalue.BindError, match="at other"):
        schema.bind([], 1.0)
    number = IValue(1.0, schema.arguments[1].type, numbers_as_tensors=True)
    target = torch.zeros(2)
    for _ in range(3):
        ops.aten._foreach_add_.Tensor([target], number)
    assert target.tolist() == [3, 3]


@pytest.mark.parametrize("tensor", [np.ones(2, np.int8), torch.ones(2, dtype=torch.int8)])
def test_numbers_are_tensors_only_where_the_operator_allows(tensor):
    bound = ops.aten.add.Tensor.schema.bind(tensor, 2.5)
    assert bound[1].is_tensor()
    for other in 2.5, bound[1], bound[1].to_tensor():
        for _ in range(3):
            ops.aten.add.Tensor(tensor, tensor)
            assert "float32" in str(ops.aten.add.Tensor(tensor, other).dtype)
    with pytest.raises(ivalue.BindError, match="expected Tensor, got int 2 at other"):
        ops.aten.maximum.default(tensor, 2)


def test_a_failed_resolution_lists_the_overloads_tried():
    with pytest.raises(ivalue.BindError) as caught:
        ops.aten.relu("x")
    assert str(caught.value).splitlines() == [
        "no overload of aten::relu takes (str 'x'):",
        "  expected Tensor, got str 'x' at self",
        "    in aten::relu(Tensor self) -> Tensor",
        "  the argument 'out' is missing",
        "    in aten::relu.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)",
    ]
