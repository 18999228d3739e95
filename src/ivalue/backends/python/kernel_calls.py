"""Give each operator that is left the quickest call that its known arguments allow."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from ivalue.backends.python.buffer_reuse import dead_operands
from ivalue.backends.python.plain import PlainCode
from ivalue.backends.python.subscripts import SUBSCRIPTS, merge_subscripts
from ivalue.backends.python.templates import Template, call_of, placeholders
from ivalue.ir.constants import constant_value, is_constant, is_immutable
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import Operation, named_operation
from ivalue.ir.verifier import CASTS
from ivalue.kernels.support.memory import LARGE
from ivalue.operators.kernel_table import Call, Function
from ivalue.passes.annotations import Annotations
from ivalue.passes.batch_norms import RARELY_FALSE
from ivalue.passes.dead_code import sweep
from ivalue.passes.layouts import Prediction, arrays_in, is_frozen
from ivalue.passes.node_effects import has_effects
from ivalue.passes.specialize.terms import UNKNOWN
from ivalue.types.model import ListType
from ivalue.types.symbols import Symbol

_ACTIVATIONS = ("aten::relu", "aten::elu", "aten::leaky_relu")
_RESHAPES = ("aten::reshape", "aten::flatten.using_ints")
_KEEP_ORDER = frozenset(
    f"aten::{name}" for name in ("view", "reshape", "slice", "expand", "expand_as")
)
_MAKE_VIEWS = _KEEP_ORDER | {
    f"aten::{name}" for name in ("transpose", "permute", "select", "unsqueeze")
}


def choose_calls(
    notes: Annotations, code: PlainCode, is_typed: bool = False
) -> dict[Node, Template]:
    """Return templates for some operators, and rewrite the graph to have only their operands.

    A graph that `is_typed` writes to no tensor, and has types that can be trusted.
    """
    needed = {node for node in notes.graph.walk() if _is_needed(notes, node)}
    _skip_identities(notes)
    if notes.tensors == "numpy":
        templates = _numpy_calls(notes, code, is_typed)
    else:
        _skip_whole_views(notes)
        templates = merge_subscripts(notes)
        _activate_in_place(notes)
    sweep(notes.graph, needed.intersection(notes.graph.walk()))
    return templates


def _is_needed(notes: Annotations, node: Node) -> bool:
    """A node that is not used, or whose layouts are, is there for the error that it may raise."""
    if node.kind == "prim::Constant":
        return False
    predicted = notes.predictions.get(node)
    if predicted and not predicted.is_checked and node.overload not in SUBSCRIPTS:
        return True
    is_used = any(value.use_count for value in node.outputs)
    return not is_used or has_effects(node, notes.operations.get(node))


def _skip_identities(notes: Annotations) -> None:
    for node in notes.graph.walk():
        predicted = notes.predictions.get(node)
        # Arithmetic is written by the types of its operands, so a number keeps its cast.
        if (node.kind in CASTS and not is_immutable(node.output.type)) or (
            predicted and predicted.is_identity and notes.operations[node].info.depends_on_strides
        ):
            node.output.replace_all_uses_with(node.input(0))
            node.destroy()


def _skip_whole_views(notes: Annotations) -> None:
    """Use a tensor itself for a view that shows all of it, where no one could tell them apart."""
    layouts = notes.layouts
    for node in notes.graph.walk():
        predicted = notes.predictions.get(node)
        if node.kind not in _KEEP_ORDER or not (predicted and predicted.is_checked):
            continue
        source, view = node.input(0), node.output
        if layouts[view] != layouts.get(source):
            continue
        users = [notes.operations.get(user) for user, _ in view.uses]
        if all(it and (it.schema.name in _MAKE_VIEWS or _only_reads(it)) for it in users):
            view.replace_all_uses_with(source)
            node.destroy()


def _only_reads(operation: Operation | None) -> bool:
    return operation is not None and operation.info.is_pure and operation.info.gives_new_tensors


def _activate_in_place(notes: Annotations) -> None:
    """Autograd allows this after a layer that does not keep its own result for the way back."""
    for node in notes.graph.walk():
        if node.overload not in _ACTIVATIONS or node not in notes.operations:
            continue
        source, *options = node.inputs
        is_dead = source.use_count == 1 and source.node.block is node.block
        is_increasing = all(is_constant(it) and constant_value(it) > 0 for it in options)
        # In place, each keeps its result, so no one may write to that. `relu` always keeps it.
        may_keep_result = node.overload == "aten::relu" or all(
            _only_reads(notes.operations.get(user)) for user, _ in node.output.uses
        )
        if (
            is_dead
            and may_keep_result
            and is_increasing
            and notes.is_new_tensor(source)
            and not notes.operations[source.node].info.saves_result
        ):
            _replace_operation(notes, node, f"{node.overload}_")


def _replace_operation(notes: Annotations, node: Node, overload: str) -> None:
    operation = notes.operations[node] = named_operation(overload, notes.tensors)
    node.kind, node.overload = Symbol(operation.schema.name), overload


def _numpy_calls(notes: Annotations, code: PlainCode, is_typed: bool) -> dict[Node, Template]:
    _choose_views(notes)
    dead = dead_operands(notes, is_typed)
    templates = {} if code.meets_quantized else merge_subscripts(notes)
    rare = set[object]()
    for node in notes.graph.walk():
        if node.blocks and node.has_attribute(RARELY_FALSE):
            rare.add(node.blocks[1])
        operation = notes.operations.get(node)
        if operation is None or operation.kernel.is_builtin or node in templates:
            continue
        # A prediction shows that the operands are arrays; else they may need a more general kernel.
        is_plain = node in notes.predictions or code.operator(operation) is operation.kernel.run
        if is_plain and node.block not in rare:
            template = _KernelCall(notes, node, operation).template(dead.get(node))
            if template is not None:
                templates[node] = template._replace(operation=operation)
    return templates


def _choose_views(notes: Annotations) -> None:
    """A reshape may stand for a view only where no write could show that it made a copy."""
    nodes = [node for node in notes.graph.walk() if node in notes.operations]
    last_write = max((at for at, node in enumerate(nodes) if notes.written(node)), default=-1)
    for at, node in enumerate(nodes):
        operation = notes.operations[node]
        if operation.schema.name != node.kind:
            is_followed = at < last_write or (last_write >= 0 and node.block is not notes.graph)
            if is_followed and not _is_sure_view(notes, node) and not _is_sole_user(notes, node):
                _replace_operation(notes, node, str(node.kind))
            else:
                node.kind, node.overload = Symbol(operation.schema.name), operation.schema.full_name


def _is_sure_view(notes: Annotations, node: Node) -> bool:
    predicted = notes.predictions.get(node)
    return bool(predicted and predicted.viewed) and notes.layouts[node.output].strides is not None


def _is_sole_user(notes: Annotations, node: Node) -> bool:
    """Whether the memory behind a node's first input is new, and reaches nothing else."""
    while True:
        source = node.inputs[0]
        producer, users = source.node, [it for it, _ in source.uses if not notes.is_query(it)]
        if users == [node] and producer.has_attribute(RARELY_FALSE):
            return True  # both sides of a folded batch norm give a new tensor
        if users != [node] or producer not in notes.operations:
            return False
        if not notes.operations[producer].info.is_view:
            return notes.operations[producer].info.gives_new_tensors
        node = producer


