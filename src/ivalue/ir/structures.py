"""How a result, or a piece of state, comes apart into single tensors and numbers: its leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ivalue.ir.primitives import tuple_class
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import DictType, ListType, TensorType, Type
from ivalue.values.type_checks import is_of_type


@dataclass(frozen=True)
class Leaf:
    """One value of the graph: a tensor, a number, or a list or dict that has no fixed form."""

    type: Type


@dataclass(frozen=True, eq=False)
class Fixed:
    """A value that never differs, such as None. It has no leaf."""

    value: Any


@dataclass(frozen=True)
class Group:
    """A tuple or list, whose `keys` are its positions, or a dict."""

    type: Type
    keys: tuple[Any, ...]
    parts: tuple[Structure, ...]


@dataclass(frozen=True)
class OneOf:
    """A value of several forms, such as None before the first call and a tensor after it.

    Its leaves are a bool for each form but the last, which is true if the value has that form, and
    then those of every form. The leaves of the forms that it does not have are placeholders.
    """

    forms: tuple[Structure, ...]


Structure = Leaf | Fixed | Group | OneOf
_ZEROS: dict[Type, Any] = {model.INT: 0, model.SCALAR: 0, model.FLOAT: 0.0, model.BOOL: False}


def leaves(structure: Structure, name: str = "") -> Iterator[tuple[str, Type]]:
    """Yield the dotted name and the type of each leaf, depth first."""
    match structure:
        case Leaf(type):
            yield name, type
        case Group(_, keys, parts):
            for key, part in zip(keys, parts, strict=True):
                yield from leaves(part, f"{name}.{key}" if name else str(key))
        case OneOf(forms):
            yield from ((f"{name}.is_form{at}", model.BOOL) for at in range(len(forms) - 1))
            is_one = sum(next(leaves(form), None) is not None for form in forms) == 1
            for at, form in enumerate(forms):
                yield from leaves(form, name if is_one else f"{name}.form{at}")


def placeholder(type: Type) -> Any:
    """Return some value of a leaf's type, for where none is read. Sizes that may vary are 0."""
    if isinstance(type, TensorType):
        shape = [size if isinstance(size, int) else 0 for size in type.shape or ()]
        return np.broadcast_to(np.zeros((), (type.dtype or DType.float32).numpy), shape)
    if isinstance(type, ListType | DictType):
        return [] if isinstance(type, ListType) else {}
    return _ZEROS.get(type)


Flattener = Callable[[Any], list[Any] | None]


def flatten(structure: Structure, value: Any) -> list[Any] | None:
    """Return the leaves of a value, or None if it does not have this structure."""
    return flattener(structure)(value)


def flattener(structure: Structure) -> Flattener:
    """Return `flatten` for one structure, with all that does not depend on the value done."""
    match structure:
        case Leaf(type):
            return _leaf_flattener(type)
        case Fixed(fixed):
            return lambda value: [] if is_same_constant(value, fixed) else None
        case Group(type, keys, parts):
            cls = {DictType: dict, ListType: list}.get(type.__class__, tuple)
            return partial(_flat_group, cls, keys, list(map(flattener, parts)))
        case OneOf(forms):
            stand_ins = [[placeholder(type) for _, type in leaves(form)] for form in forms]
            choices = []
            for at, form in enumerate(forms):
                flags = [it == at for it in range(len(forms) - 1)]
                before, after = chain(flags, *stand_ins[:at]), chain(*stand_ins[at + 1 :])
                choices.append((flattener(form), list(before), list(after)))
            return partial(_flat_choice, choices)


def _leaf_flattener(type: Type) -> Flattener:
    last: Any = None  # the dtype and shape that last passed, which the next array usually has

    def flat(value: Any) -> list[Any] | None:
        nonlocal last
        key = (value.dtype, value.shape) if value.__class__ is np.ndarray else None
        if key is None or key != last:
            if not is_of_type(value, type):
                return None
            last = key
        return [value]

    return flat


def _flat_group(cls: Any, keys: tuple[Any, ...], parts: list[Flattener], value: Any) -> Any:
    if not isinstance(value, cls) or keys != keys_of(value):
        return None
    flat = []
    for key, part in zip(keys, parts, strict=True):
        if (found := part(value[key])) is None:
            return None
        flat += found
    return flat


def _flat_choice(choices: list[tuple[Flattener, list[Any], list[Any]]], value: Any) -> Any:
    for form, before, after in choices:
        if (found := form(value)) is not None:
            # A placeholder that is a list or dict may be changed in place.
            return [*map(_fresh, before), *found, *map(_fresh, after)]
    return None


def _fresh(leaf: Any) -> Any:
    return leaf.copy() if leaf.__class__ in (list, dict) else leaf


def rebuild(structure: Structure, flat: Iterator[Any]) -> Any:
    """Return the value whose leaves come next in `flat`."""
    match structure:
        case Leaf():
            return next(flat)
        case Fixed(value):
            return value
        case Group(type, keys, parts):
            items = [rebuild(part, flat) for part in parts]
            if isinstance(type, DictType):
                return dict(zip(keys, items, strict=True))
            return items if isinstance(type, ListType) else tuple.__new__(tuple_class(type), items)
        case OneOf(forms):
            flags = [*(bool(next(flat)) for _ in forms[1:]), True]
            return [rebuild(form, flat) for form in forms][flags.index(True)]


def keys_of(container: Any) -> tuple[Any, ...]:
    return tuple(container if isinstance(container, dict) else range(len(container)))


def is_same_constant(value: Any, fixed: Any) -> bool:
    if isinstance(fixed, np.ndarray) and isinstance(value, np.ndarray):
        is_alike = value.shape == fixed.shape and value.dtype == fixed.dtype
        return is_alike and np.array_equal(value, fixed)
    return value is fixed or (value.__class__ is fixed.__class__ and bool(value == fixed))
