"""Whole models on NumPy, beside torch's JIT and ONNX Runtime.

IVALUE_BENCHMARK_ONLY keeps the cases whose names contain it, such as "batch 1, 2 threads".
"""

import io
import os
import pickle
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from functools import cache, partial
from timeit import timeit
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
SPIN_SECONDS, LONG_CALL_SECONDS = 0.1, 0.2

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
    read: Callable
    """Returns the bytes of the archive."""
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
        yield Model(entry["path"].name, entry["path"].read_bytes, arguments, True)


def images(batch):
    return (torch.randn(batch, 3, 224, 224),)


def sentences(batch, length=64):
    lengths = torch.linspace(length, length / 2, batch)[:, None]
    return torch.randint(30_000, (batch, length)), (torch.arange(length) < lengths).long()


def resnet():
    network = architectures.ResNet18().eval()
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    network.load_state_dict(ivalue.load(weights, tensors="torch"))
    return archive(network)


def minilm():
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return archive(architectures.FirstOutput(encoder).eval(), sentences(2))


def mobilenet():
    return archive(architectures.with_trained_norms(architectures.mobilenet()))


def sequences(batch):
    return (torch.randn(batch, 100, 32),)


def lstm():
    return archive(torch.nn.LSTM(32, 64, 2, batch_first=True).eval(), sequences(2))


OTHER_MODELS = [
    Model("LSTM (2 layers of 64, 100 steps)", cache(lstm), sequences),
    Model("resnet18 (224 x 224)", cache(resnet), images),
    Model("all-MiniLM-L6-v2 (64 tokens)", cache(minilm), sentences),
    Model("MobileNetV2 (224 x 224)", cache(mobilenet), images),
]


def torch_module(model):
    return torch.jit.load(io.BytesIO(model.read()), map_location="cpu")


def exported(model, arguments):
    """Return the model in ONNX, or None for one that keeps state or that torch cannot export."""
    module, single, buffer = torch_module(model), model.arguments(1), io.BytesIO()
    with torch.inference_mode():
        if ivalue.diff(as_arrays(module(*single)), as_arrays(module(*single))):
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
    time.sleep(SPIN_SECONDS)
    once = timeit(call, number=1)
    if once > LONG_CALL_SECONDS:
        return min(once, timeit(call, number=1))
    for _ in range(WARM_UP_CALLS):
        call()
    return seconds(call, budget=0.25, rounds=5)[0]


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


def timings(model, batch, thread_counts):
    arguments = model.arguments(batch)
    arrays = as_arrays(arguments)
    ours = partial(ivalue.load(model.read()), *arrays)
    theirs = partial(torch_module(model), *arguments)
    with torch.inference_mode():
        # Loose, because one flipped level of a quantized activation shows in the result.
        assert_close(ours(), as_arrays(theirs()), 1e-2)
        theirs()  # the JIT profiles the first call and optimises at the second
    graph = exported(model, arguments)
    for threads in thread_counts:
        case = describe(model.name, batch, threads)
        target = CHUNK_TARGETS.get(model.name, FLOOR) if batch == 1 else FLOOR
        with threadpool_limits(threads), torch.inference_mode():
            torch.set_num_threads(threads)
            our_time, their_time = rested_seconds(ours), rested_seconds(theirs)
        yield threads, Row(case, our_time, "torch JIT", their_time, target)
        if graph is not None:
            their_time = rested_seconds(onnx_call(graph, arrays, threads))
            yield threads, Row(case, our_time, "ONNX Runtime", their_time)


def peak_memory(case, model, batch, scratch):
    paths = scratch / "model.pt", scratch / "arguments.pickle"
    paths[0].write_bytes(model.read())
    paths[1].write_bytes(pickle.dumps(as_arrays(model.arguments(batch))))
    ours, theirs = (peak_bytes(code, *paths) for code in (RUN_OURS, RUN_TORCH))
    return Row(case, ours, "torch JIT", theirs, 1, "B")


@output_discarded()
def takes_batches(model):
    """Some exported policies hold the state of exactly one robot."""
    try:
        with torch.inference_mode():
            torch_module(model)(*model.arguments(2))
    except (RuntimeError, torch.jit.Error):
        return False
    return True


def needs_gradients(path):
    """Whether a model among the cases calls autograd."""
    return "forces" in path.name or "pinn" in path.name


def is_selected(case):
    return os.environ.get("IVALUE_BENCHMARK_ONLY", "") in case


def run(scratch):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    corpus_rows = defaultdict(list)
    for model in (*corpus_models(), *OTHER_MODELS):
        batches = BATCHES[:1] if model.is_from_corpus and not takes_batches(model) else BATCHES
        for batch in batches:
            counts = [n for n in THREADS if is_selected(describe(model.name, batch, n))]
            with output_discarded():
                measured = list(timings(model, batch, counts)) if counts else []
            for threads, row in measured:
                if model.is_from_corpus and row.target is not None:
                    corpus_rows[batch, threads].append(row)
                yield row
        if is_selected(case := f"{model.name}, batch {batches[-1]}, peak memory"):
            yield peak_memory(case, model, batches[-1], scratch)
    for (batch, threads), rows in corpus_rows.items():
        case = describe(f"Geometric mean of {len(rows)} corpus models", batch, threads)
        ours = statistics.geometric_mean(row.ours for row in rows)
        theirs = statistics.geometric_mean(row.theirs for row in rows)
        yield Row(case, ours, "torch JIT", theirs, MEAN_TARGET)
