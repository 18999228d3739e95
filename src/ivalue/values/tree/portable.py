"""How our own classes take part in `copy.deepcopy` and `pickle`."""

from __future__ import annotations

from typing import Any, Self, SupportsIndex

from ivalue.values.tree.node import Node


class Portable(Node):
    """Hands both jobs to the walker, which keeps `tensor_info` and needs no recursion.

    Both are imported on use, since most programs need neither.
    """

    __slots__ = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        from ivalue.values.tree.copying import deep_copy

        copied: Self = deep_copy(self, memo)
        return copied

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        from ivalue.values.tree.pickling import reduce_value

        return reduce_value(self)
