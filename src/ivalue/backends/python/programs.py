"""Turn a program into a function of the call's own arguments.

The function checks the guards and reads the inputs and state, runs the graph, stores the state and
builds the result. All that is done with nodes that exist only as their templates, so the graph
means nothing to anyone else afterwards.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from ivalue.backends.python.codegen import generate
from ivalue.backends.python.guards import mismatch
from ivalue.backends.python.kernel_calls import choose_calls
from ivalue.backends.python.node_templates import Callees
from ivalue.backends.python.plain import PlainCode, TorchStrides
from ivalue.backends.python.templates import Template, call_of, placeholders
from ivalue.errors import Attribute
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Check, Guard, Path
from ivalue.ir.nodes import Node, Value
from ivalue.ir.primitives import tuple_class
from ivalue.ir.program import Program, State
from ivalue.ir.structures import Fixed, Group, Leaf, OneOf, Structure, flattener, leaves
from ivalue.operators.kernel_table import Function
from ivalue.passes.annotations import Annotations
from ivalue.types.model import OPAQUE, DictType, ListType, Type

MISS: Any = object()
"""What the function returns, having changed nothing, for a call that fails a guard."""


def compile_functional(program: Program, code: PlainCode) -> Function:
    """As `compile_consuming`, for a typed program that writes to no tensor."""
    code.note_nodes(list(program.graph.walk()))
    return compile_templates(program, choose_calls(Annotations.of(program.graph), code, True), code)


def compile_consuming(program: Program, notes: Annotations, code: PlainCode) -> Function:
    """Compile a program, whose graph is used up. The function returns MISS if a guard fails."""
    return compile_templates(program, choose_calls(notes, code), _callees(notes, code))


def compile_body(program: Program, notes: Annotations, code: PlainCode) -> Function:
    """As `compile_consuming`, but without guards: the function takes the values of `inputs`.

    The program must not be flat.
    """
    templates = choose_calls(notes, code) | _direct_stores(program)
    return generate(program.graph, _callees(notes, code), templates)


def compile_guards(program: Program, body: Function, code: PlainCode) -> Function:
    """Return what checks the guards of a program and calls its `body`. The graph is not read."""
    graph = Graph()
    call = graph.add(
        "ivalue::template", [graph.add_input(OPAQUE) for _ in program.inputs], [OPAQUE]
    )
    graph.add_output(call.output)
    templates = {call: call_of(body, len(program.inputs))}
    return compile_templates(replace(program, graph=graph), templates, code)


def compile_templates(program: Program, templates: dict[Node, Template], code: Callees) -> Function:
    """As `compile_consuming`, for a program whose nodes exist only as their templates."""
    templates |= _direct_stores(program)
    _Frame(program, templates).build()
    return generate(program.graph, code, templates)


def _callees(notes: Annotations, code: PlainCode) -> Callees:
    return TorchStrides(code) if notes.keeps_strides else code


def _direct_stores(program: Program) -> dict[Node, Template]:
    """An object that has passed its guard needs no further check."""
    objects = {it.path for it in program.guards if it.check is Check.OBJECT}
    return {
        user: Template("{0}.__dict__[{h[0]}] = {1}", (user.attribute("name"),), is_statement=True)
        for path, owner in zip(program.inputs, program.graph.inputs, strict=False)
        if path in objects
        for user, offset in owner.uses
        if user.kind == "prim::SetAttr" and offset == 0
    }


class _Frame:
    """Adds what comes before and after a program's own nodes."""

    def __init__(self, program: Program, templates: dict[Node, Template]) -> None:
        self._program, self._templates = program, templates
        self._inputs = dict(zip(program.inputs, program.graph.inputs, strict=False))
        self._place = next(program.graph.nodes(), program.graph.return_node)
        self._values: dict[Path, Value] = {}
        self._attributes: dict[Path, Value] = {}
        self._sizes: Value | None = None

    def build(self) -> None:
        program, graph = self._program, self._program.graph
        former, state_inputs = len(graph.inputs), iter(program.state_inputs)
        for at in range(len(program.parameters)):
            self._values[at,] = graph.add_input(self._type_at((at,)))
        for guard in program.guards:
            self._check(guard)
        for path, value in self._inputs.items():
            if value.use_count:
                value.replace_all_uses_with(self._value_at(path))
        for state in program.state:
            for leaf in self._read(state):
                next(state_inputs).replace_all_uses_with(leaf)
        if program.result is not None:
            self._finish(program.result)
        graph.param_node.remove_outputs(range(former))

    def _add(self, template: Template, inputs: Iterable[Value], *types: Type) -> Node:
        self._templates[node := Node("ivalue::template", inputs, types)] = template
        return node.insert_before(self._place)

    def _type_at(self, path: Path) -> Type:
        return self._inputs[path].type if path in self._inputs else OPAQUE

    def _holder(self, path: Path) -> Value:
        """Return the dict, list or tuple in which the last step of a path is a key."""
        return (self._attributes_at if type(path[-1]) is Attribute else self._value_at)(path[:-1])

    def _attributes_at(self, path: Path) -> Value:
        if path not in self._attributes:
            read = self._add(Template("{0}.__dict__"), [self._value_at(path)], OPAQUE)
            self._attributes[path] = read.output
        return self._attributes[path]

    def _load(self, template: Template, path: Path) -> Value:
        self._values[path] = self._add(template, [self._holder(path)], self._type_at(path)).output
        return self._values[path]

    def _value_at(self, path: Path) -> Value:
        return self._values.get(path) or self._load(Template("{0}[{h[0]}]", (_key(path),)), path)

    def _check(self, guard: Guard) -> None:
        (text, helpers), path = mismatch(guard, self._program.tensors), guard.path
        helpers = (*helpers, MISS)
        if path and path not in self._values and "{1}" not in text:
            # Most of a large model's code is loads and guards, so one statement does both.
            text = _guard_text(text, len(helpers), loads=True)
            self._load(Template(text, (*helpers, _key(path)), is_statement=True), path)
            return
        operands = [self._value_at(path)] if path else []
        if "{1}" in text:
            self._sizes = self._sizes or self._add(Template("{{}}"), [], OPAQUE).output
            operands.append(self._sizes)
        self._add(Template(_guard_text(text, len(helpers)), helpers, is_statement=True), operands)

    def _read(self, state: State) -> tuple[Value, ...]:
        operands = [self._value_at(state.path)]
        flat = self._add(
            Template("{h[0]}({0})", (flattener(state.structure),)), operands, OPAQUE
        ).outputs
        self._add(Template("if {0} is None: return {h[0]}", (MISS,), is_statement=True), flat)
        types = [type for _, type in leaves(state.structure)]
        return Node("prim::ListUnpack", flat, types).insert_before(self._place).outputs

    def _finish(self, result: Structure) -> None:
        self._place = end = self._program.graph.return_node
        outputs = iter(end.inputs)

        returned, program = self._built(result, outputs), self._program
        targets = [self._value_at(program.inputs[at]) for at in program.updated]
        for target in targets:
            self._add(Template("{0}[...] = {1}", is_statement=True), [target, next(outputs)])
        for state in program.state:
            self._add(
                Template("{0}[{h[0]}] = {1}", (_key(state.path),), is_statement=True),
                [self._holder(state.path), self._built(state.structure, outputs)],
            )
        end.set_inputs([returned])

    def _built(self, structure: Structure, flat: Iterator[Value]) -> Value:
        """Return the value whose leaves come next, as `rebuild` would make it."""
        match structure:
            case Leaf():
                return next(flat)
            case Fixed(value):
                return self._add(Template("{h[0]}", (value,)), [], OPAQUE).output
            case OneOf(forms):
                flags = [next(flat) for _ in forms[1:]]
                *others, chosen = [self._built(form, flat) for form in forms]
                for flag, other in reversed(list(zip(flags, others, strict=True))):
                    choice = Template("({1} if {0} else {2})")
                    chosen = self._add(choice, [flag, other, chosen], OPAQUE).output
                return chosen
            case Group(type, keys, parts):
                items = [self._built(part, flat) for part in parts]
                return self._add(_grouping(type, keys), items, OPAQUE).output


def _grouping(type: Type, keys: tuple[Any, ...]) -> Template:
    items = placeholders(len(keys))
    if isinstance(type, DictType):
        entries = ", ".join(f"{{h[{at}]}}: {{{at}}}" for at in range(len(keys)))
        return Template("{{" + entries + "}}", keys)
    if isinstance(type, ListType):
        return Template(f"[{items}]")
    if (cls := tuple_class(type)) is tuple:
        return Template(f"({items})")
    return Template(f"{{h[0]}}({{h[1]}}, ({items}))", (tuple.__new__, cls))


def _key(path: Path) -> Any:
    """A dict finds a plain string sooner than one of a subclass."""
    return sys.intern(str(path[-1])) if type(path[-1]) is Attribute else path[-1]


@cache
def _guard_text(condition: str, helpers: int, loads: bool = False) -> str:
    if loads:
        load = f"({{out}} := {{0}}[{{h[{helpers}]}}])"
        condition = condition.replace("{0}", "{out}").replace("{out}", load, 1)
    return f"if {condition}: return {{h[{helpers - 1}]}}"
