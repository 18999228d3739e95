"""Simpler forms of a loaded value: its tensors by name, and its tree without foreign objects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ivalue import limits
from ivalue.errors import UnsupportedValueError, brief
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import loaded_torch
from ivalue.tensors.records import UNDEFINED
from ivalue.values.foreign import Foreign, attributes_of, is_module, plain_form
from ivalue.values.identity_dict import DICTS
from ivalue.values.objects import Box, Object
from ivalue.values.structure import Entries, Rebuilder, children
from ivalue.values.walker import ATOMS, SAME_PLACE, Visit, Walker, at_once

_Named = list[tuple[str | None, Any]]
_ROOT_NAME = "tensor"


def state_dict(value: Any) -> dict[str, Any]:
    """Return every tensor in `value` under its dotted path. No tensor is copied.

    A module gives its parameters and persistent buffers, named as by torch's own `state_dict`.
    A tensor that several paths reach appears under each; a bare tensor is named "tensor".
    """
    flat: dict[str, Any] = {}
    for path, tensor in _Flattener().run(value):
        name = _ROOT_NAME if path is None else path
        if flat.setdefault(name, tensor) is not tensor:
            raise UnsupportedValueError(f"two different tensors would be named {brief(name)}")
    return flat


def state_entries(node: Any) -> Entries | None:
    """Like `children`, but a module has only what belongs in its state dict."""
    if isinstance(node, Object):
        return node._state_attributes()
    attributes: Mapping[Any, Any] = {}
    if isinstance(node, Foreign):
        attributes = attributes_of(node)
    elif (torch := loaded_torch()) is not None and isinstance(node, torch.nn.Module):
        attributes = vars(node)
    if not is_module(attributes):
        return children(node)
    transient = attributes.get("_non_persistent_buffers_set")
    transient = transient if isinstance(transient, set) else ()
    buffers = [entry for entry in attributes["_buffers"].items() if entry[0] not in transient]
    return [*attributes["_parameters"].items(), *buffers, *attributes["_modules"].items()]


class _Flattener(Walker[_Named]):
    def __init__(self) -> None:
        super().__init__()
        self._repeats = 0
        self._read = self._spelled = 0
        self._limits = limits.current()

    def revisit(self, node: Any, result: _Named) -> _Named:
        self._repeats += len(result)
        self._limits.check("repeats", self._repeats, "the number of paths to shared tensors")
        return result

    def cycle(self, node: Any) -> Visit[_Named]:
        return at_once([])

    def visit(self, node: Any) -> Visit[_Named]:
        if is_tensor(node):
            return [] if node is UNDEFINED else [(None, node)]
        named: _Named = []
        for position, (key, child) in enumerate(state_entries(node) or ()):
            if type(child) in ATOMS:
                continue
            if type(key) is str and child is not UNDEFINED and is_tensor(child):
                named.append((key, child))
                self._read += 8
                continue
            inner = yield key, child
            if key is SAME_PLACE:
                named += inner
            elif inner:
                step = step_text(key, position)
                self._charge(step, len(inner))
                named += [(step if rest is None else f"{step}.{rest}", t) for rest, t in inner]
        return named

    def _charge(self, step: str, uses: int) -> None:
        """Bound the text that long or deep paths add to many names."""
        self._read += 8
        self._spelled += (len(step) + 64) * uses
        self._limits.check_inflation(self._read, self._spelled, "the text of the tensor names")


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

    def visit(self, node: Any) -> Visit[Any]:
        if isinstance(node, Object):
            return self.fill(self.remember(node, {}), vars(node))
        if isinstance(node, Foreign | Box):
            return self._unwrapped(node)
        return super().visit(node)

    def _unwrapped(self, node: Foreign | Box) -> Visit[Any]:
        form = node._payload if isinstance(node, Box) else plain_form(node)
        # The shell stands for the object from the start, since its parts may point back at it.
        if type(form) in DICTS:
            return (yield from self.fill(self.remember(node, type(form)()), form))
        if type(form) is list:
            shell = self.remember(node, [])
            shell += yield from self.rebuilt(enumerate(form))
            return shell
        return (yield SAME_PLACE, form)

    def key(self, original: Any, rebuilt: Any, position: int) -> Any:
        if type(rebuilt) in ATOMS or rebuilt is original:
            return rebuilt
        try:
            hash(rebuilt)
        except TypeError:  # it became a dict or a list
            name = original.name if isinstance(original, Foreign) else type(original).__name__
            return f"{name}#{position}"
        return rebuilt
