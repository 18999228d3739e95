"""The steps of a conversion that choose and name things: select, flatten and strip a prefix."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.api.conversion.left_out import Omission, Path, TensorFinder, dotted
from ivalue.api.conversion.plain_data import is_any_module, outside_state
from ivalue.errors import UnsupportedValueError, UsageError, brief
from ivalue.formats.safetensors.writer import dense_dtype, writable_dtype
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.sparse import SparseTensor
from ivalue.values.identity_dict import DICTS
from ivalue.values.tree.flattening import state_dict, state_entries, step_text
from ivalue.values.tree.structure import children
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, PathBudget, Visit, Walker, at_once

_NOT_SELECTED = "not selected"
_REPEATS_OF_A_PART = 16  # writing a tensor costs that many times more than naming one


class Selection(NamedTuple):
    value: Any
    path: Path
    omissions: list[Omission]


def select(value: Any, name: str) -> Selection:
    """Return the part of `value` with this dotted name. Keys may hold dots of their own."""
    path: Path = ()
    omissions: list[Omission] = []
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
        omissions += [Omission((*path, key), _NOT_SELECTED, child) for key, child in left]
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
    """Return the attributes of a dict, but for the version numbers that a state dict has."""
    attributes = vars(value).items() if isinstance(value, OrderedDict) else ()
    return [
        (name, part) for name, part in attributes if name != "_metadata" or TensorFinder().run(part)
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
        return at_once(False)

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


def for_safetensors(
    tensors: Mapping[str, Any], base: Path = ()
) -> tuple[dict[str, Any], list[str], list[Omission]]:
    """Return what safetensors can hold of `tensors`, notes on what changes form, and the rest."""
    kept: dict[str, Any] = {}
    notes, omissions, repeats = [], [], 0
    for name, tensor in tensors.items():
        forms = {name: tensor}
        if isinstance(tensor, NestedTensor):
            repeats += tensor.shape[0] * _REPEATS_OF_A_PART
            limits.current().check("repeats", repeats, "the work of splitting nested tensors")
            forms = {f"{name}.{at}": part for at, part in enumerate(tensor.unbind())}
            notes.append(f"nested, and written as its {len(forms)} parts: {name}")
        elif isinstance(tensor, SparseTensor | QuantizedTensor):
            notes.append(f"{tensor!r}, and written as dense {dense_dtype(tensor)}: {name}")
        for part_name, part in forms.items():
            try:
                writable_dtype(part, dense=True)
            except UnsupportedValueError as refusal:
                omissions.append(Omission((*base, part_name), str(refusal), part))
            else:
                _add(kept, part_name, part)
    return kept, notes, omissions


def _add(named: Any, name: Any, value: Any) -> None:
    if name in named:
        raise UnsupportedValueError(f"two entries would both be named {brief(name)}")
    named[name] = value


def strip_prefix(named: Any, prefix: str) -> Any:
    """Return a dict whose keys have lost `prefix`, where they had it."""
    keys = [key for key in named if isinstance(key, str)] if isinstance(named, DICTS) else []
    if not any(key.startswith(prefix) for key in keys):
        some = ", ".join(map(brief, keys[:3])) or "none"
        raise UsageError(f"no name starts with {brief(prefix)}; the first names are {some}")
    stripped = type(named)()
    for key, value in named.items():
        _add(stripped, key.removeprefix(prefix) if isinstance(key, str) else key, value)
    if isinstance(named, OrderedDict):
        vars(stripped).update(vars(named))
    versions = getattr(named, "_metadata", None)
    if isinstance(versions, dict):  # keyed by the names of modules, with no dot at the end
        stripped._metadata = OrderedDict(
            (f"{key}.".removeprefix(prefix)[:-1] if isinstance(key, str) else key, version)
            for key, version in versions.items()
        )
    return stripped
