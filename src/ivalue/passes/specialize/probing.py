"""Learn the layouts and aliasing of an operator's results, from rules or by running it on zeros.

Rules serve for new tensors on torch, whose layouts have no strides here, and on NumPy for the
costly operators, whose records say how our kernels lay results out. Any other is run, which for a
view or a pass over its operands is about as quick as a rule. Both are sound only where layouts do
not depend on the data, as the record of the operator says.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.calls.registry import Backend
from ivalue.ir.operations import Operation, is_cheap
from ivalue.operators.abstract import abstract_of
from ivalue.passes.layouts import Layout, Probe, arrays_in, has_layout, is_frozen
from ivalue.passes.specialize.assumptions import torch_modes
from ivalue.passes.specialize.terms import Term
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import is_torch_tensor, require_torch, to_torch_constant
from ivalue.tensors.storage import address_of
from ivalue.tensors.tensor_record import UNDEFINED

_SMALL_ELEMENTS = 1 << 22


def may_view(operation: Operation, result: Any, source: Any) -> bool:
    """Whether an array is a view of an argument. An empty view shares no memory, yet is one."""
    if result is source or np.may_share_memory(result, source):
        return True
    return not result.size and not operation.info.gives_new_tensors


def bystanders(operation: Operation, arguments: Sequence[Term]) -> set[Term]:
    """Return the arguments whose layouts can make an operator fail, but not change its result's."""
    ignored = operation.info.layout_ignores
    return set(arguments) - {term for at, term in enumerate(arguments) if at not in ignored}


def signature_of(value: Any) -> Any:
    """Return a hashable stand-in for an argument, in which a tensor counts by its layout."""
    if isinstance(value, (list, tuple)):
        return tuple(map(signature_of, value))
    return Layout.of(value) if has_layout(value) else (type(value), value)


def is_small(operation: Operation, arguments: Sequence[Any]) -> bool:
    """Whether a probe is cheap enough for code that a run may never reach."""
    arrays = [array for argument in arguments for array in arrays_in(argument)]
    if arrays:
        return sum(math.prod(it.shape) for it in arrays if not is_frozen(it)) <= _SMALL_ELEMENTS
    return is_cheap(operation, arguments, _SMALL_ELEMENTS)


def predict(operation: Operation, arguments: Sequence[Any], tensors: Backend) -> Probe | None:
    """Return what the rules of an operator say of its new tensors, without running it."""
    info = operation.info
    is_covered = _is_usual_on_torch if tensors == "torch" else _is_usual_on_numpy
    if not info.gives_new_tensors or info.can_fail or not is_covered(operation, arguments):
        return None
    layouts: list[Layout | list[Layout] | None] = []
    for at, result in enumerate(info.infer(abstract_of(list(arguments)))):
        dtype, shape = getattr(result, "dtype", None), getattr(result, "shape", None)
        if dtype is None or dtype.category == "quantized" or shape is None:
            return None
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            return None
        if tensors == "torch":
            layouts.append(Layout(shape, to_torch_constant(dtype), None))
        elif info.kernel_strides is not None and all(shape):
            order = info.kernel_strides(arguments, shape, at)
            assert order is not None
            layouts.append(Layout.dense(shape, dtype.numpy, order))
        else:
            return None
    return Probe(layouts, frozenset(), False, False, is_predicted=True)


def _is_usual_on_torch(operation: Operation, arguments: Sequence[Any]) -> bool:
    placing = zip(arguments, operation.schema.arguments, strict=False)
    return (
        torch_modes() == (require_torch().float32, False)
        and not any(it.name in ("device", "layout") and given is not None for given, it in placing)
        and all(has_layout(array) for argument in arguments for array in arrays_in(argument))
    )


def _is_usual_on_numpy(operation: Operation, arguments: Sequence[Any]) -> bool:
    """Kernels take other ways for what is sparse, empty or of half precision."""
    if operation.info.kernel_strides is None or arguments[0].__class__ is not np.ndarray:
        return False
    items = (it for given in arguments for it in (given if type(given) is list else [given]))
    return arguments[0].dtype in (np.float32, np.float64) and all(
        has_layout(it) and it.size for it in items if is_tensor(it)
    )


def probe(operation: Operation, arguments: Sequence[Any]) -> Probe | None:
    """Run an operator on examples. Return None if it fails, or if its data could matter."""
    name = operation.schema.name
    if name == "aten::index" and any(it.itemsize == 1 for it in arrays_in(arguments[1])):
        return None  # a mask
    try:
        returned = operation.kernel.run(*arguments)
    except Exception:
        return None
    results = list(returned) if len(operation.schema.returns) > 1 else [returned]
    present = [result for result in results if result is not None and result is not UNDEFINED]
    arrays = [it for result in present for it in (result if type(result) is list else [result])]
    if not all(map(has_layout, arrays)):
        return None
    layouts = list(map(_layouts_of, results))
    first: Any = arguments[0] if arguments else None
    if any(map(is_torch_tensor, arrays)):  # without strides, a run may view what was copied here
        viewed = frozenset(range(0 if operation.info.gives_new_tensors else len(arguments)))
        is_cast = name == "aten::to" and arguments[-1] is None  # no memory format is asked for
        return Probe(layouts, viewed, False, is_cast and returned is first)
    viewed = frozenset(
        at
        for at, argument in enumerate(arguments)
        for source in arrays_in(argument)
        if any(may_view(operation, array, source) for array in arrays)
    )
    starts_alike = (
        operation.info.is_view
        and type(returned) is type(first) is np.ndarray
        and viewed == {0}
        and address_of(returned) == address_of(first)
        and (returned.size, returned.dtype) == (first.size, first.dtype)
    )
    is_reshape = starts_alike and returned.flags.c_contiguous and first.flags.c_contiguous
    return Probe(layouts, viewed, is_reshape, returned is first)


def _layouts_of(result: Any) -> Layout | list[Layout] | None:
    if type(result) is list:
        return list(map(Layout.of, result))
    return Layout.of(result) if has_layout(result) else None
