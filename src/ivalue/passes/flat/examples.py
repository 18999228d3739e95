"""Choose, from the calls so far, the sizes and numbers that a flat program leaves open.

Sizes that have always been equal share a symbol. Without that, each gradient would have to allow
for one of two such sizes being 1.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ivalue.ir.guards import Path, with_item
from ivalue.ir.program import dotted_name
from ivalue.ir.structures import keys_of

Shapes = Mapping[Path, Sequence[int]]
_LARGEST_SMALL_SIZE = 4
_MOST_FORMS, _MOST_CALLS = 64, 32


def leaves_with_paths(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each value inside lists, tuples and dicts, with its path."""
    if isinstance(value, list | tuple | dict):
        for key in keys_of(value):
            yield from leaves_with_paths(value[key], (*path, key))
    else:
        yield path, value


def shapes_of(arguments: Sequence[Any]) -> Shapes:
    return {
        path: it.shape for path, it in leaves_with_paths(arguments) if isinstance(it, np.ndarray)
    }


class Example(NamedTuple):
    """What is remembered of a call. Only calls of one `form` can share a program."""

    form: tuple[Any, ...]
    shapes: Shapes
    numbers: dict[Path, Any]

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> Example:
        leaves = dict(leaves_with_paths(arguments))
        form = tuple(
            (path, (it.dtype, it.ndim) if isinstance(it, np.ndarray) else type(it))
            for path, it in leaves.items()
        )
        numbers = {path: it for path, it in leaves.items() if type(it) in (int, float)}
        return cls(form, shapes_of(arguments), numbers)


class Examples:
    """The first and the latest calls of each form that programs were built for."""

    def __init__(self) -> None:
        self._by_form: dict[tuple[Any, ...], list[Example]] = {}

    def add(self, example: Example) -> None:
        if len(self._by_form) > _MOST_FORMS:
            self._by_form = {}
        earlier = self._by_form.get(example.form, [])
        self._by_form[example.form] = [*earlier[:1], *earlier[1:][-_MOST_CALLS:], example]

    def like(self, example: Example) -> list[Example]:
        """Return an example, and after it those of its form."""
        return [example, *self._by_form.get(example.form, ())]


def varied_calls(
    arguments: Sequence[Any], seen: Sequence[Example], most_fixed_ints: int = 1
) -> list[Sequence[Any]]:
    """Return a call, and a second that differs from it in the numbers that are to become inputs.

    Those numbers are the floats that have had a second value, and the ints that have had more than
    `most_fixed_ints` values. `seen` starts with this call.
    """
    other = arguments
    for path, number in seen[0].numbers.items():
        values = {it.numbers[path] for it in seen} - {number}
        if len(values) >= (most_fixed_ints if type(number) is int else 1):
            other = with_item(other, path, values.pop())
    return [arguments] if other is arguments else [arguments, other]


def likely_to_change(arguments: Sequence[Any]) -> set[tuple[Path, int]]:
    """Return the dimensions that may count atoms or edges: all but small ones and features."""
    return {
        (path, dim)
        for path, array in leaves_with_paths(arguments)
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
