"""Potentials give torch's energies, forces and stress, from one program for all their sizes."""

import numpy as np
import pytest
import torch

import ivalue
from tests.cases import each_case
from tests.gradients.potentials import LAYERS, Potential, atoms
from tests.script.oracle import archive_of, assert_same, converted, torch_load


def builds(module):
    return module._code.linker.entry(module.forward._function).variants.builds


def potential(name, dtype):
    torch.manual_seed(0)
    return archive_of(Potential(LAYERS[name]).to(dtype).eval())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_one_program_serves_every_neighbour_list(name, dtype):
    ours, theirs = ivalue.load(data := potential(name, dtype)), torch_load(data)
    for count, seed in (12, 0), (12, 1), (12, 1), (12, 1), (27, 2), (2, 3), (1, 4):
        system = atoms(count, seed, dtype)
        result = ours(converted(system, "numpy"))
        with torch.jit.optimized_execution(False):
            assert_same(result, theirs(system), "numpy", 1e-3 if dtype is torch.float32 else 1e-9)
    assert builds(ours) == 1
    assert ours.missing() == []


def test_no_edges_give_no_forces():
    system = converted(atoms(8), "numpy")
    system |= {"edges": system["edges"][:, :0], "shifts": system["shifts"][:0]}
    assert not ivalue.load(potential("NequIP", torch.float32))(system)["forces"].any()


def test_replaced_weights_are_used():
    module, system = ivalue.load(potential("SchNet", torch.float32)), converted(atoms(8), "numpy")
    before = module(system)["forces"]
    module.load_state_dict({key: it * 0.5 for key, it in module.state_dict().items()})
    assert not np.allclose(module(system)["forces"], before)


def check_export(module, calls, tmp_path, unseen=()):
    onnxruntime = pytest.importorskip("onnxruntime")
    ivalue.export(module, path := tmp_path / "model.onnx", calls)
    session = onnxruntime.InferenceSession(path)
    for (system,) in unseen:
        feed = {it.name: system[it.name.rpartition(".")[2]] for it in session.get_inputs()}
        assert_same(session.run(None, feed), list(module(system).values()), "numpy", 1e-3)


@pytest.mark.parametrize(
    ("name", "dtype"), [*[(it, torch.float32) for it in LAYERS], ("SchNet", torch.float64)]
)
def test_a_potential_exports_with_dynamic_atoms_and_edges(name, dtype, tmp_path):
    calls = [(converted(atoms(count, count, dtype), "numpy"),) for count in (8, 12, 27, 1)]
    check_export(ivalue.load(potential(name, dtype)), calls[:2], tmp_path, calls[2:])


@each_case("models/*.calls.pt", lambda path: "forces" in path.name or "pinn" in path.name)
def test_the_cases_export(path, tmp_path):
    module = ivalue.load(path.with_name(path.name.replace(".calls", "")))
    check_export(module, list(map(tuple, ivalue.load(path))), tmp_path)


@pytest.mark.parametrize("threads", [1, 2])
def test_one_session_serves_every_neighbour_list(threads):
    pytest.importorskip("onnxruntime")
    data = potential("NequIP", torch.float32)
    ours, on_numpy = ivalue.load(data, engine="onnxruntime", threads=threads), ivalue.load(data)
    for count, seed in (12, 0), (12, 1), (27, 2):
        system = converted(atoms(count, seed), "numpy")
        assert_same(ours(system), on_numpy(system), "numpy", 1e-3)
    assert len(ours._code.linker.entry(ours.forward._function).__self__.variants) == 1


@pytest.mark.parametrize("loads", [[0, 0, 0], [3, 1, 2], [40, 0, 1, 1, 0, 2]], ids=str)
def test_exported_sums_of_rows_hold_for_any_load_of_the_targets(loads, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    def call(loads):
        at = np.random.default_rng(0).permutation(np.repeat(np.arange(len(loads)), loads))
        return np.ones((len(loads), 2, 8)), at, np.arange(len(at) * 16.0).reshape(-1, 2, 8)

    source = "def f(x, at, rows):\n    return x.index_add(0, at, rows)\n"
    module = ivalue.load(archive_of(torch.jit.CompilationUnit(source).f))
    ivalue.export(module, path := tmp_path / "sums.onnx", [call([1, 2]), call([2, 2, 1, 1])])
    feed = dict(zip(["x", "at", "rows"], call(loads), strict=True))
    assert_same(onnxruntime.InferenceSession(path).run(None, feed), [module(*call(loads))], "numpy")
