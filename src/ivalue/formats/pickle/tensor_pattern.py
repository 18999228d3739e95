"""Decode, in one search, the instructions that are written for a run of dense tensors.

This only decodes. The same calls reach the builder, with the same arguments, and the stack and the
memo get the same entries as if the machine had run the instructions one by one.
"""

from __future__ import annotations

import re
import sys
from functools import cache, lru_cache
from itertools import compress
from operator import add
from typing import Any

import numpy as np

from ivalue.formats.pickle.builder import UNSET, Builder

WORTH_COMPILING = 4 << 10
"""A pickle of fewer bytes is run in less time than the pattern takes to compile."""

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J...[\0-\x7f])"  # none is negative
_TUPLE = rb"(?:INT(?:\x85|INT(?:\x86|INT\x87))|\(INT{4,64}+t|\))"
_PUT = rb"(r....|q.|)"  # Python leaves it out after an empty tuple, and our pickler after most
_TENSOR = (
    rb"(?:X(.)\0\0\0([\1-\x7f]{1,131})(r....|q.)(?=[hj])|)"  # its name, in a dict
    rb"((?:GET|)\(\(GETGET)"  # the function, the word "storage", and the class of the storage
    rb"X(.)\0\0\0([0-9]{1,20}+)PUT"  # the key of the storage
    rb"(GETINTN?)tPUTQ"  # its location, its number of elements, and the legacy format's None
    rb"(INTTUPLE)PUT(TUPLE)PUT"  # the offset, the shape and the strides
    rb"([\x88\x89]GET)\)RPUT"  # requires_grad, and a new dict of hooks
    rb"tPUTRPUT"  # the call
    rb"|(.+)"  # or all the rest, so that no search goes on past the end of a run
)
_FIELDS = 19  # what `split` gives for a match: the bytes before it, and the groups
_SHORTEST_RUN = 4
_PAUSE = 2 << 10  # short runs come in numbers, as the parameters of a module do
_SHORT_PAUSE = 32  # less than a tensor takes, and a pile of marks is not searched at each
_NEVER = sys.maxsize  # no pickler writes such a run, and each further try could search as far
_WINDOW = 16 << 10  # the objects of a longer run would not stay in the processor's cache
_OPERAND_BYTES = {0x68: 1, 0x6A: 4, 0x4B: 1, 0x4D: 2, 0x4A: 4}
_NONE = 0x4E
_SHORT_INDICES = 0x100
_SHORT_PUTS = b"".join([b"q%c" % index for index in range(_SHORT_INDICES)])
_LONG_PUT = np.dtype([("code", "S1"), ("index", "<u4")])


@cache
def _pattern() -> re.Pattern[bytes]:
    text = _TENSOR.replace(b"TUPLE", _TUPLE).replace(b"INT", _INT).replace(b"GET", _GET)
    return re.compile(text.replace(b"PUT", _PUT), re.DOTALL)


def _puts(start: int, stop: int) -> bytes:
    """Return the instructions that fill the memo from `start` to `stop`."""
    indices = np.arange(max(start, _SHORT_INDICES), stop)
    long = np.empty(len(indices), _LONG_PUT)
    long["code"], long["index"] = b"r", indices
    return _SHORT_PUTS[2 * start : 2 * stop] + long.tobytes()


@lru_cache(maxsize=4096)
def _operands(instructions: bytes) -> tuple[Any, ...]:
    """Return the whole numbers, the memo indices and the Nones in some instructions."""
    found, at = list[int | None](), 0
    while at < len(instructions):
        if width := _OPERAND_BYTES.get(instructions[at], 0):
            found.append(int.from_bytes(instructions[at + 1 : at + 1 + width], "little"))
        elif instructions[at] == _NONE:
            found.append(None)
        at += 1 + width
    return tuple(found)


@lru_cache(maxsize=4096)  # a file has few kinds of tensor
def _fields(head: bytes, place: bytes, view: bytes, strides: bytes, tail: bytes) -> tuple[Any, ...]:
    """Return five memo indices, the end of the storage's id, and the arguments that follow it."""
    function, kind, storage_class = (None, *_operands(head))[-3:]
    (location, *id_end), (offset, *shape), (hooks,) = map(_operands, (place, view, tail))
    arguments = offset, tuple(shape), _operands(strides), tail[0] == 0x88
    return function, kind, storage_class, location, hooks, tuple(id_end), *arguments


def run_tensors(
    data: bytes, at: int, end: int, stack: list[Any], builder: Builder
) -> tuple[bool, int]:
    """Find the tensors that follow one another from `at`, and run them if there are enough.

    Return whether they were run, and the position before which there is no other run to look for.
    The function of the first is on the stack already.
    """
    memo, end = builder.memo, min(end, at + _WINDOW)
    found = _pattern().split(data[at:end])
    if (rest := found[-2]) is not None:
        end -= len(rest)
        del found[-_FIELDS:]
    if (count := len(found) // _FIELDS) < _SHORTEST_RUN:
        return False, end + (_PAUSE if count else _SHORT_PAUSE)
    named, names, z, heads, keyed, keys, a, places, b, views, c, steps, d, tails, e, f, g = [
        found[field::_FIELDS] for field in range(1, _FIELDS - 1)
    ]
    # The single letters are the PUTs. Either all but the first tensor have names here, or none.
    put_columns, texts, lengths = [a, b, c, d, e, f, g], keys, keyed
    if is_named := any(names):
        named[0], names[0], z[0] = b"\0", b"", b""
        put_columns, texts, lengths = [z, *put_columns], names + keys, named + keyed
    puts = _interleaved(put_columns)
    try:
        function = stack[-1]
        if not _puts(len(memo), len(memo) + len(puts)).startswith(b"".join(puts)):
            return False, _NEVER
        if b"".join(lengths) != bytes(map(len, texts)):
            return False, _NEVER
        functions, kinds, classes, locations, hooks, id_ends, *columns = zip(
            *map(_fields, heads, places, views, steps, tails), strict=True
        )
        recalled = {*functions[1:], *kinds, *classes, *locations, *hooks}
        if any(memo[index] is UNSET for index in recalled):
            return False, _NEVER
    except (IndexError, TypeError):  # an entry, a name or a function is not there
        return False, _NEVER
    get, keys = memo.__getitem__, list(map(bytes.decode, keys))
    fields = map(get, kinds), map(get, classes), keys, map(get, locations)
    saved_ids = list(map(add, zip(*fields, strict=True), id_ends))
    made_hooks = builder.call_all(list(map(get, hooks)), [()] * count)
    persistent = builder.persistent
    storages = [persistent(saved_id) for saved_id in saved_ids]  # faster than `map`
    calls = list(zip(storages, *columns, made_hooks, strict=True))
    tensors = builder.call_all([function, *map(get, functions[1:])], calls)
    entries = [keys, saved_ids, columns[1], columns[2], made_hooks, calls, tensors]
    if is_named:
        names = list(map(bytes.decode, names))
        entries, tensors = [names, *entries], _interleaved([names, tensors])[1:]
    memo += compress(_interleaved(entries), puts)
    stack[-1:] = tensors
    return True, end


def _interleaved(columns: list[Any]) -> list[Any]:
    width, count = len(columns), len(columns[0])
    rows = [None] * (width * count)
    for at, column in enumerate(columns):
        rows[at::width] = column
    return rows
