"""A `squeeze` of a size that may be 1, as a branch that lasts until the ranks agree again."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from ivalue.backends.onnx.expansions.decomposer import ExpandingDecomposer
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Block, Node
from ivalue.operators.dims import wrap_dims
from ivalue.passes.builder.control_flow import branch
from ivalue.passes.builder.handles import Handle, Tensor, Unknown, call, is_known, leaves
from ivalue.passes.decompose.operands import can_be_one, require_sizes
from ivalue.passes.decompose.rewriting import GIVING_UP
from ivalue.types.model import TensorType, Type
from ivalue.types.sizes import Size, SymInt, UndecidedError, substitute, symbols_of

_MOST_NESTED = 3
"""Each doubles the nodes that follow."""
_MESSAGE = "squeeze met a size of 1, for which the model raises or a result has another rank"


class SqueezeDecomposer(ExpandingDecomposer):
    def __init__(self, source: Graph, keep: Collection[str]) -> None:
        super().__init__(source, keep)
        self._is_one: dict[Size, bool] = {}
        """What a branch or a check has settled for the open block."""
        self._depth = 0

    def translate(self, block: Block, arguments: Sequence[Handle] = ()) -> list[Handle]:
        self.bind(block.inputs, arguments)
        with self._assuming({}):
            self._translate(list(block.nodes()))
        return [self.handles[value] for value in block.outputs]

    @contextmanager
    def _assuming(self, is_one: dict[Size, bool]) -> Iterator[None]:
        outer, self._is_one = self._is_one, self._is_one | is_one
        try:
            yield
        finally:
            self._is_one = outer

    def _translate(self, nodes: list[Node]) -> None:
        at = 0
        while at < len(nodes):
            node = nodes[at]
            self.location, inputs = node.location, [self.handles[it] for it in node.inputs]
            sizes = _squeezed_sizes(node, inputs)
            size = next((it for it in sizes.values() if it not in self._is_one), None)
            if size is None:
                self.bind(
                    node.outputs,
                    self._squeeze(sizes, *inputs) if sizes else self.node(node, inputs),
                )
                at += 1
            elif self._branched(size, stretch := _until_ranks_are_known(nodes[at:])):
                at += len(stretch)
            else:
                self.location = node.location
                require_sizes("ne", size, 1, _MESSAGE)
                self._is_one[size] = False

    def _squeeze(self, sizes: dict[int, Size], x: Tensor, dims: Handle = None) -> list[Handle]:
        for dim in sorted(_chosen(x, dims), reverse=True):
            if dim in sizes and self._is_one[sizes[dim]]:
                x = x.select(dim, 0)
            elif x.shape[dim] == 1:
                x = x.squeeze(dim)
        return [x]

    def _branched(self, size: Size, nodes: list[Node]) -> bool:
        """Add the nodes for both cases, unless they leave an operator or a rank in doubt."""
        is_larger = call("ne.int", size, 1)
        if self._depth == _MOST_NESTED or not isinstance(is_larger, Unknown):
            return False
        inside = set(_with_nested_nodes(nodes))
        made = (value for node in nodes for value in node.outputs)
        passed = [it for it in made if any(user not in inside for user, _ in it.uses)]
        usual: list[Handle] = []

        def side(is_one: bool) -> list[Handle]:
            with self._assuming({size: is_one}):
                self._translate(nodes)
            results = [self.handles[it] for it in passed]
            if not is_one:
                usual.extend(results)
            if _ranks(results) != _ranks(usual) or any(map(self._is_in_doubt, self.block.walk())):
                raise UndecidedError("a rank")
            return [_like(*it, size) for it in zip(results, usual, strict=True)]

        self._depth += 1
        try:
            types = [it.type for it in passed]
            self.bind(passed, branch(is_larger, lambda: side(False), lambda: side(True), types))
        except GIVING_UP:
            *_, unfinished = self.block.nodes()
            unfinished.destroy()
            return False
        finally:
            self._depth -= 1
        return True

    def _is_in_doubt(self, node: Node) -> bool:
        tensors = (it.type for it in node.outputs if isinstance(it.type, TensorType))
        return bool(self._left(node)) or any(map(_lacks_rank, tensors))


def _ranks(results: list[Handle]) -> list[int | None]:
    """Raise for a tensor that a branch cannot pass on, such as a quantized one."""
    held = list(leaves(results))
    if any(isinstance(it, Unknown) and isinstance(it.value.type, TensorType) for it in held):
        raise UndecidedError("a tensor")
    return [it.rank if isinstance(it, Tensor) else None for it in held]


def _chosen(x: Tensor, dims: Handle = None) -> Sequence[int]:
    listed = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    return wrap_dims(listed, x.rank) if x.rank else []


def _squeezed_sizes(node: Node, inputs: list[Handle]) -> dict[int, Size]:
    """Return the sizes that may or may not be 1, by their dimensions."""
    if node.kind == "aten::squeeze" and isinstance(x := inputs[0], Tensor) and is_known(inputs[1:]):
        with suppress(*GIVING_UP):
            return {dim: x.shape[dim] for dim in _chosen(*inputs) if can_be_one(x.shape[dim])}
    return {}


def _with_nested_nodes(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for block in node.blocks:
            yield from _with_nested_nodes(list(block.nodes()))
            yield block.return_node


def _lacks_rank(type: Type) -> bool:
    return type.shape is None if isinstance(type, TensorType) else any(map(_lacks_rank, type.parts))


def _until_ranks_are_known(nodes: list[Node]) -> list[Node]:
    """Return the first nodes, up to the last that reads a tensor of unknown rank from them."""
    readers: set[Node] = set()
    for at, node in enumerate(nodes, 1):
        readers.difference_update(_with_nested_nodes([node]))
        readers.update(user for it in node.outputs if _lacks_rank(it.type) for user, _ in it.uses)
        if not readers:
            return nodes[:at]
    return nodes


def _like(result: Handle, usual: Handle, one: Size) -> Handle:
    """Spell a shape as the other side does, if they agree where the size is 1."""
    atom = one.atom if isinstance(one, SymInt) else None
    if isinstance(result, Tensor) and isinstance(usual, Tensor) and atom and not atom.function:
        values = dict.fromkeys(symbols_of(one), 1)
        ours, theirs = ([substitute(it, values) for it in x.shape] for x in (result, usual))
        if ours == theirs:
            return result.reshape(usual.shape)
    return result
