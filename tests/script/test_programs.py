"""Small programs in all of the language that torch prints, against torch on both back ends."""

import enum
import math
import warnings
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

import ivalue
from tests.script.oracle import BACK_ENDS, archive_of, check
from tests.torch_build import skip_where_float_tests_give_integers

X = torch.linspace(-2, 3, 6).reshape(2, 3)
N = torch.tensor([[7, -7, 2], [0, 5, -3]])
PROGRAMS = {}


def program(*calls):
    def add(function):
        PROGRAMS[function.__name__] = function, calls
        return function

    return add


class Colour(enum.Enum):
    RED = 1
    GREEN = 2


class Mode(enum.Enum):
    FAST = "fast one"
    SLOW = "slow"


class Ratio(enum.Enum):
    HALF = 0.5
    WHOLE = 1.0


class Point(NamedTuple):
    x: float
    tag: str
    data: Tensor | None = None


class Segment(NamedTuple):
    start: Point
    stops: list[Point]


@torch.jit.script
class Counter:
    def __init__(self, start: int):
        self.count = start
        self.history: list[int] = []

    def add(self, step: int = 1):
        self.count += step
        self.history.append(self.count)
        return self

    @property
    def double(self) -> int:
        return 2 * self.count

    @double.setter
    def double(self, value: int):
        self.count = value // 2

    @staticmethod
    def clamp(value: int) -> int:
        return min(value, 9)

    def __lt__(self, other: "Counter") -> bool:
        return self.count < other.count

    def __len__(self) -> int:
        return len(self.history)

    def __getitem__(self, at: int) -> int:
        return self.history[at]

    def __contains__(self, item: int) -> bool:
        return item in self.history

    def __add__(self, other: "Counter") -> int:
        return self.count + other.count


@torch.jit.script
class Logged:
    def __init__(self, log: list[str], name: str):
        self.log, self.name = log, name

    def __enter__(self):
        self.log.append("enter " + self.name)
        return len(self.log)

    def __exit__(self, kind: Any, value: Any, trace: Any):
        self.log.append("exit " + self.name)


@torch.jit.interface
class Shape:
    def area(self, scale: float) -> float:
        pass


@torch.jit.script
class Square:
    def __init__(self, side: float):
        self.side = side

    def area(self, scale: float) -> float:
        return scale * self.side**2


@torch.jit.script
class Disc:
    def __init__(self, radius: float):
        self.radius = radius

    def area(self, scale: float) -> float:
        return scale * math.pi * self.radius**2


def area_of(shape: Shape) -> float:
    return shape.area(2.0)


def scaled(x: Tensor, by: float = 2.0, shift: int | None = None):
    return x * by if shift is None else x * by + shift


@program((0,), (1,), (5,), (40,))
def early_exits(n: int):
    total = 0
    for i in range(n):
        if i % 2 == 0:
            continue
        if i > 20:
            break
        for j in range(i):
            if j * i == 30:
                return -total
            total += j
    return total


@program((1,), (27,))
def while_loops(n: int):
    steps, a, b = 0, 0, 1
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        a, b = b, (a + b) % 1000
        steps += 1
    while True:
        steps -= 3
        if steps < 0:
            break
    return steps, a, b


@program((2, 11, 3), (10, 0, -4), (1, 1, 1), (1, 5, 0))
def ranges(start: int, stop: int, step: int):
    return [i * i for i in range(start, stop, step)], list(range(stop))


@program((7, 2), (-7, 2), (7, -2), (1, 0), (2**62, 4))
def integers(a: int, b: int):
    return a // b, a % b, a / b, a * b, a + b, a & b, a | b, a ^ b, -a, abs(a), divmod(a, b), a >> 1


@program((2.5, 2), (-0.5, 3), (1e300, 2))
def floats(a: float, b: int):
    rounded = round(a), math.floor(a % 7), math.ceil(a % 5), int(a % 1000), float(b), bool(a)
    return a * a, a // b, a % b, max(a, b), rounded, math.sqrt(abs(a))


