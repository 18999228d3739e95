"""Read the refs of a value that was joined from chunks, for a caller who wants the data."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

from ivalue.formats.reading import Access, Reading
from ivalue.storage.scratch import MOST_IN_MEMORY, mapped_scratch
from ivalue.tensors.joining import SplitRef
from ivalue.tensors.refs import BLOCK_BYTES, TensorRef, boxes_of, read_tensor, slices_of
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.values.tree.structure import Rebuilder, reachable

_ALIGNMENT = 64


def with_data(value: Any, reading: Reading) -> Any:
    """Return a copy of `value` with tensors for its refs. Refs to the same elements get one."""
    refs = {node.view_key: node for node in reachable(value) if isinstance(node, TensorRef)}
    return _Reader(list(refs.values()), reading).run(value)


class _Reader(Rebuilder):
    def __init__(self, refs: list[TensorRef], reading: Reading) -> None:
        super().__init__()
        self._reading, self._tensors = reading, dict[Any, Any]()
        starts = [0, *accumulate(ref.nbytes + -ref.nbytes % _ALIGNMENT for ref in refs)]
        self._starts = {ref.view_key: start for ref, start in zip(refs, starts, strict=False)}
        # The commands ask for this access, and promise that their memory does not grow with input.
        is_large = reading.access is Access.MAPPED_CHECKED and starts[-1] > MOST_IN_MEMORY
        self._scratch = mapped_scratch(starts[-1]) if is_large else None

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
        if self._scratch is None or ref.view_key not in self._starts:
            whole = np.empty(ref.shape, ref.dtype.numpy)
        else:
            root = np.frombuffer(self._scratch, np.uint8, ref.nbytes, self._starts[ref.view_key])
            whole = root.view(ref.dtype.numpy).reshape(ref.shape)
        if isinstance(ref, SplitRef):
            ref.fill(whole)
        else:
            for box in boxes_of(ref.shape, BLOCK_BYTES // ref.dtype.itemsize):
                whole[slices_of(box)] = ref.read_box(box)
        ref.check()
        self._reading.progress(ref.nbytes)
        return whole
