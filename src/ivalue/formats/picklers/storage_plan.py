"""Lay out the storages of one pickle, once all the tensors in it are known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeGuard

import numpy as np

from ivalue.formats.array_bytes import chunks
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.bridge import Array
from ivalue.tensors.devices import Device
from ivalue.tensors.dlpack import transient_arrays
from ivalue.tensors.packing import Region, View, contiguous_strides, intersecting, pack
from ivalue.tensors.refs import TensorRef
from ivalue.types.dtypes import DType

_BYTE = np.dtype(np.uint8)
_WORTH_BLOCKS = 1 << 20
_CHUNK_BYTES = 32 << 20  # so that progress shows, and an interrupt is noticed


@dataclass(slots=True, eq=False)
class Use:
    """One place in a pickle that refers to a storage."""

    role: Literal["tensor", "quantized", "storage"]
    data: Any
    """A dense array, torch tensor or ref."""
    dtype: DType | None
    """None for an untyped storage."""
    device: Device
    shape: tuple[int, ...] = ()
    requires_grad: bool = False
    cast: DType | None = None
    """The other float dtype that a tensor is to be written in."""
    between: bytes = b""
    """What the pickle has between the function that rebuilds a tensor and its arguments."""
    slot: tuple[bytes, bytes] | None = None
    """What stores and recalls the storage, for a reader that shares it only through the memo."""


class StorageRecord:
    """One storage, as it goes into an archive. Its bytes are gathered only when asked for."""

    __slots__ = ("_cast_from", "_region", "device", "dtype", "is_shared", "key", "nbytes")

    def __init__(self, region: Region | Array | TensorRef, use: Use) -> None:
        self._region, self.nbytes = region, region.nbytes
        self.dtype, self.device, self.key, self.is_shared = use.dtype, use.device, "", False
        self._cast_from: DType | None = None
        if use.cast is not None and use.dtype is not None:
            self._cast_from, self.dtype = use.dtype, use.cast
            self.nbytes = region.nbytes // use.dtype.itemsize * use.cast.itemsize

    def gather_by_blocks(self, array: Array, view: View) -> None:
        """If the one view of this storage fills it, close its gaps without a copy of the whole."""
        order = sorted(range(array.ndim), key=view.strides.__getitem__, reverse=True)
        in_order = array.transpose(order)
        steps = zip(order, contiguous_strides(in_order.shape), strict=True)
        is_dense = all(array.shape[axis] == 1 or view.strides[axis] == step for axis, step in steps)
        if is_dense and array.nbytes == self._region.nbytes:
            self._region = in_order

    def chunks(self) -> Iterable[Array | bytes]:
        region = self._region
        if isinstance(region, Region):
            data = region.data()
        elif self.nbytes > _WORTH_BLOCKS and _is_row_major(region):
            data = np.frombuffer(region, _BYTE)
        else:
            return chunks(region, self._cast_from and self.dtype)
        if self._cast_from is not None:
            return chunks(data.view(self._cast_from.numpy), self.dtype)
        if self.nbytes <= _CHUNK_BYTES:
            return (data,)
        return (data[at : at + _CHUNK_BYTES] for at in range(0, self.nbytes, _CHUNK_BYTES))


def _is_row_major(data: Array | TensorRef) -> TypeGuard[Array]:
    return isinstance(data, np.ndarray) and data.flags.c_contiguous and data.dtype.isnative


Placements = tuple[list[StorageRecord], list[View]]


def place(uses: Sequence[Use], *, mix_dtypes: bool) -> Placements:
    """Return the storage of each use, and its place there.

    With `mix_dtypes`, tensors that read the same bytes as different dtypes share one storage,
    whose own dtype may then be None. A ref shares a storage only with those that are tied to it.
    """
    loaded = [use for use in uses if not isinstance(use.data, TensorRef)]
    if len(loaded) == len(uses):
        return _place_loaded(uses, mix_dtypes)
    placed = zip(*_place_loaded(loaded, mix_dtypes), strict=True)
    tied: dict[object, StorageRecord] = {}
    budget = ExpansionBudget("the size of the tensors spelled out")
    records, views = [], []
    for use in uses:
        if isinstance(ref := use.data, TensorRef):
            stored, order = ref.as_stored()
            record = tied.setdefault(
                (ref.view_key, use.dtype, use.cast), new := StorageRecord(stored, use)
            )
            record.is_shared |= record is not new
            if record is new:  # a ref is written element by element, even if it is expanded
                budget.charge(ref.nbytes, ref)
            view = _stored_view(stored.shape, order)
        else:
            record, view = next(placed)
        records.append(record)
        views.append(view)
    return records, views


@lru_cache(maxsize=1024)
def _stored_view(shape: tuple[int, ...], order: tuple[int, ...]) -> View:
    """Return the view of a tensor that is written with its dimensions in `order`, as `shape`."""
    strides = contiguous_strides(shape)
    return View(0, 0, tuple(strides[order.index(axis)] for axis in range(len(shape))))


def _place_loaded(uses: Sequence[Use], mix_dtypes: bool) -> Placements:
    tensors = [use.data for use in uses]
    arrays = transient_arrays(tensors)
    sharing = intersecting(arrays, tensors)
    records: list[Any] = [None] * len(uses)
    views: list[Any] = [None] * len(uses)
    groups: dict[object, list[int]] = {}
    for at, (use, array) in enumerate(zip(uses, arrays, strict=True)):
        view = _whole_view(array.shape, array.strides, array.dtype)
        if view is not None and at not in sharing:
            records[at], views[at] = StorageRecord(array, use), view
        else:
            is_apart = use.cast is not None or not mix_dtypes
            groups.setdefault((use.dtype, use.cast) if is_apart else None, []).append(at)
    for group in groups.values():
        placed = _place_together([uses[at] for at in group], [arrays[at] for at in group])
        for at, record, view in zip(group, *placed, strict=True):
            records[at], views[at] = record, view
            if not record.is_shared and record.nbytes > _WORTH_BLOCKS:
                record.gather_by_blocks(arrays[at], view)
    return records, views


@lru_cache(maxsize=1024)
def _whole_view(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> View | None:
    """Return the view of an array that can be written as it is; None if it needs packing."""
    plain = contiguous_strides(shape)
    is_plain = dtype.isnative and strides == tuple(step * dtype.itemsize for step in plain)
    return View(0, 0, plain) if is_plain else None


def _place_together(uses: Sequence[Use], arrays: list[Array]) -> Placements:
    regions, views = pack(arrays)
    # A quantized tensor and a bare storage take their dtype from the record, so they choose it.
    chosen: dict[int, StorageRecord] = {}
    for at, use in enumerate(uses):
        if use.role != "tensor":
            number = views[at].region
            taken = chosen.get(number)
            if not _fits(use, arrays[at], regions[number]) or (taken and taken.dtype != use.dtype):
                (region,), (view,) = pack([arrays[at]])
                views[at] = view._replace(region=(number := len(regions)))
                regions.append(region)
            chosen.setdefault(number, StorageRecord(regions[number], use))
    by_region = dict(chosen)
    records = []
    for use, (number, _, _) in zip(uses, views, strict=True):
        record = by_region.get(number)
        if record is None:
            record = by_region[number] = StorageRecord(regions[number], use)
        else:
            record.is_shared = True
            if record.dtype is not (use.cast or use.dtype) and number not in chosen:
                record.dtype = None
        records.append(record)
    return records, views


def _fits(use: Use, array: Array, region: Region) -> bool:
    if use.role == "storage":
        return array.nbytes == region.nbytes
    return not region.nbytes % array.itemsize
