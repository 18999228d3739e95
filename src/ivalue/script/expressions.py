"""Lower the expressions of archive source to nodes."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import lru_cache

from ivalue.errors import ConversionError
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Value
from ivalue.script.constant_expressions import NOT_CONSTANT, named_constant, scalar
from ivalue.script.declarations import SourceFunction, of_sane_size
from ivalue.script.emitter import Emitter, known_value
from ivalue.script.lost_numbers import may_be_float
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.model import (
    AwaitType,
    ClassType,
    DictType,
    EnumType,
    FutureType,
    InterfaceType,
    ListType,
    TupleType,
    Type,
)
from ivalue.types.relations import alternatives, only_alternative, unify, union

_BUILTINS = {
    "int": "aten::Int",
    "float": "aten::Float",
    "bool": "aten::Bool",
    "str": "aten::str",
    "sorted": "aten::sorted",
    "torch.autograd.backward": "aten::backward",
    "torch.autograd.grad": "aten::grad",
}
_CAST_RESULTS = {"int": model.INT, "float": model.FLOAT, "bool": model.BOOL}
_FROM_TENSOR: dict[Type, str] = {
    model.INT: "aten::IntImplicit",
    model.FLOAT: "aten::FloatImplicit",
    model.COMPLEX: "aten::ComplexImplicit",
    model.SCALAR: "aten::ScalarImplicit",
}
_DEFERRING: dict[str, tuple[str, type[FutureType | AwaitType]]] = {
    "fork": ("prim::fork", FutureType),
    "awaitable": ("prim::awaitable", AwaitType),
}


@lru_cache(maxsize=1024)
def _operator_name(spelled: str) -> str | None:
    match spelled.split("."):
        case ["torch", name] if name:
            return f"aten::{name}"
        case ["ops", namespace, name] if namespace and name:
            return f"{namespace}::{name}"
    return _BUILTINS.get(spelled)


class Expressions(Emitter):
    """Evaluates expressions in the scope of `names`."""

    def __init__(self, function: SourceFunction) -> None:
        super().__init__(function)
        self.names: dict[str, Value] = {}
        self.closures: dict[str, tuple[Graph, list[Value]]] = {}
        """The functions defined inside this one, each with the values that it captures."""

    def common_type(self, types: Sequence[Type]) -> Type:
        """Return the type of a mix of values, as in a list or after a branch."""
        common, *others = dict.fromkeys(types)
        for other in others:
            # Each member of a union is tried against each other one.
            self.charge((len(alternatives(common)) + len(alternatives(other))) ** 2 // 4)
            common = unify(common, other) or union(common, other)
        return common

    def annotation(self, node: ast.expr) -> Type:
        return self.table.type_at(self.line.part(node.col_offset, node.end_col_offset))

    def value(self, node: ast.expr, hint: Type | None = None) -> Value:
        """Return the value of `node`. `hint` gives a list or dict literal its type."""
        match node:
            case ast.Name():
                return self._name(self.line.source_of(node), node)
            case ast.Call():
                results = self.call(node, 1)
                if len(results) == 1:
                    return results[0]
                return self._tuple(results, node) if results else self.constant(None)
            case ast.List(elts=items):
                declared = hint and only_alternative(hint, ListType)
                values = [self.value(item, declared and declared.parts[0]) for item in items]
                made = declared or ListType(self.type_of_mix(values))
                values = [self.as_declared(value, made.parts[0]) for value in values]
                return self.add("prim::ListConstruct", values, [made], node).output
            case ast.Tuple(elts=items):
                return self._tuple([self.value(item) for item in items], node)
            case ast.Dict():
                return self._dict(node, hint and only_alternative(hint, DictType))
            case ast.Attribute():
                return self.attributes(self.value(node.value), self.line.attribute_of(node), node)
            case ast.Subscript():
                return self._subscript(node, hint)
        return self.constant(scalar(self.line, node))

    def _name(self, name: str, at: ast.expr | None) -> Value:
        if (value := self.names.get(name)) is not None:
            return value
        first, _, rest = name.partition(".")
        if first in self.names:
            return self.attributes(self.names[first], rest, at)
        if (constant := named_constant(name, self.table)) is not NOT_CONSTANT:
            return self.constant(constant)
        if self.table.find_function(name) is None:
            raise self.line.error(f"{name[:200]!r} is not defined", at)
        return self.function(name)

    def attributes(self, value: Value, dotted: str, at: ast.expr | None) -> Value:
        for name in dotted.split("."):
            value = self._attribute(value, name, at)
        return value

    def _attribute(self, value: Value, name: str, at: ast.expr | None) -> Value:
        match value.type:
            case ClassType(class_name) if definition := self.table.find_class(class_name):
                if (declared := definition.attributes.get(name)) is not None:
                    return self.add("prim::GetAttr", [value], [declared], at, {"name": name}).output
                if name in definition.constants:
                    return self.constant(definition.constants[name])
            case ClassType():
                return self.call_method(f"{name}_getter", [value], at)
            case TupleType(fields=tuple(fields)) if name in fields:
                return self._tuple_item(value, self.constant(fields.index(name)), at)
            case EnumType(value_type=value_type) if name in ("name", "value"):
                result = model.STR if name == "name" else value_type
                return self.add(f"prim::Enum{name.title()}", [value], [result], at).output
        return self.type_error(f"{value.type} has no attribute {name[:80]!r}", at)[0]

    def type_of_mix(self, values: Sequence[Value], default: Type = model.TENSOR) -> Type:
        """Return the type of a mix of values, among which a float shows what the literals are."""
        types = [value.type for value in values]
        if model.FLOAT in types:
            types = [value.type for value in values if not may_be_float(known_value(value))]
        return self.common_type(types or [default])

    def _tuple(self, values: Sequence[Value], at: ast.expr, named: Type | None = None) -> Value:
        made = named or of_sane_size(TupleType(value.type for value in values), self.line)
        if len(made.parts) != len(values):
            raise self.line.error(f"expected {len(made.parts)} fields, got {len(values)}", at)
        fields = list(map(self.as_declared, values, made.parts))
        return self.add("prim::TupleConstruct", fields, [made], at).output

    def _dict(self, node: ast.Dict, declared: Type | None) -> Value:
        flat: list[Value] = []
        for key, item in zip(node.keys, node.values, strict=True):
            if key is None:
                raise self.line.error("expected a key", item)
            flat += self.value(key), self.value(item, declared and declared.parts[1])
        if declared is None:
            parts = self.type_of_mix(flat[::2], model.STR), self.type_of_mix(flat[1::2])
            declared = of_sane_size(DictType(*parts), self.line)
        flat = list(map(self.as_declared, flat, declared.parts * len(node.keys)))
        return self.add("prim::DictConstruct", flat, [declared], node).output

    def _subscript(self, node: ast.Subscript, hint: Type | None) -> Value:
        container, key = self.value(node.value), node.slice
        if isinstance(key, ast.Slice):
            bounds = [known_value(self.value(end)) for end in (key.lower, key.upper) if end]
            if not isinstance(container.type, TupleType) or list(map(type, bounds)) != [int, int]:
                return self.type_error("only a tuple can be sliced, between two constants", node)[0]
            begin, end, _ = slice(*bounds).indices(len(container.type.items))
            sliced, span = TupleType(container.type.items[begin:end]), {"beg": begin, "end": end}
            return self.add("prim::TupleSlice", [container], [sliced], node, span).output
        inputs = [container, self.value(key)]
        if isinstance(container.type, TupleType):
            return self._tuple_item(container, inputs[1], node)
        if isinstance(container.type, ClassType) and isinstance(hint, InterfaceType):
            return self.add("prim::ModuleContainerIndex", inputs, [hint], node).output
        return self.operator("aten::__getitem__", inputs, node)[0]

    def _tuple_item(self, items: Value, index: Value, at: ast.expr | None) -> Value:
        types, position = items.type.parts, known_value(index)
        if type(position) is int and -len(types) <= position < len(types):
            types = (types[position],)
        if not types:
            raise self.line.error("an empty tuple has no items", at)
        return self.add("prim::TupleIndex", [items, index], [self.common_type(types)], at).output

    def call(self, node: ast.Call, count: int) -> Sequence[Value]:
        """Return the results of a call, of which the source takes `count`."""
        callee = node.func
        if isinstance(callee, ast.Attribute):
            owner = self.value(callee.value)
            return [self._method_call(owner, self.line.attribute_of(callee), node, count)]
        if not isinstance(callee, ast.Name):
            raise self.line.error("expected a function", node)
        name = self.line.source_of(callee)
        first, _, rest = name.partition(".")
        if (special := self._special_form(name, node)) is not None:
            return special
        if (operator := _operator_name(name)) is not None:
            arguments = [self.value(argument) for argument in node.args]
            keywords = {
                self.line.keyword_of(word): self.value(word.value) for word in node.keywords
            }
            if len(arguments) == 1 and arguments[0].type is _CAST_RESULTS.get(name):
                return arguments
            return self.operator(operator, arguments, node, keywords, count)
        if rest and first in self.names:
            return [self._method_call(self.names[first], rest, node, count)]
        if name.endswith(".__new__"):
            return self.add("prim::CreateObject", (), [ClassType(name[:-8])], node).outputs
        if isinstance(named := self.table.find_type(name), TupleType):
            return [self._tuple(self._positional(node), node, named)]
        handle = self._name(name, callee)
        target = handle.type is model.FUNCTION and self.table.find_function(
            known_value(handle) or ""
        )
        if not target:
            return self.type_error(f"expected a function, got {handle.type}", node)
        return [self.call_function(target, handle, self._positional(node), node)]

    def _positional(self, node: ast.Call) -> list[Value]:
        if node.keywords:
            raise self.line.error("only operators take keyword arguments", node)
        return [self.value(argument) for argument in node.args]

    def _method_call(self, owner: Value, dotted: str, node: ast.Call, count: int) -> Value:
        path, _, name = dotted.rpartition(".")
        owner = self.attributes(owner, path, node) if path else owner
        return self.call_method(name, [owner, *self._positional(node)], node, count)

    def _special_form(self, name: str, node: ast.Call) -> Sequence[Value] | None:
        """Lower a call whose arguments are not all values; return None for any other."""
        match name, node.args:
            case "annotate", [annotation, inner]:
                return [self._annotated(inner, self.annotation(annotation))]
            case "unchecked_cast", [annotation, inner]:
                return [self.cast(self.value(inner), self.annotation(annotation), node)]
            case "uninitialized", [annotation]:
                types = [self.annotation(annotation)]
                return self.add("prim::Uninitialized", (), types, node).outputs
            case "isinstance", [inner, asked]:
                listed = asked.elts if isinstance(asked, ast.Tuple) else [asked]
                tested, wanted = self.value(inner), {"types": list(map(self.annotation, listed))}
                return self.add("prim::isinstance", [tested], [model.BOOL], node, wanted).outputs
            case "getattr", [owner, ast.Constant(value=str()) as attribute]:
                return [self._attribute(self.value(owner), self.line.string_of(attribute), node)]
            case "torch.device", [ast.Constant(value=str()) as text]:
                try:
                    return [self.constant(Device(self.line.string_of(text)), model.DEVICE)]
                except ConversionError:
                    return None  # it fails if it is reached
            case "print", _:
                return self.add("prim::Print", self._positional(node), (), node).outputs
            case "fork" | "awaitable", [ast.Name() as closure]:
                if (found := self.closures.pop(self.line.source_of(closure), None)) is not None:
                    (graph, captured), (kind, wrapper) = found, _DEFERRING[name]
                    types = [wrapper(graph.outputs[0].type)]
                    return self.add(kind, captured, types, node, {"Subgraph": graph}).outputs
        return None

    def _annotated(self, node: ast.expr, declared: Type) -> Value:
        if (tensor := self._subject_of_tolist(node)) is not None:
            return self.add("prim::tolist", [tensor], [declared], node).output
        if isinstance(node, ast.Name) and self.line.source_of(node) == "None":
            return self.constant(None, declared)
        value = self.value(node, declared)
        if value.type is model.TENSOR and declared in _FROM_TENSOR:
            return self.operator(_FROM_TENSOR[declared], [value], node)[0]
        return self.cast(value, declared, node)

    def _subject_of_tolist(self, node: ast.expr) -> Value | None:
        """Return the `x` of `x.tolist()`, which torch prints without parentheses around it."""
        if not isinstance(node, ast.Call) or not self.line.source_of(node).endswith(".tolist()"):
            return None
        if isinstance(node.func, ast.Attribute):
            subject, path = self.value(node.func.value), self.line.attribute_of(node.func)[:-7]
            return self.attributes(subject, path, node) if path else subject
        return self._name(self.line.source_of(node.func)[:-7], node)
