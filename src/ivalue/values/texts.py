"""Compare long strings once, however often a value repeats them."""

from __future__ import annotations

from typing import Any

LONG = 1024


class TextPool:
    """Gives equal long strings one object, so that `==` and dict look-ups decide by identity."""

    def __init__(self) -> None:
        self._by_value: dict[Any, Any] = {}
        # Each original is kept beside its twin, so that no other object can take its id.
        self._by_id: dict[int, tuple[Any, Any]] = {}

    def shared(self, value: Any) -> Any:
        """Return the one object for a long str or bytes; anything else is itself."""
        if (type(value) is not str and type(value) is not bytes) or len(value) < LONG:
            return value
        if id(value) not in self._by_id:
            self._by_id[id(value)] = self._by_value.setdefault(value, value), value
        return self._by_id[id(value)][0]

    def differ(self, left: Any, right: Any) -> bool:
        """Whether two atoms of one class are unequal."""
        if (type(left) is str or type(left) is bytes) and len(left) >= LONG:
            return self.shared(left) is not self.shared(right)
        return bool(left != right)
