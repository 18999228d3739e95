"""A short, seeded run of each fuzz target: it raises ivalue.Error and nothing else."""

import contextlib
import pkgutil
import random
from importlib import import_module

import pytest

import fuzz
import ivalue

TARGETS = [
    module.name
    for module in pkgutil.iter_modules(fuzz.__path__)
    if module.name != "__main__" and hasattr(import_module(f"fuzz.{module.name}"), "seeds")
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 1, 2, 8])
        source = rng.randrange(len(data) + 1)
        choices = [rng.randbytes(length), b"", data[source : source + length], b"\xff" * length]
        data[at : at + length] = rng.choice(choices)
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_seeds_are_read_or_refused(name):
    target, rng = import_module(f"fuzz.{name}"), random.Random(name)
    seeds = list(target.seeds())
    assert seeds
    for _ in range(300):
        with contextlib.suppress(ivalue.Error):
            target.check(mutated(rng.choice(seeds), rng))
