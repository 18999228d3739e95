"""A session with its guards, and which of several are worth their copy of the weights."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from ivalue.ir.guards import Check, Guard
from ivalue.ir.program import State
from ivalue.operators.kernel_table import Function
from ivalue.runtime.engine.history import value_at

SMALL_BYTES = 8 << 20
"""With fewer weights, a variant for fixed sizes may be kept beside one for all sizes."""
_MOST_VARIANTS = 12
_MOST_BYTES = 1 << 30


class Variant(NamedTuple):
    function: Function
    """Returns MISS for a call that fails a guard. If it raises, it has changed nothing."""
    guards: list[Guard]
    state: list[State]
    owner: weakref.ref[Any]
    """The module that it was built for. Its forks fit it too."""
    is_fixed: bool
    """It takes the sizes and numbers of one call as given."""
    assumes: bool
    """It takes some branches on sizes as given, and fails where they go the other way."""
    weight_bytes: int

    def fits_weights_of(self, owner: Any) -> bool:
        weights = (it for it in self.guards if it.check is Check.WEIGHT)
        return all(value_at(owner, it.path) is it.expected for it in weights)

    def covers(self, earlier: Variant) -> bool:
        """Whether it serves the calls of an earlier variant, whose sizes went into its own."""
        if self.is_fixed or (self.assumes and not earlier.is_fixed):
            return False
        theirs = {it.path: it for it in earlier.guards}
        return all(_admits(it, theirs[it.path]) for it in self.guards if it.path in theirs)


def _admits(guard: Guard, earlier: Guard) -> bool:
    wide, narrow = guard.expected, earlier.expected
    if guard.check is Check.CLASS and earlier.check is Check.EQUALS:
        return type(narrow) is wide
    if guard.check is not earlier.check:
        return False
    if guard.check is Check.TYPE:
        sizes = zip(wide.shape, narrow.shape, strict=False)
        is_alike = wide.dtype is narrow.dtype and len(wide.shape) == len(narrow.shape)
        return is_alike and all(a == b for a, b in sizes if isinstance(a, int))
    if guard.check is Check.CONTENTS:
        return bool(wide.tobytes() == narrow.tobytes())
    return wide is narrow or (guard.check not in (Check.IS, Check.WEIGHT) and bool(wide == narrow))


def with_variant(variants: Sequence[Variant], new: Variant) -> tuple[Variant, ...]:
    """Return the variants to keep once there is a new one, the newest first."""
    kept, total = [new], new.weight_bytes
    for old in variants:
        is_faster = old.is_fixed and old.weight_bytes <= SMALL_BYTES
        has_user = any(map(old.fits_weights_of, (new.owner(), old.owner())))
        has_room = len(kept) < 2 or total + old.weight_bytes <= _MOST_BYTES
        if has_user and has_room and (is_faster or not new.covers(old)):
            kept.append(old)
            total += old.weight_bytes
    # Those for fixed sizes go first, since another can stand in for them.
    return (new, *sorted(kept[1:], key=lambda it: it.is_fixed)[: _MOST_VARIANTS - 1])
