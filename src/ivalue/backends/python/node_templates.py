"""The Python template of each node.

Every template is a literal of this package. Whatever comes from a graph (names, strings, types,
tensors) reaches the generated code as a helper, which is a global that the template refers to.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ivalue.backends.python.int_ranges import is_power_of_two
from ivalue.backends.python.item_types import is_instance
from ivalue.backends.python.templates import Template, call_of, placeholders
from ivalue.calls.registry import Backend
from ivalue.errors import Error
from ivalue.ir import primitives
from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Callee, Linker
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import Operation, find_operation, named_operation
from ivalue.ir.verifier import CASTS
from ivalue.kernels.builtins import numbers as builtin_numbers
from ivalue.operators.kernel_table import Function
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types import model
from ivalue.types.kinds import Kind
from ivalue.types.relations import alternatives
from ivalue.values.identity_dict import IdentityDict

ENTERED = "entered"
"""The local variable that lists the `with` statements under way."""


class Callees(Protocol):
    """How compiled code reaches other code."""

    linker: Linker
    tensors: Backend
    notes_item_types: bool
    """Some code may ask an empty list or dict for the type of its items."""

    def callable(self, callee: Callee) -> Function:
        """Return a function of the callee's inputs, which lets errors pass as they are."""

    def operator(self, operation: Operation) -> Function:
        """Return the function that runs an operator."""

    def helper(self, function: Function) -> Function:
        """Return what to call for a helper whose work grows with all that its arguments hold."""


_TOTAL = {
    operator.add: "{0} + {1}",
    operator.sub: "{0} - {1}",
    operator.mul: "{0} * {1}",
    operator.neg: "-{0}",
    operator.lt: "{0} < {1}",
    operator.le: "{0} <= {1}",
    operator.gt: "{0} > {1}",
    operator.ge: "{0} >= {1}",
    operator.eq: "{0} == {1}",
    operator.ne: "{0} != {1}",
    operator.and_: "{0} & {1}",
    operator.or_: "{0} | {1}",
    operator.xor: "{0} ^ {1}",
    operator.not_: "not {0}",
}
_DIVISIONS = {operator.mod: "{0} % {1}", operator.floordiv: "{0} // {1}"}
_BY_OVERLOAD = {
    "aten::__derive_index": "{1} + {0} * {2}",
    "aten::__rshift__.int": "{0} >> ({1} & 63)",
    "aten::__lshift__.int": "{0} << ({1} & 63)",
    "prim::abs.int": "{0} if {0} >= 0 else -{0}",
    **{f"prim::min.{type}": "{0} if {0} < {1} else {1}" for type in ("int", "float")},
    **{f"prim::max.{type}": "{0} if {0} > {1} else {1}" for type in ("int", "float")},
}
# These agree with torch wherever they do not raise.
_MATH = {
    f"aten::{name}": getattr(math, name)
    for name in ("sqrt", "exp", "log", "log1p", "log10", "sin", "cos", "tan", "tanh", "atan", "pow")
}
_ARRAY_QUERIES = {
    "aten::dim": "{0}.ndim",
    "aten::size": "[*{0}.shape]",
    "aten::size.int": "{0}.shape[{1}]",
}
_NUMBERS = (model.INT, model.FLOAT, model.BOOL)


def uninitialized(type: model.Type) -> Any:
    """Return what stands for a value that is never read. A range check may still meet an int."""
    return 0 if type is model.INT else None


def template_of(node: Node, callees: Callees) -> Template:
    """Return the template of any node but a constant, a branch and a loop."""
    count, kind = len(node.inputs), node.kind
    if kind in _FIXED:
        return _FIXED[kind]
    if kind in _STRUCTURAL:
        return _STRUCTURAL[kind](node, callees)
    try:
        operation = find_operation(node, callees.tensors)
    except Error:
        return call_of(_when_reached(node, callees), count)
    function, template = callees.operator(operation), None
    if function is operation.kernel.run and not operation.is_users:
        template = _inline(node, operation) or _inline_access(node, operation, callees.tensors)
        if template is None and callees.tensors == "torch":
            from ivalue.backends.python.torch_templates import torch_template

            template = torch_template(node, operation)
    return (template or call_of(function, count))._replace(operation=operation)


def _when_reached(node: Node, callees: Callees) -> Function:
    """The program may yet supply an operator that is missing. If not, reaching it raises."""
    return lambda *arguments: callees.operator(find_operation(node, callees.tensors))(*arguments)


