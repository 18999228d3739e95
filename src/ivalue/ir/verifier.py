"""Check that a graph is well formed: scopes, the shape of structural nodes, and their types."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ivalue import limits
from ivalue.errors import Error, GraphError, describe
from ivalue.ir.attributes import AttributeKind, GraphBase
from ivalue.ir.constants import constant_value
from ivalue.ir.literals import Elided
from ivalue.ir.locations import located
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.traversal import descend
from ivalue.types import model
from ivalue.types.kinds import Kind
from ivalue.types.model import Type
from ivalue.types.relations import erase, is_subtype


class _Form(NamedTuple):
    """What a kind of node has. None is any number."""

    least_inputs: int
    most_inputs: int | None
    outputs: int | None
    attributes: tuple[tuple[str, AttributeKind], ...] = ()
    blocks: int = 0


_CLASSES: dict[Kind | None, type] = {
    Kind.INT: int,
    Kind.DOUBLE: float,
    Kind.BOOL: bool,
    Kind.STRING: str,
}
_NAME = (("name", AttributeKind.STRING),)
_SUBGRAPH = (("Subgraph", AttributeKind.GRAPH),)
_FORMS = {
    "prim::Constant": _Form(0, 0, 1),
    "prim::If": _Form(1, 1, None, blocks=2),
    "prim::Loop": _Form(2, None, None, blocks=1),
    "prim::GetAttr": _Form(1, 1, 1, _NAME),
    "prim::SetAttr": _Form(2, 2, 0, _NAME),
    "prim::CallMethod": _Form(1, None, None, _NAME),
    "prim::CallFunction": _Form(1, None, None),
    "prim::CreateObject": _Form(0, 0, 1),
    "prim::ListConstruct": _Form(0, None, 1),
    "prim::TupleConstruct": _Form(0, None, 1),
    "prim::DictConstruct": _Form(0, None, 1),
    "prim::ListUnpack": _Form(1, 1, None),
    "prim::TupleUnpack": _Form(1, 1, None),
    "prim::TupleIndex": _Form(2, 2, 1),
    "prim::TupleSlice": _Form(1, 1, 1, (("beg", AttributeKind.INT), ("end", AttributeKind.INT))),
    "prim::ModuleContainerIndex": _Form(2, 2, 1),
    "prim::unchecked_cast": _Form(1, 1, 1),
    "prim::unchecked_unwrap_optional": _Form(1, 1, 1),
    "prim::profile": _Form(1, 1, 1),
    "prim::isinstance": _Form(1, 1, 1, (("types", AttributeKind.TYPES),)),
    "prim::RaiseException": _Form(1, 2, 0),
    "prim::Uninitialized": _Form(0, 0, 1),
    "prim::fork": _Form(0, None, 1, _SUBGRAPH),
    "prim::awaitable": _Form(0, None, 1, _SUBGRAPH),
    "prim::Enter": _Form(1, 1, None),
    "prim::Exit": _Form(1, 1, None),
    # What is left of a `with` once its methods are inlined: from the first of these to the second,
    # an error calls `__exit__` of the object.
    "ivalue::defer_exit": _Form(1, 1, 0),
    "ivalue::cancel_exit": _Form(0, 0, 0),
    "prim::tolist": _Form(1, 3, 1),
    "prim::Print": _Form(0, None, 0),
    "aten::warn": _Form(1, 2, 0),
    "aten::wait": _Form(1, 1, 1),
    "prim::awaitable_wait": _Form(1, 1, 1),
    "prim::awaitable_nowait": _Form(1, 1, 1),
    "prim::ConstantChunk": _Form(
        1, 1, None, (("chunks", AttributeKind.INT), ("dim", AttributeKind.INT))
    ),
}
STRUCTURAL_KINDS = frozenset(_FORMS)
"""The kinds of node that the compiler implements itself. Any other is an operator."""
CASTS = frozenset({"prim::unchecked_cast", "prim::unchecked_unwrap_optional", "prim::profile"})


def verify(graph: Block) -> None:
    """Raise GraphError for the first fault in `graph` or in the graphs of its attributes."""
    if not isinstance(graph, GraphBase):
        what = repr(graph) if isinstance(graph, Block) else describe(graph)
        raise GraphError(f"expected a Graph, got {what}")
    graphs: list[tuple[Block, int]] = [(graph, 0)]
    for current, depth in graphs:
        limits.current().check("type_depth", depth, "the nesting of subgraphs")
        for node in _in_scope_order(current):
            if (form := _FORMS.get(node.kind)) is not None:
                _check_form(node, form)
            if node.has_attribute("Subgraph") and node.kind_of("Subgraph") == AttributeKind.GRAPH:
                graphs.append((node.attribute("Subgraph"), depth + 1))


def refusal(problem: str, *nodes: Node) -> GraphError:
    """Build the error for what a pass cannot do, with the model's source lines."""
    return GraphError(located(problem, *(it.location for it in nodes)))


