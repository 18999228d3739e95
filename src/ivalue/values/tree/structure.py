"""What holds what: the children of each sort of value, and copies made on that knowledge."""

from __future__ import annotations

import copy
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

import numpy as np

from ivalue.errors import UnsupportedValueError
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.info import HAVE_INFO, set_tensor_info, tensor_info
from ivalue.values.class_registry import blank, find_by_class
from ivalue.values.identity_dict import CONTAINERS, DICTS
from ivalue.values.tree.node import Entries as Entries, Node, attribute_entries
from ivalue.values.tree.tuples import fields_of, tuple_like
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, Visit, Walker, at_once

EntriesOf = Callable[[Any], Entries | None]

_COLLECTIONS = (list, tuple, set, frozenset, deque)
_MUTABLE = (*DICTS, list, deque)


def is_namespace(value: object) -> bool:
    """Whether `value` is nothing but its attributes, as `argparse.Namespace` is."""
    argparse_namespace = getattr(sys.modules.get("argparse"), "Namespace", None)
    return type(value) in (types.SimpleNamespace, argparse_namespace)


def is_object_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "O"


def children(node: Any) -> Entries | None:
    """Return `(key, child)` for all that `node` holds, as a user would reach it; None for a leaf.

    The key of an attribute is an `Attribute`; a wrapper has one child, keyed `SAME_PLACE`. A cell
    is borrowed for reading until its entries are exhausted. The keys of a dict are not children.
    """
    if isinstance(node, DICTS):
        return node.items()
    if is_tensor(node):
        return None
    if isinstance(node, tuple) and type(node) is not tuple and (fields := fields_of(node)):
        return attribute_entries(zip(fields, node, strict=True))
    if isinstance(node, _COLLECTIONS):
        return enumerate(node)
    if isinstance(node, Node):
        return node._tree_children()
    if is_namespace(node):
        return attribute_entries(vars(node).items())
    if is_object_array(node):
        return enumerate(node.flat)
    if isinstance(node, slice):
        bounds = {"start": node.start, "stop": node.stop, "step": node.step}
        return (
            None
            if ATOMS.issuperset(map(type, bounds.values()))
            else attribute_entries(bounds.items())
        )
    entry = find_by_class(type(node))
    if entry is not None and entry.form == "dataclass":
        return attribute_entries(entry.get_state(node).items())
    if entry is not None and entry.form == "custom_class" and hasattr(node, "__setstate__"):
        return [(SAME_PLACE, entry.get_state(node))]
    return None


def _is_bare_tensor(node: Any) -> bool:
    return is_tensor(node) and id(node) not in HAVE_INFO


class _Contents(Walker[None]):
    def __init__(self, entered: tuple[type, ...], entries_of: EntriesOf) -> None:
        super().__init__()
        self._entered, self._entries_of = entered, entries_of
        self.found: dict[int, Any] = {}

    def visit(self, node: Any) -> Visit[None]:
        found, entered = self.found, self._entered
        found[id(node)] = node
        for key, child in self._entries_of(node) or ():
            if type(child) in ATOMS:
                continue
            if isinstance(child, entered) and not _is_bare_tensor(child):
                yield key, child
            else:
                found[id(child)] = child

    def cycle(self, node: Any) -> Visit[None]:
        return at_once(None)


def contents(
    root: Any, entered: tuple[type, ...] = CONTAINERS, entries_of: EntriesOf = children
) -> list[Any]:
    """Return `root` and each object below it once, parents first, but for numbers and strings.

    Only instances of `entered` are looked into.
    """
    if not isinstance(root, entered) or _is_bare_tensor(root):
        return [root]
    walker = _Contents(entered, entries_of)
    walker.run(root)
    return list(walker.found.values())


def _all_entries(node: Any) -> Entries:
    if isinstance(node, Node):
        return node._tree_contents() or ()
    entries = children(node)
    if entries is None:
        return [(SAME_PLACE, tensor_info(node).attributes)] if id(node) in HAVE_INFO else ()
    if not isinstance(node, DICTS):
        return entries
    extras = getattr(node, "__dict__", None) or None, getattr(node, "default_factory", None)
    return chain(entries, zip(repeat(SAME_PLACE), (*node, *extras)))


def reachable(root: Any) -> list[Any]:
    """Like `contents`, but miss nothing: enter every object, keys, and all fields of a Foreign."""
    return contents(root, (object,), _all_entries)


