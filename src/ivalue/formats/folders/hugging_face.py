"""The folders of transformers, PEFT and diffusers: pick the weights as those libraries do."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from ivalue.errors import FormatError, brief
from ivalue.formats.opened_folder import OpenedFolder, parse_json
from ivalue.formats.reading import SeveralValuesError
from ivalue.formats.sharded.index import read_index

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
"""In the order in which they are tried. A variant, such as fp16, goes before the last suffix."""
_INDEX = re.compile(r".+\.index(\.[\w-]+)?\.json")
_SHARD = re.compile(r".*-\d{5,6}-of-\d{5,6}(\.\w+)*\.(safetensors|bin|pt|pth)")
CONFIG, _CHOICE = "config.json", "transformers_weights"
PIPELINE_INDEX = "model_index.json"


def has_weights(folder: OpenedFolder) -> bool:
    return bool(_candidates(folder)) or any(map(_SHARD.fullmatch, folder.files))


def _candidates(folder: OpenedFolder) -> list[str]:
    """Return the one file that is to be read, or several between which nothing decides."""
    if (chosen := _configured(folder)) is not None:
        return [chosen]
    for name in _WEIGHTS:
        if name in folder.files:
            return [name]
    variants: dict[str, str] = {}
    for name in _WEIGHTS if CONFIG in folder.files or "adapter_config.json" in folder.files else ():
        stem, _, suffix = name.rpartition(".")
        pattern = re.compile(rf"{re.escape(stem)}\.([\w-]+)\.{suffix}")
        for match in filter(None, map(pattern.fullmatch, folder.files)):
            if not _SHARD.fullmatch(match[0]):
                variants.setdefault(match[1], match[0])
    return list(variants.values()) or list(filter(_INDEX.fullmatch, folder.files))


def _configured(folder: OpenedFolder) -> str | None:
    """Return the file that the configuration names in place of the usual ones."""
    if CONFIG not in folder.files:
        return None
    text = b""
    with suppress(FormatError), folder.borrow(CONFIG) as source:
        text = source.peek(0, 16 << 20)
    if _CHOICE.encode() not in text:  # it may be another program's, and need not be sound
        return None
    with folder.borrow(CONFIG) as source:
        config = parse_json(source, folder.reading)
    chosen = config.get(_CHOICE) if isinstance(config, dict) else None
    return None if chosen is None else folder.normal_name(chosen)


def read_weights(folder: OpenedFolder) -> Any:
    names = _candidates(folder)
    if not names:
        shards = list(filter(_SHARD.fullmatch, folder.files))
        raise FormatError(f"the folder holds shards, but their index is missing: {brief(shards)}")
    if len(names) > 1:
        what = "indexes" if all(map(_INDEX.fullmatch, names)) else "variants"
        raise SeveralValuesError(f"the folder holds several {what}; name one of {brief(names)}")
    (name,) = names
    folder.why_not_used = f"the weights are taken from {name}"
    if not name.endswith(".json"):
        return folder.read(name)
    folder.allow_links_beside(name)
    return read_index(folder.read_json(name), folder)
