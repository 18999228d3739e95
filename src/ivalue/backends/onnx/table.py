"""The table of rules.

A rule takes the `Writer` and then every argument of its overload by position, as `values.py` has
them, and returns the result or results. An operator with a rule is not decomposed, and comes in the
normal form that docs/operators.md gives. A rule raises `Unsupported` for what it cannot write.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from ivalue.operators.build_lock import import_package
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.schemas import Schema
from ivalue.types.symbols import qualified

R = TypeVar("R", bound=Callable[..., Any])


class Rule(NamedTuple):
    write: Callable[..., Any]
    when: Callable[..., Any] | None = None


class Builtin:
    """Marks the rules for operators on numbers and containers, whose names tensors share."""


class AnyForm:
    """Marks the rules for calls that could not be decomposed, or brought into a normal form."""


RULES: dict[tuple[type | None, str], Rule] = {}


def rule(
    names: str, *, when: Callable[..., Any] | None = None, of: type | None = None
) -> Callable[[R], R]:
    """Register a rule for operators or overloads, which are in `aten` unless they say otherwise.

    `when` gets the arguments as a decomposition does. If it is false, that is used instead.
    `of` is `Builtin`, `AnyForm`, or the class of `Composite` that is among the arguments.
    """

    def register(write: R) -> R:
        for name in qualified(names):
            assert (of, name) not in RULES, name
            RULES[of, name] = Rule(write, when)
        return write

    return register


@cache
def load_rules() -> None:
    import_package("ivalue.backends.onnx.rules")


def find_rule(schema: Schema, of: type | None = None) -> Rule | None:
    if of is None and is_builtin(schema.full_name):
        return RULES.get((None, schema.full_name)) or find_rule(schema, Builtin)
    return RULES.get((of, schema.full_name)) or RULES.get((of, schema.name))
