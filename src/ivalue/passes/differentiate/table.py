"""The table of derivative rules.

A rule takes the gradient of an operator's result, the result, and the operator's arguments, all as
handles. It returns one item for each leading argument: its gradient, None, or a function that
returns the gradient, which is called only if that is needed. A gradient may still have the dtype
and the broadcast shape of the result. An operator with several results has a list of each, with
None for the gradients that do not exist.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from ivalue.errors import RegistrationError, describe
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.operators.schemas import Schema

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)


class Derivative(NamedTuple):
    rule: Rule
    broadcasts: bool = False
    """Its arguments are broadcast, so each gradient is summed down to its argument's shape."""
    result: Rule | None = None
    """For a user's operator, what gives a tensor with the dtype and shape of its result."""


DERIVATIVES: dict[str, Derivative] = {}
_USERS: dict[str, Derivative] = {}
_registered: list[str] = []


def rule_revision() -> int:
    """Return a number that grows whenever the program registers a derivative."""
    return len(_registered)


def derivatives(names: str, *partials: Rule | None, broadcasts: bool = False) -> None:
    """Register one function of a rule's arguments for each argument of some `aten` overloads."""

    def rule(*arguments: Any) -> list[Rule | None]:
        return [it and partial(it, *arguments) for it in partials]

    for name in names.split():
        assert f"aten::{name}" not in DERIVATIVES, name
        DERIVATIVES[f"aten::{name}"] = Derivative(rule, broadcasts)


def derivative(name: str, *, result: Rule | None = None) -> Callable[[R], R]:
    """Register the decorated function as the derivative of an operator, such as "demo::scale".

    It is called as `rule(gradient, result, *arguments)` and returns the gradient of the first
    argument, or a tuple with one gradient or None for each. Its tensors are symbolic: they have
    `dtype`, `shape`, arithmetic, and each of torch's operators as a method.

    The result of an operator of your own is taken to have the dtype and shape of its first tensor,
    and each run checks that. Otherwise `result`, a function of the same symbolic arguments, returns
    a tensor that has them, or a tuple of such.
    """
    if not isinstance(name, str) or "::" not in name:
        raise RegistrationError(f'expected a name such as "demo::scale", got {describe(name)}')

    def register(rule: R) -> R:
        def listed(*arguments: Any) -> Any:
            found = rule(*arguments)
            return found if isinstance(found, tuple) else [found]

        _USERS[name] = Derivative(listed, True, result)
        _registered.append(name)
        return rule

    return register


@cache
def load_rules() -> None:
    with BUILD_LOCK:
        for family in "pointwise", "tensors", "linalg", "fourier":
            import_module(f"ivalue.passes.differentiate.{family}")


def users_derivative(schema: Schema) -> Derivative | None:
    return _USERS.get(schema.full_name) or _USERS.get(schema.name)


def find_derivative(schema: Schema) -> Derivative | None:
    return users_derivative(schema) or DERIVATIVES.get(schema.full_name)
