"""The casts between float16 and float32 give NumPy's bits."""

import numpy as np
import pytest

import ivalue
from ivalue.kernels.support import half_precision

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(half_precision, "_is_x86", lambda: True)


def check(x, dtype):
    with np.errstate(all="ignore"):
        found, expected = half_precision.astype(x, np.dtype(dtype)), x.astype(dtype)
    assert (found.dtype, found.strides) == (expected.dtype, expected.strides)
    assert found.tobytes() == expected.tobytes()


def test_every_half_widens():
    for x in HALVES, HALVES.reshape(128, 512).T, HALVES[::2]:
        check(x, np.float32)


def test_floats_round_to_even_on_both_sides_of_every_tie():
    exact = HALVES[:0x7C00].astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (0, np.inf)]
    sizes = np.concatenate([exact, ties, *near, np.float32([1e-45, 1e-30, 65519.996])])
    check(np.stack([sizes, -sizes], 1).T, np.float16)


@pytest.mark.parametrize("special", [65520, -1e30, np.inf, np.nan])
def test_floats_that_no_finite_half_holds(special):
    x = np.linspace(-3, 3, 100_000, dtype=np.float32)
    x[77_777] = special
    check(x, np.float16)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_few_and_many_halves_give_one_result(name):
    operator = getattr(ivalue.ops.aten, name)
    a, b = HALVES, np.random.default_rng(0).permutation(HALVES)
    pieces = list(map(operator, np.split(a, 64), np.split(b, 64)))
    np.testing.assert_array_equal(np.concatenate(pieces), operator(a, b), strict=True)
