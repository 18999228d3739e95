"""What the libraries around torch put in their checkpoints."""

import collections
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import ivalue
from tests.files.making import archive_of, call, floats, saved, tensor


def dynamic(*layers, **options):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(*layers), **options)


def static():
    tools = torch.ao.quantization
    model = nn.Sequential(tools.QuantStub(), nn.Conv2d(1, 2, 1), nn.Linear(2, 2), nn.ELU()).eval()
    model.qconfig = tools.default_qconfig
    model = tools.prepare(model)
    model(torch.rand(1, 1, 2, 2))
    return tools.convert(model).append(torch.ao.nn.quantized.QFunctional())


def hook(*arguments):
    pass


def hooked():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)), nn.LSTM(2, 2))
    model.append(nn.utils.spectral_norm(nn.Linear(2, 2))).register_forward_hook(hook)
    return nn.DataParallel(model)


MODELS = {
    "dynamic": lambda: dynamic(nn.Linear(2, 3), nn.Linear(3, 1, bias=False)),
    "dynamic half": lambda: dynamic(nn.Linear(2, 3), dtype=torch.float16),
    "dynamic recurrent": lambda: dynamic(nn.LSTM(2, 3), nn.GRUCell(2, 2)),
    "embedding": lambda: torch.ao.nn.quantized.Embedding(3, 4),
    "static": static,
    "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))),
    "hooks and norms": hooked,
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_whole_model_has_the_tensors_of_its_state_dict(kind):
    with warnings.catch_warnings(action="ignore"):
        model = MODELS[kind]()
        whole, state = saved(model), saved(model.state_dict())
    ours, wanted = (ivalue.state_dict(ivalue.load(data)) for data in (whole, state))
    assert wanted
    assert list(ours) == list(wanted)
    assert ivalue.diff(ours, wanted) == []


class Config(dict):
    """Is pickled as addict's `Dict` and mmcv's `ConfigDict` are."""

    def __getnewargs__(self):
        return tuple(self.items())

    def __getstate__(self):
        return self


def test_subclasses_of_dict_are_their_entries():
    config = Config(name="r50", head=Config(mean=torch.ones(1)), empty=Config())
    counts = collections.defaultdict(hook, seen=torch.ones(2))
    found = ivalue.load(saved({"config": config, "counts": counts}))
    assert list(ivalue.state_dict(found)) == ["config.head.mean", "counts.seen"]
    assert ivalue.diff(ivalue.to_plain(found), {"config": config, "counts": counts}) == []
    assert (found["config"]["name"], found["config"].head.mean.tolist()) == ("r50", [1])


def test_the_version_of_torch_is_text():
    found = ivalue.torch_load(saved({"torch": torch.__version__}))
    assert (type(found["torch"]), found["torch"]) == (str, torch.__version__)


def test_an_array_that_dill_saved():
    rebuild, arguments, state = np.arange(3).__reduce__()
    data = archive_of(call("dill._dill._create_array", rebuild, arguments, state, None))
    assert ivalue.torch_load(data).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "load", [partial(ivalue.torch_load, map_location="cpu"), partial(ivalue.load, device="cpu")]
)
def test_a_file_from_a_gpu_that_was_put_on_the_cpu_is_saved_for_the_cpu(load, tmp_path):
    data = archive_of(tensor(1, 0, (1,), (1,), location="cuda:0"), floats(7))
    ivalue.save(load(data), tmp_path / "again.pt")
    assert torch.load(tmp_path / "again.pt").tolist() == [7]
