"""Torch's rules for dimensions and sliding windows, which kernels and type rules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ivalue.errors import OperatorError, brief
from ivalue.types.sizes import minimum


def wrap_dim(dim: int, rank: int) -> int:
    """Return `dim` counted from the front. A tensor without dimensions accepts 0 and -1."""
    if 0 <= dim < rank:
        return dim
    rank = rank or 1
    if -rank <= dim < rank:
        return dim % rank
    raise OperatorError(f"expected a dimension from {-rank} to {rank - 1}, got {dim}")


def wrap_dims(dims: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return `dims` counted from the front, refusing one that is given twice."""
    wrapped = tuple([wrap_dim(dim, rank) for dim in dims])
    if len(wrapped) > 1 and len(set(wrapped)) != len(wrapped):
        raise OperatorError(f"a dimension appears more than once in {brief(dims)}")
    return wrapped


def reduced_axes(dims: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Return NumPy's axes for a reduction over `dims`, where None and [] mean all of them."""
    if not dims:
        return tuple(range(rank))
    axes = wrap_dims(dims, rank)
    return axes if rank else ()


def per_dimension(values: Sequence[Any], rank: int, name: str) -> tuple[Any, ...]:
    """Return one value for each of `rank` dimensions, where a single one stands for all."""
    if len(values) == rank:
        return tuple(values)
    if len(values) != 1:
        raise OperatorError(f"expected 1 or {rank} values for {name}, got {len(values)}")
    return (values[0],) * rank


def window_reach(size: Any, dilation: Any) -> Any:
    """Return the distance from the first element under a window to just past the last."""
    return (size - 1) * dilation + 1


def window_count(extent: Any, reach: Any, stride: Any, padding: Any = 0, ceil: bool = False) -> Any:
    """Return how many places a window takes. With `ceil`, the last need only start inside."""
    slack = 2 * padding - reach + stride
    return (extent + (minimum(slack, padding) + stride - 1 if ceil else slack)) // stride


def transposed_extent(count: Any, reach: Any, stride: Any, padding: Any, extra: Any) -> Any:
    """Return the size that `count` windows cover, as in a transposed convolution."""
    return (count - 1) * stride + reach - 2 * padding + extra
