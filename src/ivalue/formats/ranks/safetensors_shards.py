"""The shards of `HuggingFaceStorageWriter(save_distributed=True)`.

Each file says where its chunks start. None records a whole shape or the number of ranks.
"""

from __future__ import annotations

import json
from typing import Any

from ivalue.errors import Error, FormatError, brief
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.ranks.chunks import ChunkJoiner
from ivalue.formats.ranks.files import RankFiles, expect, in_rank_order, shape_from
from ivalue.formats.ranks.lost_ranks import require_all_ranks
from ivalue.formats.ranks.names import SHARD_FILE
from ivalue.formats.ranks.partial_files import SHARDING_INFO
from ivalue.formats.reading import UnreadFormatError
from ivalue.formats.unread import ViewRef
from ivalue.tensors.joining import Chunk

_OWN_METADATA = (SHARDING_INFO, "DCP_VERSION")


def read_shards(folder: OpenedFolder) -> Any:
    matches = list(filter(None, map(SHARD_FILE.fullmatch, sorted(folder.files))))
    ranks = {int(match["rank"]): match[0] for match in matches}
    if len(totals := {int(match["of"]) for match in matches}) > 1:
        raise FormatError(f"the folder mixes saves of {brief(sorted(totals))} files for each rank")
    if list(ranks) == [1]:
        raise FormatError(
            "only the first rank's shard is here, and it does not record how many there are: "
            "shard-00002 and any after it seem to be missing; if one rank wrote all, rename the "
            "file to model.safetensors"
        )
    in_rank_order(ranks, max(ranks), "file shard-* (which counts ranks from 1)", first=1)
    numbers = {int(match["file"]) for match in matches}
    if absent := set(range(1, max(totals) + 1)) - numbers:
        raise FormatError(f"the files shard-*-model-{min(absent):05}-* are missing")

    folder.why_not_used = "the weights are taken from the shards of the ranks"
    files, chunks = RankFiles(folder), dict[str, list[Chunk]]()
    most = dict.fromkeys(numbers, 0)  # chunks of one tensor, for each number of a file
    for match in matches:
        tensors, metadata = files.read(match[0])
        try:
            for name, chunk in _chunks(tensors, metadata).items():
                chunks.setdefault(name, []).append(chunk)
                most[int(match["file"])] = max(most[int(match["file"])], len(chunks[name]))
        except Error as error:
            raise error.within(match[0]) from None
        folder.reading.metadata |= {k: v for k, v in metadata.items() if k not in _OWN_METADATA}
    value = _joined(files, chunks)
    if max(most.values()) == len(ranks):  # all ranks have a chunk of each sharded tensor
        last = {int(match["file"]) for match in matches if int(match["rank"]) == len(ranks)}
        if absent := {number for number in numbers - last if most[number] == len(ranks) - 1}:
            raise FormatError(f"shard-{len(ranks):05}-model-{min(absent):05}-* is missing")
    require_all_ranks(folder, chunks, value, len(ranks))
    folder.reading.account.notes.append(
        f"joined {len(ranks)} ranks; the shards do not record whether the run had more, "
        "whose loss would leave tensors short"
    )
    return files.finish(value, "ranks")


def _chunks(tensors: Any, metadata: dict[str, str]) -> dict[str, Chunk]:
    if SHARDING_INFO not in metadata:
        raise UnreadFormatError(f"the shard has no {SHARDING_INFO} to record how it was split")
    try:
        places = expect(json.loads(metadata[SHARDING_INFO]), dict, "a JSON object")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{SHARDING_INFO} is damaged: {error}") from None
    chunks = {}
    for name, tensor in tensors.items():
        place = expect(places.get(name), dict, f"the place of {brief(name)}")
        start = shape_from(place.get("saved_offsets"), f"the offsets of {brief(name)}")
        if len(start) != expect(tensor, ViewRef, "a tensor").ndim:
            raise FormatError(f"the offsets {list(start)} do not fit {tensor!r}").at(name)
        chunks[name] = Chunk(start, tensor)
    return chunks


def _joined(files: RankFiles, chunks: dict[str, list[Chunk]]) -> dict[str, Any]:
    joiner, value = ChunkJoiner(files), {}
    for name, found in chunks.items():
        # Torch starts an empty chunk at the end of the tensor, so those count too.
        ends = [map(chunk.stop, range(chunk.data.ndim)) for chunk in found]
        shape = tuple(map(max, zip(*ends, strict=False)))
        try:
            value[name] = joiner.join(name, found[0].data.dtype, shape, found)
        except Error as error:
            raise error.at(name) from None
    return value
