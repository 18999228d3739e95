"""URLs and streams, beside `torch.load` on a file of fsspec. The server is on loopback."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import fsspec
import safetensors.torch
import torch

import ivalue
from benchmarks.harness import Row, peak_bytes, seconds
from benchmarks.loading import ONE_CALL_A_ROUND, layers
from tests.storage.server import Server

LATENCY, RATE = 0.02, 50e6
ONE_TENSOR = """import io, sys, ivalue
class Stream(io.FileIO): pass  # of a class that nothing is known about
with ivalue.open(Stream(sys.argv[1])) as checkpoint: checkpoint["layers.20.qkv.weight"].read()"""


@contextmanager
def served(path):
    """Serve from another process, so that the server does not share the interpreter's lock."""
    command = [sys.executable, "-m", "tests.storage.server", path, str(LATENCY), str(RATE)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"{server.stdout.readline().decode().strip()}/{path.name}"


def torch_load(url):
    with fsspec.open(url) as file:
        return torch.load(file)


def one_tensor(url):
    with ivalue.open(url) as checkpoint:
        return checkpoint["layers.5.up.weight"].read()


def traffic_rows(kind, path, weights):
    headers = path.stat().st_size - sum(tensor.nbytes for tensor in weights.values())
    with Server({"file": path.read_bytes()}) as server, ivalue.open(f"{server.url}/file") as opened:
        ref = opened["layers.5.up.weight"]
        steps = [
            ("list", lambda: list(opened), "its headers and 128 kB", headers + 128e3),
            ("one tensor of", ref.read, "its bytes and 64 kB", ref.nbytes + 64e3),
            ("8 rows from", lambda: ref[8:16], "their bytes and 64 kB", 8 * 512 * 4 + 64e3),
        ]
        for job, step, bound, allowed in steps:
            step()
            requests, sent = server.traffic()
            case = f"{job} a remote {kind}, in {requests} request{'s' * (requests != 1)}"
            yield Row(case, sent, bound, allowed, 1, "B")


def run(scratch):
    path, weights = scratch / "weights", layers(10, 512)
    safetensors.torch.save_file(weights, path)
    yield from traffic_rows("safetensors file", path, weights)
    torch.save(weights, path)
    yield from traffic_rows("`.pt`", path, weights)
    with served(path) as url:
        case, peer = "125 MB at 20 ms and 50 MB/s a connection", "torch.load(fsspec.open(url))"
        ours, theirs = partial(ivalue.load, url), partial(torch_load, url)
        one = partial(one_tensor, url)
        our_time, one_time, their_time = seconds(ours, one, theirs, rounds=3, **ONE_CALL_A_ROUND)
        yield Row(case, our_time, peer, their_time, 5)
        yield Row(f"one tensor of {case}", one_time, peer, their_time)
        floor = peak_bytes("import sys, ivalue; ivalue.open(sys.argv[1]).close()", url)
        peak = peak_bytes("import sys, ivalue; value = ivalue.load(sys.argv[1])", url) - floor
        case = "125 MB from a URL, peak memory beyond that of a listing"
        yield Row(case, peak, "the file", path.stat().st_size, 1 / 1.1, "B")
    with torch.serialization.skip_data():  # leaves holes, so that the disk is spared
        torch.save({f"layers.{n}.qkv.weight": torch.empty(3072, 1024) for n in range(160)}, path)
    case = "one tensor of 2 GB from a stream, peak memory"
    yield Row(case, peak_bytes(ONE_TENSOR, path), "the bound", 100e6, 1, "B")
