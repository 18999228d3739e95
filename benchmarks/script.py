"""Script modules beside torch's JIT: archives, scalar code, torch's tensors and graph tools."""

import contextlib
import copy
import gc
import io
import math
import pickle
import tempfile
import warnings
from functools import partial
from statistics import geometric_mean

import torch
from threadpoolctl import threadpool_limits
from torch import nn

import ivalue
from benchmarks.harness import Row, compare, new_process
from benchmarks.models import needs_gradients, output_discarded
from ivalue import ir
from ivalue.script import syntax
from tests.cases import CASES
from tests.corpus import entries
from tests.models import architectures
from tests.models.comparing import archive, as_arrays, make_argument

WARM_UP_CALLS = 4
ITERATIONS = 20_000
SLOWEST_ON_TORCH = round(1 / 1.3, 2)
BRIEFLY = {"budget": 0.1, "rounds": 3}

FIRST_RESULT_OURS = """
import sys, numpy, ivalue
ivalue.load(sys.argv[1])(numpy.zeros((1, 512), "float32"), 16000)
"""
FIRST_RESULT_TORCH = """
import sys, torch
with torch.inference_mode():
    torch.jit.load(sys.argv[1])(torch.zeros(1, 512), 16000)
"""
TIMED = """
import pickle, sys, time, numpy
arguments = pickle.load(open(sys.argv[2], "rb"))
{}
start = time.process_time()
load(sys.argv[1])(*arguments)
print(time.process_time() - start)
"""
FIRST_OF_PROCESS = (
    TIMED.format("import ivalue; load = lambda path: ivalue.load(path)"),
    TIMED.format("""
import torch
from torch.jit import load
torch.set_num_threads(1), torch.set_grad_enabled(sys.argv[3] == "1")
arguments = torch.utils._pytree.tree_map_only(numpy.ndarray, torch.from_numpy, arguments)
"""),
)


def with_a_branch(count: int):
    total = 0
    for i in range(count):
        if i % 3 == 0:
            total += i
        else:
            total -= 1
    return total


def while_loop(count: int):
    i, total = 0, 0
    while i < count:
        total += i * i % 7
        i += 1
    return total


def rolling_hash(count: int):
    digest = 0
    for i in range(count):
        digest = (digest * 31 + i) % 1_000_003
    return digest


def square_roots(count: int):
    total = 0.0
    for i in range(count):
        total += math.sqrt(float(i))
    return total


def warmed(function, arguments):
    call = partial(function, *arguments)
    for _ in range(WARM_UP_CALLS):
        call()
    return call


def scalar_loops():
    for function in with_a_branch, while_loop, rolling_hash, square_roots:
        data = archive(function)
        ours, theirs = ivalue.load(data), torch.jit.load(io.BytesIO(data))
        assert ours(ITERATIONS) == theirs(ITERATIONS)
        case = f"Scalar loop, {function.__name__.replace('_', ' ')}"
        ours, theirs = warmed(ours, [ITERATIONS]), warmed(theirs, [ITERATIONS])
        yield compare(case, ours, "torch JIT", theirs, 2)
        yield compare(case, ours, "plain Python", partial(function, ITERATIONS))


def from_corpus(entry):
    arguments = [make_argument(recipe) for recipe in entry["run"]["args"]]
    return entry["path"].read_bytes(), entry["run"]["method"], arguments


def small_transformer():
    model = nn.Transformer(32, 4, 2, 2, 64, batch_first=True).eval()
    return archive(model), "forward", [torch.randn(1, 10, 32), torch.randn(1, 7, 32)]


def against_the_jit(case, model, tensors, target):
    data, method, arguments = model
    ours = getattr(ivalue.load(data, tensors=tensors), method)
    theirs = getattr(torch.jit.load(io.BytesIO(data), map_location="cpu"), method)
    with torch.inference_mode(), contextlib.redirect_stdout(io.StringIO()):
        ours = warmed(ours, arguments if tensors == "torch" else as_arrays(arguments))
        return compare(case, ours, "torch JIT", warmed(theirs, arguments), target)


def stack_of_layers(count):
    layers = [layer for _ in range(count) for layer in (nn.Linear(32, 32), nn.ReLU())]
    return archive(nn.Sequential(*layers).eval(), torch.ones(1, 32))


def whole_archives(name, data, arguments):
    def theirs_loaded():
        return torch.jit.load(io.BytesIO(data))

    ours, theirs, arrays = ivalue.load(data), theirs_loaded(), as_arrays(arguments)
    jobs = {
        "load": (partial(ivalue.load, data), theirs_loaded),
        "load and call twice": (
            lambda: [module(*arrays) for module in [ivalue.load(data)] * 2],
            lambda: [module(*arguments) for module in [theirs_loaded()] * 2],
        ),
        "save": (
            lambda: ivalue.save(ours, io.BytesIO()),
            lambda: torch.jit.save(theirs, io.BytesIO()),
        ),
        "fork, beside deepcopy": (ours.fork, partial(copy.deepcopy, theirs)),
    }
    for job, (our_job, their_job) in jobs.items():
        yield compare(f"{name}, {job}", our_job, "torch JIT", their_job, **BRIEFLY)


