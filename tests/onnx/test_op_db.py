"""Each rule gives on ONNX Runtime what the operator's kernel does, with fixed and dynamic sizes."""

import os
import zlib

import numpy as np
import pytest

pytest.importorskip("expecttest")

import ivalue
from ivalue.calls.registry import find_schema
from tests.kernels import op_db
from tests.onnx.rule_checks import check, check_call, run_graph
from tests.passes.operator_calls import graph_of

SHARDS = 2


@pytest.mark.parametrize("shard", range(SHARDS))
def test_a_call_is_right_or_refused(shard):
    outcomes = []
    for op in op_db.entries()[shard::SHARDS]:
        lot, kind = divmod(zlib.crc32(op.full_name.encode()), len(op_db.DTYPES) - 1)
        if os.environ.get("IVALUE_ALL_SAMPLES"):
            outcomes += check(op, op_db.DTYPES, 0)
        elif lot % 3:
            outcomes += check(op, ["float32"], 1, [True])
        else:
            outcomes += check(op, [op_db.DTYPES[1 + kind]], 1, [False])
    problems = [it for it in outcomes if it[1]]
    assert not [it for it in problems if not it[1].startswith("refused")][:10]
    assert len(problems) < len(outcomes) * 0.2


FUNCTIONS = "tan atan asin acos sinh cosh asinh acosh atanh erf lgamma digamma erfinv"


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_float64_keeps_its_precision(name):
    import torch

    sizes = np.concatenate([np.geomspace(1e-200, 1e200, 401), np.linspace(0, 7, 701), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]])
    x = x[~(abs(x) > 700)] if name == "tan" else x
    (ours,) = run_graph(*graph_of(find_schema(f"aten::{name}"), [x], False))[1]
    floor = 1e-13 if "gamma" in name else 0
    np.testing.assert_allclose(ours, getattr(torch, name)(torch.from_numpy(x)), 1e-12, floor)


def test_ints_keep_all_their_bits():
    x = np.array([(1 << 62) + 1, -(1 << 55) - 3, 7])
    for name in "fmod.Tensor", "remainder.Tensor", "floor_divide", "maximum", "mul.Tensor":
        check_call(name, x, np.array([1000, 7, -2]))
    for name in "sum", "amax", "amin":
        check_call(name, x)
    check_call("cumsum", x, 0)
    for equation in "ij->i", "i,j->i", "ij,jk->ik", "ii":
        operands = [
            np.full([2] * len(it), 200, np.uint8) for it in equation.split("-")[0].split(",")
        ]
        check_call("einsum", equation, operands)
    check_call("prod", np.array([(1 << 31) + 1, (1 << 30) + 1]))
    check_call("pow.Tensor_Scalar", np.array([3, -7]), 21)


def test_nan_and_infinity_go_where_they_do_in_torch():
    x = np.array([[1, np.nan, 3, -np.inf], [np.inf, 0, -2, 5], [2, 2, np.nan, np.nan]], np.float32)
    for name in "amax", "amin", "argmax", "argmin", "sort", "max.dim", "cummax":
        check_call(name, x, [1] if name in ("amax", "amin") else 1)
    check_call("topk", x, 2)
    for name in "relu", "sign", "sigmoid", "tanh", "hardtanh":
        check_call(name, x)
    check_call("clamp_min", x, 0)
    check_call("maximum", x, x[::-1].copy())


def test_repeated_indices_all_add():
    rows = np.arange(40000) % 3
    values = np.ones((40000, 2), np.float32)
    check_call("index_put", np.zeros((3, 4, 2), np.float32), [rows, rows - 2], values, True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("view_as_complex", "float16"), ("unbind.int", "uint8"), ("nonzero_numpy", "bfloat16")],
)
def test_a_dtype_that_the_runtime_lacks_is_refused(name, dtype):
    with pytest.raises(AssertionError, match="refused"):
        check_call(name, np.ones((3, 2), ivalue.DType[dtype].numpy))


def test_a_tie_between_reflected_points_goes_where_it_does_in_torch():
    image = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    grid = np.stack(np.meshgrid(*[np.arange(-3, 3, 0.25, dtype=np.float32)] * 2), -1)[None]
    for padding in range(3):
        check_call("grid_sampler", image, grid, 1, padding, False)


def test_rare_arguments():
    check_call("histc", np.zeros((5, 0), np.float32))
    check_call("mean", np.ones(3, ivalue.DType.bfloat16.numpy))
    check_call("unique_consecutive", np.array([1, 1, 2]), False, False, 0)
