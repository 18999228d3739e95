"""Real archives that other projects published."""

import pickle

import numpy as np
import torch

import ivalue
from tests.corpus import each_entry, entries
from tests.processes import run_without_torch
from tests.script.oracle import assert_same, check, converted, saved, torch_load

_WITHOUT_TORCH = ("silero_vad.jit", "g1_motion", "go2_", "shakespeare")


def is_script(entry):
    return entry["format"] == "torchscript"


def _argument(spec, generator):
    if isinstance(spec, list):
        return [_argument(item, generator) for item in spec]
    if not isinstance(spec, dict):
        return spec
    if "dict" in spec:
        return {key: _argument(item, generator) for key, item in spec["dict"].items()}
    if "high" in spec:
        return torch.randint(spec["high"], spec["tensor"], generator=generator)
    return torch.randn(spec["tensor"], generator=generator, dtype=getattr(torch, spec["dtype"]))


def calls_of(entry):
    generator = torch.Generator().manual_seed(0)
    return [_argument(entry["run"]["args"], generator) for _ in range(3)]


@each_entry(lambda entry: is_script(entry) and entry.get("run"))
def test_calls_in_a_row_match_torch(entry):
    """On torch tensors. `tests/models` runs the same entries on NumPy."""
    data, method = entry["path"].read_bytes(), entry["run"]["method"]
    check(data, *calls_of(entry), method=method, back_ends=["torch"], tolerance=1e-5)


def test_trained_models_match_where_there_is_no_torch(corpus, tmp_path):
    chosen = entries(lambda entry: any(name in entry["file"] for name in _WITHOUT_TORCH))
    assert len(chosen) == 5
    jobs = [(str(entry["path"]), converted(calls_of(entry), "numpy")) for entry in chosen]
    (tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    code = """
import pickle, ivalue
results = []
for path, calls in pickle.load(open(sys.argv[1], "rb")):
    module = ivalue.load(path)
    assert module.missing() == []
    results.append([ivalue.to_plain(module(*arguments)) for arguments in calls])
pickle.dump(results, open(sys.argv[1], "wb"))
"""
    run_without_torch(code, tmp_path / "jobs")
    for entry, results in zip(chosen, pickle.loads((tmp_path / "jobs").read_bytes()), strict=True):
        theirs = torch_load(entry["path"].read_bytes())
        assert_same(results, [theirs(*arguments) for arguments in calls_of(entry)], "numpy")


@each_entry(lambda entry: is_script(entry) and entry["torch_result"] == "jit.load ok")
def test_weights_match_and_survive_saving(entry):
    ours = ivalue.load(entry["path"])
    again = torch_load(saved(ours))
    expected = dict(torch_load(entry["path"].read_bytes()).state_dict())
    assert list(ours.state_dict()) == list(expected)
    assert ivalue.diff(ours.state_dict(), expected) == []
    assert ivalue.diff(dict(again.state_dict()), expected) == []


@each_entry(is_script)
def test_every_method_lowers_to_a_sound_graph(entry):
    modules = {each._class_type: each for _, each in ivalue.load(entry["path"]).named_modules()}
    for module in modules.values():
        for name in module.method_names():
            graph = module.get_method(name).graph
            graph.verify()
            assert not any(node.has_attribute("absent") for node in graph.walk())


def test_archives_of_2019_run_and_become_current_ones(corpus):
    x = np.array([[1, 2], [3, 4]], "float32")
    module = ivalue.load(corpus / "LaurentMazare__tch-rs/foo_2019-05-15.pt")
    assert module.state_dict()["value"].tolist() == [42]
    assert module(x, x).tolist() == (3 * x + 42).tolist()
    assert torch_load(saved(module))(*[torch.tensor(x)] * 2).tolist() == (3 * x + 42).tolist()
    assert ivalue.load(corpus / "LaurentMazare__tch-rs/foo3_2019-05-15.pt")(x).tolist() == [3, 8]
    strings = ivalue.load(corpus / "uber__neuropod/strings_model.pt")
    assert strings(["a", "b"], ["c", "d"]) == {"out": ["a c", "b d"]}


def test_an_object_from_one_archive_goes_into_another(corpus):
    folder, x = corpus / "LaurentMazare__tch-rs", np.ones(2, "float32")
    made = ivalue.load(folder / "foo7.pt").make_input_object(x, 2 * x)
    assert ivalue.load(folder / "foo7.pt").add_them(made).tolist() == [3, 3]


def test_unknown_custom_classes_block_nothing(corpus):
    module = ivalue.load(corpus / "metatensor__metatensor/test-module.pt")
    short_names = [name.rpartition(".")[2] for name in module.missing()]
    assert short_names == ["Labels", "TensorBlock", "TensorMap"]
    assert ivalue.diff(ivalue.load(saved(module)), module) == []


@each_entry(lambda entry: "stft requires" in (entry.get("run_error") or ""))
def test_models_that_torch_no_longer_runs_agree_on_both_back_ends(entry):
    x = np.random.default_rng(0).standard_normal((2, 4000), "float32")
    outcomes = []
    for tensors in "numpy", "torch":
        outcomes.append(ivalue.load(entry["path"], tensors=tensors)(x))
    assert ivalue.diff(*outcomes, rtol=1e-3, atol=1e-3) == []
