"""Where a node came from."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ivalue.stored import stable_name


class Location(Protocol):
    """Anything that can say where a node stands in its source. It is asked only when shown."""

    def describe(self) -> str:
        """Return the file and line, and under them the text of that line if it is known."""


@stable_name("ivalue.ir")
class SourceLine(NamedTuple):
    """One line of a file."""

    file: str
    line: int
    text: str = ""

    def describe(self) -> str:
        place = f'File "{self.file}", line {self.line}'
        return f"{place}\n  {self.text.strip()[:200]}" if self.text else place


class Inlined(NamedTuple):
    """The location of a node that was copied into its caller."""

    call: Location
    inner: Location

    def describe(self) -> str:
        texts: list[str] = []
        pending: list[Location] = [self]
        while pending:
            location = pending.pop()
            if isinstance(location, Inlined):
                pending += (location.inner, location.call)
            else:
                texts.append(location.describe())
        return "\n".join(texts)


def inlined(call: Location | None, inner: Location | None) -> Location | None:
    """Return the location of `inner` as reached through `call`."""
    return inner if call is None else call if inner is None else Inlined(call, inner)


def located(problem: str, *locations: Location | None) -> str:
    """Return a message with the model's source lines under it."""
    return "\n".join([problem, *dict.fromkeys(it.describe() for it in locations if it is not None)])
