"""A structure that recurs gets a plan, which writes the same bytes as a scan."""

import random
import weakref
from collections import OrderedDict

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
