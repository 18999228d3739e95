"""Specialising a model on its weights, options and shapes changes no result."""

import gc
import io
import linecache
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

import ivalue
from ivalue import ir
from ivalue.passes.specialize import predicting
from ivalue.passes.specialize.predicting import predict
from ivalue.runtime import variants
from tests.ir.oracle import assert_same
from tests.ir.programs import sample
from tests.script.oracle import archive_of, check


def exported(module, tensors="numpy"):
    theirs, buffer = torch.jit.script(module.eval()), io.BytesIO()
    torch.jit.save(theirs, buffer)
    return ivalue.load(buffer.getvalue(), tensors=tensors), theirs


def network():
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(4)
    for statistic in norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data:
        statistic.uniform_(0.5, 2)
    return nn.Sequential(
        nn.Conv1d(3, 4, 3), norm, nn.ReLU(), nn.Dropout(), nn.Linear(4, 2), nn.ELU()
    )


def test_every_call_gives_the_same_bits_in_a_new_array():
    ours, theirs = exported(network())
    for batch in 1, 2, 1, 3:
        x = sample(batch, 3, 6).numpy()
        results = [ours(x) for _ in range(4)]
        assert_same(results[0], theirs(sample(batch, 3, 6)))
        assert all(np.array_equal(result, results[0]) for result in results)
        assert not np.may_share_memory(*results[-2:])
        assert np.array_equal(x, sample(batch, 3, 6))


def test_layouts_come_from_rules_and_no_kernel_is_run_for_them(monkeypatch):
    found = {}

    def without_kernel(operation, *rest):
        found[operation.schema.name] = predict(operation._replace(kernel=None), *rest)
        return found[operation.schema.name]

    monkeypatch.setattr(predicting, "predict", without_kernel)
    ours, theirs = exported(nn.Sequential(*network(), nn.MaxPool1d(2), nn.Flatten(), nn.Softmax(1)))
    for _ in range(3):
        assert_same(ours(sample(2, 3, 6).numpy()), theirs(sample(2, 3, 6)))
    assert {"aten::conv1d", "aten::elu", "aten::flatten", "aten::softmax"} <= found.keys()
    assert all(it.layouts[0].strides for it in found.values())


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
@pytest.mark.parametrize(
    "call",
    [
        *("reshape([7])", "reshape([-2, 3])", "flatten(2, 1)", "unflatten(0, [3, 1])", "t()"),
        *("permute([0, 0, 1])", "expand([2, 4, 1])", "expand([3])", "select(0, 2)", "unsqueeze(5)"),
        *("transpose(0, 3)", "narrow(1, 2, 2)", "squeeze(3)", "add(y)", "view_as(y + x)"),
        *("reshape([2, 3, 1]).to(y + x)", "unfold(1, 4, 1)", "split([1, 1], 1)[0]"),
    ],
)
def test_a_call_whose_sizes_alone_are_used_still_fails(call, tensors):
    source = (
        f"def f(x, y):\n  z = x.{call}\n  return z.dim(), z.numel(), len(z), x.size(), y.size()\n"
    )
    run = ir.compile(ir.parse(str(torch.jit.CompilationUnit(source).f.graph)), tensors)
    arguments = [it if tensors == "torch" else it.numpy() for it in (sample(2, 3, 1), sample(5, 1))]
    for _ in range(4):
        with pytest.raises(ivalue.Error):
            run(*arguments)


@pytest.mark.parametrize(
    "result",
    [
        "torch.matmul(x, y).relu()",
        "torch.matmul(x, y).relu().size(0)",
        "torch.ones(2, 5).view_as(torch.matmul(x, y))",
        "x.type_as(torch.matmul(x, y))",
    ],
)
def test_a_layer_that_rules_stand_in_for_still_refuses_its_arguments(result):
    function = torch.jit.CompilationUnit(f"def f(x, y):\n  return {result}\n").f
    run = ir.compile(ir.parse(str(function.graph)))
    for _ in range(3):
        assert_same(
            run(sample(2, 3).numpy(), sample(3, 5).numpy()), function(sample(2, 3), sample(3, 5))
        )
    for _ in range(4):
        with pytest.raises(ivalue.Error, match="matmul"):
            run(sample(2, 3).numpy(), sample(4, 5).numpy())


