"""`engine="onnxruntime"` gives the module that NumPy does."""

import copy
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import ivalue
from ivalue.cli import main
from ivalue.runtime.engine import variant_builder
from tests.models.comparing import archive, assert_close


def on_engine(data, **options):
    return ivalue.load(data, engine="onnxruntime", **options)


def both(model):
    data = archive(model)
    return on_engine(data), ivalue.load(data)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def sessions(monkeypatch):
    """Weak references to the sessions that are made."""
    made, make = [], variant_builder.Session

    def recording(*arguments):
        made.append(weakref.ref(session := make(*arguments)))
        return session

    monkeypatch.setattr(variant_builder, "Session", recording)
    return made


class Scaled(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.layer, self.gain = nn.Linear(width, width), 1.0

    def forward(self, x, power: int = 1, shift: float = 0.0):
        y = self.layer(x).tanh() ** power * self.gain + shift
        return {"y": y, "mean": y.mean(0)}, x.size(0)


class Stream(nn.Module):
    last: Tensor | None

    def __init__(self):
        super().__init__()
        self.layer, self.last, self.count = nn.Linear(4, 4), None, 0
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.count += 1
        self.total += 1
        if bool(x.abs().max() > 100):
            raise ValueError("too loud")
        last = self.last
        y = self.layer(x) + self.total
        self.last = y = y if last is None else y + last
        return y

    @torch.jit.export
    def reset(self):
        self.last = None
        self.total.zero_()


def state_of(module):
    return [module.count, module.total, module.last]


def test_new_lengths_and_numbers_need_no_new_session(sessions):
    ours, theirs = both(Scaled())
    for n in range(1, 20):
        call = floats(n, 4), n % 5, n / 7
        assert_close(ours(*call), theirs(*call), 1e-5)
    assert len(sessions) == 3


def test_sizes_that_keep_coming_get_a_session_of_their_own(sessions):
    ours, theirs = both(Scaled())
    for n in [2, 3, *[5] * 200]:
        result = ours(floats(n, 4))
    assert_close(result, theirs(floats(5, 4)), 1e-5)
    assert len(sessions) == 3


def test_a_large_model_keeps_one_session(sessions):
    ours = on_engine(archive(Scaled(1500)))
    for n in [1, 2, *[3] * 70]:
        ours(floats(n, 1500))
    ours.load_state_dict(ours.state_dict())
    ours(floats(4, 1500))
    assert [it() is not None for it in sessions] == [False, False, True]


def test_an_embedding_table_is_not_copied(sessions):
    ours, theirs = both(nn.Embedding(1000, 8))
    assert_close(ours(np.array([3, 999])), theirs(np.array([3, 999])), 0)
    assert sessions[0]().copied_bytes == 0


def test_state_forks_and_other_methods(sessions):
    ours, theirs = both(Stream())
    total = ours.total
    for step in range(6):
        if step == 2:
            forks, expected = [ours.fork(), copy.deepcopy(ours)], theirs.fork()(floats(2, 4))
        if step == 4:
            ours.reset(), theirs.reset()
        assert_close(ours(floats(2, 4)), theirs(floats(2, 4)), 1e-5)
        assert_close(state_of(ours), state_of(theirs), 1e-5)
    assert total is ours.total  # it is written in place
    built = len(sessions)
    assert_close(forks[0](floats(2, 4)), expected, 1e-5)
    assert len(sessions) == built
    assert_close(forks[1](floats(2, 4)), expected, 1e-5)


@pytest.mark.parametrize("warm_up", [0, 1, 3])
@pytest.mark.parametrize("bad", [floats(2, 4) * 1000, floats(2, 5), floats(2, 4).astype("f8"), "x"])
def test_a_failing_call_gives_numpys_error_and_state(warm_up, bad):
    modules, errors = both(Stream()), []
    for module in modules:
        for _ in range(warm_up):
            module(floats(2, 4))
        with pytest.raises(ivalue.Error) as raised:
            module(bad)
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]
    assert_close(*map(state_of, modules), 1e-5)
    assert_close(*(it(floats(2, 4)) for it in modules), 1e-5)


