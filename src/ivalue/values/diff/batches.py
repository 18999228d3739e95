"""Compare many small float tensors together, which saves NumPy's cost for each call.

This runs ahead of the walk that reports differences, and the walk looks its results up. Whatever
is left out here, such as a tensor with a NaN, is compared on its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.bridge import Array, loaded_torch
from ivalue.tensors.dlpack import checked_address, transient_array
from ivalue.values.diff.elements import NO_MISMATCH, Mismatch, Sums, beyond_tolerance
from ivalue.values.foreign import Foreign

_SMALL, _BATCH, _FEWEST = 2048, 1 << 15, 8
_ENTERED = (dict, list, tuple, Foreign)

_Pair = tuple[Any, Any, int]
"""Two tensors of one class, dtype and shape, and their number of elements."""

Compared = dict[tuple[int, int], tuple[Mismatch, int]]
"""By the ids of two tensors: how they differ, and their number of elements."""


def compare_small(left: Any, right: Any, rtol: float, atol: float, measure: bool) -> Compared:
    """Compare the small float tensors that two trees have in the same places."""
    compared: Compared = {}
    for pairs in _pairs_by_dtype(left, right).values():
        first = pairs[0][0]
        if len(pairs) >= _FEWEST and is_tensor(first) and dtype_of(first).category == "float":
            for batch in _batches(pairs):
                ours, theirs, sizes = zip(*batch, strict=True)
                found = _compare(_joined(ours), _joined(theirs), sizes, rtol, atol, measure)
                for (old, new, size), mismatch in zip(batch, found, strict=True):
                    if mismatch is not None:
                        compared[id(old), id(new)] = mismatch, size
    return compared


def _pairs_by_dtype(left: Any, right: Any) -> dict[Any, list[_Pair]]:
    torch = loaded_torch()
    of_torch = () if torch is None else (torch.Tensor, torch.nn.Parameter)
    found: dict[Any, list[_Pair]] = {}
    pending: list[Any] = [[(left, right)]]
    entered: set[int] = set()
    while pending:
        for ours, theirs in pending.pop():
            if (cls := type(ours)) is not type(theirs) or ours is theirs:
                continue
            if cls is np.ndarray:
                size = ours.size
            elif cls in of_torch:
                size = ours.numel() if _is_plain(ours, torch) and _is_plain(theirs, torch) else 0
            else:
                if isinstance(ours, _ENTERED) and id(ours) not in entered:
                    entered.add(id(ours))
                    pending.append(_inner_pairs(ours, theirs))
                continue
            if 0 < size <= _SMALL and ours.dtype is theirs.dtype and ours.shape == theirs.shape:
                found.setdefault(ours.dtype, []).append((ours, theirs, size))
    return found


def _inner_pairs(left: Any, right: Any) -> Any:
    if isinstance(left, Foreign):
        return [(left.state, right.state)]
    if not isinstance(left, dict):
        return zip(left, right, strict=False)
    # Other keys, and long ones, could be slow to compare.
    named = (key for key in left if type(key) is int or (type(key) is str and len(key) < 1000))
    return [(dict.get(left, key), dict.get(right, key)) for key in named]


def _is_plain(tensor: Any, torch: Any) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    return bool(is_dense and tensor.is_contiguous() and checked_address(tensor, tensor.nbytes))


def _batches(pairs: list[_Pair]) -> Iterator[list[_Pair]]:
    start = total = 0
    for at, (_, _, size) in enumerate(pairs, 1):
        total += size
        if total >= _BATCH or at == len(pairs):
            yield pairs[start:at]
            start, total = at, 0


def _joined(tensors: tuple[Any, ...]) -> Array:
    if isinstance(tensors[0], np.ndarray):
        return np.concatenate(tensors, axis=None)
    torch = loaded_torch()
    with torch.no_grad():
        return transient_array(torch._utils._flatten_dense_tensors(tensors))


def _compare(
    left: Array, right: Array, sizes: tuple[int, ...], rtol: float, atol: float, measure: bool
) -> list[Mismatch | None]:
    """Compare the runs of `sizes` elements in two flat arrays. None where one is not finite."""
    if not measure and left.tobytes() == right.tobytes():
        return [NO_MISMATCH] * len(sizes)
    left, right = left.astype(np.float64), right.astype(np.float64)
    starts = np.cumsum((0, *sizes[:-1]))
    errors = np.abs(left - right)
    differs = beyond_tolerance(errors, right, rtol, atol)
    if not (measure or differs.any()) and np.isfinite(errors.max()):
        return [NO_MISMATCH] * len(sizes)
    counts = np.add.reduceat(differs, starts, dtype=np.intp).tolist()
    largest = np.maximum.reduceat(errors * differs, starts)
    products = left * left, right * right, left * right, errors * errors
    sums = zip(*(np.add.reduceat(each, starts).tolist() for each in products), strict=True)
    figures = zip(counts, largest.tolist(), map(Sums._make, sums), strict=True)
    return [
        Mismatch._make(each) if is_finite else None
        for each, is_finite in zip(figures, np.isfinite(largest).tolist(), strict=True)
    ]
