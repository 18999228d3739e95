"""Programs and calling patterns that would show a wrong guess of the optimiser."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import ivalue
from ivalue import ir
from tests.ir.oracle import assert_same
from tests.models.comparing import archive

on_both_back_ends = pytest.mark.parametrize("tensors", ["numpy", "torch"])


def writes_one_input_and_reads_the_other(x, y, n: int):
    before = y * 2
    x.add_(1)
    return before + y, (x * 2).tanh()


def writes_through_a_view_of_an_intermediate(x, y, n: int):
    z = x + y
    row, total = z[0], z.exp()
    row.mul_(n)
    return z.neg(), total, row


def adds_a_dead_intermediate_in_place(x, y, n: int):
    z = x * 2
    view = z[1:]
    z += y.abs()
    z.mul_(y + 1).clamp_(min=y - 1).copy_(z + y)
    return view


def reads_a_buffer_through_its_transpose(x, y, n: int):
    z = x + y
    w = x * y
    return z + z.t(), w - w[0], (x - y).t().relu()


def returns_what_could_be_folded(x, y, n: int):
    ones, steps = torch.ones(3), torch.arange(6.0)
    return ones, torch.ones(3), steps.view(2, 3), steps[1:], x + ones, [1, 2], x.size()


def writes_what_could_be_folded(x, y, n: int):
    first, second = torch.zeros(3), torch.zeros(3)
    view, early = first[1:], first + 1
    for i in range(n):
        view += x[0, i % 3]
    if bool(x[0, 0] > 0):
        second[0] = 5.0
    return first * 2, second + 1, early, first.is_set_to(second), early.is_set_to(early)


def compares_storages_of_equal_constants(x, y, n: int):
    return torch.zeros(3).is_set_to(torch.zeros(3))


def has_shapes_that_follow_the_data(x, y, n: int):
    kept, places = x[x > 0], torch.nonzero(y > 0)
    counts = (x[0] > 0).long() + 1
    repeated, cut = y.repeat_interleave(counts, 0), y[: int(counts[0])]
    hot = functional.one_hot(counts)
    return kept.size(0), places.size(), repeated.size(0), cut.numel(), hot.size(1), x[:n].size(0)


def has_a_dtype_that_follows_the_data(x, y, n: int):
    z = x.double() if bool(x[0, 0] > 0) else x + 1
    for _ in range(int(y[0, 0] > 0) + 1):
        z = torch.cat([z, z])
    return z.dtype == torch.float64, z.size(0), z + 1


def takes_numbers_that_vary(x, y, n: int):
    power = float(x[0, 0] > 0) + float(y[0, 0] > 0)
    z = x.t().pow(power).contiguous().view(-1)
    return z, torch.add(x.t(), y, alpha=int(power)).reshape(-1), x.select(0, int(power)) + n


def copies_only_some_layouts(x, y, n: int):
    x.contiguous().add_(1)
    y.reshape(-1).mul_(2)
    x.float().sub_(3)
    return x, y


def activates_an_out_argument(x, y, n: int):
    out = torch.zeros(3, 3)
    return torch.ops.aten.linear(x.float(), y.float(), None, out=out).relu(), out


def keeps_intermediates_in_containers(x, y, n: int):
    z, table = x + 1, {"y": y * 2}
    items = [z]
    alias = items
    for _ in range(n):
        alias.append(items[-1].sigmoid())
    return z.exp(), table["y"].neg(), items, table["y"]


def compares_identities(x, y, n: int):
    z = x + 1
    other = z if bool(x[0, 0] > 0) else y
    return x is y, z is x, z is other, z is z.add_(1), x.t() is y, z is x + 1


def forks(x, y, n: int):
    z = x + 1
    future = torch.jit.fork(writes_one_input_and_reads_the_other, z, y, n)
    return torch.jit.wait(future), z * 2


PROGRAMS = [
    writes_one_input_and_reads_the_other,
    writes_through_a_view_of_an_intermediate,
    adds_a_dead_intermediate_in_place,
    reads_a_buffer_through_its_transpose,
    returns_what_could_be_folded,
    writes_what_could_be_folded,
    compares_storages_of_equal_constants,
    has_shapes_that_follow_the_data,
    has_a_dtype_that_follows_the_data,
    takes_numbers_that_vary,
    copies_only_some_layouts,
    activates_an_out_argument,
    keeps_intermediates_in_containers,
    compares_identities,
    forks,
]
ARRANGEMENTS = [
    lambda a, b: (a[:9].reshape(3, 3), b[:9].reshape(3, 3)),
    lambda a, b: (a[:9].reshape(3, 3),) * 2,
    lambda a, b: (a[:9].reshape(3, 3), a[3:12].reshape(3, 3)),
    lambda a, b: (a[:9].reshape(3, 3).T, b.reshape(3, 6)[:, :3]),
]


def scribble_on(results):
    for result in tree_leaves(results):
        if isinstance(result, np.ndarray | torch.Tensor):
            result[...] = 7
    for result in results if isinstance(results, tuple) else ():
        if isinstance(result, list):
            result.clear()


@pytest.mark.parametrize("program", PROGRAMS)
@on_both_back_ends
def test_results_and_inputs_follow_torch_however_the_inputs_lie(program, tensors):
    data, random = archive(program), np.random.default_rng(0)
    ours, theirs = ivalue.load(data, tensors=tensors), torch.jit.load(io.BytesIO(data))
    for arrange in [*ARRANGEMENTS, ARRANGEMENTS[0]]:
        for n in 2, 2, 2, 2, 2, 70:
            memory = random.standard_normal((2, 18), np.float32)
            reference = torch.tensor(memory)
            mine = memory if tensors == "numpy" else torch.from_numpy(memory)
            with torch.jit.optimized_execution(False):
                expected = theirs(*arrange(*reference), n)
            assert_same(results := ours(*arrange(*mine), n), expected)
            assert_same(memory, reference)
            scribble_on(results)


@on_both_back_ends
def test_read_only_and_expanded_inputs_are_not_taken_for_weights(tensors):
    ours = ivalue.load(archive(reads_a_buffer_through_its_transpose), tensors=tensors)
    row = np.float32([1, 2, 3])
    expand = np.broadcast_to if tensors == "numpy" else lambda it, to: torch.tensor(it).expand(to)
    x = expand(row, (3, 3))
    for _ in range(4):
        row += 1
        reference = torch.tensor(np.array(x.tolist(), np.float32))
        assert_same(ours(x, x, 0), reads_a_buffer_through_its_transpose(reference, reference, 0))


@on_both_back_ends
def test_random_operators_draw_anew_in_each_call(tensors):
    def draws(x):
        ones = torch.ones(64)
        return [
            torch.rand(64),
            torch.randn_like(ones),
            torch.randperm(64),
            torch.randint(9, [64]),
            torch.bernoulli(ones / 2),
            torch.multinomial(ones, 32),
            torch.empty(64).uniform_(),
            functional.dropout(ones, 0.5, True),
            functional.rrelu(-ones, training=True),
        ]

    ours = ivalue.load(archive(draws), tensors=tensors)
    calls = [ours(np.ones(1)) for _ in range(4)]
    for drawn in zip(*calls, strict=True):
        assert len({str(it.tolist()) for it in drawn}) == 4


@on_both_back_ends
def test_a_size_in_a_tensor_follows_a_write_through_a_view(tensors):
    graph = ir.parse("""
