"""Lay out the storages of one pickle, once all the tensors in it are known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ivalue.files.writing.chunks import chunks
from ivalue.tensors.bridge import Array, host_arrays
from ivalue.tensors.devices import Device
from ivalue.tensors.packing import Region, View, pack
from ivalue.types.dtypes import DType


class Use(NamedTuple):
    """One place in a pickle that refers to a storage."""

    data: Any
    """A dense array or torch tensor."""
    dtype: DType | None
    """None for an untyped storage."""
    device: Device
    role: Literal["tensor", "quantized", "storage"]
    cast: DType | None = None
    """The other float dtype that a tensor is to be written in."""


class StorageRecord:
    """One storage, as it goes into an archive. Its bytes are gathered only when asked for."""

    __slots__ = ("_cast_from", "_region", "device", "dtype", "key", "nbytes", "users")

    def __init__(
        self, region: Region, dtype: DType | None, device: Device, cast: DType | None = None
    ) -> None:
        self._region, self._cast_from = region, cast and dtype
        self.dtype, self.device, self.nbytes = cast or dtype, device, region.nbytes
        self.key, self.users = "", 0
        if cast is not None and dtype is not None:
            self.nbytes = region.nbytes // dtype.itemsize * cast.itemsize

    def chunks(self) -> Iterable[Array]:
        data = self._region.data()
        if self._cast_from is None:
            return _megabytes(data)
        return chunks(data.view(self._cast_from.numpy), self.dtype)


def _megabytes(data: Array) -> Iterable[Array]:
    """Cut bytes so that each piece is still in the cache between its checksum and its write."""
    step = 1 << 20
    return (data,) if len(data) <= step else (data[n : n + step] for n in range(0, len(data), step))


Placement = tuple[StorageRecord, View]


def place(uses: Sequence[Use], *, mix_dtypes: bool) -> list[Placement]:
    """Return the storage of each use, and its place there. Storages are keyed by first use.

    With `mix_dtypes`, tensors that read the same bytes as different dtypes share one storage,
    whose own dtype may then be None.
    """
    arrays = host_arrays([use.data for use in uses])
    groups: dict[object, list[int]] = {}
    for at, use in enumerate(uses):
        is_apart = use.cast is not None or not mix_dtypes
        groups.setdefault((use.dtype, use.cast) if is_apart else None, []).append(at)
    placements: list[Any] = [None] * len(uses)
    for group in groups.values():
        placed = _place_together([uses[at] for at in group], [arrays[at] for at in group])
        for at, placement in zip(group, placed, strict=True):
            placements[at] = placement
    count = 0
    for record, _ in placements:
        if not record.users:
            record.key, count = str(count), count + 1
        record.users += 1
    return placements


def _place_together(uses: list[Use], arrays: list[Array]) -> Iterator[Placement]:
    regions, views = pack(arrays)
    records: list[Any] = [None] * len(regions)
    # A quantized tensor and a bare storage take their dtype from the record, so they choose it.
    chosen: set[int] = set()
    for use, array, view in zip(uses, arrays, views, strict=True):
        at = view.region
        if use.role != "tensor":
            if at not in chosen and _fits(use, array, regions[at]):
                records[at] = StorageRecord(regions[at], use.dtype, use.device)
                chosen.add(at)
        elif records[at] is None:
            records[at] = StorageRecord(regions[at], use.dtype, use.device, use.cast)
        elif records[at].dtype is not (use.cast or use.dtype) and at not in chosen:
            records[at].dtype = None
    for use, array, view in zip(uses, arrays, views, strict=True):
        record = records[view.region]
        if use.role != "tensor" and not (
            view.region in chosen
            and record.dtype is use.dtype
            and _fits(use, array, regions[view.region])
        ):
            (region,), (view,) = pack([array])
            record = StorageRecord(region, use.dtype, use.device)
        yield record, view


def _fits(use: Use, array: Array, region: Region) -> bool:
    if use.role == "storage":
        return array.nbytes == region.nbytes
    return not region.nbytes % array.itemsize
