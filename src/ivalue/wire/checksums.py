"""Notice that buffers of one size were swapped, by checksums of places where they differ.

No sample that is fixed in advance would do: two one-hot masks agree almost everywhere. Buffers are
compared only up to their first difference, which for most tensors lies in the first few bytes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from zlib import crc32

from ormsgpack import packb

from ivalue.errors import WireError
from ivalue.wire.header import Frame

Mark = list[tuple[int, int]]
"""Pairs of the number of a piece of a buffer, and its CRC-32."""

_OPENING_BYTES, _PIECE_BYTES = 256, 1 << 16


def _piece(buffer: Frame, number: int) -> memoryview:
    """Piece 0 is the opening of the buffer. Those from 1 on cover all of it."""
    if not number:
        return memoryview(buffer)[:_OPENING_BYTES]
    return memoryview(buffer)[(number - 1) * _PIECE_BYTES : number * _PIECE_BYTES]


def _split(buffers: Sequence[Frame], members: list[int], number: int) -> dict[int, list[int]]:
    """Group the buffers at `members` by the checksum of one piece."""
    groups = defaultdict(list)
    for at in members:
        groups[crc32(_piece(buffers[at], number))].append(at)
    return groups


def marks_of(buffers: Sequence[Frame]) -> list[Mark]:
    """Return marks that fit no other order of the buffers, or none if their sizes all differ."""
    by_size = defaultdict(list)
    for at, buffer in enumerate(buffers):
        by_size[len(buffer)].append(at)
    if len(by_size) == len(buffers):
        return []
    marks: list[Mark] = [[] for _ in buffers]
    pending = [(members, 0) for members in by_size.values()]
    while pending:
        members, number = pending.pop()
        if len(members) == 1 or not (first := bytes(_piece(buffers[members[0]], number))):
            continue
        # `startswith` is memcmp, where views would be compared item by item.
        if number and all(first.startswith(_piece(buffers[at], number)) for at in members[1:]):
            pending.append((members, number + 1))
            continue
        groups = _split(buffers, members, number)
        # If all the others are in place, so is the largest group, which thus needs no mark.
        unmarked = max(groups, key=lambda crc: (len(groups[crc]), crc)) if number else None
        for crc, group in groups.items():
            pending.append((group, number + 1))
            for at in group if crc != unmarked else ():
                marks[at].append((number, crc))
    return marks


def _fits(buffer: Frame, mark: Mark) -> bool:
    if len(mark) > 2 + len(buffer) // _PIECE_BYTES:
        raise WireError("the header is damaged: a mark names more pieces than its frame has")
    return all(crc32(_piece(buffer, number)) == crc for number, crc in mark)


def check_marks(buffers: Sequence[Frame], marks: list[Mark]) -> None:
    """Raise WireError if a buffer stands in the place of another."""
    mismatches = [
        at for at, pair in enumerate(zip(buffers, marks, strict=True)) if not _fits(*pair)
    ]
    if not mismatches:
        return
    # A buffer that fits no place is no error: a sender may write to the tensors that it shares.
    # The keys are bytes, whose hashes a message cannot steer.
    places = {packb((len(buffers[at]), mark)): at for at, mark in enumerate(marks)}
    actual = marks_of(buffers)
    for at in mismatches:
        if (place := places.get(packb((len(buffers[at]), actual[at])))) is not None:
            raise WireError(f"the frames are out of order: frame {at + 1} holds frame {place + 1}")
