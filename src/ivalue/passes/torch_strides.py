"""Lay the results of NumPy kernels out as torch does, for code that can tell the difference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.ir.operations import Operation
from ivalue.operators.kernel_table import Function, Kernel
from ivalue.operators.strides import StrideRule, arrays_among, contiguous
from ivalue.passes import unknown_aliasing

ALWAYS_VIEWS = ("aten::view", "aten::view_as", "aten::_unsafe_view")


def laid_out(
    rule: StrideRule | None, arguments: Sequence[Any], result: Any, position: int = 0
) -> Any:
    """Return a kernel's new results with the strides of `rule`, or else marked as unknown."""
    if type(result) in (tuple, list):
        return type(result)(laid_out(rule, arguments, item, at) for at, item in enumerate(result))
    if type(result) is not np.ndarray or result.ndim < 2:
        return result
    operands = arrays_among(arguments)
    if result.size and any(np.may_share_memory(result, it) for it in operands):
        return result
    order = rule and rule(arguments, result.shape, position)
    if order and not (ordered := result.transpose(order)).flags.c_contiguous:
        result = ordered.copy().transpose(np.argsort(order))
    if order is None or (
        rule is not contiguous and any(map(unknown_aliasing.is_unknown, operands))
    ):
        unknown_aliasing.mark_unknown([result])
    return result


def with_stride_rule(operation: Operation, run: Function) -> Function:
    """Return what runs an operator so that a model sees torch's aliasing, or gets an error."""
    info = operation.info
    if operation.kernel.is_builtin or info.is_query:
        return run
    if info.writes:
        return partial(_write, run, info.writes)
    if info.is_lazy_view:
        return partial(_conjugate, run)
    if info.reads_storage:
        return partial(_address, run)
    if info.depends_on_strides:
        return partial(_reshape, run, operation.schema.name)
    if info.is_view and info.strides is None:
        return run
    return lambda *arguments: laid_out(info.strides, arguments, run(*arguments))


def _write(run: Function, targets: Sequence[int], *arguments: Any) -> Any:
    unknown_aliasing.check_write(arrays_among([arguments[at] for at in targets]))
    return run(*arguments)


def _conjugate(run: Function, source: Any) -> Any:
    result = run(source)
    if isinstance(source, np.ndarray) and source.dtype.kind == "c":
        unknown_aliasing.link(source, result)
        unknown_aliasing.mark_unknown([result])
    return result


def _address(run: Function, *arguments: Any) -> Any:
    unknown_aliasing.check_addressed(arguments[0])
    return run(*arguments)


def _reshape(run: Function, name: str, source: Any, *options: Any) -> Any:
    if not unknown_aliasing.is_unknown(source):
        return run(source, *options)
    if name in ALWAYS_VIEWS:
        try:
            return run(source, *options)
        except OperatorError:  # torch's strides allowed it, or the model would never have run
            result = run(source.copy(), *options)
    else:
        result = run(source, *options)
        if name != "aten::contiguous" and unknown_aliasing.only_splits(source.shape, result.shape):
            return result
        result = result.copy("K") if np.may_share_memory(result, source) else result
    unknown_aliasing.link(source, result)
    if name != "aten::contiguous":
        unknown_aliasing.mark_unknown([result])
    return result


def with_torch_strides(operation: Operation) -> Operation:
    """Return an operation whose kernel follows the rule in its record, in both its stages."""
    kernel, rule = operation.kernel, operation.info.strides
    if (run := with_stride_rule(operation, kernel.run)) is kernel.run:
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
