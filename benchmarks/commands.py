"""The commands, each beside what one would run without it. `saving` has `convert` and `diff`."""

import json
import shutil
import sys
from importlib.util import find_spec

import numpy as np
import torch

from benchmarks.harness import Row, compare, new_process, peak_bytes
from benchmarks.loading import ONE_CALL_A_ROUND, layers, small_tensors

COMMAND = "from ivalue.cli import main; raise SystemExit(main())"
INSPECT = "import sys, ivalue; ivalue.inspect(sys.argv[1], stats=len(sys.argv) > 2)"
LIST = """import sys, torch
for name, tensor in torch.load(sys.argv[1], mmap=True).items():
    print(name, tensor.dtype, tensor.shape{})
"""
FIGURES = ", tensor.min(), tensor.max(), tensor.mean(), tensor.isnan().sum()"
TEST_ZIP = "import sys, zipfile; assert zipfile.ZipFile(sys.argv[1]).testzip() is None"
SCAN = "import sys, torch; torch.serialization.get_unsafe_globals_in_checkpoint(sys.argv[1])\n"


CASES = {
    "1 GB": (lambda: layers(20, 1024), ("inspect --stats", "verify")),
    "5,000 tensors": (small_tensors, ("inspect", "verify")),
    "one small tensor": (lambda: {"bias": torch.ones(4)}, ("inspect",)),
}
PEERS = {
    "inspect": ("a torch script", LIST.format("")),
    "inspect --stats": ("a torch script", LIST.format(FIGURES)),
    "verify": ("torch's scan for globals and zipfile's CRC test", SCAN + TEST_ZIP),
}
FOLDERS = {
    "state dicts of 1.6 MB": (64, 12, False),
    "whole models of 1.6 MB": (64, 12, True),
    "state dicts of 8 MB": (256, 4, False),
}
FLAGGING = "from ivalue.cli import main; assert main() == 3"
PICKLESCAN = "from picklescan.cli import main; main()"
READ_ALL = """import pathlib, sys
buffer = bytearray(1 << 18)
for path in pathlib.Path(sys.argv[2]).iterdir():
    with open(path, "rb", 0) as file:
        while file.readinto(buffer):
            pass
"""
GRAPH = "import sys, torch; print(torch.jit.load(sys.argv[1]).inlined_graph)"
CALL = """import sys, numpy, torch
with torch.inference_mode():
    print(torch.jit.load(sys.argv[1])(torch.from_numpy(numpy.load(sys.argv[2]))))
"""


def row(command, label, peer, code, *paths):
    ours, theirs = new_process(COMMAND, *command.split(), *paths), new_process(code, *paths)
    return compare(f"{command}, {label}", ours, peer, theirs, 2, rounds=3, **ONE_CALL_A_ROUND)


def peak_memory(scratch):
    """Of a sparse file, which takes no room on the disk."""
    path, size = scratch / "large.safetensors", 2 * 10**9
    entry = {"dtype": "F32", "shape": [size // 4]}
    table = {f"w{n}": entry | {"data_offsets": [n * size, (n + 1) * size]} for n in range(5)}
    header = json.dumps(table).encode().ljust(1016)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 5 * size)
    for command in "inspect", "inspect --stats":
        peak = peak_bytes(INSPECT, path, *command.split()[1:])
        yield Row(f"peak memory of {command}, 10 GB", peak, "the bound", 200e6, 1, "B")
    peak = peak_bytes("import ivalue, sys; assert ivalue.verify(sys.argv[1])", path)
    yield Row("peak memory of verify, 10 GB", peak, "the bound", 200e6, 1, "B")
    path.unlink()


def scanning_rows(folder):
    """picklescan is faster than modelscan and hayward. It reads no tensor data, so no CRC."""
    folder.mkdir()
    for label, (width, depth, is_whole) in FOLDERS.items():
        block = torch.nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        model = torch.nn.TransformerEncoder(block, depth)
        for epoch in range(200):
            value = {"epoch": epoch, "model": model if is_whole else model.state_dict()}
            torch.save(value, folder / f"{epoch}.pt")
        ours = new_process(COMMAND, "verify", "--allow", "torch.nn", folder)
        peers = [("picklescan", PICKLESCAN, 2)] * bool(find_spec("picklescan"))
        for peer, code, target in [*peers, ("only reading the files", READ_ALL, None)]:
            theirs = new_process(code, "--path", folder)
            case = f"verify, 200 {label}"
            yield compare(case, ours, peer, theirs, target, rounds=2, **ONE_CALL_A_ROUND)
            if is_whole and target:
                flagging, case = new_process(FLAGGING, "verify", folder), f"{case}, flagged"
                yield compare(case, flagging, peer, theirs, target, rounds=2, **ONE_CALL_A_ROUND)
    shutil.rmtree(folder)


def run(scratch):
    if sys.platform == "linux":
        yield from peak_memory(scratch)
    yield from scanning_rows(scratch / "uploads")
    path, given = scratch / "model.pt", scratch / "x.npy"
    for label, (make, commands) in CASES.items():
        torch.save(make(), path)
        for command in commands:
            yield row(command, label, *PEERS[command], path)
    block = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    np.save(given, np.ones((1, 32, 256), np.float32))
    for label, model in {
        "one layer": torch.nn.Linear(256, 8),
        "a transformer of 6 blocks": torch.nn.TransformerEncoder(block, 6),
    }.items():
        torch.jit.script(model.eval()).save(path)
        yield row("graph --inline", label, "a torch script", GRAPH, path)
        yield row("run", label, "a torch script", CALL, path, given)
