"""Simpler forms of a loaded value: its tensors by name, and its tree without foreign objects."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ivalue import limits
from ivalue.errors import UnsupportedValueError, brief
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import loaded_torch
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.values.foreign import MODULE_TABLES, Foreign, attributes_of, is_module, plain_form
from ivalue.values.identity_dict import DICTS
from ivalue.values.keys import KeyGuard
from ivalue.values.libraries import extra_entries_of, generated_modules
from ivalue.values.objects import Box, Object
from ivalue.values.tree.structure import Entries, EntriesOf, Rebuilder, children
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, Visit, Walker, at_once

_ROOT_NAME = "tensor"
_WRAPPERS = (Foreign, Box)
_TRANSIENT_BUFFERS = "_non_persistent_buffers_set"
_BYTES_OF_AN_ENTRY, _BYTES_OF_A_KEY = 8, 32
_USUAL_NAME = 200


OpenBytes = Callable[[bytes], Any]
"""Returns the value that was saved as these bytes, or None if they are no more than bytes."""


def state_dict(
    value: Any, open_bytes: OpenBytes | None = None, entries_of: EntriesOf | None = None
) -> dict[str, Any]:
    """Return the tensors in `value` by dotted path. `entries_of` is `state_entries` by default."""
    flattener = _Flattener(open_bytes, entries_of or state_entries)
    flattener.run({SAME_PLACE: value} if is_tensor(value) or type(value) is bytes else value)
    flat = dict(flattener.found)
    if len(flat) < len(flattener.found):
        for name, tensor in flattener.found:
            if flat[name] is not tensor:
                raise UnsupportedValueError(f"two different tensors would be named {brief(name)}")
    return flat


def state_entries(node: Any) -> Entries | None:
    """Like `children`, but a module has only its state dict and any other weights."""
    if not isinstance(node, Foreign):
        if isinstance(node, Object):
            return [*node._state_attributes(), *node._other_weights()]
        return _program_entries(node) if (held := children(node)) is None else held
    if not is_module(attributes := attributes_of(node)):
        return children(node)
    # Most modules have only parameters, and need no list.
    entries: Entries = attributes["_parameters"].items()
    if attributes["_buffers"]:
        entries = [*entries, *_persistent_buffers(attributes)]
    if (extra_entries := extra_entries_of(node.name)) is not None:
        entries = [*entries, *extra_entries(node.name, attributes)]
    if "__codegen__" in attributes:
        entries = [*entries, *generated_modules(attributes)]
    modules = attributes["_modules"]
    return [*entries, *modules.items()] if modules else entries


def all_entries(node: Any) -> Entries | None:
    """Like `state_entries`, with a module's other buffers, attributes and constants too."""
    entries = state_entries(node)
    if isinstance(node, Object):
        others = [*vars(node).items(), *node._constants()]
    elif isinstance(node, Foreign) and is_module(attributes := attributes_of(node)):
        others = [*attributes["_buffers"].items(), *attributes.items()]
    else:
        return entries
    entries = list(entries or ())
    taken = {key for key, _ in entries if type(key) is str}.union(MODULE_TABLES)
    return entries + [(key, part) for key, part in others if type(key) is str and key not in taken]


def _persistent_buffers(attributes: Mapping[Any, Any]) -> Entries:
    buffers: Entries = attributes["_buffers"].items()
    if not (isinstance(hidden := attributes.get(_TRANSIENT_BUFFERS), set) and hidden):
        return buffers
    return [each for each in buffers if type(each[0]) is not str or each[0] not in hidden]


def _program_entries(node: Any) -> Entries | None:
    """Look into what no file gives, but a program may keep its tensors in."""
    if (torch := loaded_torch()) is not None and isinstance(node, torch.nn.Module):
        entries: Entries = torch.nn.Module.state_dict(node, keep_vars=True).items()
        return entries
    if isinstance(node, Mapping):
        return node.items()
    fields = getattr(type(node), "__dataclass_fields__", None)
    return fields and [(name, getattr(node, name, None)) for name in fields]


_Span = tuple[int, int, int]
"""Where the tensors of a node start and stop among those found, and the length of its prefix."""


