"""One `torch.save` of a sharded state for each rank: walk all of them together, and join."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from ivalue.errors import Error, FormatError, brief
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.ranks import dtensor, sharded_tensor
from ivalue.formats.ranks.chunks import ChunkJoiner
from ivalue.formats.ranks.files import RankFiles, add_rank, in_rank_order, require_one_step
from ivalue.formats.ranks.names import WORLD_SIZE, rank_sets
from ivalue.formats.ranks.partial_files import kind_of_shard
from ivalue.formats.reading import Access, UnreadFormatError
from ivalue.tensors.refs import TensorRef
from ivalue.values.tree.structure import reachable
from ivalue.values.tree.walker import ATOMS

ByRank = dict[int, Any]

_COUNTER = re.compile(
    r"(.*\.)?(_?step(_count)?|global_steps?|(last_)?epoch|iter(ation)?|num_batches_tracked)"
)
_DEEPEST = 100
_COST_OF_A_VISIT = 256  # in bytes of the allowed expansion: shared containers repeat work
_SMALL_FILE = 1 << 20


def read_state_dicts(folder: OpenedFolder) -> Any:
    """Return the model's state, or if no set of files is called that, the state of each set."""
    sets = rank_sets(folder)
    chosen = [name for name in sets if name.startswith("model")] or list(sets)
    if len(chosen) > 1 and len({WORLD_SIZE.sub("", name) for name in chosen}) == 1:
        raise FormatError(f"the folder mixes runs with different numbers of ranks: {brief(chosen)}")
    folder.why_not_used = f"the weights are taken from {chosen[0]}"
    for name in sets.keys() - chosen:
        if name.startswith("extra_state"):
            _require_one_schedule(folder, sets[name])
    states = {name: _read_set(folder, name, sets[name]) for name in chosen}
    return states if len(states) > 1 else states[chosen[0]]


def _require_one_schedule(folder: OpenedFolder, matches: list[re.Match[str]]) -> None:
    """verl's files of the model record no step, but the scheduler beside them does."""
    steps = {}
    for match in matches:
        with suppress(FormatError, AttributeError, KeyError, TypeError, IndexError):
            if folder.size_of(match[0]) <= _SMALL_FILE:
                state = folder.read_again(match[0], Access.OWNED)
                steps[int(match["rank"])] = state["lr_scheduler"]["last_epoch"]
    require_one_step("the scheduler's last_epoch", steps)


def _read_set(folder: OpenedFolder, pattern: str, matches: list[re.Match[str]]) -> Any:
    names: dict[int, str] = {}
    for match in matches:
        add_rank(names, match["rank"], match[0])
    stated = WORLD_SIZE.search(pattern)
    world = int(stated[1]) if stated else max(names) + 1
    files = RankFiles(folder)
    joiner = _StateJoiner(files, names, f"file {pattern}")
    ordered = in_rank_order(names, world, f"file {pattern}")
    value = joiner.join({rank: files.read(name)[0] for rank, name in enumerate(ordered)}, ())
    if joiner.is_split and joiner.error is not None:
        raise joiner.error
    if not joiner.is_split and world > 1:
        raise UnreadFormatError(
            "the folder holds one file for each rank, with no DTensor or ShardedTensor, so it "
            f"does not record how its tensors were split; name one of {brief(ordered)}"
        )
    return files.finish(value, "ranks")


