"""Print where there is speech in a WAV file, with Silero VAD on NumPy alone.

    python examples/silero_vad.py silero_vad.jit recording.wav

The recording must be 16-bit PCM at 8 or 16 kHz.
"""

import sys
import wave

import numpy as np

import ivalue

SAMPLES_IN_A_CHUNK = {8000: 256, 16000: 512}
STARTS_ABOVE, ENDS_BELOW = 0.5, 0.35


def read_wav(path):
    with wave.open(path) as file:
        if file.getsampwidth() != 2 or file.getframerate() not in SAMPLES_IN_A_CHUNK:
            sys.exit("expected 16-bit PCM at 8 or 16 kHz")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        channels = frames.reshape(-1, file.getnchannels()).astype("float32")
        return channels.mean(axis=1) / 32768, file.getframerate()


def find_speech(model, samples, rate):
    """Yield the start and the end of each stretch of speech, in seconds."""
    size, start = SAMPLES_IN_A_CHUNK[rate], None
    chunks = np.pad(samples, (0, -len(samples) % size)).reshape(-1, 1, size)
    model.reset_states()
    for number, chunk in enumerate(chunks):
        probability = model(chunk, rate).item()  # the model remembers the chunks before
        if start is None and probability > STARTS_ABOVE:
            start = number * size / rate
        elif start is not None and probability < ENDS_BELOW:
            yield start, number * size / rate
            start = None
    if start is not None:
        yield start, len(samples) / rate


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    stretches = list(find_speech(ivalue.load(sys.argv[1]), *read_wav(sys.argv[2])))
    print("\n".join(f"speech from {a:.2f} s to {b:.2f} s" for a, b in stretches) or "no speech")