class _Flattener(Walker[_Span]):
    """Names the tensors. A shared part is walked once; after that its names get a new prefix."""

    def __init__(self, open_bytes: OpenBytes | None, entries_of: EntriesOf) -> None:
        super().__init__()
        self._open_bytes, self._entries_of = open_bytes, entries_of
        self.found: list[tuple[str, Any]] = []
        self._prefix = ""
        """That of the node to be visited next: the steps to it, each with its dot."""
        self._repeats = self._long_bytes = 0

    def visit(self, node: Any) -> Visit[_Span]:
        found, prefix = self.found, self._prefix
        start, position = len(found), -1
        for key, child in self._entries_of(node) or ():
            position += 1  # `enumerate` costs a tenth of the whole on nodes of a few entries
            if (cls := type(child)) in ATOMS or cls is bytearray or child is UNDEFINED:
                if cls not in (bytes, bytearray) or self._open_bytes is None:
                    continue
                if (child := self._open_bytes(child)) is None:
                    continue
            if type(key) is str:
                name = prefix + key
            elif key is SAME_PLACE:
                name = prefix[:-1] if prefix else _ROOT_NAME
            else:
                name = prefix + step_text(key, position)
            if len(name) > _USUAL_NAME:
                self._charge(name)
            if cls is not Foreign and is_tensor(child):
                found.append((name, child))
            else:
                self._prefix = name = prefix if key is SAME_PLACE else name + "."
                yield key, child
        return start, len(found), len(prefix)

    def revisit(self, node: Any, result: _Span) -> _Span:
        start, stop, old_length = result
        self._repeats += stop - start
        limits.current().check("repeats", self._repeats, "the number of paths to shared tensors")
        path = self._prefix[:-1]
        for old_name, tensor in self.found[start:stop]:
            self.found.append((name := path + old_name[old_length - 1 :], tensor))
            if len(name) > _USUAL_NAME:
                self._charge(name)
        return result

    def cycle(self, node: Any) -> Visit[_Span]:
        return at_once((0, 0, 0))

    def _charge(self, name: str) -> None:
        self._long_bytes += sys.getsizeof(name)
        stored = (len(self._seen) + len(self.found) - self._repeats) * _BYTES_OF_AN_ENTRY
        limits.current().check_inflation(stored, self._long_bytes, "the text of the tensor names")


def step_text(key: Any, position: int) -> str:
    """Format one step of a dotted name. A key with no text of its own goes by its position."""
    if isinstance(key, str) or (type(key) is int and key.bit_length() < 64):
        return str(key)
    is_simple = isinstance(key, tuple) and len(key) <= 6 and ATOMS.issuperset(map(type, key))
    return brief(key) if is_simple or type(key) in ATOMS else str(position)


def to_plain(value: Any) -> Any:
    """Return the same tree with every foreign object, and every Object, as dicts and lists.

    An instance becomes the dict of its attributes, a subclass of dict or list its entries, a call
    its arguments, and a bare class or function its name. No tensor is copied.
    """
    return PlainRebuilder().run(value)


class PlainRebuilder(Rebuilder):
    """The walk behind `to_plain`."""

    def __init__(self) -> None:
        super().__init__()
        self._key_guard = KeyGuard()

    def visit(self, node: Any) -> Visit[Any]:
        if isinstance(node, Object):
            return self.fill(self.remember(node, {}), vars(node))
        if isinstance(node, _WRAPPERS):
            return self._unwrapped(node)
        return self._tuple(node) if isinstance(node, tuple) else super().visit(node)

    def _tuple(self, node: tuple[Any, ...]) -> Visit[Any]:
        """Keep a tuple that is plain already, so that it still serves as a key."""
        rebuilt = yield from super().visit(node)
        return node if all(map(operator.is_, rebuilt, node)) else rebuilt

    def _unwrapped(self, node: Foreign | Box) -> Visit[Any]:
        form = node._payload if isinstance(node, Box) else plain_form(node)
        if type(form) in DICTS:
            return self.fill(self.remember(node, type(form)()), form)
        return self.stand_in(node, form)

    def stand_in(self, node: Any, form: Any) -> Visit[Any]:
        """Rebuild `form` in the place of `node`."""
        # The shell stands for the object from the start, since its parts may point back at it.
        if type(form) is list:
            shell = self.remember(node, [])
            shell += yield from self.rebuilt(enumerate(form))
            return shell
        return (yield SAME_PLACE, form)

    def key(self, original: Any, rebuilt: Any, position: int) -> Any:
        if type(rebuilt) in ATOMS or rebuilt is original:
            return rebuilt
        # A foreign object hashes by identity, so no reader has weighed what it holds.
        self._key_guard.allow_for(_BYTES_OF_A_KEY)
        if self._key_guard.check_all([rebuilt]):
            return rebuilt
        name = original.name if isinstance(original, Foreign) else type(original).__name__
        return f"{name}#{position}"
