"""How the results of operators lie in memory: torch's, and those of our kernels.

Kernels pick the layout that is quickest on NumPy. Torch's is needed only where a program can tell
the difference, as by writing to what `reshape` returned. A rule takes the arguments, the shape of a
result and its position, and gives the dimensions from outermost to innermost, or None where it does
not know. Rules for our kernels get layouts in place of arrays, whose strides may be None.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

Shape = Sequence[int]
StrideRule = Callable[[Sequence[Any], Shape, int], Sequence[int] | None]


def contiguous(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int]:
    return range(len(shape))


def usual(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int] | None:
    """Contiguous if all operands are."""
    is_known = all(it.flags.c_contiguous for it in arrays_among(arguments))
    return range(len(shape)) if is_known else None


def as_made(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int]:
    """The kernel itself follows torch, as it must for a `memory_format`. No order is asked for."""
    return ()


def arrays_among(arguments: Sequence[Any]) -> list[Any]:
    """Return the arrays or layouts among some arguments, and in the lists among them."""
    lists = (it if type(it) in (list, tuple) else [it] for it in arguments)
    return [
        it
        for items in lists
        for it in items
        if isinstance(it, np.ndarray) or hasattr(it, "is_array")
    ]


def _steps(array: Any, rank: int) -> list[int]:
    """Return the strides after broadcasting, with 0 where a dimension says nothing of order."""
    own = [abs(step) * (size > 1) for size, step in zip(array.shape, array.strides, strict=True)]
    return [0] * (rank - len(own)) + own


def _by_steps(operands: Sequence[Sequence[int]], shape: Shape) -> list[int]:
    """Sort dimensions as TensorIterator does: the first operand that tells two apart decides."""

    def compare(inner: int, outer: int) -> int:
        for steps in operands:
            if steps[inner] and steps[outer]:
                if steps[inner] != steps[outer]:
                    return steps[inner] - steps[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    # The comparison is not transitive, so the result depends on this being an insertion sort.
    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for at in reversed(range(moving)):
            if (sign := compare(order[at], order[moving])) < 0:
                break
            if sign:
                order[at], order[moving], moving = order[moving], order[at], at
    return order[::-1]


def elementwise(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int]:
    arrays = [it for it in arguments if isinstance(it, np.ndarray) and it.ndim <= len(shape)]
    return _by_steps([_steps(array, len(shape)) for array in arrays], shape)


def of_arguments(*positions: int) -> StrideRule:
    """Like `elementwise`, where only these arguments count, in this order."""
    return lambda arguments, shape, at: elementwise([arguments[it] for it in positions], shape, at)


def _is_channels_last(array: Any) -> bool:
    if not isinstance(array, np.ndarray) or array.ndim not in (4, 5) or array.flags.c_contiguous:
        return False
    reach = 1
    for dim in reversed(_channels_last(array.ndim)):
        if array.strides[dim] < reach:
            return False
        reach = array.strides[dim] * array.shape[dim]
    return True


def _channels_last(rank: int) -> Sequence[int]:
    return 0, *range(2, rank), 1


def _in_format(is_channels_last: bool, shape: Shape) -> Sequence[int]:
    rank = len(shape)
    return _channels_last(rank) if is_channels_last and rank in (4, 5) else range(rank)


def memory_format(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int]:
    """Channels last if the first argument is, or all its items are; else contiguous."""
    inputs = arguments[0] if isinstance(arguments[0], list | tuple) else arguments[:1]
    return _in_format(all(map(_is_channels_last, inputs)), shape)


def padded(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int] | None:
    """A constant is filled into a new tensor, unless there is nothing to add."""
    _, pads, *options = arguments
    is_constant = not isinstance(options[0], str) or options[0] == "constant"
    rule = memory_format if is_constant and max(pads, default=0) > 0 else usual
    return rule(arguments, shape, position)


def convolution(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int]:
    is_batched = arguments[0].ndim == arguments[1].ndim
    return _in_format(is_batched and any(map(_is_channels_last, arguments[:2])), shape)


def recurrent(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int]:
    """The steps are stacked along time, and only then transposed for `batch_first`."""
    is_transposed = position == 0 and len(shape) == 3 and arguments[-1]
    return (1, 0, 2) if is_transposed else range(len(shape))


def _follows(operand: Any, order: Sequence[int]) -> bool:
    """Whether the strides of an operand are known to fall in `order`, and none is 0 or less."""
    if operand.strides is None:
        return False
    dims = [dim - len(order) for dim in order if len(order) - dim <= len(operand.shape)]
    steps = [operand.strides[dim] for dim in dims if operand.shape[dim] > 1]
    return all(outer > inner for outer, inner in pairwise([*steps, 0]))


def _order_of(operand: Any) -> Sequence[int]:
    return sorted(range(len(operand.shape)), key=lambda dim: -operand.strides[dim])


def in_order(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int] | None:
    """Contiguous if all operands are in C order, with or without gaps."""
    is_known = all(_follows(it, range(len(it.shape))) for it in arrays_among(arguments))
    return range(len(shape)) if is_known else None


def like_ufunc(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int] | None:
    """As the operands that have the result's shape lie, or in C order if any of them does."""
    operands, usual = arrays_among(arguments), range(len(shape))
    whole = [it for it in operands if it.shape == shape and it.strides is not None]
    if any(_follows(it, usual) for it in whole):
        return usual
    order = _order_of(whole[0]) if whole else usual
    return order if all(_follows(it, order) for it in operands) else None