@program((2.5,), (-0.5,), (1e300,))
def float_overflow(a: float):
    return math.isinf(a * a)


@program((1.0,))
def odd_constants(a: float):
    small, large = -9223372036854775807 - 1, 9223372036854775807
    limits = [float("inf"), -float("inf"), float("nan"), -0.0, 1e-320, 1e22, a]
    return limits, small, large, complex(0, -1.5), 2j * a, complex(float("inf"), float("inf"))


@program(("  Hello, wörld ",), ("",))
def strings(text: str):
    odd = "quote \" back \\ tab \t line \n bell \a nul \0 del \x7f ' # é 世界"
    words = text.strip().split(", ")
    return odd + text, "-".join(words), text.startswith(" "), f"{len(words)}:{text}", "l" in text


@program(("abc def", 3))
def string_operations(text: str, n: int):
    letters = [c.upper() for c in text]
    formatted = "%d of %s" % (n, text)  # noqa: UP031
    return letters, text[1:n], text[-1], ord(text[0]), chr(65 + n), str(n), formatted


@program(([3, 1, 2],), ([],))
def lists(items: list[int]):
    copy = items.copy()
    copy.append(9)
    copy.insert(0, -1)
    copy.extend(items[::-1])
    del copy[1]
    copy[-1] += 10
    copy.sort(reverse=True)
    a, b = copy[:1] + [copy.pop()]  # noqa: RUF005
    return copy, sorted(items), a, b, items * 2, 2 in items, sum(copy), max(copy), items[0]


@program(([1, 2, 3], ["a", "b"]))
def iteration(numbers: list[int], names: list[str]):
    pairs = [(i, n, name) for i, (n, name) in enumerate(zip(numbers, names))]  # noqa: B905
    nested = [[n * k for k in numbers] for n in numbers]
    return pairs, nested, {name: n for _, n, name in pairs}, any([n > 2 for n in numbers])  # noqa: C419


@program(({"a": 1, "b": 2}, "a"), ({}, "z"))
def dicts(table: dict[str, int], key: str):
    table["new"] = table.get(key, -1)
    inverse: dict[int, list[str]] = {}
    for name, number in table.items():
        inverse.setdefault(number, torch.jit.annotate(list[str], [])).append(name)
    return inverse, list(table.keys()), key in table, table.pop(key), table.get("none")


@program((X, X + 1))
def tensors_as_keys(x: Tensor, y: Tensor):
    table = {x: 1, y: 2}
    table[y] = 5
    return table[x], table[y], len(table), x.clone() in table


@program(((1, 2.5, "s"), 1))
def tuples(given: tuple[int, float, str], at: int):
    a, *rest = given
    (b, c), d = rest, (a,)
    return given[1:], given[-1], b, c, d, (a, a + 1, a + 2)[at], ()


@program((1.5, X))
def named_tuples(x: float, data: Tensor):
    first = Point(x, "first", data)
    segment = Segment(start=first, stops=[Point(tag="b", x=2.0), first])
    return segment.stops[0].tag, segment.start.data, segment[1][1].x, segment, Point(1.0, "c")


@program((None, None), (3, X), (0, None))
def optionals(n: int | None, x: Tensor | None):
    best: int | None = None
    for i in range(4):
        if n is not None and (best is None or i * n > best):
            best = i * n
    items: list[Tensor | None] = [None, x]
    return best, items, x.sum() if x is not None else None, torch.jit._unwrap_optional(n)


@program((1,), ("s",), ([X],), (X,))
def unions(value: int | str | Tensor | list[Tensor]):
    result: int | str = "none"
    if isinstance(value, int):
        result = value + 1
    elif isinstance(value, str):
        result = value + "!"
    elif isinstance(value, list):
        result = len(value)
    elif isinstance(value, Tensor):
        result = value.dim()
    return result


