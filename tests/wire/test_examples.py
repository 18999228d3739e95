"""Each example runs as a user would run it, with the real transport, on loopback."""

import pathlib
import subprocess
import sys

from tests.ray_cluster import run_with_ray

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def output_of(name):
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_zeromq():
    assert output_of("wire_zeromq.py") == "means {'images': 1.0, 'first row': 1.0}\n"


def test_multiprocessing():
    printed = output_of("wire_multiprocessing.py")
    assert printed == "{'pixels': tensor([-2., -1.,  3.]), 'size': (1, 3)}\n"


def test_distributed():
    assert "rank 1 agrees: True\n" in output_of("wire_distributed.py")


def test_worker():
    matrix, product, refusal = output_of("wire_worker.py").splitlines()
    assert matrix == "[[11.0, 12.0], [3.0, 4.0]]"
    assert product == "[[265.0, 81.0], [81.0, 25.0]]"
    assert refusal.startswith("refused: expected Tensor, got str")


def test_ray():
    printed = run_with_ray(EXAMPLES / "wire_ray.py")
    assert "the array views the store: True\n" in printed
    assert "task: [100000., 100000.]\n" in printed
    assert "bytes of one row: 4000\n" in printed
    assert "actor: History [(1000,)]\n" in printed
