"""Tell the folders of ranks by the names of their files. This imports none of their readers."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ivalue.formats.opened_folder import OpenedFolder

LATEST = "latest"
ZERO_FILE = re.compile(
    r"(bf16_)?zero_pp_rank_(?P<rank>\d{1,9})_?mp_rank_00_?(?P<kind>model|optim)_states\.pt"
)
_OF_DEEPSPEED = re.compile(r".*(mp_rank_\d+_?|layer_\d+(-\w+)*-)(model|optim)_states\.pt")
RANK_FILE = re.compile(
    r"(?P<stem>([\w.-]*[_.-])?rank[_-]?)(?P<rank>\d{1,9})"
    r"(?P<rest>([_.-][\w.-]*)?\.(pt|pth|bin|ckpt|safetensors))"
)
WORLD_SIZE = re.compile(r"(?:world_?size[_-]?|[_-]of[_-])(\d{1,9})")
SHARD_FILE = re.compile(
    r"shard-(?P<rank>\d{5})-model-(?P<file>\d{5})-of-(?P<of>\d{5})\.safetensors"
)


def is_deepspeed_step(folder: OpenedFolder) -> bool:
    """The one file of a run without ZeRO is an ordinary checkpoint."""
    names = list(filter(_OF_DEEPSPEED.fullmatch, folder.files))
    return bool(names) and names != ["mp_rank_00_model_states.pt"]


def is_deepspeed_run(folder: OpenedFolder) -> bool:
    if LATEST not in folder.files:
        return False
    return "zero_to_fp32.py" in folder.files or any(
        any(map(_OF_DEEPSPEED.fullmatch, folder.child(name).files)) for name in folder.folders
    )


def has_shard_files(folder: OpenedFolder) -> bool:
    return any(map(SHARD_FILE.fullmatch, folder.files))


def rank_sets(folder: OpenedFolder) -> dict[str, list[re.Match[str]]]:
    """Return the files whose names differ only in the rank, under that name with a `*` in it."""
    sets: dict[str, list[re.Match[str]]] = {}
    for match in filter(None, map(RANK_FILE.fullmatch, folder.files)):
        sets.setdefault(f"{match['stem']}*{match['rest']}", []).append(match)
    return {name: each for name, each in sets.items() if WORLD_SIZE.search(name) or _count_up(each)}


def _count_up(matches: list[re.Match[str]]) -> bool:
    """Adapters such as lora_rank_8 and lora_rank_16 are not the ranks of a run."""
    ranks = {int(match["rank"]) for match in matches}
    return len(matches) > 1 and (0 in ranks or any(rank + 1 in ranks for rank in ranks))
