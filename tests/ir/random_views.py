"""Seeded random TorchScript on tensors of changing shapes: views, empty slices, writes and masks.

Each line is tried on eager torch as it is written, so that most programs run to their end.
"""

import random
import re

import torch

HEADER = "def f(x: Tensor, y: Tensor, n: int):\n"
_STARTS = (
    *("x", "y", "x", "y", "torch.zeros(x.shape)", "torch.ones(n, 3)", "torch.arange(x.size(1))"),
    *("torch.zeros(x.size(0), n).to(torch.bool)", "torch.full([2, 3], 2.)", "torch.eye(3)"),
)
_EXPRESSIONS = """
    T[:] | T[:0] | T[1:] | T[:n] | T[n:] | T[..., :I] | T[:, ::2] | T[I] | T[..., I] | T[-1, :I]
    T[None] | T[:, None] | T.t() | T.transpose(0, -1) | T.flatten() | T.reshape(T.shape)
    T.reshape(-1, 1) | T.reshape(1, -1) | T.contiguous() | T.squeeze() | T.squeeze(0) | T.detach()
    T.expand_as(T) | T.expand(2, -1, -1) | T.narrow(0, 0, I) | T.chunk(2)[-1] | T.unbind()[0]
    T.split(2, -1)[0] | T.diagonal() | T.unfold(0, 1, 1) | T.float() | T.long() | T.type_as(T)
    T.clone() | T + T | T * T | T * I | T - 0.5 | T > 1 | T.relu() | T.abs() | T.neg() | T.sum(0)
    T.sum() | torch.cat([T, T]) | torch.cat([T]) | torch.stack([T, T], -1) | T[T > 1] | T @ T
    torch.where(T > 1, T, T) | torch.zeros_like(T) | T.new_ones([I, 2]) | T.flip(0)
    T.masked_fill(T > 1, 3) | T.cumsum(0) | T.triu() | T[[0]] | T.index_select(0, torch.arange(I))
    T.repeat(1, 2) | T.repeat_interleave(I, 0) | torch.where(T > 1, T, 2.)
    T.clone().view(-1) | torch.constant_pad_nd(T, [0, I]) | torch.broadcast_tensors(T, T)[0]
    T if n > 1 else T | T if T.numel() > 3 else T | T if bool(x.sum() > 9) else T | T.permute(1, 0)
"""
_WRITES = """
    T.add_(1) | T.zero_() | T.fill_(2) | T[I] = 1 | T[:I] = 2. | T[-1, :I] = True
    T[..., :1] += 1 | T.copy_(T.clone()) | T[T > 1] = 0 | T.clamp_(0, 2) | T[:, 0] = T.clone()
    T.mul_(T.clone())
"""
_NUMBERS = ("0", "1", "2", "n", "n - 1", "x.size(0) - 2", "y.dim() - 1")


def arguments(rows, n):
    x, y = torch.arange(rows * 3.0) % 4, torch.arange(rows * 3.0) % 5
    return x.view(rows, 3), y.view(3, rows).t(), n


def _choices(text):
    return [choice.strip() for line in text.strip().split("\n") for choice in line.split("|")]


def source(seed, statements=12):
    """Return the text of a function `f(x, y, n)` of two matrices of three columns and an int."""
    rng, lines, names = random.Random(seed), [], []
    scope = {"torch": torch, **dict(zip("xyn", arguments(2, 2), strict=True))}

    def operand(place):
        return rng.choice(names[-4:]) if place[0] == "T" else f"({rng.choice(_NUMBERS)})"

    while len(lines) < statements:
        is_start, name = len(names) < 2 or rng.random() < 0.15, f"t{len(names)}"
        is_write = not is_start and rng.random() < 0.25
        choices = _STARTS if is_start else _choices(_WRITES if is_write else _EXPRESSIONS)
        line = f"{name} = " * (not is_write) + re.sub(r"\b[TI]\b", operand, rng.choice(choices))
        try:
            exec(line, scope)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        lines.append(line)
        names += [name] * (not is_write)
    returned = ", ".join(rng.sample(names, min(3, len(names))))
    return HEADER + "".join(
        f"    {line}\n" for line in [*lines, f"return [{returned}, {names[-1]}]"]
    )
