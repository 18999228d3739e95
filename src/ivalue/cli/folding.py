"""Which entries of a long container `inspect` leaves out."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from ivalue.tensors.basics import is_tensor
from ivalue.tensors.tensor_record import parts_of
from ivalue.values.foreign import Foreign
from ivalue.values.tree.structure import children
from ivalue.values.tree.walker import ATOMS, Visit, Walker, at_once

Entry = tuple[Any, Any]

_NUMBERS = re.compile(r"\d+")
_LONG_RUN, _SHOWN_OF_A_RUN, _MOST_SHOWN = 8, 2, 400
LONGEST_NAME = 300


def tensor_bytes(tensor: Any) -> int:
    return sum(part.nbytes for part in parts_of(tensor))


class Fold(NamedTuple):
    """A stretch of entries that is not shown, and the size of the tensors in it."""

    entries: int
    nbytes: int


class _Content(NamedTuple):
    nbytes: int = 0
    is_notable: bool = False


class Folder(Walker[_Content]):
    """Folds runs of like entries, but not those that hold a tensor whose id is `notable`."""

    def __init__(self, notable: Container[int]) -> None:
        super().__init__()
        self._notable = notable

    def fold(self, entries: list[Entry]) -> Iterator[tuple[int, Entry] | Fold]:
        """Yield each entry to show with its position, and a Fold for each stretch between them."""
        likenesses = [_likeness(*entry, is_table=len(entries) > _MOST_SHOWN) for entry in entries]
        totals, met = Counter(likenesses), Counter[Any]()
        shown = hidden = nbytes = 0
        for position, (entry, likeness) in enumerate(zip(entries, likenesses, strict=True)):
            met[likeness] += 1
            is_repeat = totals[likeness] > _LONG_RUN and met[likeness] > _SHOWN_OF_A_RUN
            if is_repeat or shown >= _MOST_SHOWN:
                content = _Content() if type(entry[1]) in ATOMS else self.run(entry[1])
                if not content.is_notable or shown >= 2 * _MOST_SHOWN:
                    hidden, nbytes = hidden + 1, nbytes + content.nbytes
                    continue
            if hidden:
                yield _stretch(entries, position, hidden, nbytes)
            shown, hidden, nbytes = shown + 1, 0, 0
            yield position, entry
        if hidden:
            yield _stretch(entries, len(entries), hidden, nbytes)

    def visit(self, node: Any) -> Visit[_Content]:
        if is_tensor(node):
            return _Content(tensor_bytes(node), id(node) in self._notable)
        nbytes, is_notable = 0, False
        for key, child in children(node) or ():
            if type(child) not in ATOMS:
                inner = yield key, child
                nbytes, is_notable = nbytes + inner.nbytes, is_notable or inner.is_notable
        return _Content(nbytes, is_notable)

    def revisit(self, node: Any, result: _Content) -> _Content:
        return result._replace(nbytes=0)

    def cycle(self, node: Any) -> Visit[_Content]:
        return at_once(_Content())


def _stretch(entries: list[Entry], end: int, count: int, nbytes: int) -> tuple[int, Entry] | Fold:
    """Fold the `count` entries before `end`, unless they take only one line themselves."""
    _, value = last = entries[end - 1]
    is_one_line = count == 1 and (type(value) in ATOMS or is_tensor(value))
    return (end - 1, last) if is_one_line else Fold(count, nbytes)


def _likeness(key: Any, value: Any, is_table: bool) -> tuple[Any, ...]:
    """What the members of one run have in common: all but the numbers in their names.

    The plain values of a very long table, such as a vocabulary, are alike whatever their names.
    """
    if is_table and type(value) in ATOMS:
        return (type(value),)
    name = _NUMBERS.sub("#", key[:LONGEST_NAME]) if isinstance(key, str) else None
    if type(value) is np.ndarray:
        return name, value.dtype, value.shape
    return name, value.name if type(value) is Foreign else type(value)