class Rebuilder(Walker[Any]):
    """Copies the containers of a value, keeping their classes, their sharing and their cycles.

    Override `leaf` to replace what they hold, or `visit` to replace containers too.
    """

    def leaf(self, node: Any) -> Any:
        """Return what stands in the copy for a tensor, or for any other object with no children."""
        return node

    def blob(self, data: bytes) -> Any:
        """Return what stands in the copy for bytes. Numbers and strings stay as they are."""
        return data

    def key(self, original: Any, rebuilt: Any, position: int) -> Any:
        """Return what stands in the copy for a dict key or a set member that is not an atom."""
        return rebuilt

    def cycle(self, node: Any) -> Visit[Any]:
        # Only immutable nodes get here. The mutable one on the way back has its copy by now.
        return self.visit(node)

    def rebuilt(self, entries: Entries) -> Visit[Any]:
        """Visit `entries` and return the list of their results."""
        results = []
        for key, child in entries:
            if (cls := type(child)) in ATOMS:
                results.append(self.blob(child) if cls is bytes else child)
            else:
                results.append((yield key, child))
        return results

    def fill(self, target: Any, source: Any) -> Visit[Any]:
        """Put the rebuilt entries of the mapping `source` into `target`, and return it."""
        for position, (key, child) in enumerate(source.items()):
            new_key = key if type(key) in ATOMS else self.key(key, (yield key, key), position)
            if (cls := type(child)) in ATOMS:
                target[new_key] = self.blob(child) if cls is bytes else child
            else:
                target[new_key] = yield key, child
        if len(target) != len(source):
            raise UnsupportedValueError("two keys of a dict would become one")
        return target

    def visit(self, node: Any) -> Visit[Any]:
        if isinstance(node, _MUTABLE):
            return self._mutable_container(node)
        if is_tensor(node):
            return at_once(self.leaf(node))
        if isinstance(node, Node):
            return node._tree_copy(self)
        if is_namespace(node):
            return self.with_attributes(self.remember(node, type(node)()), node)
        entries = children(node)
        return at_once(self.leaf(node)) if entries is None else self._assembled(node, entries)

    def with_attributes(self, shell: Any, node: Any) -> Visit[Any]:
        """Give `shell` the rebuilt attributes of `node`, and return it."""
        values = yield from self.rebuilt(attribute_entries(vars(node).items()))
        vars(shell).update(zip(vars(node), values, strict=True))
        return shell

    def _mutable_container(self, node: Any) -> Visit[Any]:
        is_built_in = type(node) in (dict, list, OrderedDict)
        shell = self.remember(node, type(node)() if is_built_in else copy.copy(node))
        shell.clear()
        if isinstance(node, DICTS):
            yield from self.fill(shell, node)
        else:
            shell.extend((yield from self.rebuilt(enumerate(node))))
        if getattr(node, "__dict__", None):  # such as the _metadata of a state dict
            yield from self.with_attributes(shell, node)
        return shell

    def _assembled(self, node: Any, entries: Entries) -> Visit[Any]:
        entry = find_by_class(type(node))
        if entry is not None and entry.set_state is not None:
            shell = self.remember(node, blank(entry.cls))
            entry.set_state(shell, (yield SAME_PLACE, entry.get_state(node)))
            return shell
        if is_object_array(node):
            array = self.remember(node, node.copy())
            set_tensor_info(array, tensor_info(node))
            for at, item in enumerate((yield from self.rebuilt(entries))):
                array.reshape(-1)[at] = item
            return array
        items = yield from self.rebuilt(entries)
        if isinstance(node, tuple):
            return tuple_like(node, items)
        if isinstance(node, set | frozenset):
            members = type(node)(map(self.key, node, items, range(len(node))))
            if len(members) != len(node):
                raise UnsupportedValueError("two members of a set would become one")
            return members
        return slice(*items)


class Substitution(Rebuilder):
    """Copies lists, dicts and tuples, with `replace(x)` in place of each other object in them."""

    def __init__(self, replace: Callable[[Any], Any]) -> None:
        super().__init__()
        self._replace = replace

    def visit(self, node: Any) -> Visit[Any]:
        return super().visit(node) if isinstance(node, CONTAINERS) else at_once(self._replace(node))
