"""Silence NumPy's floating-point warnings for a fraction of what `np.errstate` costs.

NumPy keeps its error state in a context variable. Code that must go on seeing the caller's other
context variables sets `ERROR_STATE` to `SILENT` and resets it afterwards. One kernel needs none of
them, so it runs as `SILENT_CONTEXT.copy().run(kernel, ...)`, which is cheaper still.
"""

from __future__ import annotations

import contextvars

import numpy as np

SILENT_CONTEXT = contextvars.Context()
SILENT_CONTEXT.run(np.seterr, all="ignore")
# Broadcast operands pass through this buffer. A smaller one stays in the first cache, and long rows
# skip it.
SILENT_CONTEXT.run(np.setbufsize, 2048)
((ERROR_STATE, SILENT),) = SILENT_CONTEXT.items()
