"""Random tensors. They follow torch's distributions, not its stream of numbers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.kernels.shape.creation import chosen_dtype, zeros_like
from ivalue.kernels.support.casting import cast, integer_range
from ivalue.kernels.support.checks import require, require_cpu, require_kind
from ivalue.kernels.support.pointwise import aten
from ivalue.kernels.support.seeding import generator, manual_seed, seeded
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import (
    FLOAT32,
    FLOAT64,
    INT64,
    Dtype,
    kind_of,
    opmath,
    real_dtype,
    result_type,
)
from ivalue.tensors.bridge import Array

Shape = Sequence[int]

kernel("aten::manual_seed")(manual_seed)


def _fresh_seed() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


@kernel("aten::Generator")
def new_generator(device: Any, seed: int | None) -> Any:
    require_cpu(device)
    return seeded(_fresh_seed() if seed is None else seed)


@kernel("aten::manual_seed.generator")
def reseed(source: Any, seed: int) -> Any:
    bits: Any = generator(source).bit_generator
    bits.__init__(seed % 2**64)  # setting its state would leave the old seed on record
    return source


@kernel("aten::initial_seed")
def initial_seed(source: Any) -> int:
    seeds: Any = generator(source).bit_generator.seed_seq
    return (int(seeds.entropy) + 2**63) % 2**64 - 2**63


kernel("aten::seed")(lambda source: initial_seed(reseed(source, _fresh_seed())))


def _digits(dtype: Dtype) -> int:
    """Return how many binary digits a floating dtype has."""
    return 1 - int(np.log2(float(np.nextafter(cast(1, dtype), cast(2, dtype))) - 1))


def _drawn(draw: Function, shape: Shape, dtype: Dtype) -> Array:
    """Draw in the dtype's `opmath`; the two parts of a complex number are independent."""
    require_kind(dtype, "fc")
    work = opmath(dtype)
    if kind_of(dtype) == "f":
        return np.asarray(draw(tuple(shape), work))
    return np.asarray(draw((*shape, 2), real_dtype(work)).view(work)[..., 0])


def _unit_uniform(source: Any, shape: Shape, dtype: Dtype) -> Array:
    values = _drawn(generator(source).random, shape, dtype)
    if values.dtype != dtype and kind_of(dtype) == "f":
        scale = 2 ** _digits(dtype)
        values = np.floor(values * scale) / scale  # rounding to nearest could give 1
    return cast(values, dtype)


def _unit_normal(source: Any, shape: Shape, dtype: Dtype) -> Array:
    values = _drawn(generator(source).standard_normal, shape, dtype)
    return cast(values * 0.5**0.5 if kind_of(dtype) == "c" else values, dtype)


def _exact_range(dtype: Dtype) -> tuple[int, int]:
    if kind_of(dtype) in "bi":
        return integer_range(dtype)
    return -(2 ** _digits(dtype)), 2 ** _digits(dtype)


def _integers(source: Any, shape: Shape, dtype: Dtype, low: int, high: int) -> Array:
    require_kind(dtype, "bif")
    require(low < high, f"expected a low bound below the high one, got {low} and {high}")
    if kind_of(dtype) != "f":
        least, greatest = integer_range(dtype)
        require(least <= low and high - 1 <= greatest, f"{low} to {high} does not fit {dtype}")
    return cast(generator(source).integers(low, high, tuple(shape)), dtype)


def _register_factory(draw: Function, default: Dtype, plain: str, with_source: str) -> None:
    """Register overloads that take bounds, if any, a shape, perhaps a generator, and options."""

    def run(*arguments: Any) -> Any:
        *bounds, shape, source = arguments[:-4]
        return draw(source, shape, chosen_dtype(default, *arguments[-4:]), *bounds)

    kernel(*aten(with_source))(run)
    kernel(*aten(plain))(lambda *arguments: run(*arguments[:-4], None, *arguments[-4:]))


def _register_like(draw: Function, plain: str, with_source: str) -> None:
    """Register overloads that take a tensor, bounds, if any, perhaps a generator, and options."""

    def run(x: Array, *arguments: Any) -> Array:
        *bounds, source = arguments[:-5]
        result = zeros_like(x, *arguments[-5:])
        result[...] = draw(source, x.shape, result.dtype, *map(int, bounds))
        return result

    kernel(*aten(with_source))(run)
    kernel(*aten(plain))(lambda *arguments: run(*arguments[:-5], None, *arguments[-5:]))


def _bounded(source: Any, shape: Shape, dtype: Dtype, *bounds: int) -> Array:
    return _integers(source, shape, dtype, *(0, *bounds)[-2:])


def _permutation(source: Any, length: int, dtype: Dtype) -> Array:
    require(0 <= length <= _exact_range(dtype)[1] + 1, f"cannot permute {length} {dtype} values")
    return cast(generator(source).permutation(length), dtype)


_register_factory(_unit_uniform, FLOAT32, "rand", "rand.generator")
_register_factory(_unit_normal, FLOAT32, "randn", "randn.generator")
_register_factory(_permutation, INT64, "randperm", "randperm.generator")
_register_factory(_bounded, INT64, "randint randint.low", "randint.generator randint.low_generator")
_register_like(_unit_uniform, "rand_like", "rand_like.generator")
_register_like(_unit_normal, "randn_like", "randn_like.generator")
_register_like(
    _bounded,
    "randint_like randint_like.Tensor randint_like.low_dtype",
    "randint_like.generator randint_like.Tensor_generator randint_like.low_generator_dtype",
)


