"""A structure that recurs gets a plan, which writes the same bytes as a scan."""

import random
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import ivalue
from ivalue import limits
from ivalue.tensors.info import TensorInfo, set_tensor_info
from ivalue.wire import encoding, plans
from tests.wire.samples import samples

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def no_plans_left_behind(monkeypatch):
    monkeypatch.setattr(encoding, "PLANS", plans.Plans())


def written(value, known=None):
    """Return the frames or the error of `value`, with the plans that are `known` or with none."""
    encoding.PLANS = known or plans.Plans()
    try:
        return list(map(bytes, ivalue.encode(value)))
    except ivalue.Error as error:
        return type(error), str(error)


def trained(value):
    known = plans.Plans()
    for _ in range(8):
        written(value, known)
    return known


def with_info(tensor):
    set_tensor_info(tensor, TensorInfo(is_wrapped_number=True))
    return tensor


def with_attribute(tensor):
    tensor.note = 1
    return tensor


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def leaf_makers():
    """Leaves that are easily taken for one another. Some share memory, or are one object."""
    array, tensor, items = np.ones((3, 2), np.float32), torch.rand(3, 2), [1]
    large, text = torch.rand(3, 9000), "x" * 2000
    arrays = [
        *(lambda: np.float32(np.random.rand(2, 2)), lambda: np.ones((2, 2), np.int32)),
        *(lambda: array[:2], lambda: array[1:], lambda: array, lambda: array[::-1][:2]),
        *(lambda: np.eye(2, 2, 1, np.float32).T, lambda: np.ones((2, 2), ">f4")),
        *(lambda: with_info(array[:2].copy()), lambda: tensor.numpy()[:2]),
        *(lambda: np.ma.masked_equal(array[:2], 1), lambda: np.ones(0, np.float32)),
    ]
    tensors = [
        *(lambda: torch.rand(2, 2), lambda: torch.rand(2, 2).T, lambda: torch.rand(4)),
        *(lambda: tensor[:2], lambda: tensor[1:], lambda: tensor, lambda: torch.rand(0)),
        *(lambda: torch.rand(2, 2).requires_grad_(), lambda: torch.rand(2, 2).to_sparse()),
        *(lambda: torch.rand(2, 2)._neg_view(), lambda: torch.rand(2, 2).bfloat16()),
        *(lambda: torch.rand(2, 2, device="meta"), lambda: with_info(torch.rand(2, 2))),
        *(lambda: with_attribute(torch.rand(2, 2)), lambda: freed(torch.rand(2, 2))),
        *(lambda: torch.rand(0).to_sparse(), lambda: torch.rand(1).expand(2, 2)),
    ]
    complexes = [lambda: torch.rand(2) * 1j, lambda: (torch.rand(2) * 1j).conj()]
    larges = [
        lambda: large[:2],
        lambda: large[1:],
        large[:2].clone,
        lambda: large[0, :4],
        large[:1].clone,
    ]
    constants = [
        [None, True, 1, -0.0, 1 << 63, 1 << 70, np.float64(1), 2j, ()],
        ["a", "é", "\ud800", text, b"a", b"a" * 2000, np.str_("a"), bytearray(b"a")],
        [items, [], [1, 2.0], [1, "a"], [1 << 70], [0] * 200, [items], (1,), {1}, print],
        [{"a": 1}, {"b": 1}, {np.str_("a"): 1}, {1: 1}, {}, OrderedDict(a=1), ivalue.Cell(1)],
    ]
    families = [[lambda each=each: each for each in family] for family in constants]
    return [arrays, arrays, tensors, tensors, complexes, larges, *families]


def assemble(leaves):
    a, b, c, d = (make() for make in leaves)
    return "call", [a, (b,)], {"c": c, "more": OrderedDict(d=d)}


@pytest.mark.parametrize("seed", range(4))
def test_a_value_is_written_alike_whatever_came_before(seed):
    chance, families, matches = random.Random(seed), leaf_makers(), 0
    for _ in range(60):
        kinds = chance.choices(chance.sample(families, 2), k=4)
        usual = [chance.choice(kind[: chance.choice([1, 3, 20])]) for kind in kinds]
        known = trained(assemble(usual))
        for _ in range(15):
            leaves, at = usual.copy(), chance.randrange(4)
            for place in {at, chance.choice([at, at - 1])}:
                leaves[place] = chance.choice([usual[place], chance.choice(kinds[place])])
            value = assemble(leaves)
            matches += known.match(value) is not None
            assert written(value, known) == written(value)
    assert matches > 100


