"""Inputs large enough to take other paths than op_db's samples do."""

import numpy as np
import pytest

import ivalue
from ivalue.tensors.bridge import to_numpy

torch = pytest.importorskip("torch")
from tests.kernels.mirror import mirrored  # noqa: E402

aten = ivalue.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32])
def test_sorting_keeps_ties_in_order_and_nan_last(dtype):
    values = torch.tensor([-torch.inf, -2, -0.0, 0, 1, torch.inf, torch.nan, -torch.nan])
    x = values[torch.randint(8, (3, 700))].to(dtype)
    for dim in (0, 1):
        for descending in (False, True):
            expected = x.sort(stable=True, dim=dim, descending=descending).indices
            found = aten.argsort(to_numpy(x), dim, descending)
            assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("largest", [True, False])
def test_topk_finds_the_positions_that_torch_finds(largest):
    x = torch.randperm(6000).float().reshape(2, 1000, 3)
    x[0, 5, 0] = torch.nan
    for count in (1, 7, 600):
        found = aten.topk(x.numpy(), count, 1, largest)[1]
        assert found.tolist() == x.topk(count, 1, largest).indices.tolist()


def test_reductions_over_each_choice_of_dimensions():
    x = torch.randn(6, 40, 3, 70)
    with mirrored(checks_layout=True):
        for y in (x, x.half(), x.permute(1, 3, 0, 2)):
            for dims in ([-1], [2, 3], [1], [0], [0, 2, 3], [1, 2], [0, 1], [0, 1, 2, 3]):
                y.sum(dims), y.mean(dims, True), y.var(dims), y.amax(dims), y.logsumexp(dims)
            for dim in range(4):
                y.max(dim), y.argmin(dim, True), y.cumsum(dim)


def test_long_sums_keep_their_precision_along_any_dimension():
    x = np.full((1_000_000, 2), 0.1, np.float32)
    for sums in (aten.sum(x, [0]), aten.sum(x.T, [1]), aten.sum(x) / 2, aten.cumsum(x, 0)[-1]):
        np.testing.assert_allclose(sums, 100_000, rtol=1e-6)


def test_selection_by_large_masks_and_indices():
    x, rows = torch.randn(50, 30, 40), torch.randint(50, (200,))
    mask, places = x > 0, torch.randint(30, (50, 20, 40))
    x[0, 0, :3] = torch.tensor([torch.inf, torch.nan, -0.0])
    with mirrored(checks_layout=True):
        x.masked_fill(mask, -torch.inf), x.masked_fill(mask[0], 2), x.clone().masked_fill_(mask, 0)
        torch.where(mask, x, 0.5), torch.where(mask[0], x[:1], x), x[mask], x[rows], x.clamp(-1, 1)
        x.gather(1, places), x.scatter_add(1, places, x), x.index_add(0, rows, x[rows])
        x.clamp(min=0), x.clamp(max=0), x.clamp(1, -1), x.clamp(torch.nan, 1)


@pytest.mark.parametrize("shape", [(3, 20_000), (300, 256), (300, 250), (900, 70)])
def test_transposed_copies(shape):
    x = torch.randn(shape).T
    with mirrored(checks_layout=True):
        x.contiguous(), x.reshape(-1), x.flatten()


def test_long_vectors_of_special_values():
    x = torch.tensor([-2, -1, -1e-9, 0, 1e-9, 1e-3, 7, 1e30, torch.inf, torch.nan]).repeat(100)
    expected = torch.log1p(x).numpy()
    np.testing.assert_allclose(aten.log1p(x.numpy()), expected, rtol=1e-6)
    with mirrored():
        x.erf(), x.sigmoid(), x.reshape(-1, 2).amax(-1), x.nonzero()
