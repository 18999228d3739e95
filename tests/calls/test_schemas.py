import copy
import pickle
import re

import pytest
import torch
from hypothesis import given, strategies as st

import ivalue
from ivalue import parse_schema
from ivalue.calls.registry import find_schema
from ivalue.operators.confinement import reaches_outside
from ivalue.operators.schema_table import table_names, table_schemas, tags_of
from tests.processes import run_without_torch
from tests.torch_build import needs_reference_tables


def sets_sorted(text):
    return re.sub(r"\w+(\|\w+)+", lambda found: "|".join(sorted(found[0].split("|"))), text)


def assert_same_argument(ours, theirs):
    assert (ours.name, str(ours.type)) == (theirs.name, str(theirs.type))
    assert ours.num_elements == (-1 if theirs.N is None else theirs.N)
    assert ours.is_keyword_only == theirs.kwarg_only
    assert ours.has_default == theirs.has_default_value()
    assert repr(ours.default) == repr(theirs.default_value)
    alias = theirs.alias_info
    assert ours.is_mutable == (alias is not None and alias.is_write)
    before, after = (alias.before_set, alias.after_set) if alias else (set(), set())
    assert (ours.alias[:2] if ours.alias else (set(), set())) == (before, after)


def assert_same_schema(ours, theirs):
    assert str(ours) == sets_sorted(str(theirs))
    assert (ours.name, ours.overload_name) == (theirs.name, theirs.overload_name)
    assert ours.is_mutable == theirs.is_mutable
    mine, torchs = ours.arguments + ours.returns, theirs.arguments + theirs.returns
    for pair in zip(mine, torchs, strict=True):
        assert_same_argument(*pair)


def test_every_schema_of_torch_agrees_field_by_field():
    schemas = torch._C._jit_get_all_schemas()
    assert len(schemas) > 4300
    for theirs in schemas:
        assert_same_schema(parse_schema(str(theirs)), theirs)


@needs_reference_tables
def test_the_table_has_torchs_overloads_in_its_order():
    names = [name for name in table_names() if name.startswith(("aten::", "prim::", "quantized::"))]
    assert len(names) > 1700
    for name in names:
        theirs = {s.overload_name: s for s in torch._C._jit_get_schemas_for_operator(name)}
        in_order = [sets_sorted(str(theirs[each])) for each in torch._C._jit_get_operation(name)[1]]
        assert list(map(str, table_schemas(name))) == in_order


def test_numbers_stand_for_tensors_where_torch_lets_them():
    for name in table_names():
        if name.startswith("aten::"):
            allowed = torch._C._should_allow_numbers_as_tensors(name.removeprefix("aten::"))
            assert table_schemas(name)[0].allows_numbers_as_tensors == allowed


def test_the_table_is_parsed_by_name_without_torch():
    code = """
from ivalue.operators.schema_table import table_schemas
import ivalue
print(ivalue.ops.aten.add.Tensor.schema, table_schemas.cache_info().currsize)
"""
    printed = run_without_torch(code).stdout
    assert printed == "aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor 1\n"


@pytest.mark.parametrize(
    "text",
    [
        "f(Tensor x) -> ()",
        "a::f(Tensor! x, Tensor!? y, Tensor![] z) -> ()",
        "a::f(Tensor(a!)? y, Tensor(b|c -> b|*) z) -> (Tensor(a!) out, int)",
        "a::f(Tensor(a)[](b!) x, Tensor(c!)[]? y) -> Tensor(a)[]",
        "a::f(int[2] k=3, SymInt[2] s=1, int[] d=[], float[] w=[1., 2.5]) -> int",
        "a::f(bool[2] b=[True, False], *, int? n=None) -> int",
        "a::f(ScalarType d=long, Layout l=strided, MemoryFormat m=contiguous_format) -> int",
        "a::f(int r=Mean, float e=1e-5, float g=2, float h=-.5, Scalar s=-1.5) -> int",
        "a::f(str a='it\\'s', str b=\"\\n\", str? c='x') -> str",
        "a::f.g(Dict(str, t[]) d, (int, str)? p, Future(t) later) -> ((t, t))",
        "a::f(int x, ...) -> (int, ...)",
        "a::f(...) -> ...",
    ],
)
def test_the_rest_of_the_language_reads_as_in_torch(text):
    ours, theirs = parse_schema(text), torch._C.parse_schema(text)
    assert str(ours) == str(parse_schema(str(theirs)))
    assert [a.is_mutable for a in ours.arguments] == [
        a.alias_info is not None and a.alias_info.is_write for a in theirs.arguments
    ]
    assert [a.default for a in ours.arguments] == [a.default_value for a in theirs.arguments]
    assert parse_schema(str(ours)) == ours


def test_a_comment_may_stand_between_any_two_tokens():
    assert str(parse_schema("a #\n:: #\nf #\n. #\ng(int #\nx) -> ()")) == "a::f.g(int x) -> ()"


