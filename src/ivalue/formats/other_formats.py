"""Say what a file is, where it is not a checkpoint."""

from __future__ import annotations

import re

from ivalue.errors import brief

_UNPACK = "; unpack it first"
_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data; fetch that with `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer, not the data; fetch that with `git annex get`",
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|meta|script|title|div|h1)": (
        "an HTML page, such as the error or sign-in page of a failed download"
    ),
    rb"(\xef\xbb\xbf)?\s*<(\?xml|Error)": "an XML document, such as the error of a failed download",
    rb"\x1f\x8b": "compressed with gzip" + _UNPACK,
    rb"BZh[1-9]": "compressed with bzip2" + _UNPACK,
    rb"\xfd7zXZ": "compressed with xz" + _UNPACK,
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard" + _UNPACK,
    rb"7z\xbc\xaf": "a 7-Zip archive" + _UNPACK,
    rb"Rar!": "a RAR archive" + _UNPACK,
    rb"PK\x05\x06": "an empty zip archive",
    rb"P?K?\x03?\Z": "cut off after its first bytes",
    rb"\x89HDF": "an HDF5 file, such as Keras writes",
    rb"GGUF": "a GGUF model",
    rb"\x93NUMPY": "a NumPy array file; read it with numpy.load",
    rb"(?s).{4}(PTMF|ET\d\d)": "a flatbuffer for PyTorch Mobile or ExecuTorch",
    rb"(?s)\x08[\x03-\x0f]\x12.(pytorch|onnx|tf2onnx)": "an ONNX model",
    rb"\0{16}": "all zeros at its start, as after a download that did not finish",
    rb"(\xef\xbb\xbf)?\s*[{\[]": "JSON, such as a configuration or the error of a failed download",
}


def recognise(head: bytes) -> str | None:
    """Name the sort of file that starts with `head`, if it is a well-known one."""
    if not head:
        return "the file is empty"
    found = (what for pattern, what in _SIGNATURES.items() if re.match(pattern, head))
    return next((f"the file is {what}" for what in found), None)


def describe_unknown(head: bytes) -> str:
    is_text = re.fullmatch(rb"[\t\n\r -~]*", head) is not None
    start = brief(head[:80].decode() if is_text else head[:16])
    return f"the file is {'text, and ' * is_text}no checkpoint that torch wrote: it starts {start}"


def describe_other_zip(raw_names: list[bytes]) -> str:
    """Say what a zip archive without a `data.pkl` is."""
    names = [name.decode(errors="replace") for name in raw_names if not name.endswith(b"/")]
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        return "the file is a program from torch.export, which this library does not read"
    if any(name.endswith(".data/extern_modules") for name in names):
        return "the file is a torch.package of Python code, which this library does not read"
    if names and all(name.endswith(".npy") for name in names):
        return "the file is a NumPy .npz archive; read it with numpy.load"
    if any(name.endswith(("/version", "/byteorder")) for name in names):
        return "the archive is damaged: it has no record 'data.pkl'"
    return f"the file is a zip archive of other files{_UNPACK}: it holds {brief(names)}"
