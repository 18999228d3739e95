"""Where a run finds each symbolic size: in the shape of a tensor, in an int, or by arithmetic."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from functools import reduce
from itertools import count

from ivalue.ir.nodes import Node, Value
from ivalue.types import model
from ivalue.types.sizes import Atom, Size, SymInt, UndecidedError, symbol

Source = Value | tuple[Value, int]
"""An int, or a tensor and one of its dimensions."""

# A longer expression gets a symbol, or products of such would be too long to have a value.
_LONGEST_TEXT = 48
_FUNCTIONS = {"//": "aten::floordiv.int", "min": "prim::min.int", "max": "prim::max.int"}


def int_node(overload: str, *operands: Value) -> Node:
    return Node(overload.partition(".")[0], operands, [model.INT], overload=overload)


class SizeValues:
    """`sources` is by the text of an expression, with one map for each block that is open."""

    def __init__(self, constant: Callable[[int], Value], append: Callable[[Node], Node]) -> None:
        self._constant, self._append = constant, append
        self.sources: ChainMap[str, Source] = ChainMap()
        self.taken: set[str] = set()
        """The symbols that the graph came with."""
        self._names = (name for n in count() if (name := f"u{n}") not in self.taken)
        self._abbreviations: dict[str, SymInt] = {}
        self._queries: dict[tuple[Value, int], Value] = {}

    def fresh(self, signed: bool = False) -> SymInt:
        return symbol(next(self._names), signed=signed)

    def is_available(self, size: Size | None) -> bool:
        """Whether a run can tell the size where nodes are being added."""
        if not isinstance(size, SymInt):
            return size is not None
        return size.text in self.sources or all(
            self._has(atom) for atoms, _ in size.terms for atom in atoms
        )

    def _has(self, atom: Atom) -> bool:
        return atom.text in self.sources or (
            atom.function != "" and all(map(self.is_available, atom.operands))
        )

    def define(self, size: Size | None, source: Source, *, may_be_new: bool = False) -> Size:
        """Note where a size is found, and return it, or a new symbol if it means nothing here."""
        is_new_symbol = isinstance(size, SymInt) and size.atom and not size.atom.function
        if size is None or not (self.is_available(size) or (may_be_new and is_new_symbol)):
            size = self.fresh(isinstance(source, Value))
        elif isinstance(size, SymInt) and len(size.text) > _LONGEST_TEXT and not may_be_new:
            if not self.is_available(self._abbreviations.get(size.text)):
                self._abbreviations[size.text] = self.fresh(
                    isinstance(source, Value) and size.low < 0
                )
            size = self._abbreviations[size.text]
        if isinstance(size, SymInt) and size.text not in self.sources:
            self.sources[size.text] = source
        return size

    def value(self, size: Size) -> Value:
        if not isinstance(size, SymInt):
            return self._constant(size)
        if size.text not in self.sources:
            terms = [self._term(*term) for term in size.terms]
            self.sources[size.text] = self._folded("aten::add.int", terms)
        return self._found(self.sources[size.text])

    def _term(self, atoms: tuple[Atom, ...], coefficient: int) -> Value:
        factors = [self._constant(coefficient)] if coefficient != 1 or not atoms else []
        return self._folded("aten::mul.int", [*map(self._atom, atoms), *factors])

    def _atom(self, atom: Atom) -> Value:
        if atom.text not in self.sources:
            if not atom.function:
                raise UndecidedError(f"the size {atom.text}")
            operands = list(map(self.value, atom.operands))
            if atom.function == "broadcast":  # the largest, unless one is 0
                least = self._folded(_FUNCTIONS["min"], [*operands, self._constant(1)])
                largest = self._folded(_FUNCTIONS["max"], operands)
                self.sources[atom.text] = self._folded("aten::mul.int", [least, largest])
            else:
                self.sources[atom.text] = self._folded(_FUNCTIONS[atom.function], operands)
        return self._found(self.sources[atom.text])

    def _folded(self, overload: str, operands: list[Value]) -> Value:
        return reduce(lambda a, b: self._append(int_node(overload, a, b)).output, operands)

    def _found(self, source: Source) -> Value:
        if isinstance(source, Value):
            return source
        if source not in self._queries:
            tensor, dim = source
            query = int_node("aten::size.int", tensor, position := self._constant(dim))
            query.location = tensor.node.location
            # Asked at once, so that a late use of the size does not keep the tensor alive.
            block = tensor.node.block
            assert block is not None
            is_graph_input = block.owner is None and tensor.node is block.param_node
            query.insert_after(position.node if is_graph_input else tensor.node)
            self._queries[source] = query.output
        return self._queries[source]
