"""What is known of a value before the run."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ivalue.ir.graph import Block, Node, Value
from ivalue.tensors.bridge import Array
from ivalue.types.model import Type

UNKNOWN: Any = object()


class CannotSpecialize(Exception):
    """The graph does something that only plain code gets right."""


class TooLarge(CannotSpecialize):
    """Inlining and unrolling have made too many nodes."""


class LayoutsChange(CannotSpecialize):
    """The graph may change the shape or strides of a tensor in place."""


class Layout(NamedTuple):
    """All of an array but its data."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> Layout:
        return cls(array.shape, array.dtype, array.strides)

    def example(self) -> Array:
        """Return writable zeros with this layout."""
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
        *("is_some", "layout", "type", "value"),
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
        self.content, self.layout, self.entry = content, layout, entry
        self.is_some = is_some or not (items is None and layout is None and entry is None)
        """It is known not to be None."""
        self.has_escaped = False

    @property
    def constant(self) -> Any:
        """Its payload, if that is immutable or a tensor of known content; else UNKNOWN."""
        return self._constant if self.content is None or self.content.is_known else UNKNOWN

    @property
    def items(self) -> list[Term] | None:
        """The items of a tuple or future, or of a list of known content."""
        return self._items if self.content is None or self.content.is_known else None


def is_frozen(value: Any) -> bool:
    """Whether `value` is a read-only array, which is taken never to change."""
    return type(value) is np.ndarray and not value.flags.writeable


def key_of(payload: Any) -> Any:
    """Return a hashable stand-in for a constant, in which a tensor counts by its identity."""
    if isinstance(payload, list | tuple):
        return type(payload), *map(key_of, payload)
    if isinstance(payload, float | complex):
        return repr(payload)  # keeps the zeros apart, and NaN equal to itself
    return (type(payload), payload) if isinstance(payload, Hashable) else id(payload)
