"""`differentiate`: build a graph again, following what torch's autograd would record in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from ivalue.ir.graph import Graph
from ivalue.ir.linking import AUTOGRAD_CALLS, AUTOGRAD_MARKS
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.program import Program
from ivalue.ir.verifier import refusal
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.control_flow import loop
from ivalue.passes.builder.handles import Handle, Tensor, Unknown, leaves
from ivalue.passes.decompose.operands import cast, full, is_complex, require_sizes, zeros_like
from ivalue.passes.decompose.rewriting import Decomposer
from ivalue.passes.differentiate import table
from ivalue.passes.differentiate.cotangents import Condition, Cotangent, Gradient
from ivalue.passes.differentiate.dependence import (
    READING_ONLY_TYPES,
    Dependence,
    may_have_gradient,
)
from ivalue.passes.differentiate.no_ops import returns_its_argument
from ivalue.passes.differentiate.reverse import ModelLoopBody, Sweep, checked_like, no_derivative
from ivalue.passes.differentiate.scopes import enclosing, pass_out_of_branches
from ivalue.passes.differentiate.targets import (
    follows_from_constants,
    has_other_names,
    listed,
    targets_in,
)
from ivalue.passes.node_effects import info_of
from ivalue.passes.rows_last import with_rows_last
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types.model import TensorType
from ivalue.values.collector import collector_paused

FAILED = "the call does not run as the program's examples did, at assumption "
SITE = "gradient_site"
"""The attribute of a node whose gradients have been taken to exist: the number of its first one.

