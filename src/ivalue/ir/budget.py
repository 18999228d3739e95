"""Bound the time and memory of code that runs while a file is being loaded.

Every block and call costs steps. An operator also costs the number of elements that it may read
or write, which is worked out from its arguments before it runs. One whose cost cannot be told
that way is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import LimitError
from ivalue.ir.operations import Operation
from ivalue.operators.kernel_table import Function
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.types import model
from ivalue.values.identity_dict import DICTS

_NODES_PER_STEP = 8
_STEPS_PER_BUILTIN = 4
_STEPS_PER_KERNEL = 64
_BYTES_PER_ELEMENT = 8
_PASSES_OVER_THE_FILE = 16
# Python objects are slower to visit than the elements of an array.
_ELEMENTS_PER_ITEM = 32
_LONGEST_INSPECTED = 16
_READS_PACKED = ("_unpack", "_stride", "_padding", "_dilation", "_groups")

# Loading a file must not reseed the process, nor show it memory that it has not written.
_SEEDING = ("aten::manual_seed", "aten::seed")
_UNINITIALIZED = ("aten::empty", "aten::empty_like", "aten::new_empty")

_Cost = Callable[[Sequence[Any]], float]


class UnboundedCostError(LimitError):
    """An operator was reached whose cost cannot be told before it runs."""


def _leaves(value: Any) -> Iterator[Any]:
    """Yield a value, and the items of a container. What is nested deeper is only referred to."""
    yield value
    if isinstance(value, list | tuple):
        yield from value


def _elements(shape: Sequence[int]) -> int:
    """An empty dimension counts as one, since an operator may reduce it away."""
    return math.prod(filter(None, shape))


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, (list, tuple, *DICTS)):
        return len(value) * _ELEMENTS_PER_ITEM
    return _elements(value.shape) if is_tensor(value) else 0


def _linear(arguments: Sequence[Any]) -> float:
    total = 0
    for argument in arguments:
        is_long = isinstance(argument, list) and len(argument) > _LONGEST_INSPECTED
        if is_long and set(map(type, argument)) <= {int, float, bool}:
            total += _size(argument)
        else:
            total += sum(map(_size, _leaves(argument)))
    return total


def _nested(arguments: Sequence[Any]) -> float:
    """Count everything inside, once for each path to it, and give up past the limit."""
    total, pending, most = 0, list(arguments), limits.current().repeats * _ELEMENTS_PER_ITEM
    while pending:
        value = pending.pop()
        total += _size(value) * (_ELEMENTS_PER_ITEM if is_tensor(value) else 1)
        if total > most:
            return math.inf
        if isinstance(value, DICTS):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
    return total


def _broadcast(arguments: Sequence[Any]) -> float:
    return math.prod(np.broadcast_shapes(*(tuple(it.shape) for it in arguments if is_tensor(it))))


def _counts(arguments: Sequence[Any]) -> list[int]:
    leaves = (leaf for argument in arguments for leaf in _leaves(argument))
    return [max(1, abs(leaf)) for leaf in leaves if type(leaf) is int]


def _product(arguments: Sequence[Any]) -> float:
    sizes = [max(1, _size(argument)) for argument in arguments]
    return math.prod(map(float, [*sizes, *_counts(arguments)[:64]]))


def _shape_at(position: int) -> _Cost:
    return lambda arguments: math.prod(map(float, _counts([arguments[position]])[:64]))


def _range(arguments: Sequence[Any]) -> float:
    # Start, end and step stand in front of the four options of a tensor.
    numbers: list[float] = [abs(number) for number in arguments[:-4]]
    return 2 * max(numbers) / (min(1, numbers[2]) or 1 if len(numbers) > 2 else 1)


def _key_length(arguments: Sequence[Any]) -> float:
    return len(arguments[1]) if isinstance(arguments[1], str) else 0


def _each(cost: _Cost, names: str) -> dict[str, _Cost]:
    return {name if "::" in name else f"aten::{name}": cost for name in names.split()}


_COSTS: dict[str, _Cost] = {
    **_each(
        lambda arguments: 0,
        "len size dim numel append __is__ __isnot__ _unwrap_optional "
        "select slice view expand expand_as t transpose permute squeeze unsqueeze narrow detach "
        "item Int Float Bool IntImplicit FloatImplicit ScalarImplicit is_floating_point "
        "is_contiguous prim::dtype prim::device prim::data prim::layout prim::is_cuda "
        "prim::is_quantized prim::is_sparse prim::requires_grad prim::NumToTensor requires_grad "
        "is_grad_enabled set_grad_enabled device q_scale q_zero_point qscheme",
    ),
    **_each(
        _linear,
        "to type_as cpu clone contiguous reshape flatten cat stack copy fill zero sum mean max min "
        "any all norm linalg_vector_norm cumsum flip tril triu softmax zeros_like ones_like "
        "empty_like full_like rand_like randn_like dequantize int_repr quantize_per_tensor "
        "quantize_per_channel _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor "
        "q_per_channel_scales q_per_channel_zero_points _weight_norm to_mkldnn equal allclose",
    ),
    **_each(_key_length, "__getitem__ _set_item get"),
    **_each(_nested, "tensor as_tensor str format percentFormat hash sort sorted"),
    **_each(_shape_at(0), "zeros ones empty full rand randn _empty_affine_quantized"),
    **_each(_shape_at(0), "hann_window hamming_window prim::rangelist"),
    **_each(_shape_at(1), "new_zeros new_ones new_empty new_full"),
    **_each(_shape_at(2), "linspace logspace"),
    **_each(_range, "arange"),
    **_each(lambda arguments: max(_counts(arguments[:-4])) ** 2, "eye"),
    **_each(_product, "mm mv matmul linear outer repeat tile index_select"),
}
_AMPLIFYING_BUILTINS = _each(_product, "center ljust rjust zfill expandtabs") | {
    # By the values and not the overload, since a graph can claim any type for a value.
    **_each(lambda arguments: _linear(arguments) and _product(arguments), "mul __derive_index"),
    "aten::replace": lambda arguments: _size(arguments[0]) * (1 + _size(arguments[2])),
    "aten::join": lambda arguments: _product(arguments) + _linear(arguments),
    "prim::rangelist": lambda arguments: _ELEMENTS_PER_ITEM * _shape_at(0)(arguments),
}


def cost_of(operation: Operation) -> _Cost | None:
    """Return what bounds the elements that an operator handles, if its arguments tell."""
    schema = operation.schema
    name = schema.name if schema.name.endswith("__") else schema.name.removesuffix("_")
    has_tensors = any(model.TENSOR in (it.type, *it.type.parts) for it in schema.arguments)
    if name.startswith("quantized::") and any(word in name for word in _READS_PACKED):
        return lambda arguments: 0
    if operation.is_users or "prepack" in name or name.startswith("quantized::make_"):
        return _linear
    if operation.traits.is_pointwise:
        return _broadcast
    if operation.kernel.takes_torch and not has_tensors and name in _AMPLIFYING_BUILTINS:
        return _AMPLIFYING_BUILTINS[name]
    if name == "aten::slice" and not has_tensors:
        return _linear
    return _COSTS.get(name, _linear if operation.kernel.takes_torch else None)


def is_cheap(operation: Operation, arguments: Sequence[Any], most: int = 4096) -> bool:
    """Whether an operator is sure to handle at most `most` elements, so that it may be folded."""
    cost = cost_of(operation)
    return cost is not None and cost(arguments) <= most


class Budget:
    """The steps and elements that are left. `stored_bytes` is the size of the file being loaded."""

    def __init__(self, stored_bytes: int) -> None:
        self._limits = limits.current()
        self._steps: float = self._limits.load_steps
        floor = self._limits.inflation_floor_bytes // _BYTES_PER_ELEMENT
        self._elements: float = floor + stored_bytes * _PASSES_OVER_THE_FILE

    def enter_block(self, nodes: int) -> None:
        self._steps -= 1 + nodes / _NODES_PER_STEP
        if self._steps < 0:
            raise self._limits.exceeded("load_steps", "the work done while loading")

    def spend(self, elements: float) -> None:
        self._elements -= elements
        if not self._elements >= 0:
            raise self._limits.exceeded("inflation_floor_bytes", "the data made while loading")

    def metered(self, operation: Operation) -> Function:
        """Return a function that pays for an operator, and then runs it."""
        name, run = operation.schema.name, operation.kernel.run
        cost = None if name in _SEEDING else cost_of(operation)
        steps = _STEPS_PER_BUILTIN if operation.kernel.takes_torch else _STEPS_PER_KERNEL

        def pay_and_run(*arguments: Any) -> Any:
            if cost is None:
                raise UnboundedCostError(
                    f"{operation.schema.full_name} may not run while a file is being loaded, "
                    "because its cost cannot be bounded"
                )
            self.enter_block(steps * _NODES_PER_STEP)
            self.spend(cost(arguments))
            result = run(*arguments)
            if name in _UNINITIALIZED and is_torch_tensor(result):
                result.detach().zero_()
            return result

        return pay_and_run

    def metered_output(self, function: Function) -> Function:
        """Like `metered`, for a helper that spells out all of its arguments."""

        def pay_and_run(*arguments: Any) -> Any:
            self.enter_block(_STEPS_PER_KERNEL * _NODES_PER_STEP)
            self.spend(_ELEMENTS_PER_ITEM * _nested(arguments))
            return function(*arguments)

        return pay_and_run
