"""Choose from a value: one part by its name, or all the tensors."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.api.conversion.left_out import NOT_SELECTED, Omission, Path, TensorFinder, dotted
from ivalue.api.conversion.plain_data import is_any_module, outside_state
from ivalue.errors import UsageError, brief
from ivalue.tensors.basics import is_tensor
from ivalue.values.identity_dict import DICTS
from ivalue.values.plain_forms import state_dict, state_entries, step_text
from ivalue.values.tree.structure import children
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, PathBudget, Visit, Walker, at_once


class Selection(NamedTuple):
    value: Any
    path: Path
    omissions: list[Omission]


def select(value: Any, name: str) -> Selection:
    """Return the part of `value` with this dotted name. Keys may hold dots of their own."""
    path: Path = ()
    omissions: list[Omission] = []
    around: set[int] = set()
    rest = name.removesuffix(".") + "."
    while rest:
        parent, entries = value, _named_entries(value)
        exact = [entry for entry in entries if rest.startswith(entry[0] + ".")]
        if exact:
            chosen = [max(exact, key=lambda entry: len(entry[0]))]
            step, value = chosen[0]
        else:  # the names of a flat dict that go on from here
            chosen = [entry for entry in entries if entry[0].startswith(rest)]
            step, value = rest[:-1], {key[len(rest) :]: child for key, child in chosen}
        if not chosen:
            there = ", ".join(brief(key) for key, _ in entries[:12]) or "nothing"
            raise UsageError(
                f"there is no {brief(rest[:-1])} to select in {dotted(path) or 'the file'}, "
                f"which holds {there}{', ...' if len(entries) > 12 else ''}"
            )
        taken = set(map(id, chosen))
        left = [entry for entry in entries if id(entry) not in taken and entry[1] is not None]
        left += outside_state(parent) if is_any_module(parent) else _dict_attributes(parent)
        around.add(id(parent))
        omissions += [
            Omission((*path, key), NOT_SELECTED, child)
            for key, child in left
            if id(child) not in around
        ]
        path, rest = (*path, step), rest[len(step) + 1 :]
    return Selection(value, path, omissions)


def _named_entries(value: Any) -> list[tuple[str, Any]]:
    wrappers = []
    while True:
        entries = list(state_entries(value) or ())
        if len(entries) != 1 or entries[0][0] is not SAME_PLACE:
            return [(step_text(key, at), child) for at, (key, child) in enumerate(entries)]
        wrappers.append(value)
        if len(wrappers) > limits.current().depth:
            raise limits.current().exceeded("depth", "the nesting of the value")
        value = entries[0][1]


def _dict_attributes(value: Any) -> list[tuple[str, Any]]:
    """Return the attributes of a dict, but for mirrors of its items and a state dict's versions."""
    if not (isinstance(value, OrderedDict) and vars(value)):
        return []
    return [
        (name, part)
        for name, part in vars(value).items()
        if value.get(name) is not part and (name != "_metadata" or TensorFinder().run(part))
    ]


def flatten(value: Any, base: Path = ()) -> tuple[dict[str, Any], list[Omission]]:
    """Return the tensors of a clean value by dotted name, and all else that it holds."""
    finder = _RestFinder(base)
    if not finder.run(value) and not finder.omissions and not isinstance(value, DICTS):
        finder.omissions.append(Omission(base, "not a tensor", value))
    return state_dict(value), finder.omissions


class _RestFinder(Walker[bool]):
    """Finds the largest parts that hold no named tensor. A result says that a part holds one."""

    def __init__(self, base: Path) -> None:
        super().__init__()
        self.omissions: list[Omission] = []
        self._base = base
        self._tensors, self._paths = TensorFinder(), PathBudget()

    def cycle(self, node: Any) -> Visit[bool]:
        return at_once(True)  # a reference to a part around this one is no loss

    def visit(self, node: Any) -> Visit[bool]:
        if is_tensor(node):
            return True
        rest, found = [], False
        for key, child in children(node) or ():
            if type(child) not in ATOMS and (yield key, child):
                found = True
            else:
                rest.append((key, "not a tensor", child))
            if isinstance(node, DICTS) and type(key) not in ATOMS and self._tensors.run(key):
                rest.append((key, "the key of a dict", key))
        rest += [(name, "an attribute of a dict", part) for name, part in _dict_attributes(node)]
        if rest and (found or (len(self._keys) == 1 and isinstance(node, DICTS))):
            path, charge = self._base + self.path, self._paths.charge
            self.omissions += [Omission(charge((*path, key)), why, part) for key, why, part in rest]
        return found
