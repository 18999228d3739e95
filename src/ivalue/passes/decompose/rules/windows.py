"""Padding and sliding windows. All convolutions become `convolution`."""

from __future__ import annotations

from functools import partial
from typing import Any

from ivalue.operators.dims import per_dimension, window_count, window_reach
from ivalue.passes.builder.handles import (
    Number,
    Shape,
    Tensor,
    call,
    emit,
    emit_tensor,
    size_product,
)
from ivalue.passes.decompose.operands import (
    along,
    arange,
    cast,
    dim_of,
    full,
    number_of,
    replaced,
    widened,
)
from ivalue.passes.decompose.rules.indexing import index_along
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.sizes import Size, maximum, minimum


def _by_dimension(x: Tensor, pads: Shape) -> list[tuple[int, Size, Size]]:
    """Pads are listed from the last dimension."""
    return [(x.rank - 1 - at // 2, pads[at], pads[at + 1]) for at in range(0, len(pads), 2)]


@normal_form("constant_pad_nd")
def constant_pad(x: Tensor, pads: Shape, value: Number) -> Tensor:
    grown = [maximum(it, 0) for it in pads]
    value = value if number_of(value) is None else number_of(cast(value, x.dtype))
    if any(it != 0 for it in grown):
        x = emit("constant_pad_nd.", x, grown, value)
    for dim, before, after in _by_dimension(x, pads):
        x = x.slice(dim, -minimum(before, 0), x.shape[dim] + minimum(after, 0))
    return x


def fitted(x: Tensor, dim: int, size: Size) -> Tensor:
    """Cut a dimension to `size`, or fill it up with zeros."""
    return constant_pad(x, [*[0, 0] * (x.rank - 1 - dim), 0, size - x.shape[dim]], 0)


@normal_form("pad")
def pad(x: Tensor, pads: Shape, mode: str, value: float | None = None) -> Tensor:
    if mode == "constant":
        return constant_pad(x, pads, 0 if value is None else value)
    return emit_tensor("pad.", x, pads, mode)


@decomposition("pad")
def pad_by_indexing(x: Tensor, pads: Shape, mode: str, _: None) -> Tensor:
    for dim, before, after in _by_dimension(x, pads):
        size = x.shape[dim]
        at = arange(size + before + after) - before
        if mode == "reflect":
            at = size - 1 - (size - 1 - at.abs()).abs()
        elif mode == "replicate":
            at = at.clamp(0, size - 1)
        else:  # what a negative pad cuts off does not come round again
            first = -minimum(before, 0)
            at = (at - first) % (size - first + minimum(after, 0)) + first
        x = x.index_select(dim, at)
    return x


for _name, _mode in ("reflection", "reflect"), ("replication", "replicate"):
    decomposition(" ".join(f"{_name}_pad{n}d" for n in (1, 2, 3)))(partial(pad, mode=_mode))
decomposition("_pad_circular")(partial(pad, mode="circular"))


@decomposition("pad_sequence")
def pad_sequence(tensors: list[Tensor], batch_first: bool, value: float, side: str) -> Tensor:
    longest: Size = 0
    for it in tensors:
        longest = maximum(longest, it.shape[0])
    pads = [[0, longest - it.shape[0]][:: 1 if side == "right" else -1] for it in tensors]
    rows = [
        constant_pad(it, [0, 0] * (it.rank - 1) + own, value)[None]
        for it, own in zip(tensors, pads, strict=True)
    ]
    batch: Tensor = call("cat.", rows, 0)
    return batch if batch_first else batch.transpose(0, 1)


def _window_positions(count: Size, size: Size, step: Size, dilation: Size = 1) -> Tensor:
    return arange(count)[:, None] * step + arange(size) * dilation


@decomposition("unfold")
def unfold(x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if not x.rank:
        return x[None][:size]
    dim = dim_of(x, dim)
    positions = _window_positions(window_count(x.shape[dim], size, step), size, step)
    return index_along(x, dim, positions).movedim(dim + 1, -1)


def _patch_positions(extents: Shape, *options: list[int]) -> list[Tensor]:
    """Return, for each axis, the padded position of each element of a kernel in each window."""
    kernel, dilation, padding, stride = (per_dimension(it, 2, "a window") for it in options)
    return [
        _window_positions(window_count(extent, window_reach(k, d), s, p), k, s, d).t()
        for extent, k, d, p, s in zip(extents, kernel, dilation, padding, stride, strict=True)
    ]


@decomposition("im2col")
def im2col(x: Tensor, *options: list[int]) -> Tensor:
    (rows, columns), (top, left) = _patch_positions(x.shape[-2:], *options), options[2]
    x = constant_pad(x, [left, left, top, top], 0)
    patches = index_along(index_along(x, x.rank - 1, columns), x.rank - 2, rows)
    return patches.transpose(-3, -2).flatten(-2, -1).flatten(-4, -2)


@decomposition("col2im")
def col2im(x: Tensor, extents: Shape, *options: list[int]) -> Tensor:
    (rows, columns), (top, left) = _patch_positions(extents, *options), options[2]
    height, width = extents[0] + 2 * top, extents[1] + 2 * left
    positions = (rows[:, None, :, None] * width + columns[:, None, :]).ravel()
    lead = [*x.shape[:-2], x.shape[-2] // size_product([*options[0]])]
    flat = x.reshape([*lead, positions.shape[0]])
    summed = full([*lead, height * width], 0, x.dtype).index_add(-1, positions, flat)
    return constant_pad(summed.reshape([*lead, height, width]), [-left, -left, -top, -top], 0)


@widened
def adaptive_avg_pool(x: Tensor, sizes: Shape) -> Tensor:
    for dim, count in enumerate(sizes, x.rank - len(sizes)):
        extent = x.shape[dim]
        if count == 1 or extent % count == 0:
            x = x.reshape(replaced(x.shape, dim, count, extent // count)).mean([dim + 1])
        else:
            at, bins = arange(extent)[:, None], arange(count)
            is_inside = (at >= bins * extent // count) & (at * count < (bins + 1) * extent)
            shares = cast(is_inside, x.dtype) / is_inside.sum([0])
            x = (x.movedim(dim, -1) @ shares).movedim(-1, dim)
    return x


for _rank in 1, 2, 3:
    decomposition(f"adaptive_avg_pool{_rank}d")(adaptive_avg_pool)
for _rank in 2, 3:
    decomposition(f"_adaptive_avg_pool{_rank}d")(partial(call, f"adaptive_avg_pool{_rank}d."))


@normal_form("convolution")
@decomposition("_convolution")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if x.rank < weight.rank:
        return convolution(x[None], weight, bias, *options)[0]
    stride, padding, dilation, is_transposed, extra, groups = options[:6]
    stride, padding, dilation, extra = (
        list(per_dimension(it, weight.rank - 2, "a window"))
        for it in (stride, padding, dilation, extra or [0])
    )
    options = stride, padding, dilation, bool(is_transposed), extra, groups
    return emit_tensor("convolution.", x, weight, bias, *options)


def _spread(x: Tensor, dim: int, step: Size) -> Tensor:
    """Put zeros between the elements, so that they are `step` apart."""
    wide = fitted(x.unsqueeze(dim + 1), dim + 1, step)
    return wide.flatten(dim, dim + 1).slice(dim, 0, (x.shape[dim] - 1) * step + 1)


@decomposition("convolution")
@widened
def convolution_by_product(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, is_transposed, extra, groups = options
    dims, reaches = range(2, x.rank), list(map(window_reach, weight.shape[2:], dilation))
    if is_transposed:
        for dim, step in zip(dims, stride, strict=True):
            x = _spread(x, dim, step)
        weight = weight.unflatten(0, [groups, -1]).transpose(1, 2).flatten(0, 1).flip(list(dims))
        padding = [reach - 1 - it for reach, it in zip(reaches, padding, strict=True)]
        stride = [1] * len(dims)
    ends = zip(padding[::-1], extra[::-1], strict=True)
    x = constant_pad(x, [it for pad, more in ends for it in (pad, pad + more * is_transposed)], 0)
    counts = list(map(window_count, x.shape[2:], reaches, stride))
    windows = zip(counts, weight.shape[2:], stride, dilation, strict=True)
    for dim, window in reversed(list(enumerate(windows, 2))):
        x = index_along(x, dim, _window_positions(*window))
    x = x.permute([0, 1, *range(3, x.rank, 2), *range(2, x.rank, 2)])
    batch, outputs, taps = x.shape[0], weight.shape[0], size_product(weight.shape[1:])
    columns = x.reshape([batch, groups, taps, size_product(counts)])
    x = (weight.reshape([groups, outputs // groups, taps]) @ columns).reshape(
        [batch, outputs, *counts]
    )
    return x if bias is None else x + along(bias, 1, x.rank)


@decomposition("conv1d conv2d conv3d _convolution_mode")
def conv(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, groups = options
    if padding == "same":
        steps = per_dimension(dilation, weight.rank - 2, "a window")
        totals = [window_reach(*it) - 1 for it in zip(weight.shape[2:], steps, strict=True)]
        x = constant_pad(x, [it for total in totals[::-1] for it in (0, total % 2)], 0)
        padding = [total // 2 for total in totals]
    padding = [0] if padding == "valid" else padding
    return convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


@decomposition("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, extra, groups, dilation = options
    return convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)
