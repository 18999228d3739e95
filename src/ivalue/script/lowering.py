"""Lower one function of an archive to a graph.

Statements are walked without recursion, since blocks may nest deeper than Python's stack.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ivalue.errors import ConversionError
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Block, Value
from ivalue.script.declarations import SourceFunction
from ivalue.script.emitter import known_value
from ivalue.script.expressions import Expressions
from ivalue.script.lost_numbers import may_be_float
from ivalue.script.syntax import Statement, decoded, statements
from ivalue.types import model
from ivalue.types.model import ClassType, ListType, TupleType, Type
from ivalue.types.relations import is_subtype, union
from ivalue.values.collector import collector_paused
from ivalue.values.tree.walker import SAME_PLACE, Visit, Walker

_IF = re.compile(r"if (.+):")
_FOR = re.compile(r"for ([^\s.]++) in range\((.+)\):")
_WHILE = re.compile(r"while (.+):")
_WITH = re.compile(r"with (.+?)(?: as (\w++))?:")
_CLOSURE = re.compile(r"def (\w++)\(\):")
_ASSIGNED = re.compile(r"([\w, ]++)(?::[^=]*+)?=")
_DEFINITION = re.compile(r"([A-Za-z_]\w*+) = (([A-Za-z_]\w*+)[\w.]*+$|.+)", re.ASCII)
_FOREVER = 2**63 - 1
_DEEPEST_CLOSURE = 32
_WITH_FLOATS = (model.FLOAT, model.SCALAR, union(model.INT, model.FLOAT))


class Lowered(NamedTuple):
    graph: Graph
    absent: frozenset[str]
    """The operators and custom classes that it calls, and that were unknown or did not fit."""
    managers: frozenset[Type]
    """The types of the subjects of its `with` statements."""


@collector_paused()
def lower(function: SourceFunction) -> Lowered:
    """Return the graph of a function, with each operator's overload resolved."""
    lowering = _Lowering(function, set())
    try:
        lowered = lowering.whole(function)
        if lowering.carried_floats:
            lowering = _Lowering(function, lowering.carried_floats)
            return lowering.whole(function)
        return lowered
    except RecursionError:
        raise lowering.line.error("this line nests too deeply") from None
    except ConversionError as error:
        raise lowering.line.error(str(error)) from None


