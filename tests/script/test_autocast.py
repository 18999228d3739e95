"""Scripted `autocast` blocks cast what torch's JIT casts."""

import pytest
import torch
from torch.nn import functional

import ivalue
from ivalue.passes import autocast
from tests.script.oracle import BACK_ENDS, archive_of, assert_same, check, converted
from tests.torch_build import needs_reference_tables

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
X = torch.tensor([[1.001, 2.003], [3.007, -0.5]])
CALLS = [[X], [X], [X], [X.double()], [X.half()]]


def each_rule(a):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        b = torch.mm(a, a)
        kept = [b.relu(), b.softmax(0), torch.cat([b, b]), b.clone().exp_(), a.long() * 2]
        full = [b + 1, b * b, (b / 8).exp(), b.sum(), b.sum(dtype=torch.float64), b.log_softmax(0)]
        reduced = [functional.linear(a, a, a[0]), torch.conv2d(a[None, None], a[None, None])]
    return kept, full, reduced, torch.mm(a, a)


def nested(a):
    products = []
    with torch.autocast("cpu", dtype=torch.float16):
        with torch.autocast("cpu", enabled=False):
            products.append(a @ a)
            with torch.autocast("cpu"):
                products.append(a @ a)
        with torch.autocast("cuda", enabled=False):
            for step in range(a.size(0)):
                products.append(a @ a if step else a.t() @ a)
    return products


def deprecated_spellings(a):
    with torch.cuda.amp.autocast():
        first = a @ a
    with torch.cpu.amp.autocast():
        second = a @ a
    return first, second


class Exact(torch.nn.Module):
    def forward(self, a):
        with torch.autocast("cpu", enabled=False):
            return a @ a


class Calls(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.exact = torch.nn.Linear(2, 2), Exact()

    def forward(self, a):
        with torch.autocast("cpu"):
            inside = self.dense(a), self.exact(a)
        return inside, self.dense(a)


class Configured(torch.nn.Module):
    """Torch's JIT refuses settings that are not constants."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(2, 2, 1)

    def forward(self, a: torch.Tensor, device: str, enabled: bool):
        with torch.autocast(device, enabled=enabled):
            return self.conv(a)


@pytest.mark.parametrize("function", [each_rule, nested])
def test_blocks_cast_as_in_torch(function):
    check(archive_of(function), *CALLS, tolerance=1e-2)


def test_the_deprecated_spellings_cast_as_in_torch():
    try:
        data = archive_of(deprecated_spellings)
    except TypeError:
        pytest.skip("on this Python, torch cannot script its deprecated classes")
    check(data, *CALLS, tolerance=1e-2)


def test_the_mode_reaches_into_calls():
    check(archive_of(Calls()), [X], [X], [X], tolerance=1e-2)


@pytest.mark.parametrize("tensors", BACK_ENDS)
def test_settings_may_be_known_only_at_run_time(tensors):
    eager = Configured()
    module = ivalue.load(archive_of(eager), tensors=tensors)
    for settings in ("cpu", True), ("cpu", False), ("cuda", True):
        result = module(converted(X, tensors), *settings)
        assert_same(result, eager(X, *settings).detach(), tensors, 1e-2)


def test_only_casts_are_left_of_a_block():
    graph = ivalue.load(archive_of(Calls())).graph
    ivalue.ir.verify(graph)
    assert graph.find_all("aten::_autocast_to_reduced_precision")
    assert not graph.find_all("prim::Enter") + graph.find_all("prim::CreateObject")


@needs_reference_tables
def test_the_eager_rules_name_what_torch_registers():
    names = torch._C._dispatch_get_all_op_names()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    registered = {name.partition(".")[0] for name in names if has_kernel(name, "AutocastCPU")}
    promoting = {"aten::cat", "aten::stack", "aten::index_copy"}
    assert autocast.EAGER_CPU.reduced | autocast.EAGER_CPU.full == registered - promoting
