"""Silence NumPy's floating-point warnings for a fraction of what `np.errstate` costs.

NumPy keeps its error state in a context variable. A graph must go on seeing the caller's other
context variables, so it runs through `quietly`, which sets only that one. One kernel needs none of
them, so it runs as `SILENT_CONTEXT.copy().run(kernel, ...)`, which is cheaper still.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np


def _silent_context(buffer_elements: int) -> contextvars.Context:
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")
    # Broadcast and strided operands pass through this buffer. A smaller one than NumPy's own stays
    # in the first cache, and long rows skip it.
    context.run(np.setbufsize, buffer_elements)
    return context


SILENT_CONTEXT = _silent_context(2048)
((ERROR_STATE, KERNEL_STATE),) = _silent_context(512).items()
"""NumPy's context variable, and its value while a graph runs."""


def quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    token = ERROR_STATE.set(KERNEL_STATE)
    try:
        return function(*arguments)
    finally:
        ERROR_STATE.reset(token)
