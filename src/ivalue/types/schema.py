"""Operator schemas, and their text as torch prints it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ivalue.stored import stable_name
from ivalue.types.lexer import quote
from ivalue.types.model import INT, ListType, OptionalType, Type
from ivalue.types.relations import erase

WILDCARD = "*"
"""The alias set that may hold anything."""

_TAKE_NUMBERS = frozenset(
    f"aten::{name}{suffix}"
    for name in (
        *("add", "sub", "subtract", "mul", "multiply"),
        *("div", "divide", "true_divide", "floor_divide", "copy"),
    )
    for suffix in ("", "_")
) | {"aten::to", "aten::_to_copy", "aten::_conj"}


@stable_name("ivalue.types")
class AliasInfo(NamedTuple):
    """An annotation such as `(a!)` or `(a -> *)`: the sets of a value before and after a call."""

    before: frozenset[str]
    after: frozenset[str]
    is_write: bool = False

    def __str__(self) -> str:
        after = "" if self.after == self.before else " -> " + "|".join(sorted(self.after))
        return f"({'|'.join(sorted(self.before))}{'!' * self.is_write}{after})"


@stable_name("ivalue.types")
class Argument(NamedTuple):
    """One argument or result of a schema. A result's name may be empty."""

    name: str
    declared_type: Type
    """The type as the schema spells it: `SymInt[2]`, `ScalarType?`."""
    has_default: bool = False
    frozen_default: Any = None
    """The default, with tuples in place of lists."""
    is_keyword_only: bool = False
    alias: AliasInfo | None = None
    """The annotation of the value as a whole: `Tensor(a!)`, `Tensor[](a!)`."""
    item_alias: AliasInfo | None = None
    """The annotation of a list's items: `Tensor(a!)[]`."""

    @property
    def type(self) -> Type:
        """The type of the values: `List[int]` for `SymInt[2]`."""
        return erase(self.declared_type)

    @property
    def default(self) -> Any:
        """The default, or None where `has_default` is false. A list is made afresh each time."""
        default = self.frozen_default
        return _thaw(default) if type(default) is tuple else default

    @property
    def num_elements(self) -> int:
        """The N of `int[N]`, or -1."""
        inner = without_optional(self.declared_type)
        return inner.size if isinstance(inner, ListType) and inner.size is not None else -1

    @property
    def is_mutable(self) -> bool:
        """Whether the operator writes to this value or to its items."""
        return any(info is not None and info.is_write for info in (self.alias, self.item_alias))

    def __str__(self) -> str:
        inner = without_optional(self.declared_type)
        text = inner.schema_str
        if self.item_alias is not None:
            item, bracket, size = text.rpartition("[")
            text = f"{item}{self.item_alias}{bracket}{size}"
        text += f"{self.alias or ''}{'' if inner is self.declared_type else '?'}"
        if self.name:
            text += f" {self.name}"
        return f"{text}={self._default_text()}" if self.has_default else text

    def _default_text(self) -> str:
        default, declared = self.frozen_default, self.declared_type
        if isinstance(declared, ListType) and declared.item is INT and default is not None:
            is_repeated = len(default) == declared.size and len(set(default)) == 1
            if is_repeated and len(default) > 1:
                return str(default[0])
        return _constant_text(default)

    def __repr__(self) -> str:
        return f"Argument({str(self)!r})"


@stable_name()
@dataclass(frozen=True, repr=False)
class FunctionSchema:
    """The signature of one overload of an operator, or of a method."""

    name: str
    """With its namespace, if it has one: `aten::add`."""
    overload_name: str
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]
    is_vararg: bool = False
    is_varret: bool = False

    @cached_property
    def full_name(self) -> str:
        """The name of the overload: `aten::add.Tensor`, or `aten::relu` for the default one."""
        return f"{self.name}.{self.overload_name}" if self.overload_name else self.name

    @cached_property
    def is_mutable(self) -> bool:
        """Whether the operator writes to any argument."""
        return any(argument.is_mutable for argument in self.arguments)

    @property
    def allows_numbers_as_tensors(self) -> bool:
        """Whether a number may stand for a `Tensor` argument, as in `add(x, 2)`."""
        return self.name in _TAKE_NUMBERS or self.name.startswith(("prims::", "nvprims::"))

    def results_in(self, returned: Any) -> tuple[Any, ...]:
        """Return each result in what a kernel returned: None, one value, or a tuple of several."""
        if self.is_varret:
            return returned if isinstance(returned, tuple) else (returned,)
        return (returned,) if len(self.returns) == 1 else tuple(returned) if self.returns else ()

    def result_from(self, results: tuple[Any, ...]) -> Any:
        """Return several results as a kernel would: the reverse of `results_in`."""
        return results[0] if len(results) == 1 else results or None

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        arguments = [str(argument) for argument in self.arguments]
        by_position = sum(not argument.is_keyword_only for argument in self.arguments)
        if by_position < len(arguments):
            arguments.insert(by_position, "*")
        returns = [str(result) for result in self.returns] + ["..."] * self.is_varret
        results = ", ".join(returns)
        if len(returns) != 1 or results.startswith("("):
            results = f"({results})"
        return f"{self.full_name}({', '.join(arguments + ['...'] * self.is_vararg)}) -> {results}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


def without_optional(declared: Type) -> Type:
    """Return the `T` of `T?`, and any other type itself."""
    return declared.item if isinstance(declared, OptionalType) else declared


def freeze(default: Any) -> Any:
    """Return a default in the form that `Argument.frozen_default` holds."""
    return tuple(map(freeze, default)) if isinstance(default, list | tuple) else default


def _thaw(default: Any) -> Any:
    return [_thaw(item) for item in default] if isinstance(default, tuple) else default


def _constant_text(constant: Any) -> str:
    if isinstance(constant, tuple):
        return f"[{', '.join(map(_constant_text, constant))}]"
    if isinstance(constant, str):
        return quote(constant)
    if isinstance(constant, complex):
        sign = "-" if math.copysign(1, constant.imag) < 0 else "+"
        return f"{_constant_text(constant.real)}{sign}{_constant_text(abs(constant.imag))}j"
    if isinstance(constant, float):
        text = f"{constant:.17g}"
        return text + "." if text.lstrip("-").isdigit() else text
    return str(constant)
