"""Decide once for each Python class."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")


def per_class(decide: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class. The cache is bounded, since files define classes too."""
    return lru_cache(maxsize=1024)(decide)