@pytest.mark.parametrize(
    "source", ["(x.t() * 2).contiguous()", "x.t() * 2", "(x * 2)[1:].contiguous()"]
)
def test_as_strided_sees_the_storage_that_it_sees_in_torch(source):
    text = f"def f(x):\n  return ({source}).as_strided([2, 3], [1, 2], 1) + 0\n"
    function = torch.jit.CompilationUnit(text).f
    run = ir.compile(ir.parse(str(function.graph)))
    for _ in range(3):
        assert_same(run(sample(3, 4).numpy()), function(sample(3, 4)))


def test_a_folded_batch_norm_still_follows_torch_without_a_batch_dimension():
    ours, theirs = exported(network())
    for _ in range(3):
        assert_same(ours(sample(3, 6).numpy()), theirs(sample(3, 6)))


def test_an_assigned_weight_or_mode_takes_effect_at_the_next_call():
    ours, theirs = exported(network()[:3])
    x = sample(2, 3, 6)
    for step in range(8):
        for _ in range(3):
            assert_same(ours(x.numpy()), theirs(x))
        layer, name = [("0", "weight"), ("1", "running_var")][step % 4 == 3]
        changed = getattr(getattr(theirs, layer), name).detach().mul_(1.5)
        setattr(getattr(ours, layer), name, changed.numpy().copy())
    ours.train(), theirs.train()
    for _ in range(3):
        assert_same(ours(x.numpy()), theirs(x))
    assert_same(ours.eval()(x.numpy()), theirs.eval()(x))


def test_running_statistics_may_be_written_between_calls():
    ours, theirs = exported(network()[:2])
    x = sample(2, 3, 6)
    for _ in range(3):
        for mode in False, False, False, True:
            assert_same(ours.train(mode)(x.numpy()), theirs.train(mode)(x))


def test_threads_share_a_model_while_it_is_being_specialised():
    ours, theirs = exported(network())
    inputs = [sample(1 + at % 3, 3, 6) + at for at in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ours, [x.numpy() for x in inputs]))
    assert_same(results, [theirs(x) for x in inputs])


def test_gradients_flow_through_activations_that_run_in_place():
    ours, theirs = exported(network(), "torch")
    mine, other = sample(2, 3, 6).requires_grad_(), sample(2, 3, 6).requires_grad_()
    ours(mine).sum().backward()
    theirs(other).sum().backward()
    assert_same(mine.grad, other.grad)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self):
        self.count += 1
        return self.count


class Stateful(nn.Module):
    history: list[int]

    def __init__(self):
        super().__init__()
        self.first = self.second = Counter()
        self.cache, self.scale, self.history = torch.zeros(1, 2), 1.0, [0]

    def forward(self, x, repeats: int):
        before, length = self.second.count, len(self.history)
        seen = [before]
        for _ in range(repeats):
            seen.append(self.second.count + len(self.history))
            if bool(x.sum() > 0):
                self.first()
            self.history.append(self.first.count)
        old = self.cache
        self.cache = torch.cat([old, (x * self.scale).relu()])
        with torch.no_grad():
            self.scale = -self.scale
        return old + 1, self.cache.sum(0), seen, length, self.second.count


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_state_that_keeps_changing_is_followed(tensors):
    ours, theirs = exported(Stateful(), tensors)
    for step in range(24):
        x, repeats = sample(1, 2) + step % 3, [2, 2, 100, 0, step][step % 5]
        assert_same(ours(x if tensors == "torch" else x.numpy(), repeats), theirs(x, repeats))


def test_what_is_known_ahead_is_gone_from_the_code():
    def function(x):
        rows = x.view(x.size(0) * x.size(1), -1).contiguous()
        if rows.dim() != 2:
            raise ValueError("expected a matrix")
        return (rows * torch.arange(4.0).exp()).tanh()

    compiled = ir.compile(ir.parse(str(torch.jit.script(function).graph)))
    for _ in range(2):
        assert_same(compiled(sample(2, 3, 4).numpy()), function(sample(2, 3, 4)))
    steps = [line for line in ir.source_of(compiled).splitlines() if " = " in line]
    assert len(steps) == 3
    assert "reshape(" in steps[0] and "out=" in steps[2]


