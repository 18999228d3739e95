"""The parts of graphs in SSA form: a block holds nodes, which give values and may own blocks.

Inserting, moving and removing a node take constant time, and may happen while its block is being
iterated. Nothing here recurses, so blocks may nest to any depth. Edits keep the use lists right;
whether values are defined before their uses is for `verify` to say.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, TypeVar, cast

from ivalue.errors import GraphError, InvalidatedError, describe
from ivalue.ir.attributes import Attributed, GraphBase
from ivalue.ir.locations import Location
from ivalue.ir.printing import node_text
from ivalue.ir.traversal import Link, follow
from ivalue.types.model import TENSOR, Type
from ivalue.types.parsing import parse_type
from ivalue.types.symbols import Symbol

if TYPE_CHECKING:
    from ivalue.ir.graph import Graph

_PARAM, _RETURN = Symbol("prim::Param"), Symbol("prim::Return")
_symbol = lru_cache(maxsize=1024)(Symbol)
_Handle = TypeVar("_Handle", "Value", "Node")


class Use(NamedTuple):
    """Input number `offset` of the node `user`."""

    user: Node
    offset: int


class Value:
    """Output number `offset` of `node`. The inputs of a block are outputs of its `param_node`."""

    __slots__ = ("_uses", "name", "node", "offset", "type")

    def __init__(self, node: Node, offset: int, type: Type | str, name: str | None = None) -> None:
        self.node, self.offset, self.name = node, offset, name
        self.type = type if isinstance(type, Type) else parse_type(type)
        self._uses: dict[tuple[Node, int], None] = {}

    @property
    def uses(self) -> list[Use]:
        return [Use(*use) for use in self._uses]

    @property
    def use_count(self) -> int:
        return len(self._uses)

    def replace_all_uses_with(self, other: Value) -> None:
        _checked(other)
        for user, offset in list(self._uses):
            user.replace_input(offset, other)

    def __repr__(self) -> str:
        return f"<Value {self.name or self.offset!r}: {self.type.schema_str} of {self.node.kind!r}>"


class Node(Attributed):
    """One operation. It belongs to no block until it is inserted into one.

    `overload` names the operator's overload, as in "aten::add.Tensor", once it has been resolved.
    """

    __slots__ = ("_blocks", "_inputs", "_link", "_outputs", "location", "overload")

    def __init__(
        self,
        kind: str,
        inputs: Iterable[Value] = (),
        output_types: Iterable[Type | str] = (),
        attributes: Mapping[str, Any] | None = None,
        *,
        location: Location | None = None,
        overload: str | None = None,
    ) -> None:
        self.kind = _symbol(kind) if isinstance(kind, str) else Symbol(kind)
        self.location, self.overload = location, overload
        self._link: Link[Block, Node] | None = None
        self._blocks: tuple[Block, ...] = ()
        self._inputs: list[Value] = []
        self._outputs: list[Value] = []
        self._attributes = {}
        for type in output_types:
            self._outputs.append(Value(self, len(self._outputs), type))
        if attributes:
            for name, value in attributes.items():
                self.set_attribute(name, value)
        if inputs:
            self.set_inputs(inputs)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(self._inputs)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(self._outputs)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self._blocks

    @property
    def output(self) -> Value:
        """The one output."""
        if len(self._outputs) != 1:
            raise GraphError(f"expected one output of {self.kind}, got {len(self._outputs)}")
        return self._outputs[0]

    def input(self, offset: int) -> Value:
        return self._inputs[_position(offset, self._inputs)]

    def output_at(self, offset: int) -> Value:
        return self._outputs[_position(offset, self._outputs)]

    @property
    def block(self) -> Block | None:
        """The block that holds this node."""
        return None if self._link is None else self._link.block

    @property
    def graph(self) -> Graph | None:
        block = self.block
        while block is not None and block.owner is not None:
            block = block.owner.block
        return cast("Graph", block) if isinstance(block, GraphBase) else None

    def set_inputs(self, inputs: Iterable[Value]) -> None:
        values = [*inputs]
        for value in values:
            if type(value) is not Value:
                _checked(value)
        if self._inputs:
            for offset, value in enumerate(self._inputs):
                del value._uses[self, offset]
        for offset, value in enumerate(values):
            value._uses[self, offset] = None
        self._inputs = values

    def add_input(self, value: Value) -> None:
        _checked(value)._uses[self, len(self._inputs)] = None
        self._inputs.append(value)

    def replace_input(self, offset: int, value: Value) -> None:
        _checked(value)
        del self._inputs[_position(offset, self._inputs)]._uses[self, offset]
        value._uses[self, offset] = None
        self._inputs[offset] = value

    def remove_input(self, offset: int) -> None:
        _position(offset, self._inputs)
        self.set_inputs(self._inputs[:offset] + self._inputs[offset + 1 :])

    def add_output(self, type: Type | str = TENSOR, name: str | None = None) -> Value:
        self._outputs.append(value := Value(self, len(self._outputs), type, name))
        return value

    def remove_outputs(self, offsets: Iterable[int]) -> None:
        """Destroy outputs that nothing uses."""
        removed = {self._outputs[_position(offset, self._outputs)] for offset in offsets}
        if any(value._uses for value in removed):
            raise GraphError(f"an output of {self.kind} cannot be removed while it is used")
        self._outputs = [value for value in self._outputs if value not in removed]
        for offset, value in enumerate(self._outputs):
            value.offset = offset
        for value in removed:
            value.__class__ = _DestroyedValue

    def add_block(self) -> Block:
        self._blocks += (block := Block(self),)
        return block

    def replace_all_uses_with(self, values: Node | Iterable[Value]) -> None:
        """Replace each output by the one of `values`, or of a node's outputs, at its position."""
        others = values.outputs if isinstance(values, Node) else tuple(map(_checked, values))
        if len(others) != len(self._outputs):
            raise GraphError(f"expected {len(self._outputs)} values, got {len(others)}")
        for output, other in zip(self._outputs, others, strict=True):
            output.replace_all_uses_with(other)

    def insert_before(self, other: Node) -> Self:
        """Put this node in front of `other`, taking it from where it was."""
        return self._place(_checked(other, Node)._anchor(refused=_PARAM))

    def insert_after(self, other: Node) -> Self:
        """Put this node behind `other`, taking it from where it was."""
        return self._place(_checked(other, Node)._anchor(refused=_RETURN).next)

    move_before, move_after = insert_before, insert_after

    def _anchor(self, refused: Symbol) -> Link[Block, Node]:
        if self._link is None or self.kind is refused:
            raise GraphError(f"there is no place in a block on that side of this {self.kind}")
        return self._link

    def _place(self, successor: Link[Block, Node]) -> Self:
        self._refuse_boundary("moved")
        if self._blocks:
            owner = successor.block.owner
            while owner is not None:
                if owner is self:
                    raise GraphError(f"{self.kind} cannot be moved into its own block")
                owner = owner._link.block.owner if owner._link else None
        if successor is not self._link:
            self._unlink()
            self._link = Link(successor.block, self, successor)
        return self

    def _refuse_boundary(self, action: str) -> None:
        if self.kind is _PARAM or self.kind is _RETURN:
            raise GraphError(f"{self.kind} is part of its block and cannot be {action}")

    def _unlink(self) -> None:
        if (link := self._link) is not None:
            link.previous.next, link.next.previous = link.next, link.previous
            link.node = self._link = None

    def destroy(self) -> None:
        """Remove the node and invalidate it, its outputs, its blocks and all that they hold."""
        self._refuse_boundary("destroyed")
        doomed = [self]
        for node in doomed:
            for block in node._blocks:
                doomed += (block.param_node, *block.nodes(), block.return_node)
        users = {user for node in doomed for value in node._outputs for user, _ in value._uses}
        if users and not users.issubset(doomed):
            raise GraphError(f"{self.kind} cannot be destroyed while an output is used")
        for node in doomed:
            node.set_inputs(())
            node._unlink()
        for node in doomed:
            for value in node._outputs:
                value.__class__ = _DestroyedValue
            for block in node._blocks:
                block.__class__ = _DestroyedBlock
            node._attributes, node._outputs, node._blocks = {}, [], ()
            node.__class__ = _DestroyedNode

    def clone(self, values: dict[Value, Value] | None = None) -> Node:
        """Return a copy that is in no block. `values` maps inputs, and gains the new outputs."""
        values = {} if values is None else values
        copy = self._copy_alone(values)
        if self._blocks:
            copy_blocks([(block, copy.add_block()) for block in self._blocks], values)
        return copy

    def _copy_alone(self, values: dict[Value, Value]) -> Node:
        copy = Node(self.kind, location=self.location, overload=self.overload)
        if self._inputs:
            copy.set_inputs(map(values.get, self._inputs, self._inputs))
        if self._attributes:
            copy.copy_attributes(self)
        for value in self._outputs:
            values[value] = copy.add_output(value.type, value.name)
        return copy

    def __str__(self) -> str:
        return node_text(self)

    def __repr__(self) -> str:
        return f"<Node {self.kind!r}>"


