"""Storages that are left in their file, and the refs that view them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from ivalue.errors import Error, FormatError
from ivalue.formats.bulk import BATCHED_BYTES, Run, aligned_bytes, read_runs, unchecked_roots
from ivalue.formats.reading import Access, Reading
from ivalue.storage.source import Source
from ivalue.tensors.bridge import Array
from ivalue.tensors.refs import BLOCK_BYTES, Box, TensorRef
from ivalue.tensors.views import byte_layout, strided_view
from ivalue.types.dtypes import DType

_WORTH_SKIPPING = 64 << 10
_MOST_IN_BATCH, _REMOTE_BATCH_BYTES = 1024, 128 << 20


class UnreadBytes:
    """The bytes of one storage. They can be read for as long as `reading` is open."""

    _whole: Array | None = None
    batch: Batch | None = None
    """The storages that are read along with this one, when it is wanted whole."""
    crc = 0
    """As the file records it, or zero."""

    def __init__(self, source: Source, offset: int, nbytes: int, reading: Reading) -> None:
        self.source, self.offset, self.nbytes = source, offset, nbytes
        self._files = reading.files

    def __len__(self) -> int:
        return self.nbytes

    def read(self, start: int, count: int) -> Array:
        """Return some of the bytes, in memory of their own."""
        self._files.require_open()
        if self.batch is not None and count == self.nbytes:
            batch, self.batch = self.batch, None
            return batch.take(self)
        try:
            return self._read(start, count) if count else np.empty(0, np.uint8)
        except Error as error:
            raise error.within(self.source.name) from None

    def read_into(self, target: Array, start: int) -> None:
        """Like `read`, into a flat array of bytes, which spares a copy where it can."""
        if not self.is_mappable:  # so the bytes may not lie in the file as they are
            target[:] = self.read(start, len(target))
            return
        self._files.require_open()
        try:
            self._read_into(target, start)
        except Error as error:
            raise error.within(self.source.name) from None

    def _read_into(self, target: Array, start: int) -> None:
        read_runs(self.source, [Run(self.offset + start, len(target), target)], checksum=False)

    @property
    def is_mappable(self) -> bool:
        return self.source.is_mappable

    @property
    def batch_bytes(self) -> int:
        """How much is worth reading at once. A URL takes much to keep its connections busy."""
        return _REMOTE_BATCH_BYTES if self.source.connections > 1 else BATCHED_BYTES

    def read_all(self, storages: Sequence[Any]) -> list[Array]:
        """Return the checked bytes of storages of this one's file, in as few reads as can be."""
        self._files.require_open()
        try:
            return self._read_all(storages)
        except Error as error:
            raise error.within(self.source.name) from None

    def _read_all(self, storages: Sequence[Any]) -> list[Array]:
        runs = [Run(each.offset, len(each), aligned_bytes(len(each))) for each in storages]
        read_runs(self.source, sorted(runs, key=lambda run: run.offset), checksum=False)
        return [run.target for run in runs if run.target is not None]

    def check(self) -> None:
        """Raise unless the bytes pass their CRC, if they have one."""
        self._files.require_open()
        try:
            self._check()
        except Error as error:
            raise error.within(self.source.name) from None

    def whole(self, swapped: DType | None = None) -> Array:
        """Return all the bytes, which are read once and kept, with those of `swapped` reversed."""
        if self._whole is None:
            self._whole = self.read(0, self.nbytes)
            if swapped is not None:
                swap_bytes(self._whole, swapped)
        return self._whole

    def _read(self, start: int, count: int) -> Array:
        UnreadBytes._read_into(self, target := aligned_bytes(count), start)
        return target

    def _check(self) -> None:
        pass


class Batch:
    """Storages that are read together when the first is wanted, and each given out once."""

    def __init__(self) -> None:
        self.storages: list[UnreadBytes] = []
        self.nbytes = 0
        self._contents: dict[UnreadBytes, Array] = {}

    def take(self, storage: UnreadBytes) -> Array:
        if self.storages:
            self._contents = dict(zip(self.storages, storage.read_all(self.storages), strict=True))
            self.storages = []
        return self._contents.pop(storage)


