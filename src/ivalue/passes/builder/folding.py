"""Compute a pure operator ahead of the run, where its arguments are small constants."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.ir.operations import operation_of
from ivalue.operators.records import LIST_OPERATORS
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.handles import Handle, Tensor, Unknown, leaves
from ivalue.passes.constant_folding import run_if_cheap
from ivalue.types.sizes import SymInt

NOT_FOLDED: Any = object()
# Larger weights keep their identity, and so their names, and are not stored a second time.
_MOST_ELEMENTS = 4096


def folded(schema: Schema, arguments: list[Handle]) -> Any:
    """Return the list of results, or NOT_FOLDED."""
    moves_items = not schema.is_mutable and schema.full_name in LIST_OPERATORS
    fixed = [it for it in arguments if not isinstance(it, list)] if moves_items else arguments
    if not all(map(_is_small_constant, leaves(fixed))):
        return NOT_FOLDED
    try:
        operation = operation_of(schema, "numpy")
        if moves_items:
            if schema.name == "aten::mul" and len(arguments[0]) * arguments[1] > _MOST_ELEMENTS:
                return NOT_FOLDED
            return [operation.kernel.run(*arguments)]
        results = run_if_cheap(operation, list(map(_payload, arguments)))
    except Exception:  # the run raises it, if it gets there
        return NOT_FOLDED
    arrays = [it for it in leaves(results) if isinstance(it, np.ndarray)]
    if not results or any(it.size > _MOST_ELEMENTS for it in arrays):
        return NOT_FOLDED
    for array in arrays:
        if not any(array is it for it in leaves(list(map(_payload, arguments)))):
            array.flags.writeable = False
    return list(results)


def _is_small_constant(handle: Handle) -> bool:
    if isinstance(handle, Tensor):
        return handle.constant is not None and handle.constant.size <= _MOST_ELEMENTS
    return not isinstance(handle, SymInt | Unknown)


def _payload(handle: Handle) -> Any:
    if isinstance(handle, list | tuple):
        return (list if isinstance(handle, list) else tuple)(map(_payload, handle))
    return handle.constant if isinstance(handle, Tensor) else handle