@pytest.mark.parametrize("source", ["x.max(1)[0]", "x.sort(0)[0][0]", "torch.var_mean(x, 1)[1]"])
def test_one_of_several_results_is_not_overwritten_through_a_list(source):
    function = torch.jit.CompilationUnit(f"""
def f(x: Tensor, y: Tensor):
    kept = {source}
    first, second = torch.broadcast_tensors(kept, y * 2)
    total = second.sum()
    return first + 1, kept, total
""").f
    compiled, inputs = ir.compile(ir.parse(str(function.graph))), (sample(3, 3), sample(3))
    for _ in range(3):
        assert_same(compiled(*(it.numpy() for it in inputs)), function(*inputs))


def test_a_shape_that_changes_in_place_is_not_taken_as_known():
    def function(x):
        y = x + 1
        alias = y
        y.unsqueeze_(0)
        return alias.dim(), alias[0] * 2

    compiled = ir.compile(ir.parse(str(torch.jit.script(function).graph)))
    for _ in range(3):
        assert_same(compiled(sample(3).numpy()), function(sample(3)))


def test_folding_does_not_blow_up_in_a_branch_that_is_never_taken():
    def function(x):
        if bool(x.sum() > 0):
            x = torch.ones(1024)
            for _ in range(40):
                x = torch.cat([x, x])
        return x

    compiled = ir.compile(ir.parse(str(torch.jit.script(function).graph)))
    for _ in range(3):
        assert compiled(np.float32([-1])) == -1


def test_a_write_never_goes_to_a_copy_that_stood_in_for_a_view():
    def function(x):
        x.t().view(-1).zero_()
        return x

    compiled = ir.compile(ir.parse(str(torch.jit.script(function).graph)))
    for _ in range(3):
        with pytest.raises(ivalue.ScriptError, match="aten::view"):
            compiled(np.ones((2, 3)))


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_a_transformer_keeps_none_of_its_checks(tensors):
    ours, theirs = exported(nn.Transformer(8, 2, 1, 1, 8, batch_first=True), tensors)
    inputs = sample(1, 5, 8), sample(1, 3, 8)
    with torch.no_grad():
        for _ in range(3):
            assert_same(ours(*inputs), theirs(*inputs))
        compiled = ir.compile(ours.forward.inlined_graph, tensors)
        for _ in range(5):
            compiled(ours, *inputs, *[None] * 8, False)
    assert "else:" not in ir.source_of(compiled)


@pytest.mark.parametrize("start", [0, 2])
def test_a_write_through_an_empty_view_of_a_folded_tensor_does_nothing(start):
    def function(x, start: int):
        mask = torch.zeros(2, x.size(0)).to(torch.bool)
        mask[-1, :0] = True
        mask[start:start].fill_(1)
        return mask

    compiled = ir.compile(ir.parse(str(torch.jit.script(function).graph)))
    for _ in range(3):
        assert_same(compiled(np.ones(3), start), torch.zeros(2, 3, dtype=torch.bool))


