"""`diff`: what differs between two values, and by how much."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ivalue.api.nested_files import NestedFiles
from ivalue.errors import UsageError, describe
from ivalue.values.diff.differences import Options, differences
from ivalue.values.diff.report import Difference, Differences
from ivalue.values.identity_dict import DICTS


def diff(
    left: Any,
    right: Any,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    sort: Literal["relative"] | None = None,
    depth: int | None = None,
    progress: Callable[[int], object] | None = None,
) -> Differences:
    """Return the list of the differences of two value trees; empty if there are none.

    Floats agree where `abs(left - right) <= atol + rtol * abs(right)`. With a tolerance, float
    tensors are compared by value whatever their precision. Integers must always be equal.
    `sort="relative"` puts first the tensors that moved most. With a `depth`, the result has totals
    for the tensors whose dotted names share that many steps. `progress` is called with the size in
    bytes of each tensor of `left` that has been compared.
    """
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise UsageError(f"tolerances must be finite and not negative, got {rtol} and {atol}")
    if sort not in (None, "relative"):
        raise UsageError(f"sort must be 'relative' or None, got {describe(sort)}")
    if depth is not None and not (isinstance(depth, int) and depth >= 0):
        raise UsageError(f"depth must be a whole number from 0 up, got {describe(depth)}")
    left, right = map(_tensors_if_open, (left, right))
    found = differences(left, right, Options(rtol, atol, depth, progress, NestedFiles().open))
    if sort is not None:
        found.sort(key=_movement, reverse=True)
        found.totals.sort(key=lambda total: total.relative or 0, reverse=True)
    return found


def _tensors_if_open(value: Any) -> Any:
    """Let what `ivalue.open` returns, and any other mapping that is no dict, stand for a dict."""
    return dict(value) if isinstance(value, Mapping) and not isinstance(value, DICTS) else value


def _movement(difference: Difference) -> float:
    """Rank what has no figure after all tensors that moved, and step counters last."""
    if difference.is_counter:
        return -2
    return -1 if difference.relative is None else difference.relative
