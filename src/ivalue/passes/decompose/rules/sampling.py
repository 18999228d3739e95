"""`grid_sample`, as a weighted sum of gathered neighbours."""

from __future__ import annotations

from functools import partial

from ivalue.passes.builder.handles import Tensor, call, size_product
from ivalue.passes.decompose.operands import arange, cast, stack, where, widened
from ivalue.passes.decompose.rules.interpolation import cubic_weight
from ivalue.passes.decompose.table import decomposition
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(at: Tensor, size: Size, padding: int, is_aligned: bool) -> Tensor:
    """Return the places inside the image that stand for `at`."""
    if padding == _ZEROS:
        return at
    last = cast(size - 1, at.dtype)
    if padding == _REFLECTION:
        edge, span = (0.0, last.clamp(1)) if is_aligned else (-0.5, last + 1)
        distance = (at - edge).abs()
        rest, is_turned = distance.fmod(span), ((distance / span).floor() % 2).eq(1)
        at = where(is_turned, span - rest, rest) + edge
    return where(at <= 0, 0, where(at >= last, last, at))  # as in torch, no gradient at the edges


def _taps(
    grid: Tensor, size: Size, mode: int, padding: int, is_aligned: bool
) -> tuple[Tensor, Tensor]:
    """Return the neighbours along one axis and their weights, in a new last dimension."""
    extent = cast(size, grid.dtype)
    at = (grid + 1) / 2 * (extent - 1) if is_aligned else ((grid + 1) * extent - 1) / 2
    at = at if mode == _CUBIC else _padded(at, size, padding, is_aligned)
    if mode == _NEAREST:
        return at.round()[..., None], at.new_ones([1])
    start = at.floor()
    past = at - start
    if mode == _LINEAR:
        return start[..., None] + arange(2, at.dtype), stack([1 - past, past], -1)
    weights = cubic_weight(stack([past + 1, past, 1 - past, 2 - past], -1))
    places = start[..., None] + (arange(4, at.dtype) - 1)
    return _padded(places, size, padding, is_aligned), weights


@decomposition("grid_sampler")
@widened
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, is_aligned: bool) -> Tensor:
    (batch, channels, *sizes), rank = x.shape, x.rank - 2
    count = size_product(grid.shape[1:-1])
    points = grid.reshape([batch, 1, count, rank])
    offsets, weights, is_inside = cast(0, DType.int64), cast(1, x.dtype), cast(True, DType.bool)
    for axis, size in enumerate(sizes):  # the grid has the last axis first
        places, own = _taps(points[..., rank - 1 - axis], size, mode, padding, is_aligned)
        spread = (..., *[None] * axis, slice(None), *[None] * (rank - 1 - axis))
        is_within = ((places >= 0) & (places < size))[spread]
        offsets = offsets * size + cast(where(is_within, places[spread], 0), DType.int64)
        weights, is_inside = weights * own[spread], is_inside & is_within
    taps = offsets.shape[2:]
    index = offsets.flatten(2).expand([batch, channels, size_product(taps)])
    values = x.flatten(2).gather(2, index).reshape([batch, channels, *taps])
    total = (where(is_inside, values, 0) * weights).sum(list(range(3, 3 + rank)))
    return total.reshape([batch, channels, *grid.shape[1:-1]])


decomposition("grid_sampler_2d grid_sampler_3d")(partial(call, "grid_sampler."))
