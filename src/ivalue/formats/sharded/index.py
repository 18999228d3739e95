"""Hugging Face's `*.index.json`, which says in which file each tensor lies."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ivalue import limits
from ivalue.errors import Error, FormatError, brief, describe
from ivalue.formats.checkpoint import read_file
from ivalue.formats.reading import Reading
from ivalue.formats.sharded.folder import Folder


def load_index(path: Path, reading: Reading) -> dict[str, Any]:
    """Return the entries of all shards: those that the index lists, in its order, then the rest."""
    folder = Folder(path)
    path = folder.find(path.name)
    limits.current().check("header_bytes", path.stat().st_size, "the size of the index")
    listed = _weight_map(path.read_bytes())
    # A missing shard is reported before gigabytes of the others are read.
    homes = {name: folder.find(shard) for name, shard in listed.items()}
    shards = {home: _read_shard(home, reading) for home in dict.fromkeys(homes.values())}
    merged = {}
    for name, home in homes.items():
        if name not in shards[home]:
            raise FormatError(f"the shard {brief(listed[name])} lacks {brief(name)}")
        merged[name] = shards[home][name]
    for shard in shards.values():
        for name, value in shard.items():
            if merged.setdefault(name, value) is not value:
                _require_equal(name, merged[name], value)
    return merged


def _require_equal(name: object, first: Any, second: Any) -> None:
    from ivalue.values.diff.differences import Options, differences

    if differences(first, second, Options()):
        raise FormatError(f"two shards hold {brief(name)}, with different values")


def _weight_map(data: bytes) -> dict[str, Any]:
    try:
        index = json.loads(data, object_pairs_hook=_unique)
    except Error:
        raise
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the index is not valid JSON: {error}") from None
    listed = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(listed, dict):
        raise FormatError('this is JSON, but no index of shards: it has no "weight_map" object')
    return listed


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise FormatError(f"the index gives {brief(key)} twice, with different values")
        members[key] = value
    return members


def _read_shard(path: Path, reading: Reading) -> dict[Any, Any]:
    shard = read_file(path, reading)
    if not isinstance(shard, dict):
        raise FormatError(f"expected a dict in the shard {brief(path.name)}, got {describe(shard)}")
    return shard


def index_bytes(weight_map: Mapping[str, str], total_size: int) -> bytes:
    """Return the index for shards whose tensors take `total_size` bytes."""
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return json.dumps(index, indent=2).encode() + b"\n"
