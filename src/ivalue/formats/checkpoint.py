"""Tell the format of a file from its content, and read its value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ivalue.errors import FormatError
from ivalue.formats.pickle.legacy import is_legacy, read_legacy
from ivalue.formats.pickle.pickles import pickles_in
from ivalue.formats.reading import Reading
from ivalue.formats.zip.archive import Archive
from ivalue.formats.zip.layout import LOCAL_HEADER
from ivalue.storage.source import Readable, Source, joined_archives, open_source
from ivalue.values.collector import collector_paused

ScriptReader = Callable[[Archive, Reading], Any]

HEAD_BYTES = 512
_DATA_PER_STEP = 64  # a zip's pickle earns for itself; its data needs a little, for sparse indices


def format_of(head: bytes) -> str | None:
    """Name the format of the file that starts with `head`."""
    if head.startswith(LOCAL_HEADER.signature):
        return "zip"
    # The length of a safetensors header can spell any of the shorter signatures.
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        return "safetensors"
    if is_legacy(head):
        return "legacy"
    if head[257:262] == b"ustar":
        return "tar"
    return "pickle" if head[:1] == b"\x80" and b"\x02" <= head[1:2] <= b"\x05" else None


def _no_scripts(archive: Archive, reading: Reading) -> Any:
    raise FormatError("expected a checkpoint, got a TorchScript archive")


def read_file(given: Readable, reading: Reading) -> Any:
    """Return the value of one file that is not a TorchScript archive."""
    with open_source(given) as source:
        return read_source(source, reading)


@collector_paused()
def read_source(source: Source, reading: Reading, read_script: ScriptReader = _no_scripts) -> Any:
    """Return the value that `source` holds. A TorchScript archive goes to `read_script`."""
    head = source.peek(0, HEAD_BYTES)
    found = format_of(head)
    reading.budget.earn(source.size // _DATA_PER_STEP if found == "zip" else source.size)
    if found == "zip":
        return _read_archive(Archive(source), reading, read_script)
    reading.formats[found or "pickle"] = None
    if found == "tar":
        from ivalue.formats.tar import read_tar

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
    _check_rest(source, end, found or "pickle", reading)
    if reading.audit is not None:
        from ivalue.formats.stream_audit import audit_stream

        audit_stream(source, found or "pickle", reading, reading.audit)
    return value


def _read_archive(archive: Archive, reading: Reading, read_script: ScriptReader) -> Any:
    reading.formats["torchscript" if archive.is_script else "zip"] = None
    value = (
        read_script(archive, reading) if archive.is_script else archive.unpickle("data", reading)
    )
    if reading.audit is not None:
        from ivalue.formats.zip.audit import audit_archive

        archive.reader.progress = reading.progress
        audit_archive(archive, reading.audit)
    return value


def _read_pickle(source: Source, reading: Reading) -> tuple[Any, int]:
    stream = pickles_in(source, reading)
    try:
        return stream.value(), stream.position
    except FormatError:
        if "joblib.numpy_pickle.NumpyArrayWrapper" in reading.foreign_names:
            raise FormatError(
                "the file is from joblib.dump, whose arrays only joblib reads"
            ) from None
        raise


def _read_unmarked(source: Source, head: bytes, reading: Reading) -> tuple[Any, int]:
    """The two oldest pickle protocols have no signature, so they are the last guess."""
    from ivalue.formats.other_formats import describe_unknown, recognise

    if (cause := recognise(head)) is not None:
        raise FormatError(cause)
    try:
        value, end = _read_pickle(source, reading)
    except FormatError:
        raise FormatError(describe_unknown(head)) from None
    if end < source.size and not source.may_continue:
        raise FormatError(describe_unknown(head))
    return value, end


def _check_rest(source: Source, end: int, format: str, reading: Reading) -> None:
    if end == source.size:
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
