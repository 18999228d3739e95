"""The table that kernels register in, by the name of their overload.

A kernel takes every argument of its schema by position, already converted: lists for `int[]`,
integer codes for dtypes, layouts and memory formats, `Device` for devices, and a Python number
where the operator lets one stand for a tensor. It returns one value, a tuple of several, or None.
Callers silence NumPy's floating-point warnings and turn what a kernel raises into OperatorError.

A kernel never changes or keeps a list of sizes or tensors that it only reads, and never returns a
buffer that it keeps. The layout and aliasing of its result do not depend on the data. In-place and
`out` overloads without a kernel of their own are derived from the functional one.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from ivalue.errors import RegistrationError
from ivalue.operators.build_lock import BUILD_LOCK

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Call(NamedTuple):
    """What a kernel comes down to for tensors of known shapes, dtypes and strides."""

    function: Function
    arguments: tuple[Any, ...]
    """Example tensors, alone or in lists, stand for the real ones; the rest are constants."""
    takes_out: bool = False
    """`function` takes `out=`: one of its arguments, laid out like the result, to overwrite."""


Shaper = Callable[..., Call | None]


class Kernel(NamedTuple):
    """One overload's implementation."""

    run: Function
    is_builtin: bool = False
    """It works on numbers and containers alone, so it serves torch tensors too."""
    prepare: Callable[..., Function] | None = None
    """Takes the arguments not in `varying`, in order, and returns a function of the others."""
    varying: tuple[int, ...] = ()
    takes_out: bool = False
    """`run` also takes `out=`: one of its own tensor arguments, which it may overwrite.

    It does so only where dtype and shape allow, so callers use what it returns.
    """
    shaped: Shaper | None = None
    """Takes what `run` takes and returns a quicker call with the same result, or None.

    Tensors that vary come as writable examples, whose data means nothing. A read-only array is
    a constant. Their strides are the real ones only for a view, for a list, and where
    the target of a write may overlap itself.
    """


_kernels: dict[str, Kernel] = {}


def add_kernel(name: str, entry: Kernel) -> None:
    """Register `entry` for the overload `name`, such as "aten::add.Tensor" or "aten::relu"."""
    if name in _kernels:
        raise RegistrationError(f"{name} has a kernel already")
    _kernels[name] = entry


def kernel(*names: str, **traits: Any) -> Callable[[F], F]:
    """Register the decorated function for the overloads in `names`; `traits` are of `Kernel`."""

    def register(run: F) -> F:
        entry = Kernel(run, **traits)
        for name in names:
            add_kernel(name, entry)
        return run

    return register


def shaped_kernel(*names: str) -> Callable[[F], F]:
    """Make the decorated function the `Kernel.shaped` of overloads that are registered already."""

    def register(shaped: F) -> F:
        for name in names:
            _kernels[name] = _kernels[name]._replace(shaped=shaped)
        return shaped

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


def registered_kernel(name: str) -> Kernel | None:
    """Return the kernel of `name` among those that have been loaded."""
    return _kernels.get(name)


@cache
def _catalog() -> Any:
    # By name, because the kernels stand above this package and register with it.
    return importlib.import_module("ivalue.kernels.catalog")


def all_kernels() -> dict[str, Kernel]:
    """Load every family and return the whole table, without the derived forms."""
    _catalog().load_all()
    return _kernels


def find_kernel(name: str) -> Kernel | None:
    """Return the kernel of the overload `name`, if it has one or one can be derived."""
    with BUILD_LOCK:
        found: Kernel | None = _catalog().load_kernel(name)
    return found


def is_builtin(name: str) -> bool:
    """Whether the overload `name` works on numbers, strings or containers. No kernel is loaded."""
    family: str = _catalog().families().get(name, "")
    return family.startswith("builtins.")


def find_quantized_kernel(name: str) -> Kernel | None:
    """Return the kernel that the overload `name` has for quantized tensors, if it has its own."""
    with BUILD_LOCK:
        found: Kernel | None = _catalog().load_quantized_kernel(name)
    return found
