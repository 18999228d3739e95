"""What runs an operator's node, and what may be assumed about it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ivalue.calls.numpy_fallbacks import fallback_kernel
from ivalue.calls.registry import (
    Backend,
    find_implementation,
    find_schema,
    is_user_kernel,
    revision,
)
from ivalue.errors import Error, MissingOperatorError, ScriptError
from ivalue.ir.nodes import Node
from ivalue.ir.overloads import node_schema
from ivalue.ir.verifier import STRUCTURAL_KINDS
from ivalue.operators.confinement import reaches_outside
from ivalue.operators.kernel_table import Kernel
from ivalue.operators.op_info import OpInfo, op_info, user_op_info
from ivalue.operators.schemas import Schema
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import Type

_FROM_LISTS = ("aten::tensor", "aten::as_tensor.list")
_ITEM_DTYPES: dict[Type, DType] = {model.INT: DType.int64, model.BOOL: DType.bool}


class Operation(NamedTuple):
    """One overload with its implementation on one back end."""

    schema: Schema
    kernel: Kernel
    is_users: bool
    """The program supplied it, so nothing is known of what it does."""
    info: OpInfo


def find_operation(node: Node, tensors: Backend) -> Operation:
    """Return what runs an operator's node, or raise the error that reaching it should give."""
    types = tuple([value.type for value in node.inputs])
    key = node.kind, node.overload, types, len(node.outputs), tensors, revision()
    operation = _found.get(key)
    if operation is None:
        if len(_found) > 8192:
            _found.clear()
        operation = operation_of(node_schema(node), tensors)
        if operation.schema.full_name in _FROM_LISTS:
            operation = _with_item_dtype(operation, types[0])
        _found[key] = operation
    return operation


_found: dict[tuple[object, ...], Operation] = {}


def _with_item_dtype(operation: Operation, listed: Type) -> Operation:
    """A tensor made from an empty list has the dtype of its items, which only the type tells."""
    while isinstance(listed, model.ListType):
        listed = listed.item
    if listed not in _ITEM_DTYPES:
        return operation
    run, default = operation.kernel.run, _ITEM_DTYPES[listed].code

    def run_typed(items: list[Any], code: int | None, *options: Any) -> Any:
        return run(items, default if code is None else code, *options)

    return operation._replace(kernel=Kernel(run_typed))


def operation_of(schema: Schema, tensors: Backend) -> Operation:
    """Return what runs an overload, or raise the error that reaching it should give."""
    if reaches_outside(schema):
        raise ScriptError(
            f"a graph may not call {schema.full_name}, "
            "which touches files, the network, raw memory or Python objects"
        )
    kernel = find_implementation(schema, tensors)
    if kernel is None and tensors == "torch":
        kernel = fallback_kernel(schema)
    if kernel is None:
        other = ', or load with tensors="torch"' if tensors == "numpy" else ""
        raise MissingOperatorError(
            f"{schema.full_name} has no kernel for {tensors} tensors; "
            f"supply it with @ivalue.operator{other}"
        )
    is_users = is_user_kernel(schema, kernel)
    return Operation(
        schema, kernel, is_users, user_op_info(schema) if is_users else op_info(schema)
    )


def named_operation(name: str, tensors: Backend = "numpy") -> Operation:
    """Return what runs one of torch's own overloads."""
    schema = find_schema(name)
    assert schema is not None
    return operation_of(schema, tensors)


@contextmanager
def restoring_grad_mode(tensors: Backend = "numpy") -> Iterator[Callable[[bool], None]]:
    """Give what sets the mode of gradients, and afterwards put back the mode that there was."""
    was_enabled = named_operation("aten::is_grad_enabled", tensors).kernel.run()
    enable = named_operation("aten::set_grad_enabled", tensors).kernel.run
    try:
        yield enable
    finally:
        enable(was_enabled)


def is_cheap(operation: Operation, arguments: Sequence[Any], most: int = 4096) -> bool:
    """Whether an operator is sure to handle at most `most` elements, so that it may be folded."""
    cost = operation.info.cost
    return cost is not None and cost(arguments) <= most


def is_runnable(node: Node, tensors: Backend = "numpy") -> bool:
    """Whether a node is structure, or an operator that has an implementation which it may call."""
    if node.kind in STRUCTURAL_KINDS:
        return True
    try:
        find_operation(node, tensors)
    except Error:
        return False
    return True
