"""Inert stand-ins for the classes, functions and calls that a file names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any, Literal

from ivalue.errors import Attribute, brief, printable
from ivalue.stored import stable_name
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.values.identity_dict import DICTS
from ivalue.values.libraries import COMPILED_MODULE, container_of, is_rebuilder, library_attributes
from ivalue.values.tree.node import Entries
from ivalue.values.tree.portable import Portable
from ivalue.values.tree.walker import SAME_PLACE, Visit

Form = Literal["global", "call", "new"]

_SUBCLASS_REBUILDER = "torch._tensor._rebuild_from_type_v2"
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_SHOWN = 6


@stable_name("ivalue")
class Foreign(Portable):
    """Something that a file names and this program does not have. Nothing is imported or called.

    `name` is the qualified name, `args` what it was called with and `state` what was then set on
    it. Other attributes, and items, read as the original's would. The `pickle_` fields hold the
    rest of what a pickle can say:

    - `pickle_form`: "global" for the bare name, "call" for a call, "new" for `__new__`;
    - `pickle_module`: the part of `name` that is a module;
    - `pickle_callee`: the Foreign that was called, where that was itself made by a call;
    - `pickle_kwargs`, `pickle_items`, `pickle_entries`: its keyword arguments, the items appended
      to it and the entries assigned to it.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "name",
        "pickle_callee",
        "pickle_entries",
        "pickle_form",
        "pickle_items",
        "pickle_kwargs",
        "pickle_module",
        "state",
    )

    def __init__(
        self,
        name: str,
        args: tuple[Any, ...] = (),
        state: Any = None,
        *,
        form: Form = "new",
        module: str | None = None,
    ) -> None:
        self.name, self.args, self.state = name, args, state
        self.pickle_form = form
        self.pickle_module = name.rpartition(".")[0] if module is None else module
        self.pickle_callee: Foreign | None = None
        self.pickle_kwargs: dict[str, Any] | None = None
        self.pickle_items: list[Any] | None = None
        self.pickle_entries: Any = None

    def __getattr__(self, name: str) -> Any:
        # Protocols such as copying, NumPy's and notebooks' must never be answered by a file.
        if name.startswith(("__", "_repr_", "_ipython_")) or name in Foreign.__slots__:
            raise AttributeError(name)
        if name in ("keys", "values", "items", "get") and isinstance(held := _held(self), DICTS):
            return getattr({key: _unwrapped(value) for key, value in held.items()}, name)
        attributes = attributes_of(self)
        for table in (attributes, *map(attributes.get, MODULE_TABLES)):
            if isinstance(table, DICTS) and name in table:
                return _unwrapped(table[name])
        if isinstance(held := _held(self), DICTS) and name in held:
            return _unwrapped(held[name])
        if name == "value" and self.pickle_form == "call" and len(self.args) == 1:
            return self.args[0]  # a member of an enum
        if (inner := _compiled(self)) is not None:
            return getattr(inner, name)
        raise AttributeError(f"{label_of(self)} has no attribute {name!r}")

    def __getitem__(self, key: Any) -> Any:
        held = _items(self)
        if isinstance(key, int | slice) and _is_numbered(self, held):
            return list(held.values())[key]
        return _unwrapped(held[key])

    def __iter__(self) -> Iterator[Any]:
        held = _items(self)
        return map(_unwrapped, held.values() if _is_numbered(self, held) else held)

    def __len__(self) -> int:
        return len(_items(self))

    def __bool__(self) -> bool:
        held = _held(self)
        return held is None or bool(held)

    def __dir__(self) -> list[str]:
        names = (key for key, _ in _named_parts(self) if isinstance(key, str))
        return list({*super().__dir__(), *filter(str.isidentifier, names)})

    def _ipython_key_completions_(self) -> list[str]:
        held = _items(self)
        return [key for key in held if isinstance(key, str)] if isinstance(held, DICTS) else []

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {slot: getattr(self, slot) for slot in Foreign.__slots__[1:]}

    def __copy__(self) -> Foreign:
        made = Foreign(self.name)
        for slot, value in self.__getstate__()[1].items():
            setattr(made, slot, value)
        return made

    def _tree_children(self) -> Entries | None:
        return None if self.pickle_form == "global" else [(SAME_PLACE, plain_form(self))]

    def _tree_contents(self) -> Entries:
        return ((SAME_PLACE, getattr(self, field)) for field in CONTENT_FIELDS)

    def _tree_copy(self, rebuilder: Any) -> Visit[Any]:
        shell = rebuilder.remember(self, self.__copy__())
        held = ((Attribute(field), getattr(self, field)) for field in CONTENT_FIELDS)
        for field, value in zip(CONTENT_FIELDS, (yield from rebuilder.rebuilt(held)), strict=True):
            setattr(shell, field, value)
        return shell

    def _tree_stand_in(self, preparer: Any) -> Visit[Any]:
        shell, slots = (Foreign, (self.name,)), self.__getstate__()[1]
        return (yield from preparer.instance(self, shell, slots, _set_slots, is_inert=True))

    def __repr__(self) -> str:
        parts = islice(_named_parts(self), 200)
        named = [f"{_key_text(key)}={_short_text(part)}" for key, part in parts if _is_shown(key)]
        items = named or list(map(_short_text, (self.pickle_items or self.args)[: _SHOWN + 1]))
        shown = [printable(self.name[:200]), *items[:_SHOWN], *["..."] * (len(items) > _SHOWN)]
        return f"Foreign({', '.join(shown)})"


