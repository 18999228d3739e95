import collections
import concurrent.futures
import enum
import itertools
import numbers
import pickle
import typing

import numpy as np
import pytest
import torch
from hypothesis import given

import ivalue
from ivalue import DType, limits, parse_type, to_type
from ivalue.types import model
from ivalue.types.dtypes import find_dtype
from ivalue.types.relations import erase, is_subtype, match_variables, substitute, unify
from tests.types.strategies import pairs, pairs_without_unions


@given(pairs)
def test_every_spelling_parses_back(pair):
    ours, theirs = pair
    for text in (str(ours), ours.schema_str, ours.exact_str, theirs.annotation_str):
        assert parse_type(text) is ours
    assert pickle.loads(pickle.dumps(ours)) is ours


@given(pairs_without_unions)
def test_types_print_as_torch_prints_them(pair):
    ours, theirs = pair
    assert str(ours) == theirs.annotation_str
    schema = torch._C.parse_schema(f"a::f({ours.schema_str} x) -> ()")
    assert schema.arguments[0].type == theirs


def small_types():
    texts = ["int", "float", "bool", "str", "NoneType", "Scalar", "Any", "Tensor", "complex"]
    texts += ["int?", "float?", "Scalar?", "Tensor?", "Union(int, str)", "Union(int, str, float)"]
    texts += ["Union(int, str, NoneType)"]
    inner = ["int", "int?", "NoneType", "Scalar", "str"]
    shapes = ["{}[]", "({})", "({}, int)", "(NoneType, {})", "Future({})", "Dict(str, {})", "({})?"]
    texts += [shape.format(item) for shape in shapes for item in inner]
    return [
        (parse_type(text), torch._C.parse_schema(f"a::f({text} x) -> ()").arguments[0].type)
        for text in texts
    ]


def test_subtyping_agrees_with_torch():
    for (a, torch_a), (b, torch_b) in itertools.product(small_types(), repeat=2):
        assert a.is_subtype_of(b) == torch_a.isSubtypeOf(torch_b), (a, b)


@given(pairs, pairs)
def test_subtyping_of_generated_types_agrees_with_torch(left, right):
    assert is_subtype(left[0], right[0]) == left[1].isSubtypeOf(right[1])


def test_unification_agrees_with_torch():
    for (a, torch_a), (b, torch_b) in itertools.product(small_types(), repeat=2):
        try:
            expected = parse_type(torch._C.unify_type_list([torch_a, torch_b]).annotation_str)
        except RuntimeError:
            expected = None
        assert unify(a, b) is expected, (a, b)


class Color(enum.Enum):
    RED = 1


class Point(typing.NamedTuple):
    x: int
    y: float | None


class Scaler(typing.Protocol):
    def scale(self, x: int) -> numbers.Number: ...


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (list[int], "int[]"),
        (typing.List[typing.Optional[torch.Tensor]], "Tensor?[]"),  # noqa: UP006, UP045
        (dict[str, np.ndarray | None], "Dict(str, Tensor?)"),
        (collections.OrderedDict[int, ivalue.Tensor], "Dict(int, Tensor)"),
        (np.typing.NDArray[np.float32], "Tensor"),
        (tuple[int, str], "(int, str)"),
        (tuple[()], "()"),
        (tuple[int, ...], "int[]"),
        (int | str | None, "Union(int, NoneType, str)"),
        (int | float | complex, "Scalar"),
        (None, "NoneType"),
        (typing.Any, "Any"),
        (torch.device, "Device"),
        (torch.dtype, "ScalarType"),
        (torch.Generator, "Generator"),
        (concurrent.futures.Future[int], "Future(int)"),
        (typing.Annotated[list[int], parse_type("int[2]")], "int[2]"),
        (list[typing.TypeVar("T")], "t[]"),
        (typing.Literal["a", "b"], "str"),
    ],
)
def test_annotations(annotation, text):
    assert to_type(annotation).schema_str == text


