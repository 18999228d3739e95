"""The rows that lead the benchmark page and the README, under the names that users know."""

import re
from typing import NamedTuple


class Headline(NamedTuple):
    """`case` is a pattern for the name of a row of `suite`. The first row that matches is taken."""

    job: str
    peer: str
    suite: str
    case: str


HEADLINES = [
    Headline(
        "Start Python and load a 10 MB checkpoint",
        "`torch.load`",
        "loading",
        r"new process to a loaded 10 MB checkpoint",
    ),
    Headline("Load 5,000 small tensors", "`torch.load`", "loading", r"5,000 small tensors"),
    Headline(
        "Load 1 GB and check its checksums",
        "`torch.load`, unchecked",
        "loading",
        r"1 GB, owned and CRC-checked.*",
    ),
    Headline(
        "Read one tensor of a 125 MB `.pt` at a URL",
        "`torch.load` of all of it",
        "urls",
        r"one tensor of 125 MB .*",
    ),
    Headline(
        "Merge ZeRO-3 ranks, 100 million parameters",
        "`zero_to_fp32.py`",
        "ranks",
        r"ZeRO-3, 100 million parameters",
    ),
    Headline(
        "Convert 1 GB to safetensors",
        "a torch script",
        "saving",
        r"convert 1 GB to safetensors, new process",
    ),
    Headline(
        "Verify 200 checkpoints of 1.6 MB",
        "picklescan",
        "commands",
        r"verify, 200 state dicts of 1.6 MB",
    ),
    Headline("Save 5,000 small arrays", "`torch.save`", "saving", r"save 5,000 small arrays"),
    Headline(
        "Call a small TorchScript model (Silero VAD)",
        "torch's JIT",
        "script",
        r"Silero VAD, one chunk on NumPy",
    ),
    Headline(
        "Start Python and call a small `.pt2` model",
        "`torch.export.load`",
        "exported",
        r"New process to a first result",
    ),
    Headline(
        "Export resnet18 to ONNX", "`torch.onnx.export`", "exporting", r"resnet18 \(224 x 224\)"
    ),
    Headline(
        "Call small models on ONNX Runtime (geometric mean)",
        "torch's JIT",
        "engine",
        r"Geometric mean of \d+ small models, 1 thread",
    ),
    Headline(
        "Encode and decode 1,000 small torch tensors",
        "pickle",
        "wire",
        r"Encode and decode 1,000 small tensors \(torch\)",
    ),
    Headline(
        "Call resnet18 on NumPy, with two threads",
        "torch's JIT",
        "models",
        r"resnet18 \(224 x 224\), batch 1, 2 threads",
    ),
]


def headline_rows(results):
    """Return the row of each headline that has been measured."""
    found = {}
    for headline in HEADLINES:
        for row in results[headline.suite]:
            if re.fullmatch(headline.case, row.case):
                found.setdefault(headline, row)
    return found
