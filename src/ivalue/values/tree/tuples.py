"""Tuples of any class: their field names, and copies with other items."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def fields_of(value: tuple[Any, ...]) -> tuple[str, ...] | None:
    """Return the field names of a named tuple, or of a structure that a torch operator returns."""
    if type(value) is tuple:
        return None
    fields = getattr(type(value), "_fields", None) or getattr(type(value), "__match_args__", None)
    return fields if isinstance(fields, tuple) and len(fields) == len(value) else None


def tuple_like(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """Return a tuple that holds `items`, of the class of `original` if that can hold them."""
    cls, items = type(original), tuple(items)
    try:
        return tuple.__new__(cls, items)  # a subclass's own constructor may take anything
    except TypeError:  # a class written in C, such as torch.Size
        with suppress(TypeError):
            return cls(items)
    return items
