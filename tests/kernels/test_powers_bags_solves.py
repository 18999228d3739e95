"""The routes that powers, running sums, bags and solves take for speed give torch's values."""

import numpy as np
import pytest

import ivalue

torch = pytest.importorskip("torch")


def check(name, *arguments, first_only=False, **options):
    arrays = [each.numpy() if torch.is_tensor(each) else each for each in arguments]
    ours = getattr(ivalue.ops.aten, name)(*arrays, **options)
    theirs = getattr(torch.ops.aten, name)(*arguments, **options)
    if torch.is_tensor(theirs):
        ours, theirs = [ours], [theirs]
    for found, expected in list(zip(ours, theirs, strict=True))[: 1 if first_only else None]:
        torch.testing.assert_close(torch.tensor(found), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int8, torch.int64])
def test_whole_powers(dtype):
    x = torch.tensor([-100, -7.3, -1, -0.0, 0, 0.7, 1, 3, 127]).to(dtype)
    for exponent in range(-9 * dtype.is_floating_point, 10):
        check("pow", x, exponent)
        check("pow", x[1], exponent)
        check("pow", x, float(exponent))
        in_place = x.numpy().copy()
        ivalue.ops.aten.pow_(in_place, exponent)
        np.testing.assert_array_equal(in_place, ivalue.ops.aten.pow(x.numpy(), exponent))


def test_a_large_power_may_overwrite_its_base():
    x = torch.randn(3, 1_500_000)
    for exponent in 3, -5:
        check("pow", x, exponent)
        in_place = x.numpy().copy()
        ivalue.ops.aten.pow_(in_place, exponent)
        torch.testing.assert_close(torch.from_numpy(in_place), x**exponent)


@pytest.mark.parametrize("shape", [(70_001,), (3, 100, 500), (300, 32)])
def test_running_sums_in_blocks(shape):
    x = torch.randn(shape)
    for special in 1e20, torch.inf, torch.nan:
        check("cumsum", x, -1)
        x.view(-1)[5000] = special
    check("cumsum", x, -1)


@pytest.mark.parametrize("mode", [0, 1])
def test_bags_that_are_gathered_in_pieces(mode):
    torch.manual_seed(0)
    table, indices = torch.randn(50, 512, dtype=torch.float64), torch.randint(50, (3000,))
    weights = None if mode else torch.rand(3000, dtype=torch.float64)
    uneven = torch.cat([torch.tensor([0]), torch.randint(3001, (400,)).sort().values])
    short = torch.arange(0, 3000, 3) + torch.randint(4, (1000,)) * (torch.arange(1000) > 0)
    for offsets in uneven, short, torch.arange(0, 3000, 6), torch.tensor([0]):
        for padding in None, 7:
            options = False, mode, False, weights, False, padding
            check("embedding_bag", table, indices, offsets, *options, first_only=True)


@pytest.mark.parametrize("width", [1, 5, 700])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bags_of_every_mode_and_size(width, dtype):
    table, indices = torch.randn(9, width), torch.randint(8, (24,), dtype=dtype)
    table[8] = torch.nan  # no bag holds this row
    table[0] = torch.inf
    for offsets in [0, 6, 12, 18], [0, 0, 5, 5, 6, 24], [0, 4, 8, 12, 16], [0], range(24):
        for mode in range(3):
            for is_closed in False, True:
                bounds = torch.tensor([*offsets, *[24] * is_closed], dtype=dtype)
                options = False, mode, False, None, is_closed
                check("embedding_bag", table, indices, bounds, *options, first_only=True)


def test_bags_return_none_of_the_arrays_that_they_cache():
    arguments = np.ones((3, 2), np.float32), np.zeros(6, np.int64), np.array([0, 3])
    for result in ivalue.ops.aten.embedding_bag(*arguments):
        result[...] = 99
    sums, owners, sizes, _ = ivalue.ops.aten.embedding_bag(*arguments)
    assert sums.tolist() == [[3, 3], [3, 3]]
    assert (owners.tolist(), sizes.tolist()) == ([0, 0, 0, 1, 1, 1], [3, 3])


@pytest.mark.parametrize("offsets", [[1, 3], [0, 4, 2], [0, 7], [0, -1], [0.0, 3.0]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(ivalue.OperatorError, match="expected offsets"):
        ivalue.ops.aten.embedding_bag(np.ones((3, 2)), np.zeros(6, np.int64), np.array(offsets))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("shape", [(70, 70), (5, 80), (80, 33), (2, 3, 40, 45), (0, 4, 4), (3, 0)])
def test_lu_in_panels_has_torchs_pivots(shape, dtype):
    check("linalg_lu_factor_ex", torch.randn(shape, dtype=dtype))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("adjoint", [False, True])
def test_lu_solve_broadcasts(left, adjoint):
    for lu_batch, b_batch in ((), ()), ((), (2,)), ((2,), ()), ((3, 1), (2,)):
        factors = torch.linalg.lu_factor(torch.randn(*lu_batch, 4, 4, dtype=torch.complex128))
        b = torch.randn(*b_batch, *((4, 3) if left else (3, 4)), dtype=torch.complex128)
        check("linalg_lu_solve", *factors, b, left=left, adjoint=adjoint)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("unit", [False, True])
def test_a_solve_reads_only_its_triangle(upper, unit):
    torch.manual_seed(0)
    for size in 1, 5, 130:
        a = torch.randn(2, size, size, dtype=torch.float64) / size + torch.eye(size)
        unread = torch.ones(size, size, dtype=torch.bool).tril(0 if unit else -1)
        a[:, unread if upper else unread.T] = torch.nan
        b = torch.randn(size, 3, dtype=torch.float64)
        check("linalg_solve_triangular", a, b, upper=upper, unitriangular=unit)


def test_a_singular_matrix_has_its_status():
    a = torch.tensor([[[1.0, 2], [3, 4]], [[1, 2], [2, 4]], [[0, 0], [0, 0]]])
    check("linalg_lu_factor_ex", a)
    solution, status = ivalue.ops.aten.linalg_solve_ex(a.numpy(), np.ones((2, 1), np.float32))
    assert status.tolist() == [0, 2, 1]
    np.testing.assert_allclose(solution[0], [[-1], [1]], rtol=1e-5)
