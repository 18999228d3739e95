"""Learn the layouts and aliasing of an operator's results, from its rule or by running it on zeros.

Rules give no strides and check no arguments. Code for NumPy relies on both, as it calls NumPy
without the kernel's checks, so there the kernel is run. That is sound only where layouts do not
depend on the data, as the record of the operator says. Nothing is assumed about any other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.ir.operations import Operation, is_cheap
from ivalue.operators.abstract import abstract_of
from ivalue.passes.layouts import Layout, Probe, arrays_in, has_layout, is_frozen
from ivalue.passes.specialize.assumptions import torch_modes
from ivalue.passes.specialize.terms import Term
from ivalue.tensors.bridge import is_torch_tensor, require_torch, to_torch_constant
from ivalue.tensors.storage import address_of
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types.dtypes import DType
from ivalue.types.model import TensorType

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


def predict(operation: Operation, arguments: Sequence[Any]) -> Probe | None:
    """Return what the operator's rule says of new tensors on torch, where layouts have no strides.

    Unlike a probe, this does not show that the call succeeds.
    """
    info, torch = operation.info, require_torch()
    if not info.gives_new_tensors or info.can_fail or torch_modes() != (torch.float32, False):
        return None
    placing = zip(arguments, operation.schema.arguments, strict=False)
    if any(it.name in ("device", "layout") and given is not None for given, it in placing):
        return None
    if not all(has_layout(array) for argument in arguments for array in arrays_in(argument)):
        return None
    layouts: list[Layout | list[Layout] | None] = []
    for result in info.infer(abstract_of(list(arguments))):
        match result:
            case TensorType(DType() as dtype, tuple(shape)) if dtype.category != "quantized":
                sizes = tuple(size for size in shape if isinstance(size, int) and size >= 0)
                if sizes == shape:
                    layouts.append(Layout(sizes, to_torch_constant(dtype), None))
                    continue
        return None
    return Probe(layouts, frozenset(), False, False)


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
