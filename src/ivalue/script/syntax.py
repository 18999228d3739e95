"""Split archive source into definitions and statements, and parse each line with `ast`.

The source only looks like Python: its names may be Python's keywords, its strings hold bytes, and
its blocks nest deeper than Python's parser goes. So indentation is followed here, and `ast` sees
one line at a time with every name and string masked. The tree gives the shape of the line; names
and strings are read from the original text, by position.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ivalue.errors import Error, ParseError
from ivalue.stored import stable_name

_STRING = r'"(?:[^"\\]|\\.)*+"'
_NUMBER = r"[0-9][0-9.]*+(?:e[+-]?[0-9]+)?j?"
_TOKEN = re.compile(rf"({_STRING})|({_NUMBER})|[A-Za-z_\x80-\xff][\w.\x80-\xff]*+|['\"#]", re.ASCII)
_BRACKET_OR_COMMA = re.compile(rf"{_STRING}|[][(){{}},]")
# Torch writes a byte above 127 as three negative octal digits, which are the characters below "0".
_ESCAPE = re.compile(r"\\([0-3][0-7]{2}|[./0][)-0]{2}|.)")
_ESCAPED = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_CODE_LINE = re.compile(r"^( *+)([^\n#].*)", re.MULTILINE)


def decoded(text: str) -> str:
    """Return the string that the bytes in a piece of source spell."""
    return text if text.isascii() else text.encode("latin-1").decode("utf-8", "replace")


@stable_name()
class SourceFile(NamedTuple):
    """One record of source. `text` has a character for each byte, so offsets count bytes."""

    name: str
    text: str
    debug_record: bytes = b""
    """The pickle that maps offsets to the source that the model's author wrote."""

    def error(self, problem: str, offset: int) -> Error:
        return ParseError.at_offset(problem, self.text, offset).within(self.name)


class Line(NamedTuple):
    """A line, or a piece of one, that starts at `offset` in its file."""

    file: SourceFile
    offset: int
    text: str

    def part(self, start: int, end: int | None = None) -> Line:
        piece = self.text[start:end]
        return Line(
            self.file, self.offset + start + len(piece) - len(piece.lstrip()), piece.strip()
        )

    def group(self, match: re.Match[str], name: str | int) -> Line:
        return self.part(*match.span(name))

    def error(self, problem: str, node: ast.expr | None = None) -> Error:
        return self.file.error(problem, self.offset + (0 if node is None else node.col_offset))

    def statement(self) -> ast.stmt:
        """Parse the text as one simple statement."""
        body: list[ast.stmt] = self._parsed("exec")
        if len(body) != 1 or body[0].end_lineno != 1:
            raise self.error("expected one statement")
        return body[0]

    def expression(self) -> ast.expr:
        expression: ast.expr = self._parsed("eval")
        if expression.end_lineno != 1:
            raise self.error("expected one expression")
        return expression

    def _parsed(self, mode: str) -> Any:
        masked = _TOKEN.sub(_mask, self.text)
        try:
            return (_parse_short if len(masked) < 200 else _parse)(masked, mode)
        except (SyntaxError, ValueError):
            raise self.error("malformed statement") from None
        except (RecursionError, MemoryError):
            raise self.error("this line nests too deeply") from None

    def source_of(self, node: ast.expr) -> str:
        """Return the text of `node`. A dotted name is one `ast.Name`."""
        return decoded(self.text[node.col_offset : node.end_col_offset])

    def attribute_of(self, node: ast.Attribute) -> str:
        """Return the name, which may be dotted, after the dot of `(...).name`."""
        end = node.end_col_offset or 0
        return decoded(self.text[end - len(node.attr) : end])

    def keyword_of(self, node: ast.keyword) -> str:
        return decoded(self.text[node.col_offset : node.col_offset + len(node.arg or "")])

    def string_of(self, node: ast.expr) -> str:
        inside = self.text[node.col_offset : node.end_col_offset][1:-1]
        return decoded(_ESCAPE.sub(_unescape, inside))

    def bracketed(self, start: int) -> tuple[list[Line], int]:
        """Return the items of the bracket that opens at `start`, and the position after it."""
        items, depth, begin = [], 0, start + 1
        for mark in _BRACKET_OR_COMMA.finditer(self.text, start):
            depth += (mark[0] in "([{") - (mark[0] in ")]}")
            if depth == 0 or (depth == 1 and mark[0] == ","):
                items.append(self.part(begin, mark.start()))
                begin = mark.end()
            if depth == 0:
                return [item for item in items if item.text], begin
        raise self.error("a bracket is not closed")


def _mask(token: re.Match[str]) -> str:
    length = len(token[0])
    if token[1]:
        return f'"{" " * (length - 2)}"'
    return token[2] or ("?" if token[0] in "'\"#" else "Z" * length)


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    if len(code) == 1:
        return _ESCAPED.get(code, code)
    high, middle, low = (ord(digit) - ord("0") for digit in code)
    return chr((64 * high + 8 * middle + low) % 256)


def _parse(masked: str, mode: str) -> Any:
    tree: Any = ast.parse(masked, mode=mode)
    return tree.body


_parse_short = lru_cache(maxsize=4096)(_parse)


class Section(NamedTuple):
    """A header, such as that of a class or function, and the span of the lines under it."""

    header: Line
    start: int
    end: int


@lru_cache(maxsize=16)
def _line_at(indent: int) -> re.Pattern[str]:
    return re.compile(rf"\n {{0,{indent}}}+(?=[^\s#])")


def sections(file: SourceFile, start: int, end: int) -> Iterator[Section]:
    """Yield the outermost lines of a span, each with what is under it, which is not looked at."""
    text = file.text
    first = _CODE_LINE.search(text, start, end)
    if first is None:
        return
    starts = [first.start(2)]
    starts += (found.end() for found in _line_at(len(first[1])).finditer(text, first.end(), end))
    for begin, limit in zip(starts, [*starts[1:], end], strict=True):
        # Only a signature goes on over several lines.
        is_function = text.startswith("def ", begin) and not text.startswith(":", begin + 4)
        stop = text.find(":\n" if is_function else "\n", begin, limit)
        stop = limit if stop < 0 else stop + is_function
        header = text[begin:stop].replace("\n", " ").rstrip()
        yield Section(Line(file, begin, header), stop, limit)


class Statement(NamedTuple):
    """A line of a function, with the statements indented under it."""

    line: Line
    body: list[Any]


def statements(section: Section) -> list[Statement]:
    """Return the statements under the header of a function."""
    file = section.header.file
    top: list[Statement] = []
    open_blocks: list[tuple[int, list[Statement]]] = []
    opened: list[Statement] | None = top
    for found in _CODE_LINE.finditer(file.text, section.start, section.end):
        indent, line = len(found[1]), Line(file, found.start(2), found[2].rstrip())
        if opened is not None and (not open_blocks or indent > open_blocks[-1][0]):
            open_blocks.append((indent, opened))
        while len(open_blocks) > 1 and indent < open_blocks[-1][0]:
            open_blocks.pop()
        if indent != open_blocks[-1][0]:
            raise line.error("unexpected indentation")
        open_blocks[-1][1].append(statement := Statement(line, []))
        opened = statement.body if line.text.endswith(":") else None
    return top
