"""Random TorchScript methods that mix control flow, aliasing, containers and state."""

import random
import re

import torch
from torch import Tensor, nn


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2, 3))
        self.count = 0

    def forward(self, x):
        self.count += 1
        return self.total.add_(x.mean())


class Host(nn.Module):
    """The attributes that the methods use. Every tensor has the shape (2, 3)."""

    history: list[Tensor]
    numbers: list[int]
    table: dict[str, Tensor]
    maybe: Tensor | None

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(6.0).reshape(2, 3) / 4)
        self.register_buffer("state", torch.ones(2, 3))
        self.register_buffer("other", torch.full((2, 3), 2.0))
        self.history, self.numbers = [torch.ones(2, 3)], [1, 2]
        self.table, self.maybe = {"a": torch.zeros(2, 3)}, None
        self.step, self.gain, self.flag = 0, 0.5, False
        self.left, self.right, self.linear = Accumulator(), Accumulator(), nn.Linear(3, 3)

    @torch.jit.export
    def attributes(self):
        tensors = self.weight, self.state, self.other, self.left.total, self.right.total
        containers = self.history, self.numbers, self.table, self.maybe
        return tensors, containers, self.step, self.gain, self.flag, self.left.count


# Choices are parted by a bar or a new line. A capital is an expression, a small letter a variable.
_GRAMMAR = {
    "T": """{t} | {t} | {t} | self.weight | self.state | self.other | ({T} + {T}) | ({T} * {F})
        ({T} - {I}) | torch.tanh({T}) | torch.relu({T}) | {T}.clone() | {T}.contiguous() | {T}[:]
        {T}.t().t() | {T}.flip(0) | {T}.float() | {T}.detach() | {T}.reshape(-1).reshape(2, 3)
        {T}.unsqueeze(0)[0] | torch.zeros(2, 3) | torch.ones_like({T}) | torch.full([2, 3], {F})
        ({T} if {B} else {T}) | {TL}[0] | {TL}[-1] | self.table['a'] | self.table.get('b', {T})
        d['a'] | self.left({T}) | self.right({T}) | self.linear({T}) | torch.cat([{T}, x])[:2]
        ({T} + x.sum(0)) | torch.stack({TL}).mean(0) | torch.dropout({T}, 0.5, False) | (-{T})
        torch.where({T} > 0.123, {T}, {T}) | {T}.add_({I}) | {T}.clamp_(-9., 9.) | ({T}, {I})[0]
        torch.arange(6.).view(2, 3) | self.helper({T}, {I}) | {T}.chunk(1)[0] | {T}.type_as(x)
        torch.jit.wait(torch.jit.fork(self.helper, {T}, {I})) | ({T} * 1) | ({T} + 0)
        torch.tensor([[1., 2., 3.], [4., 5., {F}]]) | {T}.expand(2, 3)""",
    "I": """{i} | {i} | 0 | 1 | 2 | -3 | self.step | self.left.count | ({I} + {I}) | ({I} - {I})
        ({I} * {I} % 7) | ({I} // 2) | len({TL}) | len({IL}) | x.size(0) | x.numel() | {IL}[-1]
        {IL}[0] | min({I}, {I}) | ({I} if {B} else {I}) | int({B}) | sum({IL}) | len(self.table)""",
    "F": "f | 0.5 | -1.0 | self.gain | float({I}) | ({F} * 0.5) | ({I} / 4)",
    "B": """b | self.flag | True | ({I} < {I}) | ({I} % 2 == 0) | (not {B}) | ({B} and {B})
        ({B} or {B}) | bool(x.sum() > 0) | (self.maybe is None) | (o is None) | ({I} in {IL})
        ('b' in self.table) | self.training""",
    "TL": "ts | us | self.history | [{T}, {T}]",
    "IL": "ns | ms | self.numbers | [{I}, {I}] | x.size() | [1, 2]",
    "t": "p | q | y",
    "i": "n | k",
    "tl": "ts | us | self.history",
    "il": "ns | ms | self.numbers",
    "place": "{t} | self.state | self.other | ts[0] | self.history[-1] | d['a'] | self.table['a']",
    "statement": """{t} = {T} | {t} = {T} | {t} = {T} | {i} = {I} % 50 | {i} += 1 | f = {F}
        b = {B} | {place} = {T} | {place} = {T} | {t} += {T}.clone() | {place}.mul_(0.5)
        {place}[0] = {F} | {place}[:, 1] += 1 | {place}.copy_({T}.clone()) | {T}.zero_()
        {T}[1].neg_() | p, q = q, p | n, k = k, n | self.step = {I} % 50 | self.step += 1
        self.gain = {F} | self.flag = {B} | self.maybe = {T} | self.maybe = None | o = self.maybe
        {tl}.append({T}) | {il}.append({I} % 50) | ts = {TL} | us = {TL} | ns = {IL} | ms = {IL}
        self.history = {TL} | self.numbers = {IL} | {il}[0] = {I} % 50 | {il}.reverse()
        {tl}.reverse() | {tl}.insert(0, {T}) | {il}.sort() | ns = {IL} + {IL}[:1] | ts += [{T}]
        us = list({TL}) | self.table['b'] = {T} | d = self.table | ts = [e + 1 for e in {TL}]
        self.left.total = {T}""",
    "counted": "range(2) | range({I} % 3) | range(x.size(0)) | {IL}[:3]",
}
_CHOICES = {name: re.split(r" \| |\n *", text) for name, text in _GRAMMAR.items()}
_START = """p, q, k, f = y + 1, torch.ones(2, 3), 1, 2.0
ts, us, ns, ms, d = [p], [q, y], [n], [3, 4], {'a': q}"""
_RETURN = "return p, q, ts, ns, n, k, f, b, o"
_HELPERS = [
    ["return t"],
    ["return t * n"],
    ["self.step += 1", "return t.add_(n)"],
    ["self.state = t", "return self.other"],
]


