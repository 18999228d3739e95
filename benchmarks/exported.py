"""Programs from torch.export beside torch's own module, and beside the same model traced."""

import io
import logging
import statistics
import warnings
from functools import partial

import torch
from huggingface_hub import hf_hub_download

import ivalue
from benchmarks.harness import Row, compare, new_process
from benchmarks.models import images, sentences
from tests.cases import CASES
from tests.models import architectures
from tests.models.comparing import archive, as_arrays

WARM_UP_CALLS = 5
FIRST_RESULT_OURS = """
import sys, numpy, ivalue
ivalue.load(sys.argv[1])(numpy.zeros((1, 16), "float32"))
"""
FIRST_RESULT_TORCH = """
import sys, torch
torch.export.load(sys.argv[1]).module()(torch.zeros(1, 16))
"""


def warmed(function, args, kwargs=None):
    call = partial(function, *args, **(kwargs or {}))
    for _ in range(WARM_UP_CALLS):
        call()
    return call


def first_result(scratch):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    torch.export.save(torch.export.export(model, (torch.zeros(1, 16),)), path := scratch / "a.pt2")
    ours, theirs = (new_process(code, path) for code in (FIRST_RESULT_OURS, FIRST_RESULT_TORCH))
    return compare("New process to a first result", ours, "torch.export", theirs, 8, rounds=3)


def small_calls(tensors):
    rows = []
    for path in sorted(CASES.glob("pt2/torch-2.13.*.pt2")):
        ours = ivalue.load(path, tensors=tensors)
        program = torch.export.load(path)
        calls = (
            warmed(ours, *ours.example_inputs),
            warmed(program.module(), *program.example_inputs),
        )
        rows.append(compare(path.stem, calls[0], "", calls[1], budget=0.05, rounds=3))
    ours, theirs = (statistics.geometric_mean(row[at] for row in rows) for at in (1, 3))
    case = f"A call on {tensors}, geometric mean of {len(rows)} small programs"
    return Row(case, ours, "torch.export", theirs, 2)


def hub_models():
    from transformers import AutoModel

    network = architectures.ResNet18()
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    network.load_state_dict(ivalue.load(weights, tensors="torch"))
    yield "resnet18", network.eval(), images(1)
    encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    yield "all-MiniLM-L6-v2", architectures.FirstOutput(encoder).eval(), sentences(1)


def beside_torchscript(name, model, arguments):
    arrays = as_arrays(arguments)
    traced = warmed(ivalue.load(archive(model, arguments)), arrays)
    program = torch.export.export(model, arguments)
    for form, each in ("", program), (", decomposed", program.run_decompositions()):
        torch.export.save(each, buffer := io.BytesIO())
        ours = warmed(ivalue.load(buffer.getvalue()), arrays)
        yield compare(name + form, ours, "ivalue, from TorchScript", traced, 1, budget=0.6)


def run(scratch):
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    yield first_result(scratch)
    with torch.no_grad():
        if CASES is not None:
            yield from map(small_calls, ("numpy", "torch"))
        for each in hub_models():
            yield from beside_torchscript(*each)
