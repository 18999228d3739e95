"""Decide which bytes to write for a set of arrays: for files, the wire and `pickle` alike.

Only bytes that some array reaches are written. Arrays that really overlap land in one region,
so they overlap again when read back; where their strides leave gaps in it, the gaps are zeros.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ivalue import limits
from ivalue.tensors.bridge import Array, has_torch_layout, loaded_torch
from ivalue.tensors.storage import address_of, memory_owner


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
        copied = 0
        for array, start, strides in self._members:
            if array.size:
                source, steps = _folded(array, strides)
                copied += source.nbytes
                limits.current().check_inflation(self.nbytes, copied, "a set of overlapping views")
                native = array.dtype.newbyteorder("=")
                np.ndarray(source.shape, native, data, start, steps)[...] = source
        return data


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides, in elements, that torch gives a new tensor of `shape`."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def kept_strides(array: Array) -> tuple[int, ...]:
    """Return the strides, in elements, of a contiguous array that is written as it lies."""
    # A dimension of one element may have any stride, even one that torch could not hold.
    if not array.size or (
        1 in array.shape and not (has_torch_layout(array) and all(array.strides))
    ):
        if array.flags.c_contiguous:
            return contiguous_strides(array.shape)
        return contiguous_strides(array.shape[::-1])[::-1]
    return _in_elements(array.strides, array.itemsize)


def intersecting(arrays: Sequence[Array], sources: Sequence[Any] = ()) -> Collection[int]:
    """Return the positions of the arrays whose range of addresses meets that of another.

    Each of the rest shares no memory, so if it is contiguous it can be written as it is.
    `sources` may give the torch tensor that each array was made from, which knows its address.
    """
    # Asking for an address is slow, and needless if each array has a different owner.
    owners = set()
    for array in arrays:
        if (owner := memory_owner(array)) is None:
            break
        owners.add(id(owner))
    if len(owners) == len(arrays) or len(arrays) == 1:
        return ()
    return intersecting_ranges(address_ranges(enumerate(arrays), sources))


def address_ranges(
    arrays: Iterable[tuple[int, Array]], sources: Sequence[Any]
) -> list[tuple[int, int, int]]:
    """Return the first address, the end and the position of each numbered array."""
    torch_tensor = getattr(loaded_torch(), "Tensor", None)
    spans = []
    for at, array in arrays:
        if array.flags.forc:
            source: Any = sources[at] if sources else array.base
            knows_address = type(source) is torch_tensor and source.is_cpu
            start = source.data_ptr() if knows_address else address_of(array)
            spans.append((start, start + array.nbytes, at))
        else:
            spans.append((*byte_bounds(array), at))
    return spans


def intersecting_ranges(spans: list[tuple[int, int, int]]) -> set[int]:
    """Sort ranges of addresses, and return the positions of those that meet another."""
    spans.sort()
    found: set[int] = set()
    reached = furthest = 0
    for start, end, at in spans:
        if start < reached and start < end:
            found.update((at, furthest))
        if end > reached:
            reached, furthest = end, at
    return found


def pack(arrays: Sequence[Array]) -> tuple[list[Region], list[View]]:
    """Return the regions to write, in order of first use, and one view for each of `arrays`.

    An array with no gaps keeps its strides. One that torch could not view (negative strides, the
    other byte order) is copied, and so shares with no other.
    """
    # Arrays that view the same elements in the same way are placed once, as the first of them.
    firsts: dict[object, _Placed] = {}
    stand_ins = list(arrays)
    for at in sorted(intersecting(arrays)):
        if has_torch_layout(array := arrays[at]):
            placed = _Placed(array, address_of(array), array.strides)
            key = placed.start, array.shape, array.strides, array.dtype
            stand_ins[at] = firsts.setdefault(key, placed).array
    shared = {
        id(member.array): group
        for run in _touching(list(firsts.values()))
        for group in _overlapping(run)
        if len(group) > 1
        for member in group
    }

    regions: list[Region] = []
    views: dict[int, View] = {}
    for array in stand_ins:
        if id(array) in views:
            continue
        group = shared.get(id(array))
        region = _lone_region(array) if group is None else _shared_region(group)
        for member, start, strides in region._members:
            size = member.itemsize
            views[id(member)] = View(len(regions), start // size, _in_elements(strides, size))
        regions.append(region)
    return regions, [views[id(array)] for array in stand_ins]


@lru_cache(maxsize=1024)
def _in_elements(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple([step // itemsize for step in strides])


def _folded(array: Array, strides: tuple[int, ...]) -> tuple[Array, list[int]]:
    """Merge the dimensions that revisit elements, in `array` and in its copy at `strides` alike.

    Copying a sliding window or an expanded view then costs only the elements that it reaches.
    """
    axes: list[list[int]] = []
    dimensions = zip(array.strides, strides, array.shape, strict=True)
    for step, new_step, size in sorted(dimensions, key=lambda axis: abs(axis[0])):
        if step == 0 or size == 1:
            continue
        if axes:
            inner, new_inner, count = axes[-1]
            ratio = step // inner
            if 0 < ratio <= count and (step, new_step) == (ratio * inner, ratio * new_inner):
                axes[-1][2] += ratio * (size - 1)
                continue
        axes.append([step, new_step, size])
    steps, new_steps, shape = ([axis[field] for axis in reversed(axes)] for field in range(3))
    # `as_strided` cannot describe the dtypes that ml_dtypes adds.
    raw = array.view((np.void, array.itemsize))
    return as_strided(raw, shape, steps).view(array.dtype), new_steps


def _runs(array: Array) -> list[tuple[int, int]]:
    """Describe the bytes reached as few (stride, count) pairs as can be, innermost first."""
    runs = [(1, array.itemsize)]
    for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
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
    size, strides = array.itemsize, array.strides
    if not array.size or (array.flags.c_contiguous and array.dtype.isnative):
        if not array.size or 1 in array.shape:
            strides = tuple([step * size for step in kept_strides(array)])
        return Region([_Placed(array, 0, strides)], array.nbytes, in_place=array.size > 0)
    if not has_torch_layout(array):
        placed = _Placed(array, 0, _gapless_strides(array))
        reach = _Placed(array, 0, tuple(map(abs, strides))).end
        limits.current().check_inflation(reach, placed.end, "an overlapping view")
        return Region([placed], placed.end, in_place=False)
    whole = _Placed(array, 0, strides)
    if _is_solid(array):
        return Region([whole], whole.end, in_place=True)
    # Dimensions that interleave, such as strides of 2 and 3, can be larger once pulled apart.
    placed = min(
        _Placed(array, 0, _gapless_overlapping_strides(array)), whole, key=lambda choice: choice.end
    )
    return Region([placed], placed.end, in_place=False)


def _gapless_strides(array: Array) -> tuple[int, ...]:
    """Return strides with no gaps that keep the order of dimensions, and what is expanded."""
    strides, step = [0] * array.ndim, array.itemsize
    for axis in sorted(range(array.ndim), key=lambda axis: (abs(array.strides[axis]), -axis)):
        if array.strides[axis]:
            strides[axis], step = step, step * array.shape[axis]
    return tuple(strides)


def _gapless_overlapping_strides(array: Array) -> tuple[int, ...]:
    """Return strides with no gaps under which a sliding window still overlaps itself."""
    strides = list(_gapless_strides(array))
    runs = _runs(array)
    for axis, (step, size) in enumerate(zip(array.strides, array.shape, strict=True)):
        if step and size > 1:
            run = max(at for at, (inner, _) in enumerate(runs) if inner <= step)
            strides[axis] = step // runs[run][0] * math.prod(count for _, count in runs[:run])
    return tuple(strides)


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
