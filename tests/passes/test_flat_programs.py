"""A flat program has types, symbolic sizes and explicit state, and gives torch's results."""

import copy
import os
import random
import zlib

import numpy as np
import pytest
import torch
from torch import nn

import ivalue
from ivalue import ir
from ivalue.ir.guards import Check
from ivalue.ir.structures import OneOf, leaves
from tests.ir import random_programs, random_views
from tests.ir.programs import sample
from tests.ir.random_programs import CALLS
from tests.ir.random_views import SUBJECTS, module_with
from tests.models.comparing import as_arrays
from tests.passes.program_passes import (
    after_each_pass,
    check_passes,
    compile_program,
    copy_of,
    program_of,
)
from tests.script.oracle import archive_of, torch_load
from tests.script.random_programs import Host, methods

IS_WIDE = bool(os.environ.get("IVALUE_ALL_SAMPLES"))
WRITES_NOTHING = "torch.atleast_3d(T)"
"""The program of this subject assigns to an empty slice of its state."""


def check(data, calls, method="forward", observe=lambda module: None):
    """Compare with torch after each pass. `calls` may be a function that makes them afresh."""
    make = calls if callable(calls) else lambda: copy.deepcopy(calls)
    theirs, expected = torch_load(data), []
    for call in make():
        with torch.no_grad(), torch.jit.optimized_execution(False):
            expected.append(as_arrays((getattr(theirs, method)(*call), call, observe(theirs))))
    ours = ivalue.load(data).get_method(method)
    check_passes(ours, lambda: as_arrays(make()), expected, observe, rtol=1e-3, atol=1e-4)
    return program_of(ours, as_arrays(make()))


def kinds(program):
    return {node.kind for node in program.graph.walk()}


@pytest.mark.parametrize("seed", range(100 if IS_WIDE else 8))
def test_random_control_flow(seed):
    text = random_programs.source(seed).replace("def f(", "def forward(self, ")
    check(archive_of(module_with(text)), CALLS[2:8])


def test_a_loop_may_change_a_list_and_then_replace_it():
    text = """
def forward(self, x: Tensor, n: int):
    items = [x, x + 1]
    first = items
    for _ in range(n):
        items[0] = items[0] * 2
        items = [items[0] + 1, x]
    return first, items
"""
    check(archive_of(module_with(text)), [(sample(2, 3), n) for n in (0, 1, 3)])


@pytest.mark.parametrize(
    "subject", SUBJECTS if IS_WIDE else sorted({*SUBJECTS[::5], WRITES_NOTHING})
)
def test_random_views_of_arguments_and_state(subject):
    data = archive_of(module_with(random_views.source(zlib.crc32(subject.encode()), 10, subject)))
    try:
        with torch.jit.optimized_execution(False):
            torch_load(data)(*random_views.arguments(2, 2))
    except RuntimeError:
        pytest.skip("TorchScript refuses some assignments that eager torch takes")

    def calls():
        return [tuple(random_views.arguments(2, 2)) for _ in range(3)]

    check(data, calls, observe=lambda module: module.state)


@pytest.mark.parametrize("seed", range(100 if IS_WIDE else 8))
def test_random_methods_with_state(seed):
    torch.manual_seed(seed)
    scripted, rng = torch_load(archive_of(Host().eval())), random.Random(seed)
    for source in methods(seed):
        scripted.define(source)
    data, calls = archive_of(scripted), []
    for _ in range(6):
        call = torch.randn(rng.randint(1, 3), 3), torch.randn(2, 3), rng.randint(0, 3)
        call += rng.random() < 0.5, torch.randn(2, 3) if seed % 2 else None
        try:
            with torch.no_grad(), torch.jit.optimized_execution(False):
                scripted.run(*copy.deepcopy(call))
        except (RuntimeError, torch.jit.Error):
            break  # a flat program keeps no state from a call that fails
        calls.append(call)
    if not calls:
        pytest.skip("the first call raises")
    check(data, calls, "run", lambda module: module.attributes())


class Streaming(nn.Module):
    """Its first call, and each change of the batch, creates its state."""

    peak: torch.Tensor | None

    def __init__(self):
        super().__init__()
        self.linear, self.context, self.batch, self.peak = nn.Linear(3, 3), torch.zeros(0), 0, None
        self.register_buffer("counts", torch.zeros(2))
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        if self.batch != x.size(0):
            self.context = torch.zeros(0)
        if not len(self.context):
            self.context = torch.zeros(x.size(0), 3)
        peak = self.peak
        self.peak = x.max() if peak is None else torch.maximum(peak, x.max())
        for _ in range(x.size(0)):
            self.context = self.linear(self.context + x) * self.scale
            self.counts[1] += 1
        self.batch = x.size(0)
        return {"out": self.context, "sizes": self.counts * self.context.dim()}


