"""Equality, identity, hashing and aliasing of typed payloads, by torch's rules."""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ivalue.errors import KindError
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.tensors.devices import Device, Stream
from ivalue.tensors.dlpack import transient_array
from ivalue.tensors.storage import storage_key, storage_keys
from ivalue.tensors.tensor_record import UNDEFINED, TensorRecord
from ivalue.types.kinds import Kind
from ivalue.values.class_registry import type_name
from ivalue.values.identity_dict import CONTAINERS, IdentityDict
from ivalue.values.leaves import classify, own_type
from ivalue.values.texts import LONG
from ivalue.values.tree.structure import reachable
from ivalue.values.tree.walker import Visit, Walker, at_once

INLINE = frozenset({Kind.NONE, Kind.DOUBLE, Kind.INT, Kind.BOOL, Kind.DEVICE})
"""The kinds that torch holds by value. All others are handles to something shared."""

_BY_VALUE = INLINE | {Kind.COMPLEX, Kind.STRING, Kind.BLOB, Kind.STREAM, Kind.ENUM, Kind.STORAGE}
_PLAIN = frozenset({type(None), bool, int, float, str})
_CONTAINER_KINDS = frozenset({Kind.TUPLE, Kind.LIST, Kind.DICT})
_OVERLAPPING = _CONTAINER_KINDS | {Kind.TENSOR, Kind.OBJECT, Kind.STORAGE}


def kind_of(payload: Any) -> Kind:
    """Return the kind of an item of a container, without looking inside it."""
    if (own := own_type(payload)) is not None:
        return own.kind or Kind.OPAQUE
    if isinstance(payload, CONTAINERS):
        is_list = isinstance(payload, list)
        return Kind.LIST if is_list else Kind.TUPLE if isinstance(payload, tuple) else Kind.DICT
    try:
        typed = classify(payload)
    except TypeError:
        return Kind.OPAQUE
    return (typed and typed[0].kind) or Kind.OPAQUE


def _comparable(kind: Kind, payload: Any) -> Any:
    """Return what decides the equality of a payload that is compared by value."""
    if type(payload) in _PLAIN:
        return payload
    match kind:
        case Kind.DEVICE:
            return Device(payload)
        case Kind.STREAM:
            return Stream(payload.device, payload.stream_id)
        case Kind.ENUM:
            is_python = hasattr(type(payload), "__members__")
            return type_name(type(payload)) if is_python else payload.type.name, payload.name
        case Kind.STORAGE:
            return storage_key(payload)
    return payload


def is_same(kind: Kind, left: Any, right: Any) -> bool:
    """Torch's `is` for two payloads of one kind: handles by identity, inline values by value."""
    if kind in INLINE:
        return bool(_comparable(kind, left) == _comparable(kind, right))
    return left is right


def elementwise_equal(left: Any, right: Any) -> Any:
    """Compare two tensors element by element, giving a tensor of bools."""
    if left is UNDEFINED or right is UNDEFINED:
        raise KindError("the undefined tensor cannot be compared; use is_same")
    dense = [side.to_dense() if isinstance(side, TensorRecord) else side for side in (left, right)]
    try:
        if all(map(is_torch_tensor, dense)):
            return dense[0] == dense[1]
        return np.equal(transient_array(dense[0]), transient_array(dense[1]), out=...)
    except (ValueError, TypeError, RuntimeError) as error:
        raise KindError(f"these tensors cannot be compared: {error}") from None


class _Equality(Walker[bool]):
    """Walks pairs. Each node is `(kind, left, right)`."""

    def identity(self, node: Any) -> Hashable:
        return id(node[1]), id(node[2])

    def cycle(self, node: Any) -> Visit[bool]:
        return at_once(True)

    def visit(self, node: Any) -> Visit[bool]:
        kind, left, right = node
        if kind not in _CONTAINER_KINDS:
            return _leaves_equal(kind, left, right)
        if left is right and kind is not Kind.TUPLE:
            return True
        if len(left) != len(right):
            return False
        keys: Iterable[Any] = range(len(left))
        if kind is Kind.DICT:
            keys, left, right = left, list(left.values()), _values_under(left, right)
            if right is None:
                return False
        if (settled := _plain_items_equal(left, right)) is not None:
            return settled
        for key, mine, theirs in zip(keys, left, right, strict=True):
            inner = kind_of(mine)
            if inner is not kind_of(theirs):
                return False
            if is_same(inner, mine, theirs):
                continue
            if inner in INLINE or not (yield key, (inner, mine, theirs)):
                return False
        return True


