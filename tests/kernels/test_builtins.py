"""Every built-in on numbers, strings, lists and dicts, against torch's interpreter."""

import cmath
import copy
import functools
import math
import random

import numpy as np
import pytest
import torch

from ivalue import IdentityDict
from ivalue.operators.kernel_table import all_kernels
from ivalue.types.model import (
    BOOL,
    COMPLEX,
    FLOAT,
    INT,
    SCALAR,
    STR,
    DictType,
    ListType,
    OptionalType,
    TupleType,
    TypeVariable,
)
from ivalue.types.parsing import parse_type
from ivalue.types.relations import substitute
from tests.torch_build import skip_where_float_tests_give_integers

SCHEMAS = {
    f"{schema.name}.{schema.overload_name}".rstrip("."): schema
    for schema in torch._C._jit_get_all_schemas()
}
CHOICES = {
    INT: [0, 1, -1, 2, 3, -3, 5, 7, -8, 20],
    FLOAT: [0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 3.5, 0.1, 1e3, -7.25, math.inf, math.nan],
    COMPLEX: [1 + 2j, -0.5 + 0.25j, 3 - 1j],
    BOOL: [False, True],
    STR: [
        "",
        "a",
        "b",
        " ",
        "ab",
        "abab",
        "Hello World",
        " x y ",
        "12",
        "-3",
        "a\tb",
        "a\nb",
        "AB",
    ],
    SCALAR: [0, 2, -3, 0.5, -2.5, 4.0],
}
# The answer depends on the process, or the arguments are not described by the schema.
NOT_SAMPLED = ("prim::TimePoint", "aten::format", "aten::percentFormat", "aten::hash.generic")
# No graph selects this overload, since another takes the same types.
NOT_SAMPLED += ("aten::pow.int_to_int",)
# Torch hands a list of complex numbers back to Python as zeros.
NOT_SAMPLED += ("aten::sum.complex",)
# It takes a future, which is not among the sampled values.
NOT_SAMPLED += ("aten::wait",)
SEARCHES = {"count", "replace", "split", "rsplit", "partition", "rpartition", "startswith"}
SEARCHES |= {"endswith", "find", "rfind", "index", "rindex"}


def sample(wanted, rng):
    match wanted:
        case OptionalType(item):
            return None if rng.random() < 0.3 else sample(item, rng)
        case ListType(item):
            return [sample(item, rng) for _ in range(rng.randrange(4))]
        case DictType(key, value):
            return {sample(key, rng): sample(value, rng) for _ in range(rng.randrange(4))}
        case TupleType(items):
            return tuple(sample(item, rng) for item in items)
    return rng.choice(CHOICES[INT if isinstance(wanted, TypeVariable) else wanted])


def is_sampled(wanted):
    if isinstance(wanted, DictType) and wanted.key is FLOAT:
        return False  # NaN as a key
    known = wanted in CHOICES or isinstance(wanted, TypeVariable)
    return known or (bool(wanted.parts) and all(map(is_sampled, wanted.parts)))


def argument_types(name):
    return [parse_type(str(argument.type)) for argument in SCHEMAS[name].arguments]


def is_builtin(name, entry):
    return entry.is_builtin and name.startswith(("aten::", "prim::")) and name not in NOT_SAMPLED


BUILTINS = [
    name
    for name, entry in all_kernels().items()
    if is_builtin(name, entry)
    and argument_types(name)
    and all(map(is_sampled, argument_types(name)))
]


def torch_type(declared):
    concrete = substitute(parse_type(str(declared)), dict.fromkeys(["t", "t1", "t2", "tVal"], INT))
    return torch._C.parse_schema(f"x::f({concrete.schema_str} a) -> ()").arguments[0].type


@functools.cache
def interpreter_for(name):
    """Return a function that runs one overload and gives its results, then its arguments."""
    schema, graph = SCHEMAS[name], torch._C.Graph()
    inputs = [graph.addInput().setType(torch_type(argument.type)) for argument in schema.arguments]
    node = graph.appendNode(graph.create(schema.name, inputs, len(schema.returns)))
    pairs = zip(node.outputs(), schema.returns, strict=True)
    values = [value.setType(torch_type(result.type)) for value, result in pairs] + inputs
    packed = graph.appendNode(graph.create("prim::TupleConstruct", values, 1)).output()
    graph.registerOutput(packed.setType(torch._C.TupleType([value.type() for value in values])))
    return torch._C._create_function_from_graph("f", graph)


def interpreted(name, arguments):
    with torch.jit.optimized_execution(False):
        return list(interpreter_for(name)(*arguments))


def agree(ours, theirs):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return agree(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple) and type(ours) is type(theirs):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    if isinstance(ours, float | complex) and type(ours) is type(theirs):
        if type(ours) is complex and not cmath.isfinite(theirs):
            return not cmath.isfinite(ours)
        # Torch rounds the result of a Scalar overload to float32.
        return bool(np.isclose(ours, theirs, rtol=1e-6, atol=1e-12, equal_nan=True))
    return type(ours) is type(theirs) and ours == theirs


