"""The checks by class must agree with conversion and inference item by item."""

import random
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

import ivalue
from ivalue import IValue
from ivalue.values.conversion import _converter
from ivalue.values.known_classes import class_check

Pair = namedtuple("Pair", "left right")
ITEMS = [
    *(None, True, 1, 2**63, 1.5, "a", np.int64(1), np.ones(1), np.array(["a"]), torch.ones(1)),
    *([], [1], [True], [None, 1], [1.5], [[1]], (1, "a"), (1, 2), (1,), (1, [2]), Pair(1, 2)),
    *({}, {"a": 1}, {"a": [1]}, {1: 1}, OrderedDict(a=1), IValue(1)),
]
TYPES = [
    *("int", "float", "bool", "Scalar", "Any", "Tensor", "Tensor?", "int?", "Union(int, str)"),
    *("int[]", "int?[]", "int[]?", "int[][]", "(int, str)", "(int, int)", "(int, int[])"),
    *("Dict(str, int)", "Dict(str, int[])", "t", "PyObject"),
]


def lists():
    chooser = random.Random(0)
    for item in ITEMS:
        for count in 1, 9:
            yield [item] * count
            for other in chooser.sample(ITEMS, 9):
                yield [item] * count + [other]


@pytest.mark.parametrize("text", TYPES)
def test_what_fits_is_left_as_it_is_item_by_item(text):
    item_type = ivalue.parse_type(text)
    fit, convert = class_check(ivalue.types.ListType(item_type)), _converter(item_type, False)
    fitting = list(filter(fit.one, lists()))
    assert fitting or text == "PyObject"
    for items in fitting:
        assert all(convert(item, {}) is item for item in items)


def test_the_inferred_type_does_not_depend_on_how_often_an_item_comes():
    for items in lists():
        assert IValue(items).type is IValue([items[0], *items[-1:], items[0]] * 3).type
        assert IValue(items).type is IValue(items[-2:]).type


def test_shared_lists_are_checked_once():
    value, text = [1] * 9, "int[]"
    for _ in range(20):
        value, text = [value] * 5, text + "[]"
    assert IValue(value, text).payload is value
