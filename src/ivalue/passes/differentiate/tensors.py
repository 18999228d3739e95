"""Derivatives of views, indexing, reductions and products. `g` is the gradient of result `r`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from ivalue.operators.dims import transposed_extent, window_reach
from ivalue.passes.builder.handles import Handle, Number, Shape, Tensor, call, size_product
from ivalue.passes.decompose.operands import (
    cast,
    dim_of,
    full,
    is_complex,
    replaced,
    where,
    zeros_like,
)
from ivalue.passes.decompose.rules.indexing import Subscript
from ivalue.passes.differentiate.cotangents import Part, Update
from ivalue.passes.differentiate.table import derivatives
from ivalue.types.sizes import Size


def _sliced(g: Tensor, r: Tensor, x: Tensor, dim: int, *bounds: Size) -> Handle:
    start, end, step = bounds
    if step == 1 and all(isinstance(it, int) for it in (start, end, x.shape[dim])):
        return Part(dim, start, end, g)  # type: ignore[arg-type]
    return zeros_like(x).slice_scatter(g, dim, *bounds)


def _selected(g: Tensor, r: Tensor, x: Tensor, dim: int, index: Size) -> Handle:
    if isinstance(index, int) and isinstance(x.shape[dim], int):
        return Part(dim, index, index + 1, g.unsqueeze(dim))
    return zeros_like(x).select_scatter(g, dim, index)


def _pieces(g: Tensor, r: Tensor, tensors: list[Tensor], dim: int) -> list[Tensor]:
    edges = pairwise([0, *accumulate(it.shape[dim] for it in tensors)])
    return [g.slice(dim, start, end) for start, end in edges]


derivatives("reshape unsqueeze squeeze.dims", lambda g, *_: g)
derivatives("expand", lambda g, *_: g, broadcasts=True)
derivatives("sum_to_size", lambda g, r, x, _: g.expand(x.shape))
derivatives("permute", lambda g, r, x, dims: g.permute(list(map(dims.index, range(x.rank)))))
derivatives("slice.Tensor", _sliced)
derivatives("select.int", _selected)
derivatives("cat", _pieces)
derivatives("view_as_real", lambda g, r, x: g[..., 0].complex(-g[..., 1]))
derivatives("view_as_complex", lambda g, r, x: call("stack.", [g.real(), -g.imag()], -1))
derivatives("flip", lambda g, r, x, dims: g.flip(dims))
derivatives("constant_pad_nd", lambda g, r, x, pads, _: g.constant_pad_nd([-it for it in pads]))
derivatives(
    "slice_scatter",
    lambda g, r, x, source, *where: g.slice_scatter(zeros_like(source), *where),
    lambda g, r, x, source, *where: g.slice(*where),
)


def _indexed(g: Tensor, r: Tensor, x: Tensor, indices: list[Tensor | None]) -> Update:
    if len(indices) > 1 and indices[0] is not None:
        return Update(lambda total: total.index_put(indices, g, True))
    _, (dim,), (positions,) = Subscript.of(x, indices)
    rows = g.reshape(replaced(x.shape, dim, positions.element_count))
    positions = where(positions < 0, positions + x.shape[dim], positions).ravel()
    return Update(lambda total: total.index_add(dim, positions, rows))


def _embedded(
    g: Tensor, r: Tensor, weight: Tensor, at: Tensor, padding: int, *rest: bool
) -> Update:
    """The row of the padding gets no gradient."""
    rows = where(at.eq(padding)[..., None], 0, g).reshape([at.element_count, *weight.shape[1:]])
    if rest[0]:  # each row gets the mean over its uses
        ones = full([at.element_count, 1], 1, g.dtype)
        counts = full([weight.shape[0], 1], 0, g.dtype).index_add(0, at.ravel(), ones)
        rows = rows / counts.index_select(0, at.ravel())
    return Update(lambda total: total.index_add(0, at.ravel(), rows))


derivatives("index.Tensor", _indexed)
derivatives("embedding", _embedded)
derivatives("index_select", lambda g, r, x, dim, at: Update(lambda it: it.index_add(dim, at, g)))
derivatives("gather", lambda g, r, x, dim, at, _: Update(lambda it: it.scatter_add(dim, at, g)))
derivatives(
    "index_add", lambda g, *_: g, None, None, lambda g, r, x, dim, at, *_: g.index_select(dim, at)
)
derivatives(
    "index_put",
    lambda g, r, x, at, values, adds: g if adds else g.index_put(at, cast(0, g.dtype)),
    None,
    lambda g, r, x, at, *_: g.index(at),
)
derivatives(
    "scatter.src",
    lambda g, r, x, dim, at, _: g.scatter(dim, at, 0),
    None,
    None,
    lambda g, r, x, dim, at, _: g.gather(dim, at),
)


def _other_factors(x: Tensor, nonzero_product: Tensor, zeros: Tensor, zero_sum: Tensor) -> Tensor:
    """Return for each element the product of the others that it is multiplied with.

    Where one of them is 0, that element stays a factor, so that second derivatives are right too.
    """
    is_zero = x.eq(0)
    others = zeros - cast(is_zero, zeros.dtype)
    factor = where(others.eq(0), 1, where(others.eq(1), zero_sum - where(is_zero, x, 0), 0))
    return nonzero_product / where(is_zero, 1, x) * factor


def _scatter_reduced(is_source: bool, g: Tensor, r: Tensor, x: Tensor, *rest: Any) -> Tensor:
    dim, at, source, how, _ = rest
    own = source if is_source else x

    def spread(tensor: Tensor) -> Tensor:
        return tensor.gather(dim, at) if is_source else tensor

    def combined(pair: Iterable[Tensor], how: str = "sum") -> Tensor:
        first, second = pair
        return first.scatter_reduce(dim, at, second, how)

    if how == "sum":
        return spread(g)
    if how == "prod":
        product = combined((where(it.eq(0), 1, it) for it in (x, source)), "prod")
        zeros = combined(cast(it.eq(0), g.dtype) for it in (x, source))
        zero_sum = combined(where(it.eq(0), it, 0) for it in (x, source))
        return spread(g) * _other_factors(own, spread(product), spread(zeros), spread(zero_sum))
    ties = combined(cast(it, g.dtype) for it in (x.eq(r), source.eq(r.gather(dim, at))))
    return cast(own.eq(spread(r)), g.dtype) * spread(g / ties)


derivatives(
    "scatter_reduce.two",
    lambda *it: _scatter_reduced(False, *it),
    None,
    None,
    lambda *it: _scatter_reduced(True, *it),
)


def _kept(reduced: Tensor, x: Tensor, dims: list[int]) -> Tensor:
    """Return the result of a reduction of `x`, or its gradient, with the rank of `x`."""
    return reduced.reshape([1 if dim in dims else size for dim, size in enumerate(x.shape)])


def _extreme(g: Tensor, r: Tensor, x: Tensor, dims: list[int], _: bool) -> Tensor:
    """Equal elements share the gradient."""
    r = _kept(r, x, dims)
    ties = cast(x.eq(r), g.dtype)
    return ties * (_kept(g, x, dims) / ties.sum(dims, True))


def _at_index(g: list[Tensor], r: list[Tensor], x: Tensor, dim: int, *_: object) -> Handle:
    """For an operator that returns some elements and where they were."""
    if not x.rank:
        return g[0]
    dim = dim_of(x, dim)
    values, at = (it if it.rank == x.rank else it.unsqueeze(dim) for it in (g[0], r[1]))
    return Update(lambda total: total.scatter_add(dim, at, values))


def _product(g: Tensor, r: Tensor, x: Tensor, dim: int, *_: object) -> Tensor:
    is_zero = x.eq(0)
    sums = (it.sum([dim], True) for it in (cast(is_zero, g.dtype), where(is_zero, x, 0)))
    return _kept(g, x, [dim]) * _other_factors(x, where(is_zero, 1, x).prod(dim, True), *sums)


def _norm(g: Tensor, r: Tensor, x: Tensor, order: Number, dims: list[int], *_: object) -> Tensor:
    """It is 0 where the norm is, and at each element that is 0."""
    if order == 0:
        return zeros_like(x)
    if is_complex(x):
        return _norm(g, r, x.abs(), order, dims) * x.sgn().conj()
    if math.isinf(order):
        return where(_kept(r, x, dims).isnan(), 0, _extreme(g, r, x.abs(), dims, True) * x.sign())
    g, r = _kept(g, x, dims), _kept(r, x, dims)
    if order == 1:
        return g * x.sign()
    if order == 2:  # in this form, the second derivative at 0 is torch's NaN
        return g * where(r.eq(0), 0, x / r)
    scale = where(r.eq(0), 0, g / where(r.eq(0), 1, r) ** (order - 1))
    return x.sign() * where(x.eq(0), 1, x).abs().pow(order - 1) * scale


derivatives("sum.dim_IntList", lambda g, r, x, dims, *_: _kept(g, x, dims).expand(x.shape))
derivatives("amax amin", _extreme)
derivatives("max.dim min.dim", _at_index)
derivatives("sort.stable", lambda g, r, x, _, dim, *rest: _at_index(g, r, x, dim))
derivatives("topk", lambda g, r, x, _, dim, *rest: _at_index(g, r, x, dim))
derivatives("prod.dim_int", _product)
derivatives("cumsum", lambda g, r, x, dim, _: g.flip([dim]).cumsum(dim).flip([dim]))
derivatives("linalg_vector_norm", _norm)
derivatives("softmax.int", lambda g, r, x, dim, _: r * (g - (g * r).sum([dim], True)))
derivatives("log_softmax.int", lambda g, r, x, dim, _: g - r.exp() * g.sum([dim], True))


def _by_right_factor(g: Tensor, r: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """One matrix for a whole batch gets its sum from one product."""
    return x.flatten(0, -2).t() @ g.flatten(0, -2) if y.rank == 2 else x.mT() @ g


derivatives("matmul", lambda g, r, x, y: g @ y.mT(), _by_right_factor, broadcasts=True)
derivatives(
    "linalg_cross",
    lambda g, r, x, y, dim: y.linalg_cross(g, dim=dim),
    lambda g, r, x, y, dim: g.linalg_cross(x, dim=dim),
    broadcasts=True,
)


def _convolved(g: Tensor, r: Tensor, x: Tensor, weight: Tensor, _: object, *options: Any) -> Tensor:
    stride, padding, dilation, is_transposed, _, groups = options
    reaches = map(window_reach, weight.shape[2:], dilation)
    windows = zip(x.shape[2:], r.shape[2:], reaches, stride, padding, strict=True)
    # What the last window did not reach is added afterwards, since its size may be symbolic.
    left: Shape = [size - transposed_extent(n, k, s, p, 0) for size, n, k, s, p in windows]
    if is_transposed:
        back = g.convolution(weight, None, stride, padding, dilation, False, [0], groups)
        return back[tuple(map(slice, x.shape))]
    back = g.convolution(weight, None, stride, [0], dilation, True, [0], groups)
    pairs = zip(padding[::-1], left[::-1], strict=True)
    return back.constant_pad_nd([it for pad, extra in pairs for it in (-pad, extra - pad)])


def _by_filter(g: Tensor, r: Tensor, x: Tensor, weight: Tensor, _: object, *options: Any) -> Tensor:
    """It is a convolution too, in which the batch and the channels trade places."""
    stride, padding, dilation, is_transposed, _, groups = options
    image, filters = (g, x) if is_transposed else (x, g)
    grouped = image.unflatten(1, [groups, weight.shape[1]]).transpose(0, 2).flatten(1, 2)
    found = grouped.convolution(
        filters.transpose(0, 1), None, dilation, padding, stride, False, [0], groups
    )
    return found.transpose(0, 1)[tuple(map(slice, weight.shape))]


derivatives("convolution", _convolved, _by_filter, lambda g, *_: g.sum([0, *range(2, g.rank)]))


def _max_pooled(rank: int, g: Any, r: Any, x: Tensor, *options: Any) -> Tensor:
    g = g[0] if isinstance(g, list) else g
    at = call(f"max_pool{rank}d_with_indices.", x, *options)[1].flatten(-rank)
    flat = zeros_like(x).reshape([*x.shape[:-rank], size_product(x.shape[-rank:])])
    return flat.scatter_add(-1, at, g.flatten(-rank))


for _rank in 1, 2, 3:
    derivatives(
        f"max_pool{_rank}d max_pool{_rank}d_with_indices",
        lambda *it, rank=_rank: _max_pooled(rank, *it),
    )
