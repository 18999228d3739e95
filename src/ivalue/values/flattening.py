"""Simpler forms of a loaded value: its tensors by name, and its tree without foreign objects."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.errors import UnsupportedValueError, brief
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import loaded_torch
from ivalue.tensors.records import UNDEFINED
from ivalue.values.foreign import Foreign, attributes_of, is_module, plain_form
from ivalue.values.identity_dict import DICTS
from ivalue.values.keys import KeyGuard
from ivalue.values.objects import Box, Object
from ivalue.values.structure import Entries, Rebuilder, children
from ivalue.values.torch_layers import is_quantized, packed_entries
from ivalue.values.walker import ATOMS, SAME_PLACE, Visit, Walker, at_once

_ROOT_NAME = "tensor"
_WRAPPERS = (Foreign, Box)
_TRANSIENT_BUFFERS = "_non_persistent_buffers_set"
_BYTES_OF_AN_ENTRY, _BYTES_OF_A_KEY, _BYTES_OF_A_STEP = 8, 32, 64


def state_dict(value: Any) -> dict[str, Any]:
    """Return every tensor in `value` under its dotted path. No tensor is copied.

    A module gives its parameters and persistent buffers, named as by torch's own `state_dict`.
    A tensor that several paths reach appears under each; a bare tensor is named "tensor".
    """
    return _Flattener().run(value).named()


def state_entries(node: Any) -> Entries | None:
    """Like `children`, but a module has only what belongs in its state dict."""
    if isinstance(node, Object):
        return node._state_attributes()
    if not isinstance(node, Foreign):
        return _program_entries(node) if (held := children(node)) is None else held
    if not is_module(attributes := attributes_of(node)):
        return children(node)
    entries = [*attributes["_parameters"].items()]
    if buffers := attributes["_buffers"]:
        transient = attributes.get(_TRANSIENT_BUFFERS)
        hidden = transient if isinstance(transient, set) else ()
        entries += [
            each for each in buffers.items() if type(each[0]) is not str or each[0] not in hidden
        ]
    if is_quantized(node.name):
        entries += packed_entries(node.name, attributes)
    entries += attributes["_modules"].items()
    return entries


def _program_entries(node: Any) -> Entries | None:
    """Look into what no file gives, but a program may keep its tensors in."""
    if (torch := loaded_torch()) is not None and isinstance(node, torch.nn.Module):
        entries: Entries = torch.nn.Module.state_dict(node, keep_vars=True).items()
        return entries
    if isinstance(node, Mapping):
        return node.items()
    fields = getattr(type(node), "__dataclass_fields__", None)
    return fields and [(name, getattr(node, name, None)) for name in fields]


class _Tree(NamedTuple):
    """The tensors below one node, whose names are spelled only once their size is known."""

    branches: list[tuple[object, Any]]
    """Each a step or SAME_PLACE, and a tensor or a tree that holds some."""
    tensors: int
    text_bytes: int

    def named(self) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        stack = [iter(self.branches)]
        steps: list[str] = []
        while stack:
            prefix = None
            for step, below in stack[-1]:
                if type(below) is _Tree:
                    stack.append(iter(below.branches))
                    steps.append("" if step is SAME_PLACE else f"{step}.")
                    break
                prefix = "".join(steps) if prefix is None else prefix
                if step is SAME_PLACE:
                    name = prefix[:-1] if prefix else _ROOT_NAME
                else:
                    name = f"{prefix}{step}"
                if flat.setdefault(name, below) is not below:
                    raise UnsupportedValueError(
                        f"two different tensors would be named {brief(name)}"
                    )
            else:
                stack.pop()
                del steps[-1:]
        return flat


class _Flattener(Walker[_Tree]):
    def __init__(self) -> None:
        super().__init__()
        self._repeats = self._entries = 0
        self._limits = limits.current()

    def run(self, root: Any) -> _Tree:
        tree = super().run({SAME_PLACE: root} if is_tensor(root) else root)
        stored = self._entries * _BYTES_OF_AN_ENTRY
        self._limits.check_inflation(stored, tree.text_bytes, "the text of the tensor names")
        return tree

    def revisit(self, node: Any, result: _Tree) -> _Tree:
        self._repeats += result.tensors
        self._limits.check("repeats", self._repeats, "the number of paths to shared tensors")
        return result

    def cycle(self, node: Any) -> Visit[_Tree]:
        return at_once(_Tree([], 0, 0))

    def visit(self, node: Any) -> Visit[_Tree]:
        branches: list[tuple[object, Any]] = []
        tensors = text_bytes = 0
        for position, (key, child) in enumerate(state_entries(node) or ()):
            if type(child) in ATOMS or child is UNDEFINED:
                continue
            count = 1
            if not is_tensor(child):
                child = yield key, child
                if not (count := child.tensors):
                    continue
                text_bytes += child.text_bytes
            if key is not SAME_PLACE:
                key = key if type(key) is str else step_text(key, position)
                text_bytes += len(key) * count
            branches.append((key, child))
            tensors += count
        self._entries += len(branches)
        return tuple.__new__(_Tree, (branches, tensors, text_bytes + _BYTES_OF_A_STEP * tensors))


def step_text(key: Any, position: int) -> str:
    """Spell one step of a dotted name. A key with no text of its own goes by its position."""
    if isinstance(key, str):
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
        self._key_guard.earn(_BYTES_OF_A_KEY)
        if self._key_guard.check_all([rebuilt]):
            return rebuilt
        name = original.name if isinstance(original, Foreign) else type(original).__name__
        return f"{name}#{position}"
