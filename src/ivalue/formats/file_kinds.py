"""Tell what a file is from its content."""

from __future__ import annotations

import io
import re
from functools import cache
from typing import Any, NamedTuple

from ivalue.errors import FormatError, brief
from ivalue.formats.pickle.legacy import is_legacy
from ivalue.storage.source import Source, SourceFile

HEAD_BYTES = 512
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".pickle", ".jit", ".pt2")
"""A file with such a name is never passed over in silence. Names decide nothing else."""
CHUNKS_SUFFIX = ".distcp"
"""Of the data files of a distributed checkpoint, which only its metadata makes sense of."""
_PACKED = (
    *(".nemo", ".7z", ".rar", ".tar.zst"),
    *(
        inner + outer
        for inner in (*CHECKPOINT_SUFFIXES, ".bin")
        for outer in (".gz", ".bz2", ".xz", ".zst", ".lz4", ".tar", ".zip")
    ),
)


class NoCheckpointError(FormatError):
    """The input is sound as far as is known, and holds nothing that torch saved."""


class OtherArchiveError(NoCheckpointError):
    """A zip or tar file is an archive of files, not one checkpoint."""


class _Other(NamedTuple):
    signature: bytes
    kind: str
    description: str
    is_failed_download: bool = False


_UNPACK = "; unpack it first"
_BOM = rb"(\xef\xbb\xbf)?\s*"
_OTHERS = (
    _Other(
        rb"version https://git-lfs",
        "git-lfs pointer",
        "a Git LFS pointer, not the data; fetch that with `git lfs pull`",
        True,
    ),
    _Other(
        rb"/annex/objects/",
        "git-annex pointer",
        "a git-annex pointer, not the data; fetch that with `git annex get`",
        True,
    ),
    _Other(
        rb"(?is)" + _BOM + rb"<(!doctype|!--|html|head|body|meta|script|title|div|h1)",
        "html",
        "an HTML page, such as the error or sign-in page of a failed download",
        True,
    ),
    _Other(
        _BOM + rb"<(\?xml|Error)",
        "xml",
        "an XML document, such as the error of a failed download",
        True,
    ),
    _Other(rb"\x1f\x8b", "gzip", "compressed with gzip"),
    _Other(rb"BZh[1-9]", "bzip2", "compressed with bzip2"),
    _Other(rb"\xfd7zXZ", "xz", "compressed with xz"),
    _Other(rb"(?s)\]\0\0..(\xff{8}|.{5}\0{3})\0", "lzma", "compressed with LZMA"),
    _Other(
        rb"x[\x01^\x9c\xda]",
        "zlib",
        "compressed with zlib, as by joblib.dump, whose files only joblib reads",
    ),
    _Other(rb"\x28\xb5\x2f\xfd", "zstd", "compressed with Zstandard" + _UNPACK),
    _Other(rb"\x04\x22\x4d\x18", "lz4", "compressed with LZ4" + _UNPACK),
    _Other(rb"7z\xbc\xaf", "7z", "a 7-Zip archive" + _UNPACK),
    _Other(rb"Rar!\x1a", "rar", "a RAR archive" + _UNPACK),
    _Other(rb"PK\x07\x08PK", "split zip", "the first part of a split zip archive" + _UNPACK),
    _Other(rb"PK\x05\x06", "empty zip", "an empty zip archive"),
    _Other(rb"\Z", "empty", "empty", True),
    _Other(rb"P?K?\x03?\Z", "binary", "cut off after its first bytes", True),
    _Other(rb"\x89HDF", "hdf5", "an HDF5 file, such as Keras writes"),
    _Other(rb"GGUF", "gguf", "a GGUF model"),
    _Other(rb"\x93NUMPY", "npy", "a NumPy array file; read it with numpy.load"),
    _Other(
        rb"(?s).{4}(PTMF|ET\d\d)", "flatbuffer", "a flatbuffer for PyTorch Mobile or ExecuTorch"
    ),
    _Other(rb"(?s)\x08[\x03-\x0f]\x12.(pytorch|onnx|tf2onnx)", "onnx", "an ONNX model"),
    _Other(
        rb"\0{16}",
        "binary",
        "all zeros at its start, as after a download that did not finish",
        True,
    ),
    _Other(
        rb"[\xef\xbb\xbf\xff\xfe\0\s]*[{\[]",  # also after a BOM, and in UTF-16
        "json",
        "JSON, such as a configuration or the error of a failed download",
    ),
)
COMPRESSIONS = ("gzip", "bzip2", "xz", "lzma")
CHECKPOINT_KINDS = ("zip", "safetensors", "legacy")
"""The kinds of file that are likely to hold tensors."""
READ_KINDS = (*CHECKPOINT_KINDS, "tar", "pickle", *COMPRESSIONS)
"""The kinds of file that are a checkpoint, or may have one inside."""
SEALED_KINDS = ("zlib", "zstd", "lz4", "7z", "rar", "split zip")
"""The kinds that may have one inside, and cannot be opened."""
_CALLS = ("REDUCE", "INST", "OBJ", "NEWOBJ", "NEWOBJ_EX", "BUILD")
_MAKE_ARGUMENTS = ("MARK", "EMPTY_TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "EMPTY_DICT", "EMPTY_LIST")


def format_of(head: bytes) -> str | None:
    """Name the format of the checkpoint or archive that starts with `head`."""
    if head.startswith(b"PK\3\4"):
        return "zip"
    # The length of a safetensors header can spell any of the shorter signatures.
    if head[5:8] == bytes(3) and head[8:].lstrip(b" \t\r\n")[:1] == b"{":
        return "safetensors"
    if is_legacy(head):
        return "legacy"
    if head[257:262] == b"ustar":
        return "tar"
    if head[:1] == b"\x80" and b"\x02" <= head[1:2] <= b"\x05":
        return "pickle"
    return "tar" if is_tar_header(head) else None


def is_tar_header(head: bytes) -> bool:
    """The oldest tar format has no signature, and Python goes by the checksum alone."""
    if len(head) != HEAD_BYTES or not any(head[148:156]):
        return False
    import tarfile

    try:
        return bool(tarfile.TarInfo.frombuf(head, "utf-8", "replace"))
    except tarfile.HeaderError:
        return False


def _other(head: bytes) -> _Other | None:
    return next((other for other in _OTHERS if re.match(other.signature, head)), None)


def _is_text(head: bytes) -> bool:
    whole_characters = head.decode(errors="replace")[:-1]
    return re.search("[\0-\x08\x0e-\x1a\ufffd]", whole_characters) is None


def kind_of(head: bytes) -> str:
    """Name the kind of any file, in a word or two."""
    if found := format_of(head):
        return found
    return other.kind if (other := _other(head)) else "text" if _is_text(head) else "binary"


def is_failed_download(head: bytes) -> bool:
    return (other := _other(head)) is not None and other.is_failed_download


@cache
def _instructions() -> dict[bytes, Any]:
    import pickletools

    return {each.code.encode("latin-1"): each for each in pickletools.opcodes}


def is_from_macos(name: str) -> bool:
    """Whether this is the name of what macOS adds beside each file, in archives and on drives."""
    return name.startswith("._")


def is_named_as_weights(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    return name.endswith((*CHECKPOINT_SUFFIXES, ".bin", *_PACKED)) and not is_from_macos(name)


def should_be_checkpoint(name: str, head: bytes) -> bool:
    if is_from_macos(name := name.lower()):
        return False
    return name.removesuffix(".gz").endswith(CHECKPOINT_SUFFIXES) or (
        name.endswith((".bin", ".zip", ".tar", ".nemo")) and is_failed_download(head)
    )


def is_unmarked_pickle(source: Source) -> bool:
    """Whether a file with no signature is a whole pickle, or would make `pickle` call something.

    Much text starts like a pickle. Arguments are only skipped: `pickletools` refuses some that
    `pickle` takes.
    """
    import pickletools

    known = _instructions()
    widths = {
        pickletools.TAKEN_FROM_ARGUMENT1: 1,
        pickletools.TAKEN_FROM_ARGUMENT4: 4,
        pickletools.TAKEN_FROM_ARGUMENT4U: 4,
        pickletools.TAKEN_FROM_ARGUMENT8U: 8,
    }
    file, seen = io.BufferedReader(SourceFile(source)), set[str]()
    while (instruction := known.get(file.read(1))) and (seen or not instruction.stack_before):
        name, length = instruction.name, instruction.arg.n if instruction.arg else 0
        has_named = name == "INST" or not seen.isdisjoint(("GLOBAL", "STACK_GLOBAL"))
        if name in _CALLS and has_named and not seen.isdisjoint(_MAKE_ARGUMENTS):
            return True
        if name == "STOP":
            return has_named or file.tell() == source.size
        if not seen and name in ("PUT", "GET", "PERSID"):  # each fails, after a line of any length
            break
        seen.add(name)
        if length == pickletools.UP_TO_NEWLINE:
            for _ in range(2 if name in ("GLOBAL", "INST") else 1):
                while (line := file.readline(1 << 20)) and not line.endswith(b"\n"):
                    pass
        else:
            length = length if length >= 0 else int.from_bytes(file.read(widths[length]), "little")
            file.seek(min(length, source.size), io.SEEK_CUR)
    return False


def recognise(head: bytes) -> str | None:
    """Say what the file that starts with `head` is, if it is a well-known kind."""
    return None if (other := _other(head)) is None else f"the file is {other.description}"


def describe_unknown(head: bytes) -> str:
    is_text = re.fullmatch(rb"[\t\n\r -~]*", head) is not None
    start = brief(head[:80].decode() if is_text else head[:16])
    return f"the file is {'text, and ' * is_text}no checkpoint that torch wrote: it starts {start}"
