"""Resizing, as weighted sums of neighbours along one axis after another.

In its normal form a resize has its output sizes, and a scale factor only where that says more.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ivalue.passes.builder.handles import Number, Shape, Tensor, call, emit_tensor, is_known
from ivalue.passes.decompose.operands import along, arange, cast, is_exact, where, wide_dtype
from ivalue.passes.decompose.rules.indexing import index_along
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, maximum

INT64 = DType.int64
_LINEAR_NAMES = ("linear", "bilinear", "trilinear")
RESIZES = {
    **{f"upsample_nearest{n}d": ("nearest", n) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": ("nearest-exact", n) for n in (1, 2, 3)},
    **{f"upsample_{name}{n}d": ("linear", n) for n, name in enumerate(_LINEAR_NAMES, 1)},
    "upsample_bicubic2d": ("cubic", 2),
    "_upsample_bilinear2d_aa": ("linear_aa", 2),
    "_upsample_bicubic2d_aa": ("cubic_aa", 2),
    "_upsample_lanczos2d_aa": ("lanczos_aa", 2),
}
"""The mode of each operator, and how many axes it resizes."""
_SHORT = 1 << 10


def cubic_weight(distance: Tensor, sharpness: float = -0.75) -> Tensor:
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return where(distance <= 1, near, where(distance < 2, far, 0))


# The reach and the kernel of each filter.
_FILTERS: dict[str, tuple[int, Any]] = {
    "linear": (1, lambda distance: (1 - distance).relu()),
    "cubic": (2, cubic_weight),
    "linear_aa": (1, lambda distance: (1 - distance).relu()),
    "cubic_aa": (2, partial(cubic_weight, sharpness=-0.5)),
    "lanczos_aa": (3, lambda it: where(it < 3, it.sinc() * (it / 3).sinc(), 0)),
}


def _scaled(size: Size, factor: Number) -> Size:
    if is_known(factor) and isinstance(size, int):
        return int(size * factor)
    if is_known(factor) and (ratio := factor.as_integer_ratio())[0] <= _SHORT:
        result: Size = size * ratio[0] // ratio[1]
        return result
    product = cast(size, DType.float64) * cast(factor, DType.float64)
    return maximum(call("Int.Tensor", cast(product, INT64)), 0)


def _normal_resize(name: str, x: Tensor, sizes: Shape, *options: Any) -> Tensor:
    def needed(extent: Size, size: Size, factor: Number) -> Number:
        if factor is None or not is_known(factor):
            return factor
        numerator, denominator = factor.as_integer_ratio()
        return None if factor <= 0 or extent * numerator == size * denominator else factor

    rank = len(sizes)
    factors = map(needed, x.shape[2:], sizes, options[-rank:])
    return emit_tensor(f"{name}.", x, sizes, *options[:-rank], *factors)


def _by_either(name: str, x: Tensor, sizes: Shape | None, *options: Any) -> Tensor:
    *aligned, factors = options
    sizes = list(map(_scaled, x.shape[2:], factors)) if sizes is None else sizes
    return _normal_resize(name, x, sizes, *aligned, *(factors or [None] * len(sizes)))


def _taps(
    mode: str, extent: Size, size: Size, step: Tensor, is_aligned: bool
) -> tuple[Tensor, Tensor]:
    """Return the places that each output reads, and their weights."""
    (reach, weigh), targets = _FILTERS[mode], arange(size, step.dtype)[:, None]
    if not mode.endswith("_aa"):
        sources = targets * step if is_aligned else (targets + 0.5) * step - 0.5
        sources = sources.relu() if mode == "linear" else sources
        floors, offsets = sources.floor().clamp(None, extent - 1), arange(2 * reach) + (1 - reach)
        weights = weigh((offsets - (sources - floors).clamp(0, 1)).abs())
        return (cast(floors, INT64) + offsets).clamp(0, extent - 1), weights
    centres, stretch = (targets + 0.5) * step, step.clamp(1)
    first = cast(centres - reach * stretch + 0.5, INT64).clamp(0)
    stop = cast(centres + reach * stretch + 0.5, INT64).clamp(None, extent)
    count = maximum(call("Int.Tensor", (stop - first).amax([0, 1])), 1)
    places = first + arange(count)
    weights = where(places < stop, weigh((places - centres + 0.5).abs() / stretch), 0)
    totals = weights.sum([1], True)
    return places.clamp(None, extent - 1), weights / where(totals.eq(0), 1, totals)


def _in_fixed_point(weights: Tensor) -> Tensor:
    """Round weights as torch does for bytes: to the most binary places that fit 16 bits."""
    unit = 2.0 ** (32767.5 / weights.amax([0, 1])).log2().floor().clamp(None, 22)
    return (weights * unit + weights.sign() * 0.5).trunc().div(unit)


def resize(mode: str, x: Tensor, sizes: Shape, *options: Any) -> Tensor:
    is_nearest, dtype = mode.startswith("nearest"), x.dtype
    is_aligned, is_bytes = not is_nearest and bool(options[0]), is_exact(x) and not is_nearest
    # Torch finds the sources in the tensor's own precision, and ties depend on that.
    precision = DType.float64 if is_bytes else DType.float32 if is_exact(x) else wide_dtype(dtype)
    number = partial(cast, dtype=precision)
    x = x if is_nearest else number(x)
    axes = zip(range(2, x.rank), sizes, options[-len(sizes) :], strict=True)
    for dim, size, factor in reversed(list(axes)):
        extent = x.shape[dim]
        if extent == size and factor is None:
            continue
        step = number(extent) / number(size)
        if is_aligned:
            step = where(number(size) > 1, number(extent - 1) / number(size - 1), 0)
        elif factor is not None:
            asked = number(cast(factor, DType.float64).reciprocal())
            keeps_size = cast(size, INT64).eq(extent) & cast(mode != "cubic", DType.bool)
            step = asked if mode == "nearest-exact" else where(keeps_size, step, asked)
        if is_nearest:
            sources = (arange(size, step.dtype) + (0.0 if mode == "nearest" else 0.5)) * step
            x = x.index_select(dim, cast(sources, INT64).clamp(None, extent - 1))
            continue
        places, weights = _taps(mode, extent, size, step, is_aligned)
        weights = _in_fixed_point(weights) if is_bytes else weights
        x = (index_along(x, dim, places) * along(weights, dim + 1, x.rank + 1)).sum([dim + 1])
        x = (x + 0.5).floor().clamp(0, 255) if is_bytes else x
    return cast(x, dtype)


for _name, (_mode, _) in RESIZES.items():
    normal_form(f"{_name}.vec")(partial(_by_either, _name))
    normal_form(_name)(partial(_normal_resize, _name))
    decomposition(_name)(partial(resize, _mode))


@decomposition("__interpolate __upsample __upsample_nearest")
def interpolate(
    x: Tensor,
    size: Any,
    factor: Any,
    mode: str = "nearest",
    is_aligned: bool | None = None,
    recomputes: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    rank = x.rank - 2
    factors = factor if isinstance(factor, list) else [factor] * rank
    sizes = size if isinstance(size, list) else [size] * rank
    sizes = list(map(_scaled, x.shape[2:], factors)) if size is None else sizes
    if mode == "area":
        pooled: Tensor = call(f"adaptive_avg_pool{rank}d.", x, sizes)
        return pooled
    wanted = mode.removeprefix("bi").removeprefix("tri") + "_aa" * antialias, rank
    name = {it: name for name, it in RESIZES.items()}[wanted]
    aligned = [] if mode.startswith("nearest") else [bool(is_aligned)]
    return _normal_resize(name, x, sizes, *aligned, *([None] * rank if recomputes else factors))


decomposition("__upsample_bilinear")(partial(interpolate, mode="bilinear", is_aligned=True))
