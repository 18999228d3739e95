"""A value as a tree of named parts. What is met a second time points at its first place."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.api.name_patterns import NAMES_SHOWN, NamePatterns
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.tensors.devices import Device
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.tensors.torch_records import as_record
from ivalue.types.dtypes import TorchConstant
from ivalue.values.foreign import Foreign, attributes_of, is_module
from ivalue.values.identity_dict import DICTS
from ivalue.values.objects import Object
from ivalue.values.plain_forms import state_entries, step_text
from ivalue.values.tree.structure import children
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, Visit, Walker

Entry = tuple[Any, Any]

SEQUENCES = (list, tuple, set, frozenset, deque)
SHOWN_INLINE, LONGEST_NAME = 8, 300
_SMALL_LEAVES = (np.number, np.bool_, Device, TorchConstant)
_MOST_WRAPPERS, _LONGEST_PATH = 8, 500


class Part:
    """One place in a value. Most parts leave most fields at the defaults of the class."""

    children: list[Part] | None = None
    """None for a leaf."""
    length = 0
    """How many entries it has, selected or not."""
    same_as: Part | None = None
    tensor: Any = None
    """What it is, if that is a tensor: an array, a dense torch tensor or a record."""
    tied_to: Part | None = None
    view_of: Part | None = None
    storage_bytes = 0
    """The size of its storage, if much of that is in no tensor."""
    statistics: Any = None
    tensors = elements = nbytes = shared = 0
    """Sums over all below it. What is `shared` with another tensor counts there alone."""
    has_non_finite = False
    """Whether it holds a NaN or an infinity."""
    structure_hash = 0
    """Is equal for parts with the same names, types and shapes inside."""

    def __init__(self, key: str, path: str, level: int, value: Any) -> None:
        self.key, self.path = key, path
        self.level = level
        """The number of steps in its dotted name."""
        self.value = self.content = value
        """The content is what the value stands for, if it is a wrapper."""

    def add_up(self, members: Sequence[Part], skipped: int = 0) -> None:
        """Sum up and hash `members`, less the first `skipped` characters of their keys."""
        for member in members:
            if member.tensors or member.nbytes:
                self.tensors += member.tensors
                self.elements += member.elements
                self.nbytes += member.nbytes
                self.shared += member.shared
                self.has_non_finite |= member.has_non_finite
        self.structure_hash = hash(
            tuple([(each.key[skipped:], each.structure_hash) for each in members])
        )


def parts_of_value(value: Any, patterns: Sequence[str]) -> list[Part]:
    """Return all parts, parents first; with `patterns`, those that match and those around them."""
    builder = _Builder(patterns)
    if (node := builder.add("", "", 0, value, not patterns)) is not None:
        builder.run(node)
    builder.patterns.require_matches(builder.names)
    return builder.parts


def tensor_of(value: Any) -> Any:
    record = as_record(value) if is_torch_tensor(value) else None
    return value if record is None else record


def is_short_tuple(value: Any) -> bool:
    is_short = isinstance(value, tuple) and len(value) <= SHOWN_INLINE
    return is_short and ATOMS.issuperset(map(type, value))


def _module_entries(module: Foreign) -> list[Entry]:
    """Return a module's state, and then all else but the bookkeeping of `nn.Module`."""
    attributes, entries = attributes_of(module), list(state_entries(module) or ())
    listed = {key for key, _ in entries if type(key) is str}
    for key, value in (*attributes["_buffers"].items(), *attributes.items()):
        if type(key) is str and key not in listed:
            has_hooks = key.endswith("_hooks") and isinstance(value, DICTS) and len(value)
            if not key.startswith("_") or has_hooks or is_tensor(value):
                entries.append((key, value))
    return entries


def _content(value: Any) -> tuple[Any, list[Entry] | None]:
    """Look through wrappers. Return what they stand for, and its entries if it is no leaf."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(value, Foreign) and is_module(attributes_of(value)):
            return value, _module_entries(value)
        if isinstance(value, SEQUENCES) and ATOMS.issuperset(map(type, value)):
            return value, None
        if (entries := children(value)) is None and (entries := state_entries(value)) is None:
            return value, None
        entries = [*entries, *(value._constants() if isinstance(value, Object) else ())]
        if len(entries) != 1 or entries[0][0] is not SAME_PLACE:
            return value, entries
        value = entries[0][1]
    return value, []


_Node = tuple[Part, list[Entry], bool]


class _Builder(Walker[None]):
    def __init__(self, patterns: Sequence[str]) -> None:
        super().__init__()
        self.parts: list[Part] = []
        self.patterns = NamePatterns(patterns)
        self.names: list[str] = []
        self._first_places: dict[tuple[int, bool], Part] = {}
        self._long_keys: set[int] = set()

    def visit(self, node: _Node) -> Visit[None]:
        parent, entries, is_inside_match = node
        parent.children, parent.length = (kept := []), len(entries)
        prefix, parts = parent.path + "." * bool(parent.level), self.parts
        for position, (key, value) in enumerate(entries):
            step = key if type(key) is str else step_text(key, position)
            if len(step) > LONGEST_NAME:
                step = self._cut_if_repeated(step)
            path, start = (prefix + step)[-_LONGEST_PATH:], len(parts)
            is_match = (self.patterns.unmatched or not is_inside_match) and self._matches(path)
            is_selected = is_inside_match or bool(is_match)
            level = parent.level + 1 + step.count(".")
            if (inner := self.add(step, path, level, value, is_selected)) is not None:
                yield key, inner
            if is_selected or parts[start].children:
                kept.append(parts[start])
            else:
                del parts[start:]

    def _cut_if_repeated(self, key: str) -> str:
        if id(key) in self._long_keys:
            return key[:LONGEST_NAME] + "..."
        self._long_keys.add(id(key))
        return key

    def _matches(self, path: str) -> bool:
        if len(self.names) < NAMES_SHOWN:
            self.names.append(path)
        return self.patterns.match(path)

    def add(self, key: str, path: str, level: int, value: Any, is_selected: bool) -> _Node | None:
        """Add the part of `value`, and return it with the entries that belong under it."""
        self.parts.append(part := Part(key, path, level, value))
        if type(value) in ATOMS:
            return None
        entries = None
        if not is_tensor(value):
            if self._is_repeat(value, part, is_selected):
                return None
            part.content, entries = _content(value)
            if part.content is not value and self._is_repeat(part.content, part, is_selected):
                return None
        if entries is not None:
            return part, entries, is_selected
        if is_tensor(part.content) and part.content is not UNDEFINED:
            part.tensor = tensor_of(part.content)
        return None

    def _is_repeat(self, value: Any, part: Part, is_selected: bool) -> bool:
        if type(value) in ATOMS or is_tensor(value) or isinstance(value, _SMALL_LEAVES):
            return False
        if is_short_tuple(value) or (isinstance(value, Foreign) and value.pickle_form == "global"):
            return False
        first = self._first_places.setdefault((id(value), is_selected), part)
        if first is part:
            return False
        # A pattern that names the whole way into a shared part finds what is there.
        if not is_selected and any(
            each.startswith(part.path + ".") for each in self.patterns.regexes
        ):
            return False
        part.same_as = first
        return True
