"""ZeRO checkpoints to safetensors, beside DeepSpeed's `zero_to_fp32.py` if that is installed."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks.commands import COMMAND
from benchmarks.harness import Row, compare, new_process, peak_anonymous_bytes
from benchmarks.loading import ONE_CALL_A_ROUND
from fuzz.ranks import write_zero

PEER = "zero_to_fp32.py"
RUN_SCRIPT = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def run(scratch):
    if (package := find_spec("deepspeed")) is None:
        return
    script, folder = Path(package.origin).parent / "utils" / PEER, scratch / "run"
    weights = {f"layers.{n}.weight": np.full((1000, 2000), n, np.float32) for n in range(50)}
    shapes = [{name: torch.Size(each.shape) for name, each in weights.items()}]
    for stage in (2, 3):
        folder.mkdir()
        write_zero(folder / "step", weights, stage, 2)
        (folder / "latest").write_text("step")
        for path in folder.glob("step/*_model_states.pt"):
            torch.save(torch.load(path) | {"param_shapes": shapes}, path)
        ours = COMMAND, "convert", "--force", folder, scratch / "model.safetensors"
        theirs = RUN_SCRIPT, script, folder, scratch / "merged", "--safe_serialization"
        case, options = f"ZeRO-{stage}, 100 million parameters", {"rounds": 3, **ONE_CALL_A_ROUND}
        yield compare(case, new_process(*ours), PEER, new_process(*theirs), 5, **options)
        peaks = peak_anonymous_bytes(*ours), peak_anonymous_bytes(*theirs)
        yield Row(f"{case}: anonymous memory", peaks[0], PEER, peaks[1], 5.9, "B")
        shutil.rmtree(folder)
