"""Add the nodes of one function to its graph, keeping track of where in the source they are."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ivalue.errors import BindError, MissingOperatorError
from ivalue.ir.constants import add_constant, constant_value, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.linking import ABSENT
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.overloads import add_call
from ivalue.ir.verifier import STRUCTURAL_KINDS
from ivalue.runtime.packed_methods import packed_method
from ivalue.script import upgraders
from ivalue.script.declarations import SourceFunction
from ivalue.script.lost_numbers import TRACED_WITH_NUMBERS, may_be_float, traced_number, wants_float
from ivalue.script.origins import Origin
from ivalue.script.retired import PACKED_LINEAR
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.model import (
    CUSTOM_CLASSES,
    ClassType,
    InterfaceType,
    ListType,
    MethodSignature,
    TensorType,
    Type,
)
from ivalue.types.relations import erase, is_subtype
from ivalue.types.schema import without_optional
from ivalue.values.class_registry import find_by_name

_POOLED = (type(None), bool, int)
_DISPLAYS = ("prim::ListConstruct", "prim::TupleConstruct")
_DEVICES = (model.DEVICE, model.OptionalType(model.DEVICE))
_FLOATS = ListType(model.FLOAT)


class Emitter:
    """Knows the block being filled and the line being lowered.

    A call of something absent still gets a node, which raises when it is reached. Its results
    are taken for tensors. That guess may be wrong, so `is_unreachable` is set for the rest of
    the block, where a type that does not fit is then no error.
    """

    def __init__(self, function: SourceFunction) -> None:
        self.table = function.table
        self.block: Block = Graph()
        self.line = function.section.header
        self.absent: set[str] = set()
        """The operators and custom classes that are called and not known."""
        self.replaced: set[Value] = set()
        """The constant tensors that were taken for numbers, and may have no use left."""
        self.is_unreachable = False
        self._constants: dict[tuple[object, ...], Value] = {}
        self._allowance = function.section.end - function.section.header.offset

    def charge(self, values: int) -> None:
        """Count values that the source does not spell out, so that work stays in step with it."""
        self._allowance -= values
        if self._allowance < 0:
            raise self.line.error("this function implies far more values than it names")

    def origin(self, at: ast.expr | None) -> Origin:
        # The start of a call may belong to its first operand, but its last bracket is its own.
        last = len(self.line.text) if at is None else at.end_col_offset or 1
        return Origin(self.line.file, self.line.offset + last - 1)

    def add(
        self,
        kind: str,
        inputs: Iterable[Value],
        types: Iterable[Type],
        at: ast.expr | None,
        attributes: Mapping[str, Any] | None = None,
    ) -> Node:
        return self.block.add(kind, inputs, types, attributes, location=self.origin(at))

    def constant(self, value: Any, type: Type | None = None) -> Value:
        type = type or self.table.type_of(value)
        if value.__class__ not in _POOLED:
            return add_constant(self.block, value, type)
        key = self.block, type, value.__class__, value
        if key not in self._constants:
            self._constants[key] = add_constant(self.block, value, type)
        return self._constants[key]

    def function(self, name: str) -> Value:
        return self.add("prim::Constant", (), [model.FUNCTION], None, {"name": name}).output

    def cast(self, value: Value, type: Type, at: ast.expr | None = None) -> Value:
        value = self.as_declared(value, type)
        if value.type is type:
            return value
        return self.add("prim::unchecked_cast", [value], [type], at).output

    def as_declared(self, value: Value, declared: Type) -> Value:
        """Return a literal as a float where one is declared. See Note [Floats without a point]."""
        if value.type is model.INT and may_be_float(known_value(value)) and wants_float(declared):
            return self.constant(float(known_value(value)))
        if value.node.kind in _DISPLAYS and not is_subtype(value.type, declared):
            wanted, items = without_optional(declared), value.node.inputs
            parts = wanted.parts * len(items) if isinstance(wanted, ListType) else wanted.parts
            if type(wanted) is type(value.type) and len(parts) == len(items):
                self.charge(len(items))
                fitted = tuple(map(self.as_declared, items, parts))
                if fitted != items:
                    return self.add(value.node.kind, fitted, [wanted], None).output
        return value

    def type_error(self, problem: str, at: ast.expr | None, count: int = 1) -> Sequence[Value]:
        """Refuse ill-typed source, unless the types are guesses: then return placeholders."""
        if not self.is_unreachable:
            raise self.line.error(problem, at)
        return self._placeholders(count, at)

    def _placeholders(self, count: int, at: ast.expr | None) -> Sequence[Value]:
        return [
            self.add("prim::Uninitialized", (), [model.TENSOR], at).output for _ in range(count)
        ]

    def operator(
        self,
        name: str,
        arguments: list[Value],
        at: ast.expr | None,
        keywords: dict[str, Value] | None = None,
        count: int = 1,
    ) -> Sequence[Value]:
        """Call an operator. `count` is how many results the source takes, should it be absent."""
        keywords, version = keywords or {}, self.table.version
        types = [value.type for value in arguments]
        if not keywords and (replacement := upgraders.find_replacement(name, types)):
            return self._call_instead(replacement, arguments, at)
        self._upgrade_packed_lists(name, arguments, keywords, at)
        may_omit_steps = version < upgraders.STEPS_REQUIRED_SINCE.get(name, 0)
        if may_omit_steps and all(steps.type is model.NONE for steps in arguments[2:3]):
            arguments[2:3] = [self.constant(upgraders.DEFAULT_STEPS)]
        if name in TRACED_WITH_NUMBERS and len(arguments) > 1 and "out" not in keywords:
            arguments[1] = self._as_traced(*arguments[:2])
        try:
            node = self._add_call(name, arguments, keywords, at)
        except (MissingOperatorError, BindError) as error:
            is_unknown = isinstance(error, MissingOperatorError)
            mark = {ABSENT: name} if is_unknown or not self.is_unreachable else {}
            self.absent.update(mark.values())
            self.is_unreachable = True
            # Source may not spell the nodes that structure a graph. Nor may keywords turn
            # into positions and so match another overload.
            if is_unknown and name not in STRUCTURAL_KINDS:
                inputs = [*arguments, *keywords.values()]
                return self.add(name, inputs, [model.TENSOR] * count, at, mark).outputs
            self.add("prim::RaiseException", [self.constant(str(error))], (), at, mark)
            return self._placeholders(count, at)
        self._follow_placement(node)
        upgrader = upgraders.find_upgrader(node.overload, version)
        if upgrader is None or _divides_by_float(node):
            return node.outputs
        inputs = list(node.inputs)
        node.destroy()
        return self._call_instead(upgrader, inputs, at)

    def _upgrade_packed_lists(
        self, name: str, arguments: list[Value], keywords: dict[str, Value], at: ast.expr | None
    ) -> None:
        """In old archives a quantized LSTM takes its packed layers as a list of tensors."""
        if name == "aten::append" and arguments[1:] and arguments[1].type is PACKED_LINEAR:
            made = arguments[0].node
            if made.kind == "prim::ListConstruct" and not (made.inputs or made.output.use_count):
                made.output.type = model.ListType(PACKED_LINEAR)
        elif name == "aten::quantized_lstm":
            for position, value in enumerate(arguments):
                if value.type is model.ListType(PACKED_LINEAR):
                    cells = upgraders.definitions().find_function(f"{upgraders.QUALIFIER}.cells")
                    assert cells is not None
                    operands = [value, keywords.get("dtype") or self.constant(None)]
                    (arguments[position],) = self._call_instead(cells, operands, at)

    def _as_traced(self, first: Value, operand: Value) -> Value:
        """Return a second operand as the number that it was. See Note [Traced numbers]."""
        if (
            first.type is not model.TENSOR
            or (number := traced_number(known_value(operand))) is None
        ):
            return operand
        self.replaced.add(operand)
        return self.constant(number)

    def _add_call(
        self, name: str, arguments: list[Value], keywords: dict[str, Value], at: ast.expr | None
    ) -> Node:
        try:
            return add_call(self.block, name, arguments, keywords, location=self.origin(at))
        except BindError:
            given = [*arguments, *keywords.values()]
            floats = [
                self.as_declared(it, model.FLOAT if it.type is model.INT else _FLOATS)
                for it in given
            ]
            if floats == given:
                raise
        named = dict(zip(keywords, floats[len(arguments) :], strict=True))
        return add_call(self.block, name, floats[: len(arguments)], named, self.origin(at))

    def _call_instead(
        self, callee: SourceFunction, arguments: list[Value], at: ast.expr | None
    ) -> Sequence[Value]:
        return [self.call_function(callee, self.function(callee.qualified_name), arguments, at)]

    def _follow_placement(self, node: Node) -> None:
        """Make tensors where the weights are, and not on the accelerator that a trace names."""
        for position, value in enumerate(node.inputs):
            device = known_value(value) if value.type in _DEVICES else None
            is_elsewhere = isinstance(device, Device) and device.type not in ("cpu", "meta")
            if is_elsewhere and any(isinstance(it.type, TensorType) for it in node.outputs):
                placed = self.constant(self.table.device, model.DEVICE)
                placed.node.insert_before(node)
                node.replace_input(position, placed)

    def call_function(
        self, callee: SourceFunction, handle: Value, arguments: list[Value], at: ast.expr | None
    ) -> Value:
        inputs = [handle, *self._with_defaults(callee, arguments, at)]
        return self.add("prim::CallFunction", inputs, [callee.result], at).output

    def call_method(
        self, name: str, inputs: list[Value], at: ast.expr | None, count: int = 1
    ) -> Value:
        """Call a method of `inputs[0]`. `count` is as for an operator."""
        owner, attributes = inputs[0].type, {"name": name}
        signatures: Iterable[MethodSignature] = ()
        if isinstance(owner, InterfaceType):
            interface = self.table.find_class(owner.name)
            signatures = () if interface is None else interface.signatures
        elif isinstance(owner, ClassType) and owner.name.startswith(CUSTOM_CLASSES):
            if (packed := packed_method(owner.name, name)) is not None:
                signatures = [MethodSignature(name, (), packed.result)]
            elif (entry := find_by_name(owner.name)) is not None:
                signatures = entry.signatures
            else:
                self.absent.add(owner.name)
            if all(signature.name != name for signature in signatures):
                self.is_unreachable = True
                guess = model.TENSOR if count == 1 else model.TupleType([model.TENSOR] * count)
                return self.add("prim::CallMethod", inputs, [guess], at, attributes).output
        elif isinstance(owner, ClassType):
            definition = self.table.find_class(owner.name)
            if definition is not None and (method := definition.methods.get(name)) is not None:
                inputs = self._with_defaults(method, inputs, at)
                return self.add("prim::CallMethod", inputs, [method.result], at, attributes).output
        for signature in signatures:
            if signature.name == name:
                result = erase(signature.result)
                return self.add("prim::CallMethod", inputs, [result], at, attributes).output
        return self.type_error(f"{owner} has no method {name[:80]!r}", at)[0]

    def _with_defaults(
        self, callee: SourceFunction, arguments: list[Value], at: ast.expr | None
    ) -> list[Value]:
        omitted = callee.parameters[len(arguments) :]
        too_many = len(arguments) > len(callee.parameters)
        if too_many or any(it.name not in callee.defaults for it in omitted):
            expected = f"{len(callee.parameters)} arguments for {callee.name[:80]}"
            raise self.line.error(f"expected {expected}, got {len(arguments)}", at)
        self.charge(len(omitted))
        given = map(self.as_declared, arguments, [it.type for it in callee.parameters])
        return [*given] + [self.constant(callee.defaults[name], t) for name, t in omitted]


def _divides_by_float(node: Node) -> bool:
    return node.kind in ("aten::div", "aten::div_") and node.inputs[1].type is model.FLOAT


def known_value(value: Value) -> Any:
    """Return the value of a constant, and None for anything else."""
    return constant_value(value) if is_constant(value) else None
