"""What is known of a value before the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ivalue.ir.guards import Path
from ivalue.ir.nodes import Block, Node, Value
from ivalue.passes.layouts import Layout, key_of
from ivalue.types.model import Type

UNKNOWN: Any = object()


class CannotSpecialize(Exception):
    """The graph does something that only plain code gets right."""


class TooLarge(CannotSpecialize):
    """Inlining and unrolling have made too many nodes."""


class LayoutsChange(CannotSpecialize):
    """The graph may change the shape or strides of a tensor in place."""


class Raised(Exception):
    """The model raises here, so nothing after it in the block is reached."""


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
    path: Path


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

    def stand_in(self) -> Any:
        """Return what a kernel that only moves items takes: a new list of terms, or a constant."""
        items = None if self.content is None else self.items
        return self.constant if items is None else list(items)

    def is_same_as(self, other: Term) -> bool:
        are_constants = self.value is None and other.value is None
        return self is other or (are_constants and key_of(self.constant) == key_of(other.constant))
