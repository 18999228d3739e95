"""The operands of a pickle's instructions: counted bytes and lines of text, inside frames."""

from __future__ import annotations

import codecs
from collections.abc import Callable
from typing import Any

from ivalue import limits
from ivalue.errors import FormatError, LimitError, brief
from ivalue.storage.source import Source

_LONGEST_LINE_OF_DIGITS = 4000
_FIRST_WINDOW, _LONGEST_WINDOW = 8 << 10, 1 << 20


class Cursor:
    """A position in the pickle that starts at `start` in a source, and may reach to its end.

    Only a window of the source is held. All positions count from the start of that window.
    """

    def __init__(self, source: Source, start: int, window: bytes) -> None:
        """`window` has the bytes from `start` on that the caller has read already."""
        self._source, self._base, self._data = source, start, window
        self._start, self._last, self.position = 0, source.size - start, 0
        self._bound = min(self._last, limits.current().header_bytes)
        self._end = self._bound  # of the frame, while one is open

    @property
    def offset(self) -> int:
        """The position in the source."""
        return self._base + self.position

    def _slide(self, least: int = 0) -> None:
        """Start the window at the position, and add to it: the more, the longer the pickle is."""
        shift, rest = self.position, self._data[self.position :]
        wanted = max(min(shift - self._start, _LONGEST_WINDOW), _FIRST_WINDOW, least)
        self._data = rest + self._source.peek(self.offset + len(rest), wanted)
        self._base, self.position = self.offset, 0
        self._start, self._last = self._start - shift, self._last - shift
        self._bound, self._end = self._bound - shift, self._end - shift

    def _damaged(self, problem: str) -> FormatError:
        return FormatError(
            f"the pickle is damaged near byte {self.position - self._start}: {problem}"
        )

    def _past_end(self) -> Exception:
        if self._end < self._bound:
            return self._damaged("an instruction runs past the end of its frame")
        if self._bound < self._last:
            return limits.current().exceeded("header_bytes", "the pickle")
        return FormatError(f"the pickle is cut off after {self._last - self._start} bytes")

    def _take(self, count: int) -> bytes:
        if count > self._end - self.position:
            raise self._past_end()
        if count > _LONGEST_WINDOW:
            self.position += count
            return self._source.read(self.offset - count, count)
        if self.position + count > len(self._data):
            self._slide(count)
        self.position += count
        return self._data[self.position - count : self.position]

    def _count(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _sized(self, width: int) -> bytes:
        return self._take(self._count(width))

    def _line(self, parse: Callable[[bytes], Any]) -> Any:
        while (stop := self._data.find(b"\n", self.position, self._end)) < 0:
            if len(self._data) >= self._end:
                raise self._past_end()
            self._slide(len(self._data) - self.position)
        line, self.position = self._data[self.position : stop], stop + 1
        try:
            return parse(line)
        except LimitError:
            raise
        except ValueError:
            raise self._damaged(f"cannot read the text {brief(line)}") from None

    def _frame(self) -> None:
        size = self._count(8)
        if self.position == self._end:
            self._end = self._bound
        # Python's own two unpicklers disagree on frames that nest or that split an instruction.
        if self._end < self._bound:
            raise self._damaged("a frame starts inside another")
        if size > self._end - self.position:
            raise self._past_end()
        self._end = self.position + size


def odd_text(data: bytes) -> str | bytes:
    """Python writes lone surrogates, and C++ writes any bytes at all, as if they were UTF-8."""
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data


def checked_int(number: int) -> int:
    limits.current().check("integer_bits", number.bit_length(), "an integer")
    return number


def parse_decimal(line: bytes) -> int:
    if line in (b"00", b"01"):
        return line == b"01"
    if len(line) > _LONGEST_LINE_OF_DIGITS:
        raise limits.current().exceeded("integer_bits", "an integer")
    return checked_int(int(line.removesuffix(b"L"), 0))


def parse_escaped(line: bytes) -> str:
    return codecs.raw_unicode_escape_decode(line)[0]


def parse_quoted(line: bytes) -> bytes:
    if len(line) < 2 or line[0] != line[-1] or line[0] not in b"'\"":
        raise ValueError
    return codecs.escape_decode(line[1:-1])[0]
