"""Seeded random TorchScript on tensors of changing shapes: views, empty slices, writes and masks.

Each line is tried on eager torch as it is written, so that most programs run to their end.
"""

import random
import re
from types import SimpleNamespace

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
ALIASING = """
    T[1:] | T[J] | T.narrow(0, 0, 1) | T.t() | T.T | T.mT | T.mH | T.H | T.adjoint() | T.data
    T.transpose(0, -1) | T.swapaxes(0, 1) | T.swapdims(0, 1) | T.movedim(0, 1) | T.moveaxis(0, 1)
    T.permute(1, 0) | T.squeeze() | T.unsqueeze(0) | T.detach() | torch.ops.aten.alias(T)
    T.contiguous().view(-1) | T.view_as(T) | torch.ops.aten._unsafe_view(T.contiguous(), [-1])
    T.reshape(-1) | T.reshape_as(T) | T.flatten() | T.ravel() | T.contiguous() | T.real
    T.unflatten(0, [1, -1]) | torch._reshape_from_tensor(T, torch.tensor([-1]))
    T.as_strided([2], [1]) | T.expand(1, -1, -1) | T.expand_as(T) | T.broadcast_to(T.shape)
    T.unfold(0, 1, 1) | T.diagonal() | torch.linalg.diagonal(T) | T.to(T.dtype) | T.type_as(T)
    T.cpu() | T.conj() | torch._conj(T * 1j).real * 1 | T.conj_physical()
    T.resolve_conj() | T.resolve_neg()
    T.positive() | T.to_dense() | T.dequantize() | torch.as_tensor(T) | T.sum_to_size(T.shape)
    torch.ops.aten.lift_fresh(T) | torch._cast_Float(T) | torch._cast_Double(T.double())
    torch._cast_Half(T.half()) | torch._cast_Long(T.long()) | torch._cast_Int(T.int())
    torch._cast_Short(T.short()) | torch._cast_Char(T.char()) | torch._cast_Byte(T.abs().byte())
    torch.view_as_real(torch.view_as_complex(torch.stack([T, T], -1))) | (T * 1j).imag
    torch.dropout(T, 0.5, False) | torch.alpha_dropout(T, 0.5, False) | torch.dropout(T, 0., True)
    torch.feature_dropout(T, 0.5, False) | torch.feature_alpha_dropout(T, 0.5, False)
    torch.native_dropout(T, 0.5, False)[0] | torch.cartesian_prod(T[0])
    torch.einsum("ij->ji", [T]) | torch.einsum("ij,kj->ki", [T, T]) | torch.atleast_1d(T)
    torch.atleast_2d(T) | torch.atleast_3d(T) | torch.atleast_1d([T, T * 2])[J]
    torch.broadcast_tensors(T, T * 2)[J] | torch.meshgrid([T[0], T[0][:1] * 2], indexing="ij")[J]
    T.chunk(2)[J] | T.unsafe_chunk(2)[J] | T.split(1)[J] | T.unsafe_split(1)[J] | T.unbind()[J]
    T.split_with_sizes([1, 2], 1)[J] | T.unsafe_split_with_sizes([1, 2], 1)[J] | T.hsplit([1])[J]
    T.tensor_split(2)[J] | T.vsplit([1])[J] | T[:, None].dsplit([1])[J] | torch.where(T > 1)[J]
    torch.gradient(T)[J] | torch.ops.aten.nonzero_numpy(T)[J] | torch.unbind_copy(T)[J]
    torch.ops.aten.lift(T * 1)
    torch.split_copy(T, 1)[J] | torch.split_with_sizes_copy(T, [1, 2], 1)[J]
"""
"""One use of each operator that can return a view or a list of tensors."""
_WRITES = """
    T.add_(1) | T.zero_() | T.fill_(2) | T[I] = 1 | T[:I] = 2. | T[-1, :I] = True
    T[..., :1] += 1 | T.copy_(T.clone()) | T[T > 1] = 0 | T.clamp_(0, 2) | T[:, 0] = T.clone()
    T.mul_(T.clone())
"""
_NUMBERS = ("0", "1", "2", "n", "n - 1", "x.size(0) - 2", "y.dim() - 1")


def arguments(rows, n):
    x, y = torch.arange(rows * 3.0) % 4, torch.arange(rows * 3.0) % 5
    return x.view(rows, 3), y.view(3, rows).t(), n


def first_state():
    return torch.arange(6.0).view(2, 3) - 2


def _overlaps_itself(tensor):
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def choices(text):
    return [choice.strip() for line in text.strip().split("\n") for choice in line.split("|")]


SUBJECTS = choices(ALIASING)


def module_with(text):
    holder = type("Program", (torch.nn.Module,), {})()
    holder.register_buffer("state", first_state())
    module = torch.jit.script(holder)
    module.define(text)
    return module


def source(seed, statements=12, subject=None):
    """Return the text of a function `f(x, y, n)` of two matrices of three columns and an int.

    With a `subject` from ALIASING it is a method, which uses that and the buffer `self.state`.
    """
    rng, lines, names = random.Random(seed), [], []
    scope = {"torch": torch, **dict(zip("xyn", arguments(2, 2), strict=True))}
    starts, expressions = _STARTS, choices(_EXPRESSIONS)
    if subject:
        scope["self"] = SimpleNamespace(state=first_state())
        starts = ("x", "y", "self.state", "x * 2", "y + x", "self.state - y", "torch.ones(2, 3)")
        uses = [subject, f"({subject}).abs()", f"({subject}) + 1"]
        expressions = [*uses * 30, *choices(ALIASING), *["T + T", "T.neg()"] * 10]

    def operand(place):
        options = {"T": names[-4:], "I": [f"({it})" for it in _NUMBERS], "J": ["0", "-1"]}
        return rng.choice(options[place[0]])

    while len(lines) < statements:
        is_start, name = len(names) < 2 or rng.random() < 0.15, f"t{len(names)}"
        is_write = not is_start and rng.random() < 0.25
        options = starts if is_start else choices(_WRITES) if is_write else expressions
        if subject and len(names) == 2:
            is_write, options = False, [subject]
        text = re.sub(r"(?<!\.)\b[TIJ]\b", operand, rng.choice(options))
        line = f"{name} = " * (not is_write) + text
        try:
            exec(line, scope)
        except (RuntimeError, IndexError, ValueError, TypeError):
            assert options != [subject], line
            continue
        if not is_write and subject and options != [subject] and _overlaps_itself(scope[name]):
            continue  # what a write to it does is not defined
        lines.append(line)
        names += [name] * (not is_write)
    returned = ", ".join(rng.sample(names, min(3, len(names))))
    if subject:  # torch drops a write to an unused alias that its schema does not declare
        returned += f", torch.tensor([{', '.join(f'{name}.numel()' for name in names)}])"
    header = HEADER.replace("f(", "forward(self, ") if subject else HEADER
    return header + "".join(
        f"    {line}\n" for line in [*lines, f"return [{returned}, {names[-1]}]"]
    )