def test_state_is_explicit_though_the_first_call_creates_it():
    calls = [(sample(rows, 3),) for rows in (1, 1, 2, 2, 1)]
    program = check(archive_of(Streaming()), calls, observe=lambda it: (it.peak, it.counts))
    state = {it.name: it for it in program.state}
    assert state.keys() == {"batch", "context", "peak", "counts"}
    assert isinstance(state["context"].structure, OneOf)
    assert dict(program.state_leaves())["context"].schema_str == "Float(*, 3)"
    assert program.weights.keys() == {"linear.weight", "linear.bias", "scale"}
    assert [name for name, _ in leaves(program.result)] == ["out", "sizes"]
    assert not kinds(program) & {"prim::GetAttr", "prim::SetAttr", "aten::dim"}
    assert len(program.graph.find_all("aten::linear")) == 1


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, data: dict[str, torch.Tensor], pair: tuple[torch.Tensor, int]):
        x, hidden = data["x"], [pair[0], pair[0] * pair[1]]
        while x.dim() < 3:
            x = x.unsqueeze(0)
        outputs = []
        for step in x[0].unbind(0):
            for at, layer in enumerate(self.layers):
                hidden[at] = step = layer(step + hidden[at])
            outputs.append(step)
        if bool(x.sum() > 0):
            data["x"] = -data["x"]
        if x.dtype != torch.float32:
            raise ValueError("expected floats")
        return torch.stack(outputs), hidden, data["x"]


def test_containers_dissolve_and_only_what_depends_on_the_call_is_left():
    calls = [({"x": sample(rows, 3) + shift}, (sample(3), 2)) for rows, shift in [(2, 9), (4, -9)]]
    program = check(archive_of(Containers()), calls)
    assert [it.name for it in program.graph.inputs] == ["data.x", "pair.0"]
    assert [it.type.schema_str for it in program.graph.inputs] == ["Float(s0, 3)", "Float(3)"]
    assert [len(program.graph.find_all(it)) for it in ("prim::If", "prim::Loop")] == [1, 1]
    assert not kinds(program) & {"prim::DictConstruct", "prim::TupleConstruct", "aten::_set_item"}
    assert [len(type.shape) for _, type in leaves(program.result)] == [2, 1, 1, 2]
    assert [it.expected for it in program.guards if it.check is Check.EQUALS] == [2]


def test_a_call_outside_the_guards_is_refused():
    module, x = ivalue.load(archive_of(nn.Bilinear(3, 3, 1))), np.ones((2, 3), np.float32)
    sizes = {"input1": {0: "batch"}, "input2": {-2: "batch"}}
    run = compile_program(program_of(module.forward, [(x, x)], sizes))
    assert run(module, x[:1], x[:1]).shape == (1, 1)
    for other in x[:1], x[:, :2], x.astype(np.float64):
        with pytest.raises(ivalue.BindError, match=r"Float\(batch, 3\) for input2"):
            run(module, x, other)
    module.bias = np.zeros(1, np.float32)
    with pytest.raises(ivalue.BindError, match="for bias"):
        run(module, x, x)


def test_bad_examples_are_explained():
    module, x = ivalue.load(archive_of(nn.BatchNorm1d(3).eval())), np.ones((2, 3), np.float32)
    with pytest.raises(ivalue.UsageError, match="differ in input"):
        program_of(module.forward, [(x,), (x[None],)])
    with pytest.raises(ivalue.UsageError, match="no tensor argument is named"):
        program_of(module.forward, [(x,)], {"x": {0: "n"}})
    with pytest.raises(ivalue.ScriptError, match="always raises: expected 2D or 3D input"):
        program_of(module.forward, [(x[0],)])


class ChangesAChoice(nn.Module):
    def forward(self, x):
        first, second = [x], [x + 1]
        chosen = first if bool(x.sum() > 0) else second
        chosen.append(x)
        return len(first)


def test_a_list_that_a_branch_chose_is_still_the_same_list():
    check(archive_of(ChangesAChoice()), [(torch.ones(2),), (-torch.ones(2),)])


class ReshapesItsArgument(nn.Module):
    def forward(self, x):
        x.unsqueeze_(0)
        return x.dim()


def test_what_a_flat_program_cannot_say_is_refused_with_its_line():
    module = ivalue.load(archive_of(ReshapesItsArgument()))
    with pytest.raises(ivalue.ScriptError, match=r"x\.unsqueeze_"):
        program_of(module.forward, [(np.ones(2),)])


def test_a_batch_norm_folds_into_the_weights_of_a_flat_program():
    norm = nn.BatchNorm1d(4)
    norm.running_var.uniform_(0.5, 2)
    data = archive_of(nn.Sequential(nn.Conv1d(3, 4, 3), norm).eval())
    *_, (_, program) = after_each_pass(
        check(data, [(sample(n, 3, 5),) for n in (1, 2)]), ["decompose"]
    )
    assert kinds(program) == {"prim::Constant", "aten::conv1d"}


def test_the_verifier_knows_schemas_and_signatures():
    module = ivalue.load(archive_of(nn.ReLU()))
    program = program_of(module.forward, [(np.ones(2),)])
    wrong = copy_of(program)
    (relu,) = wrong.graph.find_all("aten::relu")
    relu.replace_input(0, wrong.graph.prepend(ir.add_constant(ir.Graph(), "a").node).output)
    with pytest.raises(ivalue.GraphError, match="expected Tensor for self, got str"):
        wrong.verify()
    program.graph.add_output(program.graph.inputs[0])
    with pytest.raises(ivalue.GraphError, match="expected 1 outputs, got 2"):
        program.verify()
