"""Arrays that stay bound to the inputs and outputs of a session.

For a small tensor, a copy to or from such an array is quicker than ONNX Runtime's own conversion.
"""

from __future__ import annotations

import math
import threading
from typing import Any

import numpy as np

from ivalue.backends.onnx.sessions import Session, runtime_value
from ivalue.types.model import Type

_MOST_ELEMENTS = 2048


def can_bind(session: Session) -> bool:
    return all(_is_small(it.type) for it in session.inputs + session.outputs)


def _is_small(type: Type) -> bool:
    dtype, shape = getattr(type, "dtype", None), getattr(type, "shape", None)
    if dtype is None or shape is None or not all(isinstance(size, int) for size in shape):
        return False
    is_usual = dtype.numpy.isbuiltin == 1 and dtype.category not in ("complex", "quantized")
    return is_usual and 0 < math.prod(shape) <= _MOST_ELEMENTS


class BoundArrays(threading.local):
    """Each thread has its own."""

    def __init__(self, session: Session) -> None:
        self._binding, arrays = session.runtime.io_binding(), []
        sides = (
            (session.inputs, self._binding.bind_ortvalue_input),
            (session.outputs, self._binding.bind_ortvalue_output),
        )
        for ports, bind in sides:
            for port in ports:
                type: Any = port.type
                arrays.append(np.empty(type.shape, type.dtype.numpy))
                bind(port.name, runtime_value(arrays[-1]))
        self.parts = (*arrays, self._binding._iobinding)
        """The inputs, the outputs, and what `Session.compute_bound` takes."""
