"""The stack machine that runs pickles of protocols 0 to 5.

It makes numbers, strings and the four built-in containers. All that depends on a name, and every
change to an object that exists already, goes through a `Builder`.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from ivalue import limits
from ivalue.formats.pickle.builder import UNSET, Builder
from ivalue.formats.pickle.opcode_arguments import (
    Cursor,
    checked_int,
    odd_text,
    parse_decimal,
    parse_escaped,
    parse_quoted,
)
from ivalue.formats.pickle.tensor_pattern import WORTH_COMPILING, run_tensors
from ivalue.storage.source import Source

# Each skips the code of the instruction.
_read_uint = struct.Struct("<xI").unpack_from
_read_int = struct.Struct("<xi").unpack_from
_read_double = struct.Struct(">xd").unpack_from

_LONG_TEXT = 128
_STRETCH = 1 << 16
_LONGEST_FIXED = 9  # an instruction with an operand of fixed size
_MOST_PER_LEVEL = 8  # marks and waiting values that one level of nesting can account for


class Machine(Cursor):
    """Runs the pickle that starts at `start`. Afterwards, `offset` is just past its end."""

    def __init__(self, source: Source, start: int, builder: Builder, window: bytes = b"") -> None:
        super().__init__(source, start, window)
        self._builder, self._memo = builder, builder.memo
        self._memo_has_gaps, self._next_run = False, 0
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []  # the stacks under each open mark
        self._long_texts: dict[str | bytes, Any] = {}

    def run(self) -> Any:
        try:
            while not self._run_stretch():
                if self.position > self._end or self.position == self._bound:
                    raise self._past_end()
                if self.position == self._end:
                    self._end = self._bound
                self._check_open_levels()
            return self._stack.pop()
        except (IndexError, struct.error):
            if self.position + 8 > len(self._data) == self._end:
                raise self._past_end() from None
            raise self._damaged("it takes a value that is not there") from None

    def _check_open_levels(self) -> None:
        """Refuse deep nesting before it is built. Outside marks, only open containers pile up."""
        waiting = len(self._outer) + len(self._outer[0] if self._outer else self._stack)
        limits.current().check("depth", waiting // _MOST_PER_LEVEL, "the nesting of the value")

    def _run_stretch(self) -> bool:
        """Run for a stretch, within one frame, and return whether the pickle stopped.

        The common instructions are spelled out here, most frequent first and by number: a call
        for each would double the time of a load.
        """
        if self.position + _LONGEST_FIXED >= len(self._data) < self._last:
            self._slide()
        data, at, end = self._data, self.position, self._end
        held = min(end, len(data))
        stack, outer, memo, builder = self._stack, self._outer, self._memo, self._builder
        call, persistent = builder.call, builder.persistent
        pause = min(end if held == end else held - _LONGEST_FIXED, at + _STRETCH)
        value: Any
        try:
            while True:  # Python 3.11 never specialises a first call that loops on a condition
                if at >= pause:
                    return False
                code = data[at]
                if code == 0x72:  # LONG_BINPUT
                    (index,) = _read_uint(data, at)
                    at += 5
                    if index == len(memo):
                        memo.append(stack[-1])
                    else:
                        self._put(index, stack[-1])
                elif code == 0x94 and not self._memo_has_gaps:  # MEMOIZE
                    memo.append(stack[-1])
                    at += 1
                elif code == 0x4B:  # BININT1
                    stack.append(data[at + 1])
                    at += 2
                elif code == 0x68:  # BINGET
                    if (value := memo[data[at + 1]]) is UNSET:
                        raise IndexError
                    stack.append(value)
                    at += 2
                elif code == 0x58 or code == 0x8C:  # BINUNICODE, SHORT_BINUNICODE
                    if code == 0x58:  # BINUNICODE
                        first = at + 5
                        at = first + _read_uint(data, at)[0]
                    else:
                        first = at + 2
                        at = first + data[at + 1]
                    if at > held:
                        if at <= end:
                            self._stack, self.position = stack, first
                            self._push_text(odd_text(self._take(at - first)))
                            at = self.position
                        return False
                    try:
                        value = data[first:at].decode()
                    except UnicodeDecodeError:
                        value = odd_text(data[first:at])
                    stack.append(value if at - first < _LONG_TEXT else self._shared(value))
                elif code == 0x28:  # MARK
                    if (
                        at + 1 < held
                        and data[at + 1] == 0x28
                        and self._base + at >= self._next_run
                        and held > WORTH_COMPILING
                    ):
                        has_run, after = run_tensors(data, at, held, stack, builder)
                        self._next_run = self._base + after
                        if has_run:
                            at = after
                            continue
                    outer.append(stack)
                    stack = []
                    at += 1
                elif code == 0x74:  # TUPLE
                    value = tuple(stack)
                    stack = outer.pop()
                    stack.append(value)
                    at += 1
                elif code == 0x52:  # REDUCE
                    value = stack.pop()
                    stack[-1] = call(stack[-1], value, "call")
                    at += 1
                elif code == 0x86:  # TUPLE2
                    value = stack.pop()
                    stack[-1] = (stack[-1], value)
                    at += 1
                elif code == 0x89 or code == 0x29:  # NEWFALSE, EMPTY_TUPLE
                    stack.append(False if code == 0x89 else ())
                    at += 1
                elif code == 0x51:  # BINPERSID
                    stack[-1] = persistent(stack[-1])
                    at += 1
                elif code == 0x47:  # BINFLOAT
                    stack += _read_double(data, at)
                    at += 9
                elif code == 0x4D:  # BININT2
                    stack.append(data[at + 1] + data[at + 2] * 256)
                    at += 3
                elif code == 0x4A:  # BININT
                    stack += _read_int(data, at)
                    at += 5
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                    at += 1
                elif code == 0x6A:  # LONG_BINGET
                    if (value := memo[_read_uint(data, at)[0]]) is UNSET:
                        raise IndexError
                    stack.append(value)
                    at += 5
                elif code == 0x71:  # BINPUT
                    if data[at + 1] == len(memo):
                        memo.append(stack[-1])
                    else:
                        self._put(data[at + 1], stack[-1])
                    at += 2
                elif code in (0x5D, 0x7D):  # EMPTY_LIST, EMPTY_DICT
                    stack.append([] if code == 0x5D else {})
                    at += 1
                elif code == 0x65:  # APPENDS
                    value, stack = stack, outer.pop()
                    builder.extend(stack[-1], value)
                    at += 1
                elif code == 0x75:  # SETITEMS
                    value, stack = stack, outer.pop()
                    stack[-1] = builder.assign(stack[-1], value)
                    at += 1
                elif code == 0x4E or code == 0x88:  # NONE, NEWTRUE
                    stack.append(None if code == 0x4E else True)
                    at += 1
                elif code == 0x62:  # BUILD
                    value = stack.pop()
                    stack[-1] = builder.build(stack[-1], value)
                    at += 1
                elif code == 0x81:  # NEWOBJ
                    value = stack.pop()
                    stack[-1] = call(stack[-1], value, "new")
                    at += 1
                elif code == 0x87:  # TUPLE3
                    stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
                    at += 1
                elif code == 0x2E:  # STOP
                    at += 1
                    return True
                else:
                    self._stack, self.position = stack, at + 1
                    if code not in _OTHERS:
                        raise self._damaged(f"{code:#04x} is no instruction here")
                    _OTHERS[code](self)
                    stack, at = self._stack, self.position
                    if self._end != end or self._data is not data:
                        return False
        finally:
            self._stack, self.position = stack, at

    def _put(self, index: int, value: Any) -> None:
        memo = self._memo
        if index < len(memo):
            memo[index] = value
            return
        if index > len(memo):
            # No pickler numbers more entries than it has written bytes.
            if index > min(self._bound - self._start, len(memo) + 0xFFFF) + 0xFF:
                raise self._damaged(f"the memo index {index} is out of all proportion")
            self._memo_has_gaps = True
            self._builder.budget.spend(index - len(memo))
            memo += [UNSET] * (index - len(memo))
        memo.append(value)

    def _get(self, index: int) -> None:
        if index < 0 or self._memo[index] is UNSET:
            raise IndexError
        self._stack.append(self._memo[index])

    def _shared(self, text: str | bytes) -> Any:
        """Make equal long strings one object, so that comparing them as keys costs nothing."""
        return self._long_texts.setdefault(text, text)

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _push_text(self, text: str | bytes) -> None:
        text = self._builder.keep(text) if isinstance(text, bytes) else text
        self._stack.append(text if len(text) < _LONG_TEXT else self._shared(text))

    def _push_old_text(self, data: bytes) -> None:
        self._push_text(self._builder.decode_old_text(data))

    def _push_long(self, width: int) -> None:
        self._push(checked_int(int.from_bytes(self._sized(width), "little", signed=True)))

    def _pop_many(self, count: int) -> list[Any]:
        items = self._stack[-count:]
        if len(items) < count:
            raise IndexError
        del self._stack[-count:]
        return items

    def _pop_marked(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _pop(self) -> None:
        if self._stack:
            self._stack.pop()
        else:
            self._pop_marked()

    def _update_top(self, update: Callable[[Any, Any], Any], given: Any) -> None:
        self._stack[-1] = update(self._stack[-1], given)

    def _protocol(self) -> None:
        self._builder.protocol = self._count(1)
        if self._builder.protocol > 5:
            raise self._damaged(f"expected a protocol up to 5, got {self._builder.protocol}")

    def _global(self) -> Any:
        module = self._line(bytes.decode)
        return self._builder.find(module, self._line(bytes.decode))

    def _instance(self) -> None:
        cls = self._global()
        self._push(self._builder.call(cls, tuple(self._pop_marked()), "call"))

    def _object(self) -> None:
        items = self._pop_marked()
        self._push(self._builder.call(items[0], tuple(items[1:]), "call"))

    def _new_with_keywords(self) -> None:
        self._push(self._builder.new(*self._pop_many(3)))

    def _append(self) -> None:
        item = self._stack.pop()
        self._builder.extend(self._stack[-1], [item])

    def _extension(self, width: int) -> None:
        self._push(self._builder.find("copyreg", f"<extension {self._count(width)}>"))


_INSTRUCTIONS: dict[bytes, Callable[[Machine], object]] = {
    b"\x80": Machine._protocol,  # PROTO
    b"\x95": Machine._frame,  # FRAME
    b"0": Machine._pop,  # POP
    b"1": Machine._pop_marked,  # POP_MARK
    b"2": lambda m: m._push(m._stack[-1]),  # DUP
    b"g": lambda m: m._get(m._line(parse_decimal)),  # GET
    b"p": lambda m: m._put(m._line(lambda line: abs(parse_decimal(line))), m._stack[-1]),  # PUT
    b"I": lambda m: m._push(m._line(parse_decimal)),  # INT
    b"L": lambda m: m._push(m._line(parse_decimal)),  # LONG
    b"F": lambda m: m._push(m._line(float)),  # FLOAT
    b"\x8a": lambda m: m._push_long(1),  # LONG1
    b"\x8b": lambda m: m._push_long(4),  # LONG4
    b"S": lambda m: m._push_old_text(m._line(parse_quoted)),  # STRING
    b"U": lambda m: m._push_old_text(m._sized(1)),  # SHORT_BINSTRING
    b"T": lambda m: m._push_old_text(m._sized(4)),  # BINSTRING
    b"V": lambda m: m._push_text(m._line(parse_escaped)),
    b"\x8d": lambda m: m._push_text(odd_text(m._sized(8))),  # BINUNICODE8
    b"C": lambda m: m._push_text(m._sized(1)),  # SHORT_BINBYTES
    b"B": lambda m: m._push_text(m._sized(4)),  # BINBYTES
    b"\x8e": lambda m: m._push_text(m._sized(8)),  # BINBYTES8
    b"\x96": lambda m: m._push(m._builder.keep(bytearray(m._sized(8)))),  # BYTEARRAY8
    b"l": lambda m: m._push(m._pop_marked()),  # LIST
    b"a": Machine._append,  # APPEND
    b"d": lambda m: m._push(m._builder.assign({}, m._pop_marked())),  # DICT
    b"s": lambda m: m._update_top(m._builder.assign, m._pop_many(2)),  # SETITEM
    b"\x8f": lambda m: m._push(set()),  # EMPTY_SET
    b"\x90": lambda m: m._update_top(m._builder.add, m._pop_marked()),  # ADDITEMS
    b"\x91": lambda m: m._push(m._builder.make_set(frozenset, m._pop_marked())),  # FROZENSET
    b"c": lambda m: m._push(m._global()),  # GLOBAL
    b"\x93": lambda m: m._push(m._builder.find(*m._pop_many(2))),  # STACK_GLOBAL
    b"\x82": lambda m: m._extension(1),  # EXT1
    b"\x83": lambda m: m._extension(2),  # EXT2
    b"\x84": lambda m: m._extension(4),  # EXT4
    b"i": Machine._instance,  # INST
    b"o": Machine._object,  # OBJ
    b"\x92": Machine._new_with_keywords,  # NEWOBJ_EX
    b"P": lambda m: m._push(m._builder.persistent(m._line(bytes.decode))),  # PERSID
}
_OTHERS = {code[0]: action for code, action in _INSTRUCTIONS.items()}