@pytest.mark.parametrize("cls", [Color, Point, Scaler])
def test_user_types_keep_their_definition_in_exact_text(cls):
    found = to_type(cls)
    assert str(found) == f"__torch__.{__name__}.{cls.__name__}"
    assert parse_type(found.exact_str) is found


def test_names_that_are_no_identifiers_parse_back():
    odd = model.TupleType([model.ClassType("int")], 'a"\n<é', ["x y"])
    assert parse_type(odd.exact_str) is odd


def test_named_tuples_are_subtypes_of_plain_ones():
    point = to_type(Point)
    assert point.is_subtype_of(parse_type("(int, float?)"))
    assert not parse_type("(int, float?)").is_subtype_of(point)


def test_a_class_implements_an_interface_by_its_methods():
    interface, cls = to_type(Scaler), model.ClassType("__torch__.A")

    def offering(takes, gives):
        return lambda _: [model.MethodSignature("scale", (parse_type(takes),), parse_type(gives))]

    assert is_subtype(cls, interface, offering("int?", "float"))
    assert not is_subtype(cls, interface, offering("str", "float"))
    assert not is_subtype(cls, interface, offering("int", "str"))
    assert not is_subtype(cls, interface)


def test_type_variables_bind_and_unify():
    bound = {}
    assert match_variables(parse_type("Dict(str, t)"), parse_type("Dict(str, int)"), bound)
    assert match_variables(parse_type("t"), model.NONE, bound)
    assert not match_variables(parse_type("t[]"), parse_type("str[]"), bound)
    assert substitute(parse_type("t[]"), bound) is parse_type("int?[]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("List[int", "expected ',' or ']', got the end of the text at column 9"),
        ("Dict[int]", "expected 2 type.* at column 1"),
        ("Foo", "unknown type 'Foo'"),
        ("int int", "expected the end of the text"),
        ("int[-1]", "size must be 0 to"),
        ("Union[]", "at least one member"),
        ("", "expected a type"),
    ],
)
def test_syntax_errors_point_at_the_column(text, message):
    with pytest.raises(ivalue.ParseError, match=message):
        parse_type(text)


@pytest.mark.parametrize("text", ["List[" * 10**5, "int" + "[]" * 10**5, "(" * 10**5])
def test_deep_types_are_refused(text):
    with pytest.raises(ivalue.LimitError, match="type_depth"):
        parse_type(text)


def test_limits_are_adjustable():
    deep = "int" + "[]" * 130
    with limits.override(type_depth=200):
        assert parse_type(deep).depth == 131
    with pytest.raises(ivalue.UsageError, match="unknown limit"), limits.override(size=1):
        pass


def test_an_unregistered_class_has_no_type():
    with pytest.raises(ivalue.ConversionError, match="register"):
        to_type(list[pytest.Item])


@pytest.mark.parametrize("dtype", [d for d in DType if hasattr(torch, d.name)], ids=str)
def test_the_dtype_table_agrees_with_torch(dtype):
    theirs = getattr(torch, dtype.name)
    assert torch.ops.aten.add.int(theirs, 0) == dtype.code
    assert theirs.itemsize == dtype.itemsize == dtype.numpy.itemsize
    assert torch.storage._dtype_to_storage_type_map().get(theirs) == dtype.storage_class
    assert dtype.category == "quantized" or find_dtype(dtype.numpy) is dtype


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("Float(2, 3)", "Tensor", True),
        ("SymInt[2]", "int[]", True),
        ("Union(Float(2)[], Future(int)[])", "Union(Tensor[], Future(int)[])", True),
        ("(Long(1), int)", "(Tensor, int)", True),
        ("NamedTuple<a.P: x: int>", "(int)", False),
        ("int", "Scalar", False),
        ("int", "int?", False),
    ],
)
def test_lists_fit_only_where_their_items_have_the_same_values(first, second, is_same):
    first, second = (model.ListType(parse_type(it)) for it in (first, second))
    assert is_subtype(first, second) == is_subtype(second, first) == is_same
    assert (erase(first) is erase(second)) == is_same
