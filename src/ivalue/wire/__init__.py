"""Values as messages. `encode` and its kin are exported by `ivalue` itself.

Each transport has a module here, which is imported when it is first used.
"""

from importlib import import_module
from typing import Any

__all__ = ["connections", "distributed", "ray", "zeromq"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
