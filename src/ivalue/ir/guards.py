"""What a program takes as given about a call, as data that any back end can check or declare."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

from ivalue.errors import Attribute
from ivalue.values.tree.tuples import tuple_like

Path = tuple[Any, ...]
"""Where a value is when a call starts: the position of an argument, then the steps into it.

A step is an `errors.Attribute`, or else the position or key of an item.
"""


def follow(value: Any, steps: Path) -> Any:
    """Return what some steps lead to. A whole path leads from the arguments of a call."""
    for step in steps:
        value = (vars(value) if type(step) is Attribute else value)[step]
    return value


def with_item(container: Any, steps: Path, item: Any) -> Any:
    """Return a copy of nested lists, tuples and dicts that has `item` where the steps lead."""
    if not steps:
        return item
    items = dict(container) if isinstance(container, dict) else list(container)
    items[steps[0]] = with_item(items[steps[0]], steps[1:], item)
    return tuple_like(container, items) if isinstance(container, tuple) else items


class Check(Enum):
    """Each member says what the value at a guard's path must be, given its `expected`."""

    IS = auto()
    """None, a bool, or packed weights."""
    EQUALS = auto()
    """A number or string of the same class."""
    PRESENT = auto()
    """Any value other than None."""
    CLASS = auto()
    OBJECT = auto()
    """An object. `expected` is the Python class, and the ClassType unless that is declared."""
    LENGTH = auto()
    """A list or tuple. `expected` is the Python class and the length."""
    KEYS = auto()
    """A dict with these keys."""
    WEIGHT = auto()
    """This very array, still read-only."""
    CONTENTS = auto()
    """An array with the same elements."""
    LAYOUT = auto()
    """`expected` is the shape, dtype and strides. Without strides it is one of torch's."""
    TYPE = auto()
    """An array of a `TensorType`. A symbolic size has one value in all the guards of a program."""
    MODE = auto()
    """There is no path. `expected` is the name of a mode and its setting."""
    NUMBER = auto()
    """There is no path. `expected` is one of torch's tensors and the number that it holds."""


class Guard(NamedTuple):
    """One condition. That on an object or a container comes before those on what it holds."""

    check: Check
    path: Path
    expected: Any = None