@pytest.mark.parametrize("position", [-1, 5])
def test_an_index_out_of_range_is_refused(position):
    ours = on_engine(archive(nn.Embedding(5, 2)))
    ours(np.array([1]))
    with pytest.raises(ivalue.ScriptError, match="aten::embedding"):
        ours(np.array([position]))


def test_new_weights_and_attributes_take_effect_and_stop_causing_builds(sessions):
    ours, theirs = both(Scaled())
    for n in range(12):
        for module in ours, theirs:
            module.gain = n + 1.0
            module.load_state_dict({"layer.weight": floats(4, 4) * n, "layer.bias": floats(4)})
        assert_close(ours(floats(2, 4)), theirs(floats(2, 4)), 1e-5)
    assert len(sessions) <= 5


def test_what_another_method_changes_is_an_input(sessions):
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = torch.ones(1, 4)

        @torch.jit.export
        def add(self, row):
            self.rows = torch.cat([self.rows, row])

        def forward(self, x):
            return self.rows @ x

    ours, theirs = both(Memory())
    for n in range(12):
        ours.add(floats(1, 4) * n), theirs.add(floats(1, 4) * n)
        assert_close(ours(floats(4)), theirs(floats(4)), 1e-5)
    assert len(sessions) <= 4


def test_training_mode_updates_the_statistics():
    ours, theirs = both(nn.BatchNorm1d(4))
    for mode in True, False, True:
        assert_close(*(it.train(mode)(floats(3, 4)) for it in (ours, theirs)), 1e-5)
        assert_close(ours.state_dict(), theirs.state_dict(), 1e-5)


def test_writes_reach_the_arguments():
    class Writer(nn.Module):
        def forward(self, x, y):
            x[0] += 1
            return x, x + y

    ours, x = on_engine(archive(Writer())), np.zeros((2, 4), np.float32)
    same, total = ours(part := x[:, ::2], np.ones((2, 2), np.float32))
    assert same is part
    assert (x.tolist(), total.tolist()) == ([[1, 0, 1, 0], [0] * 4], [[2, 2], [1, 1]])
    with pytest.raises(ivalue.BindError, match="shares memory"):
        ours(part, part)
    assert x.sum() == 2


def test_a_write_through_a_reshape_needs_a_contiguous_argument():
    class Flat(nn.Module):
        def forward(self, x):
            return x.reshape(-1).add_(1).sum()

    ours, x = on_engine(archive(Flat())), np.zeros((2, 2), np.float32)
    assert ours(x) == x.sum() == 4
    with pytest.raises(ivalue.BindError, match="contiguous"):
        ours(x.T)


def test_lists_that_are_changed_in_place():
    class Log(nn.Module):
        rows: list[Tensor]
        sizes: list[int]

        def __init__(self):
            super().__init__()
            self.rows, self.sizes = [], []

        def forward(self, x, more: list[int]):
            self.rows.append(x + 1)
            self.sizes.append(x.size(0))
            for size in self.sizes:
                more.append(size)
            return torch.cat(self.rows), more

    ours, theirs = both(Log())
    sizes = ours.sizes
    for n in 1, 2, 3, 1:
        assert_close(ours(floats(n), [7]), theirs(floats(n), [7]), 0)
    assert sizes == ours.sizes == [1, 2, 3, 1]


def test_a_squeezed_size_of_one_needs_no_session_for_each_length(sessions):
    class Squeezing(nn.Module):
        def forward(self, x):
            return x.squeeze(0).softmax(0)

    ours, theirs = both(Squeezing())
    for shape in [(batch, n) for n in range(3, 12) for batch in (2, 1, 3)]:
        assert_close(ours(floats(*shape)), theirs(floats(*shape)), 1e-5)
    assert len(sessions) <= 8


def test_results_are_the_callers_own():
    class Constant(nn.Module):
        def forward(self, x):
            return torch.ones(300), x.clone()

    ours, x = on_engine(archive(Constant())), np.ones(300, np.float32)
    for _ in range(2):
        for result in ours(x):
            assert result.sum() == 300
            result[:] = 0


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_small_results_outlive_later_calls_and_other_threads(shape):
    class Several(nn.Module):
        def forward(self, x):
            doubled = x * 2 if bool(x.sum() > 20) else x - 1
            return doubled, x > 9, x.long(), x.clone(), torch.ones(2)

    ours, theirs = both(Several())
    inputs = [np.full(shape[::-1], n, np.float32).T for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(ours, inputs)), list(map(theirs, inputs)), 0)


