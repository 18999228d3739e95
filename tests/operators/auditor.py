"""Compare the record of each operator that torch runs with what torch and our kernel do."""

import contextlib
import itertools
import warnings
from collections import defaultdict

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import ivalue
from ivalue.calls.registry import find_schema
from ivalue.ir.operations import named_operation
from ivalue.operators.abstract import abstract_of
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.op_info import op_info
from ivalue.passes.specialize.predicting import described, predict
from ivalue.passes.torch_strides import laid_out
from ivalue.passes.unknown_aliasing import is_unknown
from ivalue.tensors.bridge import from_torch_constant
from ivalue.tensors.storage import storage_key
from tests.kernels.mirror import copied, is_plain, is_tensor, run_torch, twins
from tests.operators.probing import false_claims
from tests.operators.type_rules import rule_facts

CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def arrays(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, np.ndarray)]


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if is_tensor(leaf)]


def layouts(value):
    def layout(array):
        steps = [step for size, step in zip(array.shape, array.strides, strict=True) if size > 1]
        return array.shape, array.dtype, steps if array.size else None

    return [layout(array) for array in arrays(value)]


def viewed_by_ours(result, arguments):
    keys = {storage_key(array) for array in arrays(result) if array.size}
    return {at for at, it in enumerate(arguments) if keys & set(map(storage_key, arrays(it)))}


def viewed_by_torch(result, arguments):
    return {
        at
        for at, argument in enumerate(arguments)
        for source in tensors(argument)
        if any(torch._C._is_alias_of(it, source) for it in tensors(result) if is_plain(it))
    }


def shared_with(positions, arguments):
    """A sample may pass one storage in several places."""
    return viewed_by_torch([arguments[at] for at in positions], arguments) | set(positions)


def snapshot(arguments):
    def data(leaf):
        return copied(leaf).tobytes() if is_tensor(leaf) else leaf.tobytes()

    return [[(it.shape, data(it)) for it in tensors(each) + arrays(each)] for each in arguments]


def changed(before, after):
    return {at for at, (old, new) in enumerate(zip(before, after, strict=True)) if old != new}


def for_kernel(schema, arguments):
    def code(value):
        return from_torch_constant(value).code if isinstance(value, CONSTANTS) else value

    return schema.binder.convert(tree_map(code, twins(arguments)))


def is_pure_now(info, arguments):
    return info.is_pure_unless is not None and not arguments[info.is_pure_unless]


def refilled(values, number):
    for array in arrays(values):
        array[...] = np.array(number).astype(array.dtype)
    return values


