"""Join the ShardedTensors that the ranks saved under one name, as FSDP1 does."""

from __future__ import annotations

from typing import Any, NamedTuple

from ivalue.errors import FormatError
from ivalue.formats.ranks.files import expect, fields, shape_from
from ivalue.formats.unread import ViewRef
from ivalue.tensors.joining import Chunk
from ivalue.types.dtypes import DType
from ivalue.values.foreign import Foreign


class Shards(NamedTuple):
    """What one rank has of a ShardedTensor."""

    shape: tuple[int, ...]
    dtype: DType | None
    world: int
    chunks: list[Chunk]


def shards_of(tensor: Foreign) -> Shards:
    is_subclass = tensor.state is None and len(tensor.args) == 4
    state = expect(tensor.args[3] if is_subclass else tensor.state, tuple, "a ShardedTensor")
    shards, metadata, group = (*state, None, None, None)[:3]
    whole = fields(metadata, "the metadata of a ShardedTensor")
    properties = getattr(whole.get("tensor_properties"), "state", None)
    dtype = properties[0] if type(properties) is tuple and properties else None
    world = fields(group, "the state of a process group").get("global_world_size")
    return Shards(
        shape_from(whole.get("size")),
        dtype if isinstance(dtype, DType) else None,
        expect(world, int, "the number of ranks"),
        list(map(_chunk, expect(shards, list, "a list of shards"))),
    )


def _chunk(shard: Any) -> Chunk:
    own = fields(shard, "a shard")
    place = fields(own.get("metadata"), "the metadata of a shard")
    data = expect(own.get("tensor"), ViewRef, "a dense tensor in the shard")
    if (shape := shape_from(place.get("shard_sizes"))) != data.shape:
        raise FormatError(f"expected a shard of shape {list(shape)}, got {list(data.shape)}")
    return Chunk(shape_from(place.get("shard_offsets"), "the offsets of a shard"), data)