class _StateJoiner:
    def __init__(self, files: RankFiles, names: dict[int, str], what: str) -> None:
        self._files, self._chunks = files, ChunkJoiner(files)
        self._names, self._what = names, what
        self.is_split = False
        self.error: Error | None = None
        """The first disagreement of replicas, which means nothing if there are no shards."""

    def join(self, values: ByRank, path: tuple[Any, ...]) -> Any:
        """Join what the ranks have at one path. Not all need have it, as in a pipeline."""
        self._files.claim(_COST_OF_A_VISIT * len(values))
        if len(path) > _DEEPEST:
            raise FormatError(f"the state holds itself, or is nested more than {_DEEPEST} deep")
        first, *others = values.values()
        if isinstance(first, dict) and all(isinstance(each, dict) for each in others):
            members: dict[Any, ByRank] = {}
            for rank, table in values.items():
                for key, value in table.items():
                    members.setdefault(key, {})[rank] = value
            joined = first.copy()  # with its class
            joined.update({key: self.join(each, (*path, key)) for key, each in members.items()})
            return joined
        if type(first) in (list, tuple) and all(
            type(each) is type(first) and len(each) == len(first) for each in others
        ):
            items = (
                dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)
            )
            return type(first)(self.join(each, (*path, at)) for at, each in enumerate(items))
        try:
            return self._leaf(values, ".".join(map(_step_text, path)))
        except Error as error:
            raise error.at(*path) from None

    def _leaf(self, values: ByRank, name: str) -> Any:
        kinds = set(map(kind_of_shard, values.values()))
        if len(kinds) > 1:
            raise FormatError("the ranks disagree on whether this is sharded, and how")
        if kinds == {None}:
            return self._replicated(values, name)
        self.is_split = True
        if name.rpartition(".")[2].endswith("flat_param"):
            raise UnreadFormatError(
                "this is FSDP's LOCAL_STATE_DICT, whose flat parameters do not record the names "
                "and shapes in them"
            )
        if kinds == {"DTensor"}:
            parts = {rank: dtensor.local_of(value) for rank, value in values.items()}
            spec, _, data = next(iter(parts.values()))
            self._require_ranks(math.prod(spec.mesh))
            chunks = dtensor.chunks_of(parts, self._files, name)
            dtype = chunks[0].data.dtype if chunks else data.dtype
            return self._chunks.join(name, dtype, spec.shape, chunks)
        shards = list(map(sharded_tensor.shards_of, values.values()))
        shape, stated, world, _ = shards[0]
        self._require_ranks(world)
        if any(each[:3] != shards[0][:3] for each in shards):
            raise FormatError("the ranks disagree on the shape, the dtype or the number of ranks")
        chunks = [chunk for each in shards for chunk in each.chunks]
        if (found := chunks[0].data.dtype if chunks else stated) is None:
            raise FormatError("there is a gap: no rank holds a shard")
        return self._chunks.join(name, found, shape, chunks)

    def _require_ranks(self, least: int) -> None:
        if least > len(self._names):
            in_rank_order(self._names, least, self._what)

    def _replicated(self, values: ByRank, name: str) -> Any:
        first, *others = values.values()
        if type(first) not in ATOMS and not isinstance(first, TensorRef):
            inside = reachable(first)
            self._files.claim(_COST_OF_A_VISIT * len(inside))
            if any(map(kind_of_shard, inside)):
                raise UnreadFormatError("shards are joined only in dicts and lists of equal length")
        try:
            if _COUNTER.fullmatch(name):
                require_one_step(brief(name), values)
            if isinstance(first, TensorRef):
                self._files.claim(first.nbytes)
                if any(getattr(each, "shape", None) != first.shape for each in others):
                    raise FormatError(
                        f"the shape of {brief(name)} differs between the ranks, and the files do "
                        "not record how it was split"
                    )
        except FormatError as error:
            self.error = self.error or error
        if not all(self._is_same(first, each) for each in others):
            self._files.unequal.append(name)
        return first

    def _is_same(self, first: Any, other: Any) -> bool:
        """Compare tensors and plain values. Other objects count as the same if their class is."""
        if type(first) is not type(other):
            return False
        if isinstance(first, TensorRef):
            return self._files.are_equal(first, other)
        if isinstance(first, np.ndarray | np.generic) and not first.dtype.hasobject:
            self._files.claim(first.nbytes + other.nbytes)
            return bool(first.tobytes() == other.tobytes())
        if type(first) in (list, tuple):  # of equal length, they were joined item by item
            return False
        return type(first) not in ATOMS or first == other or (first != first and other != other)


def _step_text(key: Any) -> str:
    return key[:1000] if isinstance(key, str) else brief(key)
