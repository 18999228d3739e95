"""Operators by name: `ops.aten.add` and `call("aten::add", ...)`."""

from __future__ import annotations

from typing import Any

from ivalue.calls.failures import UnknownOperatorError
from ivalue.calls.overloads import Operator, find_operator, find_overload
from ivalue.calls.registry import operator_names
from ivalue.errors import UsageError, describe
from ivalue.operators.kernel_table import Function


class _Namespace:
    """The operators of one namespace, as attributes."""

    def __init__(self, name: str) -> None:
        self.__prefix = name + "::"

    def __getattr__(self, name: str) -> Operator:
        if name.startswith("_Namespace"):  # a copy that is still empty
            raise AttributeError(name)
        found = vars(self)[name] = find_operator(self.__prefix + name)
        return found

    def __dir__(self) -> list[str]:
        names = (name for name in operator_names() if name.startswith(self.__prefix))
        return [name.removeprefix(self.__prefix) for name in names]

    def __repr__(self) -> str:
        return f"<operators of {self.__prefix[:-2]}>"


class _Operators:
    """All namespaces of operators, as attributes: `ops.aten.add.Tensor`."""

    def __getattr__(self, name: str) -> _Namespace:
        if name.startswith("__"):
            raise AttributeError(name)
        found = vars(self)[name] = _Namespace(name)
        return found

    def __dir__(self) -> list[str]:
        return sorted({name.partition("::")[0] for name in operator_names()})


ops = _Operators()
_by_name: dict[str, Function] = {}


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the overload `aten::add.Tensor`, or the first one of `aten::add` that fits.

    `aten::add.default` is the overload that has no name. The tensors choose between NumPy and
    torch; where there are none, `tensors="torch"` does.
    """
    try:
        function = _by_name[name]
    except (KeyError, TypeError):
        function = None
    return (function or _look_up(name))(*args, **kwargs)


def _look_up(name: object) -> Function:
    if not isinstance(name, str) or "::" not in name:
        error = UnknownOperatorError if isinstance(name, str) else UsageError
        raise error(f'expected the name of an operator, such as "aten::add", got {describe(name)}')
    found = find_overload(name.removesuffix(".default")) if "." in name else find_operator(name)
    _by_name[name] = found
    return found
