"""Inputs large enough to take other paths than op_db's samples do."""

import numpy as np
import pytest

import ivalue
from ivalue.tensors.bridge import to_numpy

torch = pytest.importorskip("torch")
from tests.kernels.mirror import mirrored  # noqa: E402

aten = ivalue.ops.aten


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
@pytest.mark.parametrize("special", [0.5, torch.nan, -torch.inf])
def test_topk_finds_the_positions_that_torch_finds(largest, special):
    x = torch.randperm(18_000).float().reshape(2, 1000, 9)
    x[0, 5, 0] = special
    for count in (1, 7, 600):
        found = aten.topk(x.numpy(), count, 1, largest)[1]
        assert found.tolist() == x.topk(count, 1, largest).indices.tolist()


def test_positions_among_ties_are_distinct_and_hold_the_values():
    x = np.full((200, 100), -np.inf, np.float32)
    x[:, 3], x[:, 70] = 1, 2
    for values, positions in (
        *(aten.topk(x, 5), aten.topk(x[:2], 5), aten.sort(x)),
        *(aten.kthvalue(x, 99, 1, True), aten.mode(x, 1, True)),
    ):
        assert (np.take_along_axis(x[: len(values)], positions, 1) == values).all()
        assert len(set(positions[0])) == positions.shape[1]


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("groups", [3, 200])
def test_indices_expanded_over_whole_rows(dtype, groups):
    x, source = (torch.randn(2, count, 4, 10).mul(3).to(dtype) for count in (groups, 400))
    picks = torch.randint(groups, (2, 400))
    places = picks[..., None, None].expand_as(source)
    distinct = torch.randperm(groups)[None, :, None, None].expand_as(x)
    with mirrored(checks_layout=True):
        for y in (x, x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)):
            y.gather(1, places), y.gather(1, places[:, :2]), y.gather(1, places[..., :3])
            y.scatter(1, distinct, source), y.clone().scatter_add_(1, places, source)
            y.index_add(1, picks[0], source), y[0].index_add(0, picks[0].int(), source[0])
            for how in ("sum", "mean", "amax", "amin"):
                y.scatter_reduce(1, places, source, how, include_self=False)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("wrong", [-1, 50])
def test_one_wrong_index_among_many_is_named(dtype, wrong):
    index = np.array([*range(50), wrong], dtype)
    with pytest.raises(IndexError, match=f"index {wrong} is outside"):
        aten.gather(np.zeros(50), 0, index)


def test_tabulated_functions_are_as_exact_as_float32():
    tiny = torch.logspace(-30, 0, 500)
    x = torch.cat([torch.linspace(0, 9, 100_001), tiny, torch.tensor([12, 1e9, 3e38, torch.nan])])
    x = torch.stack([x, -x]).T
    exact = x.double()
    np.testing.assert_allclose(aten.erf(x.numpy()), exact.erf(), rtol=3e-7)
    np.testing.assert_allclose(aten.erfc(x.numpy()), exact.erfc(), rtol=6e-6, atol=1e-40)
    gelu = exact * (exact * -(0.5**0.5)).erfc() / 2
    np.testing.assert_allclose(aten.gelu(x.numpy()), gelu, rtol=3e-7, atol=1.5e-7)
    assert np.nanmax(abs(aten.erf(x.numpy()))) == 1
    assert np.signbit(aten.erf(np.full(100, -0.0, np.float32))).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_activations_and_remainders_of_many_elements(dtype):
    edges = torch.tensor([-torch.inf, -200, -30, -3, -0.0, 0, 3, 19, 21, 200, torch.inf, torch.nan])
    x = torch.cat([edges, torch.randn(69_988) * 4]).to(dtype).reshape(70, 1000)
    layers, weights = torch.nn.functional, torch.rand(70, 1000, dtype=dtype)
    with mirrored():
        for y in (x, x.T):
            layers.softplus(y), layers.softplus(y, 2, 5), layers.logsigmoid(y), y.erfc()
            layers.hardsigmoid(y), layers.hardshrink(y), layers.threshold(y, 1, 7), y.nan_to_num()
            y % 2, y % -1.5, y.clone().remainder_(y[-1:])
        x[1:].lerp(x[-1], weights[1:]), x[1:].lerp(x[-1], 0.25), x[1:].lerp(x[-1], 0.75)


