"""The audit that `verify` gives to the readers."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from ivalue.formats.audit import archives, files, pickles, unreadable
from ivalue.formats.audit.findings import AuditLog
from ivalue.formats.reading import Reading
from ivalue.storage.source import Source


class Auditor(AuditLog):
    """Readers lie below the checks, which themselves read files. This joins the two."""

    def watching(self, source: Source, start: int, builder: Any) -> AbstractContextManager[None]:
        return pickles.auditing(source, start, builder, self)

    def check_stream(self, source: Source, format: str, reading: Reading) -> None:
        from ivalue.formats.audit.other_readers import audit_stream

        audit_stream(source, format, reading, self)

    def check_archive(self, archive: Any, reading: Reading) -> None:
        archives.audit_archive(archive, reading, self)

    def check_zip(self, directory: Any, reader: Any) -> None:
        archives.audit_records(directory, reader, self)

    def check_tar(self, source: Source, end: int, reading: Reading) -> None:
        from ivalue.formats.audit.other_readers import audit_tar_archive

        audit_tar_archive(source, end, reading, self)

    def check_failed(self, source: Source, format: str | None, reading: Reading) -> None:
        unreadable.search_failed_file(source, format, reading, self)

    def examine(self, source: Source, name: str, reading: Reading) -> None:
        files.examine(source, name, reading, self, is_expected=False)

    def examine_bytes(self, data: bytes, path: str | None, reading: Reading) -> None:
        files.look_into_bytes(data, path, reading, self)

    def examine_folder(self, folder: Any, names: Iterable[str] | None = None) -> None:
        from ivalue.formats.audit import folders

        if names is None:
            folders.audit_folder(folder, self)
        else:
            folders.audit_files(folder, names, self)
