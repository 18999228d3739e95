"""Loading, beside torch's default `torch.load` and the safetensors library."""

import gc
import gzip
import io
import json
import random
import warnings
import zipfile
from functools import partial

import safetensors.numpy
import safetensors.torch
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import ivalue
from benchmarks.harness import Row, compare, new_process, peak_bytes

OURS = "import sys, ivalue; value = ivalue.load(sys.argv[1])"
THEIRS = "import sys, torch; value = torch.load(sys.argv[1])"
TIMED = "import sys, time, {0}; load = {0}.load; start = time.perf_counter()\n" + (
    "value = load(sys.argv[1]); print(time.perf_counter() - start)"
)

ONE_CALL_A_ROUND = {"before": gc.collect}  # these calls are long enough to time alone


def layers(count, width):
    """Return weights in the proportions of a transformer: 48 `width**2` bytes a layer."""
    shapes = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    weights = {}
    for layer in range(count):
        for name, (rows, columns) in shapes.items():
            weights[f"layers.{layer}.{name}.weight"] = torch.rand(rows * width, columns * width)
            weights[f"layers.{layer}.{name}.bias"] = torch.rand(rows * width)
    return weights


def small_tensors(count=5000):
    return {f"block.{n}.weight": torch.rand(4 + n % 5, 8) for n in range(count)}


def mixed_tensors(count=4000):
    chance = random.Random(0)
    shapes = ([chance.randint(1, 12) for _ in range(chance.randint(1, 3))] for _ in range(count))
    return {f"block.{n}.weight": torch.rand(shape) for n, shape in enumerate(shapes)}


def plain_values():
    chance = random.Random(0)
    return {
        "losses": [chance.random() for _ in range(400_000)],
        "ids": [chance.randrange(100_000) for _ in range(300_000)],
        "vocabulary": {f"token{n}": n for n in range(150_000)},
    }


def beside_torch(case, path, target=None, load=ivalue.load, **options):
    return compare(
        case,
        lambda: load(path, **options),
        "torch.load",
        lambda: torch.load(path, mmap=options.get("mmap")),
        target,
        rounds=7 if target else 3,
        **ONE_CALL_A_ROUND,
    )


def small_rows(path):
    torch.save(layers(4, 228), path)
    ours, theirs = new_process(OURS, path), new_process(THEIRS, path)
    case = "new process to a loaded 10 MB checkpoint"
    yield compare(case, ours, "torch", theirs, 10, rounds=3, **ONE_CALL_A_ROUND)
    torch.save(mixed_tensors(), path)
    yield beside_torch("4,000 small tensors of mixed shapes", path, 8)
    weights = small_tensors()
    torch.save(weights, path)
    yield beside_torch("5,000 small tensors", path, 6)
    yield beside_torch("5,000 small tensors, as torch tensors", path, tensors="torch")
    yield beside_torch("5,000 small tensors, `torch_load`", path, load=ivalue.torch_load)
    yield beside_torch("5,000 small tensors, typed=True", path, typed=True)
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    yield beside_torch("5,000 small tensors, legacy format", path)
    safetensors.torch.save_file(weights, path)
    yield beside_safetensors("5,000 small tensors, safetensors", path)
    torch.save(torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(500))), path)
    ours, theirs = lambda: ivalue.load(path), lambda: torch.load(path, weights_only=False)
    case, peer = "a pickled model of 500 layers", "torch.load, weights_only=False"
    yield compare(case, ours, peer, theirs, rounds=5, **ONE_CALL_A_ROUND)
    torch.save(plain_values(), path)
    yield beside_torch("a million numbers and strings", path, 2)


def tiny_rows(path):
    torch.save(weights := small_tensors(1), path)
    data = path.read_bytes()
    for kind, source in ("a path", lambda: path), ("a stream", lambda: io.BytesIO(data)):
        yield compare(
            f"one small tensor, from {kind}",
            lambda source=source: ivalue.load(source()),
            "torch.load",
            lambda source=source: torch.load(source()),
            budget=0.1,
        )
    torch.save(torch.rand(3, 224, 224), path)
    ours, theirs = lambda: ivalue.load(path), lambda: torch.load(path)
    yield compare("one image of 600 kB, CRC-checked", ours, "torch.load", theirs, budget=0.1)
    safetensors.torch.save_file(weights, path)
    ours, theirs = lambda: ivalue.load(path), lambda: safetensors.numpy.load_file(path)
    yield compare("one small tensor, safetensors", ours, "safetensors", theirs, budget=0.1)


