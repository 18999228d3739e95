"""Which indices of a tensor a DTensor's placements give to one point of its mesh."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Runs = list[range]
"""Indices along one dimension, in the order in which the local tensor has them."""


class Split(NamedTuple):
    """One dimension of the mesh that shards a dimension of the tensor."""

    mesh_dim: int
    size: int
    factor: int
    """A strided shard first cuts the indices into this many parts, and then shards each."""


def _chunk(runs: Runs, count: int, number: int) -> Runs:
    """Return one of the parts that `torch.chunk` makes. The last ones may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    start, taken = size * number, list[range]()
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            taken.append(part)
        start -= len(run)
    return taken


def indices_at(
    length: int, splits: Sequence[Split], point: Sequence[int], spend: Callable[[int], None]
) -> Runs:
    """Apply the splits in turn. `spend` is told of the work that strided ones make."""
    runs = [range(length)]
    for mesh_dim, size, factor in splits:
        parts = min(factor, sum(map(len, runs)))
        spend(max(parts * len(runs) - 1, 0))
        runs = [
            run
            for number in range(parts)
            for run in _chunk(_chunk(runs, factor, number), size, point[mesh_dim])
        ]
    return runs


def interpretations(splits: Sequence[Split]) -> Iterator[Sequence[Split]]:
    """Yield what the splits may mean; the local shapes tell which.

    FSDP2 marks its split as strided to say that tensor parallelism came before it. With uneven
    sizes, that order can give other shards than striding does.
    """
    yield splits
    order: list[Split] = []
    for split in reversed(splits):
        at, before = 0, 1
        while before < split.factor and at < len(order):
            at, before = at + 1, before * order[at].size
        if before != split.factor:
            return
        order.insert(at, split._replace(factor=1))
    yield order
