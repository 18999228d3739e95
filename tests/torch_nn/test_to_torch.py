"""A converted module behaves as the eager model that it was saved from."""

import copy
import pickle
from functools import cache
from operator import attrgetter

import pytest

pytest.importorskip("torch")
import torch
from torch import nn
from torch.testing import assert_close

import ivalue
from tests.cases import each_case
from tests.corpus import each_entry
from tests.exported import zoo
from tests.exported.comparing import assert_same, members_of, zipped
from tests.exported.test_archives import on_torch, replay
from tests.models import comparing
from tests.script.oracle import BACK_ENDS, archive_of, torch_load
from tests.torch_nn import models
from tests.torch_nn.models import FORMS, SIZES, archive, converted, tokens

pytestmark = pytest.mark.filterwarnings("ignore")
each_form = pytest.mark.parametrize("form", FORMS)


@cache
def _language(form):
    torch.manual_seed(0)
    model = models.Language().eval()
    return model, archive(model, form, tokens(2, 3), SIZES)


def pair(form, tensors="numpy"):
    model, data = _language(form)
    return converted(data, tensors), copy.deepcopy(model)


@each_form
@pytest.mark.parametrize("tensors", BACK_ENDS)
def test_it_has_the_tree_and_the_results_of_the_model(form, tensors):
    ours, theirs = pair(form, tensors)
    assert_close(ours(tokens(4, 5)), theirs(tokens(4, 5)))
    assert_close(ours(tokens=tokens(4, 5)), theirs(tokens(4, 5)))
    assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))
    assert dict(ours.named_modules()).keys() == dict(theirs.named_modules()).keys()
    assert dict(ours.named_buffers()).keys() == {"scale"}
    assert ours.head.weight is ours.embed.weight and type(ours.head.weight) is nn.Parameter
    assert not any(isinstance(it, torch.jit.ScriptModule) for it in ours.modules())
    assert type(ours.blocks[-1].qkv).__name__ == "Linear" and len(ours.blocks) == 2
    assert_close(ours.head(torch.ones(8)), theirs.head(torch.ones(8)))


@each_form
def test_hooks_fire_for_each_call_and_can_change_it(form):
    seen = [], []
    for module, calls in zip(both := pair(form), seen, strict=True):
        for name, child in module.named_modules():
            child.register_forward_hook(
                lambda _, args, out, name=name, calls=calls: calls.append((name, args, out))
            )
        module.blocks[0].act.register_forward_pre_hook(lambda _, args: args[0] * 2)
        module.blocks[1].register_forward_hook(lambda _, args, out: out + 1)
    assert_close(*(module(tokens(2, 4)) for module in both))
    assert [it[0] for it in seen[0]] == [it[0] for it in seen[1]]
    assert_close(*([it[1:] for it in calls] for calls in seen))


@each_form
def test_it_trains(form):
    both = pair(form)
    for module in both:
        optimizer = torch.optim.SGD(module.train().parameters(), 0.01, momentum=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            module(tokens(2, 4)).log_softmax(-1).mean().neg().backward()
            optimizer.step()
    assert_close(*(dict(module.state_dict()) for module in both))
    assert not both[0].blocks[1].norm.bias.requires_grad


@each_form
def test_to_moves_attributes_and_constants_too(form):
    ours, theirs = pair(form)
    theirs.shift, untouched = theirs.shift.bfloat16(), copy.deepcopy(ours)
    assert_close(ours.to(torch.bfloat16)(tokens(2, 3)), theirs.bfloat16()(tokens(2, 3)))
    assert ours.to("meta")(tokens(2, 3).to("meta")).is_meta
    assert_close(untouched(tokens(2, 3)), pair(form)[1](tokens(2, 3)))


@each_form
def test_submodules_can_be_replaced_and_wrapped(form):
    both, layer = pair(form), nn.Linear(8, 24)
    for module in both:
        module.blocks[0].qkv, module.blocks[1].act = layer, nn.Tanh()
        module.head = nn.Sequential(module.head, nn.Softmax(-1))
        nn.utils.parametrizations.weight_norm(module.blocks[1].qkv)
    assert_close(*(module(tokens(2, 3)) for module in both))


@each_form
def test_copies_are_independent(form):
    _, data = _language(form)
    loaded = ivalue.load(data, tensors="torch")
    ours, expected = ivalue.to_torch(loaded), loaded(tokens(2, 3))
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), loaded
    nn.init.zeros_(ours.embed.weight)
    for each in copies:
        assert_close(each(tokens(2, 3)), expected)
        assert each.head.weight is each.embed.weight


@each_form
def test_torch_exports_it_with_dynamic_sizes(form):
    ours, theirs = pair(form)
    program = torch.export.export(ours, (tokens(2, 3),), dynamic_shapes={"tokens": SIZES[0]})
    assert program.state_dict.keys() == theirs.state_dict().keys()
    for module in program.module(), ours:
        assert_close(module(tokens(5, 7)), theirs(tokens(5, 7)))


def test_torch_exports_a_trace_that_works_out_a_size_in_floats():
    def halved(module, x):
        count = torch.ceil(x.size(0) / torch.tensor(2.0)).to(torch.int64)
        return torch.lstm(x[:count], [x[:1]] * 2, [module.w] * 2, False, 1, 0.0, *[False] * 3)[0]

    theirs, x = zoo.Net(halved, w=torch.randn(8, 2)), torch.randn(5, 1, 2)
    program = torch.export.export(converted(archive_of(theirs, x)), (x,))
    assert_close(program.module()(x), theirs(x))


