"""What a call must look like, and what the module offers besides being called."""

import copy
import io
import pickle
from collections import namedtuple

import numpy as np
import pytest

pytest.importorskip("torch")
import torch
from torch.export import Dim

import ivalue
from ivalue import ir
from tests.exported import zoo
from tests.exported.comparing import assert_same, edited


def ones(*shape):
    return np.ones(shape, np.float32)


class Guarded(torch.nn.Module):
    def forward(self, x, y, z, count, power=2):
        if z.shape[0] % 3:
            raise ValueError
        return (x[1:].sum(0) + y.sum()) ** power + z.sum() * count


@pytest.fixture(scope="module")
def guarded():
    rows = Dim("rows", min=4, max=9)
    sizes = {0: rows}, {0: 2 * rows}, {0: Dim.AUTO}, Dim.DYNAMIC, None
    examples = torch.ones(5, 2), torch.ones(10), torch.ones(6), 7
    program = torch.export.export(Guarded(), examples, {"power": 2}, dynamic_shapes=sizes)
    return ivalue.load(zoo.saved(program))


def test_a_call_inside_the_conditions_runs(guarded):
    for _ in range(2):
        assert guarded(ones(4, 2), ones(8), z=ones(9), count=3, power=2).tolist() == [148, 148]
    assert guarded.inputs[-1] == "power: int = 2"
    assert guarded.inputs[1].startswith("y: float32[2*s")
    assert any(text.startswith("4 <= s") and text.endswith("<= 9") for text in guarded.conditions)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": ones(4, 3)}, r"x.shape\[1\] to be 2 \(fixed at export\), got 3"),
        ({"x": ones(3, 2), "y": ones(6)}, r"x.shape\[0\] is outside its range: expected 4 <= "),
        ({"x": ones(10, 2), "y": ones(20)}, r"outside its range: .* = 10"),
        ({"y": ones(9)}, r"y.shape\[0\] to be 8 \(2\*s\d+, from x.shape\[0\]\), got 9"),
        ({"z": ones(7)}, r"guard of the program: .*'z'.* % 3"),
        ({"power": 3}, r"power to be 2 \(fixed at export\), got 3"),
        ({"power": 2.0}, "power to be 2, got 2.0"),
        ({"power": [2]}, r"power to be 2, got \[2\]"),
        ({"count": "3"}, "expected count: int"),
        ({"x": ones(4)}, r"expected x: float32\[s\d+, 2\], got float32\[4\]"),
        ({"x": np.ones((4, 2))}, r"got float64\[4, 2\]"),
        ({"x": None}, "expected x: float32"),
        ({"other": 1}, r"expected the arguments \(x, y, z, count, \*, power\)"),
    ],
)
def test_a_call_outside_them_says_which(guarded, change, message):
    good = {"x": ones(4, 2), "y": ones(8), "z": ones(9), "count": 3, "power": 2}
    guarded(**good)
    for _ in range(2):
        with pytest.raises(ivalue.BindError, match=message):
            guarded(**good | change)


class Gathering(torch.nn.Module):
    def forward(self, scores, *args, k):
        return [it.view(-1, 4) for it in (scores.logits, args[0], args[1]["a"], k)]


@pytest.mark.parametrize("strict", [False, True])
def test_guards_find_their_inputs_however_they_are_nested(strict):
    def call(tensors):
        return (zoo.Scores(tensors[0], torch.ones(1)), tensors[1], {"a": tensors[2]}), {
            "k": tensors[3]
        }

    examples, sizes = (
        [torch.ones(count) for count in (8, 12, 16, 20)],
        torch.export.ShapesCollection(),
    )
    for example in examples:
        sizes[example] = {0: Dim.AUTO}
    program = torch.export.export(Gathering(), *call(examples), dynamic_shapes=sizes, strict=strict)
    model = ivalue.load(zoo.saved(program))
    args, kwargs = call([ones(24)] * 4)
    assert model(*args, **kwargs)[3].shape == (6, 4)
    for wrong in range(4):
        args, kwargs = call([ones(24 + (at == wrong)) for at in range(4)])
        with pytest.raises(ivalue.BindError, match="guard"):
            model(*args, **kwargs)


