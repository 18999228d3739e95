"""Pools, as windows gathered along one axis after another.

In its normal form a pool has a batch, and each of its options has an item for each axis.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ivalue.operators.dims import per_dimension, window_count, window_reach
from ivalue.passes.builder.handles import Shape, Tensor, emit, size_product
from ivalue.passes.decompose.operands import (
    along,
    arange,
    cast,
    full,
    is_exact,
    where,
    widened,
)
from ivalue.passes.decompose.rules.indexing import index_along
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.sizes import Size


def _normal_pool(
    name: str, rank: int, lists: int, x: Tensor, kernel: Shape, stride: Shape, *rest: Any
) -> Any:
    if x.rank == rank + 1:
        found = _normal_pool(name, rank, lists, x[None], kernel, stride, *rest)
        return tuple(it[0] for it in found) if isinstance(found, tuple) else found[0]
    given = kernel, stride or kernel, *rest[:lists]
    options = [list(per_dimension(it, rank, "a window")) for it in given]
    return emit(f"{name}.", x, *options, *rest[lists:])


def _windows(
    extent: Size, size: Size, stride: Size, padding: Size, dilation: Size, ceil: bool
) -> Tensor:
    """Return a row of positions for each window. Some lie in the padding."""
    count = window_count(extent, window_reach(size, dilation), stride, padding, ceil)
    return (arange(count) * stride - padding)[:, None] + arange(size) * dilation


def _greatest(x: Tensor, windows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the maximum of each window, and the first place of it in its plane."""
    extents = x.shape[-len(windows) :]
    places = arange(size_product(extents)).reshape(extents).expand(x.shape)
    for dim, positions in reversed(list(enumerate(windows, x.rank - len(windows)))):
        x, places = index_along(x, dim, positions), index_along(places, dim, positions)
        chosen = x.argmax(dim + 1, True)
        x, places = (it.gather(dim + 1, chosen).select(dim + 1, 0) for it in (x, places))
    return x, places


def max_pool(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """A position in the padding is replaced by the first of its window that is not."""
    windows = []
    for extent, *window in zip(x.shape[2:], *options[:4], strict=True):
        at = _windows(extent, *window, options[4])  # type: ignore[call-arg]
        first = where(at >= 0, at, extent - 1).amin([1], True).clamp(None, extent - 1)
        windows.append(where((at >= 0) & (at < extent), at, first))
    return _greatest(x, windows)


def adaptive_max_pool(rank: int, x: Tensor, sizes: Shape) -> tuple[Tensor, Tensor]:
    windows = []
    for extent, count in zip(x.shape[-rank:], per_dimension(sizes, rank, "a size"), strict=True):
        bins = arange(count)[:, None]
        longest = extent // count + (0 if count == 1 or extent % count == 0 else 2)
        last = ((bins + 1) * extent - 1) // count
        windows.append((bins * extent // count + arange(longest)).minimum(last))
    return _greatest(x, windows)


@widened
def avg_pool(x: Tensor, *options: Any) -> Tensor:
    ceil, counts_padding = options[3:5]
    divisor = options[5] if options[5:] else None
    counts = cast(1, x.dtype)
    for dim, (extent, size, stride, padding) in enumerate(
        zip(x.shape[2:], *options[:3], strict=True), 2
    ):
        at = _windows(extent, size, stride, padding, 1, ceil)
        is_inside = (at >= 0) & (at < extent)
        padded = x.constant_pad_nd([0, 0] * (x.rank - 1 - dim) + [0, 1])
        x = cast(index_along(padded, dim, where(is_inside, at, extent)).sum([dim + 1]), x.dtype)
        counted = (at < extent + padding) if counts_padding else is_inside
        counts = counts * along(cast(counted.sum([1]), x.dtype), dim, x.rank)
    return x.div(cast(divisor or counts, x.dtype), rounding_mode="trunc" if is_exact(x) else None)


for _rank in 1, 2, 3:
    _name = f"max_pool{_rank}d"
    for _form, _lists in (_name, 2), (f"{_name}_with_indices", 2), (f"avg_pool{_rank}d", 1):
        normal_form(_form)(partial(_normal_pool, _form, _rank, _lists))
    decomposition(_name)(lambda *it: max_pool(*it)[0])
    decomposition(f"{_name}_with_indices")(max_pool)
    decomposition(f"avg_pool{_rank}d")(avg_pool)
    decomposition(f"adaptive_max_pool{_rank}d")(partial(adaptive_max_pool, _rank))


@decomposition("max_unpool2d max_unpool3d")
def max_unpool(x: Tensor, places: Tensor, sizes: Shape, *_: Shape) -> Tensor:
    lead, first = x.shape[: -len(sizes)], -len(sizes)
    planes = full([*lead, size_product(sizes)], 0, x.dtype)
    return planes.scatter(-1, places.flatten(first), x.flatten(first)).reshape([*lead, *sizes])
