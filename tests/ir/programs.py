"""Small TorchScript programs with sample arguments, whose graphs torch prints and runs for us."""

import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor

PROGRAMS = []


def program(*calls):
    def register(function):
        PROGRAMS.append((function, calls))
        return function

    return register


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Pair(NamedTuple):
    count: int
    data: Tensor


class Colour(enum.Enum):
    RED = 1
    GREEN = 2


@program((sample(2, 3), sample(3)), (sample(4, 1), sample(5)))
def arithmetic(x, y):
    return (x + y * 2).relu() - torch.sigmoid(x) / 3, x.sum(0), (x > 0) & (y < 0)


@program((sample(3), True), (sample(3), False))
def branches(x, flag: bool):
    scale = 2
    if flag:
        x = x * 2
        scale = 5
    elif x.sum() > 0:
        return x, 0
    return x + scale, scale


@program((0,), (1,), (30,), (200,))
def scalar_loop(n: int):
    total, a, b, halves = 0, 0, 1, 0.0
    for i in range(n):
        a, b = b, a + b
        if i % 3 == 0:
            total += i * i
            continue
        total -= a * 31
        halves += i / 2
    return total, a, b, halves


@program((27,), (1,))
def collatz(n: int):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
        if steps > 100:
            break
    return steps, n


@program((2**63 - 1, -1), (-(2**63), 7), (2**40, 2**40 + 1), (5, 3))
def wrapping(a: int, b: int):
    total = a
    for i in range(3):
        for _ in range(2):
            total += a - i
    return a + 1, a * b - b, -a, abs(a), (a * a + b) % 1000, a << 3, a >> 2, total, (a - b) < 0


@program((-5, 3), (2**62 + 12345, 40), (-(2**63), 2))
def keeps_low_bits(seed: int, rounds: int):
    masked, signed = seed, seed
    for i in range(rounds):
        masked = (masked * 6364136223846793005 - i) & 0xFFFFFFFF
        signed = (signed * signed * 1103515245 - 12345) & -2
        seed = (seed * 1103515245 - signed) % 2147483648
    return seed, masked, signed, -seed % 1, (signed * signed) % 4611686018427387904


@program((2**62,), (3,))
def overshoots(step: int):
    i = 0
    while i < 10:
        i += step
    return i * 4 < 0, i


@program((2.0, 0.0), (-1.0, 3.0), (1e308, 1e-308))
def poles(a: float, b: float):
    return a / b, math.sqrt(a), math.log(b), math.exp(a), a**b, min(a, b), max(a, b), a * a


@program((7, 2), (-7, 2), (7, -3))
def ranges(stop: int, step: int):
    seen: list[int] = []
    for i in range(1, stop, step):
        seen.append(i // step + i % step)
    return seen, len(seen)


@program(([1, 2, 3], {"a": 1.5}), ([], {}))
def containers(items: list[int], table: dict[str, float]):
    doubled = [2 * item for item in items]
    doubled += [7]
    doubled[0] = -1
    copy = table.copy()
    copy["new"] = float(len(doubled))
    first, second = [items, doubled]
    return first, second, copy, "a" in table, (len(first), ("x", None))


@program(([],), ([1, 2],))
def tensors_from_lists(items: list[int]):
    return torch.tensor(items), torch.tensor([item > 1 for item in items])


@program((None,), (3,), ("three",))
def unions(value: int | str | None):
    if value is None:
        return "nothing"
    if isinstance(value, int):
        return "{} and {}".format(value, value + 1)  # noqa: UP032
    return value.upper() + '"\né'


@program((sample(2, 2),))
def named_tuples(x):
    pair = Pair(x.size(0), x)
    values, indices = torch.max(pair.data, 1)
    rows: list[list[float]] = x.tolist()
    return pair, values, indices, rows, Colour.RED.name


@program((sample(4, 6),), (sample(2, 6),))
def shapes(x):
    sizes = x.size()
    y = x.view(sizes[0], 2, -1).transpose(1, 2).contiguous().view(x.size(0), -1)
    left, right = y.chunk(2, 1)
    return torch.cat([right, left], 1)[:, 1:].unsqueeze(0), sizes


@program((sample(3),))
def writes(x):
    y = torch.zeros(2, 3)
    before = y.sum()
    row = y[0]
    row += x
    y[1, 1] = 5.0
    z = x * 1
    view = z.view(1, 3)
    z.mul_(2)
    return y, before, y.sum(), view + 1, torch.ones(2)


@program((sample(3), 3), (sample(3), 0))
def accumulates(x, n: int):
    total = torch.zeros(3)
    rows = [x]
    for i in range(n):
        doubled = total * 2
        total.add_(x)
        rows.append(doubled + len(rows) + i)
    return total, torch.stack(rows)


@program((sample(5),), (sample(5).abs(),), (-sample(5).abs(),))
def data_dependent(x):
    kept = x[x > 0]
    if kept.size(0) > 2:
        kept = kept[:2]
    return kept * 2 + kept.numel(), torch.zeros(int(x.gt(0).sum())).size(0)


@program((sample(3),))
def forks(x):
    future = torch.jit.fork(torch.neg, x)
    return torch.jit.wait(future) + x


@program((sample(2, 3),))
def reused_operands(x):
    a = x + 1
    b = a.t()
    c = a * 2
    d = c.exp()
    return (d + d).relu(), b.tanh(), c[0] + 1, x.neg().abs()
