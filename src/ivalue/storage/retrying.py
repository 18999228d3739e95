"""Try again what a network may have caused."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from ivalue.errors import RemoteError

R = TypeVar("R")

CONNECTIONS = 16
_PAUSES = (0.05, 0.25, 1.0, 3.0)
_LONGEST_PAUSE = 30


class TransientError(Exception):
    """A failure that may pass. `pause` is how many seconds the server asked for."""

    def __init__(self, cause: str, pause: float = 0) -> None:
        super().__init__(cause)
        self.pause = pause


def retried(attempt: Callable[[], R]) -> R:
    """Return the result of `attempt`, which is repeated while it raises TransientError."""
    pauses = iter(_PAUSES)
    while True:
        try:
            return attempt()
        except TransientError as failure:
            if (pause := next(pauses, None)) is None:
                raise RemoteError(f"{failure}, after {len(_PAUSES) + 1} tries") from None
            time.sleep(max(pause, min(failure.pause, _LONGEST_PAUSE)))


def changed() -> RemoteError:
    return RemoteError("the file changed while it was being read; open it again")