def test_every_sort_of_value_is_written_as_usual():
    for value in samples().values():
        assert written(value, trained(value)) == written(value)


def test_the_plan_of_one_sample_writes_any_other_as_usual():
    values = [[value] for value in samples().values()]
    expected = list(map(written, values))
    for value in values:
        known = trained(value)
        for other, frames in zip(values, expected, strict=True):
            if known.match(other):
                assert written(other, known) == frames


CHANGES = [
    lambda v: v["t"].add_(1),
    lambda v: v["t"].t_(),
    lambda v: v["t"].resize_(3, 5).fill_(2),
    lambda v: v["t"].set_(v["u"]),
    lambda v: v["u"].requires_grad_(not v["u"].requires_grad),
    lambda v: setattr(v["t"], "data", v["t"].double()),
    lambda v: with_attribute(v["t"]),
    lambda v: with_info(v["a"]),
    lambda v: v.update(a=v["a"].view(v["a"].dtype.newbyteorder())),
    lambda v: v.update(a=v["a"][::-1]),
    lambda v: v.update(u=torch.nn.Parameter(v["u"].detach())),
    lambda v: v["items"].insert(0, True),
    lambda v: v["items"].append(v["t"]),
    lambda v: v.update(items=v.pop("items")),
    lambda v: v["state"].update(step=v["items"]),
    lambda v: setattr(v["state"], "_metadata", {"version": 1}),
]


@pytest.mark.parametrize("seed", range(4))
def test_a_value_that_changes_between_messages_is_written_as_it_is_now(seed):
    chance = random.Random(seed)
    for _ in range(25):
        value = {"items": [1], "t": torch.eye(2, 3), "u": torch.ones(2, 2), "a": np.arange(3)}
        value["state"] = OrderedDict(step=1)
        known = trained(value)
        assert known.match(value)
        for change in chance.sample(CHANGES, 3):
            with torch.no_grad(), suppress(RuntimeError):  # torch refuses some in some orders
                change(value)
            assert written(value, known) == written(value)


def test_threads_share_plans_and_layouts():
    def count_wrong(number):
        wrong = 0
        for n in range(100):
            # NumPy lets other threads run while it copies so many elements.
            rows = [np.full(4000 + n % 2, number * 100 + n) for _ in range(8)]
            arrived, facts = ivalue.loads(ivalue.dumps((rows, {str(number % 6): n})))
            wrong += not np.array_equal(arrived, rows) or facts != {str(number % 6): n}
        return wrong

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(count_wrong, range(8)))


def test_a_tensor_may_change_its_size():
    for ones in np.ones, torch.ones:
        known = trained([ones(3)])
        for shape in (), (0,), (5,), (2, 3), (30_000,), (200, 200):
            value = [ones(shape)]
            assert known.match(value) and written(value, known) == written(value)


def test_a_wide_integer_leaves_no_gap_among_later_records():
    value = ([1], (2,)), [3]
    assert ivalue.decode(written(value, trained((([1], (2,)), [1 << 70])))) == value


def test_a_plan_keeps_no_tensor_and_obeys_a_later_limit():
    value = [[[[torch.ones(2)]]]]
    known, tensor = trained(value), weakref.ref(value[0][0][0][0])
    assert known.match(value)
    with limits.override(depth=1):
        assert written(value, known)[0] is ivalue.LimitError
    del value
    assert tensor() is None


def test_structures_that_take_turns_all_get_plans():
    known, values = plans.Plans(), [(1,), [1], {"a": 1}, "a"]
    for value in values * 100:
        written(value, known)
    assert all(map(known.match, values))


def test_structures_that_never_recur_cost_few_plans(monkeypatch):
    known, made = plans.Plans(), []
    monkeypatch.setattr(plans._Planner, "build", lambda _, value: made.append(value) or {}.get)
    for number in range(3000):
        written({str(number): 0}, known)
    assert len(made) == 9
