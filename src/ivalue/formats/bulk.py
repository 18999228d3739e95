"""Read many runs of bytes: the short ones together, and the long ones on several threads."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from isal import isal_zlib

from ivalue.formats.reading import Reading
from ivalue.storage.media import Piece
from ivalue.storage.source import Source
from ivalue.tensors.bridge import Array

_CHUNK = 256 << 10  # still in the processor's cache when its CRC is taken
_CACHE_LINE = 64
WORTH_ALIGNING = 1 << 10
_WORTH_POPULATING = 4 << 20  # the allocator serves less from pages that it has already
_WORTH_SKIPPING = 8 << 10
_POPULATE = 23  # MADV_POPULATE_WRITE
_madvise = getattr(ctypes.CDLL(None), "madvise", None) if sys.platform == "linux" else None
# Plain `malloc`, which reuses freed pages. `bytearray(n)` would fill them with zeros first, and
# `np.empty` asks for huge pages, which a virtual machine may fill at half the speed.
_unfilled_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)

BYTE = np.dtype(np.uint8)
LONG_RUN = 32 << 10
"""From this size on, a run is worth its own system call and a place in `read_runs`."""

Placed: TypeAlias = tuple[int, int, np.dtype[Any], Any]
"""The offset and the size of some bytes, and the dtype and the shape of the array that they are."""


class Run(NamedTuple):
    """Bytes of a source, and the array to fill with them if they are to be kept."""

    offset: int
    size: int
    target: Array | None


def _address(writable: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(writable))  # faster than NumPy's `ctypes`


def aligned_bytes(size: int) -> Array:
    """Return unfilled bytes that start on a cache line, as torch's do: kernels run faster."""
    padded = _unfilled_bytearray(None, size + _CACHE_LINE)
    return np.ndarray(size, BYTE, padded, -_address(padded) % _CACHE_LINE)


def owned(shape: Any, dtype: np.dtype[Any], data: bytearray) -> Array:
    """Return a short run of bytes, which nothing else holds, as an array."""
    if len(data) < WORTH_ALIGNING:
        return np.ndarray(shape, dtype, data)
    padded = bytearray(len(data) + _CACHE_LINE)
    start = -_address(padded) % _CACHE_LINE
    padded[start : start + len(data)] = data
    return np.ndarray(shape, dtype, padded, start)


def _back_with_pages(fresh: Array) -> None:
    """Ask Linux for all the pages at once, which is faster than a fault for each. It may refuse.

    `mmap.madvise` would keep the other threads waiting meanwhile.
    """
    if _madvise is not None:
        address = _address(fresh)
        skew = address % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(address - skew), ctypes.c_size_t(len(fresh) + skew), _POPULATE)


def read_runs(
    source: Source,
    runs: Sequence[Run],
    *,
    checksum: bool,
    progress: Callable[[int], object] = lambda count: None,
) -> list[int]:
    """Read each run, and return their CRCs, which are zero without `checksum`."""
    total = sum(run.size for run in runs)

    def read_piece(source: Source, piece: Piece) -> int:
        at, first, last = piece
        (offset, size, target), crc = runs[at], 0
        scratch = np.empty(min(_CHUNK, size) if target is None else 0, np.uint8)
        for start in range(first, last, _CHUNK):
            stop = min(start + _CHUNK, last)
            chunk = scratch[: stop - start] if target is None else target[start:stop]
            if target is not None and total >= _WORTH_POPULATING:
                _back_with_pages(chunk)
            source.read_into(chunk, offset + start)
            if checksum:
                crc = isal_zlib.crc32(chunk.data, crc)
        progress(last - first)
        return crc

    crcs = [0] * len(runs)
    for (at, first, last), crc in source.map_pieces([run[:2] for run in runs], read_piece):
        crcs[at] = isal_zlib.crc32_combine(crcs[at], crc, last - first) if first else crc
    return crcs


def gathered(source: Source, spans: Sequence[tuple[int, int]]) -> Iterator[tuple[bytearray, int]]:
    """Yield a buffer that holds each `(start, end)`, and where in the source that buffer starts."""
    for data, base, count in gathered_groups(source, spans):
        yield from [(data, base)] * count


def gathered_groups(
    source: Source, spans: Iterable[tuple[int, int]]
) -> Iterator[tuple[bytearray, int, int]]:
    """Yield buffers, each with where it starts in the source and how many of the spans it holds.

    The spans are short and in order. Those that lie close together are read in one call.
    """
    groups, base, full, reached, count = [], 0, -1, 0, 0
    for start, end in spans:
        if start > full or (start != reached and start - reached > _WORTH_SKIPPING):
            groups.append((base, reached, count))
            base, full, count = start, start + _CHUNK, 0
        reached, count = end, count + 1
    groups = [*groups, (base, reached, count)][1:]  # the first span closes an empty group
    if source.is_remote:
        source.prefetch([(base, end - base) for base, end, _ in groups])
    for base, end, count in groups:
        yield bytearray(source.read(base, end - base)), base, count


def unchecked_arrays(source: Source, wanted: Sequence[Placed], reading: Reading) -> list[Array]:
    """Return the arrays, each on a storage of its own. They are in order, and fit."""
    if reading.maps(source):
        return [np.ndarray(shape, dtype, source.mapped(at, n)) for at, n, dtype, shape in wanted]
    long_run = 0 if source.is_remote else LONG_RUN  # there, short and long ones share requests
    short = [(start, start + size) for start, size, _, _ in wanted if size < long_run]
    buffers, arrays, runs = gathered(source, short), [], []
    for start, size, dtype, shape in wanted:
        if size < long_run:
            data, base = next(buffers)
            arrays.append(owned(shape, dtype, data[start - base : start - base + size]))
        else:
            runs.append(Run(start, size, root := aligned_bytes(size)))
            arrays.append(np.ndarray(shape, dtype, root))
    if runs:
        read_runs(source, runs, checksum=False)
    return arrays


def unchecked_roots(
    source: Source, spans: Sequence[tuple[int, int]], reading: Reading
) -> list[Array]:
    """Like `unchecked_arrays`, for the plain bytes at each `(offset, size)`."""
    return unchecked_arrays(source, [(offset, size, BYTE, size) for offset, size in spans], reading)