That the gradient numbered n exists is the assumption numbered -n.
"""
ABSENT = "absent_gradients"
"""The attribute with the positions of those that have been taken not to exist."""
_UNUSED = (
    "The differentiated Tensor at index {} appears to not have been used in the graph. "
    "Set allow_unused=True if this is the desired behavior."
)


@collector_paused()
def differentiate(program: Program) -> set[tuple[int, int]]:
    """Make a flat, functional program compute its gradients with ordinary operators.

    Returns the `SITE` and position of each gradient that was taken to exist and does not.
    Raises MissingOperatorError where a gradient meets an operator that has no derivative, and
    GraphError where it cannot be followed.
    """
    differentiation = _Differentiation(program.graph)
    program.graph = with_rows_last(differentiation.run().graph, differentiation.steps)
    return differentiation.unused


class _Differentiation(Decomposer):
    """Autograd goes by the identity of tensors, so each target gets a node that nothing shares."""

    def __init__(self, source: Graph) -> None:
        table.load_rules()
        for node in source.walk():
            if node.outputs and (node.kind in AUTOGRAD_MARKS or returns_its_argument(node)):
                node.output.replace_all_uses_with(node.input(0))
        super().__init__(source, table.DERIVATIVES)
        self.unused: set[tuple[int, int]] = set()
        self._calls = [node for node in source.walk() if node.kind in AUTOGRAD_CALLS]
        self._marked = {it.input(0) for it in source.find_all("aten::requires_grad_")}
        self._targets = dict.fromkeys(targets_in(source))
        flow, ends = Dependence(source), [node.input(0) for node in self._calls]
        self._on_path = flow.after(self._targets) & flow.before(ends)
        self._leaves: dict[Value, Handle] = {}
        """By the source's value, the handle from which on it requires a gradient."""
        self._stored: dict[Value, tuple[Block, Gradient]] = {}
        """What `backward` has left in `.grad`."""
        self._is_enabled = True

    def is_kept(self, schema: Schema) -> bool:
        return table.find_derivative(schema) is not None

    def bind(self, values: Sequence[Value], handles: Sequence[Handle]) -> None:
        super().bind(values, handles)
        for value in values:
            if value in self._targets and isinstance(handle := self.handles[value], Tensor):
                self.handles[value] = self.distinct("alias", handle)
                if value not in self._marked:  # the caller or the weights have seen to it
                    self._leaves[value] = self.handles[value]

    def node(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        match node.kind:
            case "aten::grad" | "aten::backward":
                return self._gradients(node, inputs)
            case "prim::grad":
                return [self._stored_gradient(node)]
            case kind if kind in AUTOGRAD_MARKS:
                self._mark(node, *inputs)
                return inputs[: len(node.outputs)]
            case "prim::requires_grad":
                return [self._is_recorded(inputs[0])]
            case "aten::is_grad_enabled":
                return [self._is_enabled]
            case "aten::set_grad_enabled":
                if not isinstance(inputs[0], bool):
                    raise refusal("whether gradients are on is not known before the run", node)
                self._is_enabled = inputs[0]
                return []
            case "prim::If" if isinstance(inputs[0], Unknown):
                mode = self._is_enabled
                results = super().node(node, inputs)
                if self._is_enabled is not mode:
                    raise refusal("whether gradients are on is not known before the run", node)
                return results
        results = self._whole_if_off_path(node, inputs) or super().node(node, inputs)
        if self._is_enabled or node.blocks or info_of(node) is None:
            return results
        return [_detached(it, inputs) for it in results]

    def _whole_if_off_path(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        """An operator's own kernel is quicker than its decomposition."""
        info, types = info_of(node), [value.type for value in node.outputs]
        if info is None or not info.gives_new_tensors or not self._on_path.isdisjoint(node.outputs):
            return []
        is_typed = all(isinstance(it, TensorType) and it.dtype and it.shape for it in types)
        reads_tensors = any(isinstance(it, Tensor) for it in leaves(inputs))
        is_simple = info.is_pointwise or node.kind in READING_ONLY_TYPES
        if not (types and is_typed) or is_simple or (info.cost and not reads_tensors):
            return []
        return self.add(info.schema, inputs, types) if find_kernel(info.schema.full_name) else []

    def users_operator(self, node: Node, schema: Schema, inputs: list[Handle]) -> list[Handle]:
        if not self._on_path.isdisjoint(node.outputs) and not table.users_derivative(schema):
            raise no_derivative(schema, node)
        return self._typed(
            schema, inputs, self.add(schema, inputs, [it.type for it in node.outputs])
        )

    def emit(self, schema: Schema, arguments: list[Handle]) -> list[Handle]:
        return self._typed(schema, arguments, super().emit(schema, arguments))

    def _typed(
        self, schema: Schema, arguments: list[Handle], results: list[Handle]
    ) -> list[Handle]:
        """Give the results of a user's operator the types that its derivative declares."""
        derivative = table.users_derivative(schema)
        if derivative is None or not any(isinstance(it, Unknown) for it in results):
            return results
        first = next((it for it in leaves(arguments) if isinstance(it, Tensor)), None)
        likes = derivative.result(*arguments) if derivative.result else [first] * len(results)
        step = self.steps[next(it for it in results if isinstance(it, Unknown)).value.node]
        step.results[:] = [
            checked_like(self, it, like)
            if isinstance(it, Unknown) and isinstance(like, Tensor)
            else it
            for it, like in zip(results, leaves(likes), strict=True)
        ]
        return list(step.results)

    def loop(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        (block,), (count, condition, *carried), mode = node.blocks, inputs, self._is_enabled
        if condition is False or (isinstance(count, int) and count <= 0):
            return carried
        # The way back builds the body again, by when these may have been marked anew.
        marked = {
            it: self.handles[it] for it in (*self._marked, *self._targets) if it in self.handles
        }

        def body(*arguments: Handle) -> list[Handle]:
            outer = self._is_enabled, {it: self.handles[it] for it in marked}
            self._is_enabled = mode
            self.handles.update(marked)
            results = self.translate(block, arguments)
            self._is_enabled = outer[0]
            self.handles.update(outer[1])
            return results

        types = [value.type for value in node.outputs]
        return loop(count, condition, carried, ModelLoopBody(body), types)

    def _mark(self, node: Node, x: Handle, requires: Handle = False) -> None:
        value = node.input(0)
        if not isinstance(x, Tensor) or node.kind == "aten::retain_grad":
            return
        is_own = x.value.node.block is self.block or x.constant is not None
        if not requires:
            if not is_own and self._is_recorded(x):
                raise refusal("a tensor is detached in place on some paths only", node)
            self.handles[value] = self.distinct("detach", x) if is_own else x
        elif not self._is_recorded(x):
            # What was computed from it before now has not been recorded.
            self._leaves[value] = self.handles[value] = self.distinct("alias", x) if is_own else x

    def _is_recorded(self, x: Handle) -> bool:
        starts = {it.value for it in self._leaves.values()}
        if not starts or not isinstance(x, Tensor | Unknown):
            return False
        return not starts.isdisjoint(Dependence(self.graph).before([x.value]))

    def _gradients(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        is_grad = node.kind == "aten::grad"
        outputs, seeds, creates_graph = inputs[0], inputs[1 + is_grad], inputs[3 + is_grad]
        if not isinstance(outputs, list):
            outputs, seeds = [outputs], [seeds]
        wanted = listed(node.input(1), node) if is_grad else self._read_later()
        handles = [self.handles[value] for value in wanted]
        if not all(isinstance(it, Tensor) for it in [*outputs, *handles]):
            raise refusal("the dtypes and ranks of the tensors are not known before the run", node)
        for value in wanted:
            self._check_target(node, value)
        found = self._swept(node, outputs, seeds or [None] * len(outputs), handles)
        if creates_graph is False:
            found = [it and Gradient(it.tensor.detach(), it.exists) for it in found]
        if not is_grad:
            for value, gradient in zip(wanted, found, strict=True):
                self._store(value, gradient)
            return []
        for at, gradient in enumerate(found):
            if not inputs[5]:
                self._require(gradient is not None and gradient.exists, _UNUSED.format(at))
            else:
                self._check_assumption(node, at, gradient)
        is_strict = node.has_attribute(SITE) or not inputs[5]
        absent = [zeros_like(x) if is_strict else None for x in handles]
        return [[it.tensor if it else other for it, other in zip(found, absent, strict=True)]]

    def _require(self, holds: Condition, message: str) -> None:
        if holds is not True:
            self.call("_assert_scalar.", [holds, message], {})

    def _check_assumption(self, node: Node, at: int, gradient: Gradient | None) -> None:
        """Have each run check that a gradient exists, or does not, as the program takes it to."""
        site = node.attribute(SITE) if node.has_attribute(SITE) else 0
        if gradient is None:
            self.unused |= {(site, at)} if node.has_attribute(SITE) else set()
            return
        holds = gradient.exists
        if node.has_attribute(ABSENT) and at in node.attribute(ABSENT):
            holds = self.call("__not__.", [holds], {})
        self._require(holds, f"{FAILED}{-site - at}: a gradient exists for some inputs only")

    def _swept(
        self, node: Node, outputs: list[Tensor], seeds: list[Handle], targets: list[Tensor]
    ) -> list[Gradient | None]:
        starts = [it.value for it in targets]
        # What an open loop carries may come to depend on a target that was made before it.
        shared = (
            set.intersection(*({*enclosing(it.node.block)} for it in starts)) if starts else set()
        )
        carried = [
            it for block in enclosing(self.block) if block not in shared for it in block.inputs
        ]
        active = Dependence(self.graph).after([*starts, *(carried if starts else ())])
        sweep = Sweep(self, active, node is self._calls[-1] and self.block is self.graph)
        for output, seed in zip(outputs, seeds, strict=True):
            if seed is None:
                message = "grad can be implicitly created only for scalar outputs"
                require_sizes("eq", output.element_count, 1, message)
                seed = full(output.shape, 1, output.dtype)
            elif not isinstance(seed, Tensor):
                raise refusal("the gradients of the outputs are not known before the run", node)
            elif seed.shape != output.shape:
                self.call("_assert_tensor_metadata.", [seed, output.shape], {})
            sweep.add(output, _conjugate(cast(seed, output.dtype)).reshape(output.shape))
        sweep.run(list(self._earlier_nodes()))
        wanted = {it.value for it in targets}
        for value in sweep.cotangents.keys() - wanted:
            block = value.node.block
            if block is not None and block.owner is not None and value.node is block.param_node:
                raise refusal("cannot follow a gradient into the earlier turns of a loop", node)
        totals = [sweep.total(it.value) for it in targets]
        found = [it and Gradient(_conjugate(it.tensor), it.exists) for it in totals]
        pass_out_of_branches(self)
        return found

    def _earlier_nodes(self) -> Iterator[Node]:
        blocks = enclosing(self.block)
        still_open = {block.owner for block in blocks}
        return (it for block in blocks for it in block.nodes(reverse=True) if it not in still_open)

    def _check_target(self, node: Node, value: Value) -> None:
        target = self.handles[value]
        if not may_have_gradient(target.value.type):
            raise refusal(f"a tensor of dtype {target.dtype} has no gradient", node)
        if follows_from_constants(value, self._marked):  # what was computed from it has been folded
            raise refusal(
                "what follows from weights and constants alone has no gradient here", node
            )
        made = target.value.node
        is_marked = value in self._marked and self._leaves.get(value) is target
        if made.kind == "aten::alias" and not is_marked and has_other_names(made.input(0)):
            raise refusal("cannot tell which tensor a gradient is asked for", node)

    def _read_later(self) -> list[Value]:
        """Return the tensors so far whose `.grad` is read."""
        read = dict.fromkeys(node.input(0) for node in self.source.find_all("prim::grad"))
        return [
            it
            for it in read
            if it in self.handles and self._is_visible(self.handles[it].value.node.block)
        ]

    def _is_visible(self, block: Block | None) -> bool:
        return block in enclosing(self.block)

    def _store(self, value: Value, gradient: Gradient | None) -> None:
        if gradient is not None:
            block, earlier = self._stored.get(value, (self.handles[value].value.node.block, None))
            if earlier is not None and earlier.tensor.value.node.block is not None:
                both = Cotangent(self.handles[value])
                for term in earlier, gradient:
                    both.add(*term)
                gradient = both.total()
            # A block that does not enclose the reader makes `_stored_gradient` refuse.
            self._stored[value] = self.block if block is self.block else Graph(), gradient

    def _stored_gradient(self, node: Node) -> Handle:
        block, gradient = self._stored.get(node.input(0), (self.block, None))
        if not self._is_visible(block):
            raise refusal("whether `backward` has run is not known before the run", node)
        self._check_assumption(node, 0, gradient)
        if gradient is not None:
            return gradient.tensor
        is_strict = node.has_attribute(SITE)
        return zeros_like(self.handles[node.input(0)]) if is_strict else self.known(UNDEFINED)

    def distinct(self, name: str, x: Tensor) -> Tensor:
        schema = self.schema_of(f"{name}.")
        result: Tensor = self.add(schema, [x], is_distinct=True)[0]
        return result


def _conjugate(gradient: Tensor) -> Tensor:
    """A sweep carries the conjugates of torch's gradients, so real rules fit complex tensors."""
    return gradient.conj() if is_complex(gradient) else gradient


def _detached(result: Handle, inputs: list[Handle]) -> Handle:
    if isinstance(result, list):
        return list(map(partial(_detached, inputs=inputs), result))
    is_recorded = isinstance(result, Tensor) and may_have_gradient(result.value.type)
    return result.detach() if is_recorded and result.constant is None else result
