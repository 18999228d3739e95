"""Go back through built nodes, and add those that carry gradients from results to arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from ivalue.errors import MissingOperatorError
from ivalue.ir.locations import located
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.verifier import refusal
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.schema_table import tags_of
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.control_flow import loop, merged
from ivalue.passes.builder.graph_builder import Builder, Step
from ivalue.passes.builder.handles import Handle, Tensor, Unknown, emit, leaves
from ivalue.passes.decompose.operands import cast, is_complex, zeros_like
from ivalue.passes.decompose.rewriting import Decomposer
from ivalue.passes.differentiate.cotangents import (
    Condition,
    Cotangent,
    Gradient,
    Part,
    Update,
    any_of,
)
from ivalue.passes.differentiate.dependence import Dependence, may_have_gradient
from ivalue.passes.differentiate.scopes import enclosing, without_symbols
from ivalue.passes.differentiate.table import find_derivative, users_derivative
from ivalue.types import model
from ivalue.types.model import ListType, TensorType
from ivalue.types.relations import erase
from ivalue.types.sizes import Size, UndecidedError


def no_derivative(schema: Schema, node: Node) -> MissingOperatorError:
    problem = f"{schema.full_name} has no derivative; supply it with @ivalue.derivative"
    return MissingOperatorError(located(problem, node.location))


def checked_like(builder: Builder, result: Unknown, like: Tensor) -> Tensor:
    """Give a result of which nothing is known the type of `like`, which each run checks."""
    check = builder.schema_of("_assert_tensor_metadata.")
    builder.add(check, [result, like.shape, None, like.dtype.code, None, None])
    found: Tensor = builder.result(result.value, TensorType(like.dtype, like.sizes))
    return found


class ModelLoopBody(partial[Sequence[Handle]]):
    """Marks the body of a loop that the model has, and that is not the inside of an operator.

    Only there can the number of turns decide whether a gradient exists.
    """


class Sweep:
    """Only `active` values get gradients, which with `is_final` are not differentiated again."""

    def __init__(self, builder: Decomposer, active: set[Value], is_final: bool) -> None:
        self._builder, self._active, self._is_final = builder, active, is_final
        self.cotangents: dict[Value, Cotangent] = {}

    def add(
        self,
        x: Tensor,
        term: Tensor | Part | Update,
        exists: Condition = True,
        *,
        else_zeros: bool = False,
    ) -> None:
        if x.value in self._active and exists is not False:
            cotangent = self.cotangents.setdefault(x.value, Cotangent(x))
            cotangent.add(term, exists, else_zeros=else_zeros)

    def seed(self, value: Value, gradient: Gradient | None, node: Node) -> None:
        """Add the gradient of what a branch or loop passes on."""
        if gradient is not None and value in self._active:
            x = self._tensor(value, node)
            self.add(x, gradient.tensor.reshape(x.shape), gradient.exists)

    def total(self, value: Value) -> Gradient | None:
        return self.cotangents[value].total() if value in self.cotangents else None

    def _tensor(self, value: Value, node: Node) -> Tensor:
        if value not in self._builder.tensors:
            raise refusal(f"cannot follow a gradient through a value of type {value.type}", node)
        return self._builder.tensors[value]

    def run(self, nodes: Iterable[Node]) -> None:
        """Visit nodes, of which the last made comes first."""
        builder = self._builder
        outer = builder.location
        for node in nodes:
            if self.cotangents.keys().isdisjoint(node.outputs):
                continue
            builder.location = node.location
            if node.kind == "prim::If":
                self._branch(node)
            elif node.kind == "prim::Loop":
                self._loop(node)
            elif not self._active.isdisjoint(node.inputs):
                self._operator(node)
        builder.location = outer

    def _operator(self, node: Node) -> None:
        step = self._builder.steps.get(node)
        derivative = step and find_derivative(step.schema)
        if step is None or derivative is None:
            raise self._without_rule(node)
        is_users = users_derivative(step.schema) is not None
        if is_users and any(
            isinstance(it, Tensor) and is_complex(it)
            for it in leaves([step.arguments, step.results])
        ):
            raise refusal(f"cannot differentiate {step.schema.name} on complex numbers", node)
        gradients, exists = self._of_results(step.results, with_zeros=is_users)
        given = (
            (gradients[0], step.results[0]) if len(gradients) == 1 else (gradients, step.results)
        )
        try:
            for argument, term in zip(
                step.arguments, derivative.rule(*given, *step.arguments), strict=False
            ):
                wanted = [it for it in leaves(argument) if isinstance(it, Tensor | Unknown)]
                if term is None or self._active.isdisjoint(it.value for it in wanted):
                    continue
                terms = term() if callable(term) else term
                for it, own in zip(
                    wanted, terms if isinstance(terms, list) else [terms], strict=True
                ):
                    if it.value in self._active:
                        x = self._tensor(it.value, node)
                        self.add(x, self._fitted(own, x, derivative.broadcasts), exists)
        except UndecidedError as error:
            raise refusal(
                f"the derivative of {step.schema.full_name} needs {error}", node
            ) from None

    def _without_rule(self, node: Node) -> Exception:
        made = node.input(0).node if node.kind == "prim::ListUnpack" else node
        step = self._builder.steps.get(made)
        if step is None or is_builtin(step.schema.full_name):
            return refusal(f"cannot follow a gradient through {node.kind}", node)
        if reason := self._builder.reason_for(made):
            return refusal(f"cannot differentiate {step.schema.full_name}: {reason}", node)
        return no_derivative(step.schema, node)

    def _total_or_zeros(self, x: Tensor) -> Gradient:
        return self.total(x.value) or Gradient(zeros_like(x), False)

    def _of_results(
        self, results: Sequence[Handle], with_zeros: bool
    ) -> tuple[list[Tensor | None], Condition]:
        """Return the gradient of each result of one operator, and whether any of them exists."""
        get = self._total_or_zeros if with_zeros else lambda x: self.total(x.value)
        found = [
            get(it) if isinstance(it, Tensor) and may_have_gradient(it.value.type) else None
            for it in results
        ]
        exists = any_of(it.exists for it in found if it is not None)
        return [
            it and (it.tensor if it.exists is exists else it.or_zeros()) for it in found
        ], exists

    def _fitted(self, term: Handle, x: Tensor, broadcasts: bool) -> Tensor | Part | Update:
        if isinstance(term, Part | Update):
            return term
        if isinstance(term, Unknown):
            return checked_like(self._builder, term, x)
        term = cast(term, x.dtype)
        if not broadcasts:
            return term.reshape(x.shape)  # type: ignore[no-any-return]
        if term.rank < x.rank:
            term = term[(None,) * (x.rank - term.rank)]
        padded = [*[1] * (term.rank - x.rank), *x.shape]
        term = term.expand(
            [mine if size == 1 else size for size, mine in zip(term.shape, padded, strict=True)]
        )
        stretched = [dim for dim, size in enumerate(padded) if size == 1]
        term = term.sum(stretched, True) if stretched else term
        if term.shape != padded:  # only a run knows whether these sizes were stretched
            term = emit("sum_to_size.", term, padded)
        return term.reshape(x.shape)  # type: ignore[no-any-return]

    def _branch(self, node: Node) -> None:
        builder = self._builder
        gradients = list(map(self.total, node.outputs))
        back = builder.append(Node("prim::If", node.inputs))
        sides: list[dict[Value, Gradient]] = []
        for block in node.blocks:
            with builder.inside(back.add_block(), like=block):
                inner = Sweep(builder, self._active, self._is_final)
                for value, gradient in zip(block.outputs, gradients, strict=False):
                    inner.seed(value, gradient, node)
                inner.run(block.nodes(reverse=True))
                outer = [it for it in inner.cotangents if not _is_inside(it, block)]
                sides.append({it: inner.cotangents[it].total() for it in outer})
        reached = [builder.tensors[value] for value in {**sides[0], **sides[1]}]
        for block, side in zip(back.blocks, sides, strict=True):
            with builder.inside(block):
                absent = (x for x in reached if x.value not in side)
                side |= {x.value: Gradient(zeros_like(x), False) for x in absent}
        pairs = [[side[x.value] for side in sides] for x in reached]
        results = [merged(builder, back, [*first], [*second], None) for first, second in pairs]
        for x, pair, (result, exists) in zip(reached, pairs, results, strict=True):
            is_exact = all(isinstance(it.exists, bool) for it in pair)
            self.add(x, result.reshape(x.shape), exists, else_zeros=is_exact)

    def _loop(self, node: Node) -> None:
        """Go back through the turns, computing each again from the values that it began with."""
        builder, (block,) = self._builder, node.blocks
        for inner in block.walk():
            if _is_random(builder.steps.get(inner)):
                raise refusal("cannot differentiate a loop that draws random numbers", inner)
        first, body = builder.loops[node]
        places = [at for at in range(len(first)) if block.inputs[at + 1] in self._active]
        outputs = [self._tensor(node.outputs[at], node) for at in places]
        if is_model_loop := isinstance(body, ModelLoopBody):
            ends = list(map(self._total_or_zeros, outputs))
        else:
            tensors, exists = self._of_results(outputs, with_zeros=True)
            ends = [Gradient(it) for it in tensors if it is not None]
        turns = self._count_turns(node)
        saved = self._save_turns(node, len(first)) if self._is_final else None
        active, captured, found = self._active, list[Tensor](), dict[Tensor, None]()
        certain = {at for at, it in enumerate(ends) if it.exists is True}
        """Which gradients of the carried values exist in every turn."""

        def turn_back(index: Size, *carried: Handle) -> Sequence[Handle]:
            turn = turns - 1 - index
            if saved is None:  # lists have no derivatives, so start from the beginning
                state = loop(turn, True, first, lambda *it: [True, *body(*it)[1:]])
            else:
                state = [
                    self._saved_item(*it, turn) for it in zip(saved, block.inputs[1:], strict=False)
                ]
            before = set(builder.block.nodes())
            with builder.unshared():
                results = body(turn, *state)[1:]
            nodes = [it for it in builder.block.nodes(reverse=True) if it not in before]
            starts = [state[at] for at in places]
            outer = {it for it in active if not _is_inside(it, builder.block)}
            reach = Dependence(builder.block).after([*(it.value for it in starts), *outer])
            inner, given = Sweep(builder, reach, self._is_final), _paired(carried, certain)
            for at, gradient in zip(places, given, strict=False):
                inner.seed(results[at].value, gradient, node)
            inner.run(nodes)
            found.update((it.tensor, None) for key, it in inner.cotangents.items() if key in outer)
            passed = list(map(inner._total_or_zeros, starts))
            if is_model_loop:
                certain.intersection_update(at for at, it in enumerate(passed) if it.exists is True)
            for x, (total, has_terms) in zip(captured, given[len(places) :], strict=True):
                term = inner._total_or_zeros(x)
                passed.append(Gradient(total + term.or_zeros(), any_of([has_terms, term.exists])))
            return [True, *leaves(passed)]

        while True:  # an attempt shows which values from outside the body reads, and what exists
            assumed, sums = len(certain), [Gradient(zeros_like(x), False) for x in captured]
            step = ModelLoopBody(turn_back) if is_model_loop else turn_back
            results = loop(turns, True, [*leaves([ends, sums])], step)
            if (len(found), len(certain)) == (len(captured), assumed):
                break
            next(builder.block.nodes(reverse=True)).destroy()
            captured[:] = found
        values = [*(node.input(at + 2) for at in places), *(it.value for it in captured)]
        for value, result in zip(values, _paired(results, certain), strict=True):
            self.seed(value, result if is_model_loop else Gradient(result.tensor, exists), node)

    def _count_turns(self, node: Node) -> Size:
        builder, (block,) = self._builder, node.blocks
        node.add_input(builder.constant(0))
        block.add_input(model.INT)
        with builder.inside(block):
            turn = builder.result(block.inputs[0], model.INT)
            block.add_output(builder.value_of(turn + 1))
        turns: Size = builder.result(node.add_output(model.INT), model.INT)
        return turns

    def _save_turns(self, node: Node, count: int) -> list[Value]:
        """Make a loop note, in one list each, the values that it carries into every turn."""
        (block,), lists = node.blocks, []
        for value in block.inputs[1 : count + 1]:
            if value.type.parts:
                raise refusal(f"cannot differentiate a loop that passes on a {value.type}", node)
            type = ListType(without_symbols(value.type))
            made = Node("prim::ListConstruct", (), [type], location=node.location)
            lists.append(made.insert_before(node).output)
            arguments, name = [lists[-1], value], "aten::append"
            block.prepend(
                Node(name, arguments, [type], overload=f"{name}.t", location=node.location)
            )
        return lists

    def _saved_item(self, items: Value, like: Value, turn: Size) -> Handle:
        builder, name = self._builder, "aten::__getitem__"
        inputs = [items, builder.value_of(turn)]
        node = builder.append(Node(name, inputs, [erase(like.type)], overload=f"{name}.t"))
        return builder.result(node.output, like.type)


def _is_inside(value: Value, block: Block) -> bool:
    return block in enclosing(value.node.block)


def _paired(carried: Sequence[Handle], certain: set[int]) -> list[Gradient]:
    """Return the gradients that a loop carries as a tensor and a bool each."""
    pairs = enumerate(zip(carried[::2], carried[1::2], strict=True))
    return [Gradient(tensor, at in certain or exists) for at, (tensor, exists) in pairs]


def _is_random(step: Step | None) -> bool:
    return step is not None and "nondeterministic_seeded" in tags_of(step.schema.full_name)
