"""Read the value of one checkpoint file, in the format that its content shows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ivalue.errors import FormatError, LimitError
from ivalue.formats.file_kinds import (
    HEAD_BYTES,
    NoCheckpointError,
    OtherArchiveError,
    describe_unknown,
    format_of,
    recognise,
)
from ivalue.formats.pickle.legacy import read_legacy
from ivalue.formats.pickle.pickles import pickles_in
from ivalue.formats.reading import Reading, UnreadFormatError
from ivalue.formats.zip.archive import Archive, ZipArchive
from ivalue.storage.source import Source, joined_archives
from ivalue.values.collector import collector_paused

ScriptReader = Callable[[Archive, Reading], Any]

_WORTH_PAUSING = 4 << 10
DATA_PER_STEP = 64  # of the budget for keys and indices; a zip's pickle is counted separately


def read_source(source: Source, reading: Reading, members_at: str | None = None) -> Any:
    """Return the value that `source` holds. It is no archive of other files.

    The records of a zip go into the account under the prefix `members_at`, if there is one.
    """
    if source.size < _WORTH_PAUSING:
        return _read_source(source, reading, members_at)
    with collector_paused():
        return _read_source(source, reading, members_at)


def _read_source(source: Source, reading: Reading, members_at: str | None) -> Any:
    head = source.peek(0, HEAD_BYTES)
    found = format_of(head)
    try:
        if found == "zip":
            return _read_zip(source, reading, members_at)
        return _read_stream(source, head, found, reading)
    except (FormatError, LimitError) as error:
        if reading.audit is not None and not isinstance(error, OtherArchiveError):
            reading.audit.check_failed(source, found, reading)
        raise


def _read_stream(source: Source, head: bytes, found: str | None, reading: Reading) -> Any:
    if found == "tar":
        from ivalue.formats.tar import read_tar, require_checkpoint

        require_checkpoint(source)
    if found is not None:
        reading.formats[found] = None
    with reading.nesting.parsing(source.size) as room:
        reading.budget.allow_for(room)
        if found == "tar":
            value, end = read_tar(source, reading), source.size
        elif found == "safetensors":
            from ivalue.formats.safetensors.reader import read_safetensors

            value, end = read_safetensors(source, reading)
        elif found == "legacy":
            value, end = read_legacy(pickles_in(source, reading))
        elif found == "pickle":
            value, end = _read_pickle(source, reading)
        else:
            value, end = _read_unmarked(source, head, reading)
            reading.formats["pickle"] = None
        _check_rest(source, end, found or "pickle", reading)
        if reading.audit is not None:
            reading.audit.check_stream(source, found or "pickle", reading)
    return value


def _read_zip(source: Source, reading: Reading, members_at: str | None) -> Any:
    archive = ZipArchive(source, reading)
    reading.budget.allow_for(source.size // DATA_PER_STEP)
    value = read_archive(archive, reading)
    if members_at is not None and (reading.account.complete or archive.has_other_files):
        archive.add_to_account(members_at)
    if reading.audit is not None:
        archive.reader.progress = reading.progress
        reading.audit.check_archive(archive, reading)
    return value


def read_archive(archive: Archive, reading: Reading) -> Any:
    """Return the value of `torch.save`, or what `reading` makes of a TorchScript archive."""
    reading.formats["torchscript" if archive.is_script else "zip"] = None
    if not archive.is_script:
        return archive.unpickle("data", reading)
    if reading.read_script is None:
        raise FormatError("expected a checkpoint, got a TorchScript archive")
    if reading.audit is not None:
        reading.audit.model_code.append("TorchScript source")
    return reading.read_script(archive, reading)


def _read_pickle(source: Source, reading: Reading) -> tuple[Any, int]:
    stream = pickles_in(source, reading)
    try:
        return stream.value(), stream.position
    except FormatError:
        if "joblib.numpy_pickle.NumpyArrayWrapper" in reading.foreign_names:
            raise UnreadFormatError(
                "the file is from joblib.dump, whose arrays only joblib reads"
            ) from None
        raise


def _read_unmarked(source: Source, head: bytes, reading: Reading) -> tuple[Any, int]:
    """The two oldest pickle protocols have no signature, so they are the last guess."""
    if (cause := recognise(head)) is not None:
        raise NoCheckpointError(cause)
    try:
        value, end = _read_pickle(source, reading)
    except FormatError:
        raise NoCheckpointError(describe_unknown(head)) from None
    if end < source.size and not source.may_continue:
        raise NoCheckpointError(describe_unknown(head))
    return value, end


def _check_rest(source: Source, end: int, format: str, reading: Reading) -> None:
    if end == source.size:
        return
    if reading.salvages:
        if end < source.size:
            reading.account.notes.append(
                f"not read: the last {source.size - end:,} bytes of {source.name}"
            )
        return
    following = format_of(source.peek(end, HEAD_BYTES))
    if source.may_continue and (following is not None or format == "legacy"):
        source.consumed = end
    elif following is not None:
        raise joined_archives()
    elif format == "legacy" and reading.audit is not None:
        reading.audit.note_unexplained("after the last storage", source.size - end)
    elif format != "legacy":
        raise FormatError(
            f"the file is damaged: {source.size - end} bytes follow its {format} data"
        )