def _values_under(keys: Collection[Any], entries: Any) -> list[Any] | None:
    """Return the value that `entries` has for each of `keys`, or None if it lacks one."""
    if {*map(type, keys), *map(type, entries)} != {str}:
        # Python takes 1, 1.0 and True for one key; torch does not.
        entries = IdentityDict(((kind_of(key), key), value) for key, value in entries.items())
        keys = [(kind_of(key), key) for key in keys]
    has_all = all(map(entries.__contains__, keys))
    return list(map(entries.__getitem__, keys)) if has_all else None


def _plain_items_equal(left: Sequence[Any], right: Sequence[Any]) -> bool | None:
    """Compare all items at once, or return None unless Python's `==` is right for each pair.

    On a long list of numbers this is ten times faster than the walker, and as fast as torch.
    """
    classes = list(map(type, left))
    distinct = set(classes)
    # A long string may be repeated, and the walker compares it only once.
    if str in distinct and max([len(item) for item in left if type(item) is str]) >= LONG:
        return None
    if not distinct <= _PLAIN or classes != list(map(type, right)):
        return None
    # `==` on lists takes one NaN for equal to itself.
    return all(map(operator.eq, left, right)) if float in distinct else [*left] == [*right]


def _leaves_equal(kind: Kind, left: Any, right: Any) -> bool:
    if kind is Kind.TENSOR:
        each = elementwise_equal(left, right)
        if (count := int(np.prod(each.shape))) != 1:
            raise KindError(f"the truth of comparing {count} elements is ambiguous; use equals")
        return bool(each)
    if kind in _BY_VALUE or type(left) is type(right) is int:  # one too large to be an INT
        return bool(_comparable(kind, left) == _comparable(kind, right))
    return left is right


def payloads_equal(kind: Kind, left: Any, right: Any) -> bool:
    """Torch's `==` for two payloads of one kind."""
    if kind not in _CONTAINER_KINDS:
        return _leaves_equal(kind, left, right)
    settled = None if left is right or kind is Kind.DICT else _plain_items_equal(left, right)
    return _Equality().run((kind, left, right)) if settled is None else settled


class _TupleHash(Walker[int]):
    """Python's hash of the tuple, with our hash in place of each item that is not plain."""

    def visit(self, node: Any) -> Visit[int]:
        items = list(node)
        for at, item in enumerate(node):
            if isinstance(item, tuple):
                items[at] = yield at, item
            elif type(item) not in _PLAIN:
                items[at] = hash_payload(kind_of(item), item)
        return hash(tuple(items))


def hash_payload(kind: Kind, payload: Any) -> int:
    """Torch's hash: by value for numbers, strings, devices and tuples; by identity for tensors."""
    if type(payload) in _PLAIN or kind in INLINE or kind is Kind.STRING:
        return 0 if payload is None else hash(_comparable(kind, payload))
    if kind is Kind.TUPLE:
        is_plain = _PLAIN.issuperset(map(type, payload))
        return hash(tuple(payload)) if is_plain else _TupleHash().run(payload)
    if kind in (Kind.TENSOR, Kind.STORAGE):
        return id(payload) if kind is Kind.TENSOR else hash(storage_key(payload))
    raise KindError(f"a value of kind {kind.name} is not hashable")


def alias_keys(kind: Kind, payload: Any) -> list[Hashable]:
    """Return a key for each thing that a payload shares with its aliases, the main one last."""
    if kind in INLINE:
        return []
    if kind is Kind.TENSOR:
        return storage_keys(payload)
    return [storage_key(payload) if kind is Kind.STORAGE else ("object", id(payload))]


def keys_of(nodes: list[Any]) -> set[Hashable]:
    """Return the alias keys of the tensors, storages, containers and objects among `nodes`."""
    return {
        key
        for node in nodes
        if (kind := kind_of(node)) in _OVERLAPPING and not (kind is Kind.TUPLE and not node)
        for key in alias_keys(kind, node)
    }


def payloads_overlap(left: Any, right: Any) -> bool:
    """Whether something that can be reached from one side aliases something on the other."""
    # Walking makes temporary containers. Both lists stay alive, so that no id is used twice.
    sides = reachable(left), reachable(right)
    mine, theirs = map(keys_of, sides)
    return not mine.isdisjoint(theirs)
