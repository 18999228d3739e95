"""The routes that powers, bags and solves take for speed give torch's values."""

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


@pytest.mark.parametrize("mode", [0, 1])
def test_bags_that_are_gathered_in_pieces(mode):
    torch.manual_seed(0)
    table, indices = torch.randn(50, 512, dtype=torch.float64), torch.randint(50, (3000,))
    weights = None if mode else torch.rand(3000, dtype=torch.float64)
    uneven = torch.cat([torch.tensor([0]), torch.randint(3001, (400,)).sort().values])
    for offsets in uneven, torch.arange(0, 3000, 6), torch.tensor([0]):
        for padding in None, 7:
            options = False, mode, False, weights, False, padding
            check("embedding_bag", table, indices, offsets, *options, first_only=True)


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
