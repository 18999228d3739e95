"""Read where each request is costly: few requests, merged, and several at once."""

from __future__ import annotations

import threading
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ivalue.storage.media import Medium, Piece, Span, shrunk
from ivalue.storage.threads import on_threads
from ivalue.tensors.bridge import Array

R = TypeVar("R")

Receive: TypeAlias = Callable[[memoryview], None]
"""Fills a buffer with the next bytes of a request."""

EDGE = 32 << 10
"""This much is fetched at once from either end of a file, where formats keep their tables."""
_LEAST_READ = 4 << 10
_WORTH_SKIPPING = 32 << 10
_LEAST_REQUEST, _MOST_REQUEST = 1 << 20, 32 << 20
_WORTH_SPLITTING = 64 << 20  # of a span that is asked for alone
_MOST_KEPT = 4 << 20
_STREAM_STEP = 1 << 20


class Transport:
    """Gets ranges of one file."""

    connections = 1
    """How many requests are worth having open at once."""

    def request(self, offset: int, count: int) -> AbstractContextManager[Receive]:
        raise NotImplementedError

    def confirm(self) -> None:
        """Raise if the file has changed since it was opened, where requests do not show that."""


class StreamTransport(Transport):
    """A seekable binary file of any class."""

    def __init__(self, file: Any) -> None:
        self._file, self._lock = file, threading.Lock()

    @contextmanager
    def request(self, offset: int, count: int) -> Iterator[Receive]:
        def receive(target: memoryview) -> None:
            nonlocal offset
            with self._lock:
                self._file.seek(offset)
                offset += len(target)
                while target:
                    if not (data := self._file.read(min(len(target), _STREAM_STEP))):
                        raise shrunk()
                    target[: len(data)] = data
                    target = target[len(data) :]

        yield receive


class Remote(Medium):
    """The bytes behind a transport. Those of small and announced reads are kept for a while."""

    is_remote = True

    def __init__(self, transport: Transport, size: int, head: bytes = b"") -> None:
        super().__init__(size)
        self.transport, self.connections = transport, transport.connections
        self.last_received = self._confirmed = object()
        """A new object each time that bytes come, on whichever thread."""
        self._confirming = threading.Lock()
        self._kept: list[tuple[int, memoryview]] = [(0, memoryview(head))] if head else []
        self._kept_bytes = len(head)
        self._lock = threading.Lock()

    def confirm(self) -> None:
        """Make sure that all the bytes that were got so far are of one version of the file."""
        with self._confirming:
            if (received := self.last_received) is not self._confirmed:
                self.transport.confirm()
                self._confirmed = received

    def kept_at(self, offset: int) -> tuple[memoryview | None, int]:
        """Return the bytes that are kept from `offset` on, or else where the next ones start."""
        kept = self._kept
        at = bisect_right(kept, offset, key=itemgetter(0))
        if at and (data := kept[at - 1][1][offset - kept[at - 1][0] :]):
            return data, offset
        return None, kept[at][0] if at < len(kept) else self.size

    def _missing(self, spans: Sequence[Span]) -> list[Span]:
        missing, offset = list[Span](), 0
        for start, count in sorted(spans):
            offset, end = max(offset, start), start + count
            while offset < end:
                data, following = self.kept_at(offset)
                if data is None:
                    missing.append((offset, min(end, following) - offset))
                offset += missing[-1][1] if data is None else len(data)
        return missing

    def prefetch(self, spans: Sequence[Span]) -> None:
        with self._lock:
            if self._missing(spans) and self._kept_bytes > _MOST_KEPT:
                self._kept, self._kept_bytes = [], 0
            missing = self._missing(spans)
            found = [np.empty(count, np.uint8) for _, count in missing]

            def read(medium: Medium, piece: Piece) -> None:
                number, start, stop = piece
                medium.fill(found[number][start:stop], missing[number][0] + start)

            self._run_requests(missing, read)
            kept = self._kept.copy()  # other threads read the list meanwhile
            for (offset, count), data in zip(missing, found, strict=True):
                insort(kept, (offset, data.data), key=itemgetter(0))
                self._kept_bytes += count
            self._kept = kept

    def read(self, offset: int, count: int) -> bytes:
        if count <= _MOST_KEPT and self._missing([(offset, count)]):
            end = min(offset + max(count, _LEAST_READ), self.size)
            start = max(min(offset, self.size - EDGE), 0) if end == self.size else offset
            self.prefetch([(start, end - start)])
        with _Request(self, offset + count) as request:
            return request.read(offset, count)

    def read_into(self, target: Array, offset: int) -> int:
        with self.sequential(offset, len(target)) as request:
            request.fill(target, offset)
        return len(target)

    @contextmanager
    def sequential(self, offset: int, count: int) -> Iterator[Medium]:
        with _Request(self, offset + count) as request:
            yield request
        self.confirm()

    def map_pieces(
        self, spans: Sequence[Span], work: Callable[[Medium, Piece], R]
    ) -> list[tuple[Piece, R]]:
        results = self._run_requests(spans, work)
        self.confirm()
        return results

    def _run_requests(
        self, spans: Sequence[Span], work: Callable[[Medium, Piece], R]
    ) -> list[tuple[Piece, R]]:
        def run(pieces: list[Piece]) -> list[tuple[Piece, R]]:
            end = max(spans[number][0] + stop for number, _, stop in pieces)
            with _Request(self, end) as request:
                return [(piece, work(request, piece)) for piece in pieces]

        batches = on_threads(run, plan_requests(spans, self.connections), self.connections)
        return [result for batch in batches for result in batch]


def plan_requests(spans: Sequence[Span], connections: int) -> list[list[Piece]]:
    """Return the pieces of each request, so that the connections get equal shares."""
    total = sum(size for _, size in spans)
    rounds = -(-total // (connections * _MOST_REQUEST)) or 1
    share = max(-(-total // (connections * rounds)), _LEAST_REQUEST)
    if len(spans) == 1 and total <= _WORTH_SPLITTING:
        share = total
    requests: list[list[Piece]] = []
    room = reached = 0
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        (offset, size), start = spans[number], 0
        while start < size:
            if not room or not 0 <= offset + start - reached <= _WORTH_SKIPPING:
                requests.append([])
                room = share
            stop = min(size, start + room)
            requests[-1].append((number, start, stop))
            room, reached, start = room - (stop - start), offset + stop, stop
    return requests


class _Request(Medium, ExitStack):
    """Serves ascending reads up to `end` from one request, which starts at the first not kept."""

    is_remote = True

    def __init__(self, remote: Remote, end: int) -> None:
        Medium.__init__(self, remote.size)
        ExitStack.__init__(self)
        self._remote, self._end, self._position = remote, end, 0
        self._receive: Receive | None = None

    def read_into(self, target: Array, offset: int) -> int:
        remote = self._remote
        if self._receive is None and (kept := remote.kept_at(offset)[0]) is not None:
            count = min(len(kept), len(target))
            target.data[:count] = kept[:count]
            return count
        if offset < self._position or offset + len(target) > self._end:
            return remote.read_into(target, offset)
        if self._receive is None or offset - self._position > _LEAST_REQUEST:
            self.close()
            self._receive = self.enter_context(remote.transport.request(offset, self._end - offset))
        elif offset > self._position:
            self._receive(memoryview(bytearray(offset - self._position)))
        self._receive(target.data)
        self._position, remote.last_received = offset + len(target), object()
        return len(target)
