"""Numbers that an archive holds as something else: as tensors, or as integers."""

import numpy as np
import pytest
import torch

import ivalue
from tests.script.oracle import BACK_ENDS, archive_of, assert_same, check, converted, torch_load

INPUTS = [
    torch.tensor(values).to(dtype)
    for values in (3, [3, 200])
    for dtype in (torch.uint8, torch.int32, torch.int64, torch.half, torch.float32, torch.float64)
]
DOUBLE = torch.tensor(2.5, dtype=torch.float64)


def as_in_both(x):
    arithmetic = x + 2.5, 2 + x, x - 1, 2.5 - x, x * 300, x / 255.0, 2.5 / x, x * 0.5, x / 2
    options = torch.add(x, 2, alpha=3), x.clone().mul_(2), torch.true_divide(x, 2.5)
    real_tensors = DOUBLE * x, torch.maximum(x, DOUBLE), x * torch.tensor(2.5, dtype=torch.float64)
    return *arithmetic, *options, *real_tensors, x.clone().float() * 1j, x % 2.5, x**2


def as_in_eager(x):
    return x // 2.5, x // 2, torch.div(x, 2.5, rounding_mode="trunc")


@pytest.mark.parametrize("tensors", BACK_ENDS)
@pytest.mark.parametrize("function", [as_in_both, as_in_eager])
def test_a_traced_number_is_a_number_again(function, tensors):
    data = archive_of(function, torch.ones(2))
    ours, theirs = ivalue.load(data, tensors=tensors), torch_load(data)
    for x in INPUTS:
        for _ in range(3):
            result = ours(converted(x, tensors))
            assert_same(result, function(x), tensors, 1e-3)
        if function is as_in_both:
            assert_same(result, theirs(x), tensors, 1e-3)


def test_a_number_keeps_its_value_where_an_equal_constant_is_written():
    count = torch.tensor(5)

    def counting(x):
        return x * 4 + 6, count.add_(1)

    module = ivalue.load(archive_of(counting, torch.ones(1)))
    assert [module(np.ones(1, "float32"))[0].item() for _ in range(3)] == [10, 10, 10]


def _half(limit: float) -> float:
    return limit / 2


class LargeFloats(torch.nn.Module):
    ceiling: torch.jit.Final[float]

    def __init__(self):
        super().__init__()
        self.ceiling, self.last = 1e12, 0.0

    def forward(self, x: torch.Tensor, flag: bool, default: float = 1e10):
        least = 1e10
        for item in x.nan_to_num(1.5):
            least = min(least, float(item))
        self.last = 1e11
        either = 1e13 if flag else 0.5
        floats = [least, either, default, self.last, _half(1e10), 1e16]
        return x.nan_to_num(1e10, neginf=-1e15), floats, {"a": 1e10, "b": 0.5}, 1e14, 10000000000


@pytest.mark.parametrize("flag", [False, True])
def test_large_floats_that_torch_prints_as_integers(flag):
    x, module = torch.tensor([torch.nan, 2.5]), ivalue.load(archive_of(LargeFloats()))
    result, expected = module(x.numpy(), flag), LargeFloats()(x, flag)
    assert_same(result[0], expected[0], "numpy")
    assert repr((result[1:], module.ceiling)) == repr((expected[1:], 1e12))


def test_large_integers_stay_integers():
    def scaled(x):
        return x * 10000000000, [10000000000, 1]

    check(archive_of(scaled), [torch.tensor([3])])
