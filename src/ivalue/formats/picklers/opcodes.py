"""The instructions of pickle protocol 2 that both torch's safe mode and libtorch understand."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain, repeat
from pickle import (
    BINFLOAT,
    BINGET,
    BININT,
    BININT1,
    BININT2,
    BINPUT,
    BINUNICODE,
    EMPTY_TUPLE,
    GLOBAL,
    LONG1,
    LONG4,
    LONG_BINGET,
    LONG_BINPUT,
    MARK,
    NEWFALSE,
    NEWTRUE,
    PROTO,
    STACK_GLOBAL,
    TUPLE,
    TUPLE1,
    TUPLE2,
    TUPLE3,
)

from ivalue import limits
from ivalue.values.texts import LONG, TextPool

_with_1, _with_2, _with_4, _with_signed_4 = (struct.Struct("<c" + code).pack for code in "BHIi")
_SHORT_TUPLES = (EMPTY_TUPLE, TUPLE1, TUPLE2, TUPLE3)
_SHORT_SLOTS = [(_with_1(BINPUT, slot), _with_1(BINGET, slot)) for slot in range(0x100)]

BOOLS = (NEWFALSE, NEWTRUE)
encode_float: Callable[[float], bytes] = partial(struct.Struct(">cd").pack, BINFLOAT)


def encode_int(number: int) -> bytes:
    if 0 <= number < 0x10000:
        return _with_1(BININT1, number) if number < 0x100 else _with_2(BININT2, number)
    if -0x80000000 <= number < 0x80000000:
        return _with_signed_4(BININT, number)
    limits.current().check("integer_bits", number.bit_length(), "the width of an integer")
    # libtorch reads long integers of exactly eight bytes.
    size = max(8, (~number if number < 0 else number).bit_length() // 8 + 1)
    head = _with_1(LONG1, size) if size < 0x100 else _with_signed_4(LONG4, size)
    return head + number.to_bytes(size, "little", signed=True)


def encode_text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    if len(data) > 0xFFFFFFFF:
        raise limits.current().exceeded("header_bytes", "a string of more than 4 GiB")
    return _with_4(BINUNICODE, len(data)) + data


@lru_cache(maxsize=256)
def encode_name(module: str, name: str) -> bytes:
    if module and name and (module + name).isprintable():
        encoded = GLOBAL + f"{module}\n{name}\n".encode()
    else:  # a line break in the short form would let the rest of the name be read as instructions
        encoded = encode_text(module) + encode_text(name) + STACK_GLOBAL
    # Python follows the dots in the name of a nested class only from protocol 4.
    return PROTO + b"\4" + encoded + PROTO + b"\2" if "." in name else encoded


def tuple_brackets(length: int) -> tuple[bytes, bytes]:
    """Return what goes before and after the items of a tuple."""
    return (b"", _SHORT_TUPLES[length]) if length < len(_SHORT_TUPLES) else (MARK, TUPLE)


def encode_tuple(items: Sequence[bytes]) -> bytes:
    """Join items that are encoded already."""
    opening, closing = tuple_brackets(len(items))
    return opening + b"".join(items) + closing


@lru_cache(maxsize=1024)
def encode_ints(numbers: tuple[int, ...]) -> bytes:
    """Encode a shape or its strides."""
    return encode_tuple([encode_int(number) for number in numbers])


class Memo:
    """Hands out the slots in which a pickle keeps what it refers to again."""

    def __init__(self, first: int, stop: int = 2**32) -> None:
        long = range(max(first, len(_SHORT_SLOTS)), stop)
        puts, gets = (map(_with_4, repeat(code), long) for code in (LONG_BINPUT, LONG_BINGET))
        self._slots = chain(_SHORT_SLOTS[first:stop], zip(puts, gets, strict=True))
        self.reserve = self._slots.__next__
        """Returns the instructions that store the top of the stack in a new slot, and recall it."""
        self._texts = TextPool()
        self.known: dict[object, bytes] = {}
        """For each string or name written so far, the instruction that recalls it."""

    def define(self, key: object, encoded: bytes) -> bytes:
        """Return `encoded`, followed by what makes it `known` under `key` while slots last."""
        if (slot := next(self._slots, None)) is None:
            return encoded
        put, self.known[key] = slot
        return encoded + put

    def text(self, text: str) -> bytes:
        """Encode a string. It is shared by value, so that equal values give equal bytes."""
        if len(text) >= LONG:
            text = self._texts.shared(text)
        return self.known.get(text) or self.define(text, encode_text(text))

    def name(self, module: str, name: str) -> bytes:
        """Encode a reference to a class or function."""
        key = module, name
        return self.known.get(key) or self.define(key, encode_name(module, name))
