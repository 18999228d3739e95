import torch

from tests.corpus import each_entry
from tests.models.comparing import assert_runs_like_torch, make_argument


@each_entry(lambda entry: "run" in entry)
def test_model_gives_torchs_answers_call_after_call(entry):
    torch.manual_seed(0)
    run = entry["run"]
    calls = [list(map(make_argument, run["args"])) for _ in range(6 if entry.get("trained") else 2)]
    data = entry["path"].read_bytes()
    # Rounding noise can move a quantized activation to its next level.
    assert_runs_like_torch(data, calls, run["method"], 1e-3 if b"/quantized/" in data else 1e-4)
