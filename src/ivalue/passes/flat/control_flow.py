"""Build branches and loops that pass on all that changes in them, attributes and items too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import or_
from typing import NamedTuple

from ivalue.ir.nodes import Block, Node, Value
from ivalue.passes.flat import merging
from ivalue.passes.flat.merging import FALSE, FormSet
from ivalue.passes.flat.residual import TypedResidual
from ivalue.passes.flat.store import KEYS, Cell, without_negations
from ivalue.passes.specialize.terms import Raised, Term
from ivalue.types import model
from ivalue.types.model import Type

Body = Callable[[], Sequence[Term]]
LoopBody = Callable[[list[Term]], Sequence[Term]]
Leaves = Callable[[Type], Value]
# Each try builds the inner loops again, so the work doubles with each level of nesting.
_STEPS_PER_RETRY = 300


class Outcome(NamedTuple):
    """How a block ends."""

    block: Block
    outputs: Sequence[Term]
    changes: dict[Cell, Term]
    facts: dict[Value, bool]


class ControlFlow:
    def __init__(self, residual: TypedResidual) -> None:
        self._residual, self._store = residual, residual.store
        self.cases: dict[Term, list[tuple[Term, object]]] = {}
        """For a number computed from a Choice: each option's flag, and the number in that case."""

    def inside(self, block: Block, body: Body, facts: Mapping[Value, bool]) -> Outcome | None:
        """Fill a block that may or may not run. Return None if it always raises."""
        residual, store = self._residual, self._store
        outer, location, residual.block = residual.block, residual.location, block
        try:
            with store.trying(facts):
                outputs = body()
                changes = {cell: store.terms[cell] for cell in store.replaced}
                return Outcome(block, outputs, changes, store.facts)
        except Raised:
            return None
        finally:
            residual.block, residual.location = outer, location

    def adopt(self, outcome: Outcome) -> list[Term]:
        """Move the nodes of a block into the current one, as if they had been made there."""
        for node in outcome.block.nodes():
            self._residual.spend(1)
            self._residual.block.append(node)
        for cell, term in outcome.changes.items():
            self._store.set(cell, term)
        self._store.facts = outcome.facts
        return list(outcome.outputs)

    def branch(self, condition: Term, if_true: Body, if_false: Body) -> list[Term]:
        residual = self._residual
        if (known := self._store.truth(condition)) is not None:
            return list((if_true if known else if_false)())
        node, serial = residual.add("prim::If", [residual.held(condition)]), residual.next_serial()
        sides = [
            self.inside(node.add_block(), body, self._implied(condition, truth))
            for body, truth in ((if_true, True), (if_false, False))
        ]
        ends = [side for side in sides if side is not None]
        if not ends:
            raise Raised
        if len(ends) == 1:  # the other side raises, so this one can follow the check
            return self.adopt(ends[0])
        while True:
            cells = self._changed_cells(ends, serial)
            found = [self._form_sets(end, cells) for end in ends]
            form_sets = self._joined(*found)
            pairs = (pair for own in found for pair in zip(form_sets, own, strict=True))
            if residual.may_copy or not any(
                merging.mark_copies(residual, *it, serial) for it in pairs
            ):
                break
        (first, copies), (second, others) = (
            self._leaves(end.block, form_sets, own, serial)
            for end, own in zip(ends, found, strict=True)
        )
        leaf = self._outputs_of(node, zip(first, second, strict=True))
        return self._taken_over(form_sets, list(map(or_, copies, others)), cells, leaf)

    def _outputs_of(self, branch: Node, pairs: Iterator[tuple[Value, Value]]) -> Leaves:
        """Bools that are set together become one, so that testing either tells the other."""
        residual = self._residual
        bools: dict[object, Value] = {((None, True), (None, False)): branch.input(0)}

        def leaf(type: Type) -> Value:
            pair = next(pairs)
            key = tuple(map(without_negations, pair)) if type is model.BOOL else ()
            if opposite := bools.get(tuple((base, not is_same) for base, is_same in key)):
                return residual.held(residual.call("aten::__not__", residual.unknown(opposite)))
            if key in bools:
                return bools[key]
            for block, value in zip(branch.blocks, pair, strict=True):
                block.add_output(value)
            output = branch.add_output(type)
            return bools.setdefault(key, output) if key else output

        return leaf

    def _implied(self, condition: Term, truth: bool) -> dict[Value, bool]:
        ruled_out = [(flag, False) for flag, it in self.cases.get(condition, ()) if it is not truth]
        facts = {}
        for term, known in (condition, truth), *ruled_out:
            base, is_same = without_negations(self._residual.held(term))
            if base is not None:
                facts[base] = known is is_same
        return facts

    def _changed_cells(self, ends: Iterable[Outcome], serial: int) -> list[Cell]:
        """Return the changed cells that outlive the blocks. A container whose keys vary escapes."""
        terms, ends = self._store.terms, list(ends)
        changed = {cell: None for end in ends for cell in end.changes}
        cells = []
        for cell in changed:
            owner, key = cell
            if owner.content is not None and owner.content.serial > serial:
                if owner.entry is not None:
                    terms.pop(cell, None)
            elif (
                key is KEYS
                and len({end.changes.get(cell, terms[cell]).constant for end in ends}) > 1
            ):
                self._residual.escaped(owner)
            else:
                cells.append(cell)
        return [
            it for it in cells if it[0].entry or it[0].content is None or it[0].content.is_known
        ]

    def _form_sets(self, end: Outcome, cells: list[Cell]) -> list[FormSet]:
        store = self._store
        with store.trying(end.facts):
            for cell, term in end.changes.items():
                store.set(cell, term)
            held = [*end.outputs, *map(store.terms.get, cells)]
            return [merging.forms_of(self._residual, term) for term in held]

    def _joined(self, first: list[FormSet], second: list[FormSet]) -> list[FormSet]:
        return [merging.joined(self._residual, *pair) for pair in zip(first, second, strict=True)]

    def _leaves(
        self, block: Block, form_sets: list[FormSet], found: list[FormSet], serial: int
    ) -> tuple[list[Value], list[bool]]:
        """Return what `block` passes on, and for each set whether that copies a container."""
        residual, pairs = self._residual, list(zip(form_sets, found, strict=True))
        outer, residual.block = residual.block, block
        values = [value for pair in pairs for value in merging.leaves_of(residual, *pair)]
        residual.block = outer
        return values, [merging.mark_copies(residual, *pair, serial) for pair in pairs]

    def _taken_over(
        self, form_sets: list[FormSet], copied: list[bool], cells: list[Cell], leaf: Leaves
    ) -> list[Term]:
        """Put the terms of the last sets into the cells, and return those of the others."""
        pairs = zip(form_sets, copied, strict=True)
        terms = [merging.term_of(self._residual, form_set, leaf, it) for form_set, it in pairs]
        count = len(terms) - len(cells)
        for cell, term in zip(cells, terms[count:], strict=True):
            self._store.set(cell, term)
        return terms[:count]

    def loop(self, limits: Sequence[Term], first: Sequence[Term], body: LoopBody) -> list[Term]:
        """Build a loop, and widen the forms of what it carries until its body leaves them so."""
        residual, cells = self._residual, list[Cell]()
        serial, oldest = residual.next_serial(), residual.oldest_forgotten
        before = Outcome(residual.block, first, {}, {})
        form_sets: list[FormSet] = []
        while True:
            residual.oldest_forgotten, effects = serial, len(residual.effects)
            starts = self._form_sets(before, cells)
            form_sets = self._joined([*form_sets, *starts[len(form_sets) :]], starts)
            operands, copied = self._leaves(residual.block, form_sets, starts, serial)
            node = residual.add("prim::Loop", [*map(residual.held, limits), *operands])
            block, carried = node.add_block(), partial(self._taken_over, form_sets, copied, cells)
            turn = partial(self._turn, block, carried, body)
            end = self.inside(block, turn, {}) or Outcome(block, [FALSE, *first], {}, {})
            goes_on, end = end.outputs[0], end._replace(outputs=end.outputs[1:])
            more = [it for it in self._changed_cells([before, end], serial) if it not in cells]
            found = self._form_sets(end, cells)
            wider = self._joined(form_sets, found)
            if is_steady := wider == form_sets and not more:
                passed, _ = self._leaves(block, form_sets, found, serial)
                block.return_node.set_inputs([residual.held(goes_on), *passed])
            oldest = min(oldest, residual.oldest_forgotten)
            if is_steady and residual.oldest_forgotten >= serial:
                residual.oldest_forgotten = oldest
                return carried(node.add_output)
            form_sets, cells = wider, cells + more
            residual.abandon(node, effects)
            residual.spend(_STEPS_PER_RETRY)

    def _turn(
        self, block: Block, carried: Callable[[Leaves], list[Term]], body: LoopBody
    ) -> Sequence[Term]:
        counter = block.add_input(model.INT)
        self._residual.numbers[counter] = self._residual.fresh_symbol()
        return body([self._residual.unknown(counter), *carried(block.add_input)])
