"""Lay the results of NumPy kernels out as torch does, for code that can tell the difference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.ir.operations import Operation
from ivalue.operators.kernel_table import Function, Kernel
from ivalue.operators.strides import StrideRule


def laid_out(rule: StrideRule, arguments: Sequence[Any], result: Any, position: int = 0) -> Any:
    """Return what a kernel returned, with the strides of `rule`. Only what differs is copied."""
    if type(result) is tuple:
        return tuple(laid_out(rule, arguments, item, at) for at, item in enumerate(result))
    if type(result) is not np.ndarray or result.ndim < 2:
        return result
    order = list(rule(arguments, result.shape, position))
    ordered = result.transpose(order)
    return result if ordered.flags.c_contiguous else ordered.copy().transpose(np.argsort(order))


def with_stride_rule(operation: Operation, run: Function) -> Function:
    rule, info = operation.info.strides, operation.info
    if rule is None or info.writes:
        return run

    def run_laid_out(*arguments: Any) -> Any:
        result = run(*arguments)
        is_view = info.aliases and _views_an_operand(result, arguments)
        return result if is_view else laid_out(rule, arguments, result)

    return run_laid_out


def _views_an_operand(result: Any, arguments: Sequence[Any]) -> bool:
    lists = (it if isinstance(it, list) else [it] for it in arguments)
    arrays = (it for items in lists for it in items if isinstance(it, np.ndarray))
    return any(np.may_share_memory(result, array) for array in arrays)


def with_torch_strides(operation: Operation) -> Operation:
    """Return an operation whose kernel follows the rule in its record, in both its stages."""
    kernel, rule = operation.kernel, operation.info.strides
    if (run := with_stride_rule(operation, kernel.run)) is kernel.run or rule is None:
        return operation
    if (first_stage := kernel.prepare) is None:
        return operation._replace(kernel=Kernel(run))

    def prepare(*fixed: Any) -> Function:
        stage = first_stage(*fixed)

        def run_stage(*operands: Any) -> Any:
            arguments = list(fixed)
            for at, operand in zip(kernel.varying, operands, strict=True):
                arguments.insert(at, operand)
            return laid_out(rule, arguments, stage(*operands))

        return run_stage

    return operation._replace(kernel=Kernel(run, prepare=prepare, varying=kernel.varying))
