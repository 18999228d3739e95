"""Lead from a place in an archive's source back to the line that the model's author wrote."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import NamedTuple

from ivalue.errors import Error, brief
from ivalue.formats.pickle.pickles import unpickle
from ivalue.formats.reading import Reading
from ivalue.ir.locations import SourceLine
from ivalue.script.syntax import SourceFile, decoded

_WITH_STRING_TABLE = "FORMAT_WITH_STRING_TABLE"
_LONGEST_TEXT, _LONGEST_TRACE = 1 << 24, 1 << 14
# For a traced node the text is the Python stack of the time, innermost frame first.
_TRACED_FRAME = re.compile(r"^(\S.*)\((\d{1,9})\): (\S+)$", re.MULTILINE)


class Origin(NamedTuple):
    """The location of a node. The debug record is read only when it is described."""

    file: SourceFile
    offset: int

    def describe(self) -> str:
        # A damaged debug record must not hide the error that is being reported.
        with suppress(Error, LookupError, TypeError, ValueError, AttributeError):
            if (original := self._original()) is not None:
                return original.describe()
        line = _line_at(self.file.name, self.file.text, self.offset)
        return line._replace(text=decoded(line.text)).describe()

    def __repr__(self) -> str:
        return f"<Origin {brief(self.file.name)} at {self.offset}>"

    def _original(self) -> SourceLine | None:
        record = self.file.debug_record
        ranges, _ = unpickle(record, Reading())
        table = None
        if isinstance(ranges[0], str) and ranges[0] == _WITH_STRING_TABLE:
            _, table, ranges = ranges
        (text, name, first_line), start, _ = [
            entry[1] for entry in ranges if int.__le__(entry[0], self.offset) is True
        ][-1]
        if table is not None:
            if sum(len(table[at]) for at in text) > _LONGEST_TEXT:
                return None
            text, name = "".join(table[at] for at in text), table[name]
        if not (isinstance(text, str) and text and isinstance(name, str | None)):
            return None
        if type(start) is not int or type(first_line) is not int:
            return None
        if frames := _TRACED_FRAME.findall(text[:_LONGEST_TRACE]):
            path, number, function = next((f for f in frames if "/torch/" not in f[0]), frames[0])
            return SourceLine(path, int(number), f"(traced in {function})")
        offset = len(text.encode()[:start].decode(errors="ignore"))
        line = _line_at(name or "<string>", text, offset)
        return line._replace(line=line.line + max(first_line, 1) - 1)


def _line_at(name: str, text: str, offset: int) -> SourceLine:
    start = text.rfind("\n", 0, offset) + 1
    return SourceLine(name, text.count("\n", 0, start) + 1, text[start:].partition("\n")[0])
