"""Read many runs of bytes: the short ones together, and the long ones on several threads."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from isal import isal_zlib

from ivalue.formats.reading import Reading
from ivalue.storage.media import Piece
from ivalue.storage.source import Source
from ivalue.tensors.bridge import Array

T = TypeVar("T")

_CHUNK = 256 << 10  # still in the processor's cache when its CRC is taken
_CACHE_LINE = 64
WORTH_ALIGNING = 1 << 10
_WORTH_POPULATING = 4 << 20  # the allocator serves less from pages that it has already
_WORTH_SKIPPING = 8 << 10
_POPULATE = 23  # MADV_POPULATE_WRITE
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
# Plain `malloc`, which reuses freed pages. `bytearray(n)` would fill them with zeros first, and
# `np.empty` asks for huge pages, which a virtual machine may fill at half the speed.
_unfilled_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)

BYTE = np.dtype(np.uint8)
BARE_BUFFERS = frozenset((bytearray, memoryview))
"""A storage's bytes may be left as one of these, since a tensor that fills it needs no root."""
LONG_RUN = 32 << 10
"""From this size on, a run is worth its own system call and a place in `read_runs`."""
BATCHED_BYTES = 4 << 20
"""Up to this size, an unread storage of a local file may be read along with its neighbours."""

Placed: TypeAlias = tuple[int, int, np.dtype[Any], Any]
"""The start and the end of some bytes, and the dtype and the shape of the array that they are."""
start_and_end = itemgetter(0, 1)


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


def owned_array(shape: Any, dtype: np.dtype[Any], data: bytearray) -> Array:
    """Return a short run of bytes, which nothing else holds, as an array."""
    if len(data) < WORTH_ALIGNING:
        return np.ndarray(shape, dtype, data)
    padded = bytearray(len(data) + _CACHE_LINE)
    start = -_address(padded) % _CACHE_LINE
    padded[start : start + len(data)] = data
    return np.ndarray(shape, dtype, padded, start)


def as_array(data: Any) -> Any:
    """Return a bare buffer as an array of bytes, and anything else as it is."""
    return np.ndarray(len(data), BYTE, data) if type(data) in BARE_BUFFERS else data


def _is_fresh(memory: Array) -> bool:
    """Whether Linux has yet to give this memory its pages, to judge by the one in the middle."""
    if _libc is None:
        return False
    page = (_address(memory) + len(memory) // 2) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc.mincore(
        ctypes.c_void_p(page), ctypes.c_size_t(1), ctypes.byref(state := ctypes.c_ubyte())
    )
    return not state.value & 1


def _back_with_pages(fresh: Array) -> None:
    """Ask Linux for all the pages at once, which is faster than a fault for each. It may refuse.

    `mmap.madvise` would keep the other threads waiting meanwhile.
    """
    address = _address(fresh)
    skew = address % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(address - skew), ctypes.c_size_t(len(fresh) + skew), _POPULATE)


def read_runs(
    source: Source,
    runs: Sequence[Run],
    *,
    checksum: bool,
    progress: Callable[[int], object] = lambda count: None,
) -> list[int]:
    """Read each run, and return their CRCs, which are zero without `checksum`."""
    is_large = sum([run.size for run in runs]) >= _WORTH_POPULATING

    def read_piece(source: Source, piece: Piece) -> int:
        at, first, last = piece
        (offset, size, target), crc = runs[at], 0
        scratch = np.empty(min(_CHUNK, size) if target is None else 0, np.uint8)
        populates = target is not None and is_large and _is_fresh(target[first:last])
        for start in range(first, last, _CHUNK):
            stop = min(start + _CHUNK, last)
            chunk = scratch[: stop - start] if target is None else target[start:stop]
            if populates:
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


def gathered(
    source: Source, items: Sequence[T], spans: Iterable[tuple[int, int]]
) -> Iterator[tuple[Sequence[T], bytes, int]]:
    """Yield groups of `items`, each with bytes that hold their spans and where those start.

    Each item has one `(start, end)`. The spans are short and in order, and those that lie close
    together are read in one call.
    """
    groups, first, base, full, reached = [], 0, 0, -1, 0
    for number, (start, end) in enumerate(spans):
        if start > full or (start != reached and start - reached > _WORTH_SKIPPING):
            if number:
                groups.append((items[first:number], base, reached - base))
            first, base, full = number, start, start + _CHUNK
        reached = end
    if items:
        groups.append((items[first:], base, reached - base))
    if source.is_remote:
        source.prefetch([group[1:] for group in groups])
    for group, base, size in groups:
        yield group, source.read(base, size), base


def unchecked_arrays(source: Source, wanted: Sequence[Placed], reading: Reading) -> list[Array]:
    """Return the arrays, each on a storage of its own. They are in order, and fit."""
    if reading.maps(source):
        source.require(0, wanted[-1][1] if wanted else 0)
        mapping = source.mapping()
        return [np.ndarray(shape, dtype, mapping, start) for start, _, dtype, shape in wanted]
    long_run = 0 if source.is_remote else LONG_RUN  # there, short and long ones share requests
    short, arrays = [each for each in wanted if each[1] - each[0] < long_run], []
    for group, data, base in gathered(source, short, map(start_and_end, short)):
        writable = bytearray(data)
        arrays += [
            owned_array(shape, dtype, writable[start - base : end - base])
            for start, end, dtype, shape in group
        ]
    if len(short) == len(wanted):
        return arrays
    short_arrays, arrays, runs = iter(arrays), [], []
    for start, end, dtype, shape in wanted:
        if end - start < long_run:
            arrays.append(next(short_arrays))
        else:
            runs.append(Run(start, end - start, root := aligned_bytes(end - start)))
            arrays.append(np.ndarray(shape, dtype, root))
    read_runs(source, runs, checksum=False)
    return arrays


def unchecked_roots(
    source: Source, spans: Sequence[tuple[int, int]], reading: Reading
) -> list[Array]:
    """Like `unchecked_arrays`, for the plain bytes at each `(offset, size)`."""
    return unchecked_arrays(source, [(at, at + size, BYTE, size) for at, size in spans], reading)