class _KernelCall:
    def __init__(self, notes: Annotations, node: Node, operation: Operation) -> None:
        self._notes, self._node, self._kernel = notes, node, operation.kernel
        self._name = operation.schema.full_name
        self._examples: dict[Value, Any] = {}

    def template(self, dead: Value | None) -> Template | None:
        node, kernel, predicted = self._node, self._kernel, self._notes.predictions.get(self._node)
        if predicted is not None and (predicted.is_reshape or self._is_small_reshape(predicted)):
            return self._reshape(predicted.is_reshape)
        call = None
        # What a kernel refuses here it refuses again in the run, which says where.
        try:
            if (stage := self._prepare()) is not None:
                return self._staged(stage)
            if (
                kernel.shaped is not None
                and self._has_strides()
                and (examples := self._all_examples(node.inputs))
            ):
                call = kernel.shaped(*examples)
        except Exception:
            return None
        if call is not None:
            return self._direct(call, dead)
        if kernel.takes_out and dead is not None:
            arguments = f"{placeholders(len(node.inputs))}out={{{node.inputs.index(dead)}}}"
            return Template(f"{{h[0]}}({arguments})", (kernel.run,))
        return None

    def _is_small_reshape(self, predicted: Prediction) -> bool:
        """The kernel then leaves all to NumPy, whatever the strides."""
        is_reshape = predicted.is_checked and self._name in _RESHAPES
        return is_reshape and math.prod(self._notes.layouts[self._node.output].shape) < LARGE

    def _reshape(self, is_in_order: bool) -> Template:
        source = self._node.inputs[0]
        earlier = self._notes.predictions.get(source.node)
        if is_in_order and earlier and earlier.is_reshape and len(source.node.inputs) == 1:
            source = source.node.inputs[0]
        self._node.set_inputs([source])
        shape = self._notes.layouts[self._node.output].shape
        sizes = ", ".join(f"{{h[{at}]}}" for at in range(len(shape))) or "()"
        return Template(f"{{0}}.reshape({sizes})", shape)

    def _prepare(self) -> Function | None:
        prepare, varying = self._kernel.prepare, self._kernel.varying
        fixed = [value for at, value in enumerate(self._node.inputs) if at not in varying]
        if prepare is None or not all(map(is_constant, fixed)):
            return None
        constants = list(map(constant_value, fixed))
        if not all(map(_is_fixed, constants)):
            return None
        return self._notes.derive(f"{self._name} prepared", constants, lambda: prepare(*constants))

    def _staged(self, stage: Function) -> Template:
        operands = [self._node.inputs[at] for at in self._kernel.varying]
        if hasattr(stage, "shaped") and (examples := self._all_examples(operands)):
            stage = stage.shaped(*examples)
        self._node.set_inputs(operands)
        return call_of(stage, len(operands))

    def _has_strides(self) -> bool:
        """Whether examples have the strides that the contract of `Kernel.shaped` promises."""
        notes, first = self._notes, self._node.input(0)
        info = notes.operations[self._node].info
        is_own = info.gives_new_tensors or (info.writes and notes.is_new_tensor(first))
        if is_own and not isinstance(first.type, ListType):
            return True
        items = first.node.inputs if first.node.kind == "prim::ListConstruct" else ()
        layouts = map(notes.layouts.get, (first, *items))
        return all(it is None or it.strides is not None for it in layouts)

    def _all_examples(self, values: Iterable[Value]) -> list[Any] | None:
        examples = list(map(self._example, values))
        return None if any(example is UNKNOWN for example in examples) else examples

    def _example(self, value: Value) -> Any:
        if is_constant(value):
            return constant_value(value) if _is_fixed(constant_value(value)) else UNKNOWN
        if value.node.kind == "prim::ListConstruct" and value.use_count == 1:
            return self._all_examples(value.node.inputs) or UNKNOWN
        if value not in self._examples and value in self._notes.layouts:
            self._examples[value] = self._notes.layouts[value].blank()
        return self._examples.get(value, UNKNOWN)

    def _direct(self, call: Call, dead: Value | None) -> Template:
        positions = {id(example): at for at, example in enumerate(self._examples.values())}
        helpers: list[Any] = [call.function]

        def text_of(argument: Any) -> str:
            if id(argument) in positions:
                return f"{{{positions[id(argument)]}}}"
            if isinstance(argument, list | tuple) and any(id(it) in positions for it in argument):
                items = "".join(f"{text_of(item)}, " for item in argument)
                return f"[{items}]" if isinstance(argument, list) else f"({items})"
            helpers.append(argument)
            return f"{{h[{len(helpers) - 1}]}}"

        texts = list(map(text_of, call.arguments))
        if (
            call.takes_out
            and dead is not None
            and any(it is self._examples[dead] for it in call.arguments)
        ):
            texts.append(f"out={text_of(self._examples[dead])}")
        self._node.set_inputs(self._examples)
        return Template(f"{{h[0]}}({', '.join(texts)})", tuple(helpers))


def _is_fixed(constant: Any) -> bool:
    return all(map(is_frozen, arrays_in(constant)))
