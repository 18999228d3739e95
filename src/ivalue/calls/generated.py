"""Turn generated source into functions whose lines show in tracebacks.

The source holds no text from a schema. Names, defaults and kernels reach it as constants, so
operators of the same shape share one compiled body.
"""

from __future__ import annotations

import itertools
import keyword
import linecache
import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from ivalue.operators.kernel_table import Function
from ivalue.types.schema import Argument

_numbers = itertools.count()


class FunctionBuilder:
    """Collects the body of one function, and the constants that it refers to."""

    def __init__(self, **constants: Any) -> None:
        self._lines: list[str] = []
        self._namespace = constants

    def copy(self) -> FunctionBuilder:
        copied = FunctionBuilder(**self._namespace)
        copied._lines = self._lines.copy()
        return copied

    def constant(self, value: Any, hint: str = "constant") -> str:
        """Return an expression for `value`."""
        name = f"{hint}_{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines.extend("    " + line for line in lines)

    def passing(self, arguments: Sequence[Argument], values: Sequence[str]) -> str:
        """Emit the inside of a call: keyword-only arguments by name, and the rest by position."""
        return ", ".join(
            self._by_name(argument.name, value) if argument.is_keyword_only else value
            for argument, value in zip(arguments, values, strict=False)
        )

    def _by_name(self, name: str, value: str) -> str:
        is_plain = name.isascii() and name.isidentifier() and not name.startswith("__")
        if is_plain and not keyword.iskeyword(name):
            return f"{name}={value}"
        return f"**{{{self.constant(name, 'keyword')}: {value}}}"

    def build(self, name: str, parameters: Iterable[str]) -> Function:
        source = "\n".join([f"def {name}({', '.join(parameters)}):", *self._lines, ""])
        namespace = self._namespace.copy()
        exec(_compile(source), namespace)
        function: Function = namespace.pop(name)
        return function


@lru_cache(maxsize=2048)
def _compile(source: str) -> CodeType:
    return compile_visibly(source, "call")


def compile_visibly(source: str, label: str) -> CodeType:
    """Compile definitions. Tracebacks show their lines for as long as the first function lives."""
    filename = f"<ivalue {label} {next(_numbers)}>"
    code = compile(source, filename, "exec")
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    first = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    weakref.finalize(first, linecache.cache.pop, filename, None).atexit = False
    return code
