"""The layouts of tensors as our kernels give them, and which tensors count as constants."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ivalue.tensors.bridge import is_torch_tensor, require_torch


class Layout(NamedTuple):
    """All of a tensor but its data."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...] | None
    """None if unknown, as always on torch, which picks them by settings that no run checks."""

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        strides = tensor.strides if isinstance(tensor, np.ndarray) else None
        return cls(tuple(tensor.shape), tensor.dtype, strides)

    @property
    def is_array(self) -> bool:
        return isinstance(self.dtype, np.dtype)

    @property
    def is_contiguous(self) -> bool:
        """Whether it is known to be an array in C order, without gaps."""
        return self.strides is not None and self.lies_like(self.dense())

    def lies_like(self, other: Layout) -> bool:
        """Whether both are known to be the same, but for the strides that lead to no element."""
        if self[:2] != other[:2] or self.strides is None or other.strides is None:
            return False
        dims = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or mine == theirs for size, mine, theirs in dims)

    def dense(self, order: Sequence[int] | None = None) -> Layout:
        """Return that of a new array, whose dimensions have `order` from outermost to innermost."""
        strides, step = list(self.shape), self.dtype.itemsize
        for dim in reversed(order or range(len(strides))):
            strides[dim], step = step, step * self.shape[dim]
        return Layout(self.shape, self.dtype, tuple(strides))

    def blank(self) -> Any:
        """Return a tensor to ask for its layout, which takes no memory until it is read."""
        if not self.is_array:
            return require_torch().zeros((), dtype=self.dtype, device="cpu").expand(self.shape)
        strides = self.strides or self.dense().strides or ()
        spans = [stride * (size - 1) for size, stride in zip(self.shape, strides, strict=True)]
        if 0 in self.shape:
            spans = []
        memory = np.zeros(sum(map(abs, spans)) + self.dtype.itemsize, np.uint8)
        offset = -sum(span for span in spans if span < 0)
        return np.ndarray(self.shape, self.dtype, memory.data, offset, strides)


def common_layout(first: Layout | None, second: Layout | None) -> Layout | None:
    """Return what is known of a tensor that has one layout or the other."""
    if first is None or second is None or first[:2] != second[:2]:
        return None
    return first if first.lies_like(second) else first._replace(strides=None)


class Prediction(NamedTuple):
    """For each result its layout, or those of its items, and the arguments that they may view."""

    layouts: list[Layout | list[Layout] | None]
    viewed: frozenset[int]
    is_checked: bool = False
    """The call is sure to return. Else all this holds only if it does, so the run must make it."""
    is_reshape: bool = False
    """The result and the first argument are the same elements, both in C order."""
    is_identity: bool = False
    """The result is the first argument itself."""


def arrays_in(value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(item, np.ndarray) or is_torch_tensor(item):
            yield item


def has_layout(value: Any) -> bool:
    """Whether `value` is a plain array, or a plain tensor of torch's on the CPU."""
    if not is_torch_tensor(value):
        return type(value) is np.ndarray
    torch = require_torch()
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def is_frozen(value: Any) -> bool:
    """Whether `value` is a read-only array, which is taken never to change."""
    return type(value) is np.ndarray and not value.flags.writeable


def key_of(payload: Any) -> Any:
    """Return a hashable stand-in for a constant, in which a tensor counts by its identity."""
    if isinstance(payload, (list, tuple)):
        return type(payload), *map(key_of, payload)
    if isinstance(payload, (float, complex)):
        return repr(payload)  # keeps the zeros apart, and NaN equal to itself
    return (type(payload), payload) if payload.__hash__ is not None else id(payload)