def read_in_batches(refs: Iterable[ViewRef]) -> None:
    """Announce that one thread will read all these refs in order, so that they can share reads."""
    filling: dict[Hashable, Batch] = {}
    for ref in refs:
        storage = ref.storage
        most = storage.batch_bytes
        if storage.batch is not None or not 0 < ref.nbytes == storage.nbytes <= most:
            continue
        # safetensors has the tensors of each width together.
        batch = filling.get(key := (storage.source, ref.dtype))
        if not batch or batch.nbytes > most or len(batch.storages) >= _MOST_IN_BATCH:
            batch = filling[key] = Batch()
        batch.storages.append(storage)
        batch.nbytes += storage.nbytes
        storage.batch = batch


class LostBytes(UnreadBytes):
    """A storage that a damaged file does not have. Any view fits, and none can be read."""

    def __init__(self, source: Source, reading: Reading) -> None:
        super().__init__(source, source.size, 1 << 62, reading)

    def _read(self, start: int, count: int) -> NoReturn:
        self._check()

    def _check(self) -> NoReturn:
        raise FormatError("the file is cut off or damaged, and lacks this data")


def storages_at(source: Source, spans: Sequence[tuple[int, int]], reading: Reading) -> list[Any]:
    """Return the bytes at each `(offset, size)`, as arrays or unread, as `reading` wants them."""
    reading.nesting.parsed -= sum(size for _, size in spans)
    if reading.access is Access.SKIPPED:
        return [UnreadBytes(source, offset, size, reading) for offset, size in spans]
    return unchecked_roots(source, spans, reading)


