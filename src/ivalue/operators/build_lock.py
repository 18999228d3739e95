"""The one lock under which kernels are imported and models are analysed and compiled.

A process forks only while no other thread holds it or is importing one of our modules, since the
child would wait for ever for an import or a build that was under way.
"""

from __future__ import annotations

import _imp
import os
import sys
import threading
import time
from importlib import _bootstrap, import_module

BUILD_LOCK = threading.RLock()

_IMPORTED_LATE = {"ivalue", "numpy", "ml_dtypes", *sys.stdlib_module_names}
_LONGEST_WAIT = 10


def import_package(name: str) -> None:
    """Import every module below a package, so that each registers its kernels or rules."""
    from pkgutil import walk_packages

    with BUILD_LOCK:
        for module in walk_packages(import_module(name).__path__, f"{name}."):
            import_module(module.name)


def _is_importing_elsewhere() -> bool:
    """Whether another thread is in the middle of a module that we may import on first use."""
    this = threading.get_ident()
    return any(
        name.partition(".")[0] in _IMPORTED_LATE and getattr(lock(), "owner", this) != this
        for name, lock in list(getattr(_bootstrap, "_module_locks", {}).items())
    )


def _before_fork() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while True:
        BUILD_LOCK.acquire()
        _imp.acquire_lock()  # no further import can start
        if not _is_importing_elsewhere() or time.monotonic() > deadline:
            return
        _after_fork()
        time.sleep(0.001)


def _after_fork() -> None:
    _imp.release_lock()
    BUILD_LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
