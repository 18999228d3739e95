"""Typed SSA graphs: build, parse, print, rewrite and run them."""

from ivalue.ir import pickling  # noqa: F401  (it tells `pickle` about graphs)
from ivalue.ir.attributes import AttributeKind
from ivalue.ir.compiling import compile, source_of
from ivalue.ir.constants import add_constant, constant_value, is_constant
from ivalue.ir.drawing import to_dot
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Linker
from ivalue.ir.locations import SourceLine
from ivalue.ir.nodes import Block, Node, Use, Value
from ivalue.ir.overloads import add_call, node_schema
from ivalue.ir.parsing import parse
from ivalue.ir.passes import fold_constants, inline, remove_dead_code
from ivalue.ir.verifier import verify
from ivalue.types.symbols import Symbol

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
