"""Tell a file that is only one rank's part of a checkpoint, when it is read by itself."""

from __future__ import annotations

import os
from typing import Any

from ivalue.errors import Error
from ivalue.formats.file_kinds import CHUNKS_SUFFIX
from ivalue.formats.ranks.names import SHARD_FILE, ZERO_FILE
from ivalue.formats.reading import Reading
from ivalue.values.foreign import Foreign
from ivalue.values.tree.structure import reachable

SHARDING_INFO = "DCP_SHARDING_INFO"


def kind_of_shard(value: Any) -> str | None:
    """Return "DTensor" or "ShardedTensor" for one of these. Their modules have changed names."""
    if type(value) is not Foreign or value.pickle_form == "global":
        return None
    module, _, name = value.name.rpartition(".")
    is_shard = module.startswith("torch.distributed.") and name in ("DTensor", "ShardedTensor")
    return name if is_shard else None


def note_if_part(value: Any, name: str, reading: Reading) -> None:
    """Mark the reading if `value`, from the file called `name`, lacks what other ranks hold."""
    if reading.account.part_of_ranks is not None:
        return
    if name.endswith(CHUNKS_SUFFIX):
        is_part = True
    elif SHARDING_INFO in reading.metadata:
        is_part = bool(SHARD_FILE.fullmatch(os.path.basename(name))) or _has_offsets(reading)
    else:
        is_part = _is_of_zero(value, name) or any(map(_is_incomplete, reachable(value)))
    if is_part:
        folder = os.path.dirname(name)
        where = f"its folder, {folder}" if folder else "the folder that has the files of all ranks"
        note = (
            f"{os.path.basename(name)} is one rank's part of a checkpoint; "
            f"for whole tensors, name {where}"
        )
        reading.account.part_of_ranks = note
        reading.account.notes.append(note)


def _has_offsets(reading: Reading) -> bool:
    import json

    try:
        places = json.loads(reading.metadata[SHARDING_INFO])
        return any(any(place["saved_offsets"]) for place in places.values())
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        return True


def _is_of_zero(value: Any, file: str) -> bool:
    """The model's file of stages 1 and 2 is whole, in the precision of the training."""
    if not isinstance(value, dict) or "ds_version" not in value:
        return False
    if ZERO_FILE.fullmatch(os.path.basename(file)):
        return True
    if isinstance(state := value.get("optimizer_state_dict"), dict):
        return "partition_count" in state
    if type(size := value.get("mp_world_size")) is int and size > 1:
        return True
    module, groups = value.get("module"), value.get("param_shapes")
    if not isinstance(module, dict) or not isinstance(groups, list):
        return False
    return any(
        getattr(module.get(name), "shape", None) == (0,) and shape not in ((0,), [0])
        for group in groups
        if isinstance(group, dict)
        for name, shape in group.items()
        if isinstance(shape, list | tuple) and all(type(size) is int for size in shape)
    )


def _is_incomplete(node: Any) -> bool:
    if (kind := kind_of_shard(node)) != "DTensor":
        return kind is not None
    try:
        spec, local = node._spec, node._local_tensor
        is_partial = any("Partial" in each.name for each in spec.placements)
        return is_partial or tuple(local.shape) != tuple(spec.tensor_meta.args[0])
    except (Error, AttributeError, LookupError, TypeError, ValueError):
        return True
