"""Where torch's aliasing or a list's type cannot be known, a call is right or raises."""

import subprocess
import sys
from typing import Any, Union

import numpy as np
import pytest
import torch
from torch import nn

import ivalue
from ivalue import ir
from tests.script.oracle import archive_of

PRODUCERS = [
    *("torch.fft.fft(x, dim=1)", "torch.fft.rfft2(x, dim=[0, 2]).abs()", "torch.linalg.inv(x)"),
    "torch.linalg.qr(x)[1].abs() + 1",
    "torch.nn.functional.scaled_dot_product_attention(t, t, t)",
    *("torch.nn.functional.pad(t, [1, 1, 1, 1], 'reflect')", "t[:, torch.tensor([2, 0])]"),
    *("torch.stack([t, t], 1)", "torch.roll(t, 1, 2)", "torch.kron(t[0], t[0])", "t.double()"),
    *("torch.fft.fft(x).conj()", "torch.fft.fft(x).mH", "torch.zeros_like(t)"),
]
USES = [
    *("y.reshape(-1)[0] = 100.", "y.contiguous().zero_()", "y[0].flatten().add_(1)"),
    *("z = y.reshape(-1); y.add_(1); y = z", "y = y.as_strided([3], [2])"),
    *("y.conj().mul_(2)", "z = y.adjoint(); y.mul_(2); y = z"),
]


def outcomes(producer, use):
    """Return "right" or "refused" for each of several calls, with and without the optimiser."""
    text = f"def f(x):\n    t = x.permute(0, 2, 3, 1); y = {producer}; {use}; return y\n"
    function = torch.jit.CompilationUnit(text.replace("; ", "\n    ")).f
    x = torch.rand(3, 3, 3, 3, generator=torch.Generator().manual_seed(0)) + torch.eye(3)
    with torch.jit.optimized_execution(False):
        expected, found = function(x).resolve_conj(), set()
    for optimize in True, False:
        ours = ir.compile(ir.parse(str(function.inlined_graph)), optimize=optimize)
        for _ in range(3):
            try:
                result = ours(x.numpy())
            except ivalue.ScriptError as error:
                assert 'tensors="torch"' in str(error), text
                found.add("refused")
            else:
                assert ivalue.diff(result, expected, rtol=1e-3, atol=1e-4) == [], text
                found.add("right")
    return found


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_write_that_shows_in_torch_is_right_or_refused(producer):
    for use in USES:
        assert outcomes(producer, use)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_write_that_nothing_can_observe_passes(producer):
    assert outcomes(producer, "y = y.reshape(-1); y.mul_(2)") == {"right"}


@pytest.mark.parametrize("producer", ["torch.zeros(2, 3)", "torch.stack([x, x])", "x.double()"])
def test_plain_results_need_no_refusal(producer):
    assert all(outcomes(producer, use) == {"right"} for use in USES)


class Stored(nn.Module):
    def __init__(self):
        super().__init__()
        self.held = torch.zeros(2, 2, 2, 2)

    def forward(self, x):
        self.held = torch.conv2d(x, x[:, :, :1, :1])

    @torch.jit.export
    def bump(self):
        self.held.reshape(-1).add_(1)
        return self.held.clone()


def test_state_from_another_method_is_right_or_refused():
    theirs, x = Stored(), torch.rand(2, 2, 3, 3)
    ours = ivalue.load(archive_of(theirs))
    assert ivalue.diff(ours.bump(), theirs.bump()) == []
    ours(x)
    with pytest.raises(ivalue.ScriptError, match="what else this write would change"):
        ours.bump()


class BothSides(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole, self.flat = torch.zeros(2, 2), torch.zeros(4)

    def forward(self, x):
        self.whole = torch.linalg.inv(x).t()
        self.flat = self.whole.reshape(-1)

    @torch.jit.export
    def bump(self):
        self.whole.add_(1)
        return self.flat * 1


def test_a_later_call_cannot_write_to_one_of_two_attributes_that_may_be_one():
    ours = ivalue.load(archive_of(BothSides()))
    assert [ours.bump().sum() for _ in range(3)] == [0, 0, 0]
    ours(np.eye(2, dtype="f4"))
    with pytest.raises(ivalue.ScriptError, match="what else this write would change"):
        ours.bump()


class Asking(nn.Module):
    loaded: Union[list[int], list[str]]  # noqa: UP007
    single: Union[list[int], int]  # noqa: UP007

    def __init__(self):
        super().__init__()
        self.loaded, self.single = [1], [1]

    @torch.jit.export
    def empty(self):
        self.loaded = torch.jit.annotate(list[int], [])
        self.single = torch.jit.annotate(list[int], [])

    def forward(self, given: Union[list[int], int]):  # noqa: UP007
        return isinstance(given, list[int]), isinstance(self.single, list[int])

    @torch.jit.export
    def of_any(self, given: Any):
        return isinstance(given, list[str])

    @torch.jit.export
    def of_loaded(self):
        return isinstance(self.loaded, list[str])


def test_an_empty_list_from_outside_has_its_declared_type_or_raises():
    (theirs := torch.jit.script(Asking())).empty()
    ours = ivalue.load(archive_of(theirs))
    for _ in range(3):
        assert ours([]) == (True, True)
        assert (ours.of_any(["a"]), ours.of_any([1]), ours.of_any({})) == (True, False, False)
        for call in lambda: ours.of_any([]), ours.of_loaded:
            with pytest.raises(ivalue.ScriptError, match="this empty list"):
                call()


@pytest.mark.parametrize("name", ["add_", "mul_", "copy_", "pow_", "atan2_", "clamp_min_"])
def test_a_direct_call_writes_to_an_array_of_any_layout(name):
    values, other = np.arange(1, 5, dtype="f4"), np.full(4, 3, "f4")
    expected = ivalue.call(f"aten::{name}", values.copy(), other)
    for _ in range(3):
        unaligned = np.frombuffer(bytearray(17), "f4", 4, 1)
        for target in np.empty(4, ">f4"), np.empty(4, "f4")[::-1], unaligned:
            target[:] = values
            ivalue.call(f"aten::{name}", target, other)
            np.testing.assert_allclose(target, expected, 1e-6)


FORK_DURING_IMPORT = """
import os, signal, sys, threading
import ivalue

started = threading.Event()

class Watcher:
    def find_spec(self, name, path, target=None):
        if name == "ivalue.types.dtypes":
            started.set()

sys.meta_path.insert(0, Watcher())
threading.Thread(target=lambda: ivalue.load).start()
started.wait()
if not (child := os.fork()):
    signal.alarm(10)
    os._exit(0 if callable(ivalue.load) else 1)
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


def test_a_fork_waits_for_an_import_in_another_thread():
    assert subprocess.run([sys.executable, "-c", FORK_DURING_IMPORT], timeout=60).returncode == 0
