"""Put hostile input through every function and command: `python -m tests.safety.gauntlet [WORD]`.

Prints a line of JSON for each case. Each gets a process of its own. With `--torch`, files and
messages are read as torch tensors.
"""

import contextlib
import gc
import json
import os
import resource
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import ivalue
from ivalue import ir
from tests.safety.hostile import FILES, SMALL, checkpoint, forward_of, listed
from tests.safety.hostile_input import GRAPHS, MESSAGES, SCHEMAS, TYPES
from tests.safety.odd_values import odd_file
from tests.safety.printing import command
from tests.safety.watching import CPU_SECONDS, Watch, in_child

ODD_FILES = {
    str(seed): partial(odd_file, seed)
    for seed in range(int(os.environ.get("IVALUE_ODD_FILES", "40")))
}
COMMANDS = [
    "inspect in",
    "inspect in --stats",
    "inspect in --json",
    "verify in --safe-mode",
    "verify in --json",
    "diff in in",
    "diff in in --tensors --json",
    "convert in out.pt --left-out-json",
    "convert in out.safetensors --dtype float16",
    "convert in out.bin --max-shard-size 100MB",
    "graph in --inline",
    "graph in --dot",
    "graph in --code",
    "run in 3",
    "run in.echo in.pt",
    "run in.echo in.pt -o out.npy",
    "run in.echo in.pt -o out.result.pt",
]
ECHO = forward_of("x: Any) -> Any", "return x")
ENDLESS = b"def m59("  # marks the doubled calls: a model that is called may loop as it likes


def _use(watch, value, twin):
    flat = watch("state_dict", ivalue.state_dict, value)
    plain = watch("to_plain", ivalue.to_plain, value)
    watch("diff", ivalue.diff, value, twin)
    watch("diff plain", ivalue.diff, value, plain)
    watch("save", ivalue.save, value, "out.saved", keep_foreign=True)
    watch("save libtorch", ivalue.save, plain, "out.libtorch.saved", format="libtorch")
    watch("save safetensors", ivalue.save, flat, "out.flat.saved", format="safetensors")
    if frames := watch("encode", ivalue.encode, value):
        watch("decode again", ivalue.decode, frames)


def _read_each(path):
    with ivalue.open(path) as checkpoint:
        for ref in islice(checkpoint.values(), 100):
            ref.read()


def _file(watch, data):
    for name, content in {"in": data, "in.pt": data, "in.echo": ECHO}.items():
        Path(name).write_bytes(content)
    lines = COMMANDS
    if (value := watch("load", ivalue.load, "in")) is None:
        lines = {
            tuple(line.split()[:2]): line for line in lines
        }.values()  # the options change little
    else:
        watch("open", _read_each, "in")
        watch("load cast", ivalue.load, "in", dtype="float16")
        watch("load typed", ivalue.load, "in", typed=True)
        _use(watch, value, watch("mmap", ivalue.load, "in", mmap=True))
    for line in lines:
        if line.startswith(("graph", "run in ")) and b"constants.pkl" not in data:
            continue
        if line != "run in 3" or ENDLESS not in data:
            watch(line, command, *line.split())


def _message(watch, frames):
    twin = watch("decode writable", ivalue.decode, frames, writable=True)
    _use(watch, watch("decode", ivalue.decode, frames), twin)


def _file_on_torch(watch, data):
    value, twin = (watch("load", ivalue.load, data, tensors="torch") for _ in range(2))
    _use(watch, value, twin)


def _message_on_torch(watch, frames):
    value, twin = (watch("decode", ivalue.decode, frames, tensors="torch") for _ in range(2))
    _use(watch, value, twin)


def _agree(left, right):
    assert (found := ivalue.diff(left, right)) == [], str(found[0])


def _read_back(read, written):
    try:
        read(written)
    except ivalue.Error as error:
        raise AssertionError(f"what was written cannot be read: {error}") from error


def _is_clean(path):
    status, printed = command("verify", path, "--safe-mode")
    assert status == 0 and "refuses" not in printed, printed


def _odd_file(watch, data):
    """These files are sound, so what comes of them must be too."""
    _file(watch, data)
    value, twin = (watch("load", ivalue.load, data) for _ in range(2))
    watch("agree", _agree, value, twin)
    if message := watch("dumps", ivalue.dumps, value):
        watch("loads", _read_back, ivalue.loads, message)
    for path in Path().glob("out.*"):
        if path.suffix in (".saved", ".pt", ".safetensors"):
            watch(f"load {path}", _read_back, ivalue.load, path)
    for path in filter(os.path.exists, ("out.pt", "out.safetensors")):
        watch(f"verify {path}", _is_clean, path)


def _text(parse, watch, text):
    watch("print", str, watch("parse", parse, text))


def _graph(watch, text):
    if (graph := watch("parse", ir.parse, text)) is not None:
        for job in str, ir.to_dot, ir.compile, ir.fold_constants, ir.remove_dead_code:
            watch(job.__name__, job, graph)


def _cases(*sorts):
    return {
        f"{sort}: {case}": (handle, make)
        for sort, handle, makers in sorts
        for case, make in makers.items()
    }


CASES = _cases(
    ("file", _file, FILES),
    ("odd file", _odd_file, ODD_FILES),
    ("message", _message, MESSAGES),
    ("type", partial(_text, ivalue.parse_type), TYPES),
    ("schema", partial(_text, ivalue.parse_schema), SCHEMAS),
    ("graph", _graph, GRAPHS),
)
TORCH_CASES = _cases(
    ("file", _file_on_torch, FILES),
    ("odd file", _file_on_torch, ODD_FILES),
    ("message", _message_on_torch, MESSAGES),
)


def _watched(handle, make):
    most = CPU_SECONDS * 5  # a timer cannot interrupt a loop in C
    resource.setrlimit(resource.RLIMIT_CPU, (most, most))
    made = make()
    handle(watch := Watch(), made)
    if strays := [name for name in os.listdir() if not name.startswith(("in", "out"))]:
        watch.faults["files"] = f"left behind {strays}"
    return {"faults": watch.faults, "seconds": watch.seconds}


@contextlib.contextmanager
def _in_empty_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def _import_everything(on_torch):
    """Use each function once, so that no child spends its time on imports."""

    def unwatched(label, job, *arguments, **options):
        with contextlib.suppress(ivalue.Error):
            return job(*arguments, **options)

    for data in checkpoint(listed(SMALL)), forward_of("x: int) -> int", "return torch.add(x, x)"):
        with _in_empty_folder():
            _file(unwatched, data)
            if on_torch:
                _file_on_torch(unwatched, data)
    import ml_dtypes  # noqa: F401

    gc.freeze()


def main(words):
    on_torch, words = "--torch" in words, [word for word in words if word != "--torch"]
    _import_everything(on_torch)
    for case, (handle, make) in (TORCH_CASES if on_torch else CASES).items():
        if not words or any(word in case for word in words):
            with _in_empty_folder():
                try:
                    report = in_child(_watched, handle, make)
                except ChildProcessError as error:
                    report = {"faults": {"crash": str(error)}, "seconds": {}}
            print(json.dumps({"case": case, **report}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
