"""How the harmless classes of the standard library and NumPy are taken apart for a pickle."""

from __future__ import annotations

import pathlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ivalue.tensors.basics import is_masked_array
from ivalue.tensors.info import TensorInfo, set_tensor_info
from ivalue.types import model
from ivalue.values.foreign import Foreign
from ivalue.values.leaves import classify
from ivalue.values.tree.structure import is_namespace


class Name(NamedTuple):
    """A class or function that the writer itself vouches for."""

    module: str
    name: str


class Recipe(NamedTuple):
    """What a reader does to make an object: call something, then fill what that returns."""

    callee: Any
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: Iterable[Any] | None = None
    entries: Iterable[tuple[Any, Any]] | None = None
    is_new: bool = False
    """Call `__new__` of the callee, not the callee."""
    keywords: dict[str, Any] | None = None


def name_of(named: Any) -> Name:
    return Name(named.__module__ or named.__self__.__module__, named.__qualname__)


def recipe_of(value: Any) -> Recipe | None:
    """Return the recipe of an instance of a well-known class; None for anything else."""
    cls = type(value)
    if isinstance(value, bytearray):
        return Recipe(name_of(bytearray), (bytes(value),))
    if isinstance(value, set | frozenset):
        order = _SetOrder()
        callee = name_of(set if isinstance(value, set) else frozenset)
        return Recipe(callee, (sorted(value, key=order.key),))
    if isinstance(value, Counter):
        return Recipe(name_of(Counter), entries=value.items())
    if isinstance(value, OrderedDict):
        # The attributes of a subclass mean nothing without it, and may mirror its entries.
        state = {k: v for k, v in vars(value).items() if cls is OrderedDict or k == "_metadata"}
        return Recipe(name_of(OrderedDict), state=state or None, entries=value.items())
    if isinstance(value, defaultdict):
        return Recipe(name_of(defaultdict), (value.default_factory,), entries=value.items())
    if is_namespace(value):
        return Recipe(name_of(cls), state=vars(value))
    if isinstance(value, pathlib.PurePath):
        # Python 3.13 keeps these classes in a module that earlier versions lack.
        base = next(base for base in cls.__mro__ if base.__module__.startswith("pathlib"))
        return Recipe(Name("pathlib", base.__name__), (str(value),))
    if cls.__module__ == "zoneinfo" and getattr(value, "key", None):
        return Recipe(name_of(cls), (value.key,))
    if cls.__module__ == "uuid":
        return Recipe(name_of(cls), state={"int": value.int}, is_new=True)
    return _reduced(value) if _reduces_harmlessly(value) else None


def array_recipe(array: Any) -> Recipe:
    """Return the recipe of an array that is to come back as a NumPy array."""
    return _reduced(array if _reduces_harmlessly(array) else np.asarray(array))


def _reduces_harmlessly(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return type(value) in (np.ndarray, np.matrix, np.recarray) or _is_masked(value)
    if type(value).__module__.partition(".")[0] == "numpy":
        generators = np.random.RandomState, np.random.Generator, np.random.BitGenerator
        seeds = np.random.SeedSequence
        return isinstance(value, (np.generic, np.dtype, seeds, *generators))
    if (type(value).__module__, type(value).__name__) == ("torch._C", "Generator"):
        return True
    is_opaque = (classify(value) or (None,))[0] is model.OPAQUE
    return is_opaque and type(value).__module__ != "zoneinfo"


def _is_masked(array: Any) -> bool:
    """Whether this is a masked array of the sort that `load` gives back."""
    is_masked = is_masked_array(array) and type(array) is np.ma.MaskedArray
    return is_masked and array.baseclass is np.ndarray and array.dtype.kind not in "OV"


def _reduced(value: Any) -> Recipe:
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        # The padding between fields holds whatever was in that memory before.
        fields, value = value, np.zeros(value.shape, value.dtype)
        _copy_fields(np.asarray(fields), value)
        value = value[()] if isinstance(fields, np.void) else value.view(type(fields))
    # Below protocol 4, a time forgets which it is of the two that a change of clocks repeats.
    callee, arguments, *rest = value.__reduce_ex__(4 if hasattr(type(value), "fold") else 2)
    named = tuple(name_of(each) if isinstance(each, type) else each for each in arguments)
    if type(value).__module__.startswith(("numpy.random", "numpy.ma")):
        named, *rest = _with_numpy_arrays((named, *rest))
    return Recipe(name_of(callee), named, *rest)


def _copy_fields(source: Any, target: Any) -> None:
    if source.dtype.names is None:
        target[...] = source
    for name in source.dtype.names or ():
        _copy_fields(source[name], target[name])


def _with_numpy_arrays(state: Any) -> Any:
    """Keep the arrays in the state of an object from becoming tensors, which it would refuse."""
    if type(state) is dict:
        return {key: _with_numpy_arrays(part) for key, part in state.items()}
    if type(state) is tuple:
        return tuple(map(_with_numpy_arrays, state))
    if type(state) is np.ndarray:
        set_tensor_info(state := state.view(), TensorInfo(is_numpy_array=True))
    return state


class _SetOrder:
    """Orders the members of a set, whose own order changes from one process to the next."""

    def __init__(self) -> None:
        self._keys: dict[int, tuple[str, Any]] = {}

    def key(self, member: Any, depth: int = 16) -> tuple[str, Any]:
        if id(member) not in self._keys:
            self._keys[id(member)] = type(member).__name__, self._rank(member, depth)
        return self._keys[id(member)]

    def _rank(self, member: Any, depth: int) -> Any:
        if isinstance(member, tuple | frozenset):
            keys = [self.key(item, depth - 1) for item in member] if depth else []
            return keys if isinstance(member, tuple) else sorted(keys)
        if isinstance(member, str | bytes | int):
            return member
        return member.name if isinstance(member, Foreign) else repr(member)
