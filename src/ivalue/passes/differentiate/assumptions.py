"""Evaluate a method as one call runs it, where sizes or data would leave ranks and branches open.

Each assumption becomes a check in the program. Its message says which it was, so that a caller can
make another program for a call that fails it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

from ivalue.errors import Error
from ivalue.ir.guards import Check
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.operations import Operation
from ivalue.operators.dims import wrap_dims
from ivalue.passes.differentiate.autograd import ABSENT, FAILED, SITE
from ivalue.passes.flat.evaluator import FlatEvaluator
from ivalue.passes.flat.examples import shapes_of
from ivalue.passes.flat.inputs import CallStart
from ivalue.passes.flat.operator_calls import TypedOperators
from ivalue.passes.flat.residual import TypedResidual
from ivalue.passes.known_graphs import KnownGraphs
from ivalue.passes.specialize.terms import UNKNOWN, Term
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types import model
from ivalue.types.model import ListType, TensorType, Type
from ivalue.types.sizes import SymInt, is_nonnegative, match_sizes, substitute


class Branches(IntEnum):
    """Which branches are taken to go one way. The others stay."""

    NONE = 0
    ON_SIZES = 1
    """Those that the sizes of the arguments settle, and alike in all the examples."""
    ALL = 2
    AND_LOOPS = 3
    """The turns of each `for` loop, and the length of a list made from a tensor, are fixed too."""


@dataclass
class Assumptions:
    """What one evaluation takes as given. Assumptions are numbered in the order of the run."""

    calls: Sequence[Sequence[Any]]
    branches: Branches
    guesses: dict[int, int] = field(default_factory=dict)
    """The outcomes of the assumptions that the sizes do not settle. Evaluating adds to them."""
    unused: set[tuple[int, int]] = field(default_factory=set)
    """The gradients that are known not to exist, as `differentiate` names them."""


def corrected(guesses: dict[int, int], message: str) -> dict[int, int]:
    """Return the outcomes that are known once a run has failed one of its checks."""
    failed, *count = map(int, message.removeprefix(FAILED).partition(":")[0].split())
    known = {at: it for at, it in guesses.items() if at <= failed}
    if failed in known:
        known[failed] = count[0] if count else not known[failed]
    return known


class _Operators(TypedOperators):
    def __init__(self, residual: TypedResidual, start: CallStart, assumed: Assumptions) -> None:
        super().__init__(residual, start)
        self._assumed, self._checks, self._gradient_count = assumed, 0, 0
        self._examples: dict[Value, list[Any]] = {}
        """For some bools and floats, their value in each example."""

    @cached_property
    def _symbol_values(self) -> list[dict[str, int]]:
        found: list[dict[str, int]] = []
        for shapes in map(shapes_of, self._assumed.calls):
            found.append({})
            for check, path, expected in self.residual.guards:
                if check is Check.TYPE:
                    match_sizes(expected.shape, shapes[path], found[-1])
        return found

    def in_examples(self, term: Term) -> list[Any] | None:
        """Return the value of a term in each example, if the sizes of the arguments settle it."""
        sizes = self._symbol_values
        if term.constant is not UNKNOWN:
            return [term.constant] * len(sizes)
        if (items := term.items) is not None:
            found = [self.in_examples(item) for item in items]
            known = [it for it in found if it is not None]
            return None if None in found else [[it[at] for it in known] for at in range(len(sizes))]
        number = self.residual.numbers.get(value := self.residual.held(term))
        if isinstance(number, SymInt) and number.symbols <= sizes[0].keys():
            with suppress(ZeroDivisionError):
                return [substitute(number, it) for it in sizes]
        return self._examples.get(value)

    def settled(self, condition: Term) -> bool | None:
        outcomes = set(self.in_examples(condition) or ())
        return bool(outcomes.pop()) if len(outcomes) == 1 else None

    def assume(self, condition: Term, guess: bool) -> bool:
        """Return the outcome of a condition, and have each run check it."""
        if condition.constant is not UNKNOWN:
            return bool(condition.constant)
        self._checks += 1
        if (outcome := self.settled(condition)) is None:
            outcome = bool(self._assumed.guesses.setdefault(self._checks, guess))
        holds = condition if outcome else self.call("aten::__not__", condition)
        self.call("aten::_assert_scalar", holds, f"{FAILED}{self._checks}")
        return outcome

    def fixes_counts(self) -> bool:
        return self._assumed.branches is Branches.AND_LOOPS and not self.residual.is_in_loop()

    def rows(self, x: Term, dim: Term | int, count: Term) -> list[Term]:
        return [self.call("aten::select", x, dim, at) for at in range(count.constant)]

    def assume_count(self, count: Term) -> Term:
        """Return a constant for an int. A run in which it has another value says which."""
        if count.constant is not UNKNOWN:
            return count
        self._checks += 1
        examples = self.in_examples(count) or [1]
        value = int(self._assumed.guesses.setdefault(self._checks, examples[0]))
        message = self.call("aten::add", f"{FAILED}{self._checks} ", self.call("aten::str", count))
        self.call("aten::_assert_scalar", self.call("aten::eq", count, value), message)
        return self.residual.from_payload(value, model.INT)

    def call(self, name: str, *arguments: Any) -> Term:
        return self._padded.call(name, *arguments)

    def apply(self, node: Node, terms: list[Term]) -> list[Term]:
        if node.kind == "aten::grad" and (inputs := terms[1].items) is not None:
            return [self._gradients(node, terms, inputs)]
        if node.kind == "prim::grad":
            return [self._stored_gradient(node, terms[0])]
        if node.kind == "aten::squeeze" and (squeezed := self._squeezed(*terms)) is not None:
            return [squeezed]
        if node.kind == "aten::unbind" and self.fixes_counts():
            x, dim = terms
            rows = self.rows(x, dim, self.assume_count(self.call("aten::size", x, dim)))
            return [self.residual.new_list(node.output.type, rows)]
        results = super().apply(node, terms)
        if node.kind == "aten::tensor" and terms[3].constant is True:
            self.call("aten::requires_grad_", results[0])
        return results

    def _leave(
        self, node: Node, operation: Operation, terms: list[Term], is_pure: bool
    ) -> list[Term]:
        is_on_numbers = is_pure and operation.kernel.is_builtin and len(node.outputs) == 1
        examples = list(map(self.in_examples, terms)) if is_on_numbers else [None]
        results = super()._leave(node, operation, terms, is_pure)
        if None not in examples and results[0].value is not None:
            with suppress(Error, ArithmeticError, LookupError):
                self._examples[results[0].value] = list(map(operation.kernel.run, *examples))
        return results

    def _squeezed(self, x: Term, dims: Term | None = None) -> Term | None:
        """Return the result of a squeeze whose rank depends on symbolic sizes."""
        shape = getattr(self.residual.type_of(x), "shape", None)
        given = None if dims is None else self.residual.concrete(dims)
        if not shape or given is UNKNOWN:
            return None
        chosen = (
            range(len(shape)) if given is None else given if isinstance(given, list) else [given]
        )
        chosen = sorted(wrap_dims(chosen, len(shape)), reverse=True)
        if all(isinstance(shape[dim], int) or is_nonnegative(shape[dim] - 2) for dim in chosen):
            return None
        result = x
        for dim in chosen:
            is_one = self.call("aten::eq", self.call("aten::size", x, dim), 1)
            if self.assume(is_one, given is not None):  # a model names what it expects to be 1
                result = self.call("aten::select", result, dim, 0)
        return self.call("aten::alias", x) if result is x else result

    def _add_site(
        self, node: Node, inputs: list[Value], count: int, may_be_absent: bool
    ) -> tuple[Node, list[int]]:
        """Add a node that gives `count` gradients. Return it, and which are taken not to exist."""
        site, assumed = self._gradient_count + 1, self._assumed
        self._gradient_count += count
        absent = [
            at
            for at in range(count if may_be_absent else 0)
            if (site, at) in assumed.unused or not assumed.guesses.setdefault(-site - at, True)
        ]
        added = self.residual.copy(node, inputs).set_attribute(SITE, site)
        if absent:
            added.set_attribute(ABSENT, absent)
        added.overload = str(node.kind)
        self.residual.effects.append(added)
        return added, absent

    def _like(self, value: Value, x: Term) -> Term:
        value.type = self.residual.type_of(x)
        return self.residual.unknown(value, is_some=True)

    def _gradients(self, node: Node, terms: list[Term], inputs: list[Term]) -> Term:
        """Each has the type of its tensor, unless it is known not to exist."""
        residual = self.residual
        lists = [it if it.items is None else residual.new_list(it.type, it.items) for it in terms]
        allows_unused = terms[5].constant is not False
        values = list(map(residual.escaped, lists))
        call, absent = self._add_site(node, values, len(inputs), allows_unused)
        types: list[Type] = [node.output.type.parts[0]] * len(inputs)
        items = []
        for at, value in enumerate(residual.add("prim::ListUnpack", call.outputs, types).outputs):
            items.append(
                residual.from_payload(None, model.NONE)
                if at in absent
                else self._like(value, inputs[at])
            )
        return residual.new_list(node.output.type, items)

    def _stored_gradient(self, node: Node, x: Term) -> Term:
        call, absent = self._add_site(node, [self.residual.escaped(x)], 1, True)
        if absent:
            is_tensor = isinstance(node.output.type, TensorType)
            return self.residual.from_payload(UNDEFINED if is_tensor else None, node.output.type)
        return self._like(call.output, x)


class AssumingEvaluator(FlatEvaluator):
    def __init__(
        self, assumed: Assumptions, known: KnownGraphs, residual: TypedResidual, start: CallStart
    ) -> None:
        self._assuming = _Operators(residual, start, assumed)
        super().__init__(known, self._assuming)
        self._branches = assumed.branches
        self._handlers = {
            **self._handlers,
            "prim::If": AssumingEvaluator._branch,
            "prim::Loop": AssumingEvaluator._loop,
            "prim::tolist": AssumingEvaluator._to_list,
        }

    def _to_list(self, node: Node, inputs: list[Term]) -> list[Term]:
        residual, type = self._residual, node.output.type
        (listed,) = super()._to_list(node, inputs)
        if listed.items is not None or type is not ListType(model.INT):
            return [listed]
        if not self._assuming.fixes_counts():
            return [listed]
        count = self._assuming.assume_count(self._assuming.call("aten::len", inputs[0]))
        rows = self._assuming.rows(inputs[0], 0, count)
        return [residual.new_list(type, [self._assuming.call("aten::Int", it) for it in rows])]

    def _loop(self, node: Node, inputs: list[Term]) -> list[Term]:
        trips, *rest = inputs
        if self._assuming.fixes_counts():
            trips = self._assuming.assume_count(trips)
        return super()._loop(node, [trips, *rest])

    def _branch(self, node: Node, inputs: list[Term]) -> list[Term]:
        (condition,), residual = inputs, self._residual
        is_open = residual.store.truth(condition) is None and not any(map(_raises, node.blocks))
        may_guess = self._branches >= Branches.ALL and not residual.is_in_loop()
        is_settled = self._branches and self._assuming.settled(condition) is not None
        if is_open and (may_guess or is_settled):
            return self._block(node.blocks[not self._assuming.assume(condition, True)])
        return super()._branch(node, inputs)


def _raises(block: Block) -> bool:
    return any(node.kind == "prim::RaiseException" for node in block.nodes())
