"""What stands for a value of the program while its ONNX graph is written.

| In the program | Here |
|---|---|
| a dense tensor | a `Var` |
| an int, float or bool that only a run knows | a `Var` without dimensions: int64, float64, bool |
| a list or tuple of fixed length | a list or tuple of these |
| a list that a run builds or changes | a `RunList` |
| a complex or quantized tensor | a `Composite` |
| any other constant, such as packed weights | itself |
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size

if TYPE_CHECKING:
    import numpy as np

Dims: TypeAlias = tuple[Size | None, ...]
PARTS = {DType.complex64: DType.float32, DType.complex128: DType.float64}
"""The dtype of the parts of each complex dtype."""


class Unsupported(Exception):
    """A call cannot be written in ONNX. The text says why."""


class Raised(Exception):
    """The block that is being written always raises. The text is the model's message."""


class _Writer(Protocol):
    def op(self, kind: str, /, *inputs: Any) -> Var: ...


def _binary(kind: str, *, swapped: bool = False) -> Callable[[Var, Any], Var]:
    return lambda x, y: x.writer.op(kind, y, x) if swapped else x.writer.op(kind, x, y)


class Var:
    """A value of the ONNX graph. Its Python operators are ONNX's, but `//` rounds down."""

    __slots__ = (
        "constant",
        "dims",
        "dtype",
        "is_guessed",
        "is_nonnegative",
        "is_sequence",
        "name",
        "text",
        "writer",
    )
    __array_ufunc__ = None

    def __init__(self, writer: _Writer, dtype: DType, dims: Dims | None = None) -> None:
        self.writer: Any = writer
        self.dtype, self.dims = dtype, dims
        """The arguments of a rule have `dims`. What a rule makes has none."""
        self.constant: np.ndarray[Any, Any] | None = None
        self.name: str | None = None
        """What it is to be called, if that name is free."""
        self.text: str | None = None
        """What it holds if it is a constant string, which only an output can be."""
        self.is_guessed = False
        """It is a loop's sequence that starts empty, whose first item will tell its dtype."""
        self.is_sequence = self.is_nonnegative = False

    @property
    def shape(self) -> list[Size | None]:
        if self.dims is None:
            raise Unsupported("the rank of a tensor is not known before the run")
        return list(self.dims)

    @property
    def rank(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __mod__, __rmod__ = _binary("Mod"), _binary("Mod", swapped=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __matmul__, eq = map(_binary, ("And", "Or", "MatMul", "Equal"))

    def __floordiv__(self, other: Any) -> Var:
        return _floor_divided(self, other)

    def __rfloordiv__(self, other: Any) -> Var:
        return _floor_divided(other, self)

    def __neg__(self) -> Var:
        result: Var = self.writer.op("Neg", self)
        return result

    def __invert__(self) -> Var:
        result: Var = self.writer.op("Not", self)
        return result

    def __bool__(self) -> NoReturn:
        raise Unsupported("one of its options is not known before the run")

    __index__ = __float__ = __bool__

    def __repr__(self) -> str:
        return f"<Var {self.dtype.name}{'' if self.dims is None else list(self.dims)}>"


def is_nonnegative(number: Any) -> bool:
    return number.is_nonnegative if isinstance(number, Var) else bool(number >= 0)


def _floor_divided(x: Any, y: Any) -> Var:
    """For ints. ONNX's division rounds towards zero."""
    result: Var = (x if is_nonnegative(x) and is_nonnegative(y) else x - x % y) / y
    return result


class Composite(ABC):
    """A tensor of a kind that ONNX lacks. Its operators have rules of their own."""

    @abstractmethod
    def packed(self) -> Var:
        """Return the one value that it passes through a branch or a loop in."""

    @abstractmethod
    def unpacked(self, var: Var) -> Composite:
        """Return the tensor like this one whose `packed` value is `var`."""

    def is_like(self, other: Any) -> bool:
        """Whether `unpacked` would make `other` of its `packed` value."""
        return type(other) is type(self)

    def set_dims(self, dims: Dims) -> None:  # noqa: B027
        """Take note of the shape that the program gives it."""


class Complex(Composite):
    """`pair` has the two parts in a last dimension, as complex inputs and outputs have them."""

    def __init__(self, real: Var, imag: Var, pair: Var | None = None) -> None:
        self.real, self.imag, self._pair = real, imag, pair

    @classmethod
    def of_pair(cls, pair: Var) -> Complex:
        real, imag = (pair.writer.select(pair, -1, at) for at in (0, 1))
        result = cls(real, imag, pair)
        if pair.dims is not None:
            result.set_dims(pair.dims[:-1])
        return result

    def packed(self) -> Var:
        if self._pair is not None:
            return self._pair
        g = self.real.writer
        parts = [g.op("Unsqueeze", it, [-1]) for it in (self.real, self.imag)]
        pair: Var = g.op("Concat", *parts, axis=-1)
        pair.dims = None if self.real.dims is None else (*self.real.dims, 2)
        return pair

    def unpacked(self, var: Var) -> Complex:
        return Complex.of_pair(var)

    def set_dims(self, dims: Dims) -> None:
        for part in self.real, self.imag:
            part.dims = dims if part.dims is None else part.dims


class RunList:
    """A list whose `content` is an ONNX sequence of tensors, a vector of numbers, or a plain list.

    A change gives it new content. `twins` are lists that a branch or a loop may have made the same
    object as this one, so that the change leaves their content in doubt.
    """

    def __init__(self, content: Var | list[Any]) -> None:
        self.content = content
        self.twins: list[RunList] = []
        self.is_in_doubt = False

    def read(self) -> Var | list[Any]:
        if self.is_in_doubt:
            raise Unsupported("only a run knows whether the list is one that has been changed")
        return self.content

    def write(self, content: Var | list[Any]) -> RunList:
        self.content = content
        for twin in self.twins:
            twin.is_in_doubt = True
        return self


class Opaque:
    """A value with no form in ONNX, such as the text of a message. Only using it is refused."""

    def __init__(self, what: str | None, text: str = "") -> None:
        self.text = text
        """The parts of a message that never differ."""
        self.what = what
        """None where a refusal has been noted already, or where no run reads the value."""
