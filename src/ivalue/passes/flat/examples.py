"""Choose symbols for the sizes of a call's arguments. Those that have always been equal share one.

Without that, each gradient would have to allow for one of two such sizes being 1.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ivalue.ir.guards import Path
from ivalue.ir.program import dotted_name
from ivalue.ir.structures import keys_of

Shapes = Mapping[Path, Sequence[int]]
_LARGEST_SMALL_SIZE = 4


def leaves_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield all in some arguments that is no list, tuple or dict."""
    if isinstance(value, list | tuple | dict):
        for key in keys_of(value):
            yield from leaves_of(value[key], (*path, key))
    else:
        yield path, value


def shapes_of(arguments: Sequence[Any]) -> Shapes:
    return {path: it.shape for path, it in leaves_of(arguments) if isinstance(it, np.ndarray)}


def likely_to_change(arguments: Sequence[Any]) -> set[tuple[Path, int]]:
    """Return the dimensions that may count atoms or edges: all but small ones and features."""
    return {
        (path, dim)
        for path, array in leaves_of(arguments)
        if isinstance(array, np.ndarray)
        for dim, size in enumerate(array.shape)
        if not 0 < size <= _LARGEST_SMALL_SIZE
        if not (0 < dim == array.ndim - 1 and array.dtype.kind == "f")
    }


def shared_symbols(
    parameters: tuple[str, ...],
    calls: Sequence[Shapes],
    named: Mapping[str, Mapping[int, str]],
    foreseen: Collection[tuple[Path, int]] = (),
) -> dict[str, dict[int, str]]:
    """Add to the `named` dimensions those that differ between calls, or are `foreseen` to."""
    sizes = {name: dict(it) for name, it in named.items()}
    symbols: dict[tuple[int, ...], str] = {}
    unnamed = []
    for path, shape in calls[0].items():
        if any(len(call.get(path, ())) != len(shape) for call in calls):
            continue
        name = dotted_name(parameters, path)
        for dim in range(len(shape)):
            history, given = tuple(call[path][dim] for call in calls), named.get(name, {})
            if symbol := given.get(dim) or given.get(dim - len(shape)):
                symbols.setdefault(history, symbol)
            elif len(set(history)) > 1 or (path, dim) in foreseen:
                unnamed.append((name, dim, history))
    taken = {symbol for it in named.values() for symbol in it.values()}
    fresh = (it for n in range(len(taken) + len(unnamed)) if (it := f"s{n}") not in taken)
    for name, dim, history in unnamed:
        if history not in symbols:
            symbols[history] = next(fresh)
        sizes.setdefault(name, {})[dim] = symbols[history]
    return sizes
