"""Pair what one value lost with what the other gained, where only the name changed."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from ivalue.errors import format_path
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.refs import TensorRef, slices_of
from ivalue.values.diff.matching import canonical
from ivalue.values.diff.report import Difference
from ivalue.values.plain_forms import state_entries
from ivalue.values.tree.walker import ATOMS, Visit, Walker, at_once

_SAMPLE, _MOST_TRIES = 64, 8


class _Fingerprint(Walker[int]):
    """Hashes a few elements of each tensor in a value. Zero says that it holds none."""

    def cycle(self, node: Any) -> Visit[int]:
        return at_once(0)

    def visit(self, node: Any) -> Visit[int]:
        if is_tensor(node):
            tensor = canonical(node)
            return hash((dtype_of(tensor), tuple(tensor.shape), _sample(tensor))) | 1
        total = 0
        for key, child in state_entries(node) or ():
            if type(child) not in ATOMS:
                total += yield key, child
        return total and hash(total) | 1


def _sample(tensor: Any) -> bytes:
    """Return the start of the first row."""
    if not isinstance(tensor, np.ndarray | TensorRef) or not tensor.size:
        return b""
    box = tuple(range(1) for _ in tensor.shape[1:]) + tuple(
        range(min(size, _SAMPLE)) for size in tensor.shape[-1:]
    )
    array = tensor.read_box(box) if isinstance(tensor, TensorRef) else tensor[slices_of(box)]
    return bytes(array.tobytes())


def with_renames(found: list[Difference], agree: Callable[[Any, Any], bool]) -> list[Difference]:
    """Return `found` with one difference for each pair that holds the same tensors."""
    removed = [at for at, each in enumerate(found) if each.kind == "removed"]
    added = [at for at, each in enumerate(found) if each.kind == "added"]
    if not (removed and added):
        return found
    fingerprint, results = _Fingerprint().run, dict(enumerate(found))
    # Many biases are all zeros, so those that keep the end of their name are paired first.
    for ending in _ending, lambda each: None:
        candidates: dict[Any, deque[int]] = defaultdict(deque)
        for at in filter(results.__contains__, added):
            if mark := fingerprint(found[at].right):
                candidates[mark, ending(found[at])].append(at)
        for at in removed:
            if (old := results[at]).kind == "renamed":
                continue
            queue = candidates[fingerprint(old.left), ending(old)]
            tried = islice(queue, _MOST_TRIES)
            twin = next((other for other in tried if agree(old.left, found[other].right)), None)
            if twin is not None:
                queue.remove(twin)
                new = results.pop(twin)
                results[at] = old._replace(
                    kind="renamed",
                    right=new.right,
                    detail=f"now {format_path(new.path)}",
                    new_path=new.path,
                )
    return list(results.values())


def _ending(difference: Difference) -> str | None:
    return difference.name.rpartition(".")[2]