def test_tables_are_exact_at_zero_and_keep_the_sign_of_a_tail():
    zeros, tail = np.zeros(200, np.float32), np.linspace(-7, -5, 20_001, dtype=np.float32)
    assert (aten.erfc(zeros) == 1).all() and (aten.special_ndtr(zeros) == 0.5).all()
    assert (aten.gelu(tail) <= 0).all()


@pytest.mark.parametrize("name", ["erfinv", "expm1", "tan"])
def test_formulas_for_float32_keep_their_relative_precision(name):
    near_one = 1 - torch.arange(2000) * 2.0**-24
    poles = torch.arange(2000) * (torch.pi / 2)
    edges = torch.tensor([0, 88.7, 89, torch.inf, torch.nan])
    x = torch.cat([torch.linspace(0, 1, 50_001), torch.logspace(-37, 38, 9000), near_one, poles])
    x = torch.cat([x, edges, -x, -edges])
    for part in x, x[::2], x[::999], x[77], x[:0], x[::99].double(), x[77].double():
        got, exact = getattr(aten, name)(part.numpy()), getattr(part.double(), name)()
        expected = exact.to(part.dtype).numpy()
        np.testing.assert_allclose(got, expected, rtol=5e-7, strict=True)
        assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(3, 100), (2, 768), (2, 40_000), (5000, 4)])
def test_equal_elements_have_no_spread(shape, dtype):
    x = np.full(shape, 100.1, dtype)
    assert not any(aten.std(x, dims).any() for dims in ([0], [1], [0, 1]))
    assert not aten.layer_norm(x, shape[1:]).any() and not aten.group_norm(x, 1).any()


@pytest.mark.parametrize(("scale", "shift"), [(1e20, 0), (1e-25, 0), (1, 1e5)])
def test_deviations_of_elements_far_from_one(scale, shift):
    x = torch.rand(20, 1000) * scale + shift
    np.testing.assert_allclose(aten.std(x.numpy(), [1]), x.double().std(1), rtol=2e-7)


def test_rows_far_from_zero_are_normalised_exactly():
    x = torch.randn(20, 1000) + 1e4
    exact = torch.nn.functional.layer_norm(x.double(), [1000])
    np.testing.assert_allclose(aten.layer_norm(x.numpy(), [1000]), exact, atol=2e-6)


@pytest.mark.parametrize("scale", [1, 2**40])
def test_many_integers_are_sorted_and_counted(scale):
    x = torch.randint(-50, 50, (3, 700)) * scale
    for descending in (False, True):
        expected = x.sort(stable=True, descending=descending).indices
        assert aten.argsort(x.numpy(), -1, descending).tolist() == expected.tolist()
    with mirrored():
        x.unique(), x.unique(True, True, True), x.unique_consecutive(True, True)
        x.topk(1), x.topk(1, 0, False), x.median(1)


def test_many_short_rows():
    x = torch.randn(2, 5000, 4)
    x[0, 7, 1] = torch.nan
    with mirrored(checks_layout=True):
        x.amax(-1), x.amin(2, True), x.sum(1), x.mean([0, 1], True), x.std(1), (x > 0).sum(1)
        x.transpose(0, 1).contiguous(), x.bfloat16().transpose(0, 1).contiguous()
        x[:1].expand(3, -1, -1).contiguous(), x[..., :1].contiguous()


def test_many_slices_are_accumulated():
    x, values = torch.randn(9, 20, 40), torch.randn(1000, 40)
    rows, columns = torch.randint(-9, 9, (1000,)), torch.randint(20, (1000,))
    with mirrored():
        x.index_put((rows, columns), values, True), x[:, 0].index_put((rows,), values, True)
        x.transpose(0, 1).clone().index_put_((columns, rows[0]), values, True)
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        aten.index_put(x.numpy(), [rows.numpy(), columns.numpy() + 1], values.numpy(), True)


def test_erf_in_double_has_every_digit():
    tiny = torch.logspace(-300, 0, 500, dtype=torch.float64)
    edges = torch.tensor([0, torch.inf, torch.nan])
    x = torch.cat([torch.linspace(0, 7, 40_001, dtype=torch.float64), tiny, edges])
    x = torch.stack([x, -x]).T
    np.testing.assert_allclose(aten.erf(x.numpy()), x.erf(), rtol=1e-15)
