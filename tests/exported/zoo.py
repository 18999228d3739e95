"""Small models, exported once for all tests. Each case makes its model and a call for a size."""

import io
import warnings
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import hints_wrapper, scan
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.out_dtype import out_dtype
from torch.export import Dim
from torch.utils import _pytree

CASES = {}
BATCH = {0: Dim.DYNAMIC}
Pair = namedtuple("Pair", "left right")
_pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


@dataclass
class Scores:
    logits: torch.Tensor
    best: torch.Tensor


torch.export.register_dataclass(Scores, serialized_type_name="tests.Scores")


class Net(nn.Module):
    """Calls `function` with itself and one tensor. Plain tensors among `parts` are buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def case(*rest, sizes=(BATCH,), parts=dict, training=False):
    """Register a function of a module and one tensor, whose shape is a batch size and `rest`."""

    def register(function):
        CASES[function.__name__] = (
            lambda: Net(function, **parts()).train(training),
            lambda size: ((torch.randn(size if sizes else 3, *rest),), {}),
            sizes,
        )

    return register


def linear():
    return {"fc": nn.Linear(4, 4)}


def convolutional():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    return {
        "body": nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), norm, nn.ReLU(True), nn.MaxPool2d(2)),
        "tail": nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU(4), nn.InstanceNorm2d(4)),
    }


@case(2, 8, 8, parts=convolutional)
def vision(self, x):
    x = self.tail(self.body(x))
    large = [F.interpolate(x, scale_factor=2.0, mode=it) for it in ("nearest", "bicubic")]
    return large, F.adaptive_avg_pool2d(x, 1).flatten(1), F.pad(x, (1, 1, 1, 1), "reflect")


@case(2, 8, 8, parts=convolutional, training=True)
def training_batch_norm(self, x):
    return self.body(x)


@case(5, 8, parts=lambda: {"layer": nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)})
def transformer(self, x):
    heads = x.view(-1, 5, 4, 2).transpose(1, 2)
    shared = F.scaled_dot_product_attention(
        heads, heads[:, :2], heads[:, :2], is_causal=True, enable_gqa=True
    )
    return self.layer(x), F.rms_norm(shared.transpose(1, 2).reshape(-1, 8), (8,))


@case(2, 4, sizes=None, parts=lambda: {"rnn": nn.LSTM(4, 3, bidirectional=True)})
def recurrent(self, x):
    return self.rnn(x)


@case(4, parts=lambda: {"total": torch.zeros(4), "count": torch.tensor(0)})
def changed_buffers(self, x):
    self.total += x.sum(0)
    self.total[:2].mul_(0.5)
    self.count.add_(1)
    return x + self.total / self.count


@case(4)
def changed_argument(_, x):
    x.view(-1)[::2] += 1
    return x.sum()


def tied_parts():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    second.register_buffer("scale", torch.rand(4), persistent=False)
    second.offset = torch.rand(4)
    return {"first": first, "second": second, "nothing": torch.zeros(0)}


@case(4, parts=tied_parts)
def tied(self, x):
    scaled = self.second(self.first(x)) * self.second.scale + self.second.offset
    return scaled + torch.tensor([1.0, 2, 3, 4]) + self.nothing.sum()


@case(4)
def sizes(_, x):
    n = x.shape[0]
    parts = x[: n - 1].sum(), torch.arange(n * 2 // 3 + 1), x * (n / 2), x + torch.sym_max(n, 4)
    return (
        *parts,
        n % 3,
        n**2,
        x.new_ones(n, 2).tril(),
        x * n**0.5,
        torch.sym_ite((n > 3) & (n < 5), n + 1, n),
        n << 1,
        torch.sym_int(n * 0.7),
        None,
        7,
        "text",
    )


@case(4)
def numbers(_, x):
    whole = (x * 9).to(torch.int8)
    clipped = x.masked_fill(x < 0, float("-inf")).clamp(max=1), torch.where(x > 0, x, 0.5)
    return 1 - x, 2 / x, 2**x, whole + 1, whole // 2, whole * 0.5, x.half() * 3, x * 1j, *clipped


@case(4)
def data_sizes(_, x):
    kept = x[x > 0]
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return kept * 2, torch.nonzero(x < 0), torch.ones(count), x * x.max().item()


@case(4, parts=linear)
def cond(self, x):
    def inner(x):
        return torch.cond(x.shape[0] > 3, torch.sin, torch.cos, (self.fc(x),))

    return torch.cond(x.sum() > 0, inner, lambda x: -x, (x,))


@case(4, parts=linear)
def while_loop(self, x):
    return torch.while_loop(
        lambda at, x: at < 3, lambda at, x: (at + 1, self.fc(x).tanh()), (torch.tensor(0), x)
    )


@case(4, parts=linear)
def mapped(self, x):
    return map_rows(lambda row, bias: (row.sin() + bias, row.sum()), x, self.fc.bias)


@case(4, parts=linear)
def scanned(self, x):
    def step(state, row):
        state = self.fc(state + row).tanh()
        return state, state * 2

    return scan(step, torch.zeros(4), x, reverse=True)


@case(4, sizes=None)
def associative(_, x):
    # The function of this name keeps the operator for CUDA.
    return torch.ops.higher_order.associative_scan(lambda a, b: [a + b], [x], ())[0]


@case(4)
def wrapped(_, x):
    whole = (x * 30).to(torch.int8)
    product = out_dtype(torch.ops.aten.mm.default, torch.int32, whole, whole.T)
    return product, hints_wrapper(lambda x: x + 1, (x,), {}, hints={"any": True})


@case(4)
def vectorized(_, x):
    inner = torch.vmap(lambda left, right: (left * right, left + right), (None, 0))
    return torch.vmap(inner, (0, None))(x, x + 1)


@case(4, parts=linear)
def autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        low = self.fc(x)
        product = torch.einsum("bi,ji->bj", low, self.fc.weight)
        with torch.autocast("cpu", enabled=False):
            full = self.fc(x)
        loss = F.mse_loss(low, full)
    with torch.no_grad():
        return low + 1, product, full, loss, self.fc(x)


@case(16, parts=lambda: {"mix": nn.Bilinear(16, 16, 2)})
def spectral(self, x):
    spectrum = torch.fft.rfft(x, norm="ortho")
    back = torch.fft.irfft(spectrum), torch.fft.ifft(torch.fft.fft(x)).real
    return spectrum.abs(), *back, self.mix(x, x), F.logsigmoid(x), x.split([6, 10], 1)


@case(3, sizes=None)
def algebra(_, x):
    square = x @ x.T + torch.eye(3)
    solved = torch.linalg.solve(square, x), torch.linalg.cholesky(square), torch.linalg.inv(square)
    return *solved, square.det(), *square.slogdet(), torch.linalg.eigvalsh(square), F.pdist(x)


@case(4, parts=linear)
def quantized(self, x):
    import torch.ao.quantization.fx._decomposed

    ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
    scale, zero = ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
    steps = ops.quantize_per_tensor.tensor(x, scale, zero, *limits)
    scales = torch.full((4,), 0.01)
    weight = ops.quantize_per_channel(self.fc.weight, scales, torch.zeros(4).long(), 0, *limits)
    weight = ops.dequantize_per_channel(weight, scales, None, 0, *limits)
    return steps, F.linear(ops.dequantize_per_tensor(steps, 0.1, 3, *limits), weight)


class Nested(nn.Module):
    def forward(self, inputs, pair, mode, *, scale, flag=False, absent=None):
        logits = (inputs["x"] + inputs["rest"][0]) * pair.left * scale - pair.right
        logits = logits.relu() if flag and mode == "relu" else logits
        return OrderedDict(scores=Scores(logits, logits.argmax()), pair=Pair(logits, [logits + 1]))


def nested_call(_size):
    inputs = {"x": torch.randn(3), "rest": [torch.randn(3)]}
    pair = Pair(torch.randn(3), torch.randn(1))
    return (inputs, pair, "relu"), {"flag": True, "scale": 2.5, "absent": None}


CASES["nested"] = Nested, nested_call, None


def saved(program, **options):
    buffer = io.BytesIO()
    torch.export.save(program, buffer, **options)
    return buffer.getvalue()


@cache
def program_of(name):
    make, call, sizes = CASES[name]
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.export.export(make(), *call(3), dynamic_shapes=sizes)


@cache
def archive_of(name, decomposed=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return saved(program_of(name).run_decompositions() if decomposed else program_of(name))


def eager(name):
    """Return a new model with the weights that the case was exported with."""
    torch.manual_seed(0)
    return CASES[name][0]()
