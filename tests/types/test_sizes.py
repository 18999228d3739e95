"""Symbolic sizes against the integers that they stand for."""

import itertools
import operator
import pickle
import random

import numpy as np
import pytest

import ivalue
from ivalue.types import TensorType, sizes
from ivalue.types.size_parsing import parse_size
from ivalue.types.sizes import broadcast, is_nonnegative, maximum, minimum, substitute, symbol

n, m = symbol("n"), symbol("m")
LEAVES = [n, m, n, symbol("k", signed=True), -3, -1, 0, 1, 2, 2, 3, 6]


def checked_broadcast(a, b):
    if type(a) is type(b) is int and (min(a, b) < 0 or len({a, b} - {1}) > 1):
        raise ArithmeticError
    return broadcast(a, b)


FUNCTIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.floordiv, operator.mod),
    *(minimum, maximum, checked_broadcast),
]


def random_tree(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice(LEAVES)
    return rng.choice(FUNCTIONS), random_tree(rng, depth - 1), random_tree(rng, depth - 1)


def evaluated(tree, values):
    if not isinstance(tree, tuple):
        return substitute(tree, values)
    return tree[0](evaluated(tree[1], values), evaluated(tree[2], values))


def test_an_expression_keeps_its_value_its_bounds_and_its_text():
    rng, compared = random.Random(0), 0
    points = list(itertools.product((0, 1, 2, 7), (0, 1, 2, 5), (-4, 0, 1, 7)))
    for _ in range(1500):
        tree = random_tree(rng, rng.randint(1, 4))
        try:
            size = evaluated(tree, {})
        except ArithmeticError:
            continue
        if str(size) == "*":
            continue
        assert parse_size(str(size)) == size
        for point in rng.sample(points, 10):
            values = dict(zip("nmk", point, strict=True))
            try:
                right = evaluated(tree, values)
            except ArithmeticError:
                continue
            low, high = sizes.bounds(size)
            assert low <= substitute(size, values) == right <= high, (size, values)
            assert right >= 0 or not is_nonnegative(size), (size, values)
            compared += 1
    assert compared > 5000


@pytest.mark.parametrize(
    "text, canonical",
    [
        ("(n + m)*(n - m) + m*m", "n*n"),
        ("6*n*m // (2*n)", "3*m"),
        ("(n*m + n) // (m + 1)", "n"),
        ("((n + 1)//2 + 1)//2", "(n + 3)//4"),
        ("(4*n + 3)//2", "2*n + 1"),
        ("4*n % 2", "0"),
        ("min(n, n//2)", "n//2"),
        ("max(n % 4, 3)", "3"),
        ("max(min(n, 512), n)", "n"),
        ("broadcast(min(n, 512), n)", "n"),
        ("broadcast(n, 3)", "3"),
        ("broadcast(n, broadcast(m, n), 1)", "broadcast(m, n)"),
        ("max(int(k), 0)", "max(int(k), 0)"),
    ],
)
def test_equal_sizes_have_one_form(text, canonical):
    assert str(parse_size(text)) == canonical


def test_an_unknown_equals_no_other_and_nothing_grows_without_end():
    assert sizes.unknown() != sizes.unknown()
    size = n
    for _ in range(200):
        size = (size + m) * (size + 3) // 5
        assert len(size.text) <= sizes.LONGEST_TEXT
    assert str(size) == "*"
    with pytest.raises(sizes.UndecidedError):
        bool(n)


def test_tensor_types_print_parse_and_pickle_their_sizes():
    for made in TensorType(None, (n, None, 2 * m + 1)), ivalue.parse_type("Long(n//2, device=cpu)"):
        assert ivalue.parse_type(made.schema_str) is made is pickle.loads(pickle.dumps(made))
    assert b"sizes" not in pickle.dumps(n)


@pytest.mark.parametrize(
    "text", ["n//0", "n/2", "min(n)", "min", "int(3)", "é", "(" * 999 + "n", "n+" * 999 + "n"]
)
def test_bad_sizes_are_refused(text):
    with pytest.raises(ivalue.ParseError):
        ivalue.parse_type(f"Float({text})")


def test_a_symbol_has_one_value_in_a_tensor_that_is_checked():
    wanted = ivalue.parse_type("Double(n, n, 2*n)")
    assert ivalue.decode(ivalue.encode(np.zeros((2, 2, 4))), expect=wanted).shape == (2, 2, 4)
    for shape in (2, 3, 4), (2, 2, 5):
        with pytest.raises(ivalue.Error, match=r"expected Double\(n, n, 2\*n\)"):
            ivalue.decode(ivalue.encode(np.zeros(shape)), expect=wanted)
