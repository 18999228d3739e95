"""The files of all ranks, read as refs, and what every layout checks about them."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from itertools import count, islice, pairwise
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import FormatError, brief, describe, some_of
from ivalue.formats.checkpoint import read_source
from ivalue.formats.file_kinds import HEAD_BYTES, kind_of
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.reading import Access
from ivalue.formats.unread import ViewRef
from ivalue.formats.whole_tensors import read_joined
from ivalue.storage.folders import LocalFolder
from ivalue.storage.media import Medium
from ivalue.storage.source import Source
from ivalue.tensors.bridge import Array
from ivalue.tensors.refs import BLOCK_BYTES, boxes_of
from ivalue.tensors.views import is_shape
from ivalue.values.foreign import Foreign, attributes_of
from ivalue.values.tree.structure import reachable

_MOST_OPEN = 64
_MOST_NAMED = 8
_DESCRIPTIONS = frozenset(
    f"{module}.{name}"
    for module, names in {
        "deepspeed.runtime.fp16.loss_scaler": "LossScaler DynamicLossScaler",
        "deepspeed.runtime.zero.config": "ZeroStageEnum",
        "deepspeed.utils.tensor_fragment": "fragment_address",
        "torch._tensor": "_rebuild_from_type_v2",
        "torch._utils": "_rebuild_wrapper_subclass",
        "torch.distributed._mesh_layout": "_MeshLayout _FlatLayout",
        "torch.distributed._shard.metadata": "ShardMetadata",
        "torch.distributed._shard.sharded_tensor.api": (
            "ShardedTensor ShardedTensor.ProcessGroupState"
        ),
        "torch.distributed._shard.sharded_tensor.metadata": (
            "ShardedTensorMetadata TensorProperties MEM_FORMAT_ENCODING"
        ),
        "torch.distributed._shard.sharded_tensor.shard": "Shard",
        "torch.distributed._shard.sharding_spec.api": "EnumerableShardingSpec",
        "torch.distributed._shard.sharding_spec.chunk_sharding_spec": "ChunkShardingSpec",
        "torch.distributed._tensor.api": "DTensor",  # before torch 2.5
        "torch.distributed._tensor.placement_types": (
            "DTensorSpec TensorMeta Shard Replicate Partial"
        ),
        "torch.distributed.device_mesh": "DeviceMesh",
        "torch.distributed.remote_device": "_remote_device",
        "torch.distributed.tensor": "DTensor",
        "torch.distributed.tensor._dtensor_spec": "DTensorSpec TensorMeta ShardOrderEntry",
        "torch.distributed.tensor.placement_types": "Shard _StridedShard Replicate Partial",
    }.items()
    for name in names.split()
)
"""The classes that only describe a layout, and so are no foreign names of the joined value."""


class _Reopened(Medium):
    """A file that is opened for each read: there may be more ranks than descriptors."""

    def __init__(self, folder: OpenedFolder, name: str) -> None:
        super().__init__(folder.size_of(name))
        self._folder, self._name = folder, name

    def read_into(self, target: Array, offset: int) -> int:
        with self._folder.borrow(self._name) as source:
            source.read_into(target, offset)
        return len(target)


class RankFiles:
    """Reads the files of one folder, and finishes the value that is joined from them."""

    def __init__(self, folder: OpenedFolder) -> None:
        self.folder, self.reading = folder, folder.reading
        own = self._own = copy.copy(folder.reading)
        own.access, own.tensors, own.torch, own.place = Access.SKIPPED, "numpy", None, None
        own.type_tags = []
        self._opened = self._claimed = 0
        self.unequal: list[str] = []
        """The names of the values whose replicas differ."""

    def read(self, name: str) -> tuple[Any, dict[str, str]]:
        """Return the value of a file, with refs for its tensors, and its safetensors metadata."""
        folder, audit, path = self.folder, self.reading.audit, self.folder.prefix + name
        self._opened += 1
        if self._opened > _MOST_OPEN and isinstance(folder.folder, LocalFolder):
            medium = _Reopened(folder, name)
            source = Source(medium, 0, medium.size, name)
        else:
            source = folder.hold(name)
        self._own.metadata, self._own.foreign_names = {}, {}
        with nullcontext() if audit is None else audit.of_part(path, self.reading):
            self.reading.account.add(path, kind_of(source.peek(0, HEAD_BYTES)), source.size)
            try:
                return read_source(source, self._own, path + "/"), self._own.metadata
            except FormatError as error:
                raise error.within(source.name) from None
            finally:
                if self.reading.torch is None:
                    names = (each for each in self._own.foreign_names if each not in _DESCRIPTIONS)
                    self.reading.foreign_names |= dict.fromkeys(names)

    def claim(self, nbytes: int) -> None:
        """Count memory that the files' own numbers ask for, before any work is done for it."""
        self._claimed += nbytes
        nesting = self.reading.nesting
        limits.current().check_inflation(nesting.stored, self._claimed, "the size of the tensors")

    def are_equal(self, first: Any, second: Any) -> bool:
        """Whether two refs hold the same bits. Equal CRCs of their records spare the reading."""
        if (first.dtype, first.shape) != (second.dtype, second.shape):
            return False
        if (mark := _fingerprint(first)) is not None and mark == _fingerprint(second):
            return True
        self.claim(first.nbytes)
        boxes = boxes_of(first.shape, BLOCK_BYTES // 4 // first.dtype.itemsize)
        return all(first.read_box(box).tobytes() == second.read_box(box).tobytes() for box in boxes)

    def finish(self, value: Any, format: str) -> Any:
        """Return the joined value in the form that was asked for."""
        reading = self.reading
        reading.formats[format] = None
        if self.unequal:
            names = some_of([name[:200] for name in dict.fromkeys(self.unequal)], _MOST_NAMED)
            reading.account.notes.append(f"replicas differ, and those of rank 0 are taken: {names}")
        if reading.torch is not None:  # `torch_load` refuses only what it would have to return
            left = (node.name for node in reachable(value) if isinstance(node, Foreign))
            reading.foreign_names |= dict.fromkeys(left)
        return value if reading.access is Access.SKIPPED else read_joined(value, reading)


def _fingerprint(ref: Any) -> Hashable:
    if not isinstance(ref, ViewRef) or not ref.storage.crc:
        return None
    return ref.storage.crc, len(ref.storage), ref.start, ref.strides, ref.is_swapped, ref.bits


def in_rank_order(names: Mapping[int, str], world: int, what: str, first: int = 0) -> list[str]:
    """Return the file of each of `world` ranks, which are numbered from `first`."""
    if extra := [name for rank, name in names.items() if not 0 <= rank - first < world]:
        raise FormatError(
            f"the checkpoint has {world} ranks, so it cannot hold {brief(extra)}; "
            "these may be left from another run"
        )
    if lacking := world - len(names):
        absent = (f"rank {rank}" for rank in count(first) if rank not in names)
        listed = ", ".join(islice(absent, min(lacking, _MOST_NAMED)))
        listed += ", ..." * (lacking > _MOST_NAMED)
        raise FormatError(f"the {what} is missing for {listed}, of {brief(world)} ranks")
    return [names[rank] for rank in sorted(names)]


def add_rank(names: dict[int, str], rank: str, name: str) -> None:
    if (other := names.setdefault(int(rank), name)) != name:
        raise FormatError(f"rank {int(rank)} has two files: {brief(other)} and {brief(name)}")


def require_one_step(what: str, counters: Mapping[int, Any]) -> None:
    """Raise if a counter differs between the ranks that have it."""
    known = [(rank, as_number(counters[rank])) for rank in sorted(counters)]
    for (rank, step), (other, its) in pairwise(each for each in known if each[1] is not None):
        if step != its:
            raise FormatError(
                f"the ranks are from different steps: {what} is {brief(step)} in rank {rank} "
                f"and {brief(its)} in rank {other}"
            )


def as_number(value: Any) -> Any:
    """Return a counter, which may be kept in a tensor, as a Python number; else None."""
    if isinstance(value, ViewRef | np.ndarray | np.generic) and value.size == 1:
        value = np.asarray(value).item()
    return value if type(value) in (int, float) and value == value else None


def expect(value: Any, kind: Any, what: str) -> Any:
    """Return a part of a file's description of its layout, if it is of the right class."""
    if not isinstance(value, kind):
        got = brief(value.name) if isinstance(value, Foreign) else describe(value)
        raise FormatError(f"expected {what}, got {got}")
    return value


def shape_from(value: Any, what: str = "a shape") -> tuple[int, ...]:
    if not is_shape(expect(value, list | tuple, what)):
        raise FormatError(f"expected {what}, got {brief(value)}")
    return tuple(value)


def fields(value: Any, what: str) -> Mapping[Any, Any]:
    """Return the attributes of an object that a file describes."""
    return attributes_of(expect(value, Foreign, what))
