"""Collect the dense tensors of a message, and lay them out in its buffers.

A large region of memory is a buffer by itself, and is never copied. All small ones are copied into
the last buffer, the pool. To make an array of a small torch tensor takes far longer than to copy
its bytes, so those are read straight from its address.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy import ndarray

from ivalue.tensors.bridge import Array, from_torch_constant, to_numpy
from ivalue.tensors.dlpack import checked_address, transient_array
from ivalue.tensors.exported_buffers import LARGE_BYTES, lasting_buffers
from ivalue.tensors.info import HAVE_INFO
from ivalue.tensors.packing import (
    address_ranges,
    intersecting,
    intersecting_ranges,
    kept_strides,
    pack,
)
from ivalue.types.dtypes import find_dtype
from ivalue.wire.checksums import marks_of
from ivalue.wire.header import POOL_ALIGNMENT, Frame, write_header

Flavor: TypeAlias = Literal["numpy", "torch", "raw"]
"""What the sender held. A raw array is no tensor, so it arrives as NumPy's whatever is asked."""

_PADDING = [bytes(-size % POOL_ALIGNMENT) for size in range(POOL_ALIGNMENT)]
"""The zeros that follow a part of the pool, by its size modulo the alignment."""


class Elements:
    """Stands for an entry of the array table that no other part of the message refers to."""

    __slots__ = ("flavor", "tensor")

    def __init__(self, tensor: Any, flavor: Flavor = "raw") -> None:
        self.tensor, self.flavor = tensor, flavor


def plain_classes() -> tuple[type, type | None]:
    """Return `ndarray`, and `torch.Tensor` if torch is loaded."""
    return ndarray, getattr(sys.modules.get("torch"), "Tensor", None)


class ArrayTable:
    """The dense tensors of one message."""

    __slots__ = ("_arrays", "_entries", "_owning", "_pieces", "_spans", "_unpooled", "owners")

    def __init__(self) -> None:
        self.owners: list[Any] = []
        """For each entry, the tensor that holds its memory."""
        self._entries: list[Any] = []
        self._pieces: list[Any] = []  # of the pool, two for each entry: its bytes and its padding
        self._arrays: dict[int, Array] = {}  # by position, for all but those in `_spans`
        self._spans: list[tuple[int, int, int]] = []  # start, end and position
        self._unpooled: list[int] = []
        self._owning = 0  # how many arrays are known to own their memory, and so share none

    def add(self, name: str | None, array: Array, owner: Any) -> None:
        """Add the elements of `owner`, which lie in `array` and have this `element_name`."""
        self._arrays[at := len(self.owners)] = array
        self.owners.append(owner)
        self._entries.append((name, array.shape))
        if (size := array.nbytes) < LARGE_BYTES and array.flags.c_contiguous:
            self._pieces += array, _PADDING[size % POOL_ALIGNMENT]
        else:
            self._pieces += b"", b""
            self._unpooled.append(at)

    def add_plain(self, tensors: Iterable[Any]) -> list[Any]:
        """Add new tensors of the `plain_classes`, and return those that need a record instead."""
        others = []
        for tensor in tensors:
            if (name := _PLAIN_NAMES[tensor.dtype]) is None or id(tensor) in HAVE_INFO:
                others.append(tensor)
            elif type(tensor) is ndarray:
                self.add(name, tensor, tensor)
                self._owning += tensor.base is None
            elif tensor.requires_grad or tensor.__dict__ or not tensor.is_cpu:
                others.append(tensor)
            else:
                try:
                    if not (
                        0 < (size := tensor.nbytes) < LARGE_BYTES
                        and tensor.is_contiguous()
                        and not (tensor.is_neg() or ("complex" in name and tensor.is_conj()))
                        and (start := checked_address(tensor, size))
                    ):
                        self.add(name, transient_array(tensor), tensor)
                        continue
                    self._entries.append((name, [*tensor.shape]))
                except (TypeError, RuntimeError, BufferError):  # it is sparse, nested or freed
                    others.append(tensor)
                    continue
                self._spans.append((start, end := start + size, len(self.owners)))
                self._pieces += _address_space()[start:end], _PADDING[size % POOL_ALIGNMENT]
                self.owners.append(tensor)
        return others

    def frames(self, records: list[bytes], handed_out: bool) -> list[Frame]:
        """Return the frames of the message with these records. This uses the table up.

        Frames that are `handed_out` go to a caller, who may keep them for long or mix them up.
        Others are sent at once, in order.
        """
        shared: Collection[int] = ()
        if spans := self._spans:
            if self._arrays:
                spans += address_ranges(self._arrays.items(), self.owners)
            shared = intersecting_ranges(spans)
        elif self._owning < len(self.owners):
            shared = intersecting([*self._arrays.values()], self.owners)
        if not (self._unpooled or shared):
            pool = b"".join(self._pieces)
            header = write_header(((len(pool),) if pool else (), (), (), self._entries, records))
            return [header, pool] if pool else [header]
        buffers, block_sizes = _buffers_of(self._blocks(shared, handed_out), self._pieces)
        marks = marks_of(buffers) if handed_out and len(buffers) > 1 else []
        tables = [*map(len, buffers)], marks, block_sizes, self._entries, records
        return [write_header(tables), *buffers]

    def _blocks(self, shared: Collection[int], handed_out: bool) -> list[Array]:
        """Return the blocks of the unpooled and the `shared`, and complete their entries."""
        arrays, entries, owners = self._arrays, self._entries, self.owners
        blocks: list[Array] = []
        views: list[int] = []
        for at in sorted({*self._unpooled, *shared}) if shared else self._unpooled:
            if at not in shared and (array := arrays[at]).flags.forc:
                entries[at] += len(blocks), 0, kept_strides(array)
                blocks.append(_block_of(array, owners[at] if handed_out else None))
            else:
                self._pieces[2 * at : 2 * at + 2] = b"", b""
                views.append(at)
        if views:
            viewed = [transient_array(arrays.get(at, owners[at])) for at in views]
            pinned = [owners[at] for at in views] if handed_out else None
            places = _add_views(viewed, pinned, blocks)
            for at, place in zip(views, places, strict=True):
                entries[at] += place
        return blocks


