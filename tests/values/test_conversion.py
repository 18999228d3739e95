"""Inference, and conversion that a type directs."""

import enum
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import ivalue
from ivalue import IValue

Pair = namedtuple("Pair", "left right")


class Level(enum.IntEnum):
    HIGH = 2


class Mixed(enum.Enum):
    A = 1
    B = "b"


values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text("ab", max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text("ab", max_size=1), inner, max_size=2)
    ),
    max_leaves=8,
)


@given(values)
def test_inference_agrees_with_torch_wherever_that_has_an_answer(value):
    boxed, theirs = IValue(value), torch._C._jit_try_infer_type(value)
    assert boxed.payload is value
    assert IValue(value, boxed.type).payload is value
    if theirs.success():
        assert str(boxed.type) == theirs.type().annotation_str
    else:
        assert "Any" in str(boxed.type) or "[]" in repr(value) or "{}" in repr(value)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([], "List[Any]"),
        ({}, "Dict[Any, Any]"),
        ([1, 2.0], "List[Any]"),
        ([1, True], "List[Any]"),
        ([[1], [None]], "List[Any]"),
        ([[], None, [1]], "List[Optional[List[int]]]"),
        ([([], 1), (["a"], None)], "List[Tuple[List[str], Optional[int]]]"),
        ({"a": {}, "b": {1: [[]]}, "c": {2: [[0.5]]}}, "Dict[str, Dict[int, List[List[float]]]]"),
        ([IValue([], "int[]")], "List[List[int]]"),
        ([2**70], "List[PyObject]"),
    ],
)
def test_inference_where_torch_gives_up(value, text):
    assert str(IValue(value).type) == text


@pytest.mark.parametrize(
    ("value", "payload"),
    [
        (np.float32(1.5), 1.5),
        (np.float64(2), 2.0),
        (ml_dtypes.bfloat16(2), 2.0),
        (np.uint8(3), 3),
        (np.True_, True),
        (np.str_("a"), "a"),
        (Level.HIGH, 2),
        (torch.float32, 6),
        (torch.sparse_coo, 1),
        (Pair([np.int64(1)], OrderedDict(a=np.int8(1))), Pair([1], OrderedDict(a=1))),
    ],
)
def test_scalars_become_pythons_own(value, payload):
    assert repr(IValue(value).payload) == repr(payload)


def test_a_value_with_no_form_is_named_by_its_path():
    assert IValue.try_from(object()) is IValue.try_from(Mixed.A) is None
    with pytest.raises(
        ivalue.ConversionError, match=r"object has no IValue form.* at \['a'\]\[1\]"
    ):
        IValue({"a": [1, object()]})
    assert IValue.opaque(print).to_opaque() is print


ACCEPTED = [
    ("int", True, 1),
    ("int", np.int64(3), 3),
    ("int", np.float32(2), 2),
    ("int", torch.tensor([4]), 4),
    ("int", torch.bfloat16, 15),
    ("int", torch.channels_last, 2),
    ("float", 2, 2.0),
    ("float", np.ones((1, 1), np.float16), 1.0),
    ("bool", 1, True),
    ("complex", 2, 2 + 0j),
    ("Scalar", True, True),
    ("Scalar", 2**63, 2**63),
    ("str", b"a", "a"),
    ("Device", "cuda:1", ivalue.Device("cuda", 1)),
    ("Tensor", None, ivalue.UNDEFINED),
    ("int[]", (1, True), [1, 1]),
    ("int[]", range(2), [0, 1]),
    ("float[]", np.arange(2), [0.0, 1.0]),
    ("int[2]", 3, [3, 3]),
    ("int[2]", [1, 2, 3], [1, 2, 3]),
    ("float[2]", 0.5, [0.5, 0.5]),
    ("int[2]?", 3, [3, 3]),
    ("int[2]?", None, None),
    ("(int, float)", [1, 2], (1, 2.0)),
    ("Dict(str, float)", OrderedDict(a=1), OrderedDict(a=1.0)),
    ("Union(float, str)", "a", "a"),
    ("Union(int[], str)", [], []),
    ("t[]", (1,), [1]),
]
REFUSED = {
    "int": [1.0, 1.5, np.float64(1), np.float32(1.5), torch.tensor(1.5), 2**63, "1", None],
    "float": [1j, 2**53 + 1, "1", np.ones(2)],
    "bool": [None, 2, "a", []],
    "Scalar": [2**64, np.ones(1), None],
    "str": [1, b"\xff"],
    "Device": [0, "gpu", "cuda:-1"],
    "Tensor": [1.0, [1.0], np.array(["a"]), np.ma.masked_array([1], [True])],
    "int[]": [3, "12", [1.5], [2**63]],
    "float[2]": [1],
    "bool[2]": [True],
    "Tensor[]": [[None], np.ones(2)],
    "(int, int)": [(1,), (1, 2, 3)],
    "Dict(str, int)": [None, {1: 1}],
    "Dict(int, int)": [{1: 1, torch.uint8: 2, False: 3}],
    "Union(float, str)": [1],
    "__torch__.A": [ivalue.Object("__torch__.B")],
}


