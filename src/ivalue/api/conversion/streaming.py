"""Prepare unread tensors, so that writing them takes few reads and little memory.

Most stay refs, which a writer reads block by block. Views that overlap must share memory again in
the output, and the writers tell that from addresses, so those become arrays over a mapping.
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any, TypeGuard

import numpy as np

from ivalue.formats.unread import UnreadBytes, ViewRef, read_in_batches
from ivalue.storage.scratch import MOST_IN_MEMORY, mapped_scratch
from ivalue.tensors.bridge import Array
from ivalue.tensors.info import set_tensor_info, tensor_info
from ivalue.tensors.joining import SplitRef
from ivalue.tensors.refs import BLOCK_BYTES, ConvertedRef, TensorRef
from ivalue.tensors.storage import address_of
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.tensors.views import byte_layout, strided_view
from ivalue.values.tree.structure import Rebuilder, reachable

_MAY_MAP = sys.platform != "win32"  # it could not replace an input that is mapped
_WORTH_MAPPING = 128 << 10
_HUGE_PAGE = 2 << 20


def streamed(value: Any) -> Any:
    """Return plain data, or a copy of its containers, with its tensors ready to be written."""
    records = [node for node in reachable(value) if isinstance(node, TensorRecord)]
    preparer = _Preparer(records)
    prepared = {id(record): preparer.prepared(record) for record in records}
    kept = [record for record in records if prepared[id(record)] is record]
    read_in_batches(filter(_is_plain, kept))
    return value if len(kept) == len(records) else _Replacing(prepared).run(value)


class _Replacing(Rebuilder):
    def __init__(self, prepared: dict[int, Any]) -> None:
        super().__init__()
        self._prepared = prepared

    def key(self, original: Any, rebuilt: Any, position: int) -> Any:
        return original  # an array would not hash

    def leaf(self, node: Any) -> Any:
        return self._prepared.get(id(node), node)


def _is_plain(ref: Any) -> TypeGuard[ViewRef]:
    return isinstance(ref, ViewRef) and not (ref.is_swapped or any(ref.bits))


def _maps(storage: UnreadBytes) -> bool:
    return _MAY_MAP and storage.is_mappable


def _reach(ref: ViewRef) -> int:
    return byte_layout(ref.shape, ref.strides, ref.dtype.itemsize)[0]


def _need_arrays(views: list[ViewRef]) -> bool:
    """Whether the distinct views of one storage overlap, or would be read many times over."""
    for view in views:
        if view.nbytes > min(_reach(view), BLOCK_BYTES) and not view.is_row_major:
            return True
    if len(views) == 1:
        return False
    spans = sorted((view.start, view.start + _reach(view)) for view in views if view.size)
    return any(start < end for (_, end), (start, _) in pairwise(spans))


class _MappedRef(ViewRef):
    """A row-major tensor in a local file. Filling fresh memory would cost more than the writing."""

    __slots__ = ()

    def blocks(self) -> Iterator[Array]:
        self.check()
        data = self.storage.source.mapped(self.storage.offset + self.start, self.nbytes)
        for at in range(0, self.nbytes, BLOCK_BYTES):
            yield (block := data[at : at + BLOCK_BYTES]).view(self.dtype.numpy)
            _release_pages(block, data.base)


def _mapped(ref: ViewRef) -> ViewRef:
    if ref.nbytes >= _WORTH_MAPPING and ref.is_row_major and _maps(ref.storage):
        return _MappedRef(ref.storage, ref.dtype, ref.start, ref.shape)
    return ref


class _PiecewiseRef(ConvertedRef):
    """A tensor of several ranks, whose pieces go to the output without being joined in memory."""

    __slots__ = ()

    def blocks(self) -> Iterator[Array]:
        pieces = self._tensor.pieces()
        if not pieces or not all(map(_is_plain, pieces)):
            return super().blocks()
        return (block for piece in pieces for block in _mapped(piece).blocks())


def _release_pages(block: Array, buffer: Any) -> None:
    """Take mapped bytes out of this process's memory. Nothing here writes to a mapping."""
    if isinstance(mapping := memoryview(buffer).obj, mmap.mmap):
        start = address_of(block) - address_of(np.frombuffer(mapping, np.uint8))
        spare = start % _HUGE_PAGE  # touching a page also maps those around it
        mapping.madvise(mmap.MADV_DONTNEED, start - spare, len(block) + spare)


def _view(data: Array, ref: ViewRef) -> Array:
    return strided_view(data[ref.start :], ref.dtype.numpy, 0, ref.shape, ref.strides)


class _Preparer:
    def __init__(self, records: list[TensorRecord]) -> None:
        views: dict[UnreadBytes, dict[Hashable, ViewRef]] = {}
        for ref in records:
            if _is_plain(ref):
                views.setdefault(ref.storage, {})[ref.view_key] = ref
        self._as_arrays = {
            storage for storage, found in views.items() if _need_arrays(list(found.values()))
        }
        self._roots: dict[UnreadBytes, Array] = {}
        self._in_memory = 0

    def prepared(self, node: TensorRecord) -> Any:
        made: Any = node
        if not isinstance(node, TensorRef):
            made = node.with_parts(list(map(self._array, node.parts))) if node.parts else node
        elif isinstance(node, SplitRef):
            made = _PiecewiseRef(node)
        elif _is_plain(node):
            made = self._array(node) if node.storage in self._as_arrays else _mapped(node)
        if made is not node:
            set_tensor_info(made, tensor_info(node))
        return made

    def _array(self, part: Any) -> Any:
        if not _is_plain(part):
            return part.to_dense() if isinstance(part, TensorRef) else part
        if part.storage not in self._roots:
            self._roots[part.storage] = self._root(part.storage)
        return _view(self._roots[part.storage], part)

    def _root(self, storage: UnreadBytes) -> Array:
        size = len(storage)
        if self._in_memory + size <= MOST_IN_MEMORY or size < _WORTH_MAPPING:
            self._in_memory += size
            root = storage.read(0, size)
        elif _maps(storage):
            root = storage.source.mapped(storage.offset, size)
        else:
            root = np.frombuffer(mapped_scratch(size), np.uint8)
            for at in range(0, size, BLOCK_BYTES):
                root[at : at + BLOCK_BYTES] = storage.read(at, min(BLOCK_BYTES, size - at))
        storage.check()
        return root