graph():
  %zero : int = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %size : Tensor = prim::NumToTensor(%one)
  %view : Tensor = aten::unsqueeze(%size, %zero)
  %sum : Tensor = aten::add_(%view, %one, %one)
  %number : int = aten::Int(%size)
  return (%number)
""")
    assert ir.compile(graph, tensors)() == 2


class Shaped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.flag = nn.Linear(3, 2), nn.Linear(3, 2), True

    def forward(self, x):
        y = self.first(x) if self.flag else self.second(x)
        ones = torch.ones(y.size())
        sizes = [y.size(at) for at in range(y.dim())] + [y.numel(), x.dim(), x.numel(), len(x)]
        return y.float(), sizes, y.dtype, ones.dtype, y.device.type


@on_both_back_ends
def test_weights_of_other_shapes_flags_and_submodules_take_effect(tensors):
    data = archive(Shaped())
    ours, theirs = ivalue.load(data, tensors=tensors), torch.jit.load(io.BytesIO(data))

    def widen(model):
        model.first.weight, model.first.bias = torch.ones(5, 3), torch.zeros(5)

    def swap(model):
        model.first.weight, model.first.bias = model.second.weight, model.second.bias

    def shrink_in_place(model):
        if isinstance(model.first.weight, torch.Tensor) and tensors == "torch":
            model.first.weight.data, model.first.bias.data = torch.ones(1, 3), torch.ones(1)

    for edit in id, widen, shrink_in_place, swap, widen, lambda it: setattr(it, "flag", False):
        edit(ours), edit(theirs)
        for _ in range(4):
            assert_same(ours(torch.ones(4, 3)), theirs(torch.ones(4, 3)))


def test_autocast_and_the_default_dtype_and_device_take_effect():
    model = Shaped().requires_grad_(False)
    ours, x = ivalue.load(archive(model), tensors="torch"), torch.ones(4, 3)
    for _ in range(3):
        assert ours(x)[2:] == (6, 6, "cpu")
    with torch.autocast("cpu"):
        assert ours(x)[2:] == (15, 6, "cpu")
    torch.set_default_dtype(torch.float64)
    try:
        assert ours(x)[2:] == (6, 7, "cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        assert ours(x)[2:] == (6, 6, "cpu")


def test_a_traced_constant_may_be_written_by_its_model_or_by_a_caller():
    step, scale = torch.tensor(1.0), torch.tensor(2.0)

    def function(x):
        positions = torch.arange(x.size(0))
        early = (positions * scale).unsqueeze(0) + x.size(0) + x.size(0)
        step.add_(1)
        return early + positions * step + x, scale

    data = archive(function, (torch.ones(3),))
    ours, theirs = ivalue.load(data, tensors="torch"), torch.jit.load(io.BytesIO(data))
    for call in range(8):
        with torch.jit.optimized_execution(False):
            results = ours(torch.ones(3)), theirs(torch.ones(3))
        assert_same(*results)
        for _, constant in results if call == 4 else ():
            constant.add_(1)


def test_what_was_folded_in_inference_mode_serves_autograd_later():
    def function(x):
        return x * torch.arange(x.size(0)).float().view(x.size(0))

    ours = ivalue.load(archive(function), tensors="torch")
    with torch.inference_mode():
        for _ in range(3):
            ours(torch.ones(3))
    ours(x := torch.ones(3, requires_grad=True)).sum().backward()
    assert x.grad.tolist() == [0, 1, 2]
