"""Branches, loops, lists and errors stay in the file, and hold for calls that no example made."""

import numpy as np
import onnx
import pytest
import torch
from torch import Tensor, nn

from tests.onnx.exporting import PlainRun


class Branches(nn.Module):
    def forward(self, x: Tensor):
        count = 0
        if x.sum() > 0:
            y, count = x[:2] * 2, 2
            if bool(x.max() > 2):
                return y.flip(0), count / 4
        else:
            y = x.cos()
        return y + count, float(x.mean())


class Collatz(nn.Module):
    def forward(self, x: Tensor):
        n, seen = int(x.abs().sum() * 3) + 1, [0]
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            if n % 5 == 0:
                continue
            seen.append(n)
            if len(seen) > 20:
                break
        return torch.tensor(seen)[1:] + max(seen) + sum(seen[::2])


class Steps(nn.Module):
    def forward(self, x: Tensor):
        rows: list[Tensor] = []
        signs: list[Tensor] = []
        state = torch.zeros_like(x[0])
        for row in x.unbind(0):
            state = (state + row).tanh()
            rows.append(state)
            if state.sum() > 0:
                signs.append(state.argmax())
        signs.insert(0, torch.tensor(7))
        rows.reverse()
        return torch.vstack(rows), torch.stack(signs), rows.pop() + rows[-1]


class Filled(nn.Module):
    def forward(self, x: Tensor):
        table = torch.zeros(x.size(0), x.size(0), dtype=torch.float64)
        for i in range(x.size(0)):
            for j in range(i, -1, -2):
                table[i, j] += (x[i] - x[j]).norm()
        return table


class Pieces(nn.Module):
    def forward(self, x: Tensor):
        parts = [part.sum(0, keepdim=True) for part in x.split(2)]
        return torch.cat(parts + parts[:1]), [it * 2 for it in x.chunk(2, 1)]


class Best(nn.Module):
    def forward(self, x: Tensor):
        best: Tensor | None = None
        for i in range(x.size(0)):
            if best is None:  # noqa: SIM108
                best = x[i]
            else:
                best = torch.maximum(best, x[i])
        assert best is not None
        return best


class Grown(nn.Module):
    def forward(self, x: Tensor):
        ids = x.argmax(1)
        while ids.size(0) < 12 and ids[-1].item() != 5:
            ids = torch.cat([ids, (ids.sum() % 7)[None]])
        return ids, x[x > 0.5].mean(), x[x > 100].sum()


class Spun(nn.Module):
    def forward(self, x: Tensor):
        z = torch.complex(x, x.flip(0))
        for _ in range(x.size(0)):
            z = z * z.conj().exp() / 3 if z.abs().sum() < 9 else z.sqrt() - 1j
        return z, z.angle()


class Squeezed(nn.Module):
    def forward(self, x: Tensor):
        return x.mean(1, keepdim=True).squeeze() * 2


class Sized(nn.Module):
    def forward(self, x: Tensor):
        shape = list(x.shape)
        shape[-1] = 2
        scale = x.size(0) ** -0.5 + round(x.size(0) / 2) + (-x.size(0)) // 3
        values: list[float] = x[:, 0].tolist()
        return x.view(shape + [-1]) * scale, x.new_full([len(values)], min(values))  # noqa: RUF005


class Decodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.score = nn.Embedding(9, 4), nn.GRUCell(4, 4), nn.Linear(4, 9)

    def forward(self, x: Tensor):
        token, tokens = torch.zeros(x.size(0), dtype=torch.long), []
        for _ in range(x.size(0)):
            for _ in range(x.size(0) - 1):
                x = self.cell(self.embed(token), x)
                token = self.score(x).argmax(-1)
                if token[0] != 9:
                    tokens += [token]
        return torch.stack(tokens, 1)


class Ragged(nn.Module):
    def forward(self, x: Tensor):
        lengths: list[int] = ((x[:, 0] > 0).long() + 1).tolist()
        parts = list(x.repeat(2, 1)[: sum(lengths)].split(lengths))
        return nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=-1.0)


class Translates(nn.Module):
    """Its decoder finds out at run time that the mask is causal."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Transformer(4, 2, 1, 1, 8, batch_first=True)

    def forward(self, x: Tensor):
        mask = torch.full([x.size(0), x.size(0)], float("-inf")).triu(1 if x.sum() > 0 else 2)
        return self.layers(x[None], x[None], tgt_mask=mask)


class Framed(nn.Module):
    def forward(self, x: Tensor):
        x = x.t().contiguous().transpose(0, 1)
        return x.as_strided([x.size(0) - 1, 2, 4], [x.stride(0), x.stride(0), x.stride(1)])


MODELS = [
    Decodes,
    Ragged,
    Translates,
    Framed,
    Branches,
    Collatz,
    Steps,
    Filled,
    Pieces,
    Best,
    Grown,
    Spun,
    Squeezed,
    Sized,
]


@pytest.mark.parametrize("model", MODELS)
def test_the_file_follows_the_data(exported, model):
    calls = [(torch.randn(rows, 4) + shift,) for rows in (3, 4, 2, 7) for shift in (1, -1, 0)]
    exported(model(), calls[:4:3], calls)


class Asserts(nn.Module):
    def forward(self, x: Tensor, ids: Tensor):
        if x.size(0) % 2:
            raise ValueError("expected pairs")
        for i in range(x.size(0)):
            if x[i] < 0:
                assert x[i] > -5, f"element {i} is too small"
        return x.index_select(0, ids) + x.size(0) // int(ids.max())


def test_a_call_that_the_model_refuses_fails(exported, path):
    ids = torch.tensor([1, 0])
    exported(Asserts(), [(torch.ones(2), ids), (-torch.ones(4), ids)])
    run, ones = PlainRun(path), np.ones(4, np.float32)
    for x, at, message in [
        (ones[:3], [1, 0], "expected pairs"),
        (ones * -9, [1, 0], "is too small"),
        (ones, [1, -1], "an index is negative"),
        (ones, [0, 0], "division by zero"),
        (ones, [1, 4], "out of data bounds"),
    ]:
        with pytest.raises(Exception, match=message):
            run(x, np.array(at))


def test_checks_outlast_the_removal_of_unused_nodes(exported, path):
    exported(Asserts(), [(torch.ones(size), torch.tensor([1])) for size in (2, 4)])
    graph = onnx.load(path).graph
    needed = {it.name for it in graph.output}
    for node in reversed(graph.node):
        needed |= set(node.input) if needed & set(node.output) else set()
    assert [it for it in graph.node if "expected pairs" in it.name and it.output[0] in needed]
