"""Seeded random TorchScript, full of what an optimiser gets wrong: aliases, writes and loops."""

import random

from tests.ir.programs import sample

HEADER = """
def f(x: Tensor, y: Tensor, n: int, flag: bool):
    a, b, c = x * 1, torch.ones(2, 2), y + 0
    i, j, k = n, 1, 4611686018427387904
    items, others = [a, b], [c]
    counts = [1, 2]
    more = counts
"""
FOOTER = "    return a, b, c, i, j, k, items, others, counts, more\n"
CALLS = [(sample(2, 2), sample(4)[:].view(2, 2), n, n > 2) for n in (3, 3, 3, 0, 1, 2, 4, 4, 4, 3)]


def source(seed):
    """Return the text of a function `f(x, y, n, flag)` of two 2x2 tensors, an int and a bool."""
    return HEADER + "".join(_Writer(seed).block(1, 8, in_loop=False)) + FOOTER


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0

    def fill(self, *templates, depth=0):
        parts = {
            "T": lambda: self.tensor(depth + 1),
            "I": lambda: self.integer(depth + 1),
            "t": lambda: self.random.choice("abc"),
            "i": lambda: self.random.choice("ijk"),
            "l": lambda: self.random.choice(["items", "others"]),
            "c": lambda: self.random.choice(["counts", "more"]),
        }
        first, *rest = self.random.choice(templates).split("$")
        return first + "".join(parts[piece[0]]() + piece[1:] for piece in rest)

    def tensor(self, depth):
        if depth > 2 or self.random.random() < 0.3:
            return self.fill("$t", "$t", "$l[-1]", "$l[0]", "torch.full([2, 2], 0.5)")
        return self.fill(
            *("($T + $T)", "($T * $T).tanh()", "($T - 1)", "$T.relu()", "$T.t()", "$T.abs()"),
            *("$T.contiguous()", "$T[:, :]", "$T.clone()", "$T.mm(y).tanh()", "($T + x)"),
            *("torch.stack($l).sum(0).tanh()", "$T.unsqueeze(0)[0]", "torch.cat($T.chunk(2))"),
            *("($T + $I % 3)", "torch.stack([$T, $T])[$I % 2]", "$T.float()", "$T.flip([0])"),
            depth=depth,
        )

    def integer(self, depth):
        if depth > 2 or self.random.random() < 0.3:
            return self.fill("$i", "$i", "3", "len($l)", "$c[-1]", "$t.size(0)", "len($c)")
        return self.fill(
            *("($I + $I)", "($I - $I)", "($I * $I)", "($I % 7)", "($I // 2)", "(-$I)"),
            *("max($I, $I)", "($I & 255)", "($I ^ $I)", "($I >> 1)", "abs($I)"),
            depth=depth,
        )

    def condition(self):
        return self.fill("flag", "$I > $I", "$I % 2 == 0", "bool($T.sum() > 1.2345)", "n > 2")

    def block(self, level, most, in_loop):
        indent = "    " * level
        for _ in range(self.random.randint(most // 2, most)):
            roll = self.random.random() if level < 4 else 1
            if roll < 0.12:
                yield f"{indent}if {self.condition()}:\n"
                yield from self.block(level + 1, 3, in_loop)
                if self.random.random() < 0.5:
                    yield f"{indent}else:\n"
                    yield from self.block(level + 1, 3, in_loop)
            elif roll < 0.26:
                self.loops += 1
                count = self.fill("2", "n", "int(x[0, 0] > 0) + 2")
                yield f"{indent}for step{self.loops} in range({count}):\n"
                yield f"{indent}    {self.fill('$i')} += step{self.loops}\n"
                yield from self.block(level + 1, 4, True)
            elif roll < 0.29:
                self.loops += 1
                counter = f"count{self.loops}"
                yield f"{indent}{counter} = 0\n"
                yield f"{indent}while {counter} < 3:\n"
                yield f"{indent}    {counter} += {self.fill('1', 'max(1, $I // 2)')}\n"
                yield from self.block(level + 1, 3, True)
                yield f"{indent}{self.fill('$i')} = {counter} * 5\n"
            elif roll < 0.33 and in_loop:
                yield f"{indent}if {self.condition()}:\n"
                yield f"{indent}    {self.random.choice(['break', 'continue'])}\n"
            else:
                yield indent + self.statement() + "\n"

    def statement(self):
        return self.fill(
            *(
                "$t = $T",
                "$t = $T",
                "$t = $T",
                "$t.add_(($T).clone())",
                "$t.mul_(0.5)",
                "$t.relu_()",
            ),
            *("$t[0, 1] = 0.25", "$t[$I % 2] = ($T)[0].clone()", "a, b = b, a", "$l[0].sub_(1)"),
            *("$i = $I", "$i += $I", "$i -= $I", "i, j = j, i + j", "$c.append($I)", "$c[0] = $I"),
            *("$l.append($T)", "$l[0] = $T", "$l = [$T]", "others = items", "more = counts + [$I]"),
            *("$l = $l[-2:]", "$c.reverse()"),
        )
