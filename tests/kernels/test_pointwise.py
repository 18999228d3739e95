"""What op_db's samples leave out: mixed dtypes, numbers, and values at the edges."""

import itertools
import math

import numpy as np
import pytest

import ivalue
from ivalue.operators.kernel_table import find_kernel

torch = pytest.importorskip("torch")
from tests.kernels.mirror import mirrored, refusable  # noqa: E402

aten = ivalue.ops.aten
INF, NAN = math.inf, math.nan
EDGES = [-INF, -1e4, -20.5, -3, -1, -0.5, -1e-6, -0.0, 0, 1e-6, 0.5, 1, 1.5, 2.5, 30, 1e4, INF, NAN]
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]
UNARY = """abs acos acosh angle asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfc erfinv
exp exp2 expm1 floor frac i0 isfinite isinf isnan isneginf lgamma log log10 log1p log2 logical_not
logit nan_to_num neg reciprocal round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan
tanh trunc special_entr special_erfcx special_i0e special_i1e special_log_ndtr special_ndtr
special_ndtri"""
BINARY = """add sub mul div floor_divide remainder fmod pow atan2 hypot copysign maximum minimum
fmax fmin logaddexp logaddexp2 xlogy special_xlog1py heaviside nextafter eq lt isclose
logical_xor"""


def operator(name):
    return getattr(torch.ops.aten, name)


@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_one_tensor_at_the_edges(name):
    inputs = [torch.tensor(EDGES, dtype=dtype) for dtype in (torch.float32, torch.float64)]
    with mirrored():
        for x in inputs:
            operator(name)(x)


@pytest.mark.parametrize("name", BINARY.split())
def test_functions_of_two_tensors_at_the_edges(name):
    row, column = torch.tensor(EDGES), torch.tensor(EDGES)[:, None]
    with mirrored():
        operator(name)(column, row)


@pytest.mark.parametrize("name", ["add", "mul", "div", "gt", "pow", "maximum"])
def test_promotion_of_tensors_zero_dimensional_tensors_and_numbers(name):
    tensors = [torch.full(shape, 3).to(dtype) for dtype in DTYPES for shape in ((2,), ())]
    pairs = list(itertools.product(tensors, [*tensors, True, 2, 2.5, 1j]))
    with mirrored():
        for a, b in pairs:
            refusable(getattr(torch, name), a, b)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_round_and_refuse_zero_as_in_torch(dtype):
    x = torch.tensor([0, 1, 7, 127, -1, -7, -128]).to(dtype)
    divisors = [3, -3, 300, 0, x, torch.full_like(x, 2), torch.tensor(-2)]
    with mirrored():
        for other in divisors:
            for function in (torch.add, torch.mul, torch.remainder, torch.fmod, torch.eq):
                refusable(function, x, other)
            for mode in (None, "floor", "trunc"):
                refusable(torch.div, x, other, rounding_mode=mode)
        for exponent in (2, -1, x):
            refusable(torch.pow, x, exponent)
        for bounds in ((2, 5), (5, 2), (0.5, 3), (1, 2.5), (None, 1000), (-1000, None)):
            refusable(torch.clamp, x, *bounds)


def test_casts_between_all_dtypes():
    sources = [torch.tensor([0, 1, 2.75, -3.5, 100]).to(dtype) for dtype in DTYPES]
    with mirrored():
        for source, dtype in itertools.product(sources, DTYPES):
            source.to(dtype)


def test_numbers_that_a_dtype_cannot_hold_are_refused():
    with mirrored():
        for dtype, value in itertools.product(DTYPES, (1, -1, 300, -2.5, 1e5, 1e39, INF, NAN, 1j)):
            refusable(torch.full, (2,), value, dtype=dtype)
            refusable(torch.zeros(2, dtype=dtype).masked_fill, torch.tensor([True, False]), value)


def test_erf_is_accurate_across_blocks_and_saturates():
    x = np.linspace(-6, 6, 200_001, dtype=np.float32)
    exact = np.array([math.erf(value) for value in x.tolist()])
    np.testing.assert_allclose(aten.erf(x), exact, rtol=6e-7)
    assert aten.erf(np.float32([-1e30, -5, 5, INF])).tolist() == [-1, -1, 1, 1]


def test_a_large_transposed_input_is_computed_in_its_own_order():
    x = torch.randn(300, 400).T
    with mirrored():
        x.sigmoid(), x.erf(), x.sigmoid_()


def test_arrays_in_the_other_byte_order_give_the_same_answers():
    x = np.arange(4, dtype=np.float32)
    swapped = x.astype(x.dtype.newbyteorder())
    for function in (aten.exp, aten.sum, lambda y: aten.add(y, x), lambda y: aten.cumsum(y, 0)):
        assert function(swapped).tolist() == function(x).tolist()


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("aten::add.Tensor", (0.1, 1)),
        ("aten::rsub.Scalar", (3, 1)),
        ("aten::mul.Tensor", (np.broadcast_to(0.1, ()),)),
        ("aten::div_.Tensor", (np.float32([3, 7, 9]),)),
        ("aten::pow.Tensor_Scalar", (-0.5,)),
        ("aten::gt.Scalar", (0.5,)),
        ("aten::mul_.Tensor", (np.array([True, False, True]),)),
        ("aten::clamp_", (0.25, 0.5)),
        ("aten::expand", ([2, -1, 3], False)),
        ("aten::sigmoid_", ()),
        ("aten::mean.dim", ([-1], True, None)),
    ],
)
def test_a_shaped_call_gives_the_bits_of_the_plain_kernel(name, others):
    entry, example = find_kernel(name), np.ones((16, 3), np.float32)
    x = np.random.default_rng(0).random(example.shape, np.float32)
    expected = entry.run(x.copy(), *others)
    call = entry.shaped(example, *others)
    result = call.function(*[x if each is example else each for each in call.arguments])
    assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("name", ["aten::cat", "aten::stack"])
def test_a_shaped_join_gives_what_the_plain_kernel_does(name):
    entry, parts = find_kernel(name), list(np.arange(12, dtype=np.float32).reshape(2, 2, 3))
    call, expected = entry.shaped(parts, 0), entry.run(parts, 0)
    result = call.function(*call.arguments)
    assert (result.strides, result.tolist()) == (expected.strides, expected.tolist())


def test_a_zero_dimensional_example_is_not_taken_for_a_constant():
    example = np.zeros(())
    call = find_kernel("aten::mul.Tensor").shaped(np.ones(3, np.float32), example)
    assert call.arguments[1] is example
