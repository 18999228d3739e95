"""Whether a value is of a type, as `expect=` and a script's `isinstance` ask it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch

import ivalue
from ivalue import DType, IValue, WireError
from ivalue.types import DictType, ListType, TensorType, optional
from ivalue.values.known_classes import class_check
from ivalue.values.type_checks import TypeChecker, is_of_type
from tests.values.test_known_classes import ITEMS, TYPES

ROWS = TensorType(DType.float32, (None, 3))


@ivalue.register
@dataclass
class Step:
    size: int
    weights: list[np.ndarray] = field(default_factory=list)
    shape: tuple[int, ...] = ()
    names: Sequence[str] = ()
    rate: float = 1
    folder: PurePosixPath = field(default_factory=PurePosixPath)
    after: "Step | None" = None


def received(value, expect):
    return ivalue.loads(ivalue.dumps(value), expect=expect)


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy, IValue])
@pytest.mark.parametrize(
    ("around", "wanted"),
    [
        (lambda tensor: tensor, ROWS),
        (lambda tensor: tensor, optional(ROWS)),
        (lambda tensor: [tensor] * 9, ListType(ROWS)),
        (lambda tensor: IValue({"w": tensor}), DictType(ivalue.to_type(str), ROWS)),
    ],
)
def test_the_dtype_and_shape_of_a_tensor_type_count(make, around, wanted):
    received(around(make(np.ones((5, 3), np.float32))), wanted)
    for wrong in np.ones((5, 3)), np.ones((5, 4), np.float32), np.ones(3, np.float32):
        with pytest.raises(WireError, match=r"expected Float\(\*, 3\), got (Double|Float)\("):
            received(around(make(wrong)), wanted)


def test_a_dataclass_with_the_declared_fields_passes():
    step = Step(1, [np.ones(1)], (2, 3), ("a",), after=Step(2, names=["b"], rate=0.5))
    assert received([step], list[Step])[0].after.rate == 0.5


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Step("1"), "expected int, got str '1' at size"),
        (Step(1, [None]), r"expected Tensor, got None at weights\[0\]"),
        (Step(1, shape=(1.5,)), r"expected int, got float 1.5 at shape\[0\]"),
        (Step(1, rate=2), "expected float, got int 2 at rate"),
        (Step(1, folder="runs"), "expected PurePosixPath, got str 'runs' at folder"),
        (Step(1, after=Step(None)), "expected int, got None at after.size"),
    ],
)
def test_the_declared_fields_of_a_dataclass_count(step, message):
    with pytest.raises(WireError, match=message):
        received(step, Step)
    received(IValue(step), None)  # only `expect` asks for this


@pytest.mark.parametrize("text", TYPES)
def test_the_shortcuts_agree_with_the_walk(text):
    wanted = ivalue.parse_type(text)
    for item in ITEMS:
        answer = TypeChecker().mismatch(item, wanted) is None
        assert is_of_type(item, wanted) == answer
        assert is_of_type([item] * 9, ListType(wanted)) == answer
        assert answer or not class_check(wanted).one(item) or (item, text) == (True, "Scalar")
