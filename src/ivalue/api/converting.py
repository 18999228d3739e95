"""Write a loaded value again as safetensors or as a clean torch file, whole or in shards."""

from __future__ import annotations

import glob
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ivalue.api.conversion.left_out import Omission, omissions_json
from ivalue.api.conversion.plain_data import clean
from ivalue.api.conversion.selection import flatten, for_safetensors, select, strip_prefix
from ivalue.api.saving import Format, Plan, planned
from ivalue.errors import some_of
from ivalue.formats.array_bytes import CastOverflowError, cast_dtype, chunks
from ivalue.formats.safetensors.writer import dense_dtype
from ivalue.formats.sharded.index import index_bytes
from ivalue.formats.zip.writer import Sink
from ivalue.storage.replacement import Replacement
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.packing import pack
from ivalue.tensors.sparse import SparseTensor
from ivalue.types.dtypes import DType
from ivalue.values.tree.flattening import state_dict


class Settings(NamedTuple):
    """What is asked of a conversion."""

    format: Format
    select: str | None = None
    prefixes: Sequence[str] = ()
    floats: DType | None = None
    shard_bytes: int | None = None
    list_omissions: bool = False
    metadata: Mapping[str, str] | None = None


class Conversion:
    """A value made ready for its new format. Nothing is written until `write`."""

    def __init__(self, value: Any, settings: Settings) -> None:
        self._settings = settings
        self.omissions: list[Omission] = []
        self.notes: list[str] = []
        """What is written in another form than it had."""
        base: tuple[object, ...] = ()
        if settings.select is not None:
            value, base, self.omissions = select(value, settings.select)
        value, omitted = clean(value, base)
        self.omissions += omitted
        if is_flat := settings.format == "safetensors" or settings.shard_bytes is not None:
            value, omitted = flatten(value, base)
            self.omissions += omitted
        if settings.format == "safetensors":
            value, self.notes, omitted = for_safetensors(value, base)
            self.omissions += omitted
        for prefix in settings.prefixes:
            value = strip_prefix(value, prefix)
        if is_flat:
            self.notes += _shared_memory_notes(value)
        self.value = value

    @contextmanager
    def planned(self, destination: Path) -> Iterator[dict[Path, Plan]]:
        """Give the plan of each file, in the order in which they take their names."""
        settings = self._settings
        metadata = settings.metadata if settings.format == "safetensors" else None
        values, index = self._shards(destination)
        with ExitStack() as stack:
            plans = {
                path: stack.enter_context(
                    planned(
                        value,
                        settings.format,
                        metadata=metadata,
                        floats=settings.floats,
                        adapt=True,
                    )
                )
                for path, value in values.items()
            }
            if settings.list_omissions:
                plans[_beside(destination, ".left-out.json")] = _text(
                    omissions_json(self.omissions)
                )
            if index is not None:
                plans[_beside(destination, ".index.json")] = _text(index)
            try:
                yield plans
            except CastOverflowError as error:
                raise error.at(*self._overflowing()) from None

    def _shards(self, destination: Path) -> tuple[dict[Path, Any], bytes | None]:
        """Return the value of each file, and the index if they are shards."""
        largest, floats = self._settings.shard_bytes, self._settings.floats
        if largest is None:
            return {destination: self.value}, None
        budget = ExpansionBudget("the size of the tensors spelled out")
        shards: list[dict[str, Any]] = [{}]
        filled = total = 0
        for name, tensor in self.value.items():
            size = math.prod(tensor.shape) * cast_dtype(dense_dtype(tensor), floats).itemsize
            if isinstance(tensor, np.ndarray):
                budget.charge(size, tensor)
            if shards[-1] and filled + size > largest:
                shards.append({})
                filled = 0
            shards[-1][name] = tensor
            filled, total = filled + size, total + size
        files = {
            destination.with_stem(f"{destination.stem}-{number:05}-of-{len(shards):05}"): shard
            for number, shard in enumerate(shards, 1)
        }
        homes = {name: path.name for path, shard in files.items() for name in shard}
        return files, index_bytes(homes, total)

    def _overflowing(self) -> list[str]:
        """Name the first tensor that does not survive the cast."""
        for name, tensor in state_dict(self.value).items():
            data = tensor.values if isinstance(tensor, SparseTensor) else tensor
            try:
                for _ in (
                    chunks(data, self._settings.floats) if isinstance(data, np.ndarray) else ()
                ):
                    pass
            except CastOverflowError:
                return [name]
        return []


def _beside(destination: Path, ending: str) -> Path:
    return destination.with_name(destination.name + ending)


def _text(data: bytes) -> Plan:
    return Plan(len(data), lambda sink: sink.write(data))


def _shared_memory_notes(tensors: Mapping[str, Any]) -> list[str]:
    arrays = {name: t for name, t in tensors.items() if isinstance(t, np.ndarray) and t.size}
    groups: dict[int, list[str]] = {}
    for name, view in zip(arrays, pack(list(arrays.values()))[1], strict=True):
        groups.setdefault(view.region, []).append(name)
    return [
        f"tied, and written in full under each name: {some_of(names, 8)}"
        for names in groups.values()
        if len(names) > 1
    ]


class _Counted(NamedTuple):
    sink: Sink
    advance: Callable[[int], object]

    def write(self, data: Any) -> None:
        self.sink.write(data)
        self.advance(len(data))


def write_all(
    plans: Mapping[Path, Plan], destination: Path, advance: Callable[[int], object], force: bool
) -> None:
    """Write every file, or leave everything as it was. `advance` hears of each piece written."""
    guarded = () if force else (destination, *plans)
    refuse_existing(guarded)
    with Replacement(_retiring(plans, destination)) as files:
        for path, plan in plans.items():
            with files.create(path) as stream:
                plan.write(_Counted(stream, advance))
        refuse_existing(guarded)  # another run may have finished meanwhile


def refuse_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists; pass --force to replace it")


def _retiring(plans: Mapping[Path, Plan], destination: Path) -> list[Path]:
    """Return the files that new shards replace. An index over old and new ones would look whole."""
    if destination in plans:
        return []
    # The index goes first. transformers would read an old whole file in place of the new shards.
    paths = [*(path.resolve() for path in reversed(list(plans))), destination]
    return [path for path in paths if path.is_file()]


def other_shards(plans: Mapping[Path, Plan], destination: Path) -> list[Path]:
    """Return the shards and the index that an earlier run left under the name `destination`."""
    stem, suffix, name = map(re.escape, (destination.stem, destination.suffix, destination.name))
    pattern = re.compile(rf"{stem}-\d{{5}}-of-\d{{5}}{suffix}|{name}\.index\.json")
    paths = destination.parent.glob(glob.escape(destination.stem) + "*")
    return sorted(path for path in paths if pattern.fullmatch(path.name) and path not in plans)
