"""Spare the cycle collector the work of scanning a value again and again while it grows."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause collection for a step that makes many containers and leaves no cycles behind.

    Only the step that switched the collector off switches it on again, so steps that overlap on
    several threads cannot keep it off.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.add(pause := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume_in_child() -> None:
    """The thread that would have ended a pause does not survive a fork."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
