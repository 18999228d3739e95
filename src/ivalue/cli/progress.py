"""Progress of long work, shown on a terminal only."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ivalue.errors import printable

_SHORTEST_SHOWN = 64 << 20


@contextmanager
def byte_progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    """Give a function to call with each count of bytes done, out of `total`."""
    if total < _SHORTEST_SHOWN or not sys.stderr.isatty():
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=printable(label), total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update
