"""The Python text of one node, with places for its inputs and helpers."""

from __future__ import annotations

from typing import Any, NamedTuple

from ivalue.ir.operations import Operation
from ivalue.operators.kernel_table import Function


class Template(NamedTuple):
    """Python for one node. In the text, `{0}` is its first input and `{h[0]}` its first helper."""

    text: str
    helpers: tuple[Any, ...] = ()
    is_statement: bool = False
    """It has no value. If its output is needed, it assigns that to `{out}`."""
    is_total: bool = False
    """It cannot fail and works on numbers alone, so it may be evaluated later than it stands."""
    fallback: Function | None = None
    """What to call with the inputs instead, where the expression turns them down."""
    operation: Operation | None = None


def placeholders(count: int, start: int = 0) -> str:
    """Return `{0}, {1}, ` and so on, with a comma after each."""
    return "".join(f"{{{at}}}, " for at in range(start, count))


def call_of(function: Function, count: int, start: int = 0) -> Template:
    """Return the template that calls `function` with the inputs from `start` to `count`."""
    return Template(f"{{h[0]}}({placeholders(count, start)[:-2]})", (function,))
