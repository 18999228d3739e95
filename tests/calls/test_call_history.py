"""An operator that has compiled some calls answers any call as a new one does."""

import copy
import enum
import random

import numpy as np
import pytest
import torch

import ivalue
from ivalue import Cell, IValue
from ivalue.calls.overloads import Operator, Overload
from ivalue.calls.registry import schemas_of
from ivalue.tensors.info import TensorInfo, set_tensor_info

NAMES = [
    *("add", "sub", "rsub", "mul", "div", "pow", "square", "neg", "exp", "sqrt", "lt", "maximum"),
    *("bitwise_and", "logical_or", "gcd", "add_", "t", "cat", "len", "__getitem__"),
]


class Level(enum.IntEnum):
    ONE = 1


def wrapped(number):
    set_tensor_info(array := np.array(number), TensorInfo(is_wrapped_number=True))
    return array


def copies(*values):
    return [lambda value=value: copy.deepcopy(value) for value in values]


def inside(holder, makers):
    return [lambda make=make: holder(make()) for make in makers]


DTYPES = "f4", "f8", "i8", "i4", "?", "f2", "u1", "c8", ">f4", ">i8"
ARRAYS = [
    *copies(*[np.full(shape, 2.5).astype(dtype) for dtype in DTYPES for shape in (2, (), (2, 2))]),
    *copies(np.ma.masked_equal([1.0, 2], 2), np.array(["a"]), np.ones(0, "f4"), np.ones(3, "f4")),
    *inside(wrapped, copies(2.5, 2)),
]
TENSORS = copies(torch.ones(2), torch.tensor(2), torch.nn.Parameter(torch.ones(2)))
NUMBERS = copies(1, 0, -1, True, 1.0, 2.5, 2**63, 1j, np.float32(2), Level.ONE, None)
PAIRS = inside(lambda item: [np.ones(2, "f4"), item], [*ARRAYS[:9], *TENSORS, *NUMBERS])
LISTS = [*copies([1, 2], [], [1, True], [1, 2.5], (1, 2), [1, Cell(2)], [1, IValue(2)]), *PAIRS]
CELLS = inside(Cell, [*ARRAYS, *TENSORS, *inside(IValue, ARRAYS[:3]), *NUMBERS[:2]])
BOXES = inside(IValue, [*ARRAYS[:12], *TENSORS, *NUMBERS[:6]])


def families(declared):
    if "[" in str(declared):
        return [LISTS, PAIRS]
    return [ARRAYS, ARRAYS, CELLS, BOXES, TENSORS] if "Tensor" in str(declared) else [NUMBERS]


def shown(value):
    if isinstance(value, Cell):
        with value.borrow_mut() as content:  # which fails if the call left a borrow
            return "cell", shown(content)
    if isinstance(value, np.ndarray):
        return type(value), value.dtype.str, value.shape, repr(value.tolist())
    return [*map(shown, value)] if isinstance(value, list | tuple) else repr(value)


def outcome(operator, makers):
    arguments = [make() for make in makers]
    try:
        result = operator(*arguments)
    except ivalue.Error as error:
        return type(error)
    cells = [each for each in arguments if isinstance(each, Cell) and isinstance(result, Cell)]
    return shown(result), shown(arguments), [result.aliases(cell) for cell in cells]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_earlier_calls_change_no_outcome(name):
    chance, compiled = random.Random(name), 0
    schemas = schemas_of(f"aten::{name}")[:3]
    for _ in range(30):
        schema = chance.choice(schemas)
        new, given = chance.choice([(Operator, schema.name), (Overload, schema)])
        required = [each for each in schema.arguments if not each.has_default]
        kinds = [chance.choice(families(each.type)) for each in required]
        usual = [chance.choice(kind[: chance.choice([1, 1, 12])]) for kind in kinds]
        used = new(given)
        general = used.__call__
        for _ in range(2):
            outcome(used, usual)
        compiled += used.__call__ is not general
        for _ in range(8):
            pairs = zip(usual, kinds, strict=True)
            makers = [chance.choice([make, chance.choice(kind)]) for make, kind in pairs]
            assert outcome(used, makers) == outcome(new(given), makers), schema
    assert compiled
