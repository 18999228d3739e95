"""Audit every file of a folder or an archive. One bad file never hides what the others hold."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ivalue.errors import LimitError, UsageError
from ivalue.formats.audit.files import FAILURES, examine
from ivalue.formats.audit.findings import AuditLog
from ivalue.formats.file_kinds import NoCheckpointError
from ivalue.formats.folders.folder_kinds import LAYOUTS
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.reading import SeveralValuesError
from ivalue.storage.folders import LocalFolder

_WORTH_PROCESSES = 32


def audit_folder(folder: OpenedFolder, audit: AuditLog) -> None:
    """Check that the files of a known layout fit together, and then read those that are left."""
    read = folder.reading.account.parts
    with audit.of_part(folder.prefix.rstrip("/"), folder.reading):
        try:
            layout = next((each for each in LAYOUTS if each.matches(folder)), None)
            # The layout of the folder above may have read all its files.
            is_read = folder.files and all(folder.prefix + name in read for name in folder.files)
            if layout and not is_read:
                audit.name_damaged_tensors(layout.read(folder))
        except SeveralValuesError:
            pass  # each is read below
        except UsageError:
            raise
        except FAILURES as error:
            part = audit.note_error(error)
            if isinstance(error, NoCheckpointError):  # it may be an archive, to be looked into
                read.pop(part, None)
        try:
            names = [name for name in folder.entries if folder.prefix + name not in read]
            work = partial(_audit_entries, folder, audit)
            is_local = isinstance(folder.folder, LocalFolder)
            if audit.processes > 1 and is_local and len(names) >= _WORTH_PROCESSES:
                from ivalue.formats.audit.workers import run_in_processes

                run_in_processes(work, names, folder.reading, audit)
            else:
                work(names)
        except FAILURES as error:
            audit.note_error(error)


def _audit_entries(folder: OpenedFolder, audit: AuditLog, names: Iterable[str]) -> None:
    for name in names:
        if name in folder.folders:
            try:
                audit_folder(folder.child(name), audit)
            except LimitError as error:
                audit.note_error(error)
        elif _leads_to_folder_below(folder, name):
            reason = "a link to a folder that is checked"
            folder.reading.account.add(folder.prefix + name, "link", None, reason)
        else:
            audit_files(folder, [name], audit)


def _leads_to_folder_below(folder: OpenedFolder, name: str) -> bool:
    entry, local = folder.entries[name], folder.folder
    if entry.kind != "folder" or entry.real_path is None or not isinstance(local, LocalFolder):
        return False
    return Path(entry.real_path).is_relative_to(os.path.realpath(local.path))


def audit_files(folder: OpenedFolder, names: Iterable[str], audit: AuditLog) -> None:
    """Examine those of the files that have not been read yet."""
    reading = folder.reading
    for name in names:
        if (path := folder.prefix + name) in reading.account.parts:
            continue
        try:
            with folder.open(name) as source:
                examine(source, name, reading, audit, is_expected=False)
        except FAILURES as error:  # a link to elsewhere, a device, or a file that is out of reach
            reading.account.add(path, "unknown", None)
            with audit.of_part(path, reading):
                audit.unread.append(str(error.args[-1]) if error.args else "it cannot be opened")
