"""Find the ints that may leave 64 bits, so that compiled code wraps those and no others.

Torch's ints wrap around and Python's grow. A check on every sum would double the cost of a loop,
so each int gets an interval. Sums and products agree modulo 2**64 whether or not their operands
were wrapped, so one that only feeds further sums and products needs no check either.

With a check on every result instead, a real model that loops over ints takes 10% longer, and a bare
loop up to twice as long. Models that only compute on tensors gain nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.traversal import descend
from ivalue.types import model

LOWEST, HIGHEST = -(2**63), 2**63 - 1
# No loop gets further than this: it would take months at the speed of an empty one.
_MOST_ITERATIONS = 2**50
_WIDEST_UNWRAPPED = 2**256
_ROUNDS = 4


class Interval(NamedTuple):
    low: int = LOWEST
    high: int = HIGHEST

    @property
    def fits(self) -> bool:
        return self.low >= LOWEST and self.high <= HIGHEST

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


_ANY = Interval()
_UNBOUNDED = Interval(-_WIDEST_UNWRAPPED, _WIDEST_UNWRAPPED)


def _add(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high)


def _negate(a: Interval) -> Interval:
    return Interval(-a.high, -a.low)


def _multiply(a: Interval, b: Interval) -> Interval:
    products = [x * y for x in a for y in b]
    return Interval(min(products), max(products))


def _join(a: Interval, b: Interval) -> Interval:
    return Interval(min(a.low, b.low), max(a.high, b.high))


def _quotient(a: Interval, b: Interval) -> Interval:
    if b.low > 0:
        return Interval(min(a.low // b.low, 0), max(a.high // b.low, 0))
    return Interval(-a.magnitude, a.magnitude)


def _mask(a: Interval, b: Interval) -> Interval:
    highs = [side.high for side in (a, b) if side.low >= 0]
    return Interval(0, min(highs)) if highs else _ANY


def _blend(a: Interval, b: Interval) -> Interval:
    bits = max(a.high, b.high).bit_length()
    return Interval(0, 2**bits - 1) if min(a.low, b.low) >= 0 else _ANY


_COUNTS = {
    "aten::dim": Interval(0, 1024),
    **dict.fromkeys(["aten::len", "aten::size", "aten::numel"], Interval(0, HIGHEST)),
}
_SUMS = ("aten::add.int", "aten::sub.int")
_MODULAR: dict[str, Callable[..., Interval]] = {
    "aten::add.int": _add,
    "aten::sub.int": lambda a, b: _add(a, _negate(b)),
    "aten::mul.int": _multiply,
    "aten::neg.int": _negate,
    "aten::__derive_index": lambda index, start, step: _add(start, _multiply(index, step)),
}
_RULES: dict[str, Callable[..., Interval]] = {
    **_MODULAR,
    "aten::floordiv.int": _quotient,
    "aten::remainder.int": lambda a, b: Interval(min(b.low + 1, 0), max(b.high - 1, 0)),
    "aten::__and__.int": _mask,
    "aten::__or__.int": _blend,
    "aten::__xor__.int": _blend,
    "aten::__rshift__.int": lambda a, b: _join(a, Interval(0, 0)),
    "aten::__lshift__.int": lambda a, b: _multiply(
        a, Interval(1, 2 ** (b.high if b.low >= 0 and b.high < 64 else 63))
    ),
    "prim::abs.int": lambda a: Interval(0, a.magnitude),
    "prim::min.int": _join,
    "prim::max.int": _join,
}


def is_power_of_two(value: Value) -> bool:
    number = constant_value(value) if is_constant(value) else None
    return type(number) is int and number > 0 and number.bit_count() == 1


def find_overflows(graph: Graph, inlined: Mapping[Node, str]) -> dict[Value, Interval]:
    """Return the values to wrap, each with the interval that it has before.

    `inlined` gives the overload of each node that is written as Python's own arithmetic.
    """
    if not any(node.output.type is model.INT for node in inlined):
        return {}
    analysis = _Analysis(inlined)
    loops = graph.find_all("prim::Loop")
    for loop in loops:
        analysis.find_accumulators(loop)
    # Each round starts the loops from what the one before learned of their bodies' outputs.
    for _ in range(_ROUNDS):
        analysis.run(graph)
        if not analysis.overflows or not loops:
            break
    return analysis.overflows


class _Analysis:
    def __init__(self, inlined: Mapping[Node, str]) -> None:
        self._inlined = inlined
        self._intervals: dict[Value, Interval] = {}
        self._drifts: dict[Value, tuple[Value, Interval]] = {}
        """For a value that is a loop's carried input plus something: that input and something."""
        self._accumulating: set[Value] = set()
        self._totals: set[Value] = set()
        self.overflows: dict[Value, Interval] = {}

    def find_accumulators(self, loop: Node) -> None:
        """Find the carried ints that are only ever added to. One wrap after the loop does."""
        for carried, total in zip(loop.blocks[0].inputs[1:], loop.outputs, strict=True):
            if carried.type is model.INT and carried not in self._accumulating:
                chain = self._chain(carried)
                if chain is not None:
                    self._accumulating |= chain
                    self._totals.add(total)

    def _chain(self, carried: Value) -> set[Value] | None:
        """Return all that `carried` flows into, or None if anything looks at one of them."""
        chain, pending, sums = {carried}, [carried], set()
        while pending:
            for user, offset in pending.pop().uses:
                if self._inlined.get(user) in _SUMS and user not in sums:
                    sums.add(user)
                    reached: list[Value] | None = [user.output]
                else:
                    reached = _handed_on(user, offset, chain)
                if reached is None or any(value.type is not model.INT for value in reached):
                    return None
                pending += [value for value in reached if value not in chain]
                chain.update(reached)
        return chain

    def run(self, graph: Block) -> None:
        self.overflows = {}
        descend(graph, self._steps)

    def _of(self, value: Value) -> Interval:
        return self._intervals.get(value, _ANY)

    def _steps(self, block: Block) -> Iterator[Block]:
        for node in block.nodes():
            if node.kind == "prim::Loop":
                self._enter_loop(node)
            yield from node.blocks
            for value in node.outputs:
                if value.type is model.INT:
                    self._define(value)

    def _enter_loop(self, loop: Node) -> None:
        body = loop.blocks[0]
        trips = max(1, min(self._of(loop.inputs[0]).high, _MOST_ITERATIONS))
        limits = self._upper_limits(body.outputs[0])
        self._intervals[body.inputs[0]] = Interval(0, trips - 1)
        for first, carried, last in zip(
            loop.inputs[2:], body.inputs[1:], body.outputs[1:], strict=True
        ):
            base, drift = self._drifts.get(last, (None, _ANY))
            interval = _join(self._of(first), self._of(last) if last is not carried else _ANY)
            if base is carried:
                drifted = _add(self._of(first), _multiply(drift, Interval(0, trips)))
                interval = drifted if drifted.fits else interval
            if last in limits:
                high = max(self._of(first).high, self._of(limits[last]).high)
                interval = Interval(interval.low, min(interval.high, high))
            self._intervals[carried] = _UNBOUNDED if carried in self._accumulating else interval
            self._drifts[carried] = carried, Interval(0, 0)

    def _upper_limits(self, condition: Value) -> dict[Value, Value]:
        """Return the ints that cannot exceed another while `condition` holds, with that other."""
        test = condition.node
        is_both = self._inlined.get(test) == "aten::__and__.bool"
        tests = [value.node for value in test.inputs] if is_both else [test]
        is_limit = ("aten::lt.int", "aten::le.int")
        return {it.input(0): it.input(1) for it in tests if self._inlined.get(it) in is_limit}

    def _define(self, value: Value) -> None:
        node, interval = value.node, _ANY
        if node.kind == "prim::Constant" and type(number := constant_value(value)) is int:
            interval = Interval(number, number)
        elif node.kind == "prim::If":
            first, second = (block.return_node.input(value.offset) for block in node.blocks)
            interval = _join(self._of(first), self._of(second))
            one, other = self._drifts.get(first), self._drifts.get(second)
            if one and other and one[0] is other[0]:
                self._drifts[value] = one[0], _join(one[1], other[1])
        elif node.kind == "prim::Loop":
            last = node.blocks[0].return_node.input(value.offset + 1)
            interval = _join(self._of(node.input(value.offset + 2)), self._of(last))
        elif node.kind in _COUNTS:
            interval = _COUNTS[node.kind]
        elif (overload := self._inlined.get(node)) is not None:
            operands = list(map(self._of, node.inputs))
            interval = _RULES[overload](*operands) if overload in _RULES else self._unruled(node)
            if overload in _SUMS and (drift := self._drifts.get(node.inputs[0])):
                self._drifts[value] = drift[0], _RULES[overload](drift[1], operands[1])
        if value in self._accumulating:
            interval = _UNBOUNDED
        elif not interval.fits and (value in self._totals or not self._may_wait(value, interval)):
            self.overflows[value], interval = interval, _ANY
        self._intervals[value] = interval

    def _unruled(self, node: Node) -> Interval:
        return _ANY if self._inlined[node].endswith(".int") else _UNBOUNDED

    def _may_wait(self, value: Value, interval: Interval) -> bool:
        return interval.magnitude < _WIDEST_UNWRAPPED and all(
            self._inlined.get(user) in _MODULAR or self._keeps_low_bits(user)
            for user, _ in value.uses
        )

    def _keeps_low_bits(self, node: Node) -> bool:
        overload = self._inlined.get(node)
        if overload == "aten::__and__.int":
            return any(is_constant(it) and constant_value(it) >= 0 for it in node.inputs)
        return overload == "aten::remainder.int" and is_power_of_two(node.input(1))


def _handed_on(user: Node, offset: int, chain: set[Value]) -> list[Value] | None:
    """Return the values that a branch or loop passes an input on to, unless it leaves `chain`."""
    if user.kind == "prim::Loop" and offset >= 2:
        return [user.blocks[0].param_node.output_at(offset - 1), user.output_at(offset - 2)]
    block = user.block
    if block is None or block.owner is None or user is not block.return_node:
        return None
    if block.owner.kind == "prim::If":
        return [block.owner.output_at(offset)]
    return [] if block.param_node.output_at(offset) in chain else None
