"""Run the sample and error inputs of torch's `op_db` through the mirror.

    python -m tests.kernels.op_db 'conv|pool' --dtypes float32,bfloat16 --samples 0

prints the failures, and the overloads without a kernel, of the entries whose names match.
"""

import argparse
import contextlib
import itertools
import re
import warnings
from collections import Counter, defaultdict

import torch
from torch.utils._pytree import tree_map

from tests.kernels import latitude
from tests.kernels.mirror import Mirror, is_tensor

DTYPES = ("float32", "int64", "bool", "float16", "bfloat16", "float64", "uint8", "complex64")


def entries(pattern=""):
    from torch.testing._internal.common_methods_invocations import op_db

    # The jiterator compiles for GPUs.
    return [op for op in op_db if re.search(pattern, op.full_name) and "jiterator" not in op.name]


def spread(items, count):
    """Return about `count` of the items, evenly spaced; 0 keeps them all."""
    items = list(items)
    return items[:: max(len(items) // count, 1)] if count else items


def attempt(function, sample, first=None, **extra):
    """Call torch, whose refusals the mirror has compared by the time that they get here."""
    with contextlib.suppress(Exception):
        return function(
            sample.input if first is None else first, *sample.args, **sample.kwargs, **extra
        )
    return None


def run_sample(op, sample, mirror, with_forms):
    with mirror:
        result = attempt(op.op, sample)
    if not with_forms or result is None:
        return
    if op.inplace_variant and is_tensor(sample.input):
        target = sample.input.clone()
        with mirror:
            attempt(op.inplace_variant, sample, target)
    if op.supports_out:
        out = tree_map(lambda x: torch.empty(0, dtype=x.dtype) if is_tensor(x) else x, result)
        with mirror:
            attempt(op.op, sample, out=tuple(out) if isinstance(out, tuple) else out)


def run_entry(op, dtypes=DTYPES, samples=0, checks_layout=False):
    """Mirror `samples` of the entry's inputs for each dtype, every third in all its forms."""
    mirror = Mirror(checks_layout)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for dtype in (getattr(torch, name) for name in dtypes):
            if op.supports_dtype(dtype, "cpu"):
                inputs = op.sample_inputs_func(op, "cpu", dtype, False)
                for at, sample in enumerate(spread(inputs, samples)):
                    run_sample(op, sample, mirror, with_forms=not at % 3)
        for error in op.error_inputs_func(op, "cpu") if op.error_inputs_func else ():
            with mirror:
                attempt(op.op, error.sample_input)
    return mirror


def unexplained(failures):
    def is_known(outcome):
        name = outcome.overload.removeprefix("aten::").partition(".")[0].removesuffix("_")
        known = latitude.KNOWN_DIFFERENCES.get(name, ())
        return any(
            outcome.problem.startswith(start) and word in outcome.problem + outcome.call
            for start, word in known
        )

    return list(itertools.filterfalse(is_known, failures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--dtypes", default=",".join(DTYPES))
    parser.add_argument("--samples", type=int, default=8, help="for each dtype; 0 runs them all")
    parser.add_argument("--show", type=int, default=1, help="failures shown of each kind")
    parser.add_argument("--layout", action="store_true", help="contiguous where torch's result is")
    options = parser.parse_args()
    failures, missing, count = defaultdict(list), Counter(), 0
    for op in entries(options.pattern):
        mirror = run_entry(op, options.dtypes.split(","), options.samples, options.layout)
        count += len(mirror.outcomes)
        missing.update(mirror.missing)
        for outcome in unexplained(mirror.failures):
            failures[outcome.overload, outcome.problem.partition(":")[0]].append(outcome)
    for (overload, _), outcomes in sorted(failures.items()):
        for outcome in spread(outcomes, options.show)[: options.show]:
            print(
                f"{overload} x{len(outcomes)} {outcome.problem[:170]!r}\n    {outcome.call[:200]}"
            )
    print("no kernel:", *sorted(name.removeprefix("aten::") for name in missing))
    print(f"{sum(map(len, failures.values()))} of {count} calls fail")


if __name__ == "__main__":
    main()
