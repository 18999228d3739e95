"""Sizes for which torch raises, though the ONNX operators would give an answer."""

from __future__ import annotations

import re
from contextlib import suppress

from ivalue.ir.nodes import Node
from ivalue.operators.dims import per_dimension, window_count, window_reach
from ivalue.passes.builder.handles import Handle, Shape, Tensor, Unknown, leaves
from ivalue.passes.decompose.operands import require_sizes
from ivalue.passes.decompose.rewriting import GIVING_UP
from ivalue.types.sizes import Size, SymInt, is_nonnegative, maximum, minimum

_RESIZING = "nearest1d nearest2d nearest3d linear1d bilinear2d bicubic2d trilinear3d"
_POOL = re.compile(r"aten::(max|avg)_pool([123])d(_with_indices)?")


def _at_least(size: Size, least: Size, message: str) -> None:
    if not is_nonnegative(size - least):
        require_sizes("ge", size, least, message)


def _narrow(x: Tensor, dim: int, start: Size, length: Size) -> None:
    size, message = x.shape[dim], "narrow reaches outside the tensor"
    _at_least(size, -start, message)
    _at_least(size * minimum(maximum(start + 1, 0), 1), start + length, message)
    _at_least(length, 0, message)


def _unfold(x: Tensor, dim: int, size: Size, _: Size) -> None:
    _at_least(x.shape[dim], size, "unfold has a window that is larger than the tensor")


def _expand(x: Tensor, sizes: Shape | Tensor, *_: object) -> None:
    sizes = sizes.shape if isinstance(sizes, Tensor) else sizes
    for old, new in zip(x.shape[::-1], sizes[::-1], strict=False):
        if old != 1 and new not in (old, -1):
            kept = (old - 1) * (old - new) * (1 if is_nonnegative(new) else new + 1)
            require_sizes("eq", kept, 0, "only a size of 1 can be expanded")


def _pool(kind: str, rank: int, x: Tensor, size: Handle, stride: Handle, *options: Handle) -> None:
    padding, dilation, ceil = options[:3] if kind == "max" else (options[0], [1], options[1])
    each = (per_dimension(it, rank, "a pool") for it in (size, dilation, stride or size, padding))
    for extent, k, d, s, p in zip(x.shape[-rank:], *each, strict=True):
        reach = window_reach(k, d)
        least = next(it for it in range(1, reach + 1) if window_count(it, reach, s, p, ceil) > 0)
        if least > 1:
            _at_least(extent, least, "a pool has a window that is larger than the tensor")


def _arange(*arguments: Handle) -> None:
    """The bounds and the step come before four options."""
    bounds = arguments[:-4]
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(it, int | SymInt) for it in (start, end)) and isinstance(step, int):
        _at_least((end - start) * step, 0, "the bounds of arange do not suit the sign of its step")


def _resized(x: Tensor, *_: object) -> None:
    for size in x.shape[2:]:
        _at_least(size, 1, "an empty image cannot be resized")


_CHECKS: dict[str, Handle] = {
    "aten::narrow": _narrow,
    "aten::unfold": _unfold,
    "aten::arange": _arange,
    **{f"aten::upsample_{mode}": _resized for mode in _RESIZING.split()},
    **dict.fromkeys(("aten::expand", "aten::expand_as", "aten::broadcast_to"), _expand),
    "aten::copy": lambda target, source, *_: _expand(source, target),
}


def require_fitting_sizes(node: Node, inputs: list[Handle]) -> None:
    pool = _POOL.fullmatch(node.kind)
    if (pool or node.kind in _CHECKS) and not any(isinstance(it, Unknown) for it in leaves(inputs)):
        with suppress(*GIVING_UP):
            _pool(pool[1], int(pool[2]), *inputs) if pool else _CHECKS[node.kind](*inputs)
