"""Typed SSA graphs: build, parse, print, rewrite and run them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ivalue.ir import pickling  # noqa: F401  (it tells `pickle` about graphs)
from ivalue.ir.attributes import AttributeKind
from ivalue.ir.constants import add_constant, constant_value, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Linker
from ivalue.ir.locations import SourceLine
from ivalue.ir.nodes import Block, Node, Use, Value
from ivalue.ir.overloads import add_call, node_schema
from ivalue.ir.verifier import verify
from ivalue.types.symbols import Symbol

if TYPE_CHECKING:
    from ivalue.ir.drawing import to_dot
    from ivalue.ir.parsing import parse
    from ivalue.passes.constant_folding import fold_constants
    from ivalue.passes.dead_code import remove_dead_code
    from ivalue.passes.inlining import inline
    from ivalue.runtime.compiling import compile, source_of

# These load on first use: they are built on this package, or running a model does not need them.
_ON_FIRST_USE = {
    "compile": "runtime.compiling",
    "fold_constants": "passes.constant_folding",
    "inline": "passes.inlining",
    "parse": "ir.parsing",
    "remove_dead_code": "passes.dead_code",
    "source_of": "runtime.compiling",
    "to_dot": "ir.drawing",
}

__all__ = [
    "AttributeKind",
    "Block",
    "Graph",
    "Linker",
    "Node",
    "SourceLine",
    "Symbol",
    "Use",
    "Value",
    "add_call",
    "add_constant",
    "compile",
    "constant_value",
    "fold_constants",
    "inline",
    "is_constant",
    "node_schema",
    "parse",
    "remove_dead_code",
    "source_of",
    "to_dot",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"ivalue.{_ON_FIRST_USE[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