class Widths(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(3), nn.Linear(3, 4)

    def forward(self, x):
        y = self.linear(self.norm(x))
        sizes = [y.size(0), y.size(1), y.dim(), y.numel(), x.dim(), self.norm.bias.numel()]
        return y.view(y.shape), x.view(x.shape), sizes


def test_torch_weights_that_change_shape_in_place_are_noticed():
    ours, theirs = exported(Widths(), "torch")
    x = sample(2, 3)
    for _ in range(3):
        result = ours(x)
        assert_same(result, theirs(x))
        assert result[1] is not x
    for module in ours, theirs:
        module.linear.weight.data, module.linear.bias.data = sample(5, 3), sample(5)
    for _ in range(3):
        assert_same(ours(x), theirs(x))
    ours.linear.bias.data = sample(6)
    with pytest.raises(ivalue.ScriptError, match="aten::linear"):
        ours(x)


def test_generated_lines_show_in_tracebacks_until_their_function_goes():
    text = "graph(%a : int):\n  %b : int = aten::floordiv(%a, %a)\n  return (%b)"
    compiled = ir.compile(ir.parse(text))
    with pytest.raises(ivalue.ScriptError) as caught:
        compiled(0)
    filename, _, _, line = traceback.extract_tb(caught.value.__cause__.__traceback__)[-1]
    assert "//" in line and line in ir.source_of(compiled)
    del compiled, caught
    gc.collect()
    assert filename not in linecache.cache


@pytest.mark.parametrize(("size", "calls"), [(2, 3), (1 << 19, 64)])
def test_a_large_model_is_specialised_on_shapes_only_if_that_pays(size, calls):
    steps = "  y = y + x.size(0)\n" * 100
    graph = torch.jit.CompilationUnit(f"def f(x):\n  y = x[:2]\n{steps}  return y\n").f.graph
    compiled, knows_shapes, x = ir.compile(ir.parse(str(graph))), {}, np.zeros(size)
    for call in range(1, 70):
        assert compiled(x).tolist() == [100 * size] * 2
        knows_shapes.setdefault(".strides" in ir.source_of(compiled), call)
    assert knows_shapes[True] == calls


def test_a_write_to_an_intermediate_leaves_traced_sizes_known():
    def function(x):
        y = (x + 1).relu_()
        return y.view(y.size(0) * 2, y.size(1) // 2)

    data = archive_of(function, x := sample(2, 4))
    compiled = ir.compile((module := ivalue.load(data, tensors="torch")).inlined_graph, "torch")
    for _ in range(3):
        assert_same(compiled(module, x), function(x))
    assert ", 4, 2)" in ir.source_of(compiled)


class Checked(nn.Module):
    """Each lookup gives a result that the flag, or a known shape, makes needless."""

    def __init__(self):
        super().__init__()
        self.embedding, self.table, self.verbose = nn.Embedding(4, 2), {"a": 1}, False

    def forward(self, ids: torch.Tensor, at: int, key: str, step: int):
        pair = (ids.size(0), 3)
        words, size, code, part = self.embedding(ids), pair[at], self.table[key], 12 // step
        if self.verbose:
            print(size, code, part)
        return torch.zeros_like(words)


@pytest.mark.parametrize(
    "bad", [([0, 4], 0, "a", 1), ([0, 1], 2, "a", 1), ([0, 1], 0, "b", 1), ([0, 1], 0, "a", 0)]
)
def test_a_lookup_is_checked_at_every_call_though_its_result_is_not_needed(bad):
    good, bad = (torch.tensor([0, 3]), 0, "a", 1), (torch.tensor(bad[0]), *bad[1:])
    check(archive_of(Checked()), bad, good, good, good, bad, bad, good)


class Drawing(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_noisy = False

    def forward(self, x):
        draws = [torch.rand_like(x), torch.dropout(x, 0.5, True), torch.rrelu(x, training=True)]
        draws.append(torch.rrelu_(-x, training=True) + x.clone().normal_())
        return draws[0] if self.is_noisy else torch.rand(draws[1].shape)


def test_draws_that_a_call_does_not_need_still_advance_the_generator():
    with torch.jit.optimized_execution(False):  # as in eager torch; the optimiser drops them
        check(archive_of(Drawing()), *[(sample(2, 3),)] * 4, back_ends=["torch"])


class SettingUp(nn.Module):
    scale: torch.Tensor | None

    def __init__(self):
        super().__init__()
        self.has_run, self.scale, self.anchors = False, None, [torch.ones(3)]

    def forward(self, x):
        self.anchors = [anchor.to(x.dtype) for anchor in self.anchors]
        if self.scale is None:
            self.scale = x.max()
        if not self.has_run:
            self.has_run, x = True, -x
        scale = self.scale
        assert scale is not None
        return x * scale + self.anchors[0]


def test_what_a_first_call_sets_up_needs_no_other_variant(monkeypatch):
    data, calls = archive_of(SettingUp()), [(sample(rows, 3),) for rows in (1, 2, 3)]
    check(data, *calls, *calls, *calls)
    builds, specialize = count(), variants.Variants._specialize
    monkeypatch.setattr(
        variants.Variants, "_specialize", lambda *given: (next(builds), specialize(*given))[1]
    )
    module = ivalue.load(data)
    for (x,) in calls:
        module(x.numpy())
    assert next(builds) == 1
