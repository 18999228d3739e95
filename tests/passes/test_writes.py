"""Writes reach what they reach in torch, and repeated calls agree."""

import logging
import os
import threading
from typing import Any, Optional, Union

import numpy as np
import pytest
import torch
from torch import nn

import ivalue
from ivalue import ir
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.runtime import variants
from tests.script.oracle import archive_of, check

PRODUCERS = [
    *("x.transpose(2, 3) + x", "(x.permute(0, 2, 3, 1) * 2).relu()", "x.transpose(0, 3).sum(1)"),
    *("torch.einsum('abij,abjk->kabi', [x, x])", "torch.conv2d(x, x)", "x.transpose(1, 2).flip(0)"),
    "torch.max_pool2d(torch.conv2d(x, x[:, :, :1, :1]), [2, 2], [1, 1])",
    *("torch.cat([x.transpose(2, 3), x])", "torch.softmax(x.transpose(1, 3), 0)"),
]
USES = [
    *("y.reshape(-1)[0] = 100.", "y.contiguous().zero_()", "y.flatten(1).add_(1)"),
    *("z = y.reshape(-1); y.add_(1); y = z", "y = y.as_strided([3], [1])"),
    "for _ in range(int(x.sum() > 0) + 1): y.ravel().mul_(2)",
]


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_write_through_a_reshape_lands_where_it_does_in_torch(producer):
    x = torch.rand(3, 3, 3, 3)
    for use in USES:
        text = f"def f(x):\n    y = {producer}\n    {use}\n    return y\n"
        text = text.replace("; ", "\n    ").replace("): y", "):\n        y")
        function = torch.jit.CompilationUnit(text).f
        for optimize in True, False:
            ours = ir.compile(ir.parse(str(function.graph)), optimize=optimize)
            for _ in range(3):
                assert ivalue.diff(ours(x.numpy()), function(x), rtol=1e-5) == [], text


def test_a_write_that_no_one_sees_through_a_reshape_costs_no_copy():
    text = "def f(x):\n    y = x.t() + x\n    return y.reshape(y.size(0), -1).add_(1)\n"
    function = ir.compile(ir.parse(str(torch.jit.CompilationUnit(text).f.graph)))
    function(np.ones((2, 2), "f4"))
    assert not function.variants.specializer.keeps_strides


class Increments(nn.Module):
    def forward(self, x, others: list[torch.Tensor]):
        others[0].add_(1)
        return x.add_(1)


class Hooked(Increments):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(doubled)


def doubled(module, inputs: tuple[torch.Tensor, list[torch.Tensor]], result: torch.Tensor):
    return result * 2


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(2, ">f4"),
        lambda: np.zeros(2, "f4")[::-1],
        lambda: np.zeros(9, "u1")[1:].view("f4"),
        lambda: torch.zeros(2)._neg_view(),
    ],
)
def test_a_write_reaches_an_argument_that_had_to_be_copied(tensors, make):
    model = ivalue.load(archive_of(Increments()), tensors=tensors)
    graph = "graph(%x : Tensor, %y : Tensor[]):\n  %z : Tensor = aten::cos_(%x)\n  return (%z)"
    model(x := make(), others=[y := make()])
    model(twice := make(), [twice])
    ir.compile(ir.parse(graph), tensors)(z := make(), [])
    ivalue.load(archive_of(Hooked()), tensors=tensors)(hooked := make(), [make()])
    assert [it.tolist() for it in (x, y, z, hooked, twice)] == [[1, 1]] * 4 + [[2, 2]]


def test_overlapping_arguments_that_cannot_both_be_written_are_refused():
    x = np.zeros(2, "f4")
    with pytest.raises(ivalue.BindError, match="share memory"):
        ivalue.load(archive_of(Increments()), tensors="torch")(x, [x[::-1]])