def test_a_program_keeps_its_guards_and_its_mode():
    data = archive(nn.Sequential(nn.Dropout()), "pt2", torch.ones(3))
    with pytest.raises(ivalue.BindError, match="fixed at export"):
        converted(data)(torch.ones(4))
    with pytest.raises(ivalue.UsageError, match="exported in training mode"):
        converted(data).eval()
    with pytest.raises(Exception, match="specialized"):
        sizes = ({0: torch.export.Dim("batch")},)
        torch.export.export(converted(data), (torch.ones(3),), dynamic_shapes=sizes)


def test_state_modes_and_other_methods():
    theirs, x = models.Stream(), torch.randn(3, 2)
    ours = converted(archive_of(theirs))
    for is_training in True, False, True:
        results = []
        for module in ours, theirs:
            torch.manual_seed(0)
            results.append(module.train(is_training)(x, gain=2))
        assert_close(*results)
    assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))
    assert_close(ours.rnn(x), theirs.rnn(x))
    for step in 1, 2:
        made, device = ours.place(torch.int8, torch.device("cpu"))
        assert (made.dtype, made.item(), device) == (torch.int8, step, torch.device("cpu"))
    zeros = {name: it * 0 for name, it in theirs.rnn.named_parameters()}
    assert not torch.func.functional_call(ours.rnn, zeros, x)[0].any()
    assert (ours.type, ours.steps, ours.double()(x.double()).dtype) == ("stream", 2, torch.float64)


def test_hooks_from_the_archive_run_once():
    def double(module, args: tuple[torch.Tensor]) -> torch.Tensor:
        return args[0] * 2

    theirs = nn.Sequential(models.Last())
    theirs[0].register_forward_pre_hook(double)
    ours, x = converted(archive_of(theirs)), torch.ones(2)
    assert_close([ours(x), ours[0](x)], [theirs(x), theirs[0](x)])


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


TRACERS = {
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "strict": lambda module, x: torch.export.export(module, (x,), strict=True).module(),
    "trace": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "compile": lambda module, x: torch.compile(module, backend="eager"),
}
STATEFUL = (models.Counter, models.Last, models.History, models.InPlace, models.Steps)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("is_converted", [True, False])
@pytest.mark.parametrize("make", STATEFUL)
def test_tracing_keeps_state_or_raises(make, is_converted, tracer):
    theirs, x = make(), torch.ones(2)
    loaded = ivalue.load(archive_of(theirs), tensors="torch")
    ours = Outer(ivalue.to_torch(loaded) if is_converted else loaded)
    torch.compiler.reset()
    try:
        ours = TRACERS[tracer](ours, x)
    except Exception as error:
        assert tracer != "compile" and ("trace would lose" in str(error) or tracer == "strict")
    else:
        if tracer == "trace":  # it has made one call
            theirs(x)
    for step in range(3):
        assert_close(ours(x + step), theirs(x + step))


def test_export_keeps_assigned_buffers():
    theirs, x = models.Stream().eval(), torch.randn(3, 2)
    program = torch.export.export(converted(archive_of(theirs)), (x,)).run_decompositions().module()
    for _ in range(3):
        assert_close(program(x), theirs(x))


def test_torch_compiles_it():
    ours, theirs = pair("script")
    compiled = torch.compile(ours, backend="eager")
    assert_close(compiled(tokens(2, 3)), theirs(tokens(2, 3)))


def test_errors_keep_their_class_and_name_the_source():
    with pytest.raises(IndexError) as caught:
        pair("script")[0](tokens(2, 3) + 99)
    assert "torch.embedding" in "".join(caught.value.__notes__)
    with pytest.raises(ivalue.UsageError, match="expected a model"):
        ivalue.to_torch({})


def test_names_that_torch_would_write_into_source_are_refused():
    data = zoo.saved(torch.export.export(nn.Sequential(nn.Linear(1, 1)), (torch.ones(1),)))
    members = members_of(data)
    renamed = {name: it.replace(b'"0.', b'"a\\")+f(\\".') for name, it in members.items()}
    with pytest.raises(ivalue.UnsupportedValueError, match="as a name"):
        converted(zipped(renamed))


@pytest.mark.parametrize("name", zoo.CASES)
def test_each_kind_of_exported_program(name):
    ours, theirs = converted(zoo.archive_of(name)), zoo.eager(name)
    args, kwargs = zoo.CASES[name][1](4)
    results = []
    for module in ours, theirs:
        torch.manual_seed(0)
        results.append(module(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
    assert_same(*results, 1e-2 if "autocast" in name else 1e-4)


def assert_runs_like_torch(path, calls, method="forward"):
    theirs, ours = torch_load(path.read_bytes()), ivalue.to_torch(ivalue.load(path))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    results = []
    for module in ours, theirs:
        run = attrgetter(method)(module)
        with torch.jit.optimized_execution(False):
            results.append([comparing.as_arrays(run(*copy.deepcopy(it))) for it in calls])
    comparing.assert_close(*results, 1e-4)


@each_case("models/*.pt", lambda path: ".calls" not in path.name)
def test_the_case_models(path):
    assert_runs_like_torch(path, torch.load(path.with_suffix(".calls.pt"), weights_only=True))


@each_case("pt2/*.pt2")
def test_programs_of_every_release(path):
    replay(ivalue.to_torch(ivalue.load(path)), path, on_torch)


@each_entry(lambda entry: "run" in entry)
def test_the_corpus(entry):
    torch.manual_seed(0)
    calls = [list(map(comparing.make_argument, entry["run"]["args"])) for _ in range(2)]
    assert_runs_like_torch(entry["path"], calls, entry["run"]["method"])
