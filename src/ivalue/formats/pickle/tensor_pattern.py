"""Decode, in one match, the run of instructions that `torch.save` writes for a dense tensor.

This only decodes. The same calls reach the builder, with the same arguments, and the memo gets
the same entries as if the machine had run the instructions one by one.
"""

from __future__ import annotations

import re
import struct
from functools import cache, lru_cache
from typing import Any

from ivalue.formats.pickle.builder import Builder

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J...[\0-\x7f])"  # none is negative
_PUT = rb"[qr]((?<=q).|(?<=r)....)"
_TUPLE = rb"(%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,64}t)%b" % (_INT, _INT, _INT, _INT, _PUT)
_INSTRUCTIONS = (
    rb"\(\((%b%b)" % (_GET, _GET),  # the word "storage", and the class of the storage
    rb"X(.)\0\0\0([0-9]{1,20})" + _PUT,  # its key
    rb"(%b%b)t%bQ" % (_GET, _INT, _PUT),  # its location and its number of elements
    rb"(%b)%b%b" % (_INT, _TUPLE, _TUPLE),  # the offset, the shape and the strides
    rb"([\x88\x89])(%b)\)R%b" % (_GET, _PUT),  # requires_grad, and a new dict of hooks
    rb"t%bR%b" % (_PUT, _PUT),  # the call
)
_PUTS = 7
_pack_long_puts = struct.Struct(f"<{_PUTS}I").pack
_OPERAND_BYTES = {0x68: 1, 0x6A: 4, 0x4B: 1, 0x4D: 2, 0x4A: 4}


@cache
def _pattern() -> re.Pattern[bytes]:
    return re.compile(b"".join(_INSTRUCTIONS), re.DOTALL)


@lru_cache(maxsize=8192)
def _operands(instructions: bytes) -> tuple[int, ...]:
    """Return the whole numbers and the memo indices in some instructions. A file has few kinds."""
    found, at = [], 0
    while at < len(instructions):
        if width := _OPERAND_BYTES.get(instructions[at], 0):
            found.append(int.from_bytes(instructions[at + 1 : at + 1 + width], "little"))
        at += 1 + width
    return tuple(found)


def run_tensor(data: bytes, at: int, end: int, stack: list[Any], builder: Builder) -> int:
    """Run the call whose arguments start at `at`, and return where it ends.

    If the instructions are any others, do nothing and return zero. The memo must have no gaps.
    """
    match = _pattern().match(data, at, end)
    if match is None or not stack:
        return 0
    names, length, key, a, place, b, offset, shape, c, strides, d, flag, hooks, e, f, g = (
        match.groups()
    )
    memo = builder.memo
    n = len(memo)
    if n > 0xFF:
        puts = _pack_long_puts(n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6)
    else:
        puts = bytes(range(n, 0x100)[:_PUTS])
    if puts != b"".join((a, b, c, d, e, f, g)) or length[0] != len(key):
        return 0
    (kind, storage_class), (location, count) = _operands(names), _operands(place)
    try:
        saved_id = memo[kind], memo[storage_class], key.decode(), memo[location], count
        hooks_class = memo[_operands(hooks)[0]]
    except IndexError:
        return 0
    arguments = (
        builder.persistent(saved_id),
        _operands(offset)[0],
        sizes := _operands(shape),
        steps := _operands(strides),
        flag == b"\x88",
        no_hooks := builder.call(hooks_class, (), "call"),
    )
    memo += saved_id[2], saved_id, sizes, steps, no_hooks, arguments
    stack[-1] = tensor = builder.call(stack[-1], arguments, "call")
    memo.append(tensor)
    return match.end()
