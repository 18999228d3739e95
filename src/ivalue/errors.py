"""The exceptions, and the helpers that keep outside text harmless in their messages.

Each exception derives from `Error` and from the built-in that a caller would expect.
"""

from __future__ import annotations

import pickle
import reprlib
import sys
from collections.abc import Iterable, Sequence
from typing import Self


class Attribute(str):
    """A step of a path that reads an attribute, where any other step reads an item."""

    __slots__ = ()


def printable(text: str) -> str:
    """Return `text` with control and direction codes spelled out, so a terminal only shows it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 80, 60

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 128 else f"<{x.bit_length()} bits>"

    def repr_instance(self, x: object, level: int) -> str:
        # The repr of an arbitrary container can be exponential in its size.
        if x is None or isinstance(x, float | complex | bool | bytes):
            return super().repr_instance(x[:60] if isinstance(x, bytes) else x, level)
        return f"<{type(x).__name__}>"


_BRIEF = _Brief()


def brief(value: object) -> str:
    """Return a short, printable repr whose cost does not depend on the size of `value`."""
    return printable(_BRIEF.repr(value))


def describe(value: object) -> str:
    """Name what came, for a message: "str '3'", "None", "ndarray"."""
    text, name = brief(value), printable(type(value).__name__)
    return "None" if value is None else name if text == f"<{name}>" else f"{name} {text}"


def some_of(texts: Sequence[str], most: int) -> str:
    """Join the first `most` texts, and count the rest: "a, b and 3 more"."""
    more = len(texts) - most
    return ", ".join(texts[:most]) + f" and {more} more" * (more > 0)


def format_path(path: Iterable[object]) -> str:
    """Spell a path as Python would follow it: `['layers'][0].weight`."""
    steps = [
        "." + printable(step[:80]) if isinstance(step, Attribute) else f"[{brief(step)}]"
        for step in path
    ]
    if len(steps) > 24:
        steps[12:-8] = [f"...{len(steps) - 20} more..."]
    return "".join(steps).removeprefix(".")


class Error(Exception):
    """Base of everything raised for bad input.

    `path` leads to the offending part of a value, and `source` names the file, record or
    schema that held it. Both are filled in on the way out and formatted only when shown.
    """

    path: tuple[object, ...] = ()
    source: str | None = None

    def at(self, *steps: object) -> Self:
        """Put `steps` in front of the path."""
        self.path = steps + self.path
        return self

    def within(self, source: str) -> Self:
        """Name what held the bad input. Outer sources go in front of inner ones."""
        self.source = source if self.source is None else f"{source}: {self.source}"
        return self

    def __str__(self) -> str:
        text = str(self.args[0]) if self.args else type(self).__name__
        if self.path:
            text += f" at {format_path(self.path)}"
        if self.source is not None:
            text += f"\n  in {printable(self.source)}"
        return "\n".join(map(printable, text.split("\n")))


class UsageError(Error, ValueError):
    """An option or argument of one of this library's own functions makes no sense."""


class DependencyError(Error, ImportError):  # type: ignore[misc]  # both have a `path`
    """The request needs an optional package that is not installed."""


def install_command(extra: str) -> str:
    """Return the command that adds an extra to the environment of this process.

    It names the interpreter. The `pip` on the path may belong to an environment without ivalue,
    and would look for a package of that name in the index.
    """
    from importlib.util import find_spec
    from subprocess import list2cmdline

    python = list2cmdline([sys.executable])
    # The environments of uv have no pip.
    start = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f'{start} "ivalue[{extra}]"'


class LimitError(Error, ValueError):
    """Input is larger or deeper than `ivalue.limits` allows."""


class ParseError(Error, ValueError):
    """The text of a type, schema, graph or archive source is malformed."""

    line = column = 0

    @classmethod
    def at_offset(cls, problem: str, text: str, offset: int) -> Self:
        """Build an error that shows the line around `offset` with a caret under it."""
        start = text.rfind("\n", 0, offset) + 1
        line, column = text.count("\n", 0, start) + 1, offset - start + 1
        before = printable(text[max(start, offset - 60) : offset])
        after = text[offset : offset + 40].partition("\n")[0]
        place = f"line {line}, column {column}" if "\n" in text else f"column {column}"
        error = cls(f"{problem} at {place}\n  {before}{after}\n  {' ' * len(before)}^")
        error.line, error.column = line, column
        return error


class KindError(Error, TypeError):
    """An IValue was asked for something that its kind does not have."""


class ConversionError(Error, TypeError, ValueError):
    """A Python value does not fit a type, or has no IValue form."""


class FormatError(Error, ValueError):
    """A file is damaged, or is not in a format that this library reads."""


class MissingFileError(Error, FileNotFoundError):
    """A file, or a shard that an index names, does not exist."""


class RemoteError(Error, OSError):
    """A URL cannot be read, or its file changed while it was being read."""


class ForeignError(Error, pickle.UnpicklingError, TypeError):
    """A foreign object stands where the caller did not allow one."""


class UnsupportedValueError(Error, TypeError, ValueError):
    """A value has no form in the requested file format or on the wire."""


class WireError(Error, ValueError):
    """A message is damaged, incomplete, or not what the receiver expects."""


class RegistrationError(Error, TypeError, ValueError):
    """A class or operator cannot be registered, or was used without being registered."""


class BindError(Error, TypeError):
    """The arguments of a call match no schema."""


class OperatorError(Error, RuntimeError):
    """An operator refused its arguments or failed."""


class MissingOperatorError(OperatorError, NotImplementedError):
    """An operator, or one of its arguments, has no implementation for these tensors."""


class BorrowError(Error, RuntimeError):
    """A cell, or one of its aliases, is already borrowed in a conflicting way."""


class GraphError(Error, ValueError):
    """A graph is malformed, or an edit would make it so."""


class InvalidatedError(Error, RuntimeError):
    """A handle refers to a destroyed node, value or block."""


class ScriptError(Error, RuntimeError):
    """A script module could not be compiled, or raised while it ran."""


class ExportError(Error, RuntimeError):
    """A model cannot be written as ONNX, or what was written does not give its results."""
