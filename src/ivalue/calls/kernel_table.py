"""The table that kernels register in, by the name of their overload.

A kernel takes every argument of its schema by position, already converted: lists for `int[]`,
integer codes for dtypes, layouts and memory formats, `Device` for devices, and a Python number
where the operator lets one stand for a tensor. It returns one value, a tuple of several, or None.
Callers silence NumPy's floating-point warnings and turn what a kernel raises into OperatorError.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from ivalue.errors import RegistrationError

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Kernel(NamedTuple):
    """One overload's implementation."""

    run: Function
    takes_torch: bool = False
    """It works on numbers and containers alone, so it serves torch tensors too."""
    prepare: Callable[..., Function] | None = None
    """Takes the arguments not in `varying`, in order, and returns a function of the others."""
    varying: tuple[int, ...] = ()
    takes_out: bool = False
    """`run` also takes `out=`: one of its own tensor arguments, which it may overwrite.

    It does so only where dtype and shape allow, so callers use what it returns.
    """


_kernels: dict[str, Kernel] = {}


def add_kernel(name: str, entry: Kernel) -> None:
    """Register `entry` for the overload `name`, such as "aten::add.Tensor" or "aten::relu"."""
    if _kernels.setdefault(name, entry) is not entry:
        raise RegistrationError(f"{name} has a kernel already")


def kernel(*names: str, takes_torch: bool = False, takes_out: bool = False) -> Callable[[F], F]:
    """Register the decorated function for each of the overloads in `names`."""

    def register(run: F) -> F:
        for name in names:
            add_kernel(name, Kernel(run, takes_torch, takes_out=takes_out))
        return run

    return register


def staged_kernel(*names: str, varying: tuple[int, ...] = (0,)) -> Callable[[F], F]:
    """Register a kernel that does the work on weights and options apart from the work on data.

    The decorated function takes the arguments whose positions are not in `varying` and returns
    a function of those that are. A plain call runs both stages; compiled code runs the first
    once where its arguments are fixed. The second stage may be called from several threads.
    """

    def register(prepare: F) -> F:
        def run_on_first(data: Any, *fixed: Any) -> Any:
            return prepare(*fixed)(data)

        def run_on_any(*arguments: Any) -> Any:
            fixed = [argument for at, argument in enumerate(arguments) if at not in varying]
            return prepare(*fixed)(*[arguments[at] for at in varying])

        run: Function = run_on_first if varying == (0,) else run_on_any
        for name in names:
            add_kernel(name, Kernel(run, False, prepare, varying))
        return prepare

    return register


@cache
def all_kernels() -> dict[str, Kernel]:
    """Return the whole table, loading the kernels on first use."""
    # By name, because the kernels stand above this package and register with it.
    importlib.import_module("ivalue.kernels.catalog")
    return _kernels


def find_kernel(name: str) -> Kernel | None:
    """Return the kernel of the overload `name`, if it has one."""
    return all_kernels().get(name)
