"""The way back through a branch uses values of the way there, which that has to pass out."""

from __future__ import annotations

from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.structures import placeholder
from ivalue.passes.builder.graph_builder import Builder
from ivalue.passes.builder.handles import Handle, Tensor
from ivalue.passes.decompose.operands import cast
from ivalue.types.model import TensorType, Type


def enclosing(block: Block | None) -> list[Block]:
    """Return a block and those around it."""
    blocks = []
    while block is not None:
        blocks.append(block)
        block = None if block.owner is None else block.owner.block
    return blocks


def without_symbols(type: Type) -> Type:
    if not isinstance(type, TensorType) or type.shape is None:
        return type
    return TensorType(type.dtype, tuple(it if isinstance(it, int) else None for it in type.shape))


def pass_out_of_branches(builder: Builder) -> None:
    """Make each value that is used after the branch which made it an output of that branch."""
    passed: dict[Value, Value] = {}
    blocks = [builder.graph, *(it for node in builder.graph.walk() for it in node.blocks)]
    for block in blocks:
        visible = set(enclosing(block))
        for user in [*block.nodes(), block.return_node]:
            for offset, value in enumerate(user.inputs):
                outer = value
                while outer.node.block not in visible:
                    outer = passed.get(outer) or passed.setdefault(outer, _passed(builder, outer))
                if outer is not value:
                    user.replace_input(offset, outer)
                    if user in builder.steps and value in builder.tensors:
                        arguments = builder.steps[user].arguments
                        arguments[:] = _replaced(arguments, value, builder.tensors[outer])


def _passed(builder: Builder, value: Value) -> Value:
    own, type = value.node.block, without_symbols(value.type)
    assert own is not None and own.owner is not None and own.owner.block is not None
    for block in own.owner.blocks:
        with builder.inside(block), builder.unshared():
            block.add_output(value if block is own else _stand_in(builder, type))
    with builder.inside(own.owner.block):
        builder.result(output := own.owner.add_output(type), type)
    return output


def _stand_in(builder: Builder, type: Type) -> Value:
    if isinstance(type, TensorType) and type.dtype is not None and type.shape is not None:
        return cast(0, type.dtype).expand([size or 0 for size in type.shape]).value
    if (payload := placeholder(type)) is None:
        return builder.append(Node("prim::Uninitialized", (), [type])).output
    return builder.value_of(payload, type)


def _replaced(handle: Handle, old: Value, new: Tensor) -> Handle:
    if isinstance(handle, list):
        return [_replaced(it, old, new) for it in handle]
    return new if isinstance(handle, Tensor) and handle.value is old else handle