def fault(node: Node, problem: str) -> GraphError:
    return refusal(f"{node.kind}: {problem}", node)


def _in_scope_order(graph: Block) -> list[Node]:
    """Return every node, having checked that its inputs are defined where it stands."""
    visible: set[Value] = set()
    order: list[Node] = []

    def undefined(node: Node) -> GraphError:
        offset, value = next(pair for pair in enumerate(node.inputs) if pair[1] not in visible)
        name = f" (%{value.name})" if value.name else ""
        return fault(node, f"input {offset}{name} is not defined before this use")

    def steps(block: Block) -> Iterator[Block]:
        defined = list(block.inputs)
        visible.update(defined)
        for node in block.nodes():
            if not visible.issuperset(node.inputs):
                raise undefined(node)
            order.append(node)
            yield from node.blocks
            visible.update(outputs := node.outputs)
            defined += outputs
        if not visible.issuperset(block.outputs):
            raise undefined(block.return_node)
        visible.difference_update(defined)

    descend(graph, steps)
    return order


def _check_form(node: Node, form: _Form) -> None:
    inputs = len(node.inputs)
    if inputs < form.least_inputs:
        raise fault(node, f"expected at least {form.least_inputs} input(s), got {inputs}")
    if form.most_inputs is not None and inputs > form.most_inputs:
        raise fault(node, f"expected at most {form.most_inputs} input(s), got {inputs}")
    if form.outputs not in (None, len(node.outputs)):
        raise fault(node, f"expected {form.outputs} output(s), got {len(node.outputs)}")
    if form.blocks != len(node.blocks):
        raise fault(node, f"expected {form.blocks} block(s), got {len(node.blocks)}")
    for name, kind in form.attributes:
        if not node.has_attribute(name) or node.kind_of(name) != kind:
            raise fault(node, f"expected an attribute {name!r} of kind '{kind}'")
    _check_types(node)


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _check_types(node: Node) -> None:
    match node.kind:
        case "prim::Constant":
            _check_constant(node)
        case "prim::If":
            _check_flow(node, "the condition", node.inputs, [model.BOOL])
            for block in node.blocks:
                _check_flow(node, "the inputs of a branch", block.inputs, [])
                _check_flow(node, "the outputs of a branch", block.outputs, _types(node.outputs))
        case "prim::Loop":
            (body,) = node.blocks
            carried = _types(body.inputs[1:])
            _check_flow(node, "the inputs", node.inputs, [model.INT, model.BOOL, *carried])
            _check_flow(node, "the counter", body.inputs[:1], [model.INT])
            _check_flow(node, "the outputs of the body", body.outputs, [model.BOOL, *carried])
            _check_flow(node, "the carried values", body.outputs[1:], _types(node.outputs))
        case "prim::CallFunction":
            callee = node.inputs[0]
            if callee.type is not model.FUNCTION or not callee.node.has_attribute("name"):
                raise fault(node, "expected a constant of type Function as the first input")
        case "prim::CreateObject" if not isinstance(node.output.type, model.ClassType):
            raise fault(node, f"expected a class as the output's type, got {node.output.type}")
        case "prim::DictConstruct" if len(node.inputs) % 2:
            raise fault(node, "expected a value for each key")
        case "prim::fork" | "prim::awaitable":
            _check_flow(node, "the inputs", node.inputs, _types(node.attribute("Subgraph").inputs))


def _check_constant(node: Node) -> None:
    """The compiler computes with numbers and strings, so those must be what they claim to be."""
    try:
        payload, wanted = constant_value(node.output), node.output.type
    except Error as error:
        raise fault(node, str(error)) from None
    cls = _CLASSES.get(wanted.kind)
    if cls and not isinstance(payload, (cls, Elided)):
        raise fault(node, f"expected a value of type {wanted}, got {describe(payload)}")


def _check_flow(node: Node, what: str, values: Sequence[Value], expected: Sequence[Type]) -> None:
    if len(values) != len(expected):
        raise fault(node, f"expected {len(expected)} value(s) as {what}, got {len(values)}")
    for value, wanted in zip(values, expected, strict=True):
        if not may_fit(value.type, wanted):
            raise fault(node, f"expected {wanted} in {what}, got {value.type}")


def may_fit(found: Type, wanted: Type) -> bool:
    """Be lenient where only the definition of a class could tell."""
    return found is wanted or is_subtype(erase(found), erase(wanted)) or _names_a_class(wanted)


def _names_a_class(type: Type) -> bool:
    named = model.ClassType | model.InterfaceType
    return isinstance(type, named) or any(map(_names_a_class, type.parts))
