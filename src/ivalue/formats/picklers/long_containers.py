"""Long lists and dicts of plain data: loss curves, vocabularies, the records of a log.

Where no part is shared they need no memo, so Python's own pickler can write them.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, KeysView
from itertools import chain
from pickle import EMPTY_LIST, PROTO, STOP, Pickler
from typing import Any

SMALL_TUPLE = 8
"""A tuple of this many atoms is spelled out each time, whether or not Python shares it."""

_ATOMS = frozenset({type(None), bool, int, float, str})
_PLAIN = _ATOMS | {list, dict, tuple}
_USUAL_TEXT = 64


def plain_parts(container: Any, levels: int, written: KeysView[Any]) -> set[int] | None:
    """Return the ids of the lists and dicts inside `container`, if it needs no memo; else None.

    They may nest `levels` deep, and may not be among the ids `written`.
    """
    inner: set[int] = set()
    lists, dicts = ([], [container]) if type(container) is dict else ([container], [])
    for _ in range(levels + 1):
        by_class = _plain_by_class(lists, dicts, map(dict.values, dicts))
        if by_class is None or not _are_small_tuples(by_class[tuple]):
            return None
        lists, dicts = by_class[list], by_class[dict]
        parents = lists + dicts
        if not parents:
            return inner
        expected = len(inner) + len(parents)
        inner.update(map(id, parents))
        if len(inner) < expected or not written.isdisjoint(inner):
            return None
    return None


def _plain_by_class(*groups: Iterable[Iterable[Any]]) -> dict[type, list[Any]] | None:
    """Sort out what some containers hold. None if a part is not plain, or too large to repeat."""
    by_class: dict[type, list[Any]] = {cls: [] for cls in _PLAIN}
    for group in groups:
        items = list(chain.from_iterable(group))
        if not (classes := set(map(type, items))) <= _PLAIN:
            return None
        if len(classes) == 1:
            by_class[classes.pop()] += items
        else:
            for item in items:
                by_class[type(item)].append(item)
    numbers, texts = by_class[int] or [0], by_class[str]
    is_narrow = min(numbers) >= -(2**63) and max(numbers) < 2**64
    return by_class if is_narrow and sum(map(len, texts)) <= _USUAL_TEXT * len(texts) else None


def _are_small_tuples(tuples: list[tuple[Any, ...]]) -> bool:
    if max(map(len, tuples), default=0) > SMALL_TUPLE:
        return False
    by_class = _plain_by_class(tuples)
    return by_class is not None and not any(by_class[cls] for cls in _PLAIN - _ATOMS)


def encode_items(container: Any) -> bytes:
    """Return what fills a list or dict that `plain_parts` accepts."""
    pickler = Pickler(stream := io.BytesIO(), 2)
    pickler.fast = True  # with a memo, the bytes would depend on which strings Python shares
    pickler.dump(container)
    return stream.getvalue()[len(PROTO + b"\2" + EMPTY_LIST) : -len(STOP)]