def sharded_rows(folder):
    folder.mkdir()
    weights, index = small_tensors(1000), folder / "model.safetensors.index.json"
    homes = {name: f"{at // 100}.safetensors" for at, name in enumerate(weights)}
    index.write_text(json.dumps({"weight_map": homes}))
    for shard in set(homes.values()):
        held = {name: weights[name] for name in homes if homes[name] == shard}
        safetensors.torch.save_file(held, folder / shard)

    def each_shard():
        shards = set(json.loads(index.read_text())["weight_map"].values())
        return [safetensors.torch.load_file(folder / shard) for shard in shards]

    yield compare(
        "1,000 small torch tensors in 10 shards",
        lambda: ivalue.load(index, tensors="torch"),
        "safetensors",
        each_shard,
    )
    with warnings.catch_warnings(action="ignore"):  # that there is only one process
        checkpoint.save(weights, checkpoint_id=folder)
        row = compare(
            "1,000 small tensors, distributed checkpoint",
            lambda: ivalue.load(folder),
            "torch",
            lambda: _load_state_dict_from_keys(checkpoint_id=folder),
            rounds=3,
            **ONE_CALL_A_ROUND,
        )
    yield row


def archive_rows(folder):
    folder.mkdir()
    torch.save(layers(2, 1024), path := folder / "model.pt")
    with zipfile.ZipFile(folder / "model.zip", "w") as archive:
        archive.write(path, path.name)
    (folder / "model.pt.gz").write_bytes(gzip.compress(path.read_bytes(), 1))

    def unzipped():
        with zipfile.ZipFile(folder / "model.zip") as archive:
            return torch.load(io.BytesIO(archive.read(path.name)))

    def gunzipped():
        return torch.load(io.BytesIO(gzip.decompress((folder / "model.pt.gz").read_bytes())))

    for name, theirs in ("model.zip", unzipped), ("model.pt.gz", gunzipped):
        ours = partial(ivalue.load, folder / name)
        case, peer = f"100 MB in {name}", "unpack and torch.load"
        yield compare(case, ours, peer, theirs, rounds=3, **ONE_CALL_A_ROUND)

    def cast_afterwards():
        return {name: tensor.bfloat16() for name, tensor in torch.load(path).items()}

    ours, case = partial(ivalue.load, path, dtype="bfloat16"), "100 MB, cast to bfloat16"
    yield compare(case, ours, "torch.load and cast", cast_afterwards, rounds=3, **ONE_CALL_A_ROUND)

    def one_tensor():
        with ivalue.open(path) as opened:
            return opened["layers.1.out.weight"].read()

    yield compare(
        "open, and read one tensor of 4 MB",
        one_tensor,
        "torch.load(mmap=True) and clone",
        lambda: torch.load(path, mmap=True)["layers.1.out.weight"].clone(),
    )


def beside_safetensors(case, path):
    ours, theirs = lambda: ivalue.load(path), lambda: safetensors.numpy.load_file(path)
    return compare(case, ours, "safetensors", theirs, rounds=5, **ONE_CALL_A_ROUND)


def large_rows(path):
    weights = layers(20, 1024)
    torch.save(weights, path)
    runs = [new_process(TIMED.format(module), path) for module in ("ivalue", "torch")]
    samples = [[float(run()) for run in runs] for _ in range(5)]
    ours, theirs = (sorted(column)[2] for column in zip(*samples, strict=True))
    yield Row(
        "1 GB, owned and CRC-checked: the call in a new process", ours, "torch.load", theirs, 1.3
    )
    floor = peak_bytes("import ivalue; ivalue.load") + path.stat().st_size
    peak = peak_bytes(OURS, path)
    yield Row("1 GB, peak memory", peak, "the file and the interpreter", floor, 1 / 1.1, "B")
    yield beside_torch("1 GB, mmap=True", path, 5, mmap=True)
    safetensors.torch.save_file(weights, path)
    yield beside_safetensors("1 GB, safetensors", path)


def run(scratch):
    yield from small_rows(scratch / "small")
    yield from tiny_rows(scratch / "tiny")
    yield from sharded_rows(scratch / "sharded")
    yield from archive_rows(scratch / "archives")
    yield from large_rows(scratch / "large")
