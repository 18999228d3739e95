"""Build a graph again, node by node, with each operator's rule in place of the operator."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ivalue.calls.registry import find_implementation, is_user_kernel
from ivalue.errors import Error
from ivalue.ir.constants import constant_value
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.overloads import node_schema
from ivalue.ir.verifier import CASTS, STRUCTURAL_KINDS, refusal
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.op_info import op_info
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.control_flow import as_unknown, branch, loop
from ivalue.passes.builder.graph_builder import Builder
from ivalue.passes.builder.handles import (
    Handle,
    Tensor,
    TypedTuple,
    Unknown,
    is_known,
    leaves,
    typed_tuple,
)
from ivalue.passes.dead_code import remove_dead_code
from ivalue.passes.decompose.table import (
    CORE,
    DECOMPOSITIONS,
    NORMAL_FORMS,
    Rule,
    find_rule,
    load_rules,
)
from ivalue.passes.node_effects import declared_writes, info_of, is_only_read
from ivalue.types import model
from ivalue.types.model import ListType, OptionalType, TensorType, Type
from ivalue.types.relations import erase
from ivalue.types.sizes import UndecidedError, symbols_of
from ivalue.values.collector import collector_paused

_NUMBERS = (model.FLOAT, model.BOOL, model.COMPLEX, model.SCALAR)
# What a rule raises for arguments that it cannot tell enough of, or that the run will refuse.
GIVING_UP = (UndecidedError, Error, LookupError, ArithmeticError, TypeError, ValueError)


class Decomposed(NamedTuple):
    graph: Graph
    left: list[tuple[Node, str]]
    """The operators on tensors that are neither in the core nor kept, each with the reason."""


@collector_paused()
def decompose(graph: Graph, keep: Collection[str] = ()) -> Decomposed:
    """Return a new graph that computes the same with the `CORE` operators and those in `keep`.

    `keep` names operators or overloads. The inputs of `graph` should have dtypes and ranks, and
    it may write to no tensor. A call that torch refuses may be answered.
    """
    return Decomposer(graph, keep).run()


class Decomposer(Builder):
    def __init__(self, source: Graph, keep: Collection[str]) -> None:
        super().__init__()
        load_rules()
        self.source, self.keep = source, keep
        self.handles: dict[Value, Handle] = {}
        self._reasons: dict[Node, str] = {}
        self._changed_lists = _changed_lists(source)
        for value in source.inputs:
            self.sizes.taken |= _symbols_in(value.type)

    def run(self) -> Decomposed:
        with self.active():
            inputs = [self.graph.add_input(it.type, it.name) for it in self.source.inputs]
            handles = [self.result(it, it.type, may_name_sizes=True) for it in inputs]
            self._owned = set(inputs)
            outputs = self.translate(self.source, handles)
            for value, handle in zip(self.source.outputs, outputs, strict=True):
                self.graph.add_output(self.value_of(self._as_owned(value, handle), value.type))
        remove_dead_code(self.graph)
        return Decomposed(self.graph, [it for node in self.graph.walk() for it in self._left(node)])

    def _left(self, node: Node) -> list[tuple[Node, str]]:
        if node in self._reasons:
            return [(node, self._reasons[node])]
        schema = self.steps[node].schema if node in self.steps else None
        if schema is None or is_builtin(schema.full_name) or schema.full_name in CORE:
            return []
        return [] if self.is_kept(schema) else [(node, "it has no decomposition")]

    def reason_for(self, node: Node) -> str | None:
        """Return why an operator that has a rule was added as it is."""
        return self._reasons.get(node)

    def is_kept(self, schema: Schema) -> bool:
        return schema.name in self.keep or schema.full_name in self.keep

    def has_rule(self, schema: Schema) -> bool:
        return bool(find_rule(NORMAL_FORMS, schema) or find_rule(DECOMPOSITIONS, schema))

    def apply(self, schema: Schema, arguments: list[Handle]) -> list[Handle]:
        rule = find_rule(NORMAL_FORMS, schema)
        return self._by_rule(rule, schema, arguments) if rule else self.emit(schema, arguments)

    def emit(self, schema: Schema, arguments: list[Handle]) -> list[Handle]:
        is_whole = schema.full_name in CORE or self.is_kept(schema)
        rule = None if is_whole else find_rule(DECOMPOSITIONS, schema)
        return self._by_rule(rule, schema, arguments) if rule else self.add(schema, arguments)

    def _by_rule(self, rule: Rule, schema: Schema, arguments: list[Handle]) -> list[Handle]:
        for it in leaves(arguments):
            if isinstance(it, Unknown) and it.value.type not in _NUMBERS:
                raise UndecidedError(f"enough of an argument of type {it.value.type.schema_str}")
        results = rule(*arguments)
        return [results] if len(schema.returns) == 1 else list(results or ())

    def translate(self, block: Block, arguments: Sequence[Handle] = ()) -> list[Handle]:
        """Add what a block of the source computes, and return its outputs."""
        self.bind(block.inputs, arguments)
        for node in block.nodes():
            self.location = node.location
            self.bind(node.outputs, self.node(node, [self.handles[it] for it in node.inputs]))
        return [self.handles[value] for value in block.outputs]

    def bind(self, values: Sequence[Value], handles: Sequence[Handle]) -> None:
        for value, handle in zip(values, handles, strict=True):
            may_change = isinstance(handle, list) and erase(value.type) in self._changed_lists
            if may_change and not is_only_read(value):
                handle = as_unknown(self, handle, value.type)
            self.handles[value] = handle

    def node(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        if node.kind in STRUCTURAL_KINDS:
            found = self._structure(node, inputs)
            return self.copy(node, inputs) if found is None else found
        try:
            schema = node_schema(node)
        except Error as error:
            return self.copy(node, inputs, str(error))
        kernel = find_implementation(schema, "numpy")
        if kernel is not None and is_user_kernel(schema, kernel):
            return self.users_operator(node, schema, inputs)
        if any(
            isinstance(node.input(at).type, TensorType) for at in declared_writes(op_info(schema))
        ):
            raise refusal(f"{schema.full_name} writes to a tensor in place", node)
        declared = [value.type for value in node.outputs]
        if schema.name in ("aten::__is__", "aten::__isnot__") and any(it is None for it in inputs):
            if not any(isinstance(it, Unknown) for it in inputs):
                return [(inputs[0] is inputs[1]) == (schema.name == "aten::__is__")]
        elif self.has_rule(schema):
            try:
                return self.apply(schema, inputs)
            except GIVING_UP as error:
                is_open = isinstance(error, UndecidedError)
                reason = f"its rule does not know {error}" if is_open else repr(error)
                return self._whole(schema, inputs, declared, reason)
        return self.add(schema, inputs, declared)

    def users_operator(self, node: Node, schema: Schema, inputs: list[Handle]) -> list[Handle]:
        return self.copy(node, inputs, None if self.is_kept(schema) else "the program supplies it")

    def needs_reason(self, schema: Schema) -> bool:
        """Whether a call for which the rule gave up counts as `left`."""
        return not self.is_kept(schema)

    def _whole(
        self, schema: Schema, inputs: list[Handle], declared: list[Type], reason: str
    ) -> list[Handle]:
        before = len(self.steps)
        results = self.add(schema, inputs, declared)
        if len(self.steps) > before and self.needs_reason(schema):
            self._reasons[next(reversed(self.steps))] = reason
        return results

    def copy(self, node: Node, inputs: list[Handle], reason: str | None = None) -> list[Handle]:
        """Add a node of the source as it is."""
        values = [self.value_of(it, old.type) for it, old in zip(inputs, node.inputs, strict=True)]
        types = [value.type for value in node.outputs]
        copy = self.append(Node(node.kind, values, types, overload=node.overload))
        copy.copy_attributes(node)
        if reason is not None:
            self._reasons[copy] = reason
        return list(map(self.result, copy.outputs, types))

    def _structure(self, node: Node, inputs: list[Handle]) -> list[Handle] | None:
        types = [value.type for value in node.outputs]
        first: Handle = inputs[0] if inputs else None
        match node.kind:
            case "prim::Constant" if types[0] is not model.FUNCTION:
                return [self.known(constant_value(node.output), types[0])]
            case "prim::If":
                then, otherwise = node.blocks
                return branch(
                    first, lambda: self.translate(then), lambda: self.translate(otherwise), types
                )
            case "prim::Loop":
                return self.loop(node, inputs)
            case "prim::ListConstruct":
                return [inputs]
            case "prim::TupleConstruct":
                return [typed_tuple(inputs, types[0])]
            case "prim::ListUnpack" | "prim::TupleUnpack" if isinstance(first, list | tuple):
                return list(first) if len(first) == len(types) else None
            case "prim::ListUnpack" if isinstance(first.value.type.parts[0], TensorType):
                unpacked = self.append(Node(node.kind, [first.value], types))
                return [self.result(it, first.value.type.parts[0]) for it in unpacked.outputs]
            case "prim::TupleIndex" if isinstance(first, tuple) and is_known(inputs[1]):
                return [first[inputs[1]]] if -len(first) <= inputs[1] < len(first) else None
            case "prim::TupleSlice" if isinstance(first, tuple):
                items = first[node.attribute("beg") : node.attribute("end")]
                return [typed_tuple(list(items), types[0])]
            case "prim::ConstantChunk" if isinstance(first, Tensor):
                arguments = first, node.attribute("chunks"), node.attribute("dim")
                return list(self.call("chunk.", arguments, {}))
            case "prim::Uninitialized":
                return [Unknown(self.append(Node(node.kind, (), types)).output)]
            case kind if kind in CASTS:
                if not isinstance(first, Unknown):
                    return inputs
                held = first.value.type
                if isinstance(held, OptionalType) and erase(held.item) is erase(types[0]):
                    return [
                        self.result(self.append(Node(kind, [first.value], types)).output, held.item)
                    ]
        return None

    def loop(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        (body,), (count, condition, *carried) = node.blocks, inputs
        if condition is False or (isinstance(count, int) and count <= 0):
            return carried
        types = [value.type for value in node.outputs]
        return loop(count, condition, carried, lambda *it: self.translate(body, it), types)

    def _as_owned(self, source: Value, handle: Handle) -> Handle:
        """Copy a result that was new in the source, and has become a view of something else."""
        made = source.node
        if made.kind in ("prim::ListConstruct", "prim::TupleConstruct"):
            if not isinstance(handle, list | TypedTuple):
                return handle
            items = list(map(self._as_owned, made.inputs, handle))
            return items if isinstance(handle, list) else typed_tuple(items, handle.type)
        return self.owned(source, handle)

    def owned(self, source: Value, handle: Handle) -> Handle:
        root = _viewed(source)[-1]
        if not isinstance(handle, Tensor) or root.node.kind in ("prim::Param", "prim::Constant"):
            return handle
        chain = _viewed(handle.value)
        is_borrowed = chain[-1] in self._owned or chain[-1].node.kind == "prim::Constant"
        self._owned.add(chain[-1])
        if is_borrowed or any(it.node.kind == "aten::expand" for it in chain):
            return self.add(self.schema_of("clone."), [handle, None], is_distinct=True)[0]
        return handle


def _viewed(value: Value) -> list[Value]:
    """Return a value, what it may be a view of, and so on."""
    chain = [value]
    while (info := info_of(chain[-1].node)) is not None and info.is_view:
        chain.append(chain[-1].node.input(0))
    return chain


def _changed_lists(graph: Graph) -> set[Type]:
    """Return the types of the lists that some node may change."""
    found = set()
    for node in graph.walk():
        lists = [at for at, it in enumerate(node.inputs) if isinstance(it.type, ListType)]
        if lists and (node.kind not in STRUCTURAL_KINDS or node.kind.startswith("prim::Call")):
            info = info_of(node)
            found |= {
                erase(node.input(at).type)
                for at in lists
                if not info or at in declared_writes(info)
            }
    return found


def _symbols_in(type: Type) -> set[str]:
    if isinstance(type, TensorType):
        return set().union(*map(symbols_of, type.shape or ()))
    return set().union(*map(_symbols_in, type.parts))
