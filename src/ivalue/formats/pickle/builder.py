"""What the instructions of a pickle do to names and objects.

A name is a `Foreign` on the stack. Where it is one of the harmless or registered ones, calling it
runs a function of ours that checks the arguments; any other call only makes another `Foreign`.
"""

from __future__ import annotations

from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import count, repeat
from operator import is_
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ivalue.errors import ConversionError, Error, FormatError, brief, describe
from ivalue.formats.pickle.chains import Chains
from ivalue.formats.reading import Reading
from ivalue.formats.storages import id_text
from ivalue.values.class_registry import PROTOCOL_ATTRIBUTES
from ivalue.values.foreign import Foreign, Form
from ivalue.values.identity_dict import IdentityDict

AnyBytes = TypeVar("AnyBytes", bytes, bytearray)
Rule: TypeAlias = Callable[..., Any]
"""Is given the builder and the arguments of a call. Returns NotImplemented to leave it foreign."""
RUN_RULES: dict[Rule, Rule] = {}
"""For some rules, the form that is given the builder and the arguments of each of many calls."""
UNSET = object()
"""An entry of the memo that the pickle has skipped."""

_DICTS = (dict, OrderedDict, defaultdict, Counter)
_CONTAINERS = (*_DICTS, list, tuple, set, frozenset, deque, IdentityDict, Foreign)
_BAD_ARGUMENTS = (TypeError, ValueError, ArithmeticError, LookupError, RuntimeError, AttributeError)
_LONGEST_NAME, _FEW = 4096, 8


class Constant(NamedTuple):
    """The meaning of a name that is a value, such as `torch.float32`."""

    value: Any


Meanings: TypeAlias = Callable[[str], Rule | Constant | None]
"""Looks up a qualified name. None leaves it foreign."""
Persistent: TypeAlias = Callable[[Any], Any]
"""Returns what a persistent id refers to."""


def no_storages(saved_id: Any) -> Any:
    raise FormatError(
        "the pickle refers to storages that are not in this file; "
        "if it is the data.pkl of an unzipped checkpoint, open the zip itself"
    )


def only_named(builder: Builder, *arguments: Any) -> Any:
    """The rule of a class that is harmless as the argument of another rule, and is never called."""
    return NotImplemented


def expect(value: Any, *classes: type) -> Any:
    """Return an argument of a rule, which must be of exactly one of `classes`."""
    if type(value) not in classes:
        if (name := name_of(value)) and name.startswith("torch."):
            raise FormatError(
                f"expected {classes[0].__name__}, got the unknown name {brief(name)}; "
                "the file may be from a newer torch than this version of ivalue knows"
            )
        raise TypeError(f"expected {classes[0].__name__}, got {describe(value)}")
    return value


def name_of(value: Any) -> str | None:
    """Return the name of a bare class or function, or None for any other value."""
    return value.name if type(value) is Foreign and value.pickle_form == "global" else None


