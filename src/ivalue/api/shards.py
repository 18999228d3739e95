"""Split named tensors into shards, with the names and the index that transformers looks for."""

from __future__ import annotations

import glob
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from ivalue.errors import UnsupportedValueError, UsageError, brief, describe
from ivalue.formats.array_bytes import FloatCast
from ivalue.formats.safetensors.writer import dense_dtype
from ivalue.formats.sharded.index import index_bytes
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.torch_records import as_record

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", re.IGNORECASE | re.ASCII)
_VARIANT = re.compile(r"(model|pytorch_model|diffusion_pytorch_model)\.(.+)\.(safetensors|bin)")


def shard_bytes(size: int | str) -> int:
    """Return the bytes in a size such as 500MB or 2GiB."""
    if match := _SIZE.fullmatch(str(size)):
        unit = (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper())
        if count := int(float(match[1]) * unit):
            return count
    raise UsageError(f"expected a size such as 500MB or 2GiB, got {brief(size)}")


def index_path(whole: str) -> str:
    """Return the index of the shards that stand for the file `whole`."""
    folder, name = os.path.split(whole)
    variant = _VARIANT.fullmatch(name)
    index = variant.expand(r"\1.\3.index.\2.json") if variant else name + ".index.json"
    return os.path.join(folder, index)


def split(
    tensors: Mapping[Any, Any], whole: str, largest: int, cast: FloatCast | None = None
) -> tuple[dict[str, dict[str, Any]], bytes]:
    """Return the tensors of each shard, and the index. A larger tensor gets a shard of its own."""
    # An index may come from any system, so readers take its names in the strictest way.
    from pathlib import PureWindowsPath

    if not (plain := os.path.basename(whole)).isprintable() or PureWindowsPath(plain).name != plain:
        raise UsageError(f"an index cannot list shards named {plain!a}; take a plainer name")
    if not plain or os.path.isdir(whole):
        raise UsageError(f"{whole} is a folder; name the file that the shards stand for")
    budget = ExpansionBudget("the size of the tensors spelled out")
    shards: list[dict[str, Any]] = [{}]
    filled = total = 0
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not is_tensor(tensor):
            raise UnsupportedValueError(
                "shards hold only tensors under strings, as from ivalue.state_dict, "
                f"got {describe(tensor)}"
            ).at(name)
        size = (
            math.prod(tensor.shape) * ((cast and cast.of(tensor)) or dense_dtype(tensor)).itemsize
        )
        if as_record(tensor) is None or isinstance(tensor, TensorRef):
            budget.charge(size, tensor)
        if shards[-1] and filled + size > largest:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled, total = filled + size, total + size
    stem, suffix = os.path.splitext(whole)
    files = {
        f"{stem}-{number:05}-of-{len(shards):05}{suffix}": shard
        for number, shard in enumerate(shards, 1)
    }
    homes = {name: os.path.basename(path) for path, shard in files.items() for name in shard}
    return files, index_bytes(homes, total)


def earlier_shards(whole: str) -> list[str]:
    """Return the shards and the index that exist for the file `whole`."""
    (stem, suffix), number = map(glob.escape, os.path.splitext(whole)), "[0-9]" * 5
    shards = glob.glob(f"{stem}-{number}-of-{number}{suffix}")
    return list(filter(os.path.exists, [*sorted(shards), index_path(whole)]))
