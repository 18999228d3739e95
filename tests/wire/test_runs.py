"""A wide level is checked in runs, and its value still arrives exactly."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ivalue
from ivalue import limits
from ivalue.wire.scanning import Scan
from tests.wire.samples import Batch, assert_same
from tests.wire.test_values import sent, sharing

ROWS = range(200)


def table(chance, shared):
    """Return rows of one structure, in which a few parts are unusual or among the `shared`."""
    odd = [2**70, "\ud800", "é", "x" * 2000, b"b", None, True, (), 1j, np.str_("a"), np.float64(1)]
    odd_keys = [1, np.str_("a"), "\ud800", "k" * 2000]

    def maker(depth):
        if not depth or chance.random() < 0.3:
            return chance.choice([chance.random, lambda: str(chance.random()), list, dict, int])
        fields = [maker(depth - 1) for _ in range(chance.randint(1, 3))]
        cls = chance.choice([dict, list, tuple])
        rate, is_ragged = chance.choice([0, 0, 0.005, 0.3]), chance.random() < 0.3

        def make():
            if chance.random() < rate:
                return chance.choice(chance.choice([odd, shared]))
            items = [field() for field in fields[: chance.randint(0, 3) if is_ragged else 3]]
            keys = [chance.choice(odd_keys) if chance.random() < rate else "a", "b", "c"]
            made = dict(zip(keys, items, strict=False)) if cls is dict else cls(items)
            if chance.random() < rate / 4:
                shared.append(made)
            return made

        return make

    make = maker(3)
    rows = [make() for _ in range(chance.choice([40, 170]))]
    return chance.choice([list, list, tuple, Batch, lambda items: dict(enumerate(items))])(rows)


@pytest.mark.parametrize("seed", range(60))
def test_any_tables_keep_their_sharing_and_are_left_unchanged(seed):
    chance, shared = random.Random(seed), [[], {}]
    value = [table(chance, shared), [table(chance, shared)], chance.choice(shared)]
    data = ivalue.dumps(value)
    shared.clear()  # now only the value holds its parts, and fewer of them seem to be shared
    assert ivalue.dumps(value) == data
    assert sharing(ivalue.loads(data), {}) == sharing(value, {})


@pytest.mark.parametrize(
    "make", [lambda n: [n], lambda n: {"a": n}, lambda n: (n, n), np.ones, torch.ones]
)
def test_one_more_holder_is_noticed_at_any_depth(make):
    def values():
        rows = [make(n) for n in ROWS]
        yield rows[7], rows
        yield [[[rows[7]]]], rows
        yield rows[7:8], [*rows, "another class"]

    for at in range(3):
        value = [*values()][at]
        first, rows = sent(value)
        for _ in range([0, 3, 1][at]):
            (first,) = first
        assert first is rows[7]
    rows = [make(n) for n in ROWS]
    rows.append(rows[0])
    rows = sent(rows)
    assert rows[0] is rows[-1] and len(set(map(id, rows))) == len(ROWS)


@pytest.mark.parametrize("depth", range(4))
@pytest.mark.parametrize(
    "make",
    [lambda n: [n], lambda n: {"a": n}, lambda n: (n, n), lambda n: torch.ones(n).requires_grad_()],
)
def test_an_object_and_its_own_dict_share_their_items(make, depth):
    holder = nested = SimpleNamespace(**{f"a{n}": make(n) for n in ROWS})
    for _ in range(depth):
        nested = [nested]
    items, _, arrived = sent([vars(holder), {"another": "dict"}, nested])
    for _ in range(depth):
        (arrived,) = arrived
    assert all(item is getattr(arrived, name) for name, item in items.items())
    assert repr(items) == repr(vars(holder))


def test_rows_that_nothing_else_holds_need_no_table_of_ids():
    scan = Scan(may_batch=True)
    scan.run([{"id": n, "tags": [n, "a"]} for n in ROWS])
    scan.end()
    assert len(scan.references) == 1  # the root


def test_numbers_in_columns_keep_their_classes_and_bits():
    nan = np.uint64(0x7FF8_0000_0000_BEEF).view(np.float64).item()
    column = [*ROWS, True, 1.0, -0.0, nan, 2**64 - 1, 2**64, -(2**63) - 1]
    for value in column, [{"x": x} for x in column], [(x, 0) for x in column]:
        assert_same(sent(value), value)
    assert np.float64(sent([(nan, n) for n in ROWS])[5][0]).tobytes() == np.float64(nan).tobytes()


def test_a_long_string_in_every_row_is_sent_once():
    text = "x" * 100_000
    assert len(ivalue.dumps([{"text": text, text: n} for n in ROWS])) < 120_000


def test_a_string_that_needs_a_record_may_come_again_further_in():
    value = ["\ud800", [[["\ud800"]]]]
    assert sent(value) == value


def test_wide_levels_nest_up_to_the_limit():
    value = [[n] for n in ROWS]
    for _ in range(300):
        value = [[row] for row in value]
    with limits.override(depth=302):
        assert sent(value) == value
    with limits.override(depth=300), pytest.raises(ivalue.LimitError, match="depth"):
        ivalue.encode(value)


def test_a_cycle_through_a_run_is_refused_with_its_path():
    value = [{"next": [n]} for n in ROWS]
    value[9]["next"].append(value[9])
    with pytest.raises(ivalue.UnsupportedValueError, match=r"contains itself at \[9\]"):
        ivalue.encode(value)


def test_many_tensors_keep_their_facts_and_only_their_own_aliases():
    base = torch.arange(6.0)
    unusual = [
        *(base[:4], base[2:], torch.ones(2)._neg_view(), (torch.ones(2) * 1j).conj()),
        *(torch.ones(2, 3).T, torch.ones(0), torch.ones(2, requires_grad=True)),
    ]
    value = [*unusual, *(torch.full((n % 5,), n) for n in ROWS), np.ones(2)]
    arrived = sent(value)
    assert all(map(torch.equal, arrived[:-1], value))
    assert arrived[1].data_ptr() == arrived[0][2:].data_ptr()
    assert arrived[6].requires_grad
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in arrived[2:-1])
    value[50].untyped_storage().resize_(4)
    with pytest.raises(ivalue.UnsupportedValueError, match=r"no memory.* at \[50\]"):
        ivalue.encode(value)