@stable_name()
def _set_slots(foreign: Foreign, slots: dict[str, Any]) -> None:
    for name, value in slots.items():
        setattr(foreign, name, value)


def label_of(foreign: Foreign) -> str:
    """Name a Foreign without what it holds."""
    return f"Foreign({printable(foreign.name[:200])})"


def _named_parts(foreign: Foreign) -> Iterator[tuple[Any, Any]]:
    """Yield what can be reached by name: a module's tensors and layers, entries, attributes."""
    attributes, held = attributes_of(foreign), _held(foreign)
    if is_module(attributes):
        tables = [attributes[table] for table in MODULE_TABLES]
    else:
        tables = [held] if isinstance(held, DICTS) else []
    seen = set()
    for key, part in chain.from_iterable(table.items() for table in (*tables, attributes)):
        if not isinstance(key, str) or key not in seen:
            seen.add(key if isinstance(key, str) else None)
            yield key, part


def _is_shown(key: Any) -> bool:
    return not isinstance(key, str) or key == "_orig_mod" or (key[:1] != "_" and key != "training")


def _key_text(key: Any) -> str:
    return printable(key[:40]) if isinstance(key, str) else brief(key)


def _short_text(value: Any) -> str:
    """Describe a part in a few characters, without going into it."""
    if isinstance(value, Foreign):
        return f"<{printable(value.name.rpartition('.')[2][:40])}>"
    if is_tensor(value):
        return f"{dtype_of(value)}{brief(list(value.shape))}"
    text = brief(value)
    return text if len(text) <= 40 else f"<{printable(type(value).__name__)}>"


CONTENT_FIELDS = (
    "pickle_callee",
    "args",
    "pickle_kwargs",
    "pickle_items",
    "pickle_entries",
    "state",
)
"""The fields of a Foreign that hold other values, in the order in which a pickle gives them."""


def _is_tensor_wrapper(foreign: Foreign) -> bool:
    """Whether this is a tensor subclass with no data of its own; its state is an argument."""
    callee = foreign.pickle_callee
    return callee is not None and callee.name == _SUBCLASS_REBUILDER and len(foreign.args) == 4


def attributes_of(foreign: Foreign) -> Mapping[Any, Any]:
    """Return the attributes that the state would have set, from `__dict__` and from slots."""
    state = foreign.state
    if foreign.pickle_callee is not None and _is_tensor_wrapper(foreign):
        state = foreign.args[3]
    if isinstance(state, DICTS):
        return state
    if type(state) is tuple and len(state) == 2:
        in_dict, in_slots = state
        if isinstance(in_slots, dict) and (in_dict is None or isinstance(in_dict, dict)):
            return {**(in_dict or {}), **in_slots}
    return library_attributes(foreign.name, foreign.args, state) or {}


def is_module(attributes: Mapping[Any, Any]) -> bool:
    """Whether these are the attributes of an `nn.Module`."""
    return (
        isinstance(attributes.get("_modules"), DICTS)
        and isinstance(attributes.get("_parameters"), DICTS)
        and isinstance(attributes.get("_buffers"), DICTS)
    )


def _compiled(foreign: Foreign) -> Foreign | None:
    """Return the module inside a compiled one, which answers for it."""
    inner = foreign.args[0] if foreign.name == COMPILED_MODULE and foreign.args else None
    return inner if isinstance(inner, Foreign) and inner.name != COMPILED_MODULE else None


def _library_entries(foreign: Foreign, may_nest: bool = True) -> Any:
    """Return the dict that a container of another library stands for, or None."""
    if (container := container_of(foreign.name)) is None:
        return None
    attributes = attributes_of(foreign)
    entries: dict[Any, Any] = {}
    if is_module(attributes) or not any(field in attributes for field in container.fields):
        return None
    for name, part in attributes.items():
        if name in container.fields:
            if isinstance(part, Foreign) and may_nest:
                part = _library_entries(part, may_nest=False)
            if type(part) is not dict or not entries.keys().isdisjoint(part):
                return None
            entries |= part
        elif name not in container.settings and name not in container.ignored:
            if type(name) is not str or name in entries:
                return None
            entries[name] = part
    return entries


