"""Share work that releases the interpreter's lock between threads.

Where no thread can be started, as during a save at exit, the caller's own does all the work.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

BYTES_PER_THREAD = 2 << 20
_most_threads = 8


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_cores(processes: int) -> None:
    """Keep this process, one of that many at work, to its share of the cores."""
    global _most_threads
    _most_threads = min(_most_threads, max(core_count() // processes, 1))


def in_parallel(work: Callable[[T], R], items: Sequence[T], nbytes: int) -> list[R]:
    """Return the result of `work` for each item, on as many threads as `nbytes` are worth.

    The first item is always done by the calling thread.
    """
    wanted = min(_most_threads, len(items), nbytes // BYTES_PER_THREAD)
    return on_threads(work, items, wanted if wanted < 2 else min(wanted, core_count()))


def on_threads(work: Callable[[T], R], items: Sequence[T], count: int) -> list[R]:
    """Like `in_parallel`, on up to `count` threads: work that waits needs no core for each."""
    if (count := min(count, len(items))) < 2:
        return list(map(work, items))
    results: list[Any] = [None] * len(items)
    numbers, failures = iter(range(1, len(items))), list[BaseException]()

    def drain(*first: int) -> None:
        try:
            for number in chain(first, numbers):
                if failures:
                    return
                results[number] = work(items[number])
        except BaseException as failure:
            failures.append(failure)

    helpers = []
    with suppress(RuntimeError):
        for _ in range(count - 1):
            (helper := threading.Thread(target=drain)).start()
            helpers.append(helper)
    drain(0)
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return results