class Totals(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self):
        return [self.total[:1]]

    @torch.jit.export
    def step(self):
        return torch._cast_Float(self.total).mul_(2)


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_returned_state_stays_the_state_and_a_fork_has_its_own(tensors):
    model = ivalue.load(archive_of(Totals()), tensors=tensors)
    (held,) = model()
    model.step()
    model.fork().step()
    assert (held.tolist(), model.total.tolist()) == ([2], [2, 2])


class Residual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(3, 3), activation

    def forward(self, x):
        return self.activation(self.linear(x))


@pytest.mark.parametrize("activation", [nn.LeakyReLU(), nn.ELU()])
def test_the_result_of_an_activation_may_be_written_before_the_backward_pass(activation):
    module, gradients = Residual(activation), []
    for model in module, ivalue.load(archive_of(module), tensors="torch"):
        model(x := torch.ones(2, 3, requires_grad=True)).add_(x).sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


class Normalised(nn.Module):
    """Only a variant that knows the shapes sees that the norm follows the convolution directly."""

    def __init__(self, is_hidden):
        super().__init__()
        self.is_hidden, self.convolve, self.norm = is_hidden, nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = (x * 2 if x.dim() == 3 else x * 3).relu_()
        x = self.convolve(x)
        return self.norm(x.to(torch.float32) if self.is_hidden else x)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_every_call_gives_the_bits_of_the_first(is_hidden):
    model, x = ivalue.load(archive_of(Normalised(is_hidden).eval())), torch.randn(1, 4, 16).numpy()
    assert len({model(x).tobytes() for _ in range(6)}) == 1


def kind_of(value: Any) -> int:
    if torch.jit.isinstance(value, list[int]):
        return 1
    if torch.jit.isinstance(value, list[Optional[int]]):  # noqa: UP045
        return 2
    if torch.jit.isinstance(value, tuple[list[int], int]):
        return 3
    return 4 if torch.jit.isinstance(value, dict[str, int]) else 0


def carried(n: int, given: list[str]):
    value: Union[list[int], list[str]] = [1]  # noqa: UP007
    for step in range(n):
        names = ["a"]
        names.pop()
        value = given if step else names
    maybe: list[Optional[int]] = [1]  # noqa: UP045
    floats: dict[str, float] = {}
    found: list[Any] = [value, maybe, floats, (given, 1), [1][:0]]
    return [kind_of(item) for item in found]


@pytest.mark.parametrize("optimize", [True, False])
def test_a_list_or_dict_has_its_type_though_its_items_do_not_show_it(optimize):
    ours = ir.compile(ir.parse(str(torch.jit.script(carried).inlined_graph)), optimize=optimize)
    for n in (0, 1, 2, 3, 4, 5, 100) * 2:
        assert ours(n, []) == torch.jit.script(carried)(n, [])


class Keeps(nn.Module):
    kept: Union[list[int], list[str], None]  # noqa: UP007

    def __init__(self):
        super().__init__()
        self.kept = None

    def forward(self, n: int):
        kind, names = kind_of(self.kept), ["a"][:n]
        self.kept = names
        return kind


def test_an_empty_list_keeps_its_type_from_call_to_call():
    check(archive_of(Keeps()), (0,), (0,), (1,), (0,), (0,))


@pytest.mark.unsound_graph
def test_the_specialiser_says_why_it_gave_up(monkeypatch, caplog):
    monkeypatch.setattr(variants, "compile_body", lambda: None)
    function = ir.compile(ir.parse("graph(%x : int):\n  return (%x)"))
    with caplog.at_level(logging.DEBUG, "ivalue.ir"):
        assert function(3) == 3
    assert caplog.messages[0].startswith("not specialised at all: TypeError")
    assert caplog.records[0].exc_info


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_a_model_that_another_thread_prepares():
    has_started, done = threading.Event(), []

    def prepare():
        with BUILD_LOCK:
            has_started.set()
            threading.Event().wait(0.05)
            done.append(True)

    (thread := threading.Thread(target=prepare)).start()
    has_started.wait()
    if not (child := os.fork()):
        os._exit(0 if done and BUILD_LOCK.acquire(timeout=5) else 1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
