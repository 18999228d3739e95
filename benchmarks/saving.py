"""Saving, converting and comparing, beside torch and safetensors. Every file written is new."""

import io
import sys
import time
from collections import deque
from functools import partial

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

import ivalue
from benchmarks.harness import Row, compare, new_process, peak_bytes

COMMAND = "import sys; from ivalue.cli import main; sys.exit(main())"
CONVERT = "import sys, ivalue; ivalue.convert(*sys.argv[1:3], dtype=[*sys.argv, None][3])"
TORCH_CONVERT = """
import sys, safetensors.torch, torch
state = torch.load(sys.argv[1], mmap=True)
if len(sys.argv) > 3:
    state = {name: tensor.to(getattr(torch, sys.argv[3])) for name, tensor in state.items()}
safetensors.torch.save_file(state, sys.argv[2])
"""
TORCH_DIFF = """
import sys, safetensors.torch, torch
left, right = torch.load(sys.argv[1], mmap=True), safetensors.torch.load_file(sys.argv[2])
assert left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)
"""


def weights(count, *shape):
    return {f"layers.{n}.weight": torch.randn(shape) for n in range(count)}


def as_arrays(state):
    return {name: tensor.numpy().copy() for name, tensor in state.items()}


def raw_write(state, path):
    with open(path, "wb") as file:
        for tensor in state.values():
            file.write(tensor.numpy())


def fastest(*functions, before, rounds):
    """Return the least time of each. The disk and the page cache only ever add to it."""
    samples = [[] for _ in functions]
    turns = deque(zip(functions, samples, strict=True))
    for _ in range(rounds):
        for function, times in turns:
            before()
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
        turns.rotate()  # so that none always follows the same other
    return list(map(min, samples))


def saving(scratch, large):
    path, flat = scratch / "new.pt", scratch / "new.safetensors"

    def row(case, value, peer, theirs, target=None, to=path, **options):
        fresh = partial(to.unlink, missing_ok=True)
        ours = partial(ivalue.save, value, to, **options)
        return compare(
            f"save {case}", ours, peer, theirs, target, before=fresh, rounds=5 if target else 3
        )

    small = weights(5000, 16, 16)
    by_torch = partial(torch.save, small, path)
    yield row("5,000 small arrays", as_arrays(small), "torch.save", by_torch, 2.5)
    yield row("5,000 small torch tensors", small, "torch.save", by_torch, 2.5)
    yield row("5,000 small tensors for libtorch", small, "torch.save", by_torch, format="libtorch")
    by_library = partial(safetensors.torch.save_file, small, flat)
    yield row("5,000 small tensors as safetensors", small, "safetensors", by_library, to=flat)
    arrays = as_arrays(small)
    by_library = partial(safetensors.numpy.save_file, arrays, flat)
    yield row("5,000 small arrays as safetensors", arrays, "safetensors", by_library, to=flat)
    one = weights(1, 4, 4)
    ours, theirs = lambda: ivalue.save(one, io.BytesIO()), lambda: torch.save(one, io.BytesIO())
    yield compare("save one small tensor to a stream", ours, "torch.save", theirs, budget=0.1)
    plain = [{"step": n, "loss": n / 7, "name": f"run{n}", "ids": [n, -n]} for n in range(100_000)]
    yield row("100,000 small dicts", plain, "torch.save", partial(torch.save, plain, path))
    numbers = [n / 7 for n in range(1_000_000)]
    yield row("a million floats", numbers, "torch.save", partial(torch.save, numbers, path))

    ours, by_torch, raw = fastest(
        partial(ivalue.save, large, path),
        partial(torch.save, large, path),
        partial(raw_write, large, path),
        before=partial(path.unlink, missing_ok=True),
        rounds=6,
    )
    yield Row("save 1 GB", ours, "torch.save", by_torch, 1)
    yield Row("save 1 GB", ours, "a raw write", raw, round(1 / 1.2, 2))
    path.unlink()


def commands(scratch, large):
    source, output = scratch / "source.pt", scratch / "converted.safetensors"
    fresh = partial(output.unlink, missing_ok=True)
    for label, state in (("10 MB", weights(40, 256, 256)), ("1 GB", large)):
        source.unlink(missing_ok=True)
        torch.save(state, source)
        rounds = 2 if state is large else 1  # the small case is all imports, and steady
        for dtype in ("bfloat16", None) if state is large else (None,):
            options, cast = (["--dtype", dtype], [dtype]) if dtype else ([], [])
            ours, theirs = fastest(
                new_process(COMMAND, "convert", source, output, *options),
                new_process(TORCH_CONVERT, source, output, *cast),
                before=fresh,
                rounds=rounds,
            )
            case = f"convert {label} to {dtype or 'safetensors'}, new process"
            yield Row(case, ours, "torch and safetensors", theirs)
        ours, theirs = fastest(
            new_process(COMMAND, "diff", source, output),
            new_process(TORCH_DIFF, source, output),
            before=lambda: None,
            rounds=rounds,
        )
        yield Row(f"diff {label}, new process", ours, "torch.equal", theirs)


def memory(scratch):
    source, output = scratch / "source.pt", scratch / "converted.safetensors"
    source.unlink(missing_ok=True)
    output.unlink(missing_ok=True)
    ivalue.save({name: np.zeros((16384, 16384), np.float32) for name in "abcd"}, source)
    for options in ([], ["bfloat16"]):
        output.unlink(missing_ok=True)
        peak = peak_bytes(CONVERT, source, output, *options)
        case = f"peak memory to convert 4 GB{', cast' if options else ''}"
        yield Row(case, peak, "the bound", 500e6, 1, "B")


def movement(before, after):
    """What one would write to get the figures of `diff`."""
    figures = {}
    for name, tensor in before.items():
        old, new = (torch.as_tensor(side).flatten().double() for side in (tensor, after[name]))
        gap = (new - old).abs()
        cosine = torch.cosine_similarity(old, new, dim=0)
        found = gap.count_nonzero(), gap.max(), gap.norm() / old.norm(), cosine
        figures[name] = [figure.item() for figure in found]
    return figures


def comparing():
    for label, state in (
        ("5,000 small", weights(5000, 16, 16)),
        ("20 large", weights(20, 1024, 1024)),
    ):
        other = {name: tensor + 1e-6 for name, tensor in state.items()}
        ours = partial(ivalue.diff, state, other, atol=1e-5)
        theirs = partial(torch.testing.assert_close, state, other, rtol=0, atol=1e-5)
        case = f"diff {label} tensors with a tolerance"
        yield compare(case, ours, "assert_close", theirs, rounds=3)
        ours, theirs = partial(ivalue.diff, state, other), partial(movement, state, other)
        case = f"relative change and cosine of {label} tensors"
        yield compare(case, ours, "a loop in torch", theirs, rounds=3)


def run(scratch):
    block = torch.randn(2048, 2048)
    large = {f"layers.{n}.weight": block + n for n in range(60)}
    yield from saving(scratch, large)
    yield from comparing()
    yield from commands(scratch, large)
    if sys.platform == "linux":
        yield from memory(scratch)
