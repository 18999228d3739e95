"""From a saved model to an ONNX file in a new process, beside `torch.onnx.export`.

Ours includes its check on ONNX Runtime. Torch's exporter for `.pt2` needs onnxscript.
"""

import logging
import warnings
from importlib.util import find_spec
from timeit import timeit

import torch

from benchmarks import models
from benchmarks.harness import Row, new_process
from tests.models import architectures
from tests.models.comparing import archive

OURS = """
import sys, ivalue
model, calls, output = sys.argv[1:]
ivalue.export(ivalue.load(model), output, None if model.endswith(".pt2") else ivalue.load(calls))
"""
FROM_TORCHSCRIPT = """
import sys, torch
model, calls, output = sys.argv[1:]
arguments = torch.load(calls)[0]
names = [f"x{at}" for at in range(len(arguments))]
axes = {name: {0: "batch"} for name in names}
module = torch.jit.load(model)
torch.onnx.export(module, arguments, output, input_names=names, dynamic_axes=axes, dynamo=False)
"""
FROM_PT2 = """
import sys, torch
torch.onnx.export(torch.export.load(sys.argv[1]), (), sys.argv[3])
"""


def row(case, model, calls, scratch):
    torch.save(calls, scratch / "calls.pt")
    peer = FROM_PT2 if model.suffix == ".pt2" else FROM_TORCHSCRIPT
    ours, theirs = (
        new_process(code, model, scratch / "calls.pt", scratch / name)
        for code, name in ((OURS, "ours.onnx"), (peer, "theirs.onnx"))
    )
    # Each process takes seconds, so one run of each has to do.
    times = [timeit(it, number=1) for it in (ours, theirs)]
    return Row(case, times[0], "torch.onnx.export", times[1], 2)


def run(scratch):
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    small = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    (path := scratch / "model.pt").write_bytes(archive(small.eval()))
    calls = [(torch.ones(n, 16),) for n in (1, 2)]
    row("", path, calls, scratch)  # brings the libraries of both into the page cache
    yield row("A small network", path, calls, scratch)
    for name, read, arguments, *_ in models.OTHER_MODELS:
        if "int8" not in name:
            path.write_bytes(read())
            yield row(name, path, [arguments(1), arguments(2)], scratch)
    if find_spec("onnxscript"):
        network, sizes = architectures.ResNet18().eval(), ({0: torch.export.Dim("batch")},)
        program = torch.export.export(network, models.images(2), dynamic_shapes=sizes)
        torch.export.save(program, path := scratch / "model.pt2")
        yield row("resnet18, from .pt2", path, [], scratch)