def settings_of(foreign: Foreign) -> list[tuple[str, Any]]:
    """Return what describes the entries of a container, and is not in its plain form."""
    if (container := container_of(foreign.name)) is None or _library_entries(foreign) is None:
        return []
    attributes = attributes_of(foreign)
    return [(name, attributes[name]) for name in container.settings if name in attributes]


def _wrapped_field(foreign: Foreign) -> str | None:
    """Name the attribute that holds all that a well-known wrapper class stands for."""
    attributes = attributes_of(foreign)
    if foreign.name.startswith("omegaconf."):
        return next((field for field in ("_content", "_val") if field in attributes), None)
    wraps_data = len(attributes) == 1 and isinstance(attributes.get("data"), dict | list)
    return "data" if wraps_data and foreign.name.startswith("collections.") else None


def _unwrapped(value: Any) -> Any:
    """Return what OmegaConf would hand out for one of its nodes."""
    if isinstance(value, Foreign) and (field := _wrapped_field(value)) is not None:
        inner = attributes_of(value)[field]
        return value if field != "_val" and isinstance(inner, dict | list) else inner
    return value


def _has_one_argument(foreign: Foreign) -> bool:
    """The structures that torch's operators return have an empty dict after theirs."""
    is_structure = foreign.name.startswith("torch.return_types.")
    return len(foreign.args) == (2 if is_structure else 1)


def _held(foreign: Foreign) -> Any:
    """Return the dict or sequence that indexing would have read, or None."""
    attributes = attributes_of(foreign)
    if (inner := _compiled(foreign)) is not None:
        return _held(inner)
    if is_module(attributes):
        return attributes["_modules"] or attributes["_parameters"] or None
    candidates = [_library_entries(foreign), foreign.pickle_entries, foreign.pickle_items]
    candidates += [attributes.get(_wrapped_field(foreign) or "data")]  # as UserDict keeps it
    if _is_only_its_entries(foreign):
        return foreign.pickle_entries or {}
    if _has_one_argument(foreign):
        candidates.append(foreign.args[0])
    for candidate in candidates:
        if isinstance(candidate, (*DICTS, list, tuple)):
            return candidate
    return foreign.args if foreign.pickle_form == "new" and foreign.args else None


def _items(foreign: Foreign) -> Any:
    held = _held(foreign)
    return attributes_of(foreign) if held is None else held


def _is_numbered(foreign: Foreign, held: Any) -> bool:
    """Whether this is a `Sequential` or a `ModuleList`, which index their modules by position."""
    return is_module(attributes_of(foreign)) and (
        foreign.name.endswith(("Sequential", "ModuleList"))
        or all(isinstance(key, str) and key.isdigit() for key in held)
    )


def _is_only_its_entries(foreign: Foreign) -> bool:
    """Whether this is a subclass of dict whose arguments and state are mere bookkeeping."""
    if foreign.state is foreign:  # addict and mmcv give their entries in all three places
        return foreign.pickle_entries is not None or not foreign.args
    if foreign.name == "collections.defaultdict":
        return foreign.state is None
    return foreign.name == "yacs.config.CfgNode" and all(
        isinstance(key, str) and key.startswith("__") for key in attributes_of(foreign)
    )


def plain_form(foreign: Foreign) -> Any:
    """Return all that `foreign` holds as one plain dict, list or value. Its children stay as is."""
    if foreign.pickle_form == "global":
        return foreign.name
    attributes = attributes_of(foreign)
    if (field := _wrapped_field(foreign)) is not None:
        return attributes[field]
    if (entries := _library_entries(foreign)) is not None:
        return entries
    is_rebuilt = _is_tensor_wrapper(foreign) or is_rebuilder(foreign.name)
    if attributes and is_rebuilt and foreign.state is None:
        return attributes
    if _is_only_its_entries(foreign):
        return foreign.pickle_entries or {}
    arguments: Any = list(foreign.args) or None
    if _has_one_argument(foreign):  # an enum's value, or the data of a subclass of a built-in
        arguments = foreign.args[0]
    pieces = {
        "callee": foreign.pickle_callee,
        "args": arguments,
        "kwargs": foreign.pickle_kwargs or None,
        "items": foreign.pickle_items,
        "entries": foreign.pickle_entries,
        "state": attributes or (None if isinstance(foreign.state, DICTS) else foreign.state),
    }
    given = {label: piece for label, piece in pieces.items() if piece is not None}
    if len(given) == 1:
        return next(iter(given.values()))
    if given.keys() == {"entries", "state"} and set(map(type, attributes)) == {str}:
        merged = foreign.pickle_entries.__class__(foreign.pickle_entries)
        # Many dict subclasses mirror their entries in their attributes.
        if all(_same(merged.setdefault(key, value), value) for key, value in attributes.items()):
            return merged
    return given


def _same(left: Any, right: Any) -> bool:
    return left is right or (
        type(left) is type(right) and type(left) in (int, float, str, bytes) and left == right
    )