def test_the_forms_that_are_tuned_for_speed_give_the_same_results():
    class Tuned(nn.Module):
        def forward(self, x, at):
            column = x.sum(-1, keepdim=True)
            picked = x.flatten(0, 1).gather(0, at[:, None].expand(-1, 16))
            scaled = torch.where(column > 0.5, 2.0, column * 3 + 1)
            return scaled, scaled / column.max(), x.index_select(2, at), picked

    ours, theirs = both(Tuned())
    for count in 300, 300, 5, 0, 7:
        call = floats(4, 5, 16), np.arange(count) % 16
        assert_close(ours(*call), theirs(*call), 1e-5)
        with pytest.raises(ivalue.ScriptError):
            ours(call[0], np.full(count or 1, -1))


def test_a_pickle_keeps_the_engine_and_the_state(sessions):
    ours = on_engine(archive(Stream()), threads=1)
    ours(floats(2, 4))
    copied = pickle.loads(pickle.dumps(ours))
    assert_close(copied(floats(2, 4)), ours(floats(2, 4)), 1e-6)
    assert len(sessions) == 2


@pytest.mark.parametrize(("width", "used"), [(4, 1), (500, 2)])
def test_threads_are_for_calls_that_can_gain(sessions, width, used):
    ours = pickle.loads(pickle.dumps(on_engine(archive(Scaled(width)), threads=2)))
    ours(floats(2, width))
    assert sessions[0]().runtime.get_session_options().intra_op_num_threads == used


def test_threads_share_the_sessions(sessions):
    ours, theirs = both(Scaled())
    inputs = [floats(n, 4) for n in range(1, 40)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(ours, inputs)), list(map(theirs, inputs)), 1e-5)
    assert len(sessions) == 2


def test_what_cannot_be_exported_is_an_error_that_changes_nothing():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = 0

        def forward(self, x):
            self.count += 1
            return str(float(x.sum()))

    ours = on_engine(archive(Odd()))
    with pytest.raises(ivalue.ExportError, match="cannot be written as ONNX"):
        ours(floats(3))
    assert ours.count == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "onnx"}, "expected engine="),
        ({"threads": 2}, "options of the engine"),
        ({"engine": "onnxruntime", "threads": 0}, "threads"),
        ({"engine": "onnxruntime", "tensors": "torch"}, "NumPy arrays"),
        ({"engine": "onnxruntime", "providers": "CPUExecutionProvider"}, "a list of providers"),
        ({"engine": "onnxruntime", "providers": ["Abacus"]}, "cannot use 'Abacus'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ivalue.UsageError, match=message):
        ivalue.load(archive(nn.ReLU()), **options)


def test_a_checkpoint_takes_no_engine(tmp_path):
    ivalue.save({"w": floats(2)}, tmp_path / "w.pt")
    with pytest.raises(ivalue.UsageError, match="this is neither"):
        on_engine(tmp_path / "w.pt")


def test_the_command(tmp_path, sessions):
    model, x, y = (str(tmp_path / it) for it in ("m.pt", "x.npy", "y.npy"))
    torch.jit.script(nn.ReLU()).save(model)
    np.save(x, floats(3))
    options = "--engine onnxruntime --threads 1 --provider CPUExecutionProvider"
    assert main(["run", model, x, "-o", y, *options.split()]) == 0
    assert (np.load(y).tolist(), len(sessions)) == (floats(3).clip(0).tolist(), 1)


def test_telemetry_is_off_before_the_runtime_is_imported(tmp_path):
    torch.jit.script(nn.ReLU()).save(path := str(tmp_path / "m.pt"))
    code = f"""
import os, sys, numpy, ivalue
def stop(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(stop)
print(ivalue.load({path!r})(numpy.ones(1)))
ivalue.load({path!r}, engine="onnxruntime")
"""
    clean = {name: it for name, it in os.environ.items() if not name.startswith("ORT_")}
    done = subprocess.run([sys.executable, "-c", code], env=clean, capture_output=True, text=True)
    assert done.stdout.split() == ["[1.]", "1"]
