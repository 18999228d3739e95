"""Look at a file that is no zip archive as other readers would take it."""

from __future__ import annotations

import tarfile

from ivalue.errors import Error, RemoteError
from ivalue.formats.audit.findings import AuditLog
from ivalue.formats.file_kinds import HEAD_BYTES, is_tar_header, is_unmarked_pickle
from ivalue.formats.pickle.pickles import pickles_in
from ivalue.formats.reading import Reading
from ivalue.storage.source import Source


def _run_as_pickle(source: Source, reading: Reading) -> None:
    """Note the names that `pickle` would meet, and call, before it failed."""
    try:
        if is_unmarked_pickle(source):
            pickles_in(source, reading).value()
    except RemoteError:
        raise
    except Error:
        pass


def audit_stream(source: Source, format: str, reading: Reading, audit: AuditLog) -> None:
    """Note what `torch.load` and `pickle` would find, where one file is two formats at once."""
    if format in ("safetensors", "tar"):
        _run_as_pickle(source, reading)
    if format != "tar" and is_tar_header(source.peek(0, HEAD_BYTES)):
        audit.damaged.append(("the file is also a tar file, which torch would read instead", None))
    if audit.asks_safe_mode:
        from ivalue.formats.zip.safe_mode import refusal_of_stream

        audit.note_refusal(refusal_of_stream(source, format))


def audit_tar_archive(source: Source, end: int, reading: Reading, audit: AuditLog) -> None:
    """Look at a tar archive of files, whose last member stops at `end`, beyond its members."""
    with reading.nesting.parsing(0):
        _run_as_pickle(source, reading)  # its first name could be a pickle
    padding = source.peek(end, tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE).count(0)
    audit.note_unexplained("after the archive", source.size - end - padding)