@pytest.mark.parametrize(("wanted", "value", "payload"), ACCEPTED)
def test_directed_conversion(wanted, value, payload):
    converted = IValue(value, wanted)
    assert repr(converted.payload) == repr(payload)
    assert converted.kind is IValue(payload).kind


@pytest.mark.parametrize("wanted", REFUSED)
def test_no_conversion_loses_information(wanted):
    for value in REFUSED[wanted]:
        with pytest.raises(ivalue.ConversionError):
            IValue(value, wanted)


@pytest.mark.parametrize(
    ("value", "wanted", "text"),
    [
        (3, "int?", "int"),
        (None, "int?", "NoneType"),
        (3, "int[2]", "List[int]"),
        ([], "Union(int[], str)", "List[int]"),
        (IValue([], "str[]"), "Any", "List[str]"),
        (2.0, "Scalar", "float"),
        ([None], "Tensor?[]", "List[Optional[Tensor]]"),
    ],
)
def test_the_type_is_the_one_that_fits(value, wanted, text):
    assert str(IValue(value, wanted).type) == text


def test_errors_give_what_came_and_where():
    with pytest.raises(ivalue.ConversionError) as caught:
        IValue({"crop": [1, "3"]}, "Dict(str, int[]?)")
    assert str(caught.value) == "expected int, got str '3' at ['crop'][1]"
    assert caught.value.path == ("crop", 1)


def test_numbers_as_tensors():
    tensor = IValue(1.0, "Tensor", numbers_as_tensors=True).to_tensor()
    assert (tensor.shape, tensor.dtype) == ((), np.float64)
    assert ivalue.tensor_info(tensor).is_wrapped_number


def test_a_named_tuple_type_gives_its_fields():
    pair = IValue((1, 2), "NamedTuple<a.Pair: count: int, right: float>").to_tuple()
    assert (pair.count, pair.right, pair._fields) == (1, 2.0, ("count", "right"))


def test_shared_containers_convert_once_and_stay_shared():
    shared = [1]
    for _ in range(50):
        shared = [shared, shared]
    converted = IValue(shared, "float" + "[]" * 51).payload
    assert converted[0] is converted[1]


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ((3, 3), "Union[int, List[int]]", [3, 3]),
        ([3, 3], "Union[int, Tuple[int, int]]", (3, 3)),
        ([1, 2], "Union[Tuple[float, float], List[float]]", [1.0, 2.0]),
    ],
)
def test_a_list_and_a_tuple_stand_for_each_other_in_a_union(value, text, expected):
    assert repr(IValue(value, text).payload) == repr(expected)


def test_an_annotation_follows_a_later_registration():
    Shade = enum.Enum("Shade", "DARK")
    assert ivalue.to_type(list[Shade]).item.name.endswith("test_conversion.Shade")
    ivalue.register(Shade, "paint.Shade")
    assert ivalue.to_type(list[Shade]).item.name == "__torch__.paint.Shade"