class Auditor(TorchDispatchMode):
    """Collects `faults` by overload and kind, and the overloads that it has `seen`."""

    def __init__(self):
        super().__init__()
        self.faults, self.seen = defaultdict(list), set()
        self.turns = itertools.count()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, find_schema(operator.name())
        given = tensors((args, kwargs))
        is_fit = all(is_plain(it) and not (it.is_conj() or it.is_neg()) for it in given)
        if not (is_fit and schema and op_info(schema).has_record) or kwargs.get("generator"):
            return run_torch(operator, args, kwargs)
        info = op_info(schema)
        rest = [kwargs.get(it.name, it.default) for it in schema.arguments[len(args) :]]
        arguments, copies = [*args, *rest], []
        if (kernel := find_kernel(schema.full_name)) is not None:
            with contextlib.suppress(ivalue.Error):
                copies = [for_kernel(schema, arguments) for _ in range(3)]
        before, random_state = snapshot(arguments), torch.get_rng_state()
        theirs = run_torch(operator, args, kwargs)
        try:
            facts = list(self.of_torch(info, arguments, theirs, before, random_state))
            if copies:
                with np.errstate(all="ignore"):
                    facts += self.of_kernel(info, kernel.run, arguments, theirs, *copies)
        except Exception as error:  # the caller would swallow it
            facts = [(repr(error), False)]
        self.seen.add(schema.full_name)
        for name in (name for name, holds in facts if not holds):
            call = tree_map(lambda it: (*it.shape, it.stride()) if is_tensor(it) else it, arguments)
            self.faults[schema.full_name, name].append(str(call)[:200])
        return theirs

    def of_torch(self, info, arguments, result, before, random_state):
        is_training = info.is_pure_unless is not None and bool(arguments[info.is_pure_unless])
        written = info.writes + info.statistics * (is_training or bool(info.writes))
        yield (
            "torch writes",
            changed(before, snapshot(arguments)) <= shared_with(written, arguments),
        )
        yield (
            "torch aliases",
            viewed_by_torch(result, arguments) <= shared_with(info.aliases, arguments),
        )
        if info.is_pure or (info.is_pure_unless is not None and not is_training):
            yield "torch draws", random_state.equal(torch.get_rng_state())
        if info.keeps_layouts:
            yield (
                "torch resizes",
                [it.shape for it in tensors(arguments[0])] == [s for s, _ in before[0]],
            )

    def of_kernel(self, info, run, arguments, theirs, real, zeros, wild):
        before, types, name = snapshot(real), abstract_of(real), info.schema.full_name
        given = described(list(real))
        try:
            ours = run(*real)
        except Exception:  # tests/kernels judges refusals
            return
        yield from rule_facts(info, types, [ours, theirs], next(self.turns))
        written = info.writes + info.statistics
        yield "kernel writes", changed(before, snapshot(real)) <= shared_with(written, arguments)
        yield "kernel aliases", viewed_by_ours(ours, real) <= shared_with(info.aliases, arguments)
        if info.cost is not None and info.gives_new_tensors and not info.is_query:
            yield "cost", all(it.size <= max(1, info.cost(real)) for it in arrays(ours))
        if info.strides is not None and not (info.writes or viewed_by_torch(theirs, arguments)):
            arranged = laid_out(info.strides, real, ours)
            is_claimed = not any(map(is_unknown, arrays(arranged)))
            yield "strides", not is_claimed or has_torch_strides(arranged, theirs)
        if info.is_static and (info.writes or info.is_pure or is_pure_now(info, arguments)):
            operation = named_operation(name)._replace(info=info)
            if predicted := predict(operation, given, "numpy"):
                yield from ((it, False) for it in false_claims(operation, given, predicted))
        has_mask = info.schema.name == "aten::index" and any(
            it.itemsize == 1 for it in arrays(real[1])
        )
        if info.writes or not (info.is_static or info.is_query or not info.can_fail) or has_mask:
            return
        for values in refilled(zeros, 0), refilled(wild, -1000):
            try:
                other = run(*values)
            except Exception:
                yield "fails on data", info.can_fail
                continue
            if info.is_static:
                yield "layout depends on data", layouts(other) == layouts(ours)
                yield (
                    "aliasing depends on data",
                    viewed_by_ours(other, values) == viewed_by_ours(ours, real),
                )
            if info.is_query:
                yield "reads data", ivalue.diff(other, ours) == []


def has_torch_strides(ours, theirs):
    return all(
        step == stride * array.itemsize
        for array, tensor in zip(arrays(ours), tensors(theirs), strict=False)
        if array.size and array.shape == tensor.shape
        for size, step, stride in zip(array.shape, array.strides, tensor.stride(), strict=True)
        if size > 1
    )


def permuted(tensor, turn):
    """Return an equal tensor whose dimensions lie in another order: reversed, or channels last."""
    if not (is_tensor(tensor) and is_plain(tensor)) or tensor.dim() < 2:
        return tensor
    order = [0, *range(2, tensor.dim()), 1] if turn else [*reversed(range(tensor.dim()))]
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist())


@contextlib.contextmanager
def auditing(auditor):
    """In inference mode torch hands over composite operators whole, as archives call them."""
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(), auditor:
        yield
