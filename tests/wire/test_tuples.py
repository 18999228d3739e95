"""Many tuples share a record, and still arrive exactly, each as one object."""

import collections
import random

import numpy as np
import ormsgpack
import pytest

import ivalue
from ivalue import IValue, limits
from tests.wire.messages import tags_in
from tests.wire.samples import MANY_TUPLES, Batch, Point, assert_same
from tests.wire.test_values import GOLDEN, sent, sharing

ROWS = range(600)


def test_golden_message():
    assert_same(ivalue.loads((GOLDEN / "tuples.v1").read_bytes()), MANY_TUPLES)


@pytest.mark.parametrize(
    "value",
    [
        [(n, n / 7, "a") for n in ROWS],
        [(n,) for n in ROWS],
        [(n, (n, [n])) for n in ROWS],
        [tuple(range(n % 4)) for n in ROWS],
        [(str(n), np.full(2, n)) for n in ROWS],
        [{"id": n, "box": (n, n)} for n in ROWS],
        {(n, True): (n, 1) for n in ROWS},
        [(0, 2**70)] * 2 + [(n, 1.0) for n in ROWS],
    ],
    ids=["flat", "single", "nested", "ragged", "named", "fields", "keys", "repeated"],
)
def test_many_tuples_take_few_records(value):
    assert_same(sent(value), value)
    assert len(ormsgpack.unpackb(ivalue.encode(value)[0][16:])[4]) <= 5


def test_a_few_tuples_need_no_newer_reader():
    assert "tuples" not in tags_in(ivalue.dumps([(n, n) for n in range(32)]))


def graph(chance):
    """Return containers of many rows, which share parts with each other at every depth."""
    nodes = [1, 2**70, "é", "\ud800", "x" * 2000, b"b", (), Point(1, 2.0), [], {}]

    def rows():
        length, pool = chance.randint(1, 3), chance.choices(nodes, k=3)
        made = [tuple(chance.choices(pool, k=length)) for _ in range(chance.randint(30, 50))]
        if chance.random() < 0.2:
            made.append(chance.choice([made[0], (made[0],) * length, chance.choice(nodes)]))
        nodes.extend(chance.choices(made, k=chance.randrange(2)))
        return made

    makers = [list, list, tuple, Batch, lambda items: collections.OrderedDict(enumerate(items))]
    for _ in range(4):
        nodes.append(chance.choice(makers)(rows()))
    return [*nodes[-2:], *chance.choices(nodes, k=2)]


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_of_rows_keeps_its_shape_and_is_left_unchanged(seed):
    value = graph(random.Random(seed))
    before = sharing(value, {})
    assert sharing(sent(value), {}) == before == sharing(value, {})


def test_a_refusal_inside_a_batch_has_its_path():
    value = [(n, []) for n in ROWS]
    value[7][1].append(print)
    with pytest.raises(ivalue.UnsupportedValueError, match=r"sent.* at \[7\]\[1\]\[0\]$"):
        ivalue.encode(value)
    value[7][1][0] = value
    with pytest.raises(ivalue.UnsupportedValueError, match=r"contains itself at \[7\]"):
        ivalue.encode(value)


@pytest.mark.parametrize("length", [1, 2])
def test_a_batch_nests_as_deeply_as_its_tuples(length):
    value = [[((n,) * length,) * length for n in ROWS]]
    with limits.override(depth=3):
        assert sent(value) == value
    data = ivalue.dumps(value)
    with limits.override(depth=2):
        for job in lambda: ivalue.dumps(value), lambda: ivalue.loads(data):
            with pytest.raises(ivalue.LimitError, match="depth"):
                job()


def test_the_smallest_tuples_earn_what_reading_them_costs():
    pairs = [(n % 9, 0) for n in ROWS]
    nested = [((((n % 9,),),),) for n in ROWS], [((n % 9, 0), (0, n % 9)) for n in ROWS]
    for value in pairs, *nested, IValue(pairs), [pairs, [IValue(pairs)]]:
        with limits.override(repeats=0):
            assert_same(sent(value), value)
