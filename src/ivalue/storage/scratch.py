"""Room for bytes that are too many to keep in memory."""

from __future__ import annotations

import mmap
import operator
import os
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import IO, Any

from ivalue.storage.media import Disk
from ivalue.storage.source import Source, source_in_memory
from ivalue.storage.threads import in_parallel

MOST_IN_MEMORY = 32 << 20
_PIECES_AT_ONCE = 8


def _reserved(size: int) -> IO[bytes]:
    """Open a temporary file of this size. It has no name, and so goes with the process."""
    import tempfile

    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        if hasattr(os, "posix_fallocate"):  # a full disk is an error here, and a crash later
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
    except OSError as error:
        file.close()
        problem = f"{error.strerror}; this takes {size:,} bytes in TMPDIR"
        raise OSError(error.errno, problem, tempfile.gettempdir()) from None
    return file


def mapped_scratch(size: int) -> mmap.mmap:
    with _reserved(size) as file:
        return mmap.mmap(file.fileno(), size)


def _source_of(file: IO[bytes], size: int, name: str) -> Source:
    source = Source(Disk(file, size), 0, size, name)
    source.release = lambda source: file.close()
    return source


def spooled_source(pieces: Iterable[bytes], name: str) -> Source:
    """Return the bytes of all the pieces, whose size is not known beforehand."""
    pending, kept, size = iter(pieces), list[bytes](), 0
    for piece in pending:
        kept.append(piece)
        if (size := size + len(piece)) > MOST_IN_MEMORY:
            break
    else:
        return source_in_memory(b"".join(kept), name)
    import tempfile

    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        while kept:  # the next pieces are made while the last are written
            steps: list[Any] = [
                partial(list, islice(pending, _PIECES_AT_ONCE)),
                partial(file.writelines, kept),
            ]
            kept, _ = in_parallel(operator.call, steps, MOST_IN_MEMORY)
        file.flush()
    except BaseException:
        file.close()
        raise
    return _source_of(file, file.tell(), name)
