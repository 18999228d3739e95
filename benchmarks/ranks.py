"""ZeRO checkpoints to safetensors, beside DeepSpeed's `zero_to_fp32.py` if that is installed."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import ivalue
from benchmarks.commands import COMMAND
from benchmarks.harness import Row, compare, new_process, peak_anonymous_bytes
from fuzz.ranks import write_zero

PEER = "zero_to_fp32.py"
RUN_SCRIPT = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def write_run(folder, stage, layers):
    """Lay out 2 million parameters a layer for 2 ranks, with the shapes as DeepSpeed has them."""
    layer = np.random.default_rng(0).random((1000, 2000), np.float32)
    weights = {f"layers.{n}.weight": layer for n in range(layers)}
    shapes = [{name: torch.Size(each.shape) for name, each in weights.items()}]
    folder.mkdir()
    write_zero(folder / "step", weights, stage, 2)
    (folder / "latest").write_text("step")
    for path in folder.glob("step/*_model_states.pt"):
        torch.save(torch.load(path) | {"param_shapes": shapes}, path)


def bytes_read_for_one_tensor(folder):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    ivalue.open(folder).close()  # imports read files too
    before = so_far()
    with ivalue.open(folder) as checkpoint:
        nbytes = checkpoint["layers.24.weight"].read().nbytes
    return so_far() - before, nbytes


def run(scratch):
    if (package := find_spec("deepspeed")) is None:
        return
    script, folder = Path(package.origin).parent / "utils" / PEER, scratch / "run"
    output = scratch / "output"
    ours = COMMAND, "convert", folder, output / "model.safetensors"
    theirs = RUN_SCRIPT, script, folder, output, "--safe_serialization"

    def clear():
        """Both write a new file. Ours would sync one that replaces another, and the peer not."""
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()

    def peak_of(command):
        clear()
        return peak_anonymous_bytes(*command)

    for stage in (2, 3):
        write_run(folder, stage, 50)
        case, options = f"ZeRO-{stage}, 100 million parameters", {"rounds": 3, "before": clear}
        yield compare(case, new_process(*ours), PEER, new_process(*theirs), 5, **options)
        peak = peak_of(ours)
        yield Row(f"{case}: anonymous memory", peak, PEER, peak_of(theirs), 5.9, "B")
        read, nbytes = bytes_read_for_one_tensor(folder)
        yield Row(f"{case}: bytes read to open one tensor", read, "its size", nbytes, 0.9, "B")
        shutil.rmtree(folder)
        write_run(folder, stage, 500)
        case = f"ZeRO-{stage}, 1 billion parameters: anonymous memory"
        yield Row(case, peak_of(ours), "100 million", peak, 0.9, "B")
        shutil.rmtree(folder)