def _inline(node: Node, operation: Operation) -> Template | None:
    """Inline arithmetic on numbers. The code generator wraps the ints that may overflow."""
    run, inputs = operation.kernel.run, node.inputs
    if any(value.type not in _NUMBERS for value in inputs):
        return None
    if len(node.outputs) != 1 or node.output.type not in _NUMBERS:
        return None
    if (
        node.kind == "aten::__derive_index"
        and is_constant(inputs[2])
        and constant_value(inputs[2]) == 1
    ):
        return Template("{1} + {0}", is_total=True)
    function = builtin_numbers.WRAPPING.get(run, run)
    if text := _TOTAL.get(function) or _BY_OVERLOAD.get(operation.schema.full_name):
        return Template(text, is_total=True)
    has_divisor = bool(inputs) and is_constant(inputs[-1]) and bool(constant_value(inputs[-1]))
    if function is operator.mod and node.output.type is model.INT and is_power_of_two(inputs[1]):
        return Template(f"{{0}} & {constant_value(inputs[1]) - 1:d}", is_total=True)
    if function in _DIVISIONS:
        return Template(_DIVISIONS[function], is_total=has_divisor)
    if run in builtin_numbers.DIVIDING:
        return Template("{0} / {1}", is_total=has_divisor, fallback=None if has_divisor else run)
    if run is bool:
        return Template("{0} != 0", is_total=True)
    if run is float:
        is_implied = all(use.user.kind in _MATH for use in node.output.uses)
        return (Template("{0}") if is_implied else call_of(float, 1))._replace(is_total=True)
    if operation.schema.name in _MATH and node.output.type is model.FLOAT:
        return call_of(_MATH[operation.schema.name], len(inputs))._replace(fallback=run)
    return None


def _inline_access(node: Node, operation: Operation, tensors: Backend) -> Template | None:
    if operation.kernel.run is operator.getitem:
        return Template("{0}[{1}]")
    name = operation.schema.full_name
    if name in ("aten::__is__", "aten::__isnot__"):
        return _identity_test(node, negated=name == "aten::__isnot__")
    if name in _ARRAY_QUERIES and tensors == "numpy":
        text = _ARRAY_QUERIES[name] + " if type({0}) is {h[1]} else "
        call = call_of(operation.kernel.run, len(node.inputs))
        return Template(text + call.text, (*call.helpers, np.ndarray))
    if name == "aten::append.t" and not node.output.use_count:
        return Template("{0}.append({1})")
    if name == "aten::_set_item.t" and not node.output.use_count:
        return Template("{0}[{1}] = {2}", is_statement=True)
    return None


def _identity_test(node: Node, negated: bool) -> Template | None:
    first, second = (value.type for value in node.inputs)
    if isinstance(first, model.TensorType) and isinstance(second, model.TensorType):
        text = "{0} is {1}"
    elif second is not model.NONE:
        return None
    elif any(member.kind in (None, Kind.TENSOR) for member in alternatives(first)):
        text = "{0} is None or {0} is {h[0]}"  # an undefined tensor is None too
    else:
        text = "{0} is None"
    return Template(f"not ({text})" if negated else text, (UNDEFINED,))


def _on_first_call(find: Callable[[], Callee], callees: Callees) -> Function:
    """Look a callee up, and compile it, only if a run reaches the call."""
    found: list[Function] = []

    def call(*arguments: Any) -> Any:
        if not found:
            found.append(callees.callable(find()))
        return found[0](*arguments)

    return call


def method_caller(owner: Value, name: str, callees: Callees) -> Function:
    """Return a function that calls the method `name` of its first argument."""
    linker, type = callees.linker, owner.type
    if isinstance(type, model.ClassType):
        return _on_first_call(lambda: linker.method(type, name), callees)
    return lambda instance, *rest: callees.callable(linker.method(linker.class_of(instance), name))(
        instance, *rest
    )


def _call_method(node: Node, callees: Callees) -> Template:
    caller = method_caller(node.inputs[0], node.attribute("name"), callees)
    return call_of(caller, len(node.inputs))


def _call_function(node: Node, callees: Callees) -> Template:
    name = constant_value(node.inputs[0])
    caller = _on_first_call(lambda: callees.linker.function(name), callees)
    return call_of(caller, len(node.inputs), 1)


def _subgraph_call(node: Node, callees: Callees) -> Template:
    subgraph: Graph = node.attribute("Subgraph")
    function, inputs = _on_first_call(lambda: subgraph, callees), placeholders(len(node.inputs))
    if node.kind == "prim::fork":
        return Template(f"{{h[0]}}({{h[1]}}({inputs}))", (primitives.completed, function))
    return Template(f"{{h[0]}}({{h[1]}}, {inputs})", (primitives.Awaitable, function))


def _enter(node: Node, callees: Callees) -> Template:
    methods = [method_caller(node.inputs[0], name, callees) for name in ("__enter__", "__exit__")]
    return Template(f"({{h[0]}}({{0}}), {ENTERED}.append(({{h[1]}}, {{0}})))[0]", tuple(methods))


