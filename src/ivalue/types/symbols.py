"""Symbols: the interned, qualified names of node kinds and attributes."""

from __future__ import annotations

import weakref
from typing import Any

from ivalue.errors import ConversionError, describe
from ivalue.stored import stable_name

_interned: weakref.WeakValueDictionary[str, Symbol] = weakref.WeakValueDictionary()


@stable_name()
class Symbol(str):
    """A name such as `aten::add`. It is a `str`, and equal symbols are one object."""

    def __new__(cls, qualified: str) -> Symbol:
        if type(qualified) is Symbol:
            return qualified
        if not isinstance(qualified, str) or "::" not in qualified:
            raise ConversionError(f"expected a name like 'aten::add', got {describe(qualified)}")
        found = _interned.get(qualified)
        return found or _interned.setdefault(qualified, super().__new__(cls, qualified))

    @property
    def namespace(self) -> Symbol:
        """The namespace, itself a symbol: `namespaces::aten`."""
        return Symbol("namespaces::" + self.partition("::")[0])

    @property
    def name(self) -> str:
        """What follows the first `::`."""
        return self.partition("::")[2]

    @property
    def domain(self) -> str:
        """The namespace as ONNX spells it: `org.pytorch.aten`."""
        return "org.pytorch." + self.partition("::")[0]

    @property
    def qualified(self) -> str:
        """The whole name as a plain `str`."""
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (str(self),)


def qualified(names: str) -> list[str]:
    """Expand a list of operators: "add.Tensor prim::abs" gives "aten::add.Tensor", "prim::abs".

    A word such as `quantized::` sets the namespace of the names after it.
    """
    found, namespace = [], "aten::"
    for word in names.split():
        if word.endswith("::"):
            namespace = word
        else:
            found.append(word if "::" in word else namespace + word)
    return found
