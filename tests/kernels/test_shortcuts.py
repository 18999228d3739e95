"""`Kernel.shaped` and `out=` give what the plain kernel gives, on any layout and dtype."""

import random

import numpy as np
import pytest

import ivalue
from ivalue.calls.registry import find_schema
from ivalue.operators.kernel_table import all_kernels

DTYPES = ["float32", "float32", "float64", "float16", "int64", "int32", "uint8", "bool"]
CHOICES = {
    "Scalar": [1, 1, 2, 0.5, -1, 300, True],
    "Scalar?": [None, 0, 1.5],
    "int": [0, 1, -1, 2],
    "bool": [False, True],
    "str?": [None, "floor", "trunc"],
    "int[]": [[0], [-1], [1, 2], [2, 3, 3], []],
    "int[]?": [None, [0], [-1], [0, 1]],
    "int?": [None],
}
NAMES = [name for name, kernel in all_kernels().items() if kernel.shaped or kernel.takes_out]


class Tensor:
    """A layout, of which any number of arrays can be made."""

    def __init__(self, chance, dtype):
        self.dtype = dtype if chance.random() < 0.8 else chance.choice(DTYPES)
        self.shape = chance.choice([(3, 3), (3, 3), (2, 3, 3), (3,), (3, 1), ()])
        self.layout = chance.choice(["plain", "plain", "transposed", "gapped", "constant"])
        self.values = np.reshape(chance.choices([-3, -0.5, 0, 1, 2.5, 7], k=18), -1)

    def array(self, is_example=False):
        values = self.values[: np.prod(self.shape, dtype=int)].reshape(self.shape)
        if self.layout == "gapped":
            array = np.zeros((*self.shape, 2), self.dtype)[..., 0]
        else:
            array = np.zeros(self.shape, self.dtype, "F" if self.layout == "transposed" else "C")
        if not is_example or self.layout == "constant":
            array[...] = values
        array.flags.writeable = self.layout != "constant"
        return array


def drawn(chance, schema):
    dtype, plan = chance.choice(DTYPES), []
    for argument in schema.arguments:
        spelled = str(argument.type).replace("SymInt", "int").replace("ScalarType", "int")
        if spelled == "Tensor[]":
            plan.append([Tensor(chance, dtype), Tensor(chance, dtype)])
        elif spelled == "Tensor":
            plan.append(Tensor(chance, dtype))
        elif spelled in CHOICES:
            plan.append(chance.choice(CHOICES[spelled]))
        else:
            plan.append(argument.default if argument.has_default else 0.5)
    return plan


def made(plan, is_example=False):
    if isinstance(plan, list):
        return [made(item, is_example) for item in plan]
    return plan.array(is_example) if isinstance(plan, Tensor) else plan


def substituted(value, examples, actual):
    """Return `value` with the actual arguments in place of the examples."""
    for example, replacement in zip(examples, actual, strict=True):
        if isinstance(example, list):
            value = substituted(value, example, replacement)
        elif value is example and isinstance(value, np.ndarray):
            return replacement
    if isinstance(value, list | tuple):
        return type(value)(substituted(item, examples, actual) for item in value)
    return value


def steps(array):
    return [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]


def assert_same(found, expected, call):
    assert ivalue.diff(found, expected) == [], call
    if isinstance(expected, np.ndarray):
        assert type(found) is np.ndarray, call
        assert not expected.size or steps(found) == steps(expected), call


def spares(arguments, expected):
    """Yield the positions of the arguments that a result could be written into."""
    for at, x in enumerate(arguments):
        if isinstance(x, np.ndarray) and isinstance(expected, np.ndarray) and x.flags.writeable:
            layouts = [(each.dtype, each.shape, each.strides) for each in (x, expected)]
            yield from [at] * (layouts[0] == layouts[1])


def check(kernel, plan, expected, described):
    for at in spares(made(plan), expected) if kernel.takes_out else ():
        arguments = made(plan)
        assert_same(kernel.run(*arguments, out=arguments[at]), expected, described)
    examples = made(plan, is_example=True)
    if kernel.shaped is None or (call := kernel.shaped(*examples)) is None:
        return
    operands = substituted(call.arguments, examples, made(plan))
    assert_same(call.function(*operands), expected, described)
    for at in spares(operands, expected) if call.takes_out else ():
        operands = substituted(call.arguments, examples, made(plan))
        if operands[at] is not call.arguments[at]:
            assert_same(call.function(*operands, out=operands[at]), expected, described)


@pytest.mark.parametrize("shard", range(8))
def test_shortcuts_change_no_result(shard):
    chance, count = random.Random(shard), 0
    with np.errstate(all="ignore"):
        for name in NAMES[shard::8] * 40:
            kernel, plan = all_kernels()[name], drawn(chance, find_schema(name))
            try:
                expected = kernel.run(*made(plan))
            except Exception:
                continue
            check(kernel, plan, expected, (name, made(plan)))
            count += 1
    assert count > 300
