"""What is known of a value before the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ivalue.ir.nodes import Block, Node, Value
from ivalue.tensors.bridge import is_torch_tensor, require_torch
from ivalue.types.model import Type

UNKNOWN: Any = object()


class CannotSpecialize(Exception):
    """The graph does something that only plain code gets right."""


class TooLarge(CannotSpecialize):
    """Inlining and unrolling have made too many nodes."""


class LayoutsChange(CannotSpecialize):
    """The graph may change the shape or strides of a tensor in place."""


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


class Content:
    """The claim that a list, or a tensor and its views, still holds what it was last seen to hold.

    It ends for good once the run hands the real object to something that may change or keep it.
    """

    __slots__ = ("block", "held", "is_known", "serial", "writes")

    def __init__(self, block: Block | None, serial: int) -> None:
        self.block, self.serial, self.is_known = block, serial, True
        self.writes: list[Node] = []
        """Changes to a list, which the run must make only if it turns out to need the list."""
        self.held: list[Term] = []


class Entry(NamedTuple):
    """An object that the call starts with."""

    instance: Any
    attributes: Value
    path: tuple[object, ...]


class Term:
    """A value of the model. `value` holds it in the run, unless it is a constant to be shared."""

    __slots__ = (
        *("_constant", "_items", "content", "entry", "has_escaped"),
        *("check_layout", "is_some", "seen_layout", "type", "value"),
    )

    def __init__(
        self,
        type: Type,
        value: Value | None = None,
        *,
        constant: Any = UNKNOWN,
        items: list[Term] | None = None,
        content: Content | None = None,
        layout: Layout | None = None,
        entry: Entry | None = None,
        is_some: bool = False,
    ) -> None:
        self.type, self.value, self._constant, self._items = type, value, constant, items
        self.content, self.seen_layout, self.entry = content, layout, entry
        self.check_layout: Callable[[], None] | None = None
        """Makes each run check `seen_layout`, which is worth its time only if that is relied on."""
        self.is_some = is_some or not (items is None and layout is None and entry is None)
        """It is known not to be None."""
        self.has_escaped = False

    @property
    def layout(self) -> Layout | None:
        """Its layout in every run, if it is a tensor and that is known."""
        if (check := self.check_layout) is not None:
            self.check_layout = None
            check()
        return self.seen_layout

    @property
    def constant(self) -> Any:
        """Its payload, if that is immutable or a tensor of known content; else UNKNOWN."""
        return self._constant if self.content is None or self.content.is_known else UNKNOWN

    @property
    def items(self) -> list[Term] | None:
        """The items of a tuple or future, or of a list of known content."""
        return self._items if self.content is None or self.content.is_known else None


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
