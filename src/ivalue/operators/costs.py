"""Bounds on the elements that an operator may read or write, from its arguments alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.tensors.basics import is_tensor
from ivalue.values.identity_dict import DICTS

Cost = Callable[[Sequence[Any]], float]

ELEMENTS_PER_ITEM = 32
"""Python objects are slower to visit than the elements of an array."""
_LONGEST_INSPECTED = 16


def free(arguments: Sequence[Any]) -> float:
    return 0


def _leaves(value: Any) -> Iterator[Any]:
    """Yield a value, and the items of a container. What is nested deeper is only referred to."""
    yield value
    if isinstance(value, list | tuple):
        yield from value


def _elements(shape: Sequence[int]) -> int:
    """An empty dimension counts as one, since an operator may reduce it away."""
    return math.prod(filter(None, shape))


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, (list, tuple, *DICTS)):
        return len(value) * ELEMENTS_PER_ITEM
    return _elements(value.shape) if is_tensor(value) else 0


def linear(arguments: Sequence[Any]) -> float:
    total = 0
    for argument in arguments:
        is_long = isinstance(argument, list) and len(argument) > _LONGEST_INSPECTED
        if is_long and set(map(type, argument)) <= {int, float, bool}:
            total += _size(argument)
        else:
            total += sum(map(_size, _leaves(argument)))
    return total


def nested(arguments: Sequence[Any]) -> float:
    """Count everything inside, once for each path to it, and give up past the limit."""
    total, pending, most = 0, list(arguments), limits.current().repeats * ELEMENTS_PER_ITEM
    while pending:
        value = pending.pop()
        total += _size(value) * (ELEMENTS_PER_ITEM if is_tensor(value) else 1)
        if total > most:
            return math.inf
        if isinstance(value, DICTS):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
    return total


def broadcast(arguments: Sequence[Any]) -> float:
    return math.prod(np.broadcast_shapes(*(tuple(it.shape) for it in arguments if is_tensor(it))))


def _counts(arguments: Sequence[Any]) -> list[int]:
    leaves = (leaf for argument in arguments for leaf in _leaves(argument))
    return [max(1, abs(leaf)) for leaf in leaves if type(leaf) is int]


def product(arguments: Sequence[Any]) -> float:
    sizes = [max(1, _size(argument)) for argument in arguments]
    return math.prod(map(float, [*sizes, *_counts(arguments)[:64]]))


def shape_at(position: int) -> Cost:
    return lambda arguments: math.prod(map(float, _counts([arguments[position]])[:64]))


def number_range(arguments: Sequence[Any]) -> float:
    # Start, end and step stand in front of the four options of a tensor.
    numbers: list[float] = [abs(number) for number in arguments[:-4]]
    return 2 * max(numbers) / (min(1, numbers[2]) or 1 if len(numbers) > 2 else 1)


def key_length(arguments: Sequence[Any]) -> float:
    return len(arguments[1]) if isinstance(arguments[1], str) else 0


def square(arguments: Sequence[Any]) -> float:
    return max(_counts(arguments[:-4])) ** 2


def repetition(arguments: Sequence[Any]) -> float:
    """By the values and not the overload, since a graph can claim any type for a value."""
    return linear(arguments) and product(arguments)


def replacing(arguments: Sequence[Any]) -> float:
    return _size(arguments[0]) * (1 + _size(arguments[2]))


def joining(arguments: Sequence[Any]) -> float:
    return product(arguments) + linear(arguments)


def range_list(arguments: Sequence[Any]) -> float:
    return ELEMENTS_PER_ITEM * shape_at(0)(arguments)
