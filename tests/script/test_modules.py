"""What a loaded module offers: attributes, state, forks, copies, gradients and saving."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Final

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import ivalue
from tests.script.handwritten import forward_of
from tests.script.oracle import (
    BACK_ENDS,
    archive_of,
    assert_same,
    check,
    converted,
    saved,
    torch_load,
)
from tests.script.test_programs import Colour, Counter, Point

X = torch.tensor([[1.0, -2.0, 0.5]])
on_each_back_end = pytest.mark.parametrize("tensors", BACK_ENDS)


class Stateful(nn.Module):
    rate: Final[float] = 0.5
    shape: Final[tuple[int, int]] = (1, 3)
    seen: list[Tensor]
    last: Tensor | None
    point: Point

    def __init__(self):
        super().__init__()
        self.embed, self.linear = nn.Embedding(4, 3), nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(2, 3))
        self.register_buffer("row", self.total[1])
        self.register_buffer("offset", torch.ones(3))
        self.seen, self.last, self.calls = [], None, 0
        self.counter, self.colour, self.point = Counter(1), Colour.GREEN, Point(1.0, "é", X)
        self.table = {"a": [1.5]}

    def forward(self, x: Tensor, scale: float = 1.0, steps: int = 1):
        self.calls += steps
        self.counter.add()
        self.total[1:].add_(self.linear(x) * scale)
        self.seen.append(x)
        self.last = x * self.rate + self.embed(torch.zeros(1, dtype=torch.int64))
        return self.row + self.offset, self.calls, len(self.seen), self.counter.count

    @torch.jit.export
    def reset(self):
        self.total.zero_()
        self.seen.clear()
        self.calls = 0

    @torch.jit.export
    def echo(self, items: list[int], text: str = "é\n", bound: float = -float("inf")):
        items.append(1)
        return items, text, bound, self.table


@pytest.fixture(scope="module")
def stateful():
    torch.manual_seed(0)
    return archive_of(Stateful(), _extra_files={"notes/a.json": b"{}\xff"})


def step(module, tensors="numpy"):
    return module(converted(X, tensors), steps=2)


def test_state_lasts_between_calls(stateful):
    check(stateful, (X, 1.0, 1), (X, 2.0, 5), (X, -1.0, 1))


def test_members(stateful):
    module, theirs = ivalue.load(stateful), torch_load(stateful)
    assert isinstance(module, ivalue.ScriptModule)
    assert (module.rate, module.shape, module.calls, module.last) == (0.5, (1, 3), 0, None)
    assert (module.colour.name, module.point.tag, module.counter.double) == ("GREEN", "é", 2)
    assert module.extra_files == {"notes/a.json": b"{}\xff"}
    assert sorted(module.method_names()) == ["echo", "forward", "reset"]
    assert {"echo", "linear", "rate"} <= set(dir(module))
    assert module[1] is module["linear"] is module.linear
    assert list(module) == [module.embed, module.linear]
    for listing in "named_parameters", "named_buffers", "named_modules", "named_children":
        names = [[name for name, _ in getattr(each, listing)()] for each in (module, theirs)]
        assert names[0] == names[1]
    assert list(ivalue.state_dict(module)) == list(theirs.state_dict())
    assert ivalue.to_plain(module)["linear"]["weight"] is module.linear.weight
    with pytest.raises(AttributeError, match="no attribute or method 'absent'"):
        _ = module.absent


def test_a_method_shows_its_schema_source_and_graph(stateful):
    ours, theirs = ivalue.load(stateful), torch_load(stateful)
    assert str(ours.forward.schema) == str(theirs.forward.schema)
    assert ours.forward.code.startswith("def forward(self: __torch__.")
    assert "\n  return " in ours.forward.code
    ours.forward.graph.verify()
    assert ours.forward.graph.find_all("prim::CallMethod")
    assert ours.forward.inlined_graph.find_all("aten::linear")
    for node in ours.reset.graph.find_all("prim::SetAttr"):
        node.destroy()
    step(ours), ours.reset()
    assert ours.calls == 0


def test_arguments_are_checked_before_anything_runs(stateful):
    module, x = ivalue.load(stateful), X.numpy()
    for args, kwargs, message in [
        ((), {}, "'x' is missing"),
        ((x, "big", 1), {}, "expected float, got str 'big' at scale"),
        (([1.0], 1.0, 1), {}, "expected Tensor, got list"),
        ((x,), {"steps": 1.5}, "expected int, got float 1.5"),
        ((x,), {"steps": 1, "other": 2}, "no argument 'other'"),
        ((x, 1.0, 1, 1), {}, "at most 3"),
    ]:
        with pytest.raises(ivalue.BindError, match=message):
            module(*args, **kwargs)
    assert module.calls == 0


def test_lists_and_dicts_are_copied_at_the_boundary(stateful):
    module, mine = ivalue.load(stateful), [5]
    items, text, bound, table = module.echo(mine)
    assert (mine, items, text, bound) == ([5], [5, 1], "é\n", -np.inf)
    table["a"].clear()
    assert module.table == {"a": [1.5]}


def test_either_kind_of_tensor_is_taken(stateful):
    on_numpy, on_torch = ivalue.load(stateful), ivalue.load(stateful, tensors="torch")
    assert_same(step(on_numpy, "torch"), step(on_torch, "numpy"), "numpy")
    with pytest.raises(ivalue.BindError, match="records no gradients"):
        on_numpy(X.clone().requires_grad_(), steps=1)


def test_only_what_the_model_writes_is_writable(stateful):
    module = ivalue.load(stateful)
    step(module)
    writable = [name for name, array in module.state_dict().items() if array.flags.writeable]
    assert writable == ["total", "row"]
    assert np.shares_memory(module.total, module.row)


@on_each_back_end
def test_state_can_be_edited_and_watched_before_the_first_call(stateful, tensors):
    module, untouched = ivalue.load(stateful, tensors=tensors), ivalue.load(stateful)
    row = module.row
    module.total[1] += 5
    assert_same(step(module, tensors)[0], step(untouched)[0] + 5, tensors)
    assert row.tolist() == module.total[1].tolist()
    module.load_state_dict(untouched.state_dict())
    module.total[:] = 0
    assert not untouched.offset.flags.writeable


def test_a_module_answers_as_torchs_does(stateful):
    module = ivalue.load(stateful)
    assert list(module.modules()) == [module, *module.children()]
    assert list(module.children()) == [module.embed, module.linear]
    assert (module.code, str(module.graph)) == (module.forward.code, str(module.forward.graph))


@on_each_back_end
def test_tensors_are_made_where_the_weights_are(tensors):
    traced_on_a_gpu = forward_of(
        "x: Tensor) -> Tuple[Tensor, bool]",
        'gpu = torch.device("cuda:0")',
        "y = torch.add(torch.to(x, gpu, 6), torch.ones([3], device=gpu))",
        "return (y, torch.eq(ops.prim.device(y), gpu))",
    )
    module = ivalue.load(traced_on_a_gpu, tensors=tensors)
    assert_same(module(X), (X + 1, False), tensors)
    assert ivalue.load(traced_on_a_gpu, tensors="torch", device="meta")(X)[0].is_meta


@on_each_back_end
def test_an_assigned_weight_counts_from_the_next_call(stateful, tensors):
    module = ivalue.load(stateful, tensors=tensors)
    step(module, tensors), step(module, tensors), module.reset()
    module.linear.weight = np.eye(3, dtype="float32")
    module.linear.bias = torch.zeros(3)
    assert_same(step(module, tensors)[0], X[0] + 1, tensors)
    module.total = module.row = np.ones((2, 3), "float32")
    step(module, tensors)
    assert_same(module.total[1], X[0] + 1, tensors)


def test_an_assigned_array_is_copied(stateful):
    module, offset = ivalue.load(stateful), np.full(3, 7, "float32")
    module.offset = offset
    offset[:] = 0
    assert module.offset.tolist() == [7, 7, 7]


def test_bad_assignments_are_refused(stateful):
    module = ivalue.load(stateful)
    for name, value, message in [
        ("calls", "many", "expected int, got str 'many' at calls"),
        ("rate", 1.0, "is a constant"),
        ("absent", 1, "is no attribute"),
        ("linear", module.embed, "expected __torch__.*Linear"),
    ]:
        with pytest.raises(ivalue.Error, match=message):
            setattr(module, name, value)


@on_each_back_end
def test_new_weights_reach_a_recurrent_layer(tensors):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(3, 2)

        def forward(self, x):
            return self.rnn(x)[0]

    data, other, x = archive_of(Encoder()), Encoder(), converted(X, tensors)
    loaded, assigned = (ivalue.load(data, tensors=tensors) for _ in range(2))
    loaded(x), assigned(x)
    loaded.load_state_dict({name: t.double() for name, t in other.state_dict().items()})
    for name, tensor in other.rnn.state_dict().items():
        assigned.rnn[name] = tensor
    for module in loaded, assigned:
        assert_same(module(x), other(X).detach(), tensors)
        assert_same(torch_load(saved(module))(X), other(X), "torch")
    with pytest.raises(ivalue.ConversionError, match=r"expected the shape \(6,\), got the shape"):
        loaded.load_state_dict({"rnn.bias_ih_l0": np.zeros(2)}, strict=False)
    with pytest.raises(ivalue.UsageError, match="unexpected"):
        loaded.load_state_dict(other.rnn.state_dict())


@pytest.mark.parametrize("warm", [False, True])
@on_each_back_end
def test_a_fork_shares_weights_and_not_state(stateful, tensors, warm):
    module, theirs = ivalue.load(stateful, tensors=tensors), torch_load(stateful)
    if warm:
        step(module, tensors), step(theirs, "torch")
    forks = [module.fork(), module.fork()]
    expected = [converted(step(theirs, "torch"), "torch") for _ in range(2)]
    for each in [*forks, module]:
        assert_same([step(each, tensors) for _ in range(2)], expected, tensors)
        assert each.linear.weight is module.linear.weight
        assert each.embed.weight is module.embed.weight


def test_forks_run_on_several_threads_at_once(stateful):
    module = ivalue.load(stateful)
    forks = [module.fork() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: [step(each) for _ in range(30)], forks))
    expected = [step(module) for _ in range(30)]
    assert all(ivalue.diff(result, expected, rtol=1e-6) == [] for result in results)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m, 5))])
@on_each_back_end
def test_a_copy_goes_on_from_the_same_state(stateful, tensors, duplicate):
    module = ivalue.load(stateful, tensors=tensors)
    step(module, tensors)
    other = duplicate(module)
    assert ivalue.diff(other, module) == []
    assert other.extra_files == module.extra_files
    assert other.linear.weight is not module.linear.weight
    assert ivalue.diff(step(other, tensors), step(module, tensors)) == []
    assert duplicate(module.echo)([])[0] == [1]


def test_a_call_on_a_submodule_keeps_memory_shared_with_its_siblings():
    class Adder(nn.Module):
        def __init__(self, shared):
            super().__init__()
            self.register_buffer("value", shared)

        def forward(self, x):
            return self.value.add_(x)

    class Reader(Adder):
        def forward(self, x):
            return self.value * 1

    shared = torch.zeros(1, 3)
    module = ivalue.load(archive_of(nn.Sequential(Adder(shared), Reader(shared[0]))))
    module[1](X.numpy()), module[0](X.numpy())
    assert module[1](X.numpy()).tolist() == X[0].tolist()


def test_an_argument_is_written_in_place_unless_it_is_read_only():
    module, x = ivalue.load(archive_of(nn.ReLU(inplace=True))), X.numpy().copy()
    assert module(np.broadcast_to(x, x.shape)).tolist() == [[1, 0, 0.5]]
    assert x.min() == -2
    assert module(x).min() == x.min() == 0


def test_defaults_of_every_kind():
    class Defaults(nn.Module):
        def forward(
            self,
            x: Tensor = X,
            z: complex = 1 - 2j,
            pair: tuple[int, tuple[str]] = (1, ("a",)),
            device: torch.device = torch.device("cpu"),  # noqa: B008
            colour: Colour = Colour.GREEN,
            limit: float | None = float("nan"),
        ):
            return x * 2, z, pair, device, colour.value, limit

    data = archive_of(Defaults())
    check(data, [], [X + 1, 2j])
    assert "Device device=cpu" in str(ivalue.load(data).forward.schema)


def test_a_traced_constant_that_is_written_keeps_its_changes():
    total = torch.zeros(1, 3)
    check(archive_of(lambda x: total.add_(x) * 1, X), [X], [X], [X])


def test_gradients_flow_only_where_the_caller_asks(stateful):
    module = ivalue.load(stateful, tensors="torch")
    assert not step(module, "torch")[0].requires_grad
    x = X.clone().requires_grad_()
    module.linear.bias.requires_grad_()
    module(x, 2.0, 1)
    module.total.sum().backward()
    assert_same(x.grad[0], 2 * module.linear.weight.sum(0), "torch")
    assert module.linear.bias.grad.tolist() == [2, 2, 2]
    assert module.linear.weight.grad is None


@on_each_back_end
def test_torch_runs_what_is_saved(stateful, tensors):
    module = ivalue.load(stateful, tensors=tensors)
    step(module, tensors)
    module.linear.weight = np.eye(3, dtype="float32")
    module.extra_files["added"] = "text"
    files = {"added": "", "notes/a.json": ""}
    theirs = torch_load(saved(module), _extra_files=files)
    assert files == {"added": b"text", "notes/a.json": b"{}\xff"}
    assert [p.requires_grad for p in theirs.parameters()] == [True] * 3
    assert_same(step(module, tensors), converted(step(theirs, "torch"), "torch"), tensors)
    assert_same(
        torch_load(saved(module.linear))(X), X + torch.as_tensor(theirs.linear.bias), "torch"
    )


class Compact(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.name = torch.arange(3.0), "made"

    def forward(self, x):
        return x * self.weight, self.name

    @torch.jit.export
    def __getstate__(self):
        return self.weight.sum(), [self.weight.numel()], self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[Tensor, list[int], bool]):
        self.weight, self.name, self.training = state[0].repeat(state[1]), "restored", state[2]


def test_state_methods_run_on_load_and_on_save():
    data = archive_of(Compact())
    check(data, [X])
    assert torch_load(saved(ivalue.load(data))).weight.tolist() == [9, 9, 9]


def test_attributes_cannot_replace_the_machinery():
    module = nn.Linear(3, 3)
    names = [
        "fork",
        "missing",
        "get_method",
        "_code",
        "_tree",
        "_call",
        "_empty_like",
        "_class_type",
    ]
    for name in [*names, "__deepcopy__", "__array_interface__", "extra_files"]:
        vars(module)[name] = 7
    module = ivalue.load(archive_of(module))
    for each in module, module.fork(), copy.deepcopy(module), ivalue.load(saved(module)):
        assert [each[name] for name in names] == [7] * len(names)
        assert each.missing() == []
        assert each(X.numpy()).shape == (1, 3)
    assert not hasattr(module, "__array_interface__")


@on_each_back_end
def test_an_error_shows_the_line_that_the_author_wrote(tensors):
    def checked(x: Tensor, n: int):
        if n < 0:
            raise ValueError(f"n is {n}: négatif")
        return x.reshape(n, n)  # sizes must match

    module = ivalue.load(archive_of(checked), tensors=tensors)
    first = checked.__code__.co_firstlineno
    with pytest.raises(ivalue.ScriptError, match="ValueError: n is -1: négatif") as raised:
        module(X.numpy(), -1)
    assert f'test_modules.py", line {first + 2}' in str(raised.value)
    with pytest.raises(ivalue.ScriptError, match=r"x.reshape\(n, n\)  # sizes must match"):
        module(X.numpy(), 2)
