"""Read graphs from torch's text form."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.errors import ConversionError, GraphError, describe
from ivalue.ir.graph import Block, Graph, Node, Value
from ivalue.ir.literals import Elided, GraphTypeParser, LiteralParser
from ivalue.ir.locations import SourceLine
from ivalue.types import model
from ivalue.types.lexer import Lexer
from ivalue.types.model import Type
from ivalue.types.parsing import Resolver
from ivalue.types.relations import erase
from ivalue.values.box import IValue
from ivalue.values.collector import collector_paused

_MOST_BLOCKS = 256
_VALUE_NAME = re.compile(r"%([\w.]+)")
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

    def _name(self) -> str:
        lexer = self._lexer
        match = _VALUE_NAME.match(lexer.source, lexer.start)
        if match is None:
            raise lexer.expected("a value such as %x")
        lexer.seek(match.end())
        return match[1]

    def _definition(self) -> tuple[str, Type]:
        return self._name(), self._types.parse() if self._lexer.accept(":") else model.TENSOR

    def _operand(self) -> Value:
        start, name = self._lexer.start, self._name()
        if name not in self._values:
            raise self._lexer.error(f"%{name[:80]} is not defined", start)
        return self._values[name]

    def _operands(self) -> list[Value]:
        self._lexer.expect("(")
        return self._lexer.separated(self._operand, ")")

    def _kind(self) -> str:
        lexer = self._lexer
        if lexer.kind == "string":
            return lexer.string()
        namespace = lexer.take("name", "an operator such as aten::add")
        lexer.expect("::")
        return f"{namespace}::{lexer.take('name')}"

    def _node(self, block: Block) -> Node:
        lexer, start = self._lexer, self._lexer.start
        outputs = lexer.separated(self._definition, "=")
        types = [type for _, type in outputs]
        if python_call := _PYTHON_CALL.match(lexer.source, lexer.start):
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
        if kind[-1].isdigit():
            self._numbered.setdefault(kind, []).append(node)
        if scope := _SCOPE.match(lexer.source, lexer.start):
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