class _Scope:
    """What one block did: the names that it assigned, and what they were before."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.before: dict[str, Value | None] = {}
        self.after: dict[str, Value] = {}
        self.is_unreachable = False


class _Lowering(Expressions, Walker[None]):
    def __init__(self, function: SourceFunction, carried_floats: set[tuple[int, str]]) -> None:
        Expressions.__init__(self, function)
        Walker.__init__(self)
        self._scope = _Scope(self.block)
        self._declared: dict[str, Type] = {}
        self._assigned: dict[int, set[str]] = {}
        self._open_closures = 0
        self._managers: set[Type] = set()
        self.carried_floats = carried_floats
        """By loop and name, the variables that start as an integer literal and end as a float.

        Only the end of the loop shows it, so the function is then lowered again.
        """

    def whole(self, function: SourceFunction) -> Lowered:
        graph = self.block
        assert isinstance(graph, Graph)
        for name, declared in function.parameters:
            self.names[name] = graph.add_input(declared, name)
        body = statements(function.section)
        self.run(body[:-1] if _returns(body) else body)
        graph.add_output(self._fitted(self._result(body), function.result))
        for constant in self.replaced:
            if not constant.use_count:
                constant.node.destroy()
        return Lowered(graph, frozenset(self.absent), frozenset(self._managers))

    def _result(self, body: list[Statement]) -> Value:
        if not _returns(body):
            return self.constant(None)
        self.line = body[-1].line.part(len("return"))
        return self.value(self.line.expression())

    def _fitted(self, value: Value, declared: Type) -> Value:
        if not is_subtype(value.type, declared):
            value = self.as_declared(value, declared)
        return value if is_subtype(value.type, declared) else self.cast(value, declared)

    def visit(self, node: list[Statement]) -> Visit[None]:
        following = iter(node)
        for statement in following:
            line = self.line = statement.line
            if not line.text.endswith(":"):
                self._simple()
            elif found := _IF.fullmatch(line.text):
                otherwise = next(following, None)
                if otherwise is None or otherwise.line.text != "else:":
                    raise line.error("expected an 'else' for this 'if'")
                yield from self._branch(self._part(found, 1), statement.body, otherwise.body)
            elif found := _FOR.fullmatch(line.text) or _WHILE.fullmatch(line.text):
                yield from self._loop(found, statement)
            elif found := _WITH.fullmatch(line.text):
                manager = self._part(found, 1)
                self._managers.add(manager.type)
                entered = self._entered(manager)
                if found[2]:
                    self._bind(found[2], entered)
                yield SAME_PLACE, statement.body
                self.line = line
                self.add("prim::Exit", [manager], [model.TENSOR], None)
            elif found := _CLOSURE.fullmatch(line.text):
                yield from self._closure(found[1], statement.body)
            else:
                raise line.error("expected a statement")

    def _part(self, found: re.Match[str], group: int) -> Value:
        self.line = self.line.group(found, group)
        return self.value(self.line.expression())

    def _entered(self, manager: Value) -> Value:
        definition = isinstance(manager.type, ClassType) and self.table.find_class(
            manager.type.name
        )
        method = definition.methods.get("__enter__") if definition else None
        return self.add(
            "prim::Enter", [manager], [method.result if method else model.ANY], None
        ).output

    def _bind(self, name: str, value: Value) -> None:
        self._scope.before.setdefault(name, self.names.get(name))
        self.names[name] = value
        if value.name is None and not name.lstrip("_").isdigit():
            value.name = name

    @contextmanager
    def _inside(self, block: Block) -> Iterator[_Scope]:
        """Fill `block`. Afterwards every name has the value that it had before."""
        outer, was_unreachable, line = self._scope, self.is_unreachable, self.line
        scope = self._scope = _Scope(block)
        self.block = block
        yield scope
        for name, before in scope.before.items():
            scope.after[name] = self.names.pop(name)
            if before is not None:
                self.names[name] = before
        scope.is_unreachable = self.is_unreachable
        self._scope, self.block, self.line = outer, outer.block, line
        self.is_unreachable = was_unreachable

    def _simple(self) -> None:
        if self.line.text == "pass":
            return
        if found := _DEFINITION.fullmatch(self.line.text):
            line = self.line = self.line.group(found, 2)
            # Half of all lines only read an attribute, which needs no parser.
            is_read = found[3] in self.names
            value = self._name(line.text, None) if is_read else self.value(line.expression())
            self._bind(found[1], value)
            return
        match self.line.statement():
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=source):
                for target, value in zip(targets, self._several(source, len(targets)), strict=True):
                    self._assign(target, value)
            case ast.Assign(targets=[target], value=source):
                self._assign(target, self.value(source))
            case ast.AnnAssign(target=target, annotation=annotation, value=ast.expr() as source):
                declared = self._declared[self.line.source_of(target)] = self.annotation(annotation)
                self._assign(target, self.as_declared(self.value(source, declared), declared))
            case ast.Expr(value=ast.Call() as call):
                self.call(call, 0)
            case ast.Expr(value=source):
                self.value(source)
            case _:
                raise self.line.error("expected an assignment or a call")

    def _several(self, source: ast.expr, count: int) -> Sequence[Value]:
        # A comma after the last target is how torch tells unpacking from several results.
        unpacks = self.line.text[: source.col_offset].rstrip(" =(").endswith(",")
        values: Sequence[Value]
        if isinstance(source, ast.Tuple):
            values = [self.value(item) for item in source.elts]
        elif isinstance(source, ast.Call) and not unpacks:
            values = self.call(source, count)
        else:
            values = [self.value(source)]
        if len(values) == 1 and not isinstance(source, ast.Tuple):
            packed = values[0].type
            if isinstance(packed, ListType):
                return self.add("prim::ListUnpack", values, packed.parts * count, source).outputs
            if isinstance(packed, TupleType) and len(packed.items) == count:
                return self.add("prim::TupleUnpack", values, packed.items, source).outputs
        elif len(values) == count:
            return values
        return self.type_error(f"expected {count} values to unpack", source, count)

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Attribute):
            owner, dotted = self.value(target.value), self.line.attribute_of(target)
        elif isinstance(target, ast.Name):
            first, dot, dotted = self.line.source_of(target).partition(".")
            if not dot:
                return self._bind(first, value)
            owner = self._name(first, target)
        else:
            raise self.line.error("expected a name or an attribute", target)
        path, _, name = dotted.rpartition(".")
        owner = self.attributes(owner, path, target) if path else owner
        definition = isinstance(owner.type, ClassType) and self.table.find_class(owner.type.name)
        if definition and name in definition.attributes:
            value = self.as_declared(value, definition.attributes[name])
            self.add("prim::SetAttr", [owner, value], (), target, {"name": name})
        elif definition is None:
            self.call_method(f"{name}_setter", [owner, value], target)
        else:
            self.type_error(f"{owner.type} has no attribute {name[:80]!r}", target, 0)
        return None

    def _condition(self, value: Value) -> Value:
        if value.type is model.BOOL:
            return value
        return self.operator("aten::Bool", [value], None)[0]

    def _branch(self, condition: Value, *bodies: list[Statement]) -> Visit[None]:
        node = self.add("prim::If", [self._condition(condition)], (), None)
        scopes = []
        for body in bodies:
            with self._inside(node.add_block()) as scope:
                yield SAME_PLACE, body
            scopes.append(scope)
        trusted = [scope for scope in scopes if not scope.is_unreachable]
        self.is_unreachable = not trusted
        self.charge(len(assigned := scopes[0].after | scopes[1].after))
        for name in assigned:
            earlier = self.names.get(name)
            values = {scope: value for scope in scopes if (value := scope.after.get(name, earlier))}
            if len(values) == 2:
                mix = [values[scope] for scope in trusted or scopes]
                merged = self._declared.get(name) or self.type_of_mix(mix)
                for scope, value in values.items():
                    self.block = scope.block
                    scope.block.add_output(self._fitted(value, merged))
                self.block = self._scope.block
                self._bind(name, node.add_output(merged))

    def _loop(self, header: re.Match[str], statement: Statement) -> Visit[None]:
        is_counted = header.re is _FOR
        if is_counted:
            limits = [self._fitted(self._part(header, 2), model.INT), self.constant(True)]
        else:
            limits = [self.constant(_FOREVER), self._condition(self._part(header, 1))]
        assigned = self._assigned_in(statement)
        carried = sorted(name for name in assigned if name in self.names)
        self.charge(len(carried))
        place = statement.line.offset
        for name in carried:
            if (place, name) in self.carried_floats:
                self._bind(name, self.as_declared(self.names[name], model.FLOAT))
        types = [self._declared.get(name) or self.names[name].type for name in carried]
        first = [self._fitted(self.names[name], t) for name, t in zip(carried, types, strict=True)]
        node = self.add("prim::Loop", [*limits, *first], types, None)
        with self._inside(body := node.add_block()):
            counter = body.add_input(model.INT)
            for name, declared in zip(carried, types, strict=True):
                self._bind(name, body.add_input(declared))
            if is_counted:
                self._bind(decoded(header[1]), counter)
            yield SAME_PLACE, statement.body
            self.line = statement.line
            body.add_output(limits[1] if is_counted else self._condition(self._part(header, 1)))
            for name, declared, start in zip(carried, types, first, strict=True):
                ends_as_float = self.names[name].type in _WITH_FLOATS
                if ends_as_float and may_be_float(known_value(start)):
                    self.carried_floats.add((place, name))
                body.add_output(self._fitted(self.names[name], declared))
        for name, output in zip(carried, node.outputs, strict=True):
            self._bind(name, output)

    def _assigned_in(self, loop: Statement) -> set[str]:
        """Return the names that a loop assigns. The outermost loop finds those of all."""
        if id(loop) not in self._assigned:
            order = [loop]
            for statement in order:
                order += (inner for inner in statement.body if inner.body)
            for statement in reversed(order):
                names = self._assigned[id(statement)] = set()
                for inner in statement.body:
                    if inner.body:
                        names |= self._assigned[id(inner)]
                    elif found := _ASSIGNED.match(inner.line.text):
                        names.update(found[1].replace(",", " ").split())
                self.charge(len(names) // 4)
        return self._assigned[id(loop)]

    def _closure(self, name: str, body: list[Statement]) -> Visit[None]:
        """Lower the function that a fork runs to a graph whose inputs are what it captures."""
        self._open_closures += 1
        if self._open_closures > _DEEPEST_CLOSURE:
            raise self.line.error(f"functions nest more than {_DEEPEST_CLOSURE} deep")
        with self._inside(graph := Graph()):
            yield SAME_PLACE, body[:-1] if _returns(body) else body
            graph.add_output(self._result(body))
        self._open_closures -= 1
        self.closures[name] = graph, _capture(graph)


def _returns(body: list[Statement]) -> bool:
    return bool(body) and body[-1].line.text.startswith("return ")


def _capture(graph: Graph) -> list[Value]:
    """Give `graph` its own copy of each outer constant, and an input for any other outer value."""
    nodes = list(graph.walk())
    blocks = [graph, *(block for node in nodes for block in node.blocks)]
    inside: set[Any] = {*nodes, *(block.param_node for block in blocks)}
    replacements: dict[Value, Value] = {}
    captured = []
    for node in [*nodes, *(block.return_node for block in blocks)]:
        for offset, value in enumerate(node.inputs):
            if value.node in inside:
                continue
            if value not in replacements and value.node.kind == "prim::Constant":
                replacements[value] = graph.prepend(value.node.clone()).output
            elif value not in replacements:
                replacements[value] = graph.add_input(value.type, value.name)
                captured.append(value)
            node.replace_input(offset, replacements[value])
    return captured
