"""Export Silero VAD to ONNX without torch, then stream a recording through plain onnxruntime.

    python examples/silero_to_onnx.py silero_vad.jit recording.wav vad.onnx

The recording must be 16-bit mono PCM at 16 kHz. It prints the chance of speech in each chunk.
It needs the extra onnx, and the package safetensors.
"""

import sys
import wave
from pathlib import Path

import numpy as np
import onnxruntime
from safetensors.numpy import load_file

RATE, SAMPLES_IN_A_CHUNK = 16000, 512


def export(archive, output):
    import ivalue  # only this step needs it

    chunk = np.random.default_rng(0).normal(0, 0.1, (1, SAMPLES_IN_A_CHUNK)).astype("float32")
    print(ivalue.export(ivalue.load(archive), output, [(chunk, RATE)]), file=sys.stderr)


def stream(path, chunks):
    """Yield the model's result for each chunk. Each call gives the state for the next."""
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path)
    state = load_file(path.with_suffix(".state.safetensors"))
    wanted = ["output", *(f"next_{name}" for name in state)]
    for chunk in chunks:
        chance, *values = session.run(wanted, {"x": chunk, **state})
        state = dict(zip(state, values, strict=True))
        yield chance.item()


def read_chunks(path):
    with wave.open(path) as file:
        if file.getparams()[:3] != (1, 2, RATE):
            sys.exit("expected 16-bit mono PCM at 16 kHz")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    return np.pad(samples, (0, -len(samples) % SAMPLES_IN_A_CHUNK)).reshape(
        -1, 1, SAMPLES_IN_A_CHUNK
    )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    archive, recording, output = sys.argv[1:]
    export(archive, output)
    for number, chance in enumerate(stream(Path(output), read_chunks(recording))):
        print(f"{number * SAMPLES_IN_A_CHUNK / RATE:.3f} s  {chance:.5f}")
