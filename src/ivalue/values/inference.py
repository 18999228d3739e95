"""Find the type of a Python value.

Where torch gives up (`[]`, mixed items, a cycle, a type too large to print) the item type is Any.
A container is its own payload, unless it holds something that must change, such as a NumPy scalar
or an IValue; then a copy holds the changed items.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from ivalue import limits
from ivalue.errors import ConversionError, describe
from ivalue.tensors.bridge import as_constant
from ivalue.types.caching import per_class
from ivalue.types.model import (
    ANY,
    OPAQUE,
    DictType,
    ListType,
    OptionalType,
    TupleType,
    Type,
    TypeVariable,
)
from ivalue.types.relations import has_variables, substitute, unify, with_parts
from ivalue.values.class_registry import type_name
from ivalue.values.identity_dict import CONTAINERS, DICTS
from ivalue.values.known_classes import class_check
from ivalue.values.leaves import FEW, classify, common_types, own_type
from ivalue.values.objects import Box
from ivalue.values.tree.structure import Substitution
from ivalue.values.tree.tuples import fields_of, tuple_like
from ivalue.values.tree.walker import Visit, Walker, at_once

Typed = tuple[Type, Any]

_EMPTY = TypeVariable("item of an empty container")
_HEAVIEST_PART = 4096
_MOST_GUESSES = 16  # each may read all of the value, where its parts are shared


@per_class
def _is_container(cls: type) -> bool:
    return issubclass(cls, CONTAINERS)


def infer(value: Any) -> Typed:
    """Return the type of `value` and its payload, or raise ConversionError with the path."""
    if not _is_container(type(value)):
        return _leaf(value)
    found = _small_type(value, levels=2)
    return Inference(None).infer(value) if found is None else (found, value)


def _small_type(value: Any, levels: int) -> Type | None:
    """Return the type of a few plain items, which need no walk, if `value` is no more than that.

    This saves a sixth of the time to box and send a small call, and more on many small records.
    """
    cls: type = type(value)
    if cls not in (list, tuple, dict) or not 0 < len(value) <= FEW or not levels:
        return None
    types = []
    for item in (*value, *value.values()) if cls is dict else value:
        if (found := own_type(item) or _small_type(item, levels - 1)) is None:
            return None
        types.append(found)
    return _container_type(cls, *types)


@lru_cache(maxsize=1024)
def _container_type(cls: type, *types: Type) -> Type:
    if cls is dict:
        return DictType(_common(types[: len(types) // 2]), _common(types[len(types) // 2 :]))
    return TupleType(types) if cls is tuple else ListType(_common(types))


def infer_loaded(value: Any, recorded: Mapping[int, Type]) -> Typed:
    """Like `infer`, for what a reader built: nothing is refused, and a dtype stays a dtype.

    `recorded` gives, by id, the types that the file records for its lists and dicts.
    """
    return Inference(recorded).infer(value)


def _leaf(value: Any) -> Typed:
    if isinstance(value, Box):
        return value._type, value._payload
    typed = classify(value)
    if typed is None:
        raise ConversionError(
            f"{describe(value)} has no IValue form "
            "(register its class, or wrap it with IValue.opaque)"
        )
    return typed


def _is_exact(found: Type) -> bool:
    return found.kind is not None and all(map(_is_exact, found.parts))


def _filled(partial: Type, sibling: Type) -> Type:
    """Give the empty containers in `partial` the item types that `sibling` has there."""
    if partial is _EMPTY:
        return sibling
    if isinstance(sibling, OptionalType):
        sibling = sibling.item
    if isinstance(partial, OptionalType):
        return with_parts(partial, [_filled(partial.item, sibling)])
    if type(partial) is not type(sibling) or len(partial.parts) != len(sibling.parts):
        return partial
    return with_parts(partial, list(map(_filled, partial.parts, sibling.parts)))


def _common(types: Iterable[Type]) -> Type:
    common, *others = dict.fromkeys(types) or [_EMPTY]
    for item in others:
        if has_variables(common) or has_variables(item):
            common, item = _filled(common, item), _filled(item, common)
        common = unify(common, item) or ANY
        if common is ANY:
            break
    return common


class Inference(Walker[Typed]):
    """The walk behind `infer`. With `recorded` types, it is that behind `infer_loaded`."""

    def __init__(self, recorded: Mapping[int, Type] | None) -> None:
        super().__init__()
        self._recorded = recorded
        self._deepest_part = limits.current().type_depth // 2
        self._met_empty = False
        self._guesses_left = _MOST_GUESSES
        self._cyclic_copy: Substitution | None = None
        self._texts: dict[int, tuple[Typed, object]] = {}

    def infer(self, value: Any) -> Typed:
        found, payload = self.run(value)
        return substitute(found, {_EMPTY.name: ANY}) if self._met_empty else found, payload

    def run(self, root: Any) -> Typed:
        found, payload = super().run(root)
        if self._cyclic_copy is not None and payload is not root:
            payload = self._cyclic_copy.run(root)
        return found, payload

    def cycle(self, node: Any) -> Visit[Typed]:
        self._cyclic_copy = self._cyclic_copy or Substitution(self._item_of_copy)
        return at_once((ANY, node))

    def _item_of_copy(self, value: Any) -> Any:
        """A value that contains itself is copied whole, so that the copy contains the copy."""
        try:
            return self._leaf(value)[1]
        except ConversionError:  # an attribute of a container, which is not one of its items
            return value

    def _leaf(self, value: Any) -> Typed:
        if isinstance(value, str | bytes):  # a subclass is copied, so only once for all its uses
            if id(value) not in self._texts:
                self._texts[id(value)] = _leaf(value), value
            return self._texts[id(value)][0]
        if self._recorded is None:
            return _leaf(value)
        typed = None if as_constant(value) is not None else classify(value)
        return typed or (OPAQUE, value)

    def _guess(self, items: Collection[Any]) -> Type | None:
        """Return the type of the first of many small containers, if all the others have it too."""
        first = None if self._recorded else _small_type(next(iter(items)), levels=2)
        if first is None or not self._guesses_left or not _is_exact(first):
            return None
        self._guesses_left -= 1
        return first if class_check(first).all(items) else None

    def _items(self, keys: Iterable[Any], items: Collection[Any]) -> Visit[Any]:
        """Return the type of each item, or of each class of them, and the payloads if changed."""
        is_long = len(items) > FEW and not isinstance(items, tuple)
        if is_long and (common := common_types(items)) is not None:
            return common, None
        if is_long and (guess := self._guess(items)) is not None:
            return [guess], None
        types, payloads, changed = [], [], False
        for key, item in zip(keys, items, strict=False):
            if (own := own_type(item)) is not None:
                types.append(own)
                payloads.append(item)
                continue
            if _is_container(type(item)):
                found, payload = yield key, item
            else:
                try:
                    found, payload = self._leaf(item)
                except ConversionError as error:
                    raise error.at(key) from None
            too_large = found.depth > self._deepest_part or found.weight > _HEAVIEST_PART
            types.append(ANY if too_large else found)
            payloads.append(payload)
            changed |= payload is not item
        return types, payloads if changed else None

    def visit(self, node: Any) -> Visit[Typed]:
        if self._recorded and id(node) in self._recorded:
            return self._recorded[id(node)], node
        if not _is_container(type(node)):
            return self._leaf(node)
        self._met_empty |= not node
        if isinstance(node, DICTS):
            key_types, keys = yield from self._items(node, node.keys())
            value_types, values = yield from self._items(node, node.values())
            found = DictType(*(_common(part) for part in (key_types, value_types)))
            if keys is None and values is None:
                return found, node
            return found, dict_like(node, zip(keys or node, values or node.values(), strict=True))
        types, items = yield from self._items(range(len(node)), node)
        if isinstance(node, list):
            return ListType(_common(types)), items or node
        fields = fields_of(node)
        name = None if fields is None else type_name(type(node))
        return TupleType(types, name, fields), tuple_like(node, items) if items else node


def dict_like(original: Any, entries: Iterable[tuple[Any, Any]]) -> Any:
    """Return a mapping of the class of `original` that holds `entries` in place of its own."""
    made = copy.copy(original)
    made.clear()
    for key, value in entries:
        made[key] = value
    if len(made) != len(original):
        raise ConversionError("two keys of a dict would become one")
    return made