@program((1,), ([1, 2],), (["a"],), ({"k": X},), ((1, "a"),), (2.5,), (True,))
def anything(value: Any):
    if torch.jit.isinstance(value, list[int]):
        return sum(value)
    if torch.jit.isinstance(value, dict[str, Tensor]):
        return value["k"].numel()
    if isinstance(value, tuple):
        return -2
    if isinstance(value, (int, float)):
        return -3
    return -1


def _sort_of(value: list[int] | list[str] | dict[str, int] | dict[str, str]):
    if torch.jit.isinstance(value, list[int]):
        return 1
    if torch.jit.isinstance(value, list[str]):
        return 2
    return 3 if torch.jit.isinstance(value, dict[str, int]) else 4


@program((torch.ones(1),), (-torch.ones(1),), (-torch.ones(9),))
def empty_containers_keep_their_item_types(x):
    words: list[str] = []
    numbers: list[int] = []
    table: dict[str, str] = {}
    either: list[int] | list[str] | dict[str, int] | dict[str, str] = numbers
    if bool(x.sum() > 0):
        either = words
    elif bool(x.sum() < -5):
        either = table
    return _sort_of(words), _sort_of(table), _sort_of(either), _sort_of(["a"][1:])


@program((1,), (2,))
def enums(n: int):
    colour = Colour.RED if n == 1 else Colour.GREEN
    mode = Mode.FAST if colour == Colour.RED else Mode.SLOW
    ratio = Ratio.HALF if mode != Mode.SLOW else Ratio.WHOLE
    return colour.name, colour.value, mode.value, ratio.value, [each.value for each in Colour]


@program((4,), (20,))
def classes(n: int):
    counter = Counter(Counter.clamp(n)).add().add(3)
    alias = counter
    alias.double = 6
    others = [Counter(5), counter, Counter(-1)]
    others.sort()
    order = [each.count for each in others]
    return counter.double, order, len(counter), counter[0], 5 in counter, counter + alias


@program((True,), (False,))
def interfaces(is_round: bool):
    return area_of(Disc(1.0)) if is_round else area_of(Square(3.0))


@program((1,), (2,), (3,))
def with_blocks(n: int):
    log: list[str] = []
    for i in range(3):
        with Logged(log, "outer") as depth, Logged(log, "inner"):
            if i == n:
                break
            log.append(str(depth))
    with torch.no_grad():
        log.append(str(torch.is_grad_enabled()))
    return log


@program((X,))
def profiled(x: Tensor):
    with torch.autograd.profiler.record_function("region"):
        x = x + 1
    return x * 2


@program((1,), (-1,), (200,))
def exceptions(n: int):
    assert n < 100, "too large"
    if n < 0:
        raise ValueError(f"negative: {n}")
    return n


@program((X, 3))
def forks(x: Tensor, n: int):
    futures = [torch.jit.fork(scaled, x + i, shift=i) for i in range(n)]
    lazy = torch.jit._awaitable(scaled, x, 3.0)
    ready = torch.jit._awaitable_nowait(x)
    waited = torch.jit._awaitable_wait(lazy), torch.jit._awaitable_wait(ready)
    return [torch.jit.wait(future) for future in futures], waited


@program((X, 0.5, None, (3, 2)), (X, 3.0, 1, (6, 1)))
def keyword_arguments(x: Tensor, by: float, shift: int | None, sizes: tuple[int, int]):
    return scaled(x, shift=shift, by=by).reshape(sizes)


@program((X, N))
def indexing(x: Tensor, n: Tensor):
    y = x.clone()
    y[0, 1:] = 5.0
    y[y < 0] = 0.5
    y[:, -1] += n[:, 0]
    rows = torch.tensor([1, 0])
    return y, x[None, ..., ::2], x[rows], x[:, rows], x[rows, rows], x[1][2], [row for row in n]  # noqa: C416


@program((X, N))
def scalars_of_tensors(x: Tensor, n: Tensor):
    numbers: list[list[int]] = n.tolist()
    total: float = x.sum().tolist()
    if x.max() > 1:
        x = x * x[0, 0].item() + int(n[0, 0]) + float(x[1, 1])
    return x, numbers, total, torch.zeros(n[0, 2]), x.narrow(1, n[1, 0], 2), bool(n[1, 0])


