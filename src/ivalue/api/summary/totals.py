"""Give each part its elements and bytes, so that what is shared counts once.

A tensor is tied to the first one that has the very same elements. It is a view of one that has no
gaps and covers it. The bytes of a storage that no tensor has count for its first tensor, since
they take space all the same.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ivalue.api.summary.parts import Part, tensor_of
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.storage import Storage, address_of, storage_key, storage_root
from ivalue.tensors.tensor_record import UNDEFINED, parts_of
from ivalue.tensors.ties import view_key
from ivalue.tensors.views import span_of
from ivalue.values.foreign import Foreign
from ivalue.values.tree.structure import reachable

_WITH_A_SIZE = (np.ndarray, Storage, bytes, bytearray)


class _View(NamedTuple):
    """A dense tensor, or one of the arrays of a sparse or quantized one."""

    part: Part
    data: Any
    is_main: bool


def _storage_of(data: Any) -> tuple[Hashable, int]:
    """Return what all views of a storage have in common, and its size."""
    if isinstance(data, TensorRef):
        return id(storage := data.storage), storage.nbytes
    root = storage_root(data) if isinstance(data, np.ndarray) else data
    if isinstance(root, np.ndarray):
        return id(root), span_of(root)
    return storage_key(root), root.untyped_storage().nbytes()


def _extent(data: Any) -> range:
    if isinstance(data, TensorRef):
        return data.extent
    if isinstance(data, np.ndarray):
        steps = zip(data.shape, data.strides, strict=True)
        start = address_of(data) + sum((size - 1) * step for size, step in steps if step < 0)
        return range(start, start + span_of(data))
    last = sum((size - 1) * step for size, step in zip(data.shape, data.stride(), strict=True))
    return range(start := data.data_ptr(), start + (last + 1) * data.itemsize * bool(data.nbytes))


def _layout(data: Any) -> Hashable:
    if isinstance(data, np.ndarray | TensorRef):
        return view_key(data)
    return data.data_ptr(), data.shape, data.stride(), data.dtype


def unlisted_tensors(value: Any, parts: list[Part]) -> list[Part]:
    """Return parts for the tensors with no place in the tree, such as the keys of a dict."""
    listed = {id(part.content): part.tensor for part in parts if part.tensor is not None}
    others = [
        tensor_of(node)
        for node in reachable(value)
        if id(node) not in listed and is_tensor(node) and node is not UNDEFINED
    ]
    storages = set(_storages_in(listed.values())) if others else set()
    found = []
    for tensor in others:
        if storages.isdisjoint(_storages_in([tensor])):  # else the tree shows it in another form
            found.append(part := Part("", "", 0, tensor))
            part.tensor = tensor
    return found


def _storages_in(tensors: Iterable[Any]) -> Iterable[Hashable]:
    return (_storage_of(data)[0] for tensor in tensors for data in parts_of(tensor))


def measure_tensors(parts: list[Part], *, counts_gaps: bool) -> None:
    """Set the sizes of the parts that are tensors, and mark those that share their data."""
    storages: dict[Hashable, tuple[int, list[_View]]] = {}
    firsts: dict[int, Part] = {}
    for part in parts:
        tensor, part.tensors = part.tensor, 1
        if (first := firsts.setdefault(id(part.content), part)) is not part:
            part.tied_to = first
            continue
        pieces = parts_of(tensor)
        for data in pieces:
            key, size = _storage_of(data)
            storages.setdefault(key, (size, []))[1].append(_View(part, data, data is pieces[-1]))
    for size, views in storages.values():
        if len(views) == 1 and views[0].data.nbytes == size:
            views[0].part.nbytes += size
        else:
            _divide_storage(size, views, counts_gaps)
    for part in parts:
        if part.tied_to or part.view_of:
            part.shared = 1
        else:
            tensor = part.tensor
            stored = tensor.parts[-1] if isinstance(tensor, NestedTensor) else tensor
            part.elements += math.prod(stored.shape)


def _divide_storage(size: int, views: list[_View], counts_gaps: bool) -> None:
    """Divide the bytes of one storage among its views."""
    distinct: dict[Hashable, tuple[range, _View]] = {}
    for view in views:
        if view.data.nbytes:
            first = distinct.setdefault(_layout(view.data), (_extent(view.data), view))[1]
            if view.is_main and first.part is not view.part:
                view.part.tied_to = first.part
    left, covered, owner = size, 0, None
    # Of views with the same bounds, the first one without gaps has the others.
    for extent, (part, data, is_main) in sorted(
        distinct.values(),
        key=lambda each: (each[0].start, -each[0].stop, each[1].data.nbytes != len(each[0])),
    ):
        if extent.stop <= covered:
            part.view_of = owner if is_main and owner is not part else part.view_of
            continue
        own = min(data.nbytes, extent.stop - max(extent.start, covered), left)
        part.nbytes, left = part.nbytes + own, left - own
        if data.nbytes == len(extent):
            covered, owner = extent.stop, part
            if is_main and data is part.tensor:  # the start of it may lie in the view before
                part.elements -= (data.nbytes - own) // dtype_of(data).itemsize
    if left and counts_gaps:
        parts = [view.part for view in views]
        first_owner = next((each for each in parts if not (each.tied_to or each.view_of)), parts[0])
        first_owner.nbytes += left
        first_owner.storage_bytes = size if left * 8 > size else 0


def add_up(parts: list[Part]) -> None:
    """Give each container the sums of its parts, and each part the hash of its structure."""
    counted: set[int] = set()
    for part in parts:
        content = part.content
        is_leaf = part.children is part.tensor is part.same_as is None
        if is_leaf and isinstance(content, _WITH_A_SIZE) and id(content) not in counted:
            counted.add(id(content))
            part.nbytes = len(content) if isinstance(content, bytes | bytearray) else content.nbytes
    for part in reversed(parts):
        kind: Any = part.value.name if isinstance(part.value, Foreign) else type(part.value)
        if part.children is not None:
            part.add_up(part.children)
        elif part.tensor is not None:
            kind = dtype_of(part.tensor), tuple(part.tensor.shape), part.shared
        part.structure_hash = hash((kind, part.structure_hash, part.same_as is None))