def _normal(source: Any, shape: Shape, dtype: Dtype, mean: Any, deviation: Any) -> Array:
    require(np.all(deviation >= 0), "the standard deviation must not be negative")
    return cast(_unit_normal(source, shape, opmath(dtype)) * deviation + mean, dtype)


@kernel(*aten("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor"))
def normal(mean: Any, deviation: Any, source: Any) -> Array:
    shape = np.broadcast_shapes(np.shape(mean), np.shape(deviation))
    dtype = result_type(mean if isinstance(mean, np.ndarray) else deviation)
    return _normal(source, shape, dtype, mean, deviation)


kernel("aten::normal.float_float")(
    lambda mean, deviation, shape, source, *options: _normal(
        source, shape, chosen_dtype(FLOAT32, *options), mean, deviation
    )
)
kernel("aten::normal_functional")(
    lambda x, mean, deviation, source: _normal(source, x.shape, x.dtype, mean, deviation)
)


@kernel("aten::uniform")
def uniform(x: Array, low: float, high: float, source: Any) -> Array:
    require(low <= high, f"expected a low bound up to the high one, got {low} and {high}")
    start = complex(low, low) if kind_of(x.dtype) == "c" else low
    values = cast(_unit_uniform(source, x.shape, opmath(x.dtype)) * (high - low) + start, x.dtype)
    values[values == cast(high, x.dtype)] = low
    return values


@kernel("aten::random.from")
def random_between(x: Array, low: int, high: int | None, source: Any) -> Array:
    high = _exact_range(x.dtype)[1] + 1 if high is None else high
    return _integers(source, x.shape, x.dtype, low, high)


kernel("aten::random.to")(lambda x, high, source: random_between(x, 0, high, source))
kernel("aten::random")(lambda x, source: random_between(x, 0, None, source))


@kernel(*aten("bernoulli.p bernoulli.Tensor"))
def bernoulli(x: Array, chance: Any, source: Any) -> Array:
    require_kind(result_type(chance), "f")
    chance = np.broadcast_to(cast(chance, FLOAT64), x.shape)
    require(((chance >= 0) & (chance <= 1)).all(), "a probability must be from 0 to 1")
    return cast(generator(source).random(x.shape) < chance, x.dtype)


kernel("aten::bernoulli")(lambda x, source: bernoulli(x, x, source))


def _register_distribution(name: str, kinds: str, is_valid: Function, draw: Function) -> None:
    @kernel(f"aten::{name}")
    def run(x: Array, *arguments: Any) -> Array:
        *parameters, source = arguments
        require_kind(x.dtype, kinds)
        require(is_valid(*parameters), f"{parameters} are not parameters of a {name} distribution")
        return cast(draw(generator(source), x.shape, *parameters), x.dtype)


_register_distribution(
    "exponential", "f", lambda rate: rate > 0, lambda g, shape, rate: g.exponential(1 / rate, shape)
)
_register_distribution(
    "geometric", "if", lambda p: 0 < p < 1, lambda g, shape, p: g.geometric(p, shape)
)
_register_distribution(
    "log_normal", "f", lambda mean, std: std > 0, lambda g, shape, *both: g.lognormal(*both, shape)
)
_register_distribution(
    "cauchy",
    "f",
    lambda median, sigma: sigma > 0,
    lambda g, shape, median, sigma: median + sigma * g.standard_cauchy(shape),
)


def _of_tensors(draw: Function) -> Function:
    def run(*arguments: Any) -> Array:
        *parameters, source = arguments
        require_kind(parameters[0].dtype, "f")
        drawn = draw(generator(source), *[cast(each, FLOAT64) for each in parameters])
        return cast(drawn, parameters[0].dtype)

    return run


def _dirichlet(source: Any, concentration: Array) -> Any:
    draws = np.maximum(source.standard_gamma(concentration), np.finfo(FLOAT64).tiny)
    return draws / draws.sum(-1, keepdims=True)


kernel("aten::poisson")(_of_tensors(lambda g, rate: g.poisson(rate)))
kernel("aten::binomial")(_of_tensors(lambda g, count, p: g.binomial(count.astype(INT64), p)))
kernel("aten::_standard_gamma")(_of_tensors(lambda g, shape: g.standard_gamma(shape)))
kernel("aten::_sample_dirichlet")(_of_tensors(_dirichlet))


@kernel("aten::multinomial")
def multinomial(weights: Array, count: int, with_replacement: bool, source: Any) -> Array:
    require_kind(weights.dtype, "f")
    require(weights.ndim in (1, 2), f"expected a vector or a matrix, got {weights.ndim} dimensions")
    require(count > 0, f"expected a positive number of samples, got {count}")
    require(with_replacement or count <= weights.shape[-1], "more samples than there are classes")
    rows = np.atleast_2d(cast(weights, FLOAT64))
    is_valid = np.isfinite(rows).all() and (rows >= 0).all() and (rows.sum(1) > 0).all()
    require(is_valid, "the weights of a row must be finite, not negative and not all zero")
    if with_replacement or count == 1:
        edges = rows.cumsum(1)
        draws = generator(source).random((len(rows), count))
        chosen = np.array(
            [
                (row / row[-1]).searchsorted(at, "right")
                for row, at in zip(edges, draws, strict=True)
            ]
        )
    else:
        # Each class waits an exponential time, the shorter the greater its weight.
        chosen = (generator(source).standard_exponential(rows.shape) / rows).argsort(1)[:, :count]
    return np.ascontiguousarray(chosen, INT64).reshape(*weights.shape[:-1], count)
