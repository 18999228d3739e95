"""Whole models with engine="onnxruntime", beside torch's JIT and ONNX Runtime on torch's export.

IVALUE_BENCHMARK_ONLY keeps the cases whose names contain it, such as "1 thread".
"""

import statistics
import time
import warnings
from functools import cache, partial

import torch

import ivalue
from benchmarks import models
from benchmarks.harness import Row, compare, seconds
from tests.cases import CASES
from tests.models import architectures
from tests.models.comparing import archive, as_arrays, assert_close

MEAN_TARGET = 2.2
# Enough for the JIT to optimise, and for sizes that come again to get a session of their own.
JIT_CALLS, ENGINE_CALLS = 3, 64
INT8 = models.Model(
    "MobileNetV2 in int8 (224 x 224)",
    cache(lambda: archive(architectures.int8_mobilenet(), models.images(1))),
    models.images,
)


def on_engine(source, threads):
    return ivalue.load(source, engine="onnxruntime", threads=threads)


def alone(call, budget):
    return seconds(call, budget=budget, rounds=5)[0]


def model_rows(model):
    """On two threads each runtime is timed by itself, since its idle threads spin."""
    arguments = model.arguments(1)
    arrays, graph = as_arrays(arguments), models.exported(model, arguments)
    for threads in models.THREADS:
        if not models.is_selected(case := models.describe(model.name, 1, threads)):
            continue
        torch.set_num_threads(threads)
        ours = partial(on_engine(model.read(), threads), *arrays)
        theirs = partial(models.torch_module(model), *arguments)
        with torch.inference_mode():
            assert_close(ours(), as_arrays(theirs()), 0.1 if model is INT8 else 1e-2)
            peers = [("torch JIT", theirs, None if model.is_from_corpus else 1)]
            if graph is not None:
                peers.append(("ONNX Runtime", models.onnx_call(graph, arrays, threads), 1))
            our_time = None if threads == 1 else models.rested_seconds(ours)
            for peer, call, target in peers:
                if our_time is None:
                    yield compare(case, ours, peer, call, target, budget=0.15, rounds=5)
                else:
                    yield Row(case, our_time, peer, models.rested_seconds(call), target)


def case_times(path, threads):
    """Time the last of a model's three calls, which mostly differ in size."""
    calls = torch.load(path.with_suffix(".calls.pt"), weights_only=True)
    ours, theirs, arrays = on_engine(path, threads), torch.jit.load(path), as_arrays(calls)
    for call in arrays + arrays[-1:] * ENGINE_CALLS:
        ours(*call)
    our_time = alone(partial(ours, *arrays[-1]), 0.02)
    time.sleep(models.SPIN_SECONDS if threads > 1 else 0)
    with torch.set_grad_enabled(models.needs_gradients(path)):
        for call in calls + calls[-1:] * JIT_CALLS:
            theirs(*call)
        return our_time, alone(partial(theirs, *calls[-1]), 0.02)


def run(scratch):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for model in *models.corpus_models(), *models.OTHER_MODELS, INT8:
        with models.output_discarded():
            rows = list(model_rows(model))
        yield from rows
    paths = [it for it in CASES.glob("models/*.pt") if ".calls" not in it.name] if CASES else []
    for threads in models.THREADS:
        case = f"Geometric mean of {len(paths)} small models, {threads} thread{'s' * (threads > 1)}"
        if paths and models.is_selected(case):
            torch.set_num_threads(threads)
            times = [case_times(path, threads) for path in sorted(paths)]
            ours, theirs = map(statistics.geometric_mean, zip(*times, strict=True))
            yield Row(case, ours, "torch JIT", theirs, MEAN_TARGET)