@cache
def _address_space() -> memoryview:
    """Return all memory, by address. Read only what `checked_address` gave, while its tensor lives.

    As a global, it would crash a debugger that displays it.
    """
    return memoryview((ctypes.c_char * sys.maxsize).from_address(0))


def _block_of(array: Array, owner: Any) -> Array:
    """Return the memory of a contiguous array. A torch `owner` will refuse to resize it."""
    if array.nbytes >= LARGE_BYTES and getattr(owner, "is_cpu", False):
        array = to_numpy(owner)
    return array.ravel("K").view(np.uint8)


def _add_views(
    arrays: list[Array], owners: list[Any] | None, blocks: list[Array]
) -> list[tuple[int, int, list[int]]]:
    """Add the blocks that hold `arrays`, and return the block, offset and strides of each."""
    regions, views = pack([flipped(array, array.strides) for array in arrays])
    places = []
    for array, (region, offset, strides) in zip(arrays, views, strict=True):
        pairs = zip(strides, array.strides, strict=True)
        signed = [-new if old < 0 else new for new, old in pairs]
        places.append((len(blocks) + region, offset, signed))
    blocks += (
        lasting_buffers(regions, views, owners) if owners else [region.data() for region in regions]
    )
    return places


def _buffers_of(blocks: list[Array], pieces: list[Any]) -> tuple[list[Frame], list[int | None]]:
    """Return the buffers that hold these blocks and pieces of the pool, and the table of blocks."""
    buffers: list[Frame] = []
    pooled: list[Any] = []
    for block in blocks:
        if block.nbytes < LARGE_BYTES:
            pooled += block, _PADDING[block.nbytes % POOL_ALIGNMENT]
        else:
            buffers.append(block.data)
    if pool := b"".join(pooled + pieces):
        buffers.append(pool)
    return buffers, [block.nbytes if block.nbytes < LARGE_BYTES else None for block in blocks]


def flipped(array: Array, strides: Sequence[int]) -> Array:
    """Reverse each dimension whose stride in `strides` is negative."""
    axes = [axis for axis, step in enumerate(strides) if step < 0]
    return np.flip(array, tuple(axes)) if axes else array


@lru_cache(maxsize=256, typed=True)
def element_name(flavor: Flavor, host_dtype: Any) -> str | None:
    """Return the array table's name for a NumPy or torch dtype, if it can hold such elements."""
    if isinstance(host_dtype, np.dtype):
        found = find_dtype(host_dtype) if host_dtype.isnative else None
        return None if found is None else f"{flavor}.{found.name}"
    dtype = from_torch_constant(host_dtype)
    return None if dtype.category == "quantized" else element_name(flavor, dtype.numpy)


class _PlainNames(dict[Any, Any]):
    """The names of the elements of tensors, by dtype. Only a few dozen dtypes have one to keep."""

    def __missing__(self, dtype: Any) -> Any:
        name = element_name("numpy" if isinstance(dtype, np.dtype) else "torch", dtype)
        return name and self.setdefault(dtype, name)


_PLAIN_NAMES = _PlainNames()
