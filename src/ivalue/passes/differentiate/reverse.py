"""Go back through built nodes, and add those that carry gradients from results to arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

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
from ivalue.passes.differentiate.cotangents import Cotangent, Part, Update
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


class Sweep:
    """Only `active` values get gradients, which with `is_final` are not differentiated again."""

    def __init__(self, builder: Decomposer, active: set[Value], is_final: bool) -> None:
        self._builder, self._active, self._is_final = builder, active, is_final
        self.cotangents: dict[Value, Cotangent] = {}

    def add(self, x: Tensor, term: Tensor | Part | Update) -> None:
        if x.value in self._active:
            self.cotangents.setdefault(x.value, Cotangent(x)).add(term)

    def seed(self, value: Value, gradient: Tensor | None, node: Node) -> None:
        """Add the gradient of what a branch or loop passes on."""
        if gradient is not None and value in self._active:
            x = self._tensor(value, node)
            self.add(x, gradient.reshape(x.shape))

    def total(self, value: Value) -> Tensor | None:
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
        if not _is_analytic(step) and any(
            isinstance(it, Tensor) and is_complex(it)
            for it in leaves([step.arguments, step.results])
        ):
            raise refusal(f"cannot differentiate {step.schema.name} on complex numbers", node)
        gradients = [self._total_or_zeros(it) for it in step.results]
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
                        self.add(x, self._fitted(own, x, derivative.broadcasts))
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

    def _total_or_zeros(self, result: Handle) -> Tensor | None:
        if not isinstance(result, Tensor) or not may_have_gradient(result.value.type):
            return None
        total = self.total(result.value)
        return zeros_like(result) if total is None else total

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
        sides: list[dict[Value, Tensor]] = []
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
                side |= {x.value: zeros_like(x) for x in reached if x.value not in side}
        results = [
            merged(builder, back, sides[0][x.value], sides[1][x.value], None) for x in reached
        ]
        for x, result in zip(reached, results, strict=True):
            self.add(x, result.reshape(x.shape))

    def _loop(self, node: Node) -> None:
        """Go back through the turns, computing each again from the values that it began with."""
        builder, (block,) = self._builder, node.blocks
        for inner in block.walk():
            if _is_random(builder.steps.get(inner)):
                raise refusal("cannot differentiate a loop that draws random numbers", inner)
        first, body = builder.loops[node]
        count = len(first)
        places = [at for at in range(count) if block.inputs[at + 1] in self._active]
        ends = [self._total_or_zeros(self._tensor(node.outputs[at], node)) for at in places]
        turns = self._count_turns(node)
        saved = self._save_turns(node, count) if self._is_final else None
        active, is_final, captured = self._active, self._is_final, list[Tensor]()
        found: dict[Tensor, None] = {}

        def turn_back(index: Size, *carried: Tensor) -> Sequence[Handle]:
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
            inner = Sweep(builder, reach, is_final)
            for at, gradient in zip(places, carried, strict=False):
                inner.seed(results[at].value, gradient, node)
            inner.run(nodes)
            found.update((it.tensor, None) for key, it in inner.cotangents.items() if key in outer)
            sums = zip(captured, carried[len(places) :], strict=True)
            return [
                True,
                *map(inner._total_or_zeros, starts),
                *(total + inner._total_or_zeros(x) for x, total in sums),
            ]

        while True:  # the first attempt shows which values from outside the body reads
            results = loop(turns, True, [*ends, *map(zeros_like, captured)], turn_back)
            if len(found) == len(captured):
                break
            next(builder.block.nodes(reverse=True)).destroy()
            captured[:] = found
        for value, result in zip(
            [*(node.input(at + 2) for at in places), *(it.value for it in captured)],
            results,
            strict=True,
        ):
            self.seed(value, result, node)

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


def _is_analytic(step: Step) -> bool:
    """Whether the rule for real numbers holds for complex ones too."""
    names = ("abs", "acosh", "nan_to_num", "linalg_vector_norm", "cholesky", "linalg_cholesky")
    is_real_only = step.schema.name.removeprefix("aten::").startswith(names)
    return not is_real_only and users_derivative(step.schema) is None


def _is_random(step: Step | None) -> bool:
    return step is not None and "nondeterministic_seeded" in tags_of(step.schema.full_name)
