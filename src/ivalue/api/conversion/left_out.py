"""What a conversion leaves out, and how that is written as JSON."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.errors import brief, printable
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.storage import is_storage
from ivalue.values.identity_dict import DICTS
from ivalue.values.leaves import python_number
from ivalue.values.plain_forms import step_text
from ivalue.values.tree.structure import children
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, Visit, Walker, at_once

Path = tuple[object, ...]
NOT_SELECTED = "not selected"
_DEEPEST_JSON, _MOST_LISTED = 100, 20


class Omission(NamedTuple):
    """One part of the input that the output lacks."""

    path: Path
    reason: str
    value: Any
    has_tensors: bool = False
    """Whether it holds a tensor that the output has under no name."""

    @property
    def name(self) -> str:
        return dotted(self.path)

    def __repr__(self) -> str:
        mark = ", with tensors" if self.has_tensors else ""
        return printable(f"left out {self.name or 'the top level'}{mark}: {self.reason}")


class LeftOut(list[Omission]):
    """What a conversion left out. It prints as the report of the command."""

    def __init__(self, omissions: Iterable[Omission] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(omissions)
        self.notes = list(notes)
        """What was written in another form than one might expect."""
        self.files: dict[str, int] = {}
        """The size of each file written."""

    def __str__(self) -> str:
        wrote = (f"wrote {path} ({size:,} bytes)" for path, size in self.files.items())
        return "\n".join(map(printable, [*self._lines(), *self.notes, *wrote]))

    def _lines(self) -> Iterator[str]:
        """Name all that holds a tensor, and the first few of the rest."""
        plain = 0
        for omission in self:
            plain += not omission.has_tensors
            if omission.has_tensors or plain <= _MOST_LISTED:
                yield repr(omission)
        if plain > _MOST_LISTED:
            yield f"left out {plain - _MOST_LISTED} more with no tensors; --left-out-json lists all"


def dotted(path: Path) -> str:
    """Write a path as a state dict writes its names."""
    steps = (step[:200] if isinstance(step, str) else brief(step) for step in path)
    return ".".join(steps)


class TensorFinder(Walker[bool]):
    """Tells whether a value holds a tensor or a storage. Answers are remembered."""

    def __init__(self, ignored: Container[object] = ()) -> None:
        """The objects whose ids are `ignored` count as holding none."""
        super().__init__()
        self._ignored = ignored

    def cycle(self, node: Any) -> Visit[bool]:
        return at_once(False)

    def visit(self, node: Any) -> Visit[bool]:
        if id(node) in self._ignored:
            return False
        if is_tensor(node) or is_storage(node):
            return True
        found = False
        for key, child in children(node) or ():
            if type(key) not in ATOMS and isinstance(node, DICTS):
                found |= yield key, key
            if type(child) not in ATOMS:
                found |= yield key, child
        if isinstance(node, dict) and type(node) is not dict:
            extras = getattr(node, "__dict__", None), getattr(node, "default_factory", None)
            found |= yield SAME_PLACE, extras
        return found


def omissions_json(omissions: Iterable[Omission]) -> bytes:
    """Return a JSON list of the omissions with their values. Tensors are only described."""
    writer = _JsonWriter()
    entries = [
        {"name": each.name, "reason": each.reason, "value": writer.convert(each)}
        for each in omissions
    ]
    import json

    return json.dumps(entries, indent=1, allow_nan=False).encode() + b"\n"


class _Json(NamedTuple):
    value: Any
    path: tuple[Path, Path]
    """The path of the omission, and that inside it."""
    is_flat: bool


class _JsonWriter(Walker[_Json]):
    """A part that is met again is referred to by name, unless it is short."""

    def __init__(self) -> None:
        super().__init__()
        self._base: Path = ()
        self._texts: dict[int, object] = {}
        self._read = self._written = 0

    def convert(self, omission: Omission) -> Any:
        self._base = omission.path
        return self.run(omission.value).value

    def revisit(self, node: Any, result: _Json) -> _Json:
        if result.is_flat:
            self._charge(result.value, len(repr(result.value)))
            return result
        return result._replace(value={"same_as": dotted(sum(result.path, ()))})

    def cycle(self, node: Any) -> Visit[_Json]:
        return at_once(_Json("<a value around this one>", ((), ()), is_flat=True))

    def visit(self, node: Any) -> Visit[_Json]:
        path = self._base, self.path
        entries = children(node)
        if entries is None:
            return _Json(self._leaf(node), path, is_flat=True)
        if len(self._keys) > _DEEPEST_JSON:
            return _Json("<nested too deeply for JSON>", path, is_flat=True)
        named: dict[str, Any] = {}
        is_list, is_flat = not isinstance(node, DICTS), True
        for position, (key, child) in enumerate(entries):
            if key is SAME_PLACE:
                inner: _Json = yield key, child
                named[""] = inner
                continue
            is_flat &= type(child) in ATOMS and position < 16
            is_list &= type(key) is int
            name = self._leaf(step_text(key, position))
            item = self._leaf(child) if type(child) in ATOMS else (yield key, child).value
            named[f"{name}#{position}" if name in named else name] = item
        if isinstance(wrapped := named.get(""), _Json):
            return wrapped
        return _Json(list(named.values()) if is_list else named, path, is_flat)

    def _leaf(self, value: Any) -> Any:
        number = python_number(value)
        if value is None or (isinstance(number, float) and math.isfinite(number)):
            return number
        if isinstance(number, int):
            self._charge(value, number.bit_length() // 3)
            return number
        if is_tensor(value):
            return {"tensor": dtype_of(value).name, "shape": list(value.shape)}
        text = value.hex() if isinstance(value, bytes | bytearray) else leaf_text(value)
        self._charge(value, len(text))
        return text

    def _charge(self, value: object, length: int) -> None:
        """Bound the text that comes from writing one long string many times."""
        if length > 64:
            self._read += length * (self._texts.get(id(value)) is None)
            self._texts[id(value)] = value
            self._written += length
            limits.current().check_inflation(self._read, self._written, "the text left out")


def leaf_text(value: Any) -> str:
    """Return the text that stands for a value that plain data has no other form for."""
    if isinstance(value, slice):  # its parts may be anything
        return f"slice{brief((value.start, value.stop, value.step))}"
    if hasattr(type(value), "isoformat"):
        return str(value.isoformat())
    return value.name if type(value).__name__ == "Foreign" else str(value)
