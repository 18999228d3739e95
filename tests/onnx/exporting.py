"""Export a model, and run the file in plain onnxruntime as a user would."""

import numpy as np
import onnxruntime
from safetensors.numpy import load_file
from torch.utils._pytree import tree_leaves

from ivalue.backends.onnx.sessions import session_options
from tests.models.comparing import assert_close


def tensors_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [it for item in value for it in tensors_in(item)]
    return [it for it in tree_leaves(value) if isinstance(it, np.ndarray)]


def as_pairs(array):
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


class PlainRun:
    """Knows only the documented layout of the files."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path, session_options(1))
        state = path.with_suffix(".state.safetensors")
        self.state = load_file(state) if state.exists() else {}

    def __call__(self, *arguments):
        names = [it.name for it in self.session.get_inputs() if not it.name.startswith("state.")]
        feed = dict(zip(names, map(as_pairs, tensors_in(arguments)), strict=True))
        names = [it.name for it in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, feed | self.state), strict=True))
        self.state = {name: results.pop(f"next_{name}") for name in self.state}
        return tensors_in(list(results.values()))


def assert_file_gives(path, calls, results, tolerance=1e-4):
    run = PlainRun(path)
    for call, result in zip(calls, results, strict=True):
        expected = list(map(as_pairs, tensors_in(result)))
        assert_close(run(*call)[: len(expected)], expected, tolerance)
