"""Overloads that op_db never reaches: some have no entry, and some only scripted code calls."""

import io

import numpy as np
import pytest

import ivalue

torch = pytest.importorskip("torch")
from tests.kernels.mirror import mirrored, refusable  # noqa: E402


@pytest.mark.parametrize("name", ["hann", "hamming", "bartlett", "blackman", "kaiser"])
def test_windows(name):
    window = getattr(torch, f"{name}_window")
    parameters = {"hamming": [(0.6,), (0.6, 0.3)], "kaiser": [(3.0,), (40.0,)]}.get(name, [])
    with mirrored():
        for length in (-1, 0, 1, 2, 7, 400):
            for arguments in ((), (True,), (False,), *[(False, *each) for each in parameters]):
                refusable(window, length, *arguments)
        window(8, dtype=torch.float64), refusable(window, 8, dtype=torch.int64)


def test_rare_overloads():
    aten, x, counts = torch.ops.aten, torch.arange(6.0).reshape(2, 3), torch.tensor([2, 0, 0, 3])
    with mirrored():
        torch.vander(counts, 3), torch.vander(x[0], increasing=True), aten._dim_arange(x, 1)
        torch.range(1, 4), torch.range(0, 1, 0.25), torch.arange(5, 0, -2), torch.arange(0.5, 3)
        counts << 2, counts >> counts, torch.bitwise_left_shift(1, counts), counts & 2, ~counts
        aten._cast_Long(x), aten._reshape_from_tensor(x, torch.tensor([3, 2])), x.to_dense()
        aten._shape_as_tensor(x), aten._is_all_true(x > 1), aten._reshape_alias(x, [6], [1])
        torch.repeat_interleave(counts), torch.remainder(7, counts + 1), torch.isin(2, counts)
        torch.unique_consecutive(counts, True, True), x.clone().fill_diagonal_(9)
        torch.searchsorted(x[0], 1.5), torch.bucketize(1, counts.sort()[0]), x.T.clone().t_()
        aten._reshape_copy(x.T, [6])
        for steps in 1, 3:
            torch.logspace(1.5, 2.7, steps, dtype=torch.int64)
        torch.special.zeta(2, x + 1), torch.xlogy(2, x), torch.linspace(x[0, 1], 5, 3)


def test_the_incomplete_gamma_function_of_a_large_shape():
    shape = torch.tensor([3, 9e5, 2e6, 1e8, 1e12, 1e20], dtype=torch.float64)[:, None]
    x = (shape + shape.sqrt() * torch.tensor([-1e9, -3, -0.5, 0, 1, 4, 1e9])).clamp(min=0)
    for name in ("igamma", "igammac"):
        found = ivalue.call(f"aten::{name}", shape.numpy(), x.numpy())
        np.testing.assert_allclose(found, getattr(torch, name)(shape, x), atol=1e-6)


def queries_and_conversions(x: torch.Tensor, n: int):
    flags = [x.is_cuda, x.is_sparse, x.is_nested, x.is_quantized, x.requires_grad, x.is_meta]
    flags += [x.is_floating_point(), x.is_contiguous(), x.dtype == torch.float32]
    flags += [torch.is_autocast_enabled(), x.layout == torch.strided, x.device.type == "cpu"]
    sizes = [len(x), x.numel(), x.ndim, int(x[0, 1]), x.get_device()]
    sizes += list(x.shape) + list(x.stride())
    made = [torch.tensor(n), torch.tensor([[0.5], [n + 0.5]]), torch.tensor([True])]
    made += [torch.as_tensor(x, dtype=torch.int32), torch.as_tensor([n]), x.data, x.cpu()]
    made += [x.to(x.device), x.to(torch.float64), x.to(made[0]), x.to("cpu", torch.int8)]
    y = x.clone()
    y[0], y[:, 1], y[y > 4] = 7, x[:, 2], 0.5
    y[[1], [0]] += x[1, 1]
    made += [y, x[[1, 0]], x * x[0, 2].item()]
    return flags, sizes, float(x.sum()), bool(x[0, 0]), made


def test_what_scripted_code_asks_of_a_tensor():
    scripted, archive = torch.jit.script(queries_and_conversions), io.BytesIO()
    torch.jit.save(scripted, archive)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    expected, model = scripted(torch.from_numpy(x), 3), ivalue.load(archive.getvalue())
    for _ in range(4):  # later calls run specialised code
        assert ivalue.diff(model(x, 3), expected) == []


@pytest.mark.parametrize("how", ["sum", "mean", "prod", "max", "min"])
def test_segments_that_may_be_empty(how):
    x, lengths = torch.randn(6, 2), torch.tensor([2, 0, 3, 1])
    with mirrored():
        for initial in (None, 2):
            torch.segment_reduce(x, how, lengths=lengths, initial=initial)
            torch.segment_reduce(x[:, 0], how, offsets=torch.tensor([1, 1, 4]), initial=initial)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_numbers_beyond_a_narrow_float(dtype):
    x = torch.tensor([0, 0.1, -3, 100], dtype=dtype)
    with mirrored():
        for number in (-1e9, 70000, 1e-8, torch.finfo(torch.float32).min):
            torch.where(x > 0, x, number), torch.scalar_tensor(number, dtype=dtype)
            x * number, torch.mul(number, x), torch.div(number, x), number**x, x + number


def initialised(x: torch.Tensor):
    filled, cleared, drawn = x.clone(), x.clone(), x.clone()
    torch.nn.init.constant_(filled, 2.0)
    torch.nn.init.zeros_(cleared)
    torch.nn.init.uniform_(drawn, 3.0, 4.0)
    rows = torch.nn.functional.embedding(torch.tensor([1]), x.clone(), max_norm=1.0)
    empty = torch.tensor(torch.jit.annotate(list[int], []))
    return filled, cleared, drawn.floor(), rows.round(decimals=3), torch._add_relu(x, -2), empty


def resized_as_it_lies(x: torch.Tensor):
    return x.t().clone().resize_(6), x.view(1, 2, 3).transpose(0, 1).repeat(1, 2, 1).resize_(12)


def viewed_after_a_sum(x: torch.Tensor):
    return (x.t() + x.view(3, 2)).t().view(-1)  # torch lays the sum out like its first term


@pytest.mark.parametrize("function", [initialised, resized_as_it_lies, viewed_after_a_sum])
def test_scripted_functions(function):
    archive, x = io.BytesIO(), np.arange(6, dtype=np.float32).reshape(2, 3)
    scripted = torch.jit.script(function)
    torch.jit.save(scripted, archive)
    model = ivalue.load(archive.getvalue())
    for _ in range(4):
        assert ivalue.diff(model(x), scripted(torch.from_numpy(x))) == []
