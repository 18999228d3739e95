"""Modules from `to_torch` beside the eager model that was saved, and beside torch's JIT."""

import io
import warnings

import torch

import ivalue
from benchmarks.exported import warmed
from benchmarks.harness import compare
from benchmarks.models import images
from tests.models import architectures
from tests.torch_nn import models


def beside_torch(name, model, example):
    for form in models.FORMS:
        data = models.archive(model, form, example)
        ours = warmed(ivalue.to_torch(ivalue.load(data)), (example,))
        if form == "pt2":
            saved = "torch.export", torch.export.load(io.BytesIO(data)).module()
        else:
            saved = "torch JIT", torch.jit.load(io.BytesIO(data))
        for peer, theirs in ("eager torch", model), saved:
            yield compare(f"{name}, {form}", ours, peer, warmed(theirs, (example,)), budget=0.4)


def run(scratch):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with torch.no_grad():
        yield from beside_torch("A tiny transformer", models.Language().eval(), models.tokens(1, 8))
        yield from beside_torch("resnet18", architectures.ResNet18().eval(), *images(1))