def swap_bytes(data: Array, dtype: DType) -> None:
    """Reverse the byte order of the elements in a flat array of bytes."""
    width = dtype.itemsize // (2 if dtype.category == "complex" else 1)
    data[: len(data) // width * width].view(f"u{width}").byteswap(inplace=True)


def apply_bits(data: Array, dtype: DType, conjugate: bool, negate: bool) -> None:
    """Change a flat array of bytes to what a tensor with these bits set reads in it."""
    whole = data[: len(data) // dtype.itemsize * dtype.itemsize]
    if dtype.category == "complex":  # as pairs of reals, which every complex dtype has
        parts = whole.view(f"f{dtype.itemsize // 2}").reshape(-1, 2)
        flipped = [parts[:, 0]] * negate + [parts[:, 1]] * (conjugate != negate)
    else:
        flipped = [whole.view(dtype.numpy)] * negate
    for part in flipped:
        np.negative(part, out=part)


class ViewRef(TensorRef):
    """A strided view of an unread storage. `start` counts bytes, and `strides` elements."""

    __slots__ = ("_storage", "bits", "is_swapped", "start", "strides")

    def __init__(
        self,
        storage: UnreadBytes,
        dtype: DType,
        start: int,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__(dtype, shape)
        self._storage, self.start = storage, start
        self.strides = _row_major(self.shape) if strides is None else tuple(strides)
        self.is_swapped, self.bits = False, (False, False)

    @property
    def storage(self) -> UnreadBytes:
        return self._storage

    @property
    def extent(self) -> range:
        reach = byte_layout(self.shape, self.strides, self.dtype.itemsize)[0]
        return range(self.start, self.start + reach)

    @property
    def view_key(self) -> Hashable:
        return id(self._storage), self.start, self.shape, self.strides, self.dtype, self.bits

    @property
    def is_row_major(self) -> bool:
        steps = zip(self.shape, self.strides, _row_major(self.shape), strict=True)
        return all(size < 2 or stride == wanted for size, stride, wanted in steps)

    @property
    def has_cheap_reads(self) -> bool:
        return self._storage.is_mappable and self.is_row_major

    def part(self, box: Box) -> ViewRef:
        """Return a ref to a box whose ranges have no step."""
        skipped = sum(run.start * stride for run, stride in zip(box, self.strides, strict=True))
        return self._like(skipped, tuple(map(len, box)), self.strides)

    def with_parts(self, parts: Sequence[Any]) -> ViewRef:
        return self._like(0, self.shape, self.strides)  # it has none, and `copy` is slow

    def flattened(self) -> ViewRef:
        """Return a row-major ref with one dimension."""
        return self._like(0, (self.size,), (1,))

    def _like(self, skipped: int, shape: Sequence[int], strides: Sequence[int]) -> ViewRef:
        start = self.start + skipped * self.dtype.itemsize
        other = ViewRef(self._storage, self.dtype, start, shape, strides)
        other.is_swapped, other.bits = self.is_swapped, self.bits
        return other

    def check(self) -> None:
        self._storage.check()

    def read_box_into(self, target: Array, box: Box) -> None:
        is_plain = not (self.is_swapped or any(self.bits)) and all(run.step == 1 for run in box)
        if is_plain and target.flags.c_contiguous and (part := self.part(box)).is_row_major:
            self._storage.read_into(target.reshape(-1).view(np.uint8), part.start)
        else:
            super().read_box_into(target, box)

    def as_stored(self) -> tuple[TensorRef, tuple[int, ...]]:
        order = _dim_order(self.shape, self.strides)
        if order == tuple(range(len(order))):
            return self, order
        shape, strides = ([each[axis] for axis in order] for each in (self.shape, self.strides))
        return self._like(0, shape, strides), order

    def blocks(self) -> Iterator[Array]:
        if self._storage.batch is None:
            return super().blocks()
        return iter([self.to_dense()])

    def to_dense(self) -> Array:
        reach = byte_layout(self.shape, self.strides, self.dtype.itemsize)[0]
        if not 0 < reach <= self.nbytes:
            return super().to_dense()
        array = self._view(self.start, reach, self.shape, self.strides)
        self._storage.check()
        return array

    def read_box(self, box: Box) -> Array:
        shape, size = tuple(map(len, box)), self.dtype.itemsize
        if 0 in shape:
            return np.empty(shape, self.dtype.numpy)
        steps = list(zip(box, self.strides, strict=True))
        start = self.start + size * sum(wanted[0] * stride for wanted, stride in steps)
        strides = tuple(stride * wanted.step * (len(wanted) > 1) for wanted, stride in steps)
        reach = byte_layout(shape, strides, size)[0]
        spare = reach - size * math.prod(shape)
        if spare <= 0:
            return self._view(start, reach, shape, strides)
        # Go along the dimension of the longest stride: over small gaps, and around large ones.
        axis = strides.index(max(strides))
        stride = strides[axis] * size
        gap = stride - (reach - stride * (shape[axis] - 1))
        count = 1 if gap > _WORTH_SKIPPING else max(BLOCK_BYTES // stride, 1)
        if count >= shape[axis]:
            return self._view(start, reach, shape, strides).copy()
        target = np.empty(shape, self.dtype.numpy)
        for at in range(0, shape[axis], count):
            inner = (*box[:axis], box[axis][at : at + count], *box[axis + 1 :])
            target[(slice(None),) * axis + (slice(at, at + count),)] = self.read_box(inner)
        return target

    def _view(self, start: int, reach: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
        data = self._storage.read(start, reach)
        if self.is_swapped:
            swap_bytes(data, self.dtype)
        if any(self.bits):
            apply_bits(data, self.dtype, *self.bits)
        return strided_view(data, self.dtype.numpy, 0, shape, strides)


@lru_cache(maxsize=1024)
def _dim_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Return the dimensions from the outermost in memory to the innermost."""
    axes = range(len(shape))
    if 0 in strides:  # an expanded tensor has no such order
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: (-strides[axis], shape[axis] == 1)))


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)
