"""What a program takes as given about a call, as data that any back end can check or declare."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

Path = tuple[Any, ...]
"""Where a value is when a call starts: the position of an argument, then the steps into it.

A step is an `errors.Attribute`, or else the position or key of an item.
"""


class Check(Enum):
    """Each member says what the value at a guard's path must be, given its `expected`."""

    IS = "{}"
    """None, a bool, or packed weights."""
    EQUALS = "equal to {}"
    """A number or string of the same class."""
    PRESENT = "a value other than None"
    CLASS = "of the class {}"
    OBJECT = "an object of the same class"
    """`expected` is the Python class and the ClassType."""
    LENGTH = "a list or tuple of the same length"
    """`expected` is the Python class and the length."""
    KEYS = "a dict with the keys {}"
    WEIGHT = "the same read-only array"
    CONTENTS = "an array with the same elements"
    LAYOUT = "a tensor of the same layout"
    """`expected` is the shape, dtype and strides. Without strides it is one of torch's."""
    TYPE = "an array of the type {}"
    """A symbolic size has one value in all the guards of a program."""
    MODE = "the same modes, such as that of gradients"
    """There is no path. `expected` is the name of a mode and its setting."""
    NUMBER = "the same number in a constant tensor"
    """There is no path. `expected` is one of torch's tensors and the number that it holds."""


class Guard(NamedTuple):
    """One condition. That on an object or a container comes before those on what it holds."""

    check: Check
    path: Path
    expected: Any = None