def joined(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int] | None:
    """Our `cat` is contiguous, unless all that it joins may be channels last."""
    is_known = len(shape) not in (4, 5) or any(it.is_contiguous for it in arguments[0])
    return range(len(shape)) if is_known else in_order(arguments, shape, position)


def like_query(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int] | None:
    """Our attention keeps the order of its query, unless it has to broadcast that."""
    query = arguments[0]
    if query.shape[:-1] != tuple(shape[:-1]):
        return range(len(shape))
    is_known = query.strides is not None and query.shape[-1] > 1
    return _order_of(query) if is_known and _follows(query, _order_of(query)) else None


def einsum_labels(term: str, rank: int) -> list[object]:
    """Dimensions under an ellipsis are numbered from the right, as they broadcast."""
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after) if dots else 0
    return [*before, *range(-hidden, 0), *after]


def einsum(arguments: Sequence[Any], shape: Shape, position: int) -> Sequence[int]:
    """Operands combine from the left: by `bmm` where they share a summed label, else by `mul`."""
    inputs, arrow, output = arguments[0].replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(it for it in inputs if it.isalpha() == inputs.count(it)))
    kept, operands = einsum_labels(output, len(shape)), []
    for term, array in zip(inputs.split(","), arguments[1], strict=True):
        pairs = zip(
            einsum_labels(term, array.ndim), _steps(array, array.ndim), array.shape, strict=True
        )
        operands.append({label: step for label, step, size in pairs if size > 1})
    left, *others = operands
    order = _by_steps([[left.get(label, 0) for label in kept]], shape)
    if not others and not set(left) <= set(kept):
        return range(len(shape))
    has_summed = False
    for at, right in enumerate(others):
        later = {label for operand in others[at + 1 :] for label in operand}
        sides = [[side.get(label, 0) for label in kept] for side in (left, right)]
        if (left.keys() & right.keys()) - later - set(kept):
            batch = [dim for dim, label in enumerate(kept) if label in left and label in right]
            rows = [dim for dim, label in enumerate(kept) if label in left and label not in right]
            columns = [dim for dim, label in enumerate(kept) if label not in left]
            # Labels that were summed earlier stand last among the columns, and so rule this out.
            is_swapped = rows and columns and columns[-1] < rows[0] and not has_summed
            order, has_summed = batch + (columns + rows if is_swapped else rows + columns), True
        else:
            order = _by_steps(sides, shape)
        steps = {kept[dim]: len(order) - place for place, dim in enumerate(order)}
        left = {it: steps.get(it, 0) for it in left | right if it in steps or it in later}
    return order
