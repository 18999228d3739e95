"""Decide which bytes to write for a set of arrays: for files, the wire and `pickle` alike.

Only bytes that some array reaches are written. Arrays that really overlap land in one region,
so they overlap again when read back; where their strides leave gaps in it, the gaps are zeros.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ivalue import limits
from ivalue.tensors.bridge import Array, has_torch_layout
from ivalue.tensors.storage import address_of


class View(NamedTuple):
    """Where one array lies in the packed regions. `offset` and `strides` count its elements."""

    region: int
    offset: int
    strides: tuple[int, ...]


class _Placed(NamedTuple):
    """An array and the place, in bytes, that it has in memory or is given in a region."""

    array: Array
    start: int
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        reach = sum((n - 1) * step for n, step in zip(self.array.shape, self.strides, strict=True))
        return self.start + reach + self.array.itemsize if self.array.size else self.start


class Region:
    """One run of bytes to write. It keeps its arrays alive, and copies nothing until asked."""

    __slots__ = ("_in_place", "_members", "nbytes")

    def __init__(self, members: list[_Placed], nbytes: int, in_place: bool) -> None:
        self._members, self.nbytes, self._in_place = members, nbytes, in_place

    def data(self) -> Array:
        """Return the bytes as a flat uint8 array: the arrays' own memory where it has no gaps."""
        if self._in_place:
            first = self._members[0].array
            if first.flags.c_contiguous and first.nbytes == self.nbytes:
                return first.reshape(-1).view(np.uint8)
            corner = first[(slice(0, 1),) * first.ndim + (None,)].reshape(1).view(np.uint8)
            return as_strided(corner, (self.nbytes,), (1,))
        data = np.zeros(self.nbytes, np.uint8)
        for array, start, strides in self._members:
            if array.size:
                source = _without_repeats(array)
                limits.current().check_inflation(self.nbytes, source.nbytes, "an overlapping view")
                native = array.dtype.newbyteorder("=")
                np.ndarray(source.shape, native, data, start, strides)[...] = source
        return data


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides, in elements, that torch gives a new tensor of `shape`."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def pack(arrays: Sequence[Array]) -> tuple[list[Region], list[View]]:
    """Return the regions to write, in order of first use, and one view for each of `arrays`.

    An array with no gaps keeps its strides. One that torch could not view (negative strides, the
    other byte order) is copied, and so shares with no other.
    """
    users: dict[object, list[int]] = {}
    viewable: list[_Placed] = []
    groups: list[list[_Placed]] = []
    may_share = any(array.base is not None for array in arrays)
    twins: dict[int, list[int]] = {}
    for at, array in enumerate(arrays):
        can_share = may_share and array.size > 0 and has_torch_layout(array)
        start = address_of(array) if can_share else 0
        key = (start, array.shape, array.strides, array.dtype) if can_share else id(array)
        if key not in users:
            users[key] = twins[id(array)] = []
            placed = _Placed(array, start, array.strides)
            if can_share:
                viewable.append(placed)
            else:
                groups.append([placed])
        users[key].append(at)
    for run in _touching(viewable):
        groups += _overlapping(run)
    groups.sort(key=lambda group: min(twins[id(member.array)][0] for member in group))

    regions: list[Region] = []
    views: list[Any] = [None] * len(arrays)
    for group in groups:
        region = _lone_region(group[0].array) if len(group) == 1 else _shared_region(group)
        for array, start, strides in region._members:
            size = array.itemsize
            view = View(len(regions), start // size, tuple([step // size for step in strides]))
            for at in twins[id(array)]:
                views[at] = view
        regions.append(region)
    return regions, views


def _without_repeats(array: Array) -> Array:
    """Cut expanded dimensions down to one element."""
    return array[(*(slice(None) if step else slice(0, 1) for step in array.strides), ...)]


def _runs(array: Array) -> list[tuple[int, int]]:
    """Describe the bytes reached as few (stride, count) pairs as can be, innermost first."""
    runs = [(1, array.itemsize)]
    for step, size in sorted(zip(array.strides, array.shape, strict=True)):
        inner, count = runs[-1]
        if step % inner == 0 and step <= inner * count:
            runs[-1] = inner, count + step // inner * (size - 1)
        elif size > 1:
            runs.append((step, size))
    return runs


def _is_solid(array: Array) -> bool:
    return array.flags.forc or len(_runs(array)) == 1


def _touching(members: list[_Placed]) -> Iterator[list[_Placed]]:
    """Group arrays whose ranges of addresses intersect, each group in order of address."""
    group: list[_Placed] = []
    end = 0
    for member in sorted(members, key=lambda member: member.start):
        if group and member.start >= end:
            yield group
            group = []
        group.append(member)
        end = max(end, member.end)
    if group:
        yield group


def _overlapping(run: list[_Placed]) -> list[list[_Placed]]:
    """Split arrays whose ranges intersect into those that really share elements."""
    if len(run) == 1:
        return [run]
    widest = max(run, key=lambda member: member.array.itemsize)
    skewed = [(member.start - widest.start) % member.array.itemsize for member in run]
    if any(skewed):  # no storage can hold both sets of elements
        aligned = [member for member, skew in zip(run, skewed, strict=True) if not skew]
        alone = [[member] for member, skew in zip(run, skewed, strict=True) if skew]
        return alone + [group for part in _touching(aligned) for group in _overlapping(part)]
    if all(_is_solid(member.array) for member in run):
        return [run]

    # Paint each array's number over the elements that it reaches: testing all pairs is quadratic.
    unit = min(member.array.itemsize for member in run)
    span = max(member.end for member in run) - run[0].start
    canvas = np.zeros(span // unit, np.min_scalar_type(len(run)))
    leader = list(range(len(run) + 1))

    def find(number: int) -> int:
        while leader[number] != number:
            leader[number] = leader[leader[number]]
            number = leader[number]
        return number

    painted = 0
    for number, member in enumerate(run, 1):
        (_, width), *outer = _runs(member.array)
        shape = [count for _, count in reversed(outer)] + [width // unit]
        steps = [step // unit * canvas.itemsize for step, _ in reversed(outer)] + [canvas.itemsize]
        painted += math.prod(shape) * unit
        limits.current().check_inflation(span, painted, "a group of overlapping views")
        patch = as_strided(canvas[(member.start - run[0].start) // unit :], shape, steps)
        if patch.any():
            for other in np.unique(patch[patch != 0]).tolist():
                leader[find(other)] = number
        patch[...] = number
    groups: dict[int, list[_Placed]] = {}
    for number, member in enumerate(run, 1):
        groups.setdefault(find(number), []).append(member)
    return list(groups.values())


def _lone_region(array: Array) -> Region:
    size = array.itemsize
    if not array.size or (array.flags.c_contiguous and array.dtype.isnative):
        strides = array.strides
        if not (array.size and has_torch_layout(array) and all(strides)):
            strides = tuple([step * size for step in contiguous_strides(array.shape)])
        return Region([_Placed(array, 0, strides)], array.nbytes, in_place=array.size > 0)
    placed = _Placed(array, 0, array.strides)
    if has_torch_layout(array) and _is_solid(array):
        return Region([placed], placed.end, in_place=True)
    # Close the gaps, but keep the order of dimensions in memory and what is expanded.
    closed, step = [0] * array.ndim, size
    for axis in sorted(range(array.ndim), key=lambda axis: (abs(array.strides[axis]), -axis)):
        if array.strides[axis]:
            closed[axis], step = step, step * array.shape[axis]
    reach = placed._replace(strides=tuple(map(abs, array.strides))).end
    limits.current().check_inflation(reach, step, "an overlapping view")
    return Region([placed._replace(strides=tuple(closed))], step, in_place=False)


def _shared_region(group: list[_Placed]) -> Region:
    widest = max(group, key=lambda member: member.array.itemsize)
    unit = widest.array.itemsize
    padding = (group[0].start - widest.start) % unit
    origin = group[0].start - padding
    members = [member._replace(start=member.start - origin) for member in group]
    end = max(member.end for member in members)
    reached = 0
    for member in members:
        if member.start <= reached and _is_solid(member.array):
            reached = max(reached, member.end)
    if reached == end:
        members.sort(key=lambda member: member.start)
        return Region(members, end, in_place=True)
    pitches = sorted({step for member in members for step in member.strides if step > unit})
    choices = [members, *(_narrowed(members, pitch, unit) for pitch in pitches[-8:])]
    sizes = [max(member.end for member in choice) for choice in choices]
    return Region(choices[sizes.index(min(sizes))], min(sizes), in_place=False)


def _narrowed(members: list[_Placed], pitch: int, unit: int) -> list[_Placed]:
    """See memory as rows of `pitch` bytes, and drop the columns that no array reaches."""
    rows = [(member.start + pitch // 2) // pitch for member in members]
    within = [
        _Placed(array, start - row * pitch, tuple(step if step % pitch else 0 for step in strides))
        for (array, start, strides), row in zip(members, rows, strict=True)
    ]
    left = min(member.start for member in within) // unit * unit
    width = -((left - max(member.end for member in within)) // unit) * unit
    if pitch % unit or width >= pitch:
        return members
    return [
        _Placed(
            member.array,
            row * width + inner.start - left,
            tuple(step if step % pitch else step // pitch * width for step in member.strides),
        )
        for member, inner, row in zip(members, within, rows, strict=True)
    ]
