"""Load the families of kernels, each when one of its kernels is first asked for.

scripts/generate_kernel_index.py writes the index: on each line a family, then its overloads.
"""

from __future__ import annotations

import os
from functools import cache, lru_cache
from importlib import import_module

from ivalue.operators.build_lock import import_package
from ivalue.operators.kernel_table import Kernel, registered_kernel
from ivalue.operators.schema_table import operator_name, table_schemas

INDEX_PATH = os.path.join(os.path.dirname(__file__), "catalog.txt")


@cache
def families() -> dict[str, str]:
    """Return the family of each overload in the index."""
    with open(INDEX_PATH, encoding="utf-8") as index:
        return {name: family for family, *names in map(str.split, index) for name in names}


@cache
def load_all() -> None:
    """Register every kernel."""
    import_package("ivalue.kernels")


@lru_cache(4096)
def load_kernel(name: str) -> Kernel | None:
    """Return the kernel of the overload `name`, registered or derived, if there is one."""
    if name in families():
        import_module(f"ivalue.kernels.{families()[name]}")
    elif not table_schemas(operator_name(name)):
        return None
    else:
        from ivalue.kernels.support.derived_forms import derive_kernel

        if (derived := derive_kernel(name)) is not None:
            return derived
    if name not in families() or registered_kernel(name) is None:
        load_all()  # the index only saves time: a kernel that is newer is found all the same
    return registered_kernel(name)


def load_quantized_kernel(name: str) -> Kernel | None:
    """Return the kernel of the overload `name` for quantized tensors, if it has its own."""
    from ivalue.kernels.quantized.derived_forms import accepting_quantized

    return accepting_quantized(name)
