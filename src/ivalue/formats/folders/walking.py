"""Find the value of a folder or an archive, and account for all else that it holds."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ivalue.errors import Error, FormatError, MissingFileError, RemoteError, brief
from ivalue.formats.file_kinds import (
    READ_KINDS,
    SEALED_KINDS,
    NoCheckpointError,
    kind_of,
    should_be_checkpoint,
)
from ivalue.formats.folders.folder_kinds import LAYOUTS, read_export
from ivalue.formats.folders.hugging_face import CONFIG, PIPELINE_INDEX
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.pt2.recognition import export_root
from ivalue.formats.sharded.index import is_index, read_index
from ivalue.storage.archives import ArchiveFolder
from ivalue.storage.source import Source

ReadFile = Callable[[Source, str, str | None], Any]
"""Gives the value of a file or an archive, from the prefix of its members and the one wanted."""

_NO_CHECKPOINT = "it holds no checkpoint"


def _is_hidden(name: str) -> bool:
    """Such are the files of git and of the hub's client, macOS's metadata, and unfinished saves."""
    return name.startswith(".") or name == "__MACOSX"


def _cause(error: Exception) -> str:
    return str(error.args[-1]) if error.args else "it cannot be opened"


class FolderReader:
    """Reads one folder or archive, with the folders in it."""

    def __init__(self, root: OpenedFolder, read_file: ReadFile) -> None:
        self._root, self._read_file, self._reading = root, read_file, root.reading
        self._account = root.reading.account

    def read(self, member: str | None) -> Any:
        """Return the value of all of it, or of one file or folder in it."""
        try:
            value = self._value(self._root) if member is None else self._member(self._root, member)
            self._root.require_unchanged()
        except NoCheckpointError:
            self._sweep(self._root, "there is no value")
            raise
        self._sweep(self._root, "" if member is None else f"{member} was asked for")
        return value

    def _member(self, folder: OpenedFolder, member: str) -> Any:
        name, _, rest = member.removeprefix("./").strip("/").partition("/")
        if name not in folder.entries and export_root(folder):
            return read_export(folder, member)
        if name not in folder.entries:
            held = brief(list(folder.entries))
            raise MissingFileError(f"there is no member {brief(folder.prefix + name)}, only {held}")
        if folder.entries[name].kind == "folder":
            child = folder.child(name)
            return self._member(child, rest) if rest else self._value(child)
        audit = self._reading.audit
        if not rest and kind_of(folder.head(name)) == "json":
            with folder.borrow(name) as source:
                is_read_as_index = audit is None or is_index(source)
            if is_read_as_index:
                return read_index(folder.read_json(name), folder)
        if not rest and audit is not None:
            audit.examine_folder(folder, [name])
            return None
        return self._file(folder, name, rest or None)

    def _file(self, folder: OpenedFolder, name: str, member: str | None = None) -> Any:
        with folder.open(name) as source:
            return self._read_file(source, f"{folder.prefix}{name}/", member)

    def _value(self, folder: OpenedFolder) -> Any:
        if self._reading.audit is not None:
            self._reading.audit.examine_folder(folder)
            return None
        if isinstance(folder.folder, ArchiveFolder):  # the names decide what the value is
            folder.folder.check_names()
        try:
            found = self._checkpoints(folder)
        except NoCheckpointError as error:
            # A file that had to be one is not. An outer folder must not pass this one over.
            raise FormatError(*error.args).within(error.source or folder.folder.name) from None
        if not found:
            names = list(folder.entries)
            if names and all(name.endswith(".npy") for name in names):
                raise NoCheckpointError("this is a NumPy .npz archive; read it with numpy.load")
            held = brief(names) if names else "nothing"
            raise NoCheckpointError(f"the folder or archive has no checkpoint: it holds {held}")
        return next(iter(found.values())) if len(found) == 1 else found

    def _checkpoints(self, folder: OpenedFolder) -> dict[str, Any]:
        """Return each value by its path below `folder`. The path of the folder itself is empty."""
        for layout in LAYOUTS:
            if layout.matches(folder):
                return {"": layout.read(folder)}
        found: dict[str, Any] = {}
        if is_pipeline := PIPELINE_INDEX in folder.files:
            folder.why_not_used = "it is no part of the weights of the pipeline's components"
        for name in folder.entries:
            # In the Hugging Face cache, the snapshots link to the blobs and give them their names.
            if name == "blobs" and name in folder.folders and "snapshots" in folder.folders:
                folder.child(name).why_not_used = "blobs are read through the links of snapshots"
            elif _is_hidden(name):
                continue
            elif name in folder.folders:
                below = self._checkpoints(folder.child(name))
                if is_pipeline and not below and CONFIG in folder.child(name).files:
                    path = folder.prefix + name
                    self._account.notes.append(f"the component {brief(path)} has no weights")
                found |= {f"{name}/{path}".rstrip("/"): value for path, value in below.items()}
            elif is_pipeline and folder.entries[name].kind == "folder":
                raise FormatError(f"the component {brief(name)} is a link; name what it leads to")
            elif not is_pipeline:
                self._add_if_checkpoint(found, folder, name)
        return {"": found} if is_pipeline and found else found

    def _add_if_checkpoint(self, found: dict[str, Any], folder: OpenedFolder, name: str) -> None:
        try:
            head = folder.head(name)
        except (Error, OSError) as error:
            is_file = folder.entries[name].kind == "file"
            is_damaged = is_file and type(error) is FormatError  # so it may have held anything
            if is_damaged or isinstance(error, RemoteError) or should_be_checkpoint(name, b""):
                raise
            if is_file and not self._account.complete:
                self._account.notes.append(f"not loaded: {folder.prefix}{name}: {_cause(error)}")
            return
        is_expected = should_be_checkpoint(name, head)
        if is_expected or kind_of(head) in READ_KINDS:
            try:
                found[name] = self._file(folder, name)
            except NoCheckpointError:
                if is_expected:
                    raise
                size = folder.entries[name].size
                self._account.add(folder.prefix + name, kind_of(head), size, _NO_CHECKPOINT)

    def _sweep(self, folder: OpenedFolder, reason: str) -> None:
        """Name all that was not used."""
        reason = folder.why_not_used or reason
        for name, entry in folder.entries.items():
            path = folder.prefix + name
            if path in self._account.parts:
                continue
            if name in folder.folders:
                if self._account.complete or name in folder.children:
                    hidden = "it is hidden" * _is_hidden(name)
                    self._sweep(folder.child(name), reason or hidden)
                elif not _is_hidden(name):
                    self._list_files(folder, name, reason or _NO_CHECKPOINT)
            elif not self._account.complete:
                self._account.add(path, "unknown", entry.size, reason or _NO_CHECKPOINT)
            else:
                self._pass_over(folder, name, reason or "it is hidden" * _is_hidden(name))

    def _list_files(self, folder: OpenedFolder, name: str, reason: str) -> None:
        """Name the files of a folder beside the value, where sentence-transformers keeps layers."""
        with suppress(Error, OSError):  # the value does not depend on it
            for file in (child := folder.child(name)).files:
                if (path := child.prefix + file) not in self._account.parts:
                    self._account.add(path, "unknown", child.entries[file].size, reason)

    def _pass_over(self, folder: OpenedFolder, name: str, reason: str) -> None:
        path, size = folder.prefix + name, folder.entries[name].size
        try:
            if folder.entries[name].kind == "folder":
                raise FormatError("links to folders are not followed")
            head = folder.head(name)
        except (Error, OSError) as error:
            self._account.add(path, "unknown", size, _cause(error))
            return
        kind = kind_of(head)
        if kind in SEALED_KINDS:
            reason = f"{kind} is not unpacked"
        elif kind not in READ_KINDS or not reason:
            reason = _NO_CHECKPOINT
        self._account.add(path, kind, size, reason)
