"""Read and check the table of contents of a torch.distributed.checkpoint folder."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ivalue.errors import Error, FormatError, brief, describe
from ivalue.tensors.bridge import as_constant
from ivalue.tensors.views import is_shape
from ivalue.types.dtypes import DType
from ivalue.values.foreign import Foreign, attributes_of

Shape = tuple[int, ...]
OWN_CLASSES = frozenset(
    f"torch.distributed.{module}.{name}"
    for module, names in {
        "checkpoint.metadata": (
            "BytesStorageMetadata",
            "ChunkStorageMetadata",
            "Metadata",
            "MetadataIndex",
            "StorageMeta",
            "TensorProperties",
            "TensorStorageMetadata",
            "_MEM_FORMAT_ENCODING",
        ),
        "checkpoint.filesystem": ("_StorageInfo",),
        # Megatron keeps the plans of all ranks.
        "checkpoint.planner": (
            "BytesIOWriteData",
            "SavePlan",
            "TensorWriteData",
            "WriteItem",
            "WriteItemType",
        ),
        "_shard.sharded_tensor.metadata": ("MEM_FORMAT_ENCODING", "TensorProperties"),
    }.items()
    for name in names
)
"""The classes that the table is made of, now and in earlier versions."""


class Piece(NamedTuple):
    """A run of bytes that holds one value as `torch.save` wrote it."""

    file: Any
    offset: int
    length: int


class SavedChunk(NamedTuple):
    """One box of a tensor."""

    start: Shape
    shape: Shape
    piece: Piece


class SplitTensor(NamedTuple):
    dtype: DType
    shape: Shape
    chunks: list[SavedChunk]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Contents(NamedTuple):
    entries: dict[str, SplitTensor | Piece]
    paths: Mapping[str, Any]
    """Where each entry stood in the nested state that was saved."""
    spare: list[Piece]
    """What adds nothing to any entry, such as a chunk with no elements."""


def parse_metadata(metadata: Any) -> Contents:
    """Check the unpickled `.metadata`."""
    fields = _fields(metadata, "Metadata")
    pieces = {
        _piece_key(_fields(index, "MetadataIndex")): _piece(_fields(info, "_StorageInfo"))
        for index, info in _table(fields, "storage_data").items()
    }
    entries: dict[str, SplitTensor | Piece] = {}
    owners: dict[int, str] = {}
    for name, entry in _table(fields, "state_dict_metadata").items():
        try:
            if not isinstance(name, str):
                raise FormatError("the name of an entry is no string")
            if isinstance(entry, Foreign) and entry.name.endswith(".BytesStorageMetadata"):
                entries[name] = _take(pieces, name, None)
            else:
                described = _fields(entry, "TensorStorageMetadata")
                # Many tensors on one long list would take quadratic time.
                if owners.setdefault(id(described.get("chunks")), name) != name:
                    raise FormatError("two tensors have one list of chunks")
                entries[name] = _tensor(name, described, pieces)
        except Error as error:
            raise error.at(name) from None
    paths = fields.get("planner_data")
    return Contents(entries, paths if isinstance(paths, dict) else {}, list(pieces.values()))


def _fields(value: Any, class_name: str) -> Mapping[Any, Any]:
    if not isinstance(value, Foreign) or not value.name.endswith("." + class_name):
        got = repr(value) if isinstance(value, Foreign) else describe(value)
        raise FormatError(f"expected a {class_name} in the metadata, got {got}")
    return attributes_of(value)


def _table(fields: Mapping[Any, Any], name: str) -> dict[Any, Any]:
    table = fields.get(name)
    if not isinstance(table, dict):
        raise FormatError(f"expected a dict as {name}, got {describe(table)}")
    return table


def _sizes(value: Any) -> Shape:
    if not is_shape(value):
        raise FormatError(f"expected sizes or offsets, got {brief(value)}")
    return tuple(value)


def _piece_key(fields: Mapping[Any, Any]) -> tuple[str, Shape | None]:
    name, start = fields.get("fqn"), fields.get("offset")
    if not isinstance(name, str):
        raise FormatError(f"expected the name of an entry, got {describe(name)}")
    return name, None if start is None else _sizes(start)


def _piece(fields: Mapping[Any, Any]) -> Piece:
    if (transforms := fields.get("transform_descriptors")) is not None:
        raise FormatError(f"the checkpoint was written through the extensions {brief(transforms)}")
    offset, length = _sizes((fields.get("offset"), fields.get("length")))
    return Piece(fields.get("relative_path"), offset, length)


def _take(pieces: dict[Any, Piece], name: str, start: Shape | None) -> Piece:
    piece = pieces.pop((name, start), None)
    if piece is None:
        what = "the value" if start is None else f"the chunk at {list(start)}"
        raise FormatError(f"the metadata gives no place for {what}")
    return piece


def _tensor(name: str, fields: Mapping[Any, Any], pieces: dict[Any, Piece]) -> SplitTensor:
    properties, listed = fields.get("properties"), fields.get("chunks")
    named = _fields(properties, "TensorProperties")
    state = properties.state  # type: ignore[union-attr]
    dtype = as_constant(state[0] if isinstance(state, tuple) and state else named.get("dtype"))
    if not isinstance(dtype, DType) or not isinstance(listed, list):
        raise FormatError("the metadata of a tensor lacks its dtype or its chunks")
    shape, chunks = _sizes(fields.get("size")), []
    for box in (_fields(each, "ChunkStorageMetadata") for each in listed):
        start, size = _sizes(box.get("offsets")), _sizes(box.get("sizes"))
        if 0 in size:  # a rank may have none of an unevenly split tensor
            continue
        if not len(start) == len(size) == len(shape) or any(
            first + count > whole for first, count, whole in zip(start, size, shape, strict=True)
        ):
            raise FormatError(f"the chunk at {list(start)} lies outside the shape {list(shape)}")
        chunks.append(SavedChunk(start, size, _take(pieces, name, start)))
    return SplitTensor(dtype, shape, chunks)
