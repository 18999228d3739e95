"""The values that only refer to something: capsules, futures and generators."""

from __future__ import annotations

import sys
from typing import Any

from ivalue.errors import brief
from ivalue.stored import stable_name
from ivalue.tensors.bridge import is_torch_instance


@stable_name("ivalue")
class Capsule:
    """Carries a Python object through typed code untouched. Compared by identity."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Capsule({brief(self.value)})"


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_future(value: object) -> bool:
    return _is_instance(value, "concurrent.futures", "Future")


def is_generator(value: object) -> bool:
    return _is_instance(value, "numpy.random", "Generator") or is_torch_instance(value, "Generator")
