"""Read graphs from torch's text form."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.errors import ConversionError, GraphError, describe
from ivalue.ir.graph import Graph
from ivalue.ir.literals import Elided, GraphTypeParser, LiteralParser
from ivalue.ir.locations import SourceLine
from ivalue.ir.nodes import Block, Node, Value
from ivalue.types import model
from ivalue.types.lexer import Lexer
from ivalue.types.model import Type
from ivalue.types.parsing import Resolver
from ivalue.types.relations import erase
from ivalue.values.box import IValue
from ivalue.values.collector import collector_paused

_MOST_BLOCKS = 256
_SPACE = r"(?:\s|#[^\n]*+)*+"
_DEFINED = re.compile(rf"%([\w.]++){_SPACE}(:)?")
_OPERANDS = re.compile(rf"\({_SPACE}(?:%[\w.]++{_SPACE}(?:,{_SPACE}|(?=\))))*+(\))?")
_OPERAND = re.compile(r"%([\w.]++)|#[^\n]*+")
_KIND = re.compile(rf"([^\W\d]\w*+){_SPACE}::{_SPACE}([^\W\d]\w*+)")
_SHORT_TYPE = re.compile(r" (\w{1,20}+(?:\[\]|\?){0,3}+)(?= =|,)")
_BLOCK = re.compile(r"block[0-9]+")
_SCOPE = re.compile(r",[ \t]*scope:[^\n]*")
_NUMBERED_KIND = re.compile(r"(.*)_[0-9]+", re.DOTALL)
_PYTHON_CALL = re.compile(r"\^([\w.<>]+)(?:\[[^\n\]]*\])?\((?:[^\n%]*\))?(?=\()")


def parse(text: str, resolve: Resolver | None = None) -> Graph:
    """Return the graph that `text` spells, verified. `resolve` may give types for dotted names.

    The text of a graph leaves out large tensors. Such a graph can be read, edited and printed,
    and raises when a run reaches the missing constant.
    """
    if not isinstance(text, str):
        raise ConversionError(f"expected the text of a graph, got {describe(text)}")
    with collector_paused():
        return _GraphParser(text, resolve).parse()


class _TextLocation(NamedTuple):
    text: str
    offset: int

    def describe(self) -> str:
        line = self.text[self.offset : self.offset + 200].partition("\n")[0]
        return SourceLine("<graph>", self.text.count("\n", 0, self.offset) + 1, line).describe()


class _GraphParser:
    def __init__(self, text: str, resolve: Resolver | None) -> None:
        self._lexer = Lexer(text)
        self._types = GraphTypeParser(self._lexer, resolve)
        self._literals = LiteralParser(self._lexer, self._types)
        self._values: dict[str, Value] = {}
        self._numbered: dict[str, list[Node]] = {}
        self._short_types: dict[str, Type] = {}

    def parse(self) -> Graph:
        lexer = self._lexer
        graphs = [self._graph()]
        while lexer.accept("with"):
            start, kind = lexer.start, self._kind()
            numbered = _NUMBERED_KIND.fullmatch(kind)
            if numbered is None or not self._numbered.get(kind):
                raise lexer.error("no node has this subgraph", start)
            node = self._numbered[kind].pop()
            lexer.expect("=")
            graphs.append(self._graph())
            node.kind = type(node.kind)(numbered[1])
            node.set_attribute("Subgraph", graphs[-1])
        lexer.expect_end()
        graphs[0].verify()
        return graphs[0]

    def _graph(self) -> Graph:
        lexer, self._values = self._lexer, {}
        lexer.expect("graph")
        graph = Graph()
        self._heading(graph)
        block: Block = graph
        latest: Node | None = None
        depth = 0
        while True:
            if latest is not None and _BLOCK.fullmatch(lexer.text):
                if len(latest.blocks) == _MOST_BLOCKS:
                    raise lexer.error(f"a node may have at most {_MOST_BLOCKS} blocks")
                lexer.advance()
                depth += 1
                limits.current().check("depth", depth, "the nesting of a graph")
                block, latest = latest.add_block(), None
                self._heading(block)
            elif lexer.accept("->" if depth else "return"):
                block.return_node.set_inputs(self._operands())
                if (latest := block.owner) is None:
                    return graph
                assert latest.block is not None
                block, depth = latest.block, depth - 1
            else:
                latest = self._node(block)

    def _heading(self, block: Block) -> None:
        self._lexer.expect("(")
        for name, type in self._lexer.separated(self._definition, ")"):
            self._values[name] = block.add_input(type, name)
        self._lexer.expect(":")

    def _definition(self) -> tuple[str, Type]:
        lexer = self._lexer
        found = _DEFINED.match(lexer.source, lexer.start)
        if found is None:
            raise lexer.expected("a value such as %x")
        short = _SHORT_TYPE.match(lexer.source, found.end()) if found[2] else None
        if short and short[1] in self._short_types:
            lexer.seek(short.end())
            return found[1], self._short_types[short[1]]
        lexer.seek(found.end())
        type = self._types.parse() if found[2] else model.TENSOR
        if short:
            self._short_types[short[1]] = type
        return found[1], type

    def _operands(self) -> list[Value]:
        lexer, values = self._lexer, []
        listed = _OPERANDS.match(lexer.source, lexer.start)
        if listed is None:
            raise lexer.expected("'('")
        for operand in _OPERAND.finditer(lexer.source, *listed.span()):
            if (name := operand[1]) in self._values:
                values.append(self._values[name])
            elif name:
                raise lexer.error(f"%{name[:80]} is not defined", operand.start())
        lexer.seek(listed.end())
        if not listed[1]:
            raise lexer.expected("a value such as %x, and then ',' or ')'")
        return values

    def _kind(self) -> str:
        lexer = self._lexer
        if found := _KIND.match(lexer.source, lexer.start):
            lexer.seek(found.end())
            return f"{found[1]}::{found[2]}"
        if lexer.kind != "string":
            raise lexer.expected("an operator such as aten::add")
        return lexer.string()

    def _node(self, block: Block) -> Node:
        lexer, start = self._lexer, self._lexer.start
        outputs = lexer.separated(self._definition, "=")
        types = [type for _, type in outputs]
        if lexer.text == "^" and (python_call := _PYTHON_CALL.match(lexer.source, lexer.start)):
            lexer.seek(python_call.end())
            kind, attributes = "prim::PythonOp", {"name": python_call[1]}
        else:
            kind = self._kind()
            constant_type = types[0] if kind == "prim::Constant" and types else None
            pairs = (
                lexer.separated(lambda: self._attribute(constant_type), "]")
                if lexer.accept("[")
                else []
            )
            attributes = dict(pairs)
        inputs = self._operands()
        try:
            location = _TextLocation(lexer.source, start)
            node = block.add(kind, inputs, types, attributes, location=location)
        except (GraphError, ConversionError) as error:
            raise lexer.error(str(error), start) from None
        for (name, _), value in zip(outputs, node.outputs, strict=True):
            value.name, self._values[name] = name, value
        if kind[-1:].isdigit():
            self._numbered.setdefault(kind, []).append(node)
        if lexer.text == "," and (scope := _SCOPE.match(lexer.source, lexer.start)):
            lexer.seek(scope.end())
        return node

    def _attribute(self, constant_type: Type | None) -> tuple[str, Any]:
        lexer = self._lexer
        name = lexer.string() if lexer.kind == "string" else lexer.dotted_name("an attribute")
        lexer.expect("=")
        if name == "types" and lexer.accept("["):
            return name, lexer.separated(self._types.parse, "]")
        if name == "profiled_type":
            return name, self._types.parse()
        declared = constant_type if name == "value" and constant_type else model.ANY
        start, value = lexer.start, self._literals.parse(declared)
        if _holds_elided(value):
            return name, IValue.opaque(Elided(lexer.source[start : lexer.previous_end]))
        is_list = isinstance(value, list)
        if value is None or isinstance(value, tuple | dict) or (is_list and constant_type):
            try:
                return name, IValue(value, None if declared is model.ANY else erase(declared))
            except ConversionError as error:
                raise lexer.error(str(error), start) from None
        return name, IValue(value) if isinstance(declared, model.EnumType) else value


def _holds_elided(value: Any) -> bool:
    if isinstance(value, Elided):
        return True
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, list | tuple | dict) and any(map(_holds_elided, items))
