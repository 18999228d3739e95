"""Track, during a run, the arrays that may or may not share memory in torch.

Where an operator has no rule for its strides, a later `reshape` may be a view in torch or a copy.
We copy, and refuse a write to either side for as long as the other is alive. The same goes for
`conj`, which is a view in torch. Compiled code drops each value after its last use, so a write
that nothing could observe passes.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np

from ivalue.errors import OperatorError

_ADVICE = 'load the model with tensors="torch"'
_unknown: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_partners: dict[int, weakref.WeakValueDictionary[int, Any]] = {}


def _root(array: Any) -> Any:
    """Return the array that owns the memory. `as_strided` puts another object in between."""
    held = array
    while (held := getattr(held, "base", None)) is not None:
        array = held if isinstance(held, np.ndarray) else array
    return array


def mark_unknown(arrays: Iterable[Any]) -> None:
    """Note that torch may lay these arrays, and so their views, out in another way."""
    for array in arrays:
        if sum(size > 1 for size in array.shape) > 1:
            root = _root(array)
            _unknown[id(root)] = root


def is_unknown(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.size > 1 and id(_root(array)) in _unknown


def only_splits(old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether a reshape joins no dimensions, and so is a view whatever the strides."""
    return set(accumulate(old, mul)) <= {1, *accumulate(new, mul)}


def link(source: Any, copy: Any) -> None:
    """Note that in torch `copy` may be a view of `source`."""
    roots = _root(source), _root(copy)
    group = _partners.get(id(roots[0]), weakref.WeakValueDictionary())
    for root in roots:
        if id(root) not in _partners:
            group[id(root)], _partners[id(root)] = root, group
            weakref.finalize(root, _partners.pop, id(root)).atexit = False


def check_write(arrays: Iterable[Any]) -> None:
    if _partners and any(len(_partners.get(id(_root(it)), ())) > 1 for it in arrays):
        raise OperatorError(
            "cannot tell what else this write would change in torch, where `conj`, `reshape` or "
            f"`contiguous` may have given a view; {_ADVICE}"
        )


def check_addressed(array: Any) -> None:
    if is_unknown(array):
        raise OperatorError(f"the strides that torch gives this tensor are not known; {_ADVICE}")
