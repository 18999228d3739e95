"""Compiled calls must do just what the general way does, whatever came before them."""

import itertools
import random

import numpy as np
import pytest
import torch

import ivalue
from ivalue.calls.registry import schemas_of
from ivalue.operators.schemas import choose_overload

TYPES = [
    *("Tensor", "Tensor?", "Tensor[]", "Tensor?[]", "int", "int?", "int[2]", "SymInt[2]?", "int[]"),
    *("float", "float[2]", "bool", "bool[]", "Scalar", "Scalar[]", "str", "Device?", "ScalarType"),
    *("Any", "(int, int)", "Dict(str, int)", "Union(int[], str)", "complex", "int[][]"),
]
ARRAYS = [np.ones(1, np.int64), np.ones(2, np.float32), np.array(["text"]), np.array(1.5)]
# The values of one group have the same shape of call, or nearly.
GROUPS = [
    [None],
    [True, False],
    [0, 1, 2, 2**53 + 1, 2**63, -(2**63), 2**64],
    [1.0, 1.5],
    [1j],
    ["cpu", "text"],
    [np.int64(3), np.float32(1), np.float32(1.5)],
    [torch.float32, ivalue.DType.int8, torch.device("cpu"), ivalue.Device("cpu")],
    ARRAYS,
    [torch.ones(1), torch.ones(2), torch.ones(2, dtype=torch.int64)],
    [[1, 2], [1], [], [1, 2.5], [1, 2**63], [1, None], [1, True], [1.5, 1], [True], [[1]]],
    [(1, 2), (1,), (), (1, "a"), (1.5, 2.5), torch.Size([1, 2])],
    [ARRAYS[:1], ARRAYS[:2], ARRAYS[:3], [ARRAYS[0], None], [None, ARRAYS[0]], [None], []],
    [{"a": 1}, {"a": "b"}, {}],
    [*map(ivalue.IValue, [*ARRAYS, torch.ones(1), None, 1, ivalue.UNDEFINED])],
    [ivalue.IValue(1), ivalue.IValue("a"), ivalue.IValue([1, 2]), ivalue.UNDEFINED, object()],
]
_numbers = itertools.count()


def recorder(declarations):
    """Register overloads that only record how they were called."""
    name, seen = f"op{next(_numbers)}", []
    for at, declaration in enumerate(declarations):
        ivalue.operator(f"compiled::{name}.o{at}({declaration}) -> ()")(
            lambda *values, at=at: seen.append((f"o{at}", list(values)))
        )
    return getattr(ivalue.ops.compiled, name), schemas_of(f"compiled::{name}"), seen


def assert_as_general(operator, schemas, seen, args, kwargs):
    try:
        schema, values = choose_overload(schemas, args, kwargs)
    except ivalue.BindError:
        with pytest.raises(ivalue.BindError):
            operator(*args, **kwargs)
    else:
        operator(*args, **kwargs)
        assert repr(seen.pop()) == repr((schema.overload_name, values)), (schemas, args, kwargs)


def declarations():
    chooser = random.Random(0)
    return [[each] for each in TYPES] + [chooser.sample(TYPES, 3) for _ in range(30)]


@pytest.mark.parametrize("types", declarations(), ids=" | ".join)
def test_one_argument(types):
    recorded = recorder([f"{each} x" for each in types])
    for group in GROUPS:
        for first in group[:4]:
            for value in first, first, *group:
                assert_as_general(*recorded, (value,), {})


def test_positions_keywords_and_defaults():
    recorded = recorder(["int a, float from=1., *, int[] c=[1]", "str a, int a2, *, bool d"])
    names = [(), ("a",), ("from",), ("c",), ("a", "from"), ("d",), ("a2", "d"), ("other",)]
    values = {"a": 1, "from": 2.0, "c": [3], "d": True, "a2": 4, "other": 5}
    calls = list(itertools.product([(), (1,), (1, 2), ("a",), ("a", 2), (1, 2, 3)], names))
    for first, second in itertools.product(calls[::5], calls):
        for args, keywords in first, second:
            assert_as_general(*recorded, args, {name: values[name] for name in keywords})


@pytest.mark.parametrize("count", [30, 31, 200])
def test_many_arguments(count):
    recorded = recorder(
        [", ".join(f"{'int[]' if at % 2 else 'float'} a{at}" for at in range(count))]
    )
    for _ in range(3):
        assert_as_general(*recorded, tuple([1] if at % 2 else 1 for at in range(count)), {})


@pytest.mark.parametrize("name", ["add", "sub", "rsub", "div", "maximum", "lt", "mul"])
def test_elementwise_calls_stay_right_for_other_shapes_and_dtypes(name):
    ours, theirs = getattr(ivalue.ops.aten, name), getattr(torch.ops.aten, name)
    first = np.array([1, 2], np.float32)
    others = [first, first, first[::-1] * 3, np.array([[3], [0]], np.float32), first[0, ...]]
    others += [first.astype(np.int64), np.array(2.0)]
    for pair in [(first, first)] * 3 + list(itertools.product(others, others)):
        got, expected = ours(*pair), theirs(*map(torch.tensor, pair))
        assert type(got) is np.ndarray
        torch.testing.assert_close(torch.tensor(got), expected, equal_nan=True)
    with pytest.raises(ivalue.OperatorError):
        ours(first, np.ones(3, np.float32))


def test_a_repeated_call_is_compiled_and_gets_fresh_defaults():
    operator, _, seen = recorder(["int a, int[] b=[1]"])
    general = operator.__call__
    for _ in range(4):
        operator(1)
        assert seen[-1] == ("o0", [1, [1]])
        seen[-1][1][1].append(2)
    assert operator.__call__ is not general


@pytest.mark.parametrize("name", ["add", "sub", "div", "lt", "maximum", "bitwise_and"])
def test_a_call_that_came_down_to_a_ufunc_still_promotes(name):
    ours, theirs = getattr(ivalue.ops.aten, name), getattr(torch.ops.aten, name)
    usual = torch.ones(3, dtype=torch.int64 if name == "bitwise_and" else torch.float32)
    for _ in range(40):
        ours(usual.numpy(), usual.numpy())
    narrow = torch.tensor([1, 2, 3], dtype=torch.int16)
    for pair in (usual, usual), (usual[0], usual[1]), (usual, narrow), (narrow.int(), narrow):
        found = ours(*[tensor.numpy() for tensor in pair])
        assert type(found) is np.ndarray
        torch.testing.assert_close(torch.from_numpy(found), theirs(*pair))
