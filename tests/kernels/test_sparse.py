"""Sparse tensors in calls and in scripted graph networks, beside torch."""

import io

import numpy as np
import pytest

import ivalue
from ivalue.tensors.bridge import to_numpy, to_torch
from ivalue.tensors.tensor_record import UNDEFINED, MetaTensor
from ivalue.tensors.torch_records import as_record

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

aten = ivalue.ops.aten
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def ours(value):
    if not isinstance(value, torch.Tensor):
        return value
    record = as_record(value)
    return record.with_parts(list(map(to_numpy, record.parts))) if record else to_numpy(value)


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor):
        found = to_torch(found) if type(found) is np.ndarray else found.to_torch()
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    else:
        assert found == expected


def check(name, *args, **kwargs):
    expected = getattr(torch.ops.aten, name)(*args, **kwargs)
    assert_same(getattr(aten, name)(*map(ours, args), **kwargs), expected)


def scattered(rows, columns, count, *dense):
    torch.manual_seed(0)
    indices = torch.stack([torch.randint(rows, (count,)), torch.randint(columns, (count,))])
    return torch.sparse_coo_tensor(indices, torch.randn(count, *dense), (rows, columns, *dense))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rows", "count", "width"), [(5, 0, 3), (5, 30, 3), (300, 9000, 40)])
def test_products(layout, rows, count, width):
    matrix = scattered(rows, 70, count).to_sparse(layout=layout)
    dense, addend = torch.randn(70, width), torch.randn(rows, width)
    expected = matrix.to_dense() @ dense
    for name in ("mm", "matmul", "_sparse_mm"):
        assert_same(getattr(aten, name)(ours(matrix), ours(dense)), expected)
    assert_same(aten.mm(ours(dense.T), aten.t(ours(matrix))), expected.T)
    assert_same(aten.mv(ours(matrix), ours(dense[:, 0])), expected[:, 0])
    assert_same(aten.addmm(*map(ours, (addend, matrix, dense)), beta=2), 2 * addend + expected)


@pytest.mark.parametrize("count", [0, 30])
def test_softmax_of_the_stored_elements(count):
    for dense in ((), (2,)):
        for dim in (0, 1):
            check("_sparse_softmax", scattered(5, 7, count, *dense), dim)


def test_rows_from_their_bounds_and_a_tensor_without_entries():
    matrix = scattered(5, 7, 9).to_sparse_csr()
    parts = matrix.crow_indices(), matrix.col_indices()
    check("_convert_indices_from_csr_to_coo", *parts)
    check("_convert_indices_from_csr_to_coo", *parts, out_int32=True, transpose=True)
    found = aten.sparse_coo_tensor([2, 3], dtype=np.int64)
    assert_same(found, torch.sparse_coo_tensor(size=(2, 3), dtype=torch.int64))


@pytest.mark.parametrize("count", [0, 1, 30])
@pytest.mark.parametrize("dense", [(), (2,)])
def test_entries(count, dense):
    x = scattered(4, 5, count, *dense)
    for name in ("coalesce", "is_coalesced", "_indices", "_values", "_nnz", "clone", "detach"):
        check(name, x)
    for name in ("sparse_dim", "dense_dim", "_sparse_sum", "to_dense"):
        check(name, x)
    check("indices", x.coalesce()), check("values", x.coalesce()), check("transpose", x, 0, 1)
    check("to_sparse", x.to_dense()), check("to_sparse", x.to_dense(), 1)
    check("to", x, torch.float64), check("sparse_coo_tensor", x._indices(), x._values())
    for dims in ([0], [1], [0, 1], [-1]):
        found = aten.to_dense(aten._sparse_sum(ours(x), dims))
        assert_same(found, x.to_dense().sum(dims))


@pytest.mark.parametrize("source", [torch.strided, *LAYOUTS])
def test_changes_of_layout(source):
    x = scattered(4, 5, 9).to_dense()
    x = x if source == torch.strided else x.to_sparse(layout=source)
    check("to_sparse_csr", x), check("to_sparse_csc", x)
    assert_same(aten.coalesce(aten.to_sparse(ours(x))), x.to_sparse().coalesce())


def test_indices_outside_the_shape_are_refused():
    for wrong in (-1, 2):
        x = aten.sparse_coo_tensor(np.array([[0], [wrong]]), np.ones(1), [2, 2])
        with pytest.raises(ivalue.Error, match="outside its size"):
            aten.mm(x, np.eye(2))


class GraphConvolution(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)
        self.register_buffer("adjacency", scattered(6, 6, 20).coalesce())

    def forward(self, x, edges):
        weights = torch.ones(edges.size(1))
        given = torch.sparse_coo_tensor(edges, weights, [6, 6]).coalesce()
        x = torch.mm(self.adjacency.to(x.device), self.linear(x)).relu()
        x = torch.sparse.mm(given.t(), x) + self.adjacency @ x
        return x / (torch._sparse_sum(given, [1]).to_dense()[:, None] + 1)


@pytest.mark.parametrize("export", [lambda model, inputs: torch.jit.script(model), torch.jit.trace])
def test_a_graph_network(export):
    model, archive = GraphConvolution().requires_grad_(False), io.BytesIO()
    torch.jit.save(export(model, (torch.randn(6, 3), torch.randint(6, (2, 9)))), archive)
    loaded = ivalue.load(archive.getvalue())
    for _ in range(4):  # later calls run specialised code
        inputs = torch.randn(6, 3), torch.randint(6, (2, 9))
        assert_same(loaded(*map(ours, inputs)), model(*inputs))


@pytest.mark.parametrize("name", ["exp", "sum", "atleast_1d", "_cast_Float", "glu", "argmax"])
def test_dense_kernels_refuse_records(name):
    meta = MetaTensor(ivalue.DType.float32, (2,), (1,))
    for record in (ours(scattered(2, 2, 2)), meta, UNDEFINED):
        with pytest.raises(ivalue.MissingOperatorError, match="expected a dense tensor"):
            getattr(aten, name)(record)
