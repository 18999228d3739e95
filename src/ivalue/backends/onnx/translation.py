"""Write the nodes of a decomposed graph by their rules, and note each one that has none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ivalue.backends.onnx.control_flow import ControlFlow
from ivalue.backends.onnx.lists import NUMBER_DTYPES, item_at, list_length, list_var
from ivalue.backends.onnx.table import AnyForm, Rule, find_rule
from ivalue.backends.onnx.values import (
    Complex,
    Composite,
    Opaque,
    Raised,
    RunList,
    Unsupported,
    Var,
)
from ivalue.backends.onnx.writer import Writer
from ivalue.errors import Error
from ivalue.ir.constants import constant_value
from ivalue.ir.locations import Location
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.overloads import node_schema
from ivalue.ir.verifier import CASTS, STRUCTURAL_KINDS
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.op_info import op_info
from ivalue.passes.builder.handles import leaves
from ivalue.types import model
from ivalue.types.model import ListType, TensorType, Type

_IGNORED = ("prim::Print", "aten::warn", "aten::set_grad_enabled")


class Refusal(NamedTuple):
    operator: str
    reason: str
    location: Location | None


class Translator:
    """`left` has the nodes that are in no normal form, and `names` those of weights, by `id`.

    `given` has the nodes of users' rules.
    """

    def __init__(
        self,
        left: Mapping[Node, str],
        names: Mapping[int, str],
        given: Mapping[Node, tuple[str, dict[str, Any]]],
    ) -> None:
        self.writer = Writer()
        self.refusals: list[Refusal] = []
        self._left, self._names, self._given = left, names, given
        self._values: dict[Value, Any] = {}
        self._control = ControlFlow(self.writer, self.block)

    def block(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Write a block and return its outputs. Raises `Raised` if it always raises."""
        self._bind(block.inputs, arguments)
        for node in block.nodes():
            inputs = [self._values[it] for it in node.inputs]
            try:
                self._bind(node.outputs, self._node(node, inputs))
            except Unsupported as error:
                self.refusals.append(Refusal(node.kind, str(error), node.location))
                self._bind(node.outputs, [Opaque(None)] * len(node.outputs))
        return [self._values[it] for it in block.outputs]

    def _bind(self, values: Sequence[Value], results: Sequence[Any]) -> None:
        for value, result in zip(values, results, strict=True):
            self._values[value] = result = self._typed(result, value.type)
            if isinstance(result, RunList):
                self._control.lists.setdefault(result, value.type)

    def _typed(self, result: Any, type: Type) -> Any:
        if isinstance(result, list) and isinstance(type, ListType):
            return RunList([self._typed(it, type.item) for it in result])
        if isinstance(result, np.ndarray):
            name = self._names.get(id(result))
            if result.dtype.kind != "c":
                return self.writer.constant(result, name)
            parts = result.real, result.imag, np.stack([result.real, result.imag], -1)
            return Complex(*map(self.writer.constant, parts))
        dims = type.shape if isinstance(type, TensorType) else None
        if isinstance(result, Var) and (result.dims is None or None in result.dims):
            result.dims = () if type in NUMBER_DTYPES else result.dims if dims is None else dims
        elif isinstance(result, Composite) and dims is not None:
            result.set_dims(dims)
        return result

    def _node(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        types = [it.type for it in node.outputs]
        if node.kind in _IGNORED:
            return [None] * len(types)
        if node.kind in STRUCTURAL_KINDS:
            return self._structure(node, inputs, types)
        if node in self._given:
            return [self._given_node(*self._given[node], list(map(_read, inputs)), types[0])]
        if types == [model.STR]:
            return [Opaque("text that a run makes", "".join(map(_text_of, inputs)))]
        try:
            schema = node_schema(node)
        except Error:
            raise Unsupported("the operator is not known") from None
        written = op_info(schema).writes if is_builtin(schema.full_name) else ()
        arguments = [it if at in written else _read(it) for at, it in enumerate(inputs)]
        held = list(leaves(arguments))
        if not all(map(_is_usable, held)):
            if not (find_rule(schema) or node not in self._left or "know" in self._left[node]):
                raise Unsupported("it has no rule")
            return [Opaque(None)] * len(types)
        kinds = [type(it) for it in held if isinstance(it, Composite)]
        rule = None if is_builtin(schema.full_name) or not kinds else find_rule(schema, kinds[0])
        if kinds and not rule and not is_builtin(schema.full_name):
            raise Unsupported(f"it has no rule for {kinds[0].__name__.lower()} tensors")
        rule = rule or find_rule(schema, AnyForm if node in self._left else None)
        if rule is None:
            raise Unsupported(self._reason(node))
        self.writer.argument_types = [it.type for it in node.inputs]
        return self._by_rule(rule, arguments, types)

    def _given_node(
        self, kind: str, attributes: dict[str, Any], inputs: list[Any], type: Any
    ) -> Any:
        g = self.writer
        if not all(map(_is_usable, inputs)):
            return Opaque(None)
        if "::" in kind:
            operands = [None if it is None else g.var(it) for it in inputs]
            return g.node(kind, operands, [type.dtype], attributes)[0]
        return g.cast(g.op(kind, *inputs, dtype=type.dtype, **attributes), type.dtype)

    def _reason(self, node: Node) -> str:
        reason = self._left.get(node, "")
        return "it has no rule" if reason in ("", "it has no decomposition") else reason

    def _by_rule(self, rule: Rule, arguments: list[Any], types: list[Type]) -> Sequence[Any]:
        self.writer.results = types
        found = rule.write(self.writer, *arguments)
        results = [found] if len(types) == 1 else list(found) if types else []
        for result, type in zip(results, types, strict=True):
            wanted = type.dtype if isinstance(type, TensorType) else None
            if isinstance(result, Var) and wanted not in (None, result.dtype):
                raise Unsupported(f"its rule gives {result.dtype.name} for {type.schema_str}")
        return results

    def _structure(self, node: Node, inputs: list[Any], types: list[Type]) -> Sequence[Any]:
        g = self.writer
        first: Any = inputs[0] if inputs else None
        match node.kind:
            case "prim::Constant":
                return [constant_value(node.output)]
            case "prim::If":
                return self._control.branch(node, first)
            case "prim::Loop":
                return self._control.loop(node, inputs)
            case "prim::RaiseException":
                raise Raised(_text_of(first) or "the model raised an error")
            case "prim::Uninitialized":
                return [Opaque(None)]
            case "prim::ListConstruct":
                return [inputs]
            case "prim::TupleConstruct":
                return [tuple(inputs)]
            case _ if not _is_usable(first):
                return [Opaque(None)] * len(types)
            case kind if kind in CASTS:
                return inputs
            case "prim::TupleUnpack":
                return list(first)
            case "prim::TupleIndex" if isinstance(inputs[1], int):
                return [first[inputs[1]]]
            case "prim::ListUnpack":
                items = _read(first)
                is_whole = g.var(list_length(g, items)).eq(len(types))
                if not isinstance(items, list) or len(items) != len(types):
                    g.require(is_whole, f"expected a list of {len(types)} items")
                    items = list_var(g, items, node.input(0).type)
                return [item_at(g, items, at) for at in range(len(types))]
            case "prim::tolist" if isinstance(first, Var) and first.rank < 2:
                item = types[0].parts[0] if first.rank else types[0]
                numbers = g.cast(first, NUMBER_DTYPES[item])
                return [RunList(numbers) if first.rank else numbers]
        raise Unsupported("it has no rule")


def _read(value: Any) -> Any:
    """Return a value with the present content in place of each list."""
    if not isinstance(value, RunList):
        return value
    content = value.read()
    return list(content) if isinstance(content, list) else content


def _text_of(value: Any) -> str:
    return value if isinstance(value, str) else value.text if isinstance(value, Opaque) else ""


def _is_usable(value: Any) -> bool:
    if isinstance(value, Opaque) and value.what is not None:
        raise Unsupported(f"ONNX has no form for {value.what}")
    return not isinstance(value, Opaque)
