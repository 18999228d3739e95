"""Hugging Face's `*.index.json`, which says in which file each tensor lies."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ivalue.errors import FormatError, MissingFileError, brief, describe, some_of
from ivalue.formats.reading import Access

if TYPE_CHECKING:
    from ivalue.formats.opened_folder import OpenedFolder
    from ivalue.storage.source import Source


def is_index(source: Source) -> bool:
    """Whether a JSON file is meant to be an index, be it sound or not."""
    return ".index." in os.path.basename(source.name) or b'"weight_map"' in source.peek(0, 1 << 20)


def read_index(index: Any, folder: OpenedFolder) -> dict[str, Any]:
    """Return the entries of all shards: those that the index lists, in its order, then the rest."""
    listed = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(listed, dict):
        raise FormatError('this is JSON, but no index of shards: it has no "weight_map" object')
    files = {name: folder.normal_name(file) for name, file in listed.items()}
    try:
        for file in dict.fromkeys(files.values()):
            folder.require_present(file)
        shards = {file: _read_shard(folder, file) for file in dict.fromkeys(files.values())}
    except MissingFileError as error:
        raise MissingFileError(f"the shard {error.args[0]}") from None
    homes, absent = {}, []
    for name, file in files.items():
        if name in shards[file]:
            homes[name] = file
        elif folder.reading.account.parts[folder.prefix + file].kind == "safetensors":
            absent.append(name)
        else:
            raise FormatError(f"the shard {brief(file)} lacks {brief(name)}")
    copies: dict[str, Any] = {}
    for file, shard in shards.items():
        for name in shard:
            if (home := homes.setdefault(name, file)) != file:
                _require_equal(name, folder, {each: shards[each] for each in (home, file)}, copies)
    if absent := [name for name in absent if name not in homes]:
        # The converter of safetensors drops tied tensors and keeps their names in the index. But
        # it puts nothing in their place, as a shard from another download or another save does.
        for file, name in {files[name]: name for name in reversed(absent)}.items():
            places = {files.get(held) for held in shards[file]}
            if places - {file, None} or places == {None}:
                raise FormatError(
                    f"the shard {brief(file)} lacks {brief(name)} and holds other tensors, "
                    "so it does not belong to this index"
                )
        folder.reading.account.notes.append(
            f"the index lists {some_of(list(map(brief, absent)), 5)}, which no shard holds; "
            "that is usual for tied weights"
        )
    return {name: shards[file][name] for name, file in homes.items()}


def _read_shard(folder: OpenedFolder, file: str) -> dict[Any, Any]:
    shard = folder.read(file)
    if not isinstance(shard, dict):
        raise FormatError(f"expected a dict in the shard {brief(file)}, got {describe(shard)}")
    return shard


def _require_equal(
    name: object, folder: OpenedFolder, shards: dict[str, Any], with_data: dict[str, Any]
) -> None:
    from ivalue.values.diff.differences import Options, differences

    for file in shards.keys() - with_data.keys():
        is_unread = folder.reading.access is Access.SKIPPED
        with_data[file] = folder.read_again(file, Access.MAPPED) if is_unread else shards[file]
    first, second = (with_data[file][name] for file in shards)
    if differences(first, second, Options()):
        raise FormatError(f"two shards hold {brief(name)}, with different values")


def index_bytes(weight_map: Mapping[str, str], total_size: int) -> bytes:
    """Return the index for shards whose tensors take `total_size` bytes."""
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return json.dumps(index, indent=2).encode() + b"\n"
