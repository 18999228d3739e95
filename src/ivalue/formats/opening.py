"""The one way into any input: a checkpoint, index, folder or archive, or one inside another."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import Any

from ivalue.errors import Error, FormatError, UsageError, brief
from ivalue.formats.checkpoint import read_source
from ivalue.formats.file_kinds import (
    CHUNKS_SUFFIX,
    COMPRESSIONS,
    HEAD_BYTES,
    READ_KINDS,
    NoCheckpointError,
    OtherArchiveError,
    is_unmarked_pickle,
    kind_of,
)
from ivalue.formats.reading import Access, Reading, UnreadFormatError
from ivalue.formats.zip.archive import ZipArchive
from ivalue.storage.folders import Folder
from ivalue.storage.source import Source


def read_input(found: Source | Folder, reading: Reading, member: str | None = None) -> Any:
    """Return the value of what the caller named, and leave its parts in the account."""
    if isinstance(found, Folder):
        try:
            return _read_folder(found, reading, "", member)
        except Error as error:
            if not (error.source or "").startswith(found.name):
                error.within(found.name)
            raise
    with reading.files.using(found) as source:
        reading.nesting.store(source.size)
        kind = kind_of(source.peek(0, HEAD_BYTES))
        if reading.account.complete:
            reading.account.add_input(os.path.basename(source.name), kind, source.size)
        if kind == "json" and member is None:
            return _read_index(source, os.path.basename(source.name), reading)
        return read_file(source, reading, "", member, kind)


def read_file(
    source: Source, reading: Reading, prefix: str, member: str | None, kind: str | None = None
) -> Any:
    """Return the value of a checkpoint or an archive, whose members' names start with `prefix`."""
    kind = kind or kind_of(source.peek(0, HEAD_BYTES))
    if kind in COMPRESSIONS:
        return _read_compressed(source, reading, prefix, member, kind)
    try:
        if member is not None and kind == "zip":
            _require_no_other_files(source, reading)
        value = read_source(source, reading, prefix)
    except OtherArchiveError:
        pass
    except FormatError:
        if source.name.endswith(CHUNKS_SUFFIX):
            raise UnreadFormatError(
                "the file is one rank's part of a distributed checkpoint, and cannot be read "
                "alone; name its folder"
            ) from None
        raise
    else:
        if member is not None:
            raise UsageError(f"this is one checkpoint, so it has no member {brief(member)}")
        if source.name.endswith(CHUNKS_SUFFIX) or _may_be_of_ranks(value, reading):
            from ivalue.formats.ranks.partial_files import note_if_part

            note_if_part(value, source.name, reading)
        return value
    with reading.nesting.deeper():
        return _read_folder(_as_folder(source, kind, reading), reading, prefix, member)


def _require_no_other_files(source: Source, reading: Reading) -> None:
    if ZipArchive(source, reading.aside(Access.SKIPPED)).has_other_files:
        raise OtherArchiveError("members were appended to the checkpoint")


def _may_be_of_ranks(value: Any, reading: Reading) -> bool:
    return (
        (isinstance(value, dict) and "ds_version" in value)
        or "DCP_SHARDING_INFO" in reading.metadata
        or any(name.startswith("torch.distributed.") for name in reading.foreign_names)
    )


def _as_folder(source: Source, kind: str, reading: Reading) -> Folder:
    if reading.audit is not None:
        reading.audit.note_refusal("it is an archive of other files")
    if kind == "zip":
        from ivalue.formats.zip.members import ZipFolder

        return ZipFolder(source, reading)
    from ivalue.storage.archives import TarFolder

    folder = TarFolder(source, reading.nesting.expand, reading.nesting.count_members)
    if reading.audit is not None:
        reading.audit.check_tar(source, folder.end, reading)
    return folder


def _read_folder(folder: Folder, reading: Reading, prefix: str, member: str | None) -> Any:
    from ivalue.formats.folders.walking import FolderReader
    from ivalue.formats.opened_folder import OpenedFolder

    def read_member(source: Source, prefix: str, member: str | None) -> Any:
        return read_file(source, reading, prefix, member)

    return FolderReader(OpenedFolder(folder, prefix, reading), read_member).read(member)


def _read_compressed(
    source: Source, reading: Reading, prefix: str, member: str | None, kind: str
) -> Any:
    from ivalue.storage.archives import decompressed
    from ivalue.storage.scratch import spooled_source

    def counted(pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            reading.nesting.expand(len(piece), f"the content of the {kind} file")
            yield piece

    if reading.audit is not None:
        reading.audit.note_refusal(f"it is compressed with {kind}")
    with reading.nesting.deeper():
        with closing(decompressed(source, kind)) as pieces:
            first = next(counted(pieces), b"")
            inner = kind_of(first[:HEAD_BYTES])
            # Old pickles have no signature, but not every log or data set is unpacked to see.
            may_be_pickle = inner in ("text", "binary") and not prefix
            if inner not in READ_KINDS and not may_be_pickle and reading.audit is None:
                raise NoCheckpointError(f"the {kind} file holds no checkpoint, but {inner}")
            content = spooled_source(chain([first], counted(pieces)), f"its {kind} content")
        with reading.files.using(content):
            if reading.audit is not None and member is None:
                name = os.path.splitext(os.path.basename(source.name))[0]
                reading.audit.examine(content, name, reading)
                return None
            if inner not in READ_KINDS and not is_unmarked_pickle(content):
                raise NoCheckpointError(f"the {kind} file holds no checkpoint, but {inner}")
            return read_file(content, reading, prefix, member, inner)


def _read_index(source: Source, name: str, reading: Reading) -> Any:
    from ivalue.formats.opened_folder import OpenedFolder, parse_json
    from ivalue.formats.sharded.index import read_index

    if source.parent is None:
        raise FormatError("the file is JSON; an index of shards must be given by its path")
    folder = OpenedFolder(source.parent(), "", reading)
    folder.allow_links_beside(name)
    # A local index is opened again, so that the folder notices if it is replaced meanwhile.
    try:
        index = parse_json(source, reading) if source.is_remote else folder.read_json(name)
    except Error as error:
        error.source = None  # the caller names the input
        raise
    reading.account.parts.pop(name, None)  # it is there as the input
    try:
        value = read_index(index, folder)
    except Error:
        listed = index.get("weight_map") if isinstance(index, dict) else None
        if reading.audit is not None and isinstance(listed, dict):  # one bad shard hides no other
            reading.audit.examine_folder(folder, [n for n in listed.values() if type(n) is str])
        raise
    folder.require_unchanged()
    return value