def _indented(lines):
    return [f"  {line}" for line in lines]


def _filled(rng, text, depth=0):
    def choose(found):
        choices = _CHOICES[found[1]]
        if depth > 2:
            choices = [choice for choice in choices if not re.search(r"\{[A-Z]", choice)]
        return _filled(rng, rng.choice(choices), depth + 1)

    return re.sub(r"\{(\w+)\}", choose, text)


def _block(rng, depth, in_loop):
    def inner(in_loop=in_loop):
        return _indented(_block(rng, depth + 1, in_loop))

    lines = []
    for _ in range(rng.randint(1, 3) if depth else rng.randint(3, 10)):
        draw, counter = rng.random() if depth < 3 else 1, f"i{depth}"
        if draw < 0.06:
            lines += ["if {B}:", *inner()]
        elif draw < 0.12:
            lines += ["if {B}:", *inner(), "else:", *inner()]
        elif draw < 0.19:
            lines += [f"for {counter} in {{counted}}:", *inner(True)]
        elif draw < 0.22:
            lines += [f"{counter} = 0", f"while {counter} < 3 and {{B}}:", f"  {counter} += 1"]
            lines += inner(True)
        elif draw < 0.27:
            exits = [_RETURN, "raise ValueError('no')", *["break", "continue"] * 3 * in_loop]
            lines += ["if {B}:", f"  {rng.choice(exits)}"]
        elif draw < 0.30:
            lines += ["if o is not None:", "  {t} = o"]
        elif draw < 0.32:
            lines += ["if len(ts) > 1:", "  p = ts.pop()"]
        else:
            lines.append("{statement}")
    return lines


def methods(seed):
    """Return the source of `helper` and of `run`, which calls it."""
    rng = random.Random(seed)
    body = [_filled(rng, line) for line in _block(rng, 0, in_loop=False)]
    helper = ["def helper(self, t: Tensor, n: int):", *_indented(rng.choice(_HELPERS))]
    run = ["def run(self, x: Tensor, y: Tensor, n: int, b: bool, o: Optional[Tensor]):"]
    run += _indented([*_START.split("\n"), *body, _RETURN])
    return ["\n".join([*lines, ""]) for lines in (helper, run)]