def test_a_derived_size_is_solved_for_its_symbol():
    model = zoo.Net(lambda _, x: x.view(-1, 2).sum(1))
    sizes = ({0: 2 * Dim("half", max=8)},)
    model = ivalue.load(
        zoo.saved(torch.export.export(model, (torch.ones(6),), dynamic_shapes=sizes))
    )
    assert model(ones(4)).tolist() == [2, 2]
    with pytest.raises(ivalue.BindError, match=r"of the form 2\*s"):
        model(ones(5))
    with pytest.raises(ivalue.BindError, match="outside its range"):
        model(ones(18))


class Ratio(torch.nn.Module):
    def forward(self, x, y, by=0.0):
        return (x.sum() - y.sum()) / by


@pytest.mark.parametrize("least", [0, 1])
def test_the_lower_bound_of_a_derived_size_holds(least):
    past = Dim("past", min=least, max=8)
    sizes = {0: past}, {0: past + 1}
    program = torch.export.export(Ratio(), (torch.ones(3), torch.ones(4)), dynamic_shapes=sizes)
    model = ivalue.load(zoo.saved(program))
    assert model(ones(least), ones(least + 1)) == -np.inf
    if least:
        with pytest.raises(ivalue.BindError, match="outside its range"):
            model(ones(0), ones(1))


def test_the_sign_of_a_constant_zero_counts():
    model = ivalue.load(
        zoo.saved(torch.export.export(Ratio(), (torch.ones(3), torch.ones(2), 0.0)))
    )
    assert model(ones(3), ones(2), 0) == model(ones(3), ones(2), 0.0) == np.inf
    with pytest.raises(ivalue.BindError, match=r"by to be 0\.0 .* got -0\.0"):
        model(ones(3), ones(2), -0.0)


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_arguments_that_were_one_tensor_at_export_must_be_equal(tensors):
    data = zoo.saved(torch.export.export(Ratio(), (x := torch.ones(2), x, 1.0)))
    model = pickle.loads(pickle.dumps(ivalue.load(data, tensors=tensors)))
    assert model.conditions == ["x == y"]
    assert model(ones(2), ones(2), 1.0) == 0
    with pytest.raises(ivalue.BindError, match="x to equal y: they were one tensor at export"):
        model(ones(2) * 2, ones(2), 1.0)


def test_a_field_that_was_none_stays_none():
    double = zoo.Net(lambda _, x: zoo.Scores(x.logits * (2 if x.best is None else x.best), None))
    model = ivalue.load(zoo.saved(torch.export.export(double, (zoo.Scores(torch.ones(1), None),))))
    result = model(zoo.Scores(ones(1), None))
    assert (result.logits.tolist(), result.best) == ([2], None)
    assert model(result).logits.tolist() == [4]
    for other in zoo.Scores(ones(1), ones(1)), {"logits": ones(1), "best": ones(1)}:
        with pytest.raises(ivalue.BindError, match=r"expected None \(fixed at export\).*best"):
            model(other)


def test_a_check_on_data_raises_with_the_models_line():
    def few(_, x):
        count = x.sum().long().item()
        torch._check(count >= 0)
        torch._check(count <= 3)
        return torch.ones(count)

    model = ivalue.load(zoo.saved(torch.export.export(zoo.Net(few), (torch.ones(2),))))
    assert model(ones(2)).tolist() == [1, 1]
    with pytest.raises(ivalue.ScriptError, match=r"(?s)<= 3.*zoo\.py.*self\.function"):
        model(ones(2) * 5)


