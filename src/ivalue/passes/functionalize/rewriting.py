"""`functionalize`: build a graph again, with each tensor's current value in its place."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.linking import AUTOGRAD_CALLS, AUTOGRAD_MARKS
from ivalue.ir.nodes import Node, Value
from ivalue.ir.program import Program
from ivalue.ir.verifier import CASTS, refusal
from ivalue.operators.facts import Reads
from ivalue.operators.functional_forms import changes_layout, functional_forms
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.op_info import OpInfo, op_info
from ivalue.passes.alias_sets import may_hold
from ivalue.passes.dead_code import remove_dead_code
from ivalue.passes.functionalize.aliasing import Memory, Tensor, View
from ivalue.passes.functionalize.control_flow import BlockRewriter, Handle, origins_of
from ivalue.passes.functionalize.emitter import Emitter, known, tensor_type
from ivalue.passes.functionalize.views import (
    Sharing,
    by_positions,
    gives_contiguous,
    gives_strided,
    inverse_of,
    sharing_of,
)
from ivalue.passes.functionalize.writes import stored_values, training_batch_norm
from ivalue.passes.node_effects import (
    CALLS,
    declared_writes,
    has_effects,
    info_of,
    is_on_tensors,
    is_only_read,
)
from ivalue.types import model
from ivalue.types.model import ListType, TensorType
from ivalue.values.collector import collector_paused

_AUTOGRAD = (*AUTOGRAD_MARKS, *AUTOGRAD_CALLS, "prim::grad")
_TAKE_ITEMS = ("prim::ListUnpack", "aten::__getitem__")
_READ_NO_ELEMENT = ("aten::len", "aten::__is__", "aten::__isnot__")


@collector_paused()
def functionalize(program: Program, *, by_value: bool = False, contiguous: bool = False) -> None:
    """Make a flat program write to no tensor. Lists and dicts are still changed in place.

    What it wrote to its inputs becomes the outputs of `Program.updated`. The inputs are taken not
    to share memory. `by_value` is for a back end that gets contiguous copies of the arguments, so
    that their new contents are of no use. `contiguous` takes only the first of those as given.

    Raises GraphError, with the model's source lines, where a result would depend on aliasing that
    is not known. An operator without a record is taken at its schema's word, and stays.
    """
    if by_value and program.updated:  # it has been made functional before, for another back end
        outputs, end = list(program.graph.outputs), -len(program.state_inputs) or None
        del outputs[(end or 0) - len(program.updated) : end]
        program.graph.return_node.set_inputs(outputs)
        program.updated = ()
    nodes = list(program.graph.walk())
    if any(_written_tensors(node, info_of(node)) for node in nodes):
        _Rewriter(Emitter(), len(nodes)).rewrite(program, by_value, by_value or contiguous)


def _written_tensors(node: Node, info: OpInfo | None) -> list[int]:
    if info is None or node.kind in _AUTOGRAD or is_builtin(info.schema.full_name):
        return []
    places = declared_writes(info) + (
        info.statistics if info.statistics and has_effects(node) else ()
    )
    return [at for at in places if may_hold(node.input(at).type, model.TENSOR)]


def _is_made_contiguous(node: Node, inputs: list[Handle]) -> bool:
    """Whether a constant is contiguous, or all the tensors in a list are."""
    if node.kind == "prim::Constant":
        payload = constant_value(node.output)
        return isinstance(payload, np.ndarray) and payload.flags.c_contiguous
    is_list = node.kind == "prim::ListConstruct" and is_only_read(node.output)
    return is_list and all(it.is_contiguous for it in inputs if isinstance(it, Tensor))


class _Rewriter(BlockRewriter):
    def rewrite(self, program: Program, by_value: bool, contiguous: bool) -> None:
        source, graph = program.graph, self.out.graph
        inputs = [self.handle(it, graph.add_input(it.type, it.name)) for it in source.inputs]
        for handle in inputs:
            if isinstance(handle, Tensor):
                handle.is_contiguous = contiguous
        outputs = self.block(source, inputs)
        given, end = len(program.inputs), source.return_node
        written = [at for at, it in enumerate(inputs) if self._is_written(it, graph.inputs[at])]
        results = len(outputs) - len(program.state_inputs)
        written_state = [at - given for at in written if at >= given]
        self._require_apart(program, outputs[results:], written_state)
        updated = () if by_value else tuple(at for at in written if at < given)
        if any(isinstance(getattr(inputs[at], "elements", None), View) for at in updated):
            raise refusal("the model changes the shape of an argument in place")
        outputs[results:results] = [inputs[at] for at in updated]
        graph.return_node.set_inputs([self.read(handle, end) for handle in outputs])
        program.graph, program.updated = remove_dead_code(graph), updated

    def _is_written(self, handle: Handle, first: Value) -> bool:
        is_stale = isinstance(handle, Tensor) and handle.memory in self.tracker.stale
        return is_stale or self.read(handle, None) is not first

    def _require_apart(self, program: Program, state: list[Handle], written: list[int]) -> None:
        """The next call takes the pieces of state that it writes not to share memory."""
        for at in written:
            origins = origins_of([state[at]])
            is_weight = any(isinstance(it, Memory) and is_constant(it.site) for it in origins)
            if is_weight or origins & origins_of(state[:at] + state[at + 1 :]):
                name = program.state_leaves()[at][0]
                raise refusal(f"the model writes to {name}, which may share its memory")

    def simple_node(self, node: Node, inputs: list[Handle]) -> Sequence[Handle]:
        info, first = info_of(node), inputs[0] if inputs else None
        if node.kind in CALLS:
            raise refusal(f"cannot tell what {node.kind} writes to", node)
        if info is not None and (written := _written_tensors(node, info)):
            return self._write(node, info, inputs, written)
        if isinstance(first, Tensor) and (same := self._same_elements(node, info, first, inputs)):
            return same
        is_query = info is not None and info.reads is not Reads.DATA
        reader = None if is_query or node.kind in _READ_NO_ELEMENT else node
        copy = self.out.copy(node, [self.read(it, reader) for it in inputs])
        if node.kind in AUTOGRAD_MARKS:
            return inputs[: len(node.outputs)]
        if info is not None and is_on_tensors(info):
            return self._results(node, info, inputs, copy.outputs)
        stores = node.kind == "prim::SetAttr" or (info and info.has_record and info.writes)
        if stores and isinstance(first, Tensor):
            self.tracker.store(first, origins_of(inputs))
        is_new = node.kind == "aten::grad" or self._is_item_of_new_list(node)
        origins = set() if is_new else origins_of(inputs)
        results = [self.handle(*it, origins) for it in zip(node.outputs, copy.outputs, strict=True)]
        if results and isinstance(results[0], Tensor):
            results[0].is_contiguous = _is_made_contiguous(node, inputs)
        return results

    def _results(
        self, node: Node, info: OpInfo, inputs: list[Handle], values: Sequence[Value]
    ) -> list[Handle]:
        operands = [it for it in inputs if isinstance(it, Tensor)]
        is_new = sharing_of(node, info, inputs[0] if inputs else None) is Sharing.NEW
        origins = set() if is_new else origins_of(inputs[at] for at in info.aliases)
        are_contiguous = all(it.is_contiguous for it in operands)
        results = [self.handle(*it, origins) for it in zip(node.outputs, values, strict=True)]
        for site, result in zip(node.outputs, results, strict=True):
            if isinstance(result, Tensor) and isinstance(site.type, TensorType):
                shape = tensor_type(site).shape
                is_flat = is_new and shape is not None and len(shape) < 2
                result.is_contiguous = is_flat or gives_contiguous(node, info, are_contiguous)
        return results

    def _is_item_of_new_list(self, node: Node) -> bool:
        """Whether a node takes tensors that nothing else reaches from a list of new ones."""
        if node.kind not in _TAKE_ITEMS:
            return False
        listed = node.input(0)
        info, users = info_of(listed.node), [user for user, _ in listed.uses]
        if not (listed.node.kind == "aten::grad" or (info and info.gives_new_tensors)):
            return False
        if any(it.kind not in _TAKE_ITEMS or it.block is not listed.node.block for it in users):
            return False
        places = [known(it.inputs[-1]) for it in users]
        is_each_once = all(type(it) is int and it >= 0 for it in places)
        return len(users) == 1 or (is_each_once and len(set(places)) == len(places))

    def _same_elements(
        self, node: Node, info: OpInfo | None, first: Tensor, inputs: list[Handle]
    ) -> Sequence[Handle]:
        """Return the results of a node if they are sure to show elements of its first input."""
        out, tracker = self.out, self.tracker
        if node.kind in CASTS or node.kind == "aten::_unwrap_optional":
            if not isinstance(node.output.type, TensorType):
                return ()
            view = View(first.elements, lambda it: out.copy(node, [it]).output, lambda _, it: it)
            return [tracker.view(view, view.take(self.read(first, None)), first.is_contiguous)]
        pieces = first.elements
        if node.kind in _TAKE_ITEMS and isinstance(pieces, View) and pieces.put is None:
            index = [self.read(it, node) for it in inputs[1:]]
            copy = out.copy(node, [self.read(first, None), *index])
            return [
                tracker.view(self._piece(pieces, index[0] if index else at), value)
                for at, value in enumerate(copy.outputs)
            ]
        if info is None or not is_on_tensors(info):
            return ()
        sharing = sharing_of(node, info, first)
        if sharing is Sharing.SAME:
            return [first]
        if sharing is not Sharing.VIEW:
            return ()
        may_change = isinstance(node.output.type, ListType) and not is_only_read(node.output)
        return () if may_change else [self._view(node, info, first, inputs)]

    def _piece(self, pieces: View, index: Value | int) -> View:
        def take(base: Value) -> Value:
            return self.out.call("__getitem__", pieces.take(base), index)

        return View(pieces.base, take, by_positions(self.out, take))

    def _view(self, node: Node, info: OpInfo, base: Tensor, inputs: list[Handle]) -> Tensor:
        out, schema, reader = self.out, info.schema, None if info.is_static else node
        options = [self.read(it, reader) for it in inputs[1:]]
        for at, source in enumerate(node.inputs[1:]):
            if isinstance(source.type, ListType) and not is_only_read(source):
                options[at] = out.call("list", options[at])  # the view may be taken again later

        def take(value: Value) -> Value:
            types = [node.output.type]
            return out.add(schema.name, [value, *options], types, schema.full_name).output

        is_list = isinstance(node.output.type, ListType)
        view = View(
            base.elements, take, None if is_list else inverse_of(out, node, info, options, take)
        )
        is_contiguous = not is_list and gives_contiguous(node, info, base.is_contiguous)
        result = self.tracker.view(view, take(self.read(base, None)), is_contiguous)
        result.is_strided = gives_strided(node, info, base.is_contiguous)
        return result

    def _write(
        self, node: Node, info: OpInfo, inputs: list[Handle], written: list[int]
    ) -> Sequence[Handle]:
        out, tracker, schema = self.out, self.tracker, info.schema
        targets = [it for it in map(inputs.__getitem__, written) if isinstance(it, Tensor)]
        forms = [op_info(form) for form in functional_forms(schema)]
        if changes_layout(schema) and forms and forms[0].is_view and not forms[0].reads_storage:
            tracker.change_layout(targets[0], self._view(node, forms[0], targets[0], inputs), node)
            return targets
        if changes_layout(schema) or not info.has_record:
            raise refusal(f"cannot follow what {schema.full_name} does to a tensor", node)
        values = [self.read(it, node) for it in inputs]
        if info.statistics:
            result, stored = training_batch_norm(out, node, info, values)
            results = self._results(node, info, inputs, [result])
        else:
            stored = stored_values(out, node, info, values)
            results = list(targets[: len(node.outputs)])
        for at, target, value in zip(written, targets, stored, strict=True):
            if schema.arguments[at].is_keyword_only or info.resizes:
                self._require_room(node, info, target, at)
            tracker.write(target, value, node)
        return results

    def _require_room(self, node: Node, info: OpInfo, target: Tensor, at: int) -> None:
        """An `out` of another shape is resized, after which its views show other elements."""
        type = tensor_type(node.input(at))
        is_kept = type.shape is not None and [it.type for it in node.outputs] == [type]
        if info.resizes or not is_kept:
            if target.memory.has_views:
                raise refusal(f"{info.schema.full_name} may resize a tensor that has views", node)
            target.is_contiguous = False
        target.is_strided = False
