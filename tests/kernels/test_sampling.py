import numpy as np
import pytest

import ivalue

aten = ivalue.ops.aten
COUNT = 20_000


def filled(value=0.0, dtype=np.float32):
    return np.full(COUNT, value, dtype)


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda: aten.rand([COUNT]), 1 / 2, 1 / 12),
        (lambda: aten.randn_like(filled()), 0, 1),
        (lambda: aten.randint(2, 8, [COUNT]), 4.5, 35 / 12),
        (lambda: aten.randint_like(filled(), 4), 1.5, 15 / 12),
        (lambda: aten.normal(filled(3), 2.0), 3, 4),
        (lambda: aten.normal_(filled(), -1, 0.5), -1, 1 / 4),
        (lambda: aten.uniform_(filled(), 2, 8), 5, 3),
        (lambda: aten.random_(filled(0, np.uint8)), 127.5, 65535 / 12),
        (lambda: aten.bernoulli(filled(0.25)), 1 / 4, 3 / 16),
        (lambda: aten.bernoulli_(filled(), 0.75), 3 / 4, 3 / 16),
        (lambda: aten.exponential_(filled(), 4), 1 / 4, 1 / 16),
        (lambda: aten.geometric_(filled(), 0.5), 2, 2),
        (lambda: aten.log(aten.log_normal_(filled(), 1, 2)), 1, 4),
        (lambda: aten.atan(aten.cauchy_(filled())), 0, np.pi**2 / 12),
        (lambda: aten.poisson(filled(3)), 3, 3),
        (lambda: aten.binomial(filled(8), filled(0.5)), 4, 2),
        (lambda: aten._standard_gamma(filled(2)), 2, 2),
        (lambda: aten.multinomial(np.float32([1, 0, 3]), COUNT, True), 1.5, 3 / 4),
        (lambda: aten.multinomial(np.tile([1.0, 0, 3], (COUNT, 1)), 1), 1.5, 3 / 4),
        (lambda: aten.multinomial(np.tile([1.0, 0, 3], (COUNT, 1)), 2)[:, 1], 0.5, 3 / 4),
    ],
)
def test_draws_have_the_moments_of_their_distribution_and_follow_the_seed(draw, mean, variance):
    ivalue.manual_seed(1)
    values, later = draw().astype(np.float64), draw()
    assert values.mean() == pytest.approx(mean, abs=5 * (variance / COUNT) ** 0.5)
    assert values.var() == pytest.approx(variance, rel=0.1)
    ivalue.manual_seed(1)
    assert (draw() == values).all()
    assert (later != values).any()


@pytest.mark.parametrize("dtype", [ivalue.DType.float16, ivalue.DType.bfloat16])
def test_narrow_uniform_numbers_stay_below_one(dtype):
    assert aten.rand([COUNT], dtype=dtype).astype(np.float32).max() < 1


def test_randperm_permutes():
    assert sorted(aten.randperm(50).tolist()) == list(range(50))


def test_a_generator_has_a_stream_of_its_own():
    source = aten.Generator(seed=5)
    first = aten.randn([4], generator=source)
    aten.randn([4])
    assert aten.initial_seed(aten.manual_seed(source, 5)) == 5
    assert aten.randn([4], generator=source).tolist() == first.tolist()


@pytest.mark.parametrize("seed", [1.5, "1", 2**64, None])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ivalue.UsageError, match="expected a seed"):
        ivalue.manual_seed(seed)
