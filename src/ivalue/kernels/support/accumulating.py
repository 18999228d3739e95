"""Fold rows of values into the rows of a matrix that a vector of places names."""

from __future__ import annotations

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import widen
from ivalue.operators.promotion import kind_of
from ivalue.tensors.bridge import Array

_COMBINERS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "amax": np.maximum,
    "amin": np.minimum,
}
_WIDE_ROW = 16
_LARGE_ROUND = 2048


def fold_rows(ufunc: np.ufunc, rows: Array, places: Array, values: Array) -> None:
    """Do what `ufunc.at(rows, places, values)` does for contiguous `rows`, in the same order."""
    width = rows.shape[1]
    if width >= _WIDE_ROW and values.size >= 8 * _LARGE_ROUND and len(rows) <= 16 * len(places):
        counts = np.bincount(places)
        if counts.max() * _LARGE_ROUND <= values.size:
            _fold_in_rounds(ufunc, rows, places, values, counts)
            return
    if width != 1:  # `at` is quick only on vectors
        places = places[:, None] * np.int64(width) + np.arange(width)
    ufunc.at(rows.ravel(), places.ravel(), values.ravel())


def _fold_in_rounds(
    ufunc: np.ufunc, rows: Array, places: Array, values: Array, counts: Array
) -> None:
    """Each round gives one more value to every row that still has one coming."""
    order = places.astype(np.min_scalar_type(len(rows))).argsort(stable=True)  # by radix if narrow
    busiest = (-counts).argsort()[: np.count_nonzero(counts)]
    starts, totals = (counts.cumsum() - counts)[busiest], rows.take(busiest, 0)
    still_open = (-counts[busiest]).searchsorted(-np.arange(counts.max()))
    values = np.ascontiguousarray(values)
    for turn, count in enumerate(still_open.tolist()):
        running = totals[:count]
        ufunc(running, values.take(order[starts[:count] + turn], 0), out=running)
    rows[busiest] = totals


def combine(
    x: Array, width: int, places: Array, values: Array, how: str, includes_self: bool = True
) -> None:
    """Fold `values` into `x` at `places`, taking both tensors as rows of `width` elements."""
    if how not in _COMBINERS:
        raise OperatorError(f"expected a reduction among {', '.join(_COMBINERS)}, got {how!r}")
    if not values.size:
        return
    places, values = places.ravel(), widen(values).reshape(-1, width)
    rows = np.ascontiguousarray(widen(x)).reshape(-1, width)
    if not includes_self:
        # Taking the greatest or least may start from any of the values.
        rows[places] = {"sum": 0, "mean": 0, "prod": 1}.get(how, values)
    fold_rows(_COMBINERS[how], rows, places, values)
    if how == "mean":
        counts = np.maximum(np.bincount(places, minlength=len(rows)) + includes_self, 1)[:, None]
        rows[...] = rows // counts if kind_of(x.dtype) in "bi" else rows / counts
    if rows.dtype != x.dtype or not x.flags.c_contiguous:
        x[...] = rows.reshape(x.shape)
