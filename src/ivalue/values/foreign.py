"""Inert stand-ins for the classes, functions and calls that a file names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ivalue.errors import printable
from ivalue.stored import stable_name
from ivalue.values.identity_dict import DICTS
from ivalue.values.portable import Portable
from ivalue.values.torch_layers import layer_attributes

Form = Literal["global", "call", "new"]

_SUBCLASS_REBUILDER = "torch._tensor._rebuild_from_type_v2"
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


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
        raise AttributeError(f"{self!r} has no attribute {name!r}")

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
        return [*super().__dir__(), *(key for key in attributes_of(self) if isinstance(key, str))]

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {slot: getattr(self, slot) for slot in Foreign.__slots__[1:]}

    def __copy__(self) -> Foreign:
        made = Foreign(self.name)
        for slot, value in self.__getstate__()[1].items():
            setattr(made, slot, value)
        return made

    def __repr__(self) -> str:
        return f"Foreign({printable(self.name[:200])})"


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
    return layer_attributes(foreign.name, foreign.args, state) or {}


def is_module(attributes: Mapping[Any, Any]) -> bool:
    """Whether these are the attributes of an `nn.Module`."""
    return (
        isinstance(attributes.get("_modules"), DICTS)
        and isinstance(attributes.get("_parameters"), DICTS)
        and isinstance(attributes.get("_buffers"), DICTS)
    )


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
    if is_module(attributes):
        return attributes["_modules"] or attributes["_parameters"] or None
    candidates = [foreign.pickle_entries, foreign.pickle_items]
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
    if attributes and _is_tensor_wrapper(foreign) and foreign.state is None:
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
