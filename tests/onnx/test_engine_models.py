"""Whole models and tuned layers on the engine, beside NumPy."""

import os
import pickle
import zlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ivalue
from ivalue.values.tree.copying import deep_copy
from tests.cases import each_case
from tests.models.comparing import archive, as_arrays, assert_close


def is_sampled(path):
    is_all = os.environ.get("IVALUE_ALL_SAMPLES")
    return ".calls" not in path.name and bool(is_all or not zlib.crc32(path.name.encode()) % 6)


def assert_runs_like_numpy(source, calls, tolerance=1e-4, threads=1):
    ours, theirs = ivalue.load(source, engine="onnxruntime", threads=threads), ivalue.load(source)
    for call in calls:
        mine, other = deep_copy(call), deep_copy(call)
        assert_close([ours(*mine), mine], [theirs(*other), other], tolerance)
    return ours


@each_case("models/*.pt", is_sampled)
def test_a_case_model(path):
    assert_runs_like_numpy(path, ivalue.load(path.with_suffix(".calls.pt")), 1e-3)


@each_case("pt2/*.pt2", is_sampled)
def test_an_exported_program(path):
    ours = pickle.loads(pickle.dumps(ivalue.load(path, engine="onnxruntime")))
    for call in ivalue.load(path.with_suffix(".calls.pt"))["calls"]:
        assert_close(ours(*call["args"], **call["kwargs"]), call["result"], 1e-3)
        assert_close(call["args"], call.get("args_after", call["args"]), 1e-3)
    assert ours._code.engine is not None


def test_forces_have_atoms_and_edges_dynamic(cases):
    path = cases / "models/spk_schnet_forces.pt"
    ours = assert_runs_like_numpy(path, ivalue.load(path.with_suffix(".calls.pt")))
    (entry,) = ours._code.linker._entries.values()
    assert [it.is_fixed for it in entry.__self__.variants] == [False]


class Heads(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.query, self.pair, self.out = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 3)
        self.shared = shared

    def forward(self, x):
        q = self.query(x).unflatten(-1, [2 * self.shared, -1]).transpose(1, 2)
        k = self.pair(x)[..., : 16 // self.shared].unflatten(-1, [2, -1]).transpose(1, 2)
        y = functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        mask = x[:, None, :, :1] < x[:, None, None, :, 0]
        y = y + functional.scaled_dot_product_attention(q, q, q, mask)
        return self.out(y.transpose(1, 2).flatten(2)).relu()


class Messages(nn.Module):
    def forward(self, x):
        rows, at = x.flatten(0, 1), (x[..., 0].flatten().abs() * 7).long() % 3
        spread, table = at[:, None].expand_as(rows), torch.zeros(3, 8)
        largest = table.scatter_reduce(0, spread, rows, "amax", include_self=False)
        narrow = table.scatter_add(0, spread[:, :5], rows)
        first = table.scatter_add(0, at[:1, None].expand_as(rows), rows)
        return table.index_add(0, at, rows), largest.gather(0, spread), narrow, first


class Spectra(nn.Module):
    def forward(self, x):
        half = torch.fft.rfft(x, 1045, 1, "ortho")
        whole = torch.fft.ifft(torch.fft.fft(x, 1024) * 1j, 600)
        return half, whole, torch.fft.irfft(half, 1046, 1)


def wide():
    return nn.Sequential(nn.Linear(8, 300), nn.GELU(), nn.Linear(300, 300), nn.ReLU())


def convolutions():
    return nn.Sequential(
        *(nn.Flatten(1), nn.Unflatten(1, (8, -1)), nn.Conv1d(8, 16, 3, padding=2, dilation=2)),
        *(nn.BatchNorm1d(16), nn.PReLU(), nn.Conv1d(16, 16, 2, groups=16), nn.ReLU()),
        *(nn.Conv1d(16, 4, 2, 2), nn.PReLU(4), nn.ELU(0.5)),
    )


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "make", [lambda: Heads(1), lambda: Heads(2), Messages, Spectra, wide, convolutions]
)
def test_tuned_layers(make, threads):
    torch.manual_seed(0)
    calls = [(as_arrays(torch.randn(*it, 8)),) for it in [(2, 5), (3, 7), (1, 4)]]
    assert_runs_like_numpy(archive(make().eval()), calls, threads=threads)


def test_an_empty_batch():
    calls = [(np.ones((n, 4, 8), np.float32),) for n in (2, 3, 0, 1)]
    assert_runs_like_numpy(archive(convolutions().eval()), calls)