class Block:
    """A sequence of nodes with inputs and outputs. Make one with `Node.add_block`."""

    __slots__ = ("_first", "_last", "owner", "param_node", "return_node")

    def __init__(self, owner: Node | None = None) -> None:
        self.owner = owner
        self.param_node, self.return_node = Node(_PARAM), Node(_RETURN)
        self._last = self.return_node._link = Link(self, self.return_node)
        self._first = self.param_node._link = Link(self, self.param_node, self._last)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.param_node.outputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.return_node.inputs

    def add_input(self, type: Type | str = TENSOR, name: str | None = None) -> Value:
        return self.param_node.add_output(type, name)

    def add_output(self, value: Value) -> None:
        self.return_node.add_input(value)

    def append(self, node: Node) -> Node:
        return _checked(node, Node)._place(self._last)

    def prepend(self, node: Node) -> Node:
        return _checked(node, Node)._place(self._first.next)

    def add(
        self,
        kind: str,
        inputs: Iterable[Value] = (),
        output_types: Iterable[Type | str] = (),
        attributes: Mapping[str, Any] | None = None,
        *,
        location: Location | None = None,
        overload: str | None = None,
    ) -> Node:
        """Create a node at the end of this block."""
        node = Node(kind, inputs, output_types, attributes, location=location, overload=overload)
        node._refuse_boundary("added")
        node._link = Link(self, node, self._last)
        return node

    def nodes(self, *, reverse: bool = False) -> Iterator[Node]:
        """Iterate over the nodes directly in this block. Any edit may happen meanwhile."""
        return follow(self._last, self._first, True) if reverse else follow(self._first, self._last)

    def walk(self) -> Iterator[Node]:
        """Iterate over all nodes, each before those in its blocks. Any edit may happen."""
        pending = [self.nodes()]
        while pending:
            for node in pending[-1]:
                yield node
                if type(node) is Node and node._blocks:
                    pending += [block.nodes() for block in reversed(node._blocks)]
                    break
            else:
                pending.pop()

    def find_all(self, kind: str) -> list[Node]:
        """Return the nodes of one kind, at any depth."""
        return [node for node in self.walk() if node.kind == kind]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {sum(1 for _ in self.nodes())} nodes>"


