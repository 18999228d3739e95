"""Judge one file by its content. Its name can make that stricter, and never more lenient."""

from __future__ import annotations

import io
import re
import zlib
from contextlib import suppress
from typing import Any

import numpy as np

from ivalue.errors import Error, FormatError, UsageError
from ivalue.formats.audit.configs import audit_agent, audit_config
from ivalue.formats.audit.findings import AuditLog
from ivalue.formats.audit.pickles import START_BYTES, look_for_danger
from ivalue.formats.audit.unreadable import search_zip
from ivalue.formats.file_kinds import (
    HEAD_BYTES,
    READ_KINDS,
    SEALED_KINDS,
    NoCheckpointError,
    describe_unknown,
    format_of,
    is_failed_download,
    is_from_macos,
    is_unmarked_pickle,
    kind_of,
    recognise,
    should_be_checkpoint,
)
from ivalue.formats.opening import read_file
from ivalue.formats.pickle.pickles import pickles_in
from ivalue.formats.reading import Access, Reading, UnreadFormatError
from ivalue.storage.source import Source, source_in_memory

FAILURES = (Error, OSError, MemoryError)

_OTHER_MODELS = ("hdf5", "gguf", "onnx", "flatbuffer")
_MODEL_SUFFIXES = (
    *(".bin", ".onnx", ".pb", ".tflite", ".msgpack", ".engine", ".mlmodel", ".joblib"),
    *(".npy", ".npz", ".gguf", ".h5", ".keras", ".ptl", ".pte"),
)
_CODE_SUFFIXES = (".py", ".pyw", ".pyc", ".ipynb", ".so", ".dll", ".dylib", ".pyd")
_CODE = {
    "a compiled library or program": rb"\x7fELF|MZ.{0,500}PE\0\0|[\xce\xcf]\xfa\xed\xfe|"
    rb"\xca\xfe\xba\xbe",
    "compiled Python": rb".[\x0d\x0e]\r\n[\0-\x03]\0\0\0",
    "a Python script": rb"#![^\n]*python",
}
_GIT_OBJECT = re.compile(rb"(blob|tree|commit|tag) \d+\0")
_END_OF_ZIP = re.compile(rb"PK\x05\x06\0{4}")
_ZIP_TAIL = 22 + (1 << 16)  # the end record and its longest comment: `zipfile` searches as far


def examine(
    source: Source, name: str, reading: Reading, audit: AuditLog, is_expected: bool
) -> None:
    """Audit the file that is the current part, or list it as passed over.

    If it `is_expected` to be a checkpoint, or has the name of one, anything else is damage.
    """
    head = source.peek(0, HEAD_BYTES)
    kind = kind_of(head)
    try:
        if kind in READ_KINDS:
            is_expected = is_expected or should_be_checkpoint(name, head)
            _read_checkpoint(source, kind, reading, audit, is_expected)
        elif kind == "npy":
            _read_array_file(source, reading, audit)
        elif is_unmarked_pickle(source):
            reading.formats["pickle"] = None
            _read_pickles(source, 0, reading, audit)
        else:
            _examine_other(source, name, head, reading, audit, is_expected)
    except UsageError:
        raise
    except FAILURES as error:
        audit.note_error(error)


def _read_checkpoint(
    source: Source, kind: str, reading: Reading, audit: AuditLog, is_expected: bool
) -> None:
    """Read a checkpoint, or an archive that may hold some."""
    prefix, before = audit.part + "/" * bool(audit.part), len(audit.findings)
    outer, reading.formats = reading.formats, {}
    try:
        audit.name_damaged_tensors(read_file(source, reading, prefix, None, kind))
        if is_expected and not reading.formats and len(audit.findings) == before:
            raise NoCheckpointError(f"the {kind} file holds no checkpoint")
    finally:
        reading.formats = outer | reading.formats


