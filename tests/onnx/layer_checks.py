"""Export a torch module, and compare the file with torch."""

import io
import warnings

import onnx
import torch
from torch.utils._pytree import tree_map_only

import ivalue
from tests.onnx.exporting import assert_file_gives


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def as_arrays(value):
    return tree_map_only(torch.Tensor, lambda it: it.detach().numpy(), value)


def exported(model, calls, folder, tolerance=1e-4, *, is_scripted=False):
    """Return the path of the file. The export is not shown the last of the calls."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = model.eval()
        script = torch.jit.script(model) if is_scripted else torch.jit.trace(model, calls[0])
        torch.jit.save(script, archive := io.BytesIO())
        results = as_arrays([model(*call) for call in calls])
    calls, path = as_arrays(calls), folder / f"{len(list(folder.iterdir()))}.onnx"
    ivalue.export(ivalue.load(archive.getvalue()), path, calls[:-1])
    assert_file_gives(path, calls, results, tolerance)
    return path


def operators_of(path):
    return [node.op_type for node in onnx.load(path).graph.node]
