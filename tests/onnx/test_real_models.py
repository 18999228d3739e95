"""The files of real models give their results, also for a call that was no example.

A third of them are tried, and all with IVALUE_ALL_SAMPLES.
"""

import os
import warnings
import zlib
from operator import attrgetter

import pytest
import torch

import ivalue
from tests.cases import each_case
from tests.corpus import each_entry
from tests.models.comparing import as_arrays, make_argument
from tests.onnx.exporting import assert_file_gives, tensors_in

# It writes to a tensor of which only a run knows whether another shares its memory.
REFUSED = {"metrics_correlation.pt"}


def is_sampled(name):
    is_drawn = zlib.crc32(name.encode()) % 3 == 0 and not name.endswith(tuple(REFUSED))
    return is_drawn or bool(os.environ.get("IVALUE_ALL_SAMPLES"))


def check(source, name, calls, tmp_path):
    arrays, path = as_arrays(calls), tmp_path / "model.onnx"
    ivalue.export(attrgetter(name)(ivalue.load(source)), path, arrays[:-1])
    needs_gradients = "forces" in source.name or "pinn" in source.name
    with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(needs_gradients):
        theirs = attrgetter(name)(torch.jit.load(source, map_location="cpu"))
        with torch.jit.optimized_execution(False):
            results = [as_arrays(theirs(*call)) for call in calls]
    is_quantized = "_dq" in source.name or "micro_mobile" in source.name
    assert_file_gives(path, arrays, results, 3e-2 if is_quantized else 2e-4)


@each_case("models/*.pt", lambda path: ".calls" not in path.name and is_sampled(path.name))
def test_a_case(path, tmp_path):
    calls = ivalue.load(path.with_suffix(".calls.pt"), tensors="torch")
    # A size that only the third call changes must be seen to vary.
    shapes = [[it.shape for it in tensors_in(as_arrays(call))] for call in calls]
    is_new = any(
        a == b != c
        for x, y, z in zip(*shapes, strict=True)
        for a, b, c in zip(x, y, z, strict=True)
    )
    check(path, "forward", calls + calls[:1] if is_new else calls, tmp_path)


@each_case("pt2/*.pt2", lambda path: is_sampled(path.name))
def test_a_pt2_case(path, tmp_path):
    calls = ivalue.load(path.with_suffix(".calls.pt"))["calls"]
    ivalue.export(ivalue.load(path), output := tmp_path / "model.onnx")
    arguments = [(*it["args"], *it["kwargs"].values()) for it in calls]
    assert_file_gives(output, arguments, [it["result"] for it in calls])


@each_entry(lambda entry: "run" in entry and is_sampled(entry["file"]))
def test_a_model_of_the_corpus(entry, tmp_path):
    torch.manual_seed(0)
    run, path = entry["run"], entry["path"]
    calls = [list(map(make_argument, run["args"])) for _ in range(3)]
    if path.name not in REFUSED:
        check(path, run["method"], calls, tmp_path)
    else:
        with pytest.raises(ivalue.ExportError, match="may or may not share memory"):
            check(path, run["method"], calls, tmp_path)
