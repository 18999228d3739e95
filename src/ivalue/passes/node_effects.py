"""What one node may do, from the record of its operator: change things, write, and alias.

Every analysis asks here, and adds only its own way of following the answers through a graph:
`alias_sets` in groups, `stride_dependence` in the order of the run, `effects` across calls, and
`functionalize` view by view.

An `operation` of None stands for a structural node, or an operator that nothing is known of.
"""

from __future__ import annotations

from collections.abc import Iterator

from ivalue.errors import Error
from ivalue.ir.constants import constant_value, is_constant, is_immutable
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import Operation
from ivalue.ir.overloads import node_schema
from ivalue.ir.verifier import CASTS, STRUCTURAL_KINDS
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.op_info import OpInfo, op_info
from ivalue.types.relations import erase
from ivalue.types.symbols import qualified

CALLS = frozenset(qualified("prim:: CallMethod CallFunction fork awaitable Enter Exit"))
"""They run code that is not in the graph."""
_WITHOUT_EFFECTS = CASTS.union(
    qualified(
        """prim:: If Loop Constant TupleConstruct ListConstruct DictConstruct TupleUnpack TupleIndex
        TupleSlice GetAttr CreateObject isinstance Uninitialized tolist ConstantChunk"""
    )
)
WRITE_NO_TENSOR = _WITHOUT_EFFECTS.union(
    qualified("warn prim:: SetAttr RaiseException Print ListUnpack ModuleContainerIndex"),
    qualified("ivalue:: defer_exit cancel_exit"),
)


def info_of(node: Node) -> OpInfo | None:
    """Return the record of an operator's node; None for structure and for unknown operators."""
    try:
        return None if node.kind in STRUCTURAL_KINDS else op_info(node_schema(node))
    except Error:
        return None


def has_effects(node: Node, operation: Operation | None = None) -> bool:
    """Whether a node matters even if its results are not used. Those in its blocks do not count."""
    if node.kind in STRUCTURAL_KINDS:
        return node.kind not in _WITHOUT_EFFECTS
    if (info := operation.info if operation else info_of(node)) is None:
        return True
    if info.is_pure or info.is_pure_unless is None:
        return not info.is_pure
    flag = node.input(info.is_pure_unless)
    return not is_constant(flag) or bool(constant_value(flag))


def written(node: Node, operation: Operation | None) -> list[Value]:
    """Return the inputs whose tensors a node may write."""
    if operation is None:
        inputs = () if node.kind in WRITE_NO_TENSOR else node.inputs
        return [value for value in inputs if not is_immutable(value.type)]
    info = operation.info
    if info.has_record and operation.kernel.is_builtin:
        return []
    statistics = info.statistics if info.statistics and has_effects(node, operation) else ()
    return [node.input(at) for at in info.writes + statistics]


def declared_writes(info: OpInfo) -> tuple[int, ...]:
    """Return the arguments that an operator writes: by its record, or else by its schema."""
    if info.has_record:
        return info.writes
    return tuple(at for at, it in enumerate(info.schema.arguments) if it.is_mutable)


def is_on_tensors(info: OpInfo) -> bool:
    """Whether it is a known operator on tensors, and no built-in on numbers or containers."""
    return info.has_record and not is_builtin(info.schema.full_name)


def is_only_read(listed: Value) -> bool:
    """Whether a list reaches nothing that may change, store or return it."""

    def only_reads(user: Node, at: int) -> bool:
        if (info := info_of(user)) is None:
            return user.kind == "prim::ListUnpack"
        hands_on = any(erase(it.type) is erase(listed.type) for it in user.outputs)
        may_keep = is_builtin(info.schema.full_name) and not info.is_pure
        return at not in declared_writes(info) and (
            is_on_tensors(info) or not (hands_on or may_keep)
        )

    return all(only_reads(*use) for use in listed.uses)


def flows(node: Node, operation: Operation | None) -> Iterator[tuple[Value, Value]]:
    """Yield each value with one that it may be, hold or view because of `node`."""
    if node.kind == "prim::If":
        for block in node.blocks:
            yield from zip(node.outputs, block.outputs, strict=True)
    elif node.kind == "prim::Loop":
        for carried in node.outputs, node.blocks[0].inputs[1:]:
            yield from zip(carried, node.inputs[2:], strict=True)
            yield from zip(carried, node.blocks[0].outputs[1:], strict=True)
    else:
        sources = node.inputs if operation is None else map(node.input, operation.info.aliases)
        yield from ((output, source) for source in sources for output in node.outputs)
        if operation is not None and operation.kernel.is_builtin and operation.info.writes:
            yield from ((node.input(0), item) for item in node.inputs[1:])
