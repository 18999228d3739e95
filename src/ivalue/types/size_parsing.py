"""Read sizes from text, such as `2*n + (m + 1)//2`. Nothing is evaluated as Python."""

from __future__ import annotations

from functools import reduce

from ivalue.stored import stable_name
from ivalue.types.lexer import Lexer
from ivalue.types.sizes import FUNCTIONS, LONGEST_TEXT, Size, symbol, unknown


@stable_name()
def parse_size(text: str) -> Size:
    """Parse what `str` gives for a size."""
    lexer = Lexer(text)
    size = unknown(signed=True) if lexer.accept("*") else read_size(lexer)
    lexer.expect_end()
    return size


def read_size(lexer: Lexer) -> Size:
    """Read one size at the lexer's position."""
    start = lexer.start
    try:
        return _Reader(lexer).sum()
    except ZeroDivisionError:
        raise lexer.error("this size is divided by zero", start) from None


class _Reader:
    def __init__(self, lexer: Lexer) -> None:
        self._lexer, self._operands, self._depth = lexer, 0, 0

    def sum(self) -> Size:
        total = self._product()
        while self._lexer.text in ("+", "-"):
            total += (1 if self._lexer.advance() == "+" else -1) * self._product()
        return total

    def _product(self) -> Size:
        lexer, product = self._lexer, self._operand()
        while lexer.text in ("*", "/", "%"):
            mark = lexer.advance()
            if mark == "/":
                lexer.expect("/")
                product //= self._operand()
            else:
                product = product * self._operand() if mark == "*" else product % self._operand()
        return product

    def _operand(self) -> Size:
        self._operands += 1
        self._depth += 1
        if self._operands > LONGEST_TEXT or self._depth > LONGEST_TEXT // 4:
            raise self._lexer.error("this size is too long")
        size = self._primary()
        self._depth -= 1
        return size

    def _primary(self) -> Size:
        lexer = self._lexer
        if lexer.accept("-"):
            return -self._operand()
        if lexer.accept("("):
            size = self.sum()
        elif lexer.kind != "name":
            return lexer.integer()
        elif (name := lexer.advance()) != "int" and name not in FUNCTIONS:
            return symbol(name)
        else:
            lexer.expect("(")
            if name != "int":
                first = self.sum()
                lexer.expect(",")
                return reduce(FUNCTIONS[name], lexer.separated(self.sum, ")"), first)
            size = symbol(lexer.take("name"), signed=True)
        lexer.expect(")")
        return size
