"""Silence NumPy's floating-point warnings for a fraction of what `np.errstate` costs.

    token = ERROR_STATE.set(SILENT)
    try: ...
    finally: ERROR_STATE.reset(token)

NumPy keeps its error state in a context variable, so this holds for one thread or task alone.
"""

from __future__ import annotations

import contextvars

import numpy as np

_context = contextvars.Context()
_context.run(np.seterr, all="ignore")
((ERROR_STATE, SILENT),) = _context.items()
