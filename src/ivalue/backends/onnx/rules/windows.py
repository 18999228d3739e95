"""Convolutions, pools, resizing and sampling."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ivalue.backends.onnx.rules.products import kept_in_floats, was_integers
from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Var
from ivalue.backends.onnx.writer import Writer
from ivalue.operators.dims import window_reach
from ivalue.passes.builder.handles import Shape, Tensor, is_known
from ivalue.passes.decompose.rules.interpolation import RESIZES
from ivalue.types.dtypes import DType

_NARROW = (DType.float32, DType.float16, DType.bfloat16)


def _padded(g: Writer, x: Var, before: list[Any], after: list[Any]) -> Var:
    return g.op("Pad", x, [0, 0, *before, 0, 0, *after])


def _has_kernel(x: Tensor, *_: object) -> bool:
    return x.dtype in _NARROW


def _is_convolution(x: Tensor, _weight: Tensor, _bias: Tensor | None, *options: Any) -> bool:
    stride, padding, dilation, is_transposed, extra, groups = options
    if not is_known([stride, dilation, extra, groups, padding if is_transposed else []]):
        return False
    return _has_kernel(x) and all(a < b for a, b in zip(extra, stride, strict=True))


@rule("convolution", when=_is_convolution)
def convolution(g: Writer, x: Var, weight: Var, bias: Var | None, *options: Any) -> Var:
    stride, padding, dilation, is_transposed, extra, groups = options
    x, size = kept_in_floats(g, x, weight), weight.shape[2:]
    attributes = {
        "strides": stride,
        "dilations": dilation,
        "group": groups,
        "kernel_shape": size if is_known(size) else None,
    }
    if not is_transposed:
        if any(isinstance(it, Var) for it in padding):
            x, padding = _padded(g, x, padding, padding), [0] * len(padding)
        return g.op("Conv", x, weight, bias, pads=padding * 2, **attributes)
    attributes |= {"pads": padding * 2, "output_padding": extra}
    return g.op("ConvTranspose", x, weight, bias, **attributes)


# Pools


def _end_pads(reach: list[int], stride: list[int], padding: list[int], ceil: bool) -> list[int]:
    """Runtimes differ on `ceil_mode`, so it becomes as much more padding as gives torch's count."""
    grown = [min(p + s - 1, r - 1) for r, s, p in zip(reach, stride, padding, strict=True)]
    return grown if ceil else padding


def _max_pool_attributes(*options: Any) -> dict[str, Any]:
    size, stride, padding, dilation, ceil = options
    pads = padding + _end_pads(list(map(window_reach, size, dilation)), stride, padding, ceil)
    return {"kernel_shape": size, "strides": stride, "pads": pads, "dilations": dilation}


def _is_max_pool(x: Tensor, *options: Any) -> bool:
    """The runtime takes no padding as long as the kernel."""
    if not is_known(options) or x.dtype in (DType.int16, DType.int32, DType.int64):
        return False
    pairs = zip(_max_pool_attributes(*options)["pads"], options[0] * 2, strict=True)
    return all(pad < size for pad, size in pairs)


def _with_nan_restored(g: Writer, x: Var, result: Var, mend: Callable[[], Var]) -> Var:
    """The runtime's max pools pass over NaN and -inf. A sum shows whether `x` has any."""
    if x.dtype.category != "float" or was_integers(g, x):
        return result
    # A pool reads the layout that the runtime keeps between convolutions.
    terms = g.op("GlobalAveragePool", x) if x.dtype is DType.float32 else x
    is_finite = g.op("Abs", g.op("ReduceSum", terms, keepdims=0)) < math.inf
    return g.branch(is_finite, lambda: [g.op("Identity", result)], lambda: [mend()])[0]


def _any_in_window(g: Writer, flags: Var, *options: Any) -> Var:
    return g.op("MaxPool", g.cast(flags, DType.float32), **_max_pool_attributes(*options)) > 0


def max_pool(g: Writer, x: Var, *options: Any) -> Var:
    def mend() -> Var:
        numbers = g.where(_any_in_window(g, x > -math.inf, *options), maxima, -math.inf)
        return g.where(_any_in_window(g, g.op("IsNaN", x), *options), math.nan, numbers)

    maxima = g.op("MaxPool", x, **_max_pool_attributes(*options))
    return _with_nan_restored(g, x, maxima, mend)


def max_pool_with_indices(g: Writer, x: Var, *options: Any) -> tuple[Var, Var]:
    """The maxima have a node of their own, which is quicker where the indices are not used."""
    attributes, extents = _max_pool_attributes(*options), g.sizes(x)[2:]

    def mend() -> Var:
        """Torch takes a window's last NaN, and its first element if all are -inf."""
        order = g.cast(g.op("Range", 0, g.var(math.prod(extents)), 1), DType.float64)
        order = g.op("Expand", g.reshape(order, extents), g.op("Shape", x))
        last_nan, first = (
            g.cast(g.op("MaxPool", it, **attributes), DType.int64)
            for it in (g.where(g.op("IsNaN", x), order, -1), -order)
        )
        of_numbers = g.where(_any_in_window(g, x > -math.inf, *options), places, -first)
        return g.where(last_nan >= 0, last_nan, of_numbers)

    places = g.ops("MaxPool", 2, x, **attributes)[1] % math.prod(extents)
    return max_pool(g, x, *options), _with_nan_restored(g, x, places, mend)


