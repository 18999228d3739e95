"""Account for every byte of a zip archive, and check every CRC."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ivalue.errors import FormatError
from ivalue.formats.audit.findings import AuditLog
from ivalue.formats.audit.pickles import look_for_danger
from ivalue.formats.pickle.pickles import unpickle
from ivalue.formats.reading import Reading, UnreadFormatError
from ivalue.formats.zip.archive import SETTINGS, Archive, ZipArchive
from ivalue.formats.zip.directory import Directory, Record
from ivalue.formats.zip.record_data import RecordReader
from ivalue.storage.source import source_in_memory

_LONGEST_DESCRIPTOR = 24  # the CRC and sizes that may trail a record
_FILE_OPERATOR = re.compile(rb"\b(?:torch|ops\.aten)\.(save|from_file)\(.{0,200}")
_MAIN_RECORDS = {"data.pkl", "constants.pkl", "attributes.pkl", "bytecode.pkl", "model.json"}


def read_script_as_data(archive: Archive, reading: Reading) -> Any:
    """Run the pickles of a TorchScript archive with its classes left foreign."""
    values = {
        name: archive.unpickle(name, reading)
        for name in ("constants", "data")
        if f"{name}.pkl" in archive
    }
    if "attributes.pkl" in archive:
        data = archive.read_pickle("attributes.pkl")
        unpickle(data, reading, lambda number: number)
    if isinstance(reading.audit, AuditLog):
        _audit_code(archive, reading.audit)
    # The archive's own classes are its code, which is reported as that.
    for name in [name for name in reading.foreign_names if name.startswith("__torch__.")]:
        del reading.foreign_names[name]
    return values.get("data")


def _audit_code(archive: Archive, audit: AuditLog) -> None:
    """Find the operators that reach files, and names in the pickles that only C++ should read."""
    code = [name for name in archive.names if archive.kind_if_used(name) == "code"]
    for name, data in archive.read_all(n for n in code if n.endswith((".py", ".pkl"))).items():
        if name.endswith(".pkl"):
            look_for_danger(source_in_memory(data), audit)
        elif (call := _FILE_OPERATOR.search(data)) is not None:
            audit.note_dangerous(f"{name} reads or writes files", call[0].decode(errors="replace"))


def audit_records(
    directory: Directory, reader: RecordReader, audit: AuditLog, storages: Mapping[Record, Any] = {}
) -> None:
    """Check every CRC of a zip file, and count the bytes that are in no record."""
    records = directory.records
    gaps = directory.spare_bytes + (records[0].offset if records else 0)
    offsets = reader.data_offsets(records)
    for record, fault in reader.faults(records, offsets=offsets).items():
        if isinstance(fault, UnreadFormatError):
            audit.unread.append(str(fault))
            audit.checked_records -= record.crc != 0
        else:
            audit.damaged.append((str(fault), storages.get(record)))
    for record, offset in zip(records, offsets, strict=True):
        audit.checked_records += record.crc != 0
        audit.unchecked_records += record.crc == 0 and record.size > 0
        gap = record.limit - offset - record.stored_size
        gaps += gap if gap > _LONGEST_DESCRIPTOR else 0
    audit.note_unexplained("outside the records", gaps)


def _could_be_read_instead(archive: ZipArchive, record: Record) -> bool:
    """Whether another reader might take a record that we did not use for one that decides.

    torch's reader finds the root folder by the first entry, ignores case, and ends names at a NUL.
    """
    path = record.name.replace(b"\\", b"/").decode("latin-1")
    root = archive.root.decode("latin-1")
    if archive.is_script and path.startswith(root + "extra/"):
        return False
    is_setting = path.lower() in (root.lower() + name for name in SETTINGS)
    is_miscased = is_setting and path.removeprefix(root) not in SETTINGS
    return is_miscased or "\0" in path or path.lower().rpartition("/")[2] in _MAIN_RECORDS


def _examine_member(
    archive: ZipArchive, record: Record, name: str, reading: Reading, audit: AuditLog
) -> None:
    from ivalue.formats.zip.members import content_of

    part = f"{audit.part}/" * bool(audit.part) + record.name.decode(errors="replace")
    refusal, formats = audit.safe_mode_refusal, dict(reading.formats)
    # Damage to the record is reported with its CRC.
    with (
        suppress(FormatError),
        content_of(record, archive.source, archive.reader) as content,
        audit.of_part(part, reading),
        reading.nesting.deeper(),
    ):
        audit.examine(content, name, reading)
    audit.safe_mode_refusal, reading.formats = refusal, formats


def audit_archive(archive: ZipArchive, reading: Reading, audit: AuditLog) -> None:
    """Note what the archive holds beside the value that has been read from it."""
    for record in archive.unused_records():
        if _could_be_read_instead(archive, record):
            problem = "may be read by torch in place of the one that was checked"
            audit.damaged.append((str(record.damaged(problem)), None))
        name = record.name.decode(errors="replace")
        is_extra = archive.is_script and record.name.startswith(archive.root + b"extra/")
        if not is_extra:
            audit.note_unexplained(f"in the member {name}", record.size)
        if record.size:
            _examine_member(archive, record, "" if is_extra else name, reading, audit)
    if b"\0" in archive.root:
        audit.damaged.append(("the name of the root folder has a NUL in it", None))
    storages = {record: archive.used.get(name) for name, record in archive.records.items()}
    audit_records(archive.directory, archive.reader, audit, storages)
    if audit.asks_safe_mode:
        from ivalue.formats.zip.safe_mode import refusal_of_archive

        audit.note_refusal(refusal_of_archive(archive))
