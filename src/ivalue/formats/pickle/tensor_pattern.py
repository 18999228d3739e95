"""Decode, in one match each, the runs of instructions that `torch.save` writes for dense tensors.

This only decodes. The same calls reach the builder, with the same arguments, and the stack and the
memo get the same entries as if the machine had run the instructions one by one.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache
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
    rb"(GETINT)tPUTQ"  # its location and its number of elements
    rb"(INTTUPLE)PUT(TUPLE)PUT"  # the offset, the shape and the strides
    rb"([\x88\x89]GET)\)RPUT"  # requires_grad, and a new dict of hooks
    rb"tPUTRPUT"  # the call
    rb"|"  # or nothing, so that no search goes on past the end of a run
)
_OPERAND_BYTES = {0x68: 1, 0x6A: 4, 0x4B: 1, 0x4D: 2, 0x4A: 4}
_SHORT_INDICES = 0x100
_PAGE = 0x1000


@cache
def _compiled(has_long_indices: bool) -> re.Pattern[bytes]:
    text = _TENSOR.replace(b"TUPLE", _TUPLE).replace(b"INT", _INT).replace(b"GET", _GET)
    return re.compile(text.replace(b"PUT", b"r(....)" if has_long_indices else b"q(.)"), re.DOTALL)


@lru_cache(maxsize=16)
def _indices(first: int, width: int) -> bytes:
    """Return a page of successive memo indices, as a pickle spells them."""
    stop = first + _PAGE + 8 if width > 1 else _SHORT_INDICES
    return np.arange(first, stop, dtype=f"<u{width}").tobytes()


@lru_cache(maxsize=4096)
def _operands(instructions: bytes) -> tuple[int, ...]:
    """Return the whole numbers and the memo indices in some instructions."""
    found, at = [], 0
    while at < len(instructions):
        if width := _OPERAND_BYTES.get(instructions[at], 0):
            found.append(int.from_bytes(instructions[at + 1 : at + 1 + width], "little"))
        at += 1 + width
    return tuple(found)


@lru_cache(maxsize=4096)  # a file has few kinds of tensor
def _fields(head: bytes, place: bytes, view: bytes, strides: bytes, tail: bytes) -> tuple[Any, ...]:
    function, kind, storage_class = (None, *_operands(head))[-3:]
    offset, shape = _operands(view)[0], _operands(view)[1:]
    requires_grad, (hooks,) = tail[0] == 0x88, _operands(tail)
    storage = kind, storage_class, *_operands(place)
    return function, *storage, offset, shape, _operands(strides), requires_grad, hooks


def run_tensors(data: bytes, at: int, end: int, stack: list[Any], builder: Builder) -> int:
    """Run the tensors that follow one another from `at`, and return where the last one ends.

    The function of the first is on the stack already, and the memo has no gaps.
    """
    memo, call, persistent = builder.memo, builder.call, builder.persistent
    width, join = 4 if len(memo) >= _SHORT_INDICES else 1, b"".join
    first, indices, last = -_PAGE, b"", None
    for match in _compiled(width > 1).finditer(data, at, end):
        named, name, z, head, keyed, key, a, place, b, view, c, steps, d, tail, e, f, g = (
            match.groups(b"")
        )
        if not key or keyed[0] != len(key) or (name and named[0] != len(name)):
            break
        if (count := len(memo)) >= first + _PAGE:
            indices = _indices(first := count - count % _PAGE, width)
        if not indices.startswith(join((z, a, b, c, d, e, f, g)), (count - first) * width):
            break
        function, kind, cls, location, size, offset, shape, strides, requires_grad, hooks = _fields(
            head, place, view, steps, tail
        )
        try:
            saved_id = memo[kind], memo[cls], (text := key.decode()), memo[location], size
            hooks = memo[hooks]
            function = stack.pop() if function is None else memo[function]
        except IndexError:
            break
        if name:
            stack.append(name.decode())
            memo.append(stack[-1])
        storage, hooks = persistent(saved_id), call(hooks, (), "call")
        arguments = storage, offset, shape, strides, requires_grad, hooks
        stack.append(tensor := call(function, arguments, "call"))
        memo += text, saved_id, shape, strides, hooks, arguments, tensor
        last = match
    return at if last is None else last.end()
