"""`save`, and the format that a file's name stands for."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, get_args

from ivalue.api.output import Format, Output, exported_programs, is_script_module
from ivalue.errors import UsageError, brief, describe
from ivalue.storage.replacement import AnyPath
from ivalue.storage.urls import is_url, redacted

FORMATS: tuple[Format, ...] = get_args(Format)

_SAFETENSORS_SUFFIXES = (".safetensors", ".safetensor", ".sft")
_SUFFIXES_OF_OTHERS = (
    *(".onnx", ".ort", ".gguf", ".ggml", ".tflite", ".pb", ".engine", ".mlmodel", ".mlpackage"),
    *(".pt2", ".pte", ".h5", ".hdf5", ".keras", ".msgpack", ".npy", ".npz", ".joblib", ".mat"),
    *(".json", ".yaml", ".csv", ".txt", ".parquet", ".gz", ".tgz", ".bz2", ".xz", ".zst"),
)


def save(
    obj: Any,
    dst: AnyPath | BinaryIO,
    *,
    format: Format | None = None,
    keep_foreign: bool = False,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Write `obj` to a path or a binary file.

    `format` is "torch", "libtorch" (typed, for C++) or "safetensors"; by default it is
    "safetensors" for that suffix and "torch" for any other that is not another format's. Only the
    bytes that the saved tensors reach are written, and equal values give equal files. A file at
    `dst` is replaced only once the new one is complete.

    `keep_foreign` writes back the classes and calls that a loaded file named, which the next
    reader may run. `metadata` goes into the header of a safetensors file. With a
    `max_shard_size` such as "5GB", a flat dict of tensors is written as shards and their index.
    """
    path = os.fsdecode(dst) if isinstance(dst, str | os.PathLike) else ""
    is_program = format is None and path.lower().endswith(".pt2") and exported_programs(obj)
    format = choose_format(dst, "torch" if is_program else format)
    if path.endswith(".ptl") and is_script_module(obj) and os.path.exists(path):
        raise UsageError(f"{dst} would lose its mobile bytecode; save under another name")
    with Output(dst, format, keep_foreign=keep_foreign) as output:
        output.add(obj, metadata, max_shard_size)
        output.write()


def choose_format(dst: AnyPath | BinaryIO, format: Format | None) -> Format:
    """Check `dst`, and return `format` or else the one that the suffix of its name stands for."""
    is_path = isinstance(dst, str | os.PathLike)
    if not is_path and (isinstance(dst, io.TextIOBase) or not hasattr(dst, "write")):
        raise UsageError(f"expected a path or a binary file to save to, got {describe(dst)}")
    if is_url(dst):
        raise UsageError(f"{redacted(dst)} is a URL; save to a path, or to a file that you opened")
    named = dst if is_path else getattr(dst, "name", None)
    name = os.path.basename(os.fsdecode(named)) if isinstance(named, str | os.PathLike) else ""
    if is_path and name.endswith(".index.json"):
        whole = name.removesuffix(".index.json")
        raise UsageError(f"name {whole} as the output; a largest shard size adds its index")
    if format is not None:
        if format not in FORMATS:
            raise UsageError(
                f"unknown format {brief(format)}; the formats are {', '.join(FORMATS)}"
            )
        return format
    # A stream may well have such a name: that of gzip.open compresses what it is given.
    if is_path and name.lower().endswith(_SUFFIXES_OF_OTHERS):
        raise UsageError(
            f"cannot write the format of {brief(name)}; end the name in .pt or .safetensors, "
            "or give the format to write under this name"
            + "; export writes a model as ONNX"
            * name.lower().endswith(".onnx")
        )
    return "safetensors" if name.lower().endswith(_SAFETENSORS_SUFFIXES) else "torch"
