"""What a conversion leaves out, and how that is written as JSON."""

from __future__ import annotations

import json
import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.errors import brief
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.storage import is_storage
from ivalue.values.identity_dict import DICTS
from ivalue.values.leaves import python_number
from ivalue.values.tree.flattening import step_text
from ivalue.values.tree.structure import children
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, Visit, Walker, at_once

Path = tuple[object, ...]
_DEEPEST_JSON = 100


class Omission(NamedTuple):
    """One part of the input that the output lacks."""

    path: Path
    reason: str
    value: Any

    @property
    def name(self) -> str:
        return dotted(self.path)


def dotted(path: Path) -> str:
    """Spell a path as the names of a state dict are spelled."""
    steps = (step[:200] if isinstance(step, str) else brief(step) for step in path)
    return ".".join(steps)


class TensorFinder(Walker[bool]):
    """Tells whether a value holds a tensor or a storage. Answers are remembered."""

    def cycle(self, node: Any) -> Visit[bool]:
        return at_once(False)

    def visit(self, node: Any) -> Visit[bool]:
        if is_tensor(node) or is_storage(node):
            return True
        found = False
        for key, child in children(node) or ():
            if type(key) not in ATOMS and isinstance(node, DICTS):
                found |= yield key, key
            if type(child) not in ATOMS:
                found |= yield key, child
        if isinstance(node, OrderedDict):
            found |= yield SAME_PLACE, vars(node)
        return found


def omissions_json(omissions: Iterable[Omission]) -> bytes:
    """Return a JSON list of the omissions with their values. Tensors are only described."""
    speller = _JsonSpeller()
    entries = [
        {"name": each.name, "reason": each.reason, "value": speller.spell(each)}
        for each in omissions
    ]
    return json.dumps(entries, indent=1, allow_nan=False).encode() + b"\n"


class _Spelled(NamedTuple):
    value: Any
    path: tuple[Path, Path]
    """The path of the omission, and that inside it."""
    is_flat: bool


class _JsonSpeller(Walker[_Spelled]):
    """A part that is met again is referred to by name, unless it is short."""

    def __init__(self) -> None:
        super().__init__()
        self._base: Path = ()
        self._texts: dict[int, object] = {}
        self._read = self._written = 0

    def spell(self, omission: Omission) -> Any:
        self._base = omission.path
        return self.run(omission.value).value

    def revisit(self, node: Any, result: _Spelled) -> _Spelled:
        if result.is_flat:
            self._charge(result.value, len(repr(result.value)))
            return result
        return result._replace(value={"same_as": dotted(sum(result.path, ()))})

    def cycle(self, node: Any) -> Visit[_Spelled]:
        return at_once(_Spelled("<a value around this one>", ((), ()), is_flat=True))

    def visit(self, node: Any) -> Visit[_Spelled]:
        path = self._base, self.path
        entries = children(node)
        if entries is None:
            return _Spelled(self._leaf(node), path, is_flat=True)
        if len(self._keys) > _DEEPEST_JSON:
            return _Spelled("<nested too deeply for JSON>", path, is_flat=True)
        named: dict[str, Any] = {}
        is_list, is_flat = not isinstance(node, DICTS), True
        for position, (key, child) in enumerate(entries):
            if key is SAME_PLACE:
                inner: _Spelled = yield key, child
                named[""] = inner
                continue
            is_flat &= type(child) in ATOMS and position < 16
            is_list &= type(key) is int
            name = self._leaf(step_text(key, position))
            item = self._leaf(child) if type(child) in ATOMS else (yield key, child).value
            named[f"{name}#{position}" if name in named else name] = item
        if isinstance(wrapped := named.get(""), _Spelled):
            return wrapped
        return _Spelled(list(named.values()) if is_list else named, path, is_flat)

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
        """Bound the text that comes from spelling one long string many times."""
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
