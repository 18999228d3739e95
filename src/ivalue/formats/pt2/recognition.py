"""Recognise an archive of `torch.export.save`, without the cost of importing its reader."""

from __future__ import annotations

from ivalue.formats.opened_folder import OpenedFolder

FLAT_PROGRAM, MARK = "serialized_exported_program.json", "archive_format"


def export_root(folder: OpenedFolder) -> OpenedFolder | None:
    """Return the folder that holds the parts of the archive, if this is one and is unread."""
    if len(folder.entries) == 1 and folder.folders:  # it has the file's name, and may be hidden
        folder = folder.child(*folder.folders)
    marks = [folder.prefix + name for name in (MARK, FLAT_PROGRAM) if name in folder.files]
    return folder if marks and marks[0] not in folder.reading.account.parts else None
