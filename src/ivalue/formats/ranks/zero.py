"""DeepSpeed ZeRO: cut the parameters out of the flat float32 partitions of the optimizer."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from ivalue.errors import Error, FormatError, brief
from ivalue.formats.ranks.files import expect, shape_from
from ivalue.formats.reading import UnreadFormatError
from ivalue.formats.unread import ViewRef
from ivalue.tensors.joining import ConcatenatedRef

Shapes = dict[str, tuple[int, ...]]

PARTITIONS = "single_partition_of_fp32_groups"


class Partitions:
    """Flat tensors that count as one, end to end."""

    def __init__(self, flats: Any) -> None:
        self.flats = list(map(_flat, expect(flats, list | tuple, "a list of flat partitions")))
        self.starts = [0, *accumulate(flat.size for flat in self.flats)]
        self.size = self.starts[-1]
        if len({flat.dtype for flat in self.flats}) != 1:
            raise FormatError("expected flat partitions of one dtype")
        self.dtype = self.flats[0].dtype

    def cut(self, start: int, size: int) -> Iterator[ViewRef]:
        at, stop = bisect_right(self.starts, start) - 1, start + size
        while start < stop:
            base, end = self.starts[at], min(stop, self.starts[at + 1])
            yield self.flats[at].part((range(start - base, end - base),))
            start, at = end, at + 1


def _flat(value: Any) -> ViewRef:
    flat: ViewRef = expect(value, ViewRef, "a flat partition")
    if flat.ndim != 1:
        raise FormatError(f"expected a flat partition, got the shape {list(flat.shape)}")
    return flat


def shapes_from(table: Any) -> Shapes:
    table = expect(table, dict, "the shapes of parameters")
    return {expect(name, str, "a name"): shape_from(shape) for name, shape in table.items()}


def _fits(needed: int, size: int, world: int) -> bool:
    """A group is padded to a multiple of twice the ranks, and some of that may be saved too."""
    return needed <= size and -(-needed // (2 * world)) == -(-size // (2 * world))


def in_groups(shapes: Shapes, states: list[dict[Any, Any]]) -> list[Shapes]:
    """Cut one table of all parameters where the sizes of the partitions say that a group ends."""
    first = expect(states[0].get(PARTITIONS), list, f"a list of {PARTITIONS}")
    by_rank = [_one_for_each(state.get(PARTITIONS), first, PARTITIONS) for state in states]
    entries, starts = list(shapes.items()), [0, *accumulate(map(math.prod, shapes.values()))]
    groups, start = [], 0
    for number, flats in enumerate(list(zip(*by_rank, strict=True))[:-1]):
        size = Partitions(flats).size
        stop = bisect_right(starts, starts[start] + size) - 1
        if stop > start and _fits(starts[stop - 1] - starts[start], size, len(states)):
            raise UnreadFormatError(
                f"the checkpoint does not record whether {brief(entries[stop - 1][0])} is in group "
                f"{number}, and is so small that it may be the padding there"
            )
        groups.append(dict(entries[start:stop]))
        start = stop
    return [*groups, dict(entries[start:])]


def parameters_of_stage_2(
    groups: list[Shapes], states: list[dict[Any, Any]], checks: bool
) -> dict[str, ConcatenatedRef]:
    """In stages 1 and 2, each group of parameters is one flat tensor, of which a rank has a run."""
    by_rank = [_one_for_each(state.get(PARTITIONS), groups, PARTITIONS) for state in states]
    paddings = states[0].get("param_alignment_paddings") or [None] * len(groups)
    _one_for_each(paddings, groups, "alignment paddings")
    parameters = {}
    for number, (shapes, gaps) in enumerate(zip(groups, paddings, strict=True)):
        flat, start = Partitions([each[number] for each in by_rank]), 0
        gaps = _one_for_each([0] * len(shapes) if gaps is None else gaps, shapes, "paddings")
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            size = math.prod(shape)
            if type(gap) is not int or gap < 0:
                raise FormatError(f"expected a padding, got {brief(gap)}").at(name)
            if start + size > flat.size:
                raise FormatError("there is a gap: the partitions end too early").at(name)
            cut = partial(flat.cut, start, size)
            parameters[name] = ConcatenatedRef(flat.dtype, shape, cut, checks)
            start += size + gap
        if not _fits(min(start, flat.size), flat.size, len(states)):
            raise _wrong_size(f"group {number}", flat.size, start)
        _require_even(flat, number)
    return parameters


def _require_even(flat: Partitions, group: int) -> None:
    """All partitions have one size, but that the padding is cut from the end of the last ones."""
    full = flat.flats[0].size
    for rank, (before, part) in enumerate(pairwise(flat.flats)):
        if part.size > (full if before.size == full else 0):
            raise FormatError(
                f"there is a gap or an overlap in group {group}: rank {rank} holds "
                f"{before.size} elements, and rank {rank + 1} holds {part.size}"
            )


def _one_for_each(values: Any, of: Any, what: str) -> Sequence[Any]:
    listed: Sequence[Any] = expect(values, list | tuple, f"a list of {what}")
    if len(listed) != len(of):
        raise FormatError(f"expected {len(of)} {what}, got {len(listed)}")
    return listed


def _wrong_size(holder: str, size: int, needed: int) -> FormatError:
    problem = "there is a gap" if size < needed else "the files do not belong together"
    return FormatError(
        f"{problem}: {holder} holds {size} elements, and the parameters take {brief(needed)}"
    )


def parameters_of_stage_3(
    shapes: Shapes, by_rank: list[Partitions], checks: bool
) -> dict[str, ConcatenatedRef]:
    """Each parameter is padded and split evenly. A rank has its shares of all, end to end."""
    parameters, start, dtype = {}, 0, by_rank[0].dtype

    def shares(start: int, share: int, size: int) -> Iterator[ViewRef]:
        for flat, taken in zip(by_rank, range(0, size, share or 1), strict=False):
            yield from flat.cut(start, min(share, size - taken))

    for name, shape in shapes.items():
        share = -(-math.prod(shape) // len(by_rank))
        cut = partial(shares, start, share, math.prod(shape))
        parameters[name] = ConcatenatedRef(dtype, shape, cut, checks)
        start += share
    for rank, flat in enumerate(by_rank):
        if flat.size != start:
            raise _wrong_size(f"rank {rank}", flat.size, start)
        if flat.dtype is not dtype:
            raise FormatError(f"expected {dtype} in rank {rank}, got {flat.dtype}")
    return parameters


def frozen_of_stage_3(models: list[dict[Any, Any]]) -> dict[str, ConcatenatedRef]:
    """A frozen parameter has its shares in the files of the model, each a tensor of its own."""
    frozen: dict[str, ConcatenatedRef] = {}
    for name, shape in shapes_from(models[0].get("frozen_param_shapes") or {}).items():
        try:
            tables = [expect(each.get("frozen_param_fragments"), dict, "a dict") for each in models]
            by_rank = [Partitions([table.get(name)]) for table in tables]
            frozen |= parameters_of_stage_3({name: shape}, by_rank, True)
        except Error as error:
            raise error.at(name) from None
    return frozen