def _defer_exit(node: Node, callees: Callees) -> Template:
    leave = method_caller(node.inputs[0], "__exit__", callees)
    return Template(f"{ENTERED}.append(({{h[0]}}, {{0}}))", (leave,))


def _tuple(node: Node, callees: Callees) -> Template:
    items, cls = f"({placeholders(len(node.inputs))})", primitives.tuple_class(node.output.type)
    if cls is tuple:
        return Template(items)
    return Template(f"{{h[0]}}({{h[1]}}, {items})", (tuple.__new__, cls))


def _dict(node: Node, callees: Callees) -> Template:
    type, starts = node.output.type, range(0, len(node.inputs), 2)
    by_identity = isinstance(type, model.DictType) and isinstance(type.key, model.TensorType)
    if by_identity:
        pairs = "".join(f"({{{at}}}, {{{at + 1}}}), " for at in starts)
        return Template(f"{{h[0]}}([{pairs}])", (IdentityDict,))
    return Template("{{" + ", ".join(f"{{{at}}}: {{{at + 1}}}" for at in starts) + "}}")


def _constant_chunk(node: Node, callees: Callees) -> Template:
    chunk = callees.operator(named_operation("aten::chunk", callees.tensors))
    helpers = chunk, node.attribute("chunks"), node.attribute("dim")
    return Template("{h[0]}({0}, {h[1]}, {h[2]})", helpers)


def _with_helpers(text: str, helpers: Callable[[Node, Callees], tuple[Any, ...]]) -> _Maker:
    return lambda node, callees: Template(text, helpers(node, callees))


def _calling(function: Function) -> _Maker:
    return lambda node, callees: call_of(callees.helper(function), len(node.inputs))


_Maker = Callable[[Node, Callees], Template]

UNPACKING = frozenset({"prim::ListUnpack", "prim::TupleUnpack", "prim::ConstantChunk"})
"""Nodes whose expression gives a sequence of their outputs, even of one."""

_FIXED = {
    **dict.fromkeys([*CASTS, "prim::ListUnpack", "prim::TupleUnpack"], Template("{0}")),
    **dict.fromkeys(["aten::wait", "prim::awaitable_wait"], Template("{0}.result()")),
    "prim::TupleIndex": Template("{0}[{1}]"),
    "prim::ModuleContainerIndex": call_of(primitives.container_item, 2),
    "prim::Exit": Template(f"{{h[0]}}({ENTERED})", (primitives.leave,)),
    "ivalue::cancel_exit": Template(f"{ENTERED}.pop()"),
    "prim::awaitable_nowait": Template(
        "{h[0]}({h[1]}, {0})", (primitives.Awaitable, primitives.identity)
    ),
}
_STRUCTURAL: dict[str, _Maker] = {
    "prim::GetAttr": _with_helpers(
        "{h[0]}({0})[{h[1]}]", lambda node, _: (primitives.attributes_of, node.attribute("name"))
    ),
    "prim::SetAttr": lambda node, _: Template(
        "{h[0]}({0})[{h[1]}] = {1}",
        (primitives.attributes_of, node.attribute("name")),
        is_statement=True,
    ),
    "prim::Uninitialized": lambda node, _: Template("{h[0]}", (uninitialized(node.output.type),)),
    "prim::CallMethod": _call_method,
    "prim::CallFunction": _call_function,
    "prim::CreateObject": _with_helpers(
        "{h[0]}({h[1]})", lambda node, callees: (callees.linker.create, node.output.type)
    ),
    "prim::ListConstruct": lambda node, _: Template(f"[{placeholders(len(node.inputs))}]"),
    "prim::TupleConstruct": _tuple,
    "prim::DictConstruct": _dict,
    "prim::TupleSlice": _with_helpers(
        "{0}[{h[0]}]", lambda node, _: (slice(node.attribute("beg"), node.attribute("end")),)
    ),
    "prim::isinstance": _with_helpers(
        "{h[0]}({0}, {h[1]}, {h[2]}, {h[3]})",
        lambda node, callees: (
            callees.helper(is_instance),
            node.attribute("types"),
            callees.linker,
            node.input(0).type,
        ),
    ),
    "prim::RaiseException": _calling(primitives.raise_exception),
    "prim::Print": _calling(primitives.print_values),
    "aten::warn": _calling(primitives.warn),
    "prim::tolist": _with_helpers(
        "{h[0]}({0}, {h[1]})",
        lambda node, callees: (callees.helper(primitives.to_list), node.output.type),
    ),
    "prim::fork": _subgraph_call,
    "prim::awaitable": _subgraph_call,
    "prim::Enter": _enter,
    "ivalue::defer_exit": _defer_exit,
    "prim::ConstantChunk": _constant_chunk,
}
