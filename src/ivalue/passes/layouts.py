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
    """None for torch's tensors, whose kernels pick strides by settings that no run checks."""

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        strides = tensor.strides if isinstance(tensor, np.ndarray) else None
        return cls(tuple(tensor.shape), tensor.dtype, strides)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: Any, order: Sequence[int]) -> Layout:
        """Return that of a new array, whose dimensions have `order` from outermost to innermost."""
        strides, step = list(shape), dtype.itemsize
        for dim in reversed(order):
            strides[dim], step = step, step * shape[dim]
        return cls(shape, dtype, tuple(strides))

    def blank(self) -> Any:
        """Return a tensor to ask for its layout, which takes no memory until it is read."""
        if self.strides is None:
            return self._replace(shape=()).example().expand(self.shape)
        return self.example()

    def example(self) -> Any:
        """Return writable zeros with this layout."""
        if self.strides is None:
            return require_torch().zeros(self.shape, dtype=self.dtype, device="cpu")
        spans = [stride * (size - 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        if 0 in self.shape:
            spans = []
        memory = np.zeros(sum(map(abs, spans)) + self.dtype.itemsize, np.uint8)
        offset = -sum(span for span in spans if span < 0)
        return np.ndarray(self.shape, self.dtype, memory.data, offset, self.strides)


class Probe(NamedTuple):
    """For each result its layout, or those of its items, and the arguments that they may view."""

    layouts: list[Layout | list[Layout] | None]
    viewed: frozenset[int]
    is_reshape: bool
    """The result and the first argument are the same elements, both in C order."""
    is_identity: bool
    """The result is the first argument itself."""
    is_predicted: bool = False
    """It comes from rules, which hold only if the call returns. So the run must make the call."""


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
