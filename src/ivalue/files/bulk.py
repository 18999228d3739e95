"""Read and checksum long runs of bytes on several threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from ivalue.files.reading import Access, Reading
from ivalue.files.source import Source
from ivalue.tensors.bridge import Array

_CHUNK = 256 << 10  # still in the processor's cache when its CRC is taken
_PIECE = 16 << 20
_BYTES_PER_THREAD = 2 << 20
_MOST_THREADS = 8
_LEAST_FOR_THREADS = 32 << 10
_READ_AHEAD = 256 << 10


class Run(NamedTuple):
    """Bytes of a source, and the array to fill with them if they are to be kept."""

    offset: int
    size: int
    target: Array | None


def is_long(size: int) -> bool:
    """Whether a run is worth its own system call, and a place in `read_runs`."""
    return size >= _LEAST_FOR_THREADS


def in_parallel(work: Callable[[int], None], count: int, nbytes: int) -> None:
    """Call `work` with each number below `count`, on as many threads as `nbytes` are worth."""
    numbers, failures = iter(range(count)), list[BaseException]()

    def drain() -> None:
        try:
            for number in numbers:
                if failures:
                    return
                work(number)
        except BaseException as failure:
            failures.append(failure)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    wanted = min(cores or 1, _MOST_THREADS, count, nbytes // _BYTES_PER_THREAD)
    helpers = [threading.Thread(target=drain) for _ in range(wanted - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]


def read_runs(
    source: Source,
    runs: Sequence[Run],
    *,
    checksum: bool,
    progress: Callable[[int], object] = lambda count: None,
) -> list[int]:
    """Read each run, and return their CRCs, which are zero without `checksum`."""
    pieces = [(at, start) for at, run in enumerate(runs) for start in range(0, run.size, _PIECE)]
    piece_crcs = [0] * len(pieces)
    step = _CHUNK if checksum else _PIECE

    def read_piece(number: int) -> None:
        at, first = pieces[number]
        offset, size, target = runs[at]
        last, crc = min(first + _PIECE, size), 0
        scratch = np.empty(min(step, size) if target is None else 0, np.uint8)
        for start in range(first, last, step):
            chunk = scratch[: last - start] if target is None else target[start : start + step]
            source.read_into(chunk, offset + start)
            if checksum:
                crc = isal_zlib.crc32(chunk.data, crc)
        piece_crcs[number] = crc
        progress(last - first)

    in_parallel(read_piece, len(pieces), sum(run.size for run in runs))
    crcs = [0] * len(runs)
    for (at, start), crc in zip(pieces, piece_crcs, strict=True):
        length = min(_PIECE, runs[at].size - start)
        crcs[at] = isal_zlib.crc32_combine(crcs[at], crc, length) if start else crc
    return crcs


class Window:
    """Serves many short reads, made mostly in order, from few long ones."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._data, self._start, self._end = b"", 0, 0

    def view(self, offset: int, count: int) -> tuple[bytes, int]:
        """Return a buffer that holds these bytes, and where in it they start."""
        if not self._start <= offset <= self._end - count:
            self._source.require(offset, count)
            follows = (
                0 <= offset - self._end < _LEAST_FOR_THREADS or self._start <= offset < self._end
            )
            self._data = self._source.peek(offset, max(count, _READ_AHEAD) if follows else count)
            self._start, self._end = offset, offset + len(self._data)
        return self._data, offset - self._start


def unchecked_roots(
    source: Source, spans: Sequence[tuple[int, int]], reading: Reading
) -> list[Array]:
    """Return one array of bytes for each `(offset, size)`, for a format that has no CRCs."""
    if reading.access is Access.SKIPPED or (reading.access.maps and source.is_mappable):
        writable = reading.access.maps
        return [source.mapped(offset, size, writable=writable) for offset, size in spans]
    window, roots, runs = Window(source), [], []
    for offset, size in spans:
        if is_long(size):
            source.require(offset, size)
            roots.append(np.empty(size, np.uint8))
            runs.append(Run(offset, size, roots[-1]))
        else:
            data, at = window.view(offset, size)
            roots.append(np.frombuffer(data, np.uint8, size, at).copy())
    read_runs(source, runs, checksum=False)
    return roots
