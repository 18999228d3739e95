"""Notice that safetensors shards lack their last ranks, which only leaves each tensor shorter.

The shards record no whole shape and no number of ranks. So this tests how the tensors are cut,
whether the layers fit each other, and whether they fit the files beside them. Torch cuts n rows
for a mesh of w ranks into pieces of ceil(n / w), and the last pieces are shorter or empty.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ivalue.errors import FormatError, brief
from ivalue.formats.opened_folder import OpenedFolder, parse_json
from ivalue.tensors.joining import Chunk
from ivalue.tensors.refs import TensorRef

_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|(word|tok)_embeddings|wte|shared)\.weight$")
_NARROWEST_LAYER = 8
"""Smaller numbers are often multiples of each other by chance."""

Tensors = Mapping[str, TensorRef]


class _Cut(NamedTuple):
    """The lengths of the filled pieces of a tensor that is cut along one axis."""

    axis: int
    sizes: list[int]
    has_empty_piece: bool


def require_all_ranks(
    folder: OpenedFolder, chunks: Mapping[str, list[Chunk]], tensors: Tensors, ranks: int
) -> None:
    """Raise if anything shows that the run had more than `ranks`. `tensors` are the joined ones."""
    cuts = {name: cut for name, found in chunks.items() if (cut := _cut_of(found)) is not None}
    # Only a tensor of which every rank has a full piece can have more in a further rank.
    even = {name: cut for name, cut in cuts.items() if cut.sizes == cut.sizes[:1] * ranks}
    for evidence in (
        *_impossible_cuts(cuts, ranks),
        *_short_batch_norms(even, tensors),
        *_unconnected_layers(even, tensors, ranks),
        *_short_embeddings(even, tensors, folder),
        *_smaller_than_index(even, tensors, folder, ranks),
    ):
        raise FormatError(f"{evidence}: shard-{ranks + 1:05} and any after it seem to be missing")


def _cut_of(chunks: list[Chunk]) -> _Cut | None:
    filled = {chunk.start: chunk.data.shape for chunk in chunks if chunk.data.size}
    axes = {axis for start in filled for axis, at in enumerate(start) if at}
    if len(axes) != 1:
        return None
    axis, has_empty_piece = min(axes), not all(chunk.data.size for chunk in chunks)
    return _Cut(axis, [shape[axis] for shape in filled.values()], has_empty_piece)


def _impossible_cuts(cuts: Mapping[str, _Cut], ranks: int) -> Iterator[str]:
    """A dimension of a mesh divides the number of ranks."""
    meshes = [size for size in range(2, ranks + 1) if ranks % size == 0]
    # Of the ranks that hold no rows of a DTensor, one writes an empty piece. FSDP1 writes none.
    writes_empty = any(cut.has_empty_piece for cut in cuts.values())
    for name, (_, sizes, has_empty_piece) in cuts.items():
        if len(sizes) in meshes:
            continue
        is_possible = any(-(-sum(sizes) // size) == max(sizes) for size in meshes)
        if not is_possible or (writes_empty and not has_empty_piece):
            yield f"{brief(name)} is cut into {brief(sizes)}, which {ranks} ranks do not do"


def _short_batch_norms(even: Mapping[str, _Cut], tensors: Tensors) -> Iterator[str]:
    """Buffers are not sharded, so they keep the length that the weight should have."""
    for name in even:
        if name.endswith(".weight") and tensors[name].ndim == 1:
            for buffer in ("running_mean", "running_var"):
                other = tensors.get(name.removesuffix("weight") + buffer)
                if other is not None and other.ndim == 1 and other.size > tensors[name].size:
                    size = tensors[name].size
                    yield f"{brief(name)} has {size} elements, and its {buffer} has {other.size}"


def _unconnected_layers(even: Mapping[str, _Cut], tensors: Tensors, ranks: int) -> Iterator[str]:
    """In any network, some layer takes as many features as another gives."""
    weights = [name for name in even if name.endswith(".weight")]
    lengths = {sum(even[name].sizes) for name in weights}
    widths = {
        tensors[name].shape[1 - even[name].axis]
        for name in weights
        if tensors[name].ndim > 1 and even[name].axis < 2
    }
    widths = {width for width in widths if width >= _NARROWEST_LAYER}
    if widths & lengths:
        return
    for world in range(ranks + 1, 4 * ranks + 1):
        if len(fitting := widths & {length // ranks * world for length in lengths}) > 1:
            yield (
                f"the layers take {brief(sorted(fitting))} features, which none gives with "
                f"{ranks} ranks, and others would give with {world}"
            )


def _short_embeddings(
    even: Mapping[str, _Cut], tensors: Tensors, folder: OpenedFolder
) -> Iterator[str]:
    """An embedding may be padded, and a second one may be smaller, but one holds the vocabulary."""
    names = list(filter(_EMBEDDING.search, even))
    config = _json_beside(folder, _CONFIG) if names else {}
    if type(text_config := config.get("text_config")) is dict:
        config |= text_config
    vocabulary = config.get("vocab_size")
    longest = max((size for tensor in tensors.values() for size in tensor.shape), default=0)
    if type(vocabulary) is int and vocabulary > longest:
        shape = list(tensors[names[0]].shape)
        yield f"{_CONFIG} has the vocab_size {brief(vocabulary)}, and {brief(names[0])} is {shape}"


def _smaller_than_index(
    even: Mapping[str, _Cut], tensors: Tensors, folder: OpenedFolder, ranks: int
) -> Iterator[str]:
    """The index may be that of the base model, whose dtype can be twice as wide."""
    index = _json_beside(folder, _INDEX) if even else {}
    metadata, names = index.get("metadata"), index.get("weight_map")
    if type(metadata) is not dict or type(names) is not dict or names.keys() != tensors.keys():
        return
    if type(total := metadata.get("total_size")) is not int:
        return
    joined = sum(tensor.nbytes for tensor in tensors.values())
    per_rank = sum(tensors[name].nbytes for name in even) // ranks
    # A last rank holds a little less of uneven tensors, and some of the buffers.
    lost = (2 * (total - joined) + per_rank) // (2 * per_rank)
    if 0 < lost < ranks and 20 * abs(total - joined - lost * per_rank) <= per_rank:
        yield f"{_INDEX} counts {total} bytes, and the shards hold {joined}"


def _json_beside(folder: OpenedFolder, name: str) -> dict[str, Any]:
    if name in folder.files:
        with suppress(FormatError), folder.borrow(name) as source:  # it may be another program's
            if type(found := parse_json(source, folder.reading)) is dict:
                return found
    return {}
