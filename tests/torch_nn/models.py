"""Small models with the features that a converted module must keep."""

import io

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ivalue
from tests.exported.zoo import saved
from tests.script.oracle import archive_of

FORMS = ("script", "trace", "pt2")
SIZES = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.act = nn.LayerNorm(8), nn.Linear(8, 24), nn.GELU()

    def forward(self, x):
        batch, length, width = x.shape
        heads = self.qkv(self.norm(x)).view(batch, length, 3, 2, width // 2)
        q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        return self.act(x + self.act(mixed.reshape(batch * length, width)).view(x.shape))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(11, 8), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(8))
        self.shift = torch.rand(8)
        self.blocks[1].norm.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens) * self.scale + self.shift
        x = x + torch.arange(tokens.size(1), device=tokens.device)[:, None]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Stream(nn.Module):
    """Has a buffer that it assigns, a recurrent layer, and methods with other kinds of state."""

    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.rnn, self.drop, self.norm = nn.GRU(2, 2), nn.Dropout(0.5), nn.BatchNorm1d(2)
        self.register_buffer("total", torch.zeros(2))
        self.steps, self.last, self.history, self.type = 0, torch.zeros(2), [], "stream"

    def forward(self, x: Tensor, gain: float = 1.0):
        self.total = self.total + self.drop(self.norm(self.rnn(x)[0])).sum(0).detach()
        return self.total * gain

    @torch.jit.export
    def place(self, dtype: int, device: torch.device):
        self.steps += 1
        return torch.full([1], self.steps, dtype=dtype, device=device), device


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return x * self.steps


class Last(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(2)

    def forward(self, x):
        self.last = self.last + x
        return self.last


class History(nn.Module):
    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, x):
        self.history.append(x)
        return torch.stack(self.history).sum(0)


class InPlace(Last):
    def forward(self, x):
        return self.last.add_(x) * 2


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(2))

    def forward(self, x):
        self.steps.add_(1)
        return x * self.steps


def tokens(*shape):
    return torch.randint(11, shape, generator=torch.Generator().manual_seed(0))


def archive(model, form, example=None, sizes=None):
    if form == "pt2":
        return saved(torch.export.export(model, (example,), dynamic_shapes=sizes))
    return archive_of(model, *[example] * (form == "trace"))


def converted(data, tensors="numpy"):
    return ivalue.to_torch(ivalue.load(io.BytesIO(data), tensors=tensors))
