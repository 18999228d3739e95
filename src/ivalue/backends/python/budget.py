"""Bound the time and memory of code that runs while a file is being loaded.

Every block and call costs steps. An operator also costs the number of elements that it may read
or write, which is worked out from its arguments before it runs. One whose cost cannot be told
that way is refused.
"""

from __future__ import annotations

from typing import Any

from ivalue import limits
from ivalue.errors import LimitError
from ivalue.ir.operations import Operation
from ivalue.operators import costs
from ivalue.operators.kernel_table import Function
from ivalue.tensors.bridge import is_torch_tensor

_NODES_PER_STEP = 8
_STEPS_PER_BUILTIN = 4
_STEPS_PER_KERNEL = 64
_BYTES_PER_ELEMENT = 8
_PASSES_OVER_THE_FILE = 16


class UnboundedCostError(LimitError):
    """An operator was reached whose cost cannot be told before it runs."""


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
        run, cost = operation.kernel.run, operation.info.cost
        steps = _STEPS_PER_BUILTIN if operation.kernel.is_builtin else _STEPS_PER_KERNEL

        def pay_and_run(*arguments: Any) -> Any:
            if cost is None:
                raise UnboundedCostError(
                    f"{operation.schema.full_name} may not run while a file is being loaded, "
                    "because its cost cannot be bounded"
                )
            self.enter_block(steps * _NODES_PER_STEP)
            self.spend(cost(arguments))
            result = run(*arguments)
            if operation.info.is_uninitialized and is_torch_tensor(result):
                result.detach().zero_()
            return result

        return pay_and_run

    def metered_output(self, function: Function) -> Function:
        """Like `metered`, for a helper that spells out all of its arguments."""

        def pay_and_run(*arguments: Any) -> Any:
            self.enter_block(_STEPS_PER_KERNEL * _NODES_PER_STEP)
            self.spend(costs.ELEMENTS_PER_ITEM * costs.nested(arguments))
            return function(*arguments)

        return pay_and_run
