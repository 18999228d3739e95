"""`ivalue inspect` and `ivalue verify`, each beside what one would run without them."""

import torch

from benchmarks.harness import compare, new_process
from benchmarks.loading import ONE_CALL_A_ROUND, layers, small_tensors

COMMAND = "from ivalue.cli import main; raise SystemExit(main())"
LIST = """import sys, torch
for name, tensor in torch.load(sys.argv[1], mmap=True).items():
    print(name, tensor.dtype, tensor.shape{})
"""
FIGURES = ", tensor.min(), tensor.max(), tensor.mean(), tensor.isnan().sum()"
TEST_ZIP = "import sys, zipfile; assert zipfile.ZipFile(sys.argv[1]).testzip() is None"
SCAN = "import sys, torch; torch.serialization.get_unsafe_globals_in_checkpoint(sys.argv[1])\n"


CASES = {
    "1 GB": (lambda: layers(20, 1024), ("inspect --stats", "verify")),
    "5,000 tensors": (small_tensors, ("inspect",)),
}
PEERS = {
    "inspect": ("a torch script", LIST.format("")),
    "inspect --stats": ("a torch script", LIST.format(FIGURES)),
    "verify": ("torch's scan for globals and zipfile's CRC test", SCAN + TEST_ZIP),
}


def run(scratch):
    path = scratch / "model.pt"
    for label, (make, commands) in CASES.items():
        torch.save(make(), path)
        for command in commands:
            peer, code = PEERS[command]
            ours, theirs = new_process(COMMAND, *command.split(), path), new_process(code, path)
            yield compare(
                f"{command}, {label}", ours, peer, theirs, 2, rounds=3, **ONE_CALL_A_ROUND
            )