def test_fields_of_an_argument():
    schema = parse_schema(
        "demo::pool(Tensor(a!) x, SymInt[2] k=1, *, float eps=1e-5) -> Tensor(a!)"
    )
    x, k, eps = schema.arguments
    assert (x.is_mutable, x.num_elements, x.has_default) == (True, -1, False)
    assert (str(k.type), k.declared_type.schema_str, k.num_elements) == (
        "List[int]",
        "SymInt[2]",
        2,
    )
    assert (eps.default, eps.is_keyword_only) == (1e-5, True)
    k.default.append(3)
    assert k.default == [1, 1]


def test_a_schema_is_frozen_hashable_and_can_be_pickled():
    schema = parse_schema("demo::f(int[] k=[1]) -> int")
    schema.bind()
    assert {schema, pickle.loads(pickle.dumps(schema)), copy.deepcopy(schema)} == {schema}
    with pytest.raises(AttributeError):
        schema.name = "demo::g"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("^", "the name of an operator"),
        ("a::f^", "expected '\\('"),
        ("a::f(Tensor x ^int y) -> int", "expected ',' or"),
        ("a::f(^Tensr x) -> int", "unknown type 'Tensr'"),
        ("a::f(Tensor^) -> int", "the name of an argument"),
        ("a::f(Tensor(^) x) -> int", "an alias set"),
        ("a::f(int x=^1.5) -> int", "a default of type int"),
        ("a::f(int x=^None) -> int", "a default of type int"),
        ("a::f(int[] x=^1) -> int", "a default of type int\\[\\]"),
        ("a::f(int x=^os) -> int", "a default"),
        ("a::f(int x=^99999999999999999999) -> int", "64 bits"),
        ("a::f(int[^99999] x) -> int", "size"),
        ("a::f(...^, int x) -> int", "nothing more"),
        ("a::f(int x=1, ^...) -> int", "defaults"),
        ("a::f.^default() -> int", "may not be called"),
        ("a::f() ^int", "'->'"),
        ("a::f() -> int x ^y", "the end"),
    ],
)
def test_a_syntax_error_points_at_the_column(text, problem):
    with pytest.raises(ivalue.ParseError, match=problem) as caught:
        parse_schema(text.replace("^", ""))
    assert caught.value.column == text.index("^") + 1


@pytest.mark.parametrize(
    "text",
    [
        "a::f(" + "(" * 100_000,
        "a::f(int" + "[]" * 100_000 + " x) -> int",
        "a::f(Any x=" + "[" * 100_000,
        "a::f(int" + "[1024]" * 20 + " x=1) -> int",
        "a::f(" + "".join(f"int[1024] x{at}=1, " for at in range(10_000)) + ") -> int",
        b"a::f() -> int",
    ],
    ids=["tuples", "lists", "default", "repeated default", "many repeated defaults", "bytes"],
)
def test_text_past_the_limits_is_refused(text):
    with pytest.raises(ivalue.Error):
        parse_schema(text)


def test_tight_limits_do_not_hide_the_table():
    table_schemas.cache_clear()
    with ivalue.limits.override(source_bytes=1, type_depth=1):
        assert table_schemas("aten::cat")


@given(st.text(), st.floats(), st.complex_numbers(), st.integers(-(2**63), 2**63 - 1))
def test_defaults_print_and_parse_back(text, real, number, whole):
    schema = parse_schema("a::f(str a='', float b=0., complex c=0j, Scalar d=0) -> ()")
    defaults = text, real, number, whole
    pairs = zip(schema.arguments, defaults, strict=True)
    arguments = tuple(argument._replace(frozen_default=default) for argument, default in pairs)
    parsed = parse_schema(str(ivalue.Schema("a::f", "", arguments, ())))
    assert [repr(argument.default) for argument in parsed.arguments] == list(map(repr, defaults))


def test_tags_come_from_torch():
    assert tags_of("aten::add.Tensor") == ["pointwise"]
    assert tags_of("aten::rand") == ["nondeterministic_seeded"]
    assert tags_of("aten::mm") == tags_of("aten::nothing") == []


def test_which_operators_reach_outside():
    for name in "aten::save", "aten::from_file", "prim::PythonOp", "c10d::send":
        assert reaches_outside(find_schema(name))
    for name in "aten::relu", "aten::_unsafe_view", "quantized::linear", "torchvision::nms":
        assert not reaches_outside(find_schema(name))
    assert not reaches_outside(parse_schema("mine::f() -> ()"))


def test_a_remembered_argument_keeps_its_own_name_and_place():
    parse_schema("a::f(int[2] k=1, *, int[2] s=1) -> (int[2] r, int[2])")
    text = "a::g(int[2] x=1, int[2] y=1, *, int[2] z=1) -> (int[2], int[2] w)"
    assert str(parse_schema(text)) == text
    for broken in "a::g(, int[2] x=1) -> ()", "a::g(int[2]=1) -> ()", "a::g() -> int[2], int[2]":
        with pytest.raises(ivalue.ParseError):
            parse_schema(broken)