@program((X, N))
def promotion(x: Tensor, n: Tensor):
    return (
        n / 2,
        n // 2,
        n % 3,
        n * 0.5,
        2 - n,
        1 / x,
        2 ** n.abs(),
        x.double() + x,
        (n > 0) + n,
        ~n,
    )


@program((X,))
def properties_of_tensors(x: Tensor):
    like = torch.ones(x.shape, dtype=x.dtype, device=x.device)
    facts = x.dtype == torch.float32, x.is_cuda, x.device.type, x.ndim, x.numel(), x.stride()
    return like, facts, x.T, x.to(torch.int64), x.device, x.requires_grad, x.data, len(x)


@program((X,))
def several_results(x: Tensor):
    values, indices = x.max(dim=1)
    top = torch.topk(x, 2)
    a, b, c = x.unbind(1)
    return values, indices, top.values, top[1], a + b + c, x.chunk(2), x.sort(descending=True)


@program((X,))
def creation(x: Tensor):
    out = torch.empty(2, 3)
    torch.add(x, 1, out=out)
    made = torch.tensor([[1.5, 2.0]]), torch.tensor(3), torch.tensor([True]), torch.as_tensor([1])
    return out, made, torch.full((2,), 3), torch.arange(2, 8, 2), torch.linspace(0, 1, 3)


@program((X,))
def views_alias(x: Tensor):
    y = x.clone()
    flat, row = y.view(-1), y[1]
    flat.mul_(2)
    row.zero_()
    y.t()[0].add_(1)
    return y, flat, row


@program((X,))
def keywords_as_names(x: Tensor):
    lambda_, from_, self, torch_, len_ = x, x + 1, x + 2, x + 3, len(x)
    return lambda_ + from_ + self + torch_ + len_


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    if name == "float_overflow":
        skip_where_float_tests_give_integers()
    function, calls = PROGRAMS[name]
    check(archive_of(function), *calls)


@pytest.mark.parametrize("tensors", BACK_ENDS)
def test_printing_and_warning(tensors, capsys):
    def talk(n: int, text: str):
        print("n is", n, [n], text, 0.5, None, (n, True))
        warnings.warn("careful")  # noqa: B028
        return n

    with pytest.warns(UserWarning, match="careful"):
        assert ivalue.load(archive_of(talk), tensors=tensors)(3, "é") == 3
    assert capsys.readouterr().out == "n is 3 [3] é 0.5 None (3, True)\n"


def test_results_keep_their_names():
    *_, segment, _ = ivalue.load(archive_of(named_tuples))(1.5, X.numpy())
    assert segment.stops[0]._asdict() == {"x": 2.0, "tag": "b", "data": None}


def test_an_enum_and_an_object_go_out_and_come_back():
    class Holder(torch.nn.Module):
        def forward(self, n: int):
            return Counter(n), Colour.GREEN

        @torch.jit.export
        def use(self, counter: Counter, colour: Colour = Colour.RED):
            return counter.add().count * colour.value

    module = ivalue.load(archive_of(Holder()))
    counter, colour = module(4)
    assert (colour.name, counter.double) == ("GREEN", 8)
    counter.double = 20
    assert [module.use(counter, colour), module.use(counter)] == [22, 12]
    assert counter.add(5).history == [11, 12, 17]


def test_blocks_nest_deeper_than_python_compiles():
    depth = 150
    lines = [f"{' ' * (i + 1)}if n > {i}:\n{' ' * (i + 2)}total += {i}" for i in range(depth)]
    loops = [f"{' ' * (i + 1)}for i{i} in range(1):" for i in range(30)]
    source = "\n".join(
        ["def forward(self, n: int):", " total = 0", *lines, *loops, " " * 31 + "total += 1"]
    )
    module = torch.jit.ScriptModule()
    module.define(source + "\n return total\n")
    check(archive_of(module), (0,), (77,), (1000,))