def typical_models():
    """Yield the name of each, its archive, a method and its arguments."""
    for entry in entries(lambda entry: entry.get("trained") and "run" in entry):
        yield entry["path"].name, *from_corpus(entry)
    image = torch.randn(1, 3, 224, 224)
    mobilenet = architectures.with_trained_norms(architectures.mobilenet())
    for name, network in ("resnet18", architectures.ResNet18().eval()), ("MobileNetV2", mobilenet):
        yield f"{name} scripted", archive(network), "forward", [image]
        yield f"{name} traced", archive(network, image), "forward", [image]
    yield "A small nn.Transformer", *small_transformer()


def forget_earlier_loads():
    syntax._parse_short.cache_clear()  # a model is seldom loaded twice in one process
    gc.collect()


def first_result(name, data, method, arguments, has_gradients=False):
    arrays = as_arrays(arguments)

    def ours():
        getattr(ivalue.load(data), method)(*arrays)

    def theirs():
        getattr(torch.jit.load(io.BytesIO(data), map_location="cpu"), method)(*arguments)

    case = f"{name}, load and first call"
    with torch.inference_mode(not has_gradients), threadpool_limits(1), output_discarded():
        return compare(case, ours, "torch JIT", theirs, rounds=5, before=forget_earlier_loads)


def mean_row(case, rows):
    ours, theirs = (geometric_mean(row[at] for row in rows) for at in (1, 3))
    return Row(case, ours, "torch JIT", theirs, 1)


def first_results():
    rows = [first_result(*model) for model in typical_models()]
    yield mean_row(f"Load and first call, geometric mean of {len(rows)} models", rows)
    yield from rows


def case_first_results():
    """Every one of the small models is loaded here, and some in a process that has loaded none."""
    paths = sorted(CASES.glob("models/*.calls.pt")) if CASES else []
    warm, cold = [], []
    for at, calls in enumerate(paths):
        path = calls.with_name(calls.name.replace(".calls", ""))
        arguments, has_gradients = torch.load(calls, weights_only=True)[0], needs_gradients(path)
        warm.append(first_result(path.name, path.read_bytes(), "forward", arguments, has_gradients))
        if at % 6 == 3:
            cold.append(first_of_process(path, arguments, has_gradients))
    for case, rows in ("Load and first call", warm), ("The same as a process's first", cold):
        if rows:
            yield mean_row(f"{case}, geometric mean of {len(rows)} small models", rows)


def first_of_process(path, arguments, has_gradients):
    """The clock starts once the library is imported, so it counts what that loads on first use."""
    with tempfile.NamedTemporaryFile() as given:
        pickle.dump(as_arrays(arguments), given)
        given.flush()
        runs = [new_process(it, path, given.name, int(has_gradients)) for it in FIRST_OF_PROCESS]
        ours, theirs = (min(float(run().split()[-1]) for _ in range(3)) for run in runs)
    return Row(path.name, ours, "torch JIT", theirs)


def graph_tools():
    steps = (f"  if n > {n}:\n    x = (x * {n}.5).relu().view([n, -1])\n" for n in range(100))
    source = f"def f(x: Tensor, n: int):\n{''.join(steps)}  return x\n"
    text = str(torch.jit.CompilationUnit(source).f.graph)
    ours, theirs, native = ir.parse(text), torch._C.parse_ir(text), torch._C
    jobs = {
        "parse": (partial(ir.parse, text), partial(native.parse_ir, text)),
        "print": (partial(str, ours), partial(str, theirs)),
        "copy": (ours.clone, theirs.copy),
        "verify": (ours.verify, theirs.lint),
        "fold constants": (
            partial(ir.fold_constants, ours),
            partial(native._jit_pass_constant_propagation, theirs),
        ),
        "remove dead code": (
            partial(ir.remove_dead_code, ours),
            partial(native._jit_pass_dce, theirs),
        ),
    }
    size = sum(1 for _ in ours.walk())
    for job, (our_job, their_job) in jobs.items():
        yield compare(f"A graph of {size} nodes, {job}", our_job, "torch", their_job, **BRIEFLY)


def run(scratch):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for entry in entries(lambda entry: entry["file"].endswith("/silero_vad.jit")):
        ours = new_process(FIRST_RESULT_OURS, entry["path"])
        theirs = new_process(FIRST_RESULT_TORCH, entry["path"])
        yield compare("Silero VAD, new process to first result", ours, "torch", theirs, 5, rounds=3)
        yield against_the_jit("Silero VAD, one chunk on NumPy", from_corpus(entry), "numpy", 2)
    yield from first_results()
    yield from case_first_results()
    yield from scalar_loops()
    for entry in entries(lambda entry: entry.get("trained") and "run" in entry):
        case = f"{entry['path'].name} on torch tensors"
        yield against_the_jit(case, from_corpus(entry), "torch", SLOWEST_ON_TORCH)
    case = "A small nn.Transformer on torch tensors"
    yield against_the_jit(case, small_transformer(), "torch", SLOWEST_ON_TORCH)
    yield from whole_archives("Two traced layers", stack_of_layers(2), [torch.ones(1, 32)])
    yield from whole_archives("100 traced layers", stack_of_layers(100), [torch.ones(1, 32)])
    yield from graph_tools()