def copy_blocks(pending: list[tuple[Block, Block]], values: dict[Value, Value]) -> None:
    """Fill the second block of each pair with a copy of the first. `values` is as for `clone`."""
    for source, target in pending:
        for value in source.inputs:
            values[value] = target.add_input(value.type, value.name)
        for node in source.nodes():
            copy = node._copy_alone(values)
            copy._link = Link(target, copy, target._last)
            for block in node._blocks:
                pending.append((block, copy.add_block()))
        target.return_node.set_inputs(values.get(value, value) for value in source.outputs)


def _checked(handle: _Handle, wanted: type = Value) -> _Handle:
    if type(handle) is not wanted:
        if isinstance(handle, _Destroyed):
            handle.refuse()
        raise GraphError(f"expected a {wanted.__name__}, got {describe(handle)}")
    return handle


def _position(offset: int, values: list[Value]) -> int:
    if not 0 <= offset < len(values):
        raise GraphError(f"expected a position from 0 to {len(values) - 1}, got {offset}")
    return offset


class _Destroyed:
    """A handle takes this class when it is destroyed, so live handles need no checks."""

    __slots__ = ()

    def refuse(self, *ignored: Any) -> NoReturn:
        what = type(self).__bases__[1].__name__.lower()
        raise InvalidatedError(f"this {what} has been invalidated: it was destroyed")

    def __getattribute__(self, name: str) -> Any:
        return type(self) if name == "__class__" else _Destroyed.refuse(self)

    __setattr__ = __repr__ = __str__ = refuse


class _DestroyedValue(_Destroyed, Value):
    __slots__ = ()


class _DestroyedNode(_Destroyed, Node):
    __slots__ = ()


class _DestroyedBlock(_Destroyed, Block):
    __slots__ = ()
