"""Tell what a file is from its content."""

from __future__ import annotations

import io
import re
from typing import NamedTuple

from ivalue.errors import FormatError, brief
from ivalue.formats.pickle.legacy import is_legacy
from ivalue.storage.source import Source, SourceFile

HEAD_BYTES = 512
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".pickle", ".jit", ".pt2")
"""A file with such a name is never passed over in silence. Names decide nothing else."""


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
    _Other(
        rb"x[\x01^\x9c\xda]",
        "zlib",
        "compressed with zlib, as by joblib.dump, whose files only joblib reads",
    ),
    _Other(rb"\x28\xb5\x2f\xfd", "zstd", "compressed with Zstandard" + _UNPACK),
    _Other(rb"\x04\x22\x4d\x18", "lz4", "compressed with LZ4" + _UNPACK),
    _Other(rb"7z\xbc\xaf", "7z", "a 7-Zip archive" + _UNPACK),
    _Other(rb"Rar!\x1a", "rar", "a RAR archive" + _UNPACK),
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
COMPRESSIONS = ("gzip", "bzip2", "xz")
READ_KINDS = ("zip", "safetensors", "legacy", "tar", "pickle", *COMPRESSIONS)
"""The kinds of file that are a checkpoint, or may have one inside."""
SEALED_KINDS = ("zlib", "zstd", "lz4", "7z", "rar")
"""The kinds that may have one inside, and cannot be opened."""
_CALLS = ("REDUCE", "OBJ", "NEWOBJ", "NEWOBJ_EX", "BUILD")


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
    return "pickle" if head[:1] == b"\x80" and b"\x02" <= head[1:2] <= b"\x05" else None


def _other(head: bytes) -> _Other | None:
    return next((other for other in _OTHERS if re.match(other.signature, head)), None)


def _is_text(head: bytes) -> bool:
    return (
        re.search(rb"[\0-\x08\x0e-\x1a]", head) is None
        and "\ufffd" not in (head.decode(errors="replace")[:-1])
    )


def kind_of(head: bytes) -> str:
    """Name the kind of any file, in a word or two."""
    if found := format_of(head):
        return found
    return other.kind if (other := _other(head)) else "text" if _is_text(head) else "binary"


def is_failed_download(head: bytes) -> bool:
    return (other := _other(head)) is not None and other.is_failed_download


def is_unmarked_pickle(source: Source) -> bool:
    """Whether a file with no signature is a whole pickle, or would make `pickle` call something."""
    import pickletools

    class Bounded(io.BufferedReader):
        def read(self, count: int | None = -1) -> bytes:  # text can claim any length
            return super().read(count) if (count or 0) <= source.size else b""

    has_named, file = False, Bounded(SourceFile(source))
    try:
        for count, (instruction, _, _) in enumerate(pickletools.genops(file)):
            name = instruction.name
            if not count and instruction.stack_before:
                return False
            if name == "INST" or (has_named and name in _CALLS):
                return True
            has_named = has_named or name in ("GLOBAL", "STACK_GLOBAL")
    except ValueError:
        # `pickle` takes a few arguments that `pickletools` refuses, so look for a call further on.
        return has_named and not _is_text(source.peek(0, HEAD_BYTES))
    return has_named or file.tell() == source.size


def recognise(head: bytes) -> str | None:
    """Say what the file that starts with `head` is, if it is a well-known kind."""
    return None if (other := _other(head)) is None else f"the file is {other.description}"


def describe_unknown(head: bytes) -> str:
    is_text = re.fullmatch(rb"[\t\n\r -~]*", head) is not None
    start = brief(head[:80].decode() if is_text else head[:16])
    return f"the file is {'text, and ' * is_text}no checkpoint that torch wrote: it starts {start}"
