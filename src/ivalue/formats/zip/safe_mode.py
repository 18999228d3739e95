"""Tell whether `torch.load(weights_only=True)` of torch 2.13 would accept a sound file."""

from __future__ import annotations

import io
import pickletools
from _compat_pickle import IMPORT_MAPPING
from typing import Any

from ivalue.errors import brief
from ivalue.formats.zip.archive import ZipArchive
from ivalue.storage.source import Source, SourceFile
from ivalue.types.dtypes import DType, QScheme

_INSTRUCTIONS = "aeGhJKMQqXb}]\x8f)c\x8ajr(\x89\x81\x88N\x80RsuU.t\x85\x86\x87"
_REBUILT = (
    "parameter parameter_with_state qtensor tensor tensor_v2 tensor_v3 sparse_tensor "
    "meta_tensor_no_storage nested_tensor wrapper_subclass device_tensor_from_numpy "
    "device_tensor_from_cpu_tensor"
)
_TYPED = [dtype for dtype in DType if dtype.storage_class is not None]
_NAMES = frozenset(
    {
        *("collections.OrderedDict", "collections.Counter", "_codecs.encode"),
        *("builtins.bytearray", "builtins.set", "builtins.complex"),
        *("torch.Size", "torch.Tensor", "torch.device", "torch.nn.parameter.Parameter"),
        *("torch.storage.TypedStorage", "torch.storage.UntypedStorage"),
        *("torch.serialization._get_layout", "torch._tensor._rebuild_from_type_v2"),
        *(f"torch._utils._rebuild_{name}" for name in _REBUILT.split()),
        *(
            f"torch.{constant.name}"
            for constant in (*DType, *QScheme)
            if constant is not DType.bcomplex32
        ),
        *(f"torch.{dtype.storage_class}" for dtype in _TYPED),
        *(f"torch.cuda.{d.storage_class}" for d in _TYPED if d.category != "quantized"),
        *(
            f"torch.{package}{dtype.scalar_name}Tensor"
            for dtype in _TYPED
            for package in ("", "cuda.", "sparse.", "cuda.sparse.")
            if dtype.category in ("int", "float")
            or (dtype is DType.bool and "sparse" not in package)
        ),
    }
)
_PICKLES_IN_LEGACY = 5
# The legacy reader asks each class of storage for its dtype, which an untyped one lacks.
_NAMES_IN_LEGACY = _NAMES - {"torch.storage.UntypedStorage"}
_LONGEST_SAFETENSORS_HEADER = 100_000_000
_WRONG_SUFFIX = "its suffix is .safetensors, so torch reads it as that format"


def _refusal_of_pickle(file: Any, names: frozenset[str]) -> str | None:
    argument: Any
    try:
        for instruction, argument, _ in pickletools.genops(file):
            if instruction.code not in _INSTRUCTIONS:
                return f"it uses the pickle instruction {instruction.name}"
            if instruction.name == "SHORT_BINSTRING":
                argument.encode("latin-1").decode()
            elif instruction.name == "GLOBAL":
                module, _, name = argument.partition(" ")
                if (qualified := f"{IMPORT_MAPPING.get(module, module)}.{name}") not in names:
                    return f"it names {brief(qualified)}"
    except ValueError:
        return "it holds text that is not UTF-8"
    return None


def refusal_of_stream(source: Source, format: str) -> str | None:
    """Return why a file that is no zip archive would be refused, or None."""
    has_suffix = source.name.endswith(".safetensors")
    if format == "safetensors":
        if int.from_bytes(source.read(0, 8), "little") > _LONGEST_SAFETENSORS_HEADER:
            return "its header is longer than the safetensors library allows"
        return None if has_suffix else "its suffix is not .safetensors"
    if has_suffix:
        return _WRONG_SUFFIX
    if format != "legacy":
        return f"it is a {format} file"
    file = io.BufferedReader(SourceFile(source))
    refusals = (_refusal_of_pickle(file, _NAMES_IN_LEGACY) for _ in range(_PICKLES_IN_LEGACY))
    return next(filter(None, refusals), None)


def refusal_of_archive(archive: ZipArchive) -> str | None:
    """Return why a zip archive would be refused, or None."""
    if archive.source.name.endswith(".safetensors"):
        return _WRONG_SUFFIX
    if archive.is_script:
        return "it is a TorchScript archive"
    is_inside = all(record.name.startswith(archive.root) for record in archive.directory.records)
    if archive.root.count(b"/") != 1 or not is_inside:
        return "its records are not all in one folder"
    if "version" not in archive and ".data/version" not in archive:
        return "it has no record 'version'"
    return _refusal_of_pickle(archive.read("data.pkl"), _NAMES)