def avg_pool(g: Writer, x: Var, size: list[int], stride: list[int], *options: Any) -> Var:
    padding, ceil, counts_padding = options[:3]
    divisor = options[3] if options[3:] else None
    ends = _end_pads(size, stride, padding, ceil)
    if ends != padding and not divisor:  # what `ceil` adds is never counted
        if counts_padding and any(padding):
            x, ends = _padded(g, x, padding, padding), np.subtract(ends, padding).tolist()
            padding = [0] * len(size)
        counts_padding = False
    means = g.op(
        "AveragePool",
        x,
        kernel_shape=size,
        strides=stride,
        pads=padding + ends,
        count_include_pad=int(bool(counts_padding or divisor)),
    )
    return means * (math.prod(size) / divisor) if divisor else means


def _has_even_bins(x: Tensor, sizes: Shape) -> bool:
    if x.dtype not in _NARROW or x.rank != len(sizes) + 2 or not is_known(sizes) or 0 in sizes:
        return False
    pairs = zip(x.shape[2:], sizes, strict=True)
    return set(sizes) == {1} or all(isinstance(it, int) and not it % size for it, size in pairs)


def adaptive_avg_pool(g: Writer, x: Var, sizes: list[int]) -> Var:
    if set(sizes) == {1}:
        return g.op("GlobalAveragePool", x)
    size = [extent // count for extent, count in zip(g.sizes(x)[2:], sizes, strict=True)]
    return g.op("AveragePool", x, kernel_shape=size, strides=size)


for _rank in 1, 2, 3:
    rule(f"max_pool{_rank}d", when=_is_max_pool)(max_pool)
    rule(f"max_pool{_rank}d_with_indices", when=_is_max_pool)(max_pool_with_indices)
    rule(f"avg_pool{_rank}d", when=lambda x, *it: _has_kernel(x) and is_known(it))(avg_pool)
    rule(f"adaptive_avg_pool{_rank}d", when=_has_even_bins)(adaptive_avg_pool)


# Resizing and sampling


def _whole_factors(extents: list[Any], sizes: list[Any]) -> list[int] | None:
    """Return the fixed number of times that each size has grown, if there is one."""
    factors = [size // extent for extent, size in zip(extents, sizes, strict=True)]
    is_whole = [extent * it for extent, it in zip(extents, factors, strict=True)] == sizes
    return factors if is_whole and is_known(factors) else None


def _is_resize(mode: str, x: Tensor, sizes: Shape, *options: Any) -> bool:
    """The runtime divides where torch multiplies, so they may break a tie of neighbours unalike."""
    if any(it is not None for it in options[-len(sizes) :]) or not is_known(options):
        return False
    if mode.startswith("nearest"):
        has_kernel = x.dtype in (*_NARROW, DType.uint8, DType.int8)
        factors = _whole_factors(x.shape[2:], sizes)
        return has_kernel and factors is not None and max(factors) <= 32
    return x.dtype in _NARROW and not (mode.endswith("_aa") and options[0])


def resize(mode: str, g: Writer, x: Var, sizes: list[Any], *options: Any) -> Var:
    attributes: dict[str, Any] = {"mode": mode.removesuffix("_aa")}
    if mode.startswith("nearest"):
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif options[0]:
        attributes["coordinate_transformation_mode"] = "align_corners"
    elif mode.endswith("_aa"):
        attributes |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    wanted: Any = g.results[0]
    if factors := _whole_factors(x.shape[2:], list(wanted.shape[2:])):
        return g.op("Resize", x, None, np.array([1, 1, *factors], np.float32), **attributes)
    return g.op("Resize", x, None, None, [*g.sizes(x)[:2], *sizes], **attributes)


for _name, (_mode, _) in RESIZES.items():
    if _mode != "lanczos_aa":
        rule(_name, when=partial(_is_resize, _mode))(partial(resize, _mode))


def _is_batch_of_columns(x: Tensor, _: Shape, *options: list[int]) -> bool:
    return _has_kernel(x) and x.rank == 3 and is_known(options)


@rule("col2im", when=_is_batch_of_columns)
def col2im(g: Writer, x: Var, extents: list[Any], *options: list[int]) -> Var:
    size, dilation, padding, stride = options
    return g.op("Col2Im", x, extents, size, dilations=dilation, pads=padding * 2, strides=stride)


# The runtime picks the nearest point before it reflects, so that a tie goes the other way.
@rule("grid_sampler", when=lambda x, grid, mode, padding, _: (mode, padding) != (1, 2))
def grid_sample(g: Writer, x: Var, grid: Var, mode: int, padding: int, is_aligned: bool) -> Var:
    dtype = x.dtype if x.dtype is DType.float64 else DType.float32
    samples = g.op(
        "GridSample",
        g.cast(x, dtype),
        g.cast(grid, dtype),
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(bool(is_aligned)),
    )
    return g.cast(samples, x.dtype)
