"""The strides of views, and whether the views that back ends rewrite are valid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ivalue.passes.layouts import Layout, Prediction
from ivalue.types.dtypes import MemoryFormat

Strides = Sequence[int]

SOURCE = frozenset([0])
_CONTIGUOUS = MemoryFormat.contiguous_format.code


def _names(names: str) -> frozenset[str]:
    return frozenset(name if "::" in name else f"aten::{name}" for name in names.split())


_RESHAPING = _names(
    """reshape reshape_as view view_as _unsafe_view flatten unflatten squeeze unsqueeze
    alias detach data prim::data"""
)
_MAY_COPY = _names("reshape reshape_as flatten")
_EXPANDING = _names("expand expand_as broadcast_to")
_SWAPPING = _names("transpose swapaxes swapdims")
_CUTTING = _names(
    "narrow chunk unsafe_chunk split unsafe_split split_with_sizes unsafe_split_with_sizes"
)


def predict(name: str, source: Layout, options: Sequence[Any], result: Any) -> Prediction | None:
    """Complete what a type rule says of a view, or of a list of views. None if the call fails."""
    if name == "aten::contiguous":
        return _contiguous(source, options[0], result)
    if type(result) is list:
        return Prediction([[_strided(name, source, options, it) for it in result]], SOURCE)
    if (is_valid := _is_valid(name, source, options, result)) is False:
        return None
    result = _strided(name, source, options, result)
    if not is_valid or source.strides is None or not all(source.shape):
        return Prediction([result], SOURCE, is_checked=bool(is_valid))
    if name in _RESHAPING and result.strides is None:
        copied = Prediction([result.dense()], frozenset(), is_checked=True)
        return copied if name in _MAY_COPY else None
    is_reshape = source.is_contiguous and result.is_contiguous and _is_as_large(source, result)
    return Prediction([result], SOURCE, is_checked=True, is_reshape=is_reshape)


def broadcast(sources: list[Layout], results: list[Layout]) -> Prediction:
    """As `predict`, for `broadcast_tensors`."""
    pairs = list(zip(sources, results, strict=True))
    is_valid = all(_is_valid("aten::expand_as", source, [it], it) for source, it in pairs)
    expanded = [_strided("aten::expand", source, (), it) for source, it in pairs]
    return Prediction([expanded], SOURCE, is_checked=is_valid)


def _strided(name: str, source: Layout, options: Sequence[Any], view: Layout) -> Layout:
    """Give a view its strides, if they are known."""
    is_known = source.strides is not None and view.dtype == source.dtype and all(view.shape)
    found = _strides(name, source, options, view) if is_known else None
    return view if found is None else view._replace(strides=tuple(found))


def _contiguous(source: Layout, memory_format: Any, result: Layout) -> Prediction:
    if memory_format != _CONTIGUOUS or not result.is_array or not all(result.shape):
        return Prediction([result], SOURCE)
    if source.is_contiguous:
        return Prediction([source], SOURCE, is_checked=True, is_identity=True)
    viewed = SOURCE if source.strides is None else frozenset[int]()
    return Prediction([result.dense()], viewed, is_checked=True)


def _is_valid(name: str, source: Layout, options: Sequence[Any], result: Any) -> bool | None:
    """Say whether a call is sure to return, sure to fail, or None. A rule takes that on trust."""
    rank = len(source.shape)
    if name == "aten::t":
        return rank <= 2
    if name in _SWAPPING:
        return rank > 1 or None
    if name == "aten::permute":
        return sorted(dim + rank * (dim < 0) for dim in options[0]) == list(range(rank))
    if name == "aten::slice":
        return bool(options[3] > 0)
    if name == "aten::select":
        dim, index = options
        return -source.shape[dim] <= index < source.shape[dim] if type(index) is int else None
    if name == "aten::flatten" and rank:
        return len(result.shape) <= rank and _is_as_large(source, result)
    asked = next((it.shape if type(it) is Layout else it for it in options if _is_shape(it)), None)
    if name in _EXPANDING and asked is not None:
        pairs = zip(reversed(source.shape), reversed(asked), strict=False)
        return len(asked) >= rank and all(new in (-1, old) or old == 1 for old, new in pairs)
    if name in _RESHAPING and result.dtype == source.dtype:
        has_sizes = name == "aten::squeeze" or asked is None or min(asked, default=0) >= -1
        is_empty_split = name == "aten::unflatten" and not (asked and all(source.shape))
        return None if is_empty_split else has_sizes and _is_as_large(source, result)
    return None


def _is_shape(option: Any) -> bool:
    return type(option) in (list, Layout)


def _is_as_large(source: Layout, result: Layout) -> bool:
    return math.prod(source.shape) == math.prod(result.shape)


def _strides(name: str, source: Layout, options: Sequence[Any], view: Layout) -> Strides | None:
    assert source.strides is not None
    strides = list(source.strides)
    if name in _RESHAPING:
        return reshaped(source.shape, strides, view.shape)
    if name in _EXPANDING:
        own = [step * (size > 1) for size, step in zip(source.shape, strides, strict=True)]
        return [0] * (len(view.shape) - len(own)) + own
    if name == "aten::slice":
        strides[options[0]] *= options[3]
    elif name in ("aten::select", "aten::unbind"):
        del strides[options[0]]
    elif name == "aten::permute":
        return [strides[dim] for dim in options[0]]
    elif name in ("aten::t", "aten::numpy_T"):
        strides.reverse()
    elif name in _SWAPPING:
        if len(strides) > 1:
            first, second = options
            strides[first], strides[second] = strides[second], strides[first]
    elif name not in _CUTTING:
        return None
    return strides


def reshaped(old: Sequence[int], strides: Strides, new: Sequence[int]) -> Strides | None:
    """Return the strides that show the same elements in a new shape, or None if it takes a copy."""
    runs: list[tuple[int, int]] = []  # the length and stride of each evenly spaced stretch
    for size, stride in zip(old, strides, strict=True):
        if size > 1:
            is_joined = runs and runs[-1][1] == size * stride
            runs.append((size * runs.pop()[0] if is_joined else size, stride))
    found, left, stride = [], 1, 0
    for size in reversed(new):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        found.append(stride)
        left, stride = left // size, stride * size
    return found[::-1]
