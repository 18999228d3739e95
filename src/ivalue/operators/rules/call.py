"""The abstract arguments of one call, as a rule reads them.

Reading what is not known raises UndecidedError, so a rule is written as if all were known.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ivalue.operators.abstract import Abstract, NumberTensor
from ivalue.operators.dims import wrap_dim
from ivalue.operators.schemas import Schema
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import TensorType, Type
from ivalue.types.sizes import Size, SymInt, UndecidedError, unknown

Shape = Sequence[Size]
Key = str | int
"""The name or position of an argument."""

NUMBER_DTYPES: dict[type, DType] = {
    bool: DType.bool,
    int: DType.int64,
    float: DType.float64,
    complex: DType.complex128,
}
_NUMBER_CLASSES: dict[Type, type] = {
    model.BOOL: bool,
    model.INT: int,
    model.FLOAT: float,
    model.COMPLEX: complex,
}


class Tensor:
    """A tensor argument. A size that its type leaves open is an `unknown()` here."""

    def __init__(self, type: TensorType, value: Size | None = None) -> None:
        self.known_dtype, self.value = type.dtype, value
        self.known_shape: Shape | None = None
        if type.shape is not None:
            self.known_shape = tuple(unknown() if it is None else it for it in type.shape)

    @property
    def dtype(self) -> DType:
        if self.known_dtype is None:
            raise UndecidedError("a dtype")
        return self.known_dtype

    @property
    def shape(self) -> list[Size]:
        """A new list each time."""
        if self.known_shape is None:
            raise UndecidedError("a rank")
        return list(self.known_shape)

    @property
    def rank(self) -> int:
        return len(self.shape)


def _read(value: Abstract) -> Any:
    if isinstance(value, TensorType):
        return Tensor(value)
    if isinstance(value, NumberTensor):
        return Tensor(value.type, value.value)
    if isinstance(value, list):
        return list(map(_read, value))
    return unknown(signed=True) if value is model.INT else value


def _known(value: Any, open_sorts: tuple[type, ...]) -> Any:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, open_sorts):
            raise UndecidedError("an argument")
    return value


def number_class(value: Any) -> type:
    """Return bool, int, float or complex for a number, known or not."""
    found = _NUMBER_CLASSES.get(value) if isinstance(value, Type) else type(value)
    if found is not SymInt and found not in NUMBER_DTYPES:
        raise UndecidedError("the type of a number")
    return int if found is SymInt else found


def as_tensor(value: Any) -> Tensor:
    """Return a tensor argument, for which a number may stand."""
    if isinstance(value, Tensor):
        return value
    return Tensor(TensorType(NUMBER_DTYPES[number_class(value)], ()))


class Call:
    """`call[key]` is a constant argument. `dtype`, `shape` and `rank` are those of the first."""

    def __init__(self, schema: Schema, arguments: Sequence[Abstract]) -> None:
        self.schema, self.arguments = schema, arguments
        self._values: dict[Key, Any] = dict(enumerate(map(_read, arguments)))
        for at, declared in enumerate(schema.arguments[: len(arguments)]):
            value = self._values[at]
            if declared.num_elements > 0 and isinstance(value, int | SymInt):
                value = [value] * declared.num_elements
            self._values[at] = self._values[declared.name] = value

    def __contains__(self, key: Key) -> bool:
        return key in self._values

    def __getitem__(self, key: Key) -> Any:
        return _known(self._values[key], (Type, SymInt, Tensor))

    def get(self, key: Key, default: Any = None) -> Any:
        """Return a constant, or `default` if it is None or this overload lacks it."""
        return default if self._values.get(key) is None else self[key]

    def raw(self, key: Key) -> Any:
        """Return an argument, known or not; None if this overload lacks it."""
        return self._values.get(key)

    def size(self, key: Key) -> Any:
        """Return an int, a list of ints or None, where ints may be symbolic."""
        return _known(self._values.get(key), (Type, Tensor))

    def has(self, key: Key) -> bool:
        """Whether an optional argument is given."""
        value = self._values.get(key)
        if isinstance(value, Type) and model.NONE.is_subtype_of(value):
            raise UndecidedError("whether an argument is None")
        return value is not None

    def tensor(self, key: Key) -> Tensor:
        return as_tensor(self._values[key])

    def tensors(self, key: Key = 0) -> list[Any]:
        """Return a list of tensors, or of tensors and None."""
        found: list[Any] = _known(self._values[key], (Type,))
        return found

    def dim(self, key: Key = "dim", extra: int = 0) -> int:
        """Return a dimension of the first argument, or of one with `extra` more, from the front."""
        return wrap_dim(self[key], self.rank + extra)

    @property
    def dtype(self) -> DType:
        return self.tensor(0).dtype

    @property
    def shape(self) -> list[Size]:
        return self.tensor(0).shape

    @property
    def rank(self) -> int:
        return len(self.shape)
