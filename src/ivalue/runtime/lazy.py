"""An attribute that is computed when it is first read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ivalue.operators.build_lock import BUILD_LOCK

T = TypeVar("T")


class _Lazy(Generic[T]):
    """Like `cached_property`, whose locks in Python 3.11 deadlock where two need each other.

    It is computed under the lock that all preparing shares, since it may import the compiler.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        with BUILD_LOCK:
            value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


if TYPE_CHECKING:
    from functools import cached_property as Lazy
else:
    Lazy = _Lazy

__all__ = ["Lazy"]