class Builder:
    """The objects of one pickle, while it runs."""

    def __init__(self, reading: Reading, meanings: Meanings, persistent: Persistent) -> None:
        self.reading, self.budget, self.persistent = reading, reading.budget, persistent
        self.protocol = 0
        self.memo: list[Any] = []
        self.replaced: dict[int, tuple[Any, Any]] = {}
        """By the id of each stand-in: it, and the object that took its place."""
        self.holders: set[type] = set(_CONTAINERS)
        """The classes of the objects made so far that hold others."""
        self.hidden: list[Any] = []
        """Lists and dicts of what tensors and arrays hold."""
        self.unfinished: dict[int, tuple[Any, Rule, bool]] = {}
        self.blobs: list[bytes | bytearray] = []
        """The runs of bytes made so far, in which an audit looks for further pickles."""
        self.meanings = meanings
        self._globals: dict[tuple[str, str], Any] = {}
        self._rules: dict[int, Rule] = {}
        self._memo_index: dict[int, int] = {}
        self._indexed = 0
        self._chains = Chains(self.budget)

    def decode_old_text(self, data: bytes) -> str | bytes:
        """Return a `str` of Python 2 as text if it is that, else as the bytes that it was."""
        try:
            return data if self.reading.encoding == "bytes" else data.decode(self.reading.encoding)
        except UnicodeDecodeError:
            return data

    def keep(self, data: AnyBytes) -> AnyBytes:
        if self.reading.audit is not None:
            self.blobs.append(data)
        return data

    def raw_bytes(self, value: Any) -> bytes:
        """Return an argument that is bytes, or was before `decode_old_text`, and pay for a copy."""
        self.budget.spend_bytes(len(expect(value, bytes, bytearray, str)))
        return value.encode(self.reading.encoding) if type(value) is str else bytes(value)

    def items(self, value: Any) -> list[Any]:
        """Return an argument that is a sequence as a new list."""
        self.budget.spend(len(expect(value, list, tuple)))
        return list(value)

    def find(self, module: Any, name: Any) -> Any:
        """Return what stands on the stack for a global."""
        if type(module) is not str or type(name) is not str:
            raise FormatError(f"expected the name of a global, got {brief((module, name))}")
        if self.protocol < 3:
            module, name = NAME_MAPPING.get(
                (module, name), (IMPORT_MAPPING.get(module, module), name)
            )
        if (module, name) not in self._globals:
            if len(module) + len(name) > _LONGEST_NAME:
                raise FormatError(f"the name {brief(module + name)} is too long to be a global")
            self.budget.spend_bytes(len(module) + len(name))
            self._globals[module, name] = self._new_global(
                module, f"{module}.{name}" if module else name
            )
        return self._globals[module, name]

    def _new_global(self, module: str, qualified: str) -> Any:
        meaning = self.meanings(qualified)
        if isinstance(meaning, Constant):
            return meaning.value
        found = Foreign(qualified, form="global", module=module)
        if meaning is None:
            self.reading.foreign_names[qualified] = None
        else:
            self._rules[id(found)] = meaning
        return found

    def call(self, callee: Any, arguments: Any, form: Form) -> Any:
        """Return the result of a rule, or else a Foreign that records the call."""
        if type(arguments) is not tuple:
            arguments = (arguments,)  # C++ writes the value of an enum bare
        elif len(arguments) > _FEW:
            self.budget.spend(len(arguments))
        rule = self._rules.get(id(callee))
        if rule is not None:
            try:
                made = rule(self, *arguments)
            except _BAD_ARGUMENTS as error:
                raise _refusal(callee.name, error) from None
            if made is not NotImplemented:
                return made
        return self.foreign(callee, arguments, form)

    def call_all(self, callees: Sequence[Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Like `call` for each, but calls of one function are made together where its rule can."""
        rule = RUN_RULES.get(self._rules.get(id(callee := callees[0])))  # type: ignore[arg-type]
        if rule is None or not all(map(is_, callees, repeat(callee))):
            return [self.call(*each, "call") for each in zip(callees, calls, strict=True)]
        try:
            made: list[Any] = rule(self, calls)
        except _BAD_ARGUMENTS as error:
            raise _refusal(callee.name, error) from None
        return made

    def foreign(self, callee: Any, arguments: tuple[Any, ...], form: Form) -> Foreign:
        """Record a call that is not made."""
        if type(callee) is not Foreign:
            raise FormatError(f"the pickle calls {describe(callee)}, which is no class or function")
        self.reading.foreign_names[callee.name] = None
        made = Foreign(callee.name, arguments, form=form, module=callee.pickle_module)
        if callee.pickle_form != "global":
            made.pickle_callee = callee
        return made

    def new(self, cls: Any, arguments: Any, keywords: Any = None) -> Any:
        if keywords is None or (type(keywords) is dict and not keywords):
            return self.call(cls, arguments, "new")
        if type(arguments) is not tuple or type(keywords) is not dict:
            raise FormatError(f"expected the arguments of a class, got {describe(keywords)}")
        self.budget.spend(len(arguments))
        made = self.foreign(cls, arguments, "new")
        made.pickle_kwargs = keywords
        return made

    def await_state(self, made: Any, finish: Rule, *, required: bool = False) -> Any:
        """Let `made` take a state, once: `finish(builder, made, state)` gives its replacement.

        If a `required` state never comes, `finish` is given an empty dict at the end.
        """
        self.unfinished[id(made)] = made, finish, required
        return made

    def stand_in(self, name: str, arguments: tuple[Any, ...], finish: Rule, form: Form) -> Any:
        """Like `await_state`, for an object that cannot be made before its state is known."""
        return self.await_state(Foreign(name, arguments, form=form), finish)

    def build(self, target: Any, state: Any) -> Any:
        """Give `target` its state, and return what stands in its place from now on."""
        for part in state if type(state) is tuple and len(state) == 2 else (state,):
            self.budget.spend(len(part) if type(part) in (tuple, list, dict) else 0)
        waiting = self.unfinished.pop(id(target), None)
        if waiting is not None:
            name = target.name if type(target) is Foreign else type(target).__name__
            try:
                made = waiting[1](self, target, state)
            except _BAD_ARGUMENTS as error:
                raise _refusal(name, error) from None
            if made is not NotImplemented:
                return self._replace(target, made)
            self.reading.foreign_names[name] = None
        if type(target) in (OrderedDict, Counter):
            self.set_attributes(target, state)
        elif _is_instance(target):
            target.state = state
        elif type(target) is not IdentityDict:
            raise FormatError(f"the pickle sets the state of {describe(target)}, which takes none")
        return target

    def set_attributes(self, target: Any, state: Any) -> None:
        """Fill the `__dict__` of a harmless object, hiding nothing that its class defines."""
        if _is_instance(state):  # a subclass of dict can serve as a __dict__
            state = state.pickle_entries or {}
        if not isinstance(state, dict):
            raise FormatError(
                f"expected the attributes of {describe(target)}, got {describe(state)}"
            )
        self.budget.spend(len(state))
        self.budget.check_all(state, target)
        names = [id_text(key) if type(key) is bytes else key for key in state]
        for name in names:
            if type(name) is str and _is_reserved(type(target), name):
                raise FormatError(f"{describe(target)} cannot have the attribute {brief(name)}")
        self.budget.fill(vars(target), names, list(state.values()))

    def _replace(self, old: Any, new: Any) -> Any:
        if new is not old:
            fresh = self.memo[self._indexed :]
            self._memo_index.update(zip(map(id, fresh), count(self._indexed)))
            self._indexed += len(fresh)
            at = self._memo_index.get(id(old))
            if at is not None and self.memo[at] is old:
                self.memo[at] = new
            self.replaced[id(old)] = old, new
            if id(old) in self._chains:  # what holds the stand-in will hold this
                self._chains.link(id(old), [id(new)])
        return new

    def note_unguarded(self, holder: Any, items: list[Any]) -> None:
        """Note the new items of a container that Python frees by plain recursion."""
        if held := [
            id(each) for each in items if _is_unguarded(each) or id(each) in self.unfinished
        ]:
            self._chains.link(id(holder), held)

    def extend(self, target: Any, items: list[Any]) -> None:
        if type(target) is list:
            target += items
        elif type(target) is deque:
            self.note_unguarded(target, items)
            target += items
        elif _is_instance(target):
            target.pickle_items = target.pickle_items or []
            target.pickle_items += items
        else:
            raise FormatError(f"the pickle appends to {describe(target)}, which is no list")

    def assign(self, target: Any, items: list[Any]) -> Any:
        """Set alternating keys and values, and return what stands for `target` from now on."""
        if _is_instance(target):
            entries = {} if target.pickle_entries is None else target.pickle_entries
            target.pickle_entries = self.assign(entries, items)
            return target
        if len(items) % 2 or not (type(target) in _DICTS or type(target) is IdentityDict):
            raise FormatError(f"the pickle sets entries of {describe(target)} that it cannot have")
        keys = items[::2]
        if type(target) is defaultdict:
            self.note_unguarded(target, items)
        if not self.budget.check_all(keys, target) and type(target) is not IdentityDict:
            target = self._replace(target, IdentityDict(target))
        try:
            self.budget.fill(target, keys, items[1::2])
        except _BAD_ARGUMENTS as error:
            raise _refusal("dict", error) from None
        return target

    def make_set(self, cls: type, items: list[Any]) -> Any:
        made = self.add(set(), items)
        if type(made) is Foreign:
            made.name = f"builtins.{cls.__name__}"
        return frozenset(made) if cls is frozenset and type(made) is set else made

    def add(self, target: Any, items: list[Any]) -> Any:
        """Add to a set. Arrays have no hash, so a set of them stays a Foreign around a list."""
        if type(target) is Foreign and target.name == "builtins.set" and target.args:
            self.extend(target.args[0], items)
            return target
        if type(target) is not set:
            raise FormatError(f"the pickle adds to {describe(target)}, which is no set")
        if not self.budget.check_all(items, target):
            return self._replace(target, Foreign("builtins.set", ([*target, *items],), form="call"))
        try:
            self.budget.fill(target, items)
        except _BAD_ARGUMENTS as error:
            raise _refusal("set", error) from None
        return target


def _is_reserved(cls: type, name: str) -> bool:
    return name in PROTOCOL_ATTRIBUTES or callable(getattr(cls, name, None))


def _is_instance(value: Any) -> bool:
    return type(value) is Foreign and value.pickle_form != "global"


def _is_unguarded(value: Any) -> bool:
    cls = type(value)
    return cls in (deque, defaultdict) or (cls is np.ndarray and value.dtype.hasobject)


def _refusal(name: str, error: Exception) -> Error:
    if isinstance(error, Error) and not isinstance(error, ConversionError):
        return error
    return FormatError(f"the pickle holds a damaged {name}: {str(error)[:300]}")
