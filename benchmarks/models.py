"""Whole models on NumPy, beside torch's JIT and ONNX Runtime."""

import io
import os
import pickle
import statistics
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from threadpoolctl import threadpool_limits

import ivalue
from benchmarks.harness import Row, peak_bytes, seconds
from tests.corpus import entries
from tests.models import architectures
from tests.models.comparing import archive, as_arrays, assert_close, make_argument

BATCHES, THREADS = (1, 32), (1, 2)
FLOOR, MEAN_TARGET = 0.7, 1.5
CHUNK_TARGETS = {"silero_vad.jit": 2}
WARM_UP_CALLS = 5

RUN_OURS = """
import pickle, sys, ivalue
model, arguments = ivalue.load(sys.argv[1]), pickle.load(open(sys.argv[2], "rb"))
for _ in range(2):
    model(*arguments)
"""
RUN_TORCH = """
import pickle, sys, numpy, torch
model, arguments = torch.jit.load(sys.argv[1], "cpu"), pickle.load(open(sys.argv[2], "rb"))
with torch.inference_mode():
    for _ in range(2):
        model(*[torch.from_numpy(x) if isinstance(x, numpy.ndarray) else x for x in arguments])
"""


class Model(NamedTuple):
    name: str
    data: bytes
    arguments: Callable
    """From the size of a batch to the arguments of a call."""
    is_from_corpus: bool = False


def corpus_arguments(recipes, batch):
    def resized(recipe):
        is_tensor = isinstance(recipe, dict)
        return recipe | {"tensor": [batch, *recipe["tensor"][1:]]} if is_tensor else recipe

    return tuple(make_argument(resized(recipe)) for recipe in recipes)


def corpus_models():
    for entry in entries(lambda entry: entry.get("trained") and "run" in entry):
        arguments = partial(corpus_arguments, entry["run"]["args"])
        yield Model(entry["path"].name, entry["path"].read_bytes(), arguments, True)


def large_models():
    from transformers import AutoModel

    def images(batch):
        return (torch.randn(batch, 3, 224, 224),)

    def sentences(batch, length=64):
        lengths = torch.linspace(length, length / 2, batch)[:, None]
        return torch.randint(30_000, (batch, length)), (torch.arange(length) < lengths).long()

    resnet = architectures.ResNet18().eval()
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    resnet.load_state_dict(ivalue.load(weights, tensors="torch"))
    yield Model("resnet18 (224 x 224)", archive(resnet), images)
    encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    traced = archive(architectures.FirstOutput(encoder).eval(), sentences(2))
    yield Model("all-MiniLM-L6-v2 (64 tokens)", traced, sentences)
    mobilenet = architectures.with_trained_norms(architectures.mobilenet())
    yield Model("MobileNetV2 (224 x 224)", archive(mobilenet), images)


def torch_module(model):
    return torch.jit.load(io.BytesIO(model.data), map_location="cpu")


def exported(model, arguments):
    """Return the model in ONNX, or None for one that keeps state or that torch cannot export."""
    module, buffer = torch_module(model), io.BytesIO()
    with torch.inference_mode():
        if ivalue.diff(as_arrays(module(*arguments)), as_arrays(module(*arguments))):
            return None
    try:
        torch.onnx.export(torch_module(model), arguments, buffer, dynamo=False)
    except RuntimeError:
        return None
    return buffer.getvalue()


def onnx_call(graph, arrays, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(graph, options)
    feed = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=False)}
    return partial(session.run, None, feed)


def rested_seconds(call):
    """Time one runtime by itself: the idle threads of each spin, and would slow the next."""
    once = seconds(call, budget=0, rounds=1)[0]
    if once > 0.1:
        return min(once, seconds(call, budget=0, rounds=1)[0])
    for _ in range(WARM_UP_CALLS):
        call()
    return seconds(call, budget=0.35)[0]


def describe(name, batch, threads):
    return f"{name}, batch {batch}, {threads} thread{'s' * (threads > 1)}"


@contextmanager
def output_discarded():
    """One model prints at each call, which torch does below Python's `sys.stdout`."""
    sys.stdout.flush()
    kept = os.dup(1)
    with open(os.devnull, "w") as sink:
        os.dup2(sink.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def timings(model, batch):
    arguments = model.arguments(batch)
    arrays = as_arrays(arguments)
    ours = partial(ivalue.load(model.data), *arrays)
    theirs = partial(torch_module(model), *arguments)
    with torch.inference_mode():
        # Loose, because one flipped level of a quantized activation shows in the result.
        assert_close(ours(), as_arrays(theirs()), 1e-2)
    graph = exported(model, arguments)
    for threads in THREADS:
        case = describe(model.name, batch, threads)
        target = CHUNK_TARGETS.get(model.name, FLOOR) if batch == 1 else FLOOR
        with threadpool_limits(threads), torch.inference_mode():
            torch.set_num_threads(threads)
            our_time = rested_seconds(ours)
            yield threads, Row(case, our_time, "torch JIT", rested_seconds(theirs), target)
        if graph is not None:
            their_time = rested_seconds(onnx_call(graph, arrays, threads))
            yield threads, Row(case, our_time, "ONNX Runtime", their_time)


def peak_memory(model, batch, scratch):
    paths = scratch / "model.pt", scratch / "arguments.pickle"
    paths[0].write_bytes(model.data)
    paths[1].write_bytes(pickle.dumps(as_arrays(model.arguments(batch))))
    ours, theirs = (peak_bytes(code, *paths) for code in (RUN_OURS, RUN_TORCH))
    return Row(f"{model.name}, batch {batch}, peak memory", ours, "torch JIT", theirs, 1, "B")


def takes_batch(model, batch):
    """Some exported policies hold the state of exactly one robot."""
    try:
        with torch.inference_mode():
            torch_module(model)(*model.arguments(batch))
    except (RuntimeError, torch.jit.Error):
        return False
    return True


def run(scratch):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    corpus_rows = defaultdict(list)
    for model in (*corpus_models(), *large_models()):
        with output_discarded():
            batches = [n for n in BATCHES if not model.is_from_corpus or takes_batch(model, n)]
            measured = [(n, *timing) for n in batches for timing in timings(model, n)]
        for batch, threads, row in measured:
            if model.is_from_corpus and row.target is not None:
                corpus_rows[batch, threads].append(row)
            yield row
        yield peak_memory(model, batches[-1], scratch)
    for (batch, threads), rows in corpus_rows.items():
        case = describe(f"Geometric mean of {len(rows)} corpus models", batch, threads)
        ours = statistics.geometric_mean(row.ours for row in rows)
        theirs = statistics.geometric_mean(row.theirs for row in rows)
        yield Row(case, ours, "torch JIT", theirs, MEAN_TARGET)
