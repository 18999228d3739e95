"""Symbolic sizes: integer expressions over named symbols, in one canonical form.

An expression is a sum of products of atoms, and one without symbols is a plain int. Expressions
that are `==` have equal values; others may or may not. Each holds wherever it is defined, so
`n*m // n` is `m`. One that grows too long becomes an `unknown()`. Nothing overflows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple, NoReturn, TypeAlias

from ivalue.errors import ConversionError, brief

LONGEST_TEXT = 256
RESERVED = frozenset({"min", "max", "broadcast", "int", "strides", "requires_grad", "device", "SS"})
_LARGEST = 1 << 63
_MOST_OPERANDS = 6
_PROOF_STEPS = 12
_unknowns = itertools.count()


class UndecidedError(Exception):
    """The answer depends on something that is not known yet."""


class Atom(NamedTuple):
    """A factor that is no sum or product. `low` and `high` bound it, and may be infinite."""

    text: str
    function: str
    """One of "//", "min", "max" and "broadcast", or "" for a symbol."""
    operands: tuple[Size, ...]
    low: float
    high: float
    symbols: frozenset[str]


Term: TypeAlias = tuple[tuple[Atom, ...], int]
"""Factors and their coefficient."""


class SymInt:
    """An integer that depends on symbols. It has `+ - * // %`, but no order and no truth value."""

    __slots__ = ("high", "low", "symbols", "terms", "text")

    def __init__(self, terms: tuple[Term, ...], text: str) -> None:
        self.terms, self.text = terms, text
        self.symbols = frozenset().union(*(it.symbols for atoms, _ in terms for it in atoms))
        lows, highs = zip(*map(_term_bounds, terms), strict=True)
        self.low: float = sum(lows)
        self.high: float = sum(highs)

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is no more than that."""
        (atoms, coefficient), *others = self.terms
        return atoms[0] if not others and coefficient == len(atoms) == 1 else None

    @property
    def is_unknown(self) -> bool:
        """Whether it depends on an `unknown()`."""
        return "?" in self.text

    def __add__(self, other: Size) -> Size:
        if _computes_itself(other):
            return NotImplemented
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        if _computes_itself(other):
            return NotImplemented
        if type(other) is int and other == 1:  # as in every count of elements
            return self
        pairs = itertools.product(self.terms, _terms(other))
        return _sum((tuple(sorted(a + b, key=_text_of)), m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divided(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _divided(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __bool__(self) -> NoReturn:
        raise UndecidedError(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymInt) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return "*" if self.is_unknown else self.text

    def __reduce__(self) -> tuple[Any, ...]:
        from ivalue.stored import parse_size

        return parse_size, (repr(self),)


Size: TypeAlias = int | SymInt


def _computes_itself(operand: object) -> bool:
    """Whether it asks, as NumPy lets classes do, that arithmetic be left to its own methods."""
    return getattr(operand, "__array_ufunc__", True) is None


def symbol(name: str, *, signed: bool = False) -> SymInt:
    """Return the symbol `name`: any size from 0 up, or any integer, which prints as `int(name)`."""
    if not (name.isascii() and name.isidentifier() and len(name) <= 64) or name in RESERVED:
        raise ConversionError(f"{brief(name)} cannot be the name of a size")
    return _symbol(name, f"int({name})" if signed else name, signed)


def unknown(*, signed: bool = False) -> SymInt:
    """Return a new symbol without a name, which equals no other. It prints as `*`."""
    name = f"?{next(_unknowns)}"
    return _symbol(name, name, signed)


def _symbol(name: str, text: str, signed: bool) -> SymInt:
    atom = Atom(text, "", (), -math.inf if signed else 0, math.inf, frozenset([name]))
    return SymInt((((atom,), 1),), text)


def bounds(size: Size) -> tuple[float, float]:
    """Return a value that `size` is never below, and one that it is never above."""
    return (size.low, size.high) if isinstance(size, SymInt) else (size, size)


def symbols_of(size: Size | None) -> frozenset[str]:
    return size.symbols if isinstance(size, SymInt) else frozenset()


def _text_of(atom: Atom) -> str:
    return atom.text


def _spelled(size: Size) -> str:
    return size.text if isinstance(size, SymInt) else str(size)


def _terms(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, SymInt) else (((), size),)


def _term_bounds(term: Term) -> tuple[float, float]:
    low: float = term[1]
    high = low
    for atom in term[0]:
        corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
        low, high = min(corners), max(corners)
        # Far bounds say nothing, and would be too large to multiply with an infinite one.
        low = -math.inf if low < -_LARGEST else min(low, _LARGEST)
        high = math.inf if high > _LARGEST else max(high, -_LARGEST)
    return low, high


def _term_text(term: Term) -> str:
    atoms, coefficient = term
    is_alone = len(atoms) == abs(coefficient) == 1 and coefficient > 0
    factors = [f"({it.text})" if it.function == "//" and not is_alone else it.text for it in atoms]
    if abs(coefficient) != 1 or not atoms:
        factors.insert(0, str(abs(coefficient)))
    return (" - " if coefficient < 0 else " + ") + "*".join(factors)


def _sum(terms: Iterable[Term]) -> Size:
    totals: dict[tuple[str, ...], Term] = {}
    for atoms, coefficient in terms:
        key = tuple(map(_text_of, atoms))
        totals[key] = atoms, coefficient + totals.get(key, ((), 0))[1]
    order = sorted(totals, key=lambda key: (-len(key), key))
    kept = tuple(totals[key] for key in order if totals[key][1])
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    text = "".join(map(_term_text, kept))
    if len(text) > LONGEST_TEXT or any(abs(coefficient) > _LARGEST for _, coefficient in kept):
        return unknown(signed=True)
    return SymInt(kept, text[3:] if text[1] == "+" else "-" + text[3:])


def _applied(function: str, operands: Sequence[Size], text: str, low: float, high: float) -> Size:
    if low == high:
        return int(low)
    if len(operands) > _MOST_OPERANDS or len(text) > LONGEST_TEXT:
        return unknown(signed=low < 0)
    symbols = frozenset().union(*map(symbols_of, operands))
    return _sum([((Atom(text, function, tuple(operands), low, high, symbols),), 1)])


def _operand_text(size: Size) -> str:
    is_plain = isinstance(size, int) or (size.atom is not None and size.atom.function != "//")
    return _spelled(size) if is_plain else f"({_spelled(size)})"


def _divided(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, int):
        return _by_number(dividend, divisor)
    (atoms, coefficient), *others = divisor.terms
    if (quotient := _exact_quotient(dividend, divisor)) is not None:
        return quotient
    if not others and coefficient != 1:
        bare = _sum([(atoms, 1)])
        if (quotient := _exact_quotient(dividend, bare)) is not None:
            return quotient // coefficient
    (low, high), text = bounds(dividend), f"{_operand_text(dividend)}//{_operand_text(divisor)}"
    low, high = (0, high) if min(low, divisor.low) >= 0 else (-math.inf, math.inf)
    return _applied("//", (dividend, divisor), text, low, high)


def _exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Long division. Terms are sorted by degree, so each step removes the leading one."""
    quotient: Size = 0
    factors, step = _terms(divisor)[0]
    for _ in range(_PROOF_STEPS):
        if dividend == 0:
            return quotient
        atoms, coefficient = _terms(dividend)[0]
        rest = list(atoms)
        if coefficient % step or any(atoms.count(it) < factors.count(it) for it in factors):
            break
        for factor in factors:
            rest.remove(factor)
        part = _sum([(tuple(rest), coefficient // step)])
        quotient, dividend = quotient + part, dividend - part * divisor
    return None


def _by_number(dividend: Size, divisor: int) -> Size:
    if isinstance(dividend, int):
        return dividend // divisor
    if divisor == 1:
        return dividend
    if divisor < 0:
        return -dividend // -divisor
    for function in "min", "max":
        if len(cases := _operands(function, dividend)) > 1:
            return reduce(FUNCTIONS[function], [case // divisor for case in cases])
    whole = _sum((atoms, coefficient // divisor) for atoms, coefficient in dividend.terms)
    rest = _sum((atoms, coefficient % divisor) for atoms, coefficient in dividend.terms)
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(coefficient for atoms, coefficient in rest.terms if atoms))
    if common > 1:
        return whole + _sum((atoms, n // common) for atoms, n in rest.terms) // (divisor // common)
    for term in rest.terms:
        match term:
            case (Atom(function="//", operands=(inner, int(step))),), 1:
                return whole + (inner + (rest - _sum([term])) * step) // (step * divisor)
    if divisor > _LARGEST:
        return unknown(signed=True)
    low, high = (it if math.isinf(it) else it // divisor for it in bounds(rest))
    return whole + _applied("//", (rest, divisor), f"{_operand_text(rest)}//{divisor}", low, high)


@lru_cache(maxsize=4096)
def is_nonnegative(size: Size) -> bool:
    """Whether `size` is known to be at least 0 for all values of its symbols."""
    return _proves(size, [_PROOF_STEPS])


def _proves(size: Size, steps: list[int]) -> bool:
    """Replace one atom after another by what bounds it."""
    if isinstance(size, int) or size.low >= 0 or size.high < 0 or steps[0] <= 0:
        return bounds(size)[0] >= 0
    steps[0] -= 1
    for term in size.terms:
        match term:
            case (Atom(function="min" | "max" as function, operands=operands),), n:
                rest, needs_all = size - _sum([term]), (function == "min") == (n > 0)
                cases = (_proves(rest + n * it, steps) for it in operands)
                return all(cases) if needs_all else any(cases)
            case (Atom(function="//", operands=(inner, int(step))),), n:
                # An integer above -1 is at least 0.
                scaled = (size - _sum([term])) * step + n * (inner - (step - 1) * (n > 0))
                return _proves(scaled + step - 1, steps)
    return False


def _operands(function: str, size: Size) -> Sequence[Size]:
    """Return what `size` is the `function` of. A number that is added to it is moved inside."""
    match _terms(size):
        case (((atom,), 1),) if atom.function == function:
            return atom.operands
        case ((atom,), 1), ((), shift) if atom.function == function != "broadcast":
            return [operand + shift for operand in atom.operands]
    return [size]


def _chosen(
    function: str,
    sizes: Iterable[Size],
    beats: Callable[[Size, Size], bool],
    picks: tuple[Callable[..., float], Callable[..., float]],
) -> Size:
    kept: list[Size] = []
    flat = {operand for size in sizes for operand in _operands(function, size)}
    for size in sorted(flat, key=lambda it: (isinstance(it, int), _spelled(it))):
        if not any(beats(other, size) for other in kept):
            kept = [*(other for other in kept if not beats(size, other)), size]
        if len(kept) > _MOST_OPERANDS:
            return unknown(signed=function != "broadcast")
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    text = f"{function}({', '.join(map(_spelled, kept))})"
    return _applied(function, kept, text, picks[0](lows), picks[1](highs))


def minimum(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return _chosen("min", (a, b), lambda x, y: is_nonnegative(y - x), (min, min))


def maximum(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return _chosen("max", (a, b), lambda x, y: is_nonnegative(x - y), (max, max))


def broadcast(a: Size, b: Size) -> Size:
    """Return the size that two sizes broadcast to, given that they do: 0 and 1 give 0."""
    if b in (1, a) or (isinstance(a, int) and a != 1):
        return a
    if a == 1 or isinstance(b, int):
        return b
    return _chosen("broadcast", (a, b), _is_never_stretched, (min, max))


def _is_never_stretched(size: Size, other: Size) -> bool:
    """Whether `size` is 1 only where `other` is too."""
    atom = size.atom if isinstance(size, SymInt) else None
    if atom is None or atom.function:
        return is_nonnegative(size - 2)
    try:
        return substitute(other, dict.fromkeys(atom.symbols, 1)) == 1
    except ZeroDivisionError:
        return False


FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "//": _divided,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replace the symbols that `values` names. With ints for them all, the result is an int."""
    if isinstance(size, int) or values.keys().isdisjoint(size.symbols):
        return size
    total: Size = 0
    for atoms, coefficient in size.terms:
        product: Size = coefficient
        for atom in atoms:
            product *= _substituted(atom, values)
        total += product
    return total


def _substituted(atom: Atom, values: Mapping[str, Size]) -> Size:
    if not atom.function:
        return values.get(min(atom.symbols), _sum([((atom,), 1)]))
    return reduce(FUNCTIONS[atom.function], [substitute(it, values) for it in atom.operands])


def match_sizes(
    declared: Sequence[Size | None], actual: Sequence[int], values: dict[str, int]
) -> bool:
    """Whether a shape fits `declared`. Symbols that stand alone there are added to `values`.

    An expression is not compared while one of its symbols has no value.
    """
    if len(declared) != len(actual):
        return False
    pairs = [(want, size) for want, size in zip(declared, actual, strict=True) if want is not None]
    for want, size in pairs:
        if isinstance(want, SymInt) and want.atom and not want.atom.function:
            values.setdefault(min(want.symbols), size)
    try:
        found = [(substitute(want, values), size) for want, size in pairs]
    except ZeroDivisionError:
        return False
    return all(want == size for want, size in found if isinstance(want, int))