def test_arguments_and_results_keep_their_nesting():
    model = ivalue.load(zoo.archive_of("nested"))
    (inputs, pair, mode), keywords = model.example_inputs
    result = model(dict(reversed(inputs.items())), pair, mode, **keywords)
    scores = result["scores"]
    assert scores.logits is scores["logits"] is scores[0]
    assert_same(result["pair"].right, [scores.logits + 1])
    with pytest.raises(ivalue.BindError, match=r"sequence of 1 item.*got 2 at \['inputs'\]\['rest"):
        model(inputs | {"rest": [ones(3)] * 2}, pair, mode, **keywords)
    with pytest.raises(ivalue.BindError, match="expected the keys"):
        model({"x": ones(3)}, pair, mode, **keywords)
    with pytest.raises(ivalue.BindError, match="expected the fields"):
        model(inputs, namedtuple("Swapped", "right left")(ones(3), ones(1)), mode, **keywords)
    ivalue.save(result, buffer := io.BytesIO())
    assert_same(ivalue.load(buffer.getvalue())["scores"], scores)


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_forks_and_copies_have_their_own_state(tensors):
    model = ivalue.load(zoo.archive_of("changed_buffers"), tensors=tensors)
    model(ones(2, 4))
    others = model.fork(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = model(ones(3, 4))
    for other in others:
        assert type(other) is ivalue.ExportedModule
        assert_same(other.example_inputs, model.example_inputs)
        assert_same(other(ones(3, 4)), expected)
    assert int(model.count) == 2


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_new_weights_reach_every_tied_name_and_the_saved_file(tensors, tmp_path):
    model, reference = ivalue.load(zoo.archive_of("tied"), tensors=tensors), zoo.eager("tied")
    assert sorted(dict(model.named_buffers())) == ["nothing", "second.scale"]
    model(x := torch.ones(2, 4))
    reference.requires_grad_(False).first.weight.add_(1)
    model.load_state_dict({"first.weight": reference.first.weight}, strict=False)
    assert_same(model(x), reference(x))
    model.extra_files["note"] = "changed"
    ivalue.save(model, tmp_path / "a.pt2")
    program = torch.export.load(tmp_path / "a.pt2", extra_files=(extra := {"note": ""}))
    assert_same(program.module()(x).detach(), reference(x))
    first, second = (program.state_dict[f"{name}.weight"] for name in ("first", "second"))
    assert first.data_ptr() == second.data_ptr()
    assert first.requires_grad
    assert extra == {"note": "changed"}
    model.first.bias = ones(5)
    with pytest.raises(ivalue.UnsupportedValueError, match=r"now float32\[5\]"):
        ivalue.save(model, tmp_path / "b.pt2")


def test_tensors_are_made_on_the_device_of_the_weights():
    model = ivalue.load(zoo.archive_of("sizes"), tensors="torch", device="meta")
    assert model(torch.ones(4, 4, device="meta"))[1].is_meta


def test_the_mode_is_fixed():
    model = ivalue.load(zoo.archive_of("vision")).eval()
    with pytest.raises(ivalue.UsageError, match="exported in evaluation mode"):
        model.train()
    with pytest.raises(ivalue.UsageError, match="exported in training mode"):
        ivalue.load(zoo.archive_of("training_batch_norm")).eval()


def test_the_graph_is_an_ordinary_one():
    graph = ivalue.load(zoo.archive_of("scanned")).graph
    assert len(graph.find_all("prim::Loop")) == 1
    assert str(ir.parse(str(graph))) == str(graph)
    graph = ivalue.load(zoo.archive_of("tied")).graph
    layers = [node.location.modules[-1] for node in graph.find_all("aten::linear")]
    assert layers == [(name, "torch.nn.modules.linear.Linear") for name in ("first", "second")]


def test_an_absent_operator_is_listed_and_can_be_supplied():
    def rename(document):
        document["graph_module"]["graph"]["nodes"][0]["target"] = "torch.ops.exported.total.default"

    data = zoo.saved(torch.export.export(zoo.Net(lambda _, x: x.sum()), (torch.ones(2),)))
    model = ivalue.load(edited(data, rename))
    assert model.missing() == ["exported::total"]
    with pytest.raises(ivalue.MissingOperatorError, match=r"supply it with @ivalue\.operator"):
        model(ones(2))
    ivalue.operator("exported::total(Tensor x) -> Tensor")(lambda x: x * 3)
    assert (model(ones(2)).tolist(), model.missing()) == ([3, 3], [])


@pytest.mark.filterwarnings("ignore")
def test_a_custom_operator_that_writes_runs_after_decomposing():
    @torch.library.custom_op("exported::double_", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    def use(_, x):
        y = x + 1
        double(y[1:])
        return y

    program = torch.export.export(zoo.Net(use), (torch.ones(3),)).run_decompositions()
    assert ivalue.load(zoo.saved(program), tensors="torch")(torch.ones(3)).tolist() == [2, 4, 4]
