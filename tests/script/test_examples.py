"""The examples of script modules, run as a user would run them."""

import runpy
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import torch

from tests.processes import run_without_torch
from tests.ray_cluster import START_RAY, run_with_ray
from tests.script.oracle import archive_of, torch_load

EXAMPLES = Path(__file__).parents[2] / "examples"
SILERO = "snakers4__silero-vad/silero_vad.jit"
AS_MAIN = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def _voice(rate):
    """A second of silence, then two of something like changing vowels, then silence again."""
    time = np.arange(2 * rate) / rate
    phase = 2 * np.pi * np.cumsum(120 + 25 * np.sin(2 * np.pi * 1.3 * time)) / rate
    glide = np.sin(2 * np.pi * 3 * time)
    formants = 550 + 200 * glide, 1500 - 400 * glide, 2500
    voiced = sum(
        np.sin(k * phase) / k * sum(1 / (1 + ((120 * k - f) / 90) ** 2) for f in formants)
        for k in range(1, 30)
    )
    return np.pad(voiced * np.sin(2 * np.pi * 2 * time) ** 2 / np.abs(voiced).max(), rate)


def _recording(folder):
    with wave.open(path := str(folder / "voice.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((_voice(16000) * 20000).astype("<i2").tobytes())
    return path


def test_silero_in_onnx_streams_as_it_does_in_torch(corpus, tmp_path):
    model, recording, script = corpus / SILERO, _recording(tmp_path), EXAMPLES / "silero_to_onnx.py"
    printed = run_without_torch(AS_MAIN, script, model, recording, tmp_path / "vad.onnx").stdout
    module, chunks = (
        torch_load(model.read_bytes()),
        runpy.run_path(str(script))["read_chunks"](recording),
    )
    expected = [module(torch.from_numpy(chunk), 16000).item() for chunk in chunks]
    assert min(expected) < 0.1 and max(expected) > 0.9
    chances = [float(line.split()[-1]) for line in printed.splitlines()]
    np.testing.assert_allclose(chances, expected, atol=5e-5)


def test_silero_vad_finds_what_it_finds_in_torch(corpus, tmp_path):
    model, recording, script = corpus / SILERO, _recording(tmp_path), EXAMPLES / "silero_vad.py"
    printed = run_without_torch(AS_MAIN, script, model, recording).stdout

    class InTorch:
        def reset_states(self):
            self.module = torch_load(model.read_bytes())

        def __call__(self, chunk, rate):
            return self.module(torch.from_numpy(chunk), rate)

    example = runpy.run_path(str(script))
    expected = list(example["find_speech"](InTorch(), *example["read_wav"](recording)))
    assert expected
    assert printed == "".join(f"speech from {a:.2f} s to {b:.2f} s\n" for a, b in expected)


def test_missing_operator():
    command = [sys.executable, EXAMPLES / "missing_operator.py"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines == ["missing: ['example::soft_clip']", "missing: []", "[0.   0.46 1.  ]"]


def test_scoring_on_ray_actors_that_have_no_torch(tmp_path):
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.Linear(8, 2)
    model, rows = torch.nn.Sequential(*layers), torch.randn(600, 4)
    (tmp_path / "model.pt").write_bytes(archive_of(model))
    np.save(tmp_path / "rows.npy", rows.numpy())
    (tmp_path / "torch.py").write_text("raise ImportError('there is no torch here')")
    (tmp_path / "main.py").write_text(
        "import os, runpy, sys\n"
        "os.environ['PYTHONPATH'] = os.path.dirname(__file__)\n"
        f"{START_RAY}runpy.run_path(sys.argv.pop(1), run_name='__main__')\n"
    )
    files = [tmp_path / name for name in ("model.pt", "rows.npy", "scores.npy")]
    run_with_ray(tmp_path / "main.py", EXAMPLES / "score_on_ray.py", *files)
    np.testing.assert_allclose(np.load(files[2]), model.eval()(rows).detach(), atol=1e-5)