def outcome(function, *arguments):
    try:
        with np.errstate(all="ignore"):
            return function(*copy.deepcopy(arguments))
    except Exception:
        return "raises"


def ours(name, arguments):
    result, count = all_kernels()[name].run(*arguments), len(SCHEMAS[name].returns)
    return [*(result if count > 1 else [result][:count]), *arguments]


def is_past_the_end(text, part, start, end):
    return isinstance(start, int) and not -len(text) <= start < len(text)


def is_torch_fault(name, arguments):
    """Whether torch would crash, hang or give a value that Python's own function contradicts."""
    operator = SCHEMAS[name].name.partition("::")[2]
    if operator in ("remainder", "__round_to_zero_floordiv") and arguments[1] == 0:
        return True  # the processor traps
    if operator in SEARCHES and isinstance(arguments[0], str):
        return arguments[1] == "" or (len(arguments) == 4 and is_past_the_end(*arguments))
    if operator in ("center", "ljust", "rjust", "zfill", "expandtabs") and arguments[1] <= 0:
        return True  # the width is taken as unsigned
    if operator in ("mul", "rangelist", "_infer_size", "broadcast_shapes") and "-" in str(
        arguments
    ):
        return any(isinstance(argument, list) for argument in arguments) or len(arguments) == 1
    if name == "aten::Int.float":
        return not math.isfinite(arguments[0])
    has_no_order = "nan" in str(arguments) or (operator == "divmod" and "inf" in str(arguments))
    ordering = operator in ("sort", "sorted", "angle", "divmod", "dict") or "_list" in name
    return has_no_order and ordering and not name.startswith(("aten::eq", "aten::ne"))


@pytest.mark.parametrize("name", BUILTINS)
def test_builtin_matches_the_interpreter(name):
    if name in ("aten::isnan.float", "aten::isinf.float"):
        skip_where_float_tests_give_integers()
    rng = random.Random(name)
    for _ in range(25):
        arguments = [sample(wanted, rng) for wanted in argument_types(name)]
        if not is_torch_fault(name, arguments):
            mine, theirs = outcome(ours, name, arguments), outcome(interpreted, name, arguments)
            assert agree(mine, theirs), (arguments, mine, theirs)


def run(name, *arguments):
    return all_kernels()[name].run(*arguments)


def test_ints_wrap_at_64_bits():
    for name, arguments in [
        ("aten::mul.int", [6364136223846793005, 1442695040888963407]),
        ("aten::add.int", [2**63 - 1, 1]),
        ("aten::sub.int", [-(2**63), 1]),
        ("aten::__lshift__.int", [3, 63]),
        ("aten::factorial.int", [25]),
    ]:
        assert ours(name, arguments) == interpreted(name, arguments)
    assert run("aten::pow.int_to_int", 3, 50) == 3**50 % 2**64


def test_strings_are_bytes():
    for name, arguments in [
        ("aten::len.str", ["héé"]),
        ("aten::upper", ["héé"]),
        ("aten::find", ["éa", "a", 0, -1]),
        ("aten::slice.str", ["éab", 2, None, 1]),
    ]:
        assert ours(name, arguments) == interpreted(name, arguments)
    assert run("aten::join", "", run("aten::list", "né")) == "né"


def test_formatting():
    source = """
def f(n: int, x: float, s: List[str]):
    return "{} {} {} {}".format(n, x, s, (n, None)), "%d%% %s %f %c" % (n, x, x, "k"), str([x])
"""
    values = 3, 2.0, ["a", "b"]
    assert torch.jit.CompilationUnit(source).f(*values) == (
        run("aten::format", "{} {} {} {}", *values, (3, None)),
        run("aten::percentFormat", "%d%% %s %f %c", 3, 2.0, 2.0, "k"),
        run("aten::str", [2.0]),
    )


def test_tensors_are_keys_by_identity_and_items_by_value():
    one, other = np.ones(1), np.ones(1)
    entries = run("aten::dict.Tensor", [(one, 1), (other, 2)])
    assert isinstance(entries, IdentityDict)
    assert run("aten::__getitem__.Dict_Tensor", entries, other) == 2
    assert run("aten::index.list_Tensor", [np.zeros(1), one], other) == 1


def test_a_tensor_prints_by_rows():
    show = torch.jit.CompilationUnit("def f(x):\n    return str(x)\n").f
    for tensor in (torch.arange(3), torch.ones(2, 3), torch.zeros(0, 2), torch.tensor([True])):
        assert run("aten::str", tensor.numpy()).split() == show(tensor).split()
    assert run("aten::str", np.zeros((2, 10**6))).endswith(" 0 ...\n[ CPUDoubleType{2,1000000} ]")
