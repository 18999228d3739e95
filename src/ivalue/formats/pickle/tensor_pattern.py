"""Decode, in one search, the instructions that `torch.save` writes for a run of dense tensors.

This only decodes. The same calls reach the builder, with the same arguments, and the stack and the
memo get the same entries as if the machine had run the instructions one by one.
"""

from __future__ import annotations

import re
import sys
from functools import cache, lru_cache
from operator import add
from typing import Any

import numpy as np

from ivalue.formats.pickle.builder import Builder

WORTH_COMPILING = 4 << 10
"""A pickle of fewer bytes is run in less time than the pattern takes to compile."""

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J...[\0-\x7f])"  # none is negative
_TUPLE = rb"(?:INT(?:\x85|INT(?:\x86|INT\x87))|\(INT{4,64}+t)"
_TENSOR = (
    rb"(?:X(.)\0\0\0([\1-\x7f]{1,131})PUT(?=[hj])|)"  # its name, in a dict
    rb"((?:GET|)\(\(GETGET)"  # the function, the word "storage", and the class of the storage
    rb"X(.)\0\0\0([0-9]{1,20}+)PUT"  # the key of the storage
    rb"(GETINTN?)tPUTQ"  # its location, its number of elements, and the legacy format's None
    rb"(INTTUPLE)PUT(TUPLE)PUT"  # the offset, the shape and the strides
    rb"([\x88\x89]GET)\)RPUT"  # requires_grad, and a new dict of hooks
    rb"tPUTRPUT"  # the call
    rb"|(.+)"  # or all the rest, so that no search goes on past the end of a run
)
_FIELDS = 19  # what `split` gives for a match: the bytes before it, and the groups
_WORTH_COLUMNS = 4
_PAUSE = 2 << 10  # short runs come in numbers, as the parameters of a module do
_SHORT_PAUSE = 32  # less than a tensor takes, and a pile of marks is not searched at each
_NEVER = sys.maxsize  # no pickler writes such a run, and each further try could search as far
_WINDOW = 16 << 10  # the objects of a longer run would not stay in the processor's cache
_OPERAND_BYTES = {0x68: 1, 0x6A: 4, 0x4B: 1, 0x4D: 2, 0x4A: 4}
_NONE = 0x4E
_SHORT_INDICES = 0x100
_SHORT_INDEX, _LONG_INDEX = np.dtype("u1"), np.dtype("<u4")


@cache
def _compiled(has_long_indices: bool) -> re.Pattern[bytes]:
    text = _TENSOR.replace(b"TUPLE", _TUPLE).replace(b"INT", _INT).replace(b"GET", _GET)
    return re.compile(text.replace(b"PUT", b"r(....)" if has_long_indices else b"q(.)"), re.DOTALL)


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
    The function of the first is on the stack already, and the memo has no gaps.
    """
    memo, end = builder.memo, min(end, at + _WINDOW)
    index_type = _LONG_INDEX if len(memo) >= _SHORT_INDICES else _SHORT_INDEX
    found = _compiled(index_type is _LONG_INDEX).split(data[at:end])
    if (rest := found[-2]) is not None:
        end -= len(rest)
        del found[-_FIELDS:]
    if (count := len(found) // _FIELDS) < _WORTH_COLUMNS:
        return False, end + (_PAUSE if count else _SHORT_PAUSE)
    named, names, z, heads, keyed, keys, a, places, b, views, c, steps, d, tails, e, f, g = [
        found[field::_FIELDS] for field in range(1, _FIELDS - 1)
    ]
    # The single letters are the memo indices. Either all but the first have names here, or none.
    indices, texts, first, width = a + b + c + d + e + f + g, keys, len(memo), 7
    if is_named := any(names) and first > 0:
        first, width = first - 1, 8
        named[0], names[0], z[0] = b"\0", b"", first.to_bytes(index_type.itemsize, "little")
        indices, texts, keyed = z + indices, names + keys, named + keyed
    stop = first + width * count
    expected = np.arange(first, stop).astype(index_type).reshape(count, width).T.tobytes()
    try:
        if stop > 256**index_type.itemsize or b"".join(indices) != expected:
            return False, _NEVER
        if b"".join(keyed) != bytes(map(len, texts)):
            return False, _NEVER
        functions, kinds, classes, locations, hooks, id_ends, *columns = zip(
            *map(_fields, heads, places, views, steps, tails), strict=True
        )
        get, keys = memo.__getitem__, list(map(bytes.decode, keys))
        callees, hook_classes = [stack[-1], *map(get, functions[1:])], list(map(get, hooks))
        fields = map(get, kinds), map(get, classes), keys, map(get, locations)
        saved_ids = list(map(add, zip(*fields, strict=True), id_ends))
    except (IndexError, TypeError):  # an entry, a name or a function is not there
        return False, _NEVER
    made_hooks = builder.call_all(hook_classes, [()] * count)
    persistent = builder.persistent
    storages = [persistent(saved_id) for saved_id in saved_ids]  # faster than `map`
    calls = list(zip(storages, *columns, made_hooks, strict=True))
    tensors = builder.call_all(callees, calls)
    entries = [keys, saved_ids, columns[1], columns[2], made_hooks, calls, tensors]
    if is_named:
        names = list(map(bytes.decode, names))
        memo += _interleaved([names, *entries])[1:]
        stack[-1:] = _interleaved([names, tensors])[1:]
    else:
        memo += _interleaved(entries)
        stack[-1:] = tensors
    return True, end


def _interleaved(columns: list[Any]) -> list[Any]:
    width, count = len(columns), len(columns[0])
    rows = [None] * (width * count)
    for at, column in enumerate(columns):
        rows[at::width] = column
    return rows
