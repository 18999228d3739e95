"""Energy, forces and stress from potentials that call autograd, beside torch's JIT."""

import itertools
import pickle

import torch
from threadpoolctl import threadpool_limits

import ivalue
from benchmarks.harness import Row, peak_bytes, seconds
from tests.gradients.potentials import LAYERS, Potential, atoms
from tests.script.oracle import archive_of, assert_same, converted, torch_load

WIDTHS = {"SchNet": 128, "PaiNN": 128, "NequIP": 32}
ENGINES = {"numpy": ("NumPy", 1), "onnxruntime": ("ONNX Runtime", 2)}
START = """
import pickle, sys
systems = pickle.load(open(sys.argv[2], "rb"))
"""
OURS = """
import ivalue
options = {"engine": "onnxruntime", "threads": 1} if sys.argv[3] == "onnxruntime" else {}
model = ivalue.load(sys.argv[1], **options)
for system in systems:
    model(system)
"""
THEIRS = """
import torch
torch.set_num_threads(1)
model = torch.jit.load(sys.argv[1])
for system in systems:
    model({key: torch.from_numpy(it) for key, it in system.items()})
"""


def in_turn(model, systems):
    """Each call has another neighbour list than the one before, as in dynamics."""
    upcoming = itertools.cycle(systems)
    return lambda: model(next(upcoming))


def run(scratch):
    torch.set_num_threads(1)
    for name, layer in LAYERS.items():
        torch.manual_seed(0)
        potential = Potential(layer, WIDTHS[name], depth=3, radial=20).eval().requires_grad_(False)
        (path := scratch / "potential.pt").write_bytes(data := archive_of(potential))
        theirs = torch_load(data)
        ours = {
            "numpy": ivalue.load(data),
            "onnxruntime": ivalue.load(data, engine="onnxruntime", threads=1),
        }
        for count in 64, 1000:
            systems = [atoms(count, seed) for seed in range(3)]
            arrays = converted(systems, "numpy")
            for model, at in itertools.product(ours.values(), range(len(systems))):
                assert_same(model(arrays[at]), theirs(systems[at]), "numpy", 1e-2)
            calls = [in_turn(theirs, systems), *(in_turn(it, arrays) for it in ours.values())]
            with threadpool_limits(1):
                their_time, *times = seconds(*calls, rounds=3 if count > 64 else 7)
            for (engine, target), time in zip(ENGINES.values(), times, strict=True):
                yield Row(
                    f"{name}, {count:,} atoms, {engine}", time, "torch JIT", their_time, target
                )
        (given := scratch / "systems.pickle").write_bytes(pickle.dumps(arrays))
        their_peak = peak_bytes(START + THEIRS, path, given)
        for engine, (title, _) in ENGINES.items():
            peak = peak_bytes(START + OURS, path, given, engine)
            yield Row(
                f"peak memory, {name}, 1,000 atoms, {title}", peak, "torch JIT", their_peak, 1, "B"
            )
