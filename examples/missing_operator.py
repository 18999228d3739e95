"""Supply, in Python, an operator that a model's author had in an extension of torch."""

import tempfile
from pathlib import Path

import numpy as np

import ivalue


def save_model(path):
    """Stand in for the author. Nothing else here needs torch."""
    import torch

    library = torch.library.Library("example", "DEF")
    library.define("soft_clip(Tensor x, float limit) -> Tensor")

    class Limiter(torch.nn.Module):
        def forward(self, x):
            return torch.ops.example.soft_clip(2 * x, 1.0)

    torch.jit.save(torch.jit.script(Limiter()), path)
    return library


with tempfile.TemporaryDirectory() as folder:
    extension = save_model(path := Path(folder, "limiter.pt"))
    model = ivalue.load(path)
print("missing:", model.missing())


@ivalue.operator("example::soft_clip")
def soft_clip(x: ivalue.Tensor, limit: float) -> ivalue.Tensor:
    return limit * np.tanh(x / limit)


print("missing:", model.missing())
print(model(np.array([0, 0.25, 5], "float32")).round(2))
