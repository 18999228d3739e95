"""A mapping whose keys may be tensors."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.stored import stable_name
from ivalue.tensors.bridge import is_torch_tensor

_BY_IDENTITY, _TUPLE = object(), object()


def slot_of(key: Any) -> Hashable:
    """Return what an IdentityDict hashes and compares in place of `key`."""
    if isinstance(key, np.ndarray) or is_torch_tensor(key):
        return _BY_IDENTITY, id(key)
    slot: Hashable = _flat_slot(key) if isinstance(key, tuple) else key
    return slot


def _flat_slot(key: tuple[Any, ...]) -> Hashable:
    """Flatten nested tuples into one, which hashes and compares without recursion."""
    flat: list[Hashable] = []
    pending: list[Any] = [key]
    while pending:
        node = pending.pop()
        if isinstance(node, tuple):
            flat += _TUPLE, len(node)
            pending += node
            limits.current().check("repeats", len(flat) + len(pending), "the size of a key")
        else:
            flat.append(slot_of(node))
    return tuple(flat)


class _Concrete(ABCMeta):
    # Walks ask every node whether it is an IdentityDict, and the check of an ABC runs in Python.
    __instancecheck__ = type.__instancecheck__


@stable_name("ivalue")
class IdentityDict(MutableMapping[Any, Any], metaclass=_Concrete):
    """An ordered mapping that compares tensor keys by identity, and other keys as dict does."""

    __slots__ = ("__weakref__", "_entries")

    def __init__(self, entries: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = ()) -> None:
        self._entries: dict[Hashable, tuple[Any, Any]] = {}
        self.update(entries)

    def __getitem__(self, key: Any) -> Any:
        return self._entries[slot_of(key)][1]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._entries[slot_of(key)] = key, value

    def __delitem__(self, key: Any) -> None:
        del self._entries[slot_of(key)]

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return self._entries == IdentityDict(other)._entries

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), None, None, iter(self._entries.values())

    def __repr__(self) -> str:
        return f"IdentityDict({list(self._entries.values())})"


DICTS = (dict, IdentityDict)
"""The classes of the payload of a dict, for `isinstance`."""
CONTAINERS = (list, tuple, *DICTS)
"""The classes of the payloads of lists, tuples and dicts."""
