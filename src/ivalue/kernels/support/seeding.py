"""The source of the random numbers that kernels draw."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from ivalue.errors import UsageError, describe


class _Default:
    """Made on first use, because importing `numpy.random` is slow."""

    source: np.random.Generator | None = None
    is_seeded = False


def seeded(seed: int) -> np.random.Generator:
    """Return a new generator. As in torch, a negative seed stands for its 64 bits."""
    if not (isinstance(seed, int | np.integer) and -(2**63) <= seed < 2**64):
        raise UsageError(f"expected a seed of at most 64 bits, got {describe(seed)}")
    return np.random.default_rng(int(seed) % 2**64)


def manual_seed(seed: int) -> None:
    """Seed the random operators on NumPy, for all threads.

    The same seed gives the same numbers again, which are not the ones that torch would give.
    """
    _Default.source, _Default.is_seeded = seeded(seed), True


def generator(given: Any = None) -> np.random.Generator:
    """Return the generator that an operator's `Generator?` argument stands for."""
    if given is None:
        if _Default.source is None:
            _Default.source = np.random.default_rng()
        return _Default.source
    if not isinstance(given, np.random.Generator):
        raise UsageError(f"expected a numpy.random.Generator for arrays, got {describe(given)}")
    return given


def _reseed_after_fork() -> None:
    """Workers that were never seeded must not all repeat their parent's numbers."""
    if not _Default.is_seeded:
        _Default.source = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_after_fork)
