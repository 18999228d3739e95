"""Read the refs of a value that was joined from chunks, for a caller who wants the data."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.formats.reading import Access, Reading
from ivalue.storage.scratch import MOST_IN_MEMORY
from ivalue.tensors.joining import SplitRef
from ivalue.tensors.refs import BLOCK_BYTES, TensorRef, boxes_of, read_tensor, slices_of
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.values.tree.structure import Rebuilder, reachable


def read_joined(value: Any, reading: Reading) -> Any:
    """Return a copy of `value` with tensors for its refs. Refs to the same elements get one.

    Joined tensors cannot be mapped. A caller who maps, and keeps its files, gets large ones unread.
    """
    if reading.access is Access.MAPPED_CHECKED and reading.files.are_kept:
        nbytes = sum(node.nbytes for node in reachable(value) if isinstance(node, TensorRef))
        if nbytes > MOST_IN_MEMORY:
            return value
    return _Reader(reading).run(value)


class _Reader(Rebuilder):
    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._reading, self._tensors = reading, dict[Any, Any]()

    def key(self, original: Any, rebuilt: Any, position: int) -> Any:
        return original  # an array would not hash

    def leaf(self, node: Any) -> Any:
        if isinstance(node, TensorRef):
            if (key := node.view_key) not in self._tensors:
                self._tensors[key] = self._reading.adopt(self._read(node))
            return self._tensors[key]
        if isinstance(node, TensorRecord) and any(isinstance(p, TensorRef) for p in node.parts):
            record = read_tensor(node)
            return record if self._reading.torch is None else record.to_torch()
        return node

    def _read(self, ref: TensorRef) -> Any:
        whole = np.empty(ref.shape, ref.dtype.numpy)
        if isinstance(ref, SplitRef):
            ref.fill(whole)
        else:
            for box in boxes_of(ref.shape, BLOCK_BYTES // ref.dtype.itemsize):
                whole[slices_of(box)] = ref.read_box(box)
        ref.check()
        self._reading.progress(ref.nbytes)
        return whole
