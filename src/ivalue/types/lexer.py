"""Tokens for the text of types, schemas and graphs, read one at a time with their offsets."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from ivalue import limits
from ivalue.errors import ParseError, brief

T = TypeVar("T")
TokenKind = Literal["name", "number", "string", "mark", "end"]

_TOKEN = re.compile(
    r"""(?:\s|\#[^\n]*+)*+(?:
        (?P<name>[^\W\d]\w*+)
      | (?P<number>[0-9]++(?:\.(?!\.)[0-9]*+)?(?:[eE][-+]?[0-9]++)?)
      | (?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')
      | (?P<mark>::|->|\.\.\.|.)
      | (?P<end>\Z))""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))", re.DOTALL)
_UNESCAPED = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))
_ESCAPED = (
    {byte: f"\\{byte:03o}" for byte in (*range(32), *range(127, 256))}
    | {byte: "\\" + chr(letter) for letter, byte in _UNESCAPED.items()}
    | {ord(char): "\\" + char for char in "\\'\""}
)


def quote(text: str) -> str:
    """Return the string literal that torch prints for `text`: ASCII, with C and octal escapes."""
    return '"' + text.encode("utf-8", "surrogatepass").decode("latin-1").translate(_ESCAPED) + '"'


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 8) if match[1] else _UNESCAPED.get(match[2][0], match[2][0])])


class Lexer:
    """A cursor over `source`. `kind`, `text`, `start` and `end` describe the token ahead.

    Space and `#` comments are skipped. A sign is a mark of its own.
    """

    kind: TokenKind
    text: str
    start: int

    def __init__(self, source: str) -> None:
        limits.current().check("source_bytes", len(source), "the length of the text")
        self.source = source
        self.end = 0
        self.seek(0)

    def seek(self, offset: int) -> None:
        """Go on from `offset`: to look ahead and return, or after reading raw text."""
        match: Any = _TOKEN.match(self.source, offset)  # the pattern matches any text
        self.kind = kind = match.lastgroup
        self.previous_end = offset
        self.start, self.end = match.span(kind)
        self.text = match[kind]

    def advance(self) -> str:
        """Consume the token ahead and return its text."""
        text = self.text
        self.seek(self.end)
        return text

    def accept(self, text: str) -> bool:
        """Consume the token ahead if it is `text`."""
        if self.text != text:
            return False
        self.seek(self.end)
        return True

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.expected(repr(text))

    def expect_end(self) -> None:
        if self.kind != "end":
            raise self.expected("the end of the text")

    def take(self, kind: TokenKind, what: str | None = None) -> str:
        """Consume a token of `kind` and return its text."""
        if self.kind != kind:
            raise self.expected(what or f"a {kind}")
        return self.advance()

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        if self.kind != "number" or not self.text.isdigit() or len(self.text) > 20:
            raise self.expected("an integer of at most 20 digits")
        return sign * int(self.advance())

    def string(self) -> str:
        """Consume a string literal and return what it spells."""
        start = self.start
        body = self.take("string")[1:-1].encode("utf-8", "surrogatepass")
        try:
            return _ESCAPE.sub(_unescape, body).decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            raise self.error("the escapes of this string are not UTF-8", start) from None

    def dotted_name(self, what: str = "a name") -> str:
        names = [self.take("name", what)]
        while self.accept("."):
            names.append(self.take("name"))
        return ".".join(names)

    def separated(self, item: Callable[[], T], close: str) -> list[T]:
        """Read items with commas between them, up to and including `close`."""
        items = []
        while not self.accept(close):
            items.append(item())
            if self.text != close and not self.accept(","):
                raise self.expected(f"',' or {close!r}")
        return items

    def expected(self, what: str) -> ParseError:
        came = "the end of the text" if self.kind == "end" else brief(self.text)
        return self.error(f"expected {what}, got {came}")

    def error(self, problem: str, offset: int | None = None) -> ParseError:
        return ParseError.at_offset(problem, self.source, self.start if offset is None else offset)