def _read_pickles(source: Source, start: int, reading: Reading, audit: AuditLog) -> None:
    audit.note_refusal("it is a pickle file")
    with reading.nesting.parsing(source.size) as room:
        reading.budget.allow_for(room)
        stream = pickles_in(source, reading)
        stream.position = start
        stream.value()
    rest = source.part(stream.position, source.size - stream.position)
    audit.note_unexplained("after the pickle", rest.size)
    look_for_danger(rest.part(0, min(rest.size, START_BYTES)), audit, START_BYTES)


def _read_array_file(source: Source, reading: Reading, audit: AuditLog) -> None:
    """A `.npy` file holds plain numbers, or a pickle if its dtype has objects."""
    reading.formats["npy"] = None
    audit.note_refusal("it is a NumPy array file")
    file, npy = io.BytesIO(source.peek(0, START_BYTES)), np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read: Any = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    except Exception as error:  # of the several parsers that NumPy tries
        raise FormatError(f"the header of the array is damaged: {str(error)[:200]}") from None
    if dtype.hasobject:
        _read_pickles(source, file.tell(), reading, audit)
    else:
        size = int(np.prod(shape, dtype=object)) * dtype.itemsize
        source.require(file.tell(), min(size, 1 << 63), "the array")
        audit.note_unexplained("after the array", source.size - file.tell() - size)


def _examine_other(
    source: Source, name: str, head: bytes, reading: Reading, audit: AuditLog, is_expected: bool
) -> None:
    kind, name, start = kind_of(head), name.lower(), source.peek(0, START_BYTES)
    if kind == "zlib":
        with suppress(zlib.error):
            start = zlib.decompressobj().decompress(start, START_BYTES)
        kind = "git object" if _GIT_OBJECT.match(start) else kind
    before = len(audit.findings)
    look_for_danger(source_in_memory(start), audit)
    is_model = name.endswith(_MODEL_SUFFIXES) and not is_from_macos(name)
    is_lost = is_model and is_failed_download(head)
    found = (what for what, signature in _CODE.items() if re.match(signature, head, re.DOTALL))
    if code := next(found, "a Python file or library" * name.endswith(_CODE_SUFFIXES)):
        audit.model_code.append(code)
    elif kind in SEALED_KINDS or kind in _OTHER_MODELS:
        raise UnreadFormatError(recognise(head))
    elif _END_OF_ZIP.search(source.peek(max(source.size - _ZIP_TAIL, 0), _ZIP_TAIL)):
        search_zip(source, reading, audit)
        raise FormatError("the file ends as a zip archive, but does not start as one")
    elif is_expected or should_be_checkpoint(name, head) or is_lost:
        raise NoCheckpointError(recognise(head) or describe_unknown(head))
    elif kind == "binary" and is_model:
        raise UnreadFormatError("the file has the name of a model, and an unknown format")
    elif audit_config(source, name, reading, audit) or audit_agent(source, name, reading, audit):
        return
    elif len(audit.findings) == before:
        what = "a script that no loader runs" if head[:2] == b"#!" else "no checkpoint and no code"
        reading.account.add(audit.part or name, kind, source.size, what)


def look_into_bytes(data: bytes, path: str | None, outer: Reading, audit: AuditLog) -> None:
    """Audit bytes that a value keeps at `path`, as if they were a file."""
    reading = Reading(Access.SKIPPED, audit=audit)
    reading.nesting, reading.read_script = outer.nesting, outer.read_script
    reading.read_exported = outer.read_exported
    kept = audit.path, audit.safe_mode_refusal
    audit.path = audit.path_to(path)
    try:
        with audit.of_part(audit.part, reading), reading.nesting.deeper():
            before = len(audit.findings)
            examine(source_in_memory(data), "", reading, audit, is_expected=False)
            # Numbers may start like a pickle by chance.
            if format_of(data[:HEAD_BYTES]) in ("pickle", "safetensors", None):
                audit.findings[before:] = [f for f in audit.findings[before:] if f.kind != "damage"]
    except FAILURES as error:
        audit.note_error(error)
    finally:
        audit.path, audit.safe_mode_refusal = kept
        outer.foreign_names |= reading.foreign_names
