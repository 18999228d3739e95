import numpy as np
import pytest
import torch

from tests.corpus import each_entry
from tests.models.comparing import assert_runs_like_torch, make_argument
from tests.torch_build import IS_REFERENCE_RELEASE

# Two models amplify rounding noise, in torch as well.
LATITUDE = {
    # It can move a quantized activation to its next level.
    "model_micro_mobile_2021-07-13.jit": {"tolerance": 1e-3},
    # This one starts a factorisation from where singular vectors are `== 0`, which for entries
    # that are zero in exact arithmetic depends on LAPACK's rounding. It then goes on suspecting
    # metrics while a residual shrinks, even once that residual is nothing but noise.
    "metrics_correlation.pt": {
        "tolerance": 2e-3,
        "compared": lambda events: [(e["event_window"], e["event_pattern"]) for e in events],
    },
}


@each_entry(lambda entry: entry["file"].endswith("metrics_correlation.pt"))
def test_the_steps_around_an_unstable_one_give_torchs_answers(entry):
    torch.manual_seed(0)
    data, metrics = entry["path"].read_bytes(), torch.randn(6, 128)
    assert_runs_like_torch(data, [(metrics, 3, True)], "compute_activity_scores", 1e-5)
    factors = torch.rand(6, 127), torch.rand(6, 3), torch.rand(3, 127)
    assert_runs_like_torch(data, [factors], "NMF.step", 1e-5)


def has_the_reference_lapacks():
    ours = np.show_config("dicts")["Build Dependencies"]["lapack"]["name"]
    return ours == "scipy-openblas" and IS_REFERENCE_RELEASE and torch.backends.mkl.is_available()


@each_entry(lambda entry: "run" in entry)
def test_model_gives_torchs_answers_call_after_call(entry):
    if entry["path"].name == "metrics_correlation.pt" and not has_the_reference_lapacks():
        pytest.skip("the model's result depends on how LAPACK rounds")
    torch.manual_seed(0)
    run, path = entry["run"], entry["path"]
    calls = [list(map(make_argument, run["args"])) for _ in range(6 if entry.get("trained") else 2)]
    assert_runs_like_torch(path.read_bytes(), calls, run["method"], **LATITUDE.get(path.name, {}))
