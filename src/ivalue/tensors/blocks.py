"""Go through arrays of any size and layout in pieces that stay in the cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.tensors.bridge import Array
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.storage import storage_key, storage_root
from ivalue.tensors.views import span_of

BLOCK_ELEMENTS = 1 << 18
_UNCOUNTED_BYTES = 1 << 12


def blocks(array: Array) -> Iterator[Array]:
    """Yield views that cover `array` in row-major order. Equal shapes are cut alike."""
    if array.size <= BLOCK_ELEMENTS:
        yield array
        return
    axis, inner = 0, array.size // array.shape[0]
    while inner > BLOCK_ELEMENTS:
        axis += 1
        inner //= array.shape[axis]
    step = BLOCK_ELEMENTS // inner
    for outer in np.ndindex(array.shape[:axis]):
        for start in range(0, array.shape[axis], step):
            yield array[(*outer, slice(start, start + step))]


class ExpansionBudget:
    """Bounds the work on views that repeat the same few bytes again and again."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._storages: dict[Any, Any] = {}
        self._stored = self._expanded = 0

    def charge(self, expanded: int, *tensors: Any) -> None:
        """Count `expanded` bytes of work on dense `tensors`; refuse too large a total."""
        if expanded <= _UNCOUNTED_BYTES:
            return
        for tensor in tensors:
            if isinstance(tensor, TensorRef):
                if id(tensor.storage) not in self._storages:
                    self._storages[id(tensor.storage)] = tensor.storage
                    self._stored += tensor.storage.nbytes
            elif (key := storage_key(tensor)) not in self._storages:
                root = storage_root(tensor) if isinstance(tensor, np.ndarray) else tensor
                self._storages[key] = root  # so that no other storage takes its address
                is_array = isinstance(root, np.ndarray)
                self._stored += span_of(root) if is_array else root.untyped_storage().nbytes()
        self._expanded += expanded
        limits.current().check_inflation(self._stored, self._expanded, self._what)
