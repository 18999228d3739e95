"""What a rule computes with. Each operation on a handle adds nodes to the graph being built.

| Handle | Stands for |
|---|---|
| `Tensor` | a dense tensor of known dtype and rank |
| `SymInt` | an int that only a run knows |
| `Unknown` | any other value that only a run knows |
| a list or tuple of handles | a list or tuple of that length |
| anything else | itself |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from math import prod
from typing import Any, NoReturn, TypeAlias

from ivalue.ir.nodes import Value
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import ListType, TensorType, TupleType, Type
from ivalue.types.relations import erase, optional
from ivalue.types.sizes import Size, SymInt, UndecidedError
from ivalue.values.inference import infer

Handle: TypeAlias = Any
Number: TypeAlias = Any
"""A Python number, a `SymInt`, or an `Unknown` number."""
Operand: TypeAlias = Any
"""A `Tensor` or a number."""
Shape: TypeAlias = list[Size]

BUILDER: ContextVar[Any] = ContextVar("builder")
"""The `Builder` that the running rule adds to."""


def call(name: str, /, *args: Handle, **kwargs: Handle) -> Any:
    """Add a call of an operator, as in `call("zeros", [n, 3], dtype=x.dtype)`.

    The namespace is `aten` unless one is given. The arguments choose the overload unless the name
    does, as "sum.dim_IntList" and "sum." do.
    """
    return BUILDER.get().call(name, args, kwargs)


def emit(name: str, /, *args: Handle, **kwargs: Handle) -> Any:
    """As `call`, for arguments that are in the operator's normal form already."""
    return BUILDER.get().call(name, args, kwargs, is_normal=True)


def tensor_op(name: str, /, *args: Handle, **kwargs: Handle) -> Tensor:
    """As `call`, for an operator that gives one tensor."""
    result: Tensor = call(name, *args, **kwargs)
    return result


def emit_tensor(name: str, /, *args: Handle, **kwargs: Handle) -> Tensor:
    """As `emit`, for an operator that gives one tensor."""
    result: Tensor = emit(name, *args, **kwargs)
    return result


class Unknown:
    """A rule that looks at one gives up, and its operator is left as it is."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value

    def _refuse(self, *ignored: object) -> NoReturn:
        raise UndecidedError(f"a value of type {self.value.type.schema_str}")

    __bool__ = __eq__ = __index__ = __float__ = __iter__ = __len__ = _refuse
    __hash__ = object.__hash__


def _binary(name: str, *, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, y: tensor_op(name, y, x) if swapped else tensor_op(name, x, y)


class Tensor:
    """Any operator is a method, as in `x.sum([0], True)`. `==` is identity; `eq` compares."""

    __slots__ = ("constant", "dtype", "number", "sizes", "value")
    __array_ufunc__ = None

    def __init__(self, value: Value, dtype: DType, sizes: tuple[Size, ...]) -> None:
        self.value, self.dtype, self.sizes = value, dtype, sizes
        self.constant: Any = None
        """Its array, if that is the same in every run."""
        self.number: Size | None = None
        """Its element, if it is an int64 tensor without dimensions, as traces keep sizes in."""

    @property
    def shape(self) -> Shape:
        """A new list each time."""
        return list(self.sizes)

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def element_count(self) -> Size:
        return size_product(self.shape)

    def call(self, name: str, /, *args: Handle, **kwargs: Handle) -> Any:
        """Apply an operator of any namespace to this tensor and further arguments."""
        return call(name, self, *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: tensor_op(name, self, *args, **kwargs)

    __add__, __radd__ = _binary("add.Tensor"), _binary("add.Tensor", swapped=True)
    __sub__, __rsub__ = _binary("sub.Tensor"), _binary("sub.Tensor", swapped=True)
    __mul__, __rmul__ = _binary("mul.Tensor"), _binary("mul.Tensor", swapped=True)
    __truediv__, __rtruediv__ = _binary("div.Tensor"), _binary("div.Tensor", swapped=True)
    __pow__, __rpow__ = _binary("pow.Tensor_Tensor"), _binary("pow.Tensor_Tensor", swapped=True)
    __floordiv__, __mod__ = _binary("floor_divide."), _binary("remainder.Tensor")
    __lt__, __gt__ = _binary("lt.Tensor"), _binary("lt.Tensor", swapped=True)
    __le__, __ge__ = _binary("le.Tensor"), _binary("le.Tensor", swapped=True)
    __and__, __or__ = _binary("bitwise_and.Tensor"), _binary("bitwise_or.Tensor")
    __matmul__ = _binary("matmul.")

    def __neg__(self) -> Tensor:
        return tensor_op("neg.", self)

    def __invert__(self) -> Tensor:
        return tensor_op("bitwise_not.", self)

    def __bool__(self) -> NoReturn:
        raise UndecidedError("the data of a tensor")

    def __getitem__(self, key: Any) -> Tensor:
        """Index by ints, slices, None and an ellipsis."""
        items = key if isinstance(key, tuple) else (key,)
        result, dim = self, 0
        for item in items:
            if item is Ellipsis:
                dim += self.rank - sum(it is not None and it is not Ellipsis for it in items)
            elif item is None:
                result, dim = result.unsqueeze(dim), dim + 1
            elif isinstance(item, slice):
                result, dim = result.slice(dim, item.start, item.stop, item.step or 1), dim + 1
            else:
                result = result.select(dim, item)
        return result

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{self.shape}>"


class TypedTuple(tuple[Handle, ...]):
    """A tuple that remembers its type, which may have names."""

    type: Type


def typed_tuple(items: list[Handle], type: Type) -> TypedTuple:
    result = TypedTuple(items)
    result.type = type
    return result


def size_product(sizes: Shape) -> Size:
    total: Size = prod(sizes)
    return total


def leaves(handle: Handle) -> Iterator[Handle]:
    """Yield a handle, or all that a list or tuple holds."""
    if isinstance(handle, list | tuple):
        for item in handle:
            yield from leaves(item)
    else:
        yield handle


def is_known(handle: Handle) -> bool:
    """Whether it holds no tensor, and nothing that only a run knows."""
    return not any(isinstance(it, Tensor | SymInt | Unknown) for it in leaves(handle))


def type_of(handle: Handle) -> Type:
    if isinstance(handle, Tensor):
        return TensorType(handle.dtype, handle.sizes)
    if isinstance(handle, Unknown):
        return handle.value.type
    if isinstance(handle, TypedTuple):
        return handle.type
    if isinstance(handle, tuple):
        return TupleType(tuple(map(type_of, handle)))
    if isinstance(handle, list):
        item = next((erase(type_of(it)) for it in handle if it is not None), None)
        has_none = any(it is None for it in handle)
        return ListType(optional(item or model.TENSOR) if has_none else item or model.INT)
    return model.INT if isinstance(handle, SymInt | DType) else infer(handle)[0]
