"""Account for every byte of a zip archive, and check every CRC."""

from __future__ import annotations

from typing import Any

from ivalue.formats.pickle.pickles import unpickle
from ivalue.formats.reading import Audit, Reading
from ivalue.formats.zip.archive import Archive
from ivalue.formats.zip.directory import Record

_SETTINGS = (".format_version", ".storage_alignment", ".data/serialization_id", "version")
_LONGEST_SETTING = 64
_LONGEST_DESCRIPTOR = 24  # the CRC and sizes that may trail a record
_CODE = (
    *("code/", "traced_inputs", "bytecode", "callstack_debug_map.pkl", "mobile_debug"),
    *("model.json", "libs.py", "tensors/"),  # before torch 1.3
)


def read_script_as_data(archive: Archive, reading: Reading) -> Any:
    """Run the pickles of a TorchScript archive with its classes left foreign."""
    values = {
        name: archive.unpickle(name, reading)
        for name in ("constants", "data")
        if f"{name}.pkl" in archive
    }
    if "attributes.pkl" in archive:
        data = archive.read_pickle("attributes.pkl")
        unpickle(data, 0, len(data), reading, lambda number: number)
    # The archive's own classes are its code, which is reported as that.
    for name in [name for name in reading.foreign_names if name.startswith("__torch__.")]:
        del reading.foreign_names[name]
    return values.get("data")


def _is_explained(archive: Archive, name: str | None, record: Record) -> bool:
    if name is None:
        return False
    if name in (*_SETTINGS, "byteorder", ".data/version"):
        return record.size <= _LONGEST_SETTING
    return name in archive.used or (archive.is_script and name.startswith(_CODE))


def audit_archive(archive: Archive, audit: Audit) -> None:
    """Note what the archive holds beside the value that has been read from it."""
    records = archive.directory.records
    names = {record: name for name, record in archive.records.items()}
    if archive.is_script:
        audit.model_code.append("TorchScript source")
    gaps = records[0].offset + archive.directory.spare_bytes
    for record, fault in archive.reader.faults(records).items():
        audit.damaged.append((str(fault), archive.used.get(names.get(record, ""))))
    for record, offset in zip(records, archive.reader.data_offsets(records), strict=True):
        audit.checked_records += record.crc != 0
        audit.unchecked_records += record.crc == 0 and record.size > 0
        if not _is_explained(archive, names.get(record), record):
            audit.note_unexplained(
                f"in the member {record.name.decode(errors='replace')}", record.size
            )
        gap = record.limit - offset - record.stored_size
        gaps += gap if gap > _LONGEST_DESCRIPTOR else 0
    audit.note_unexplained("outside the records", gaps)
    if audit.asks_safe_mode:
        from ivalue.formats.zip.safe_mode import refusal_of_archive

        audit.note_refusal(refusal_of_archive(archive))
