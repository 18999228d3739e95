"""Torch's classes of packed weights, which quantized and mobile models hold as attributes.

Here each one keeps the state that torch saves for it, unpacked. Loading only checks that state's
form; a kernel prepares the weights when it first meets them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from ivalue.errors import ConversionError, describe
from ivalue.stored import stable_name
from ivalue.tensors.basics import is_tensor
from ivalue.values.class_registry import RegisteredClass, add_class

T = TypeVar("T")
Test = Callable[[Any], bool]


def _is(kind: type) -> Test:
    return lambda value: isinstance(value, kind)


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _list_of(test: Test, *lengths: int) -> Test:
    def passes(value: Any) -> bool:
        return isinstance(value, list) and len(value) in lengths and all(map(test, value))

    return passes


_BIAS = _optional(is_tensor)
_BOUND = _optional(lambda value: isinstance(value, int | float))
_PAIR = _list_of(_is(int), 1, 2)


class Packed:
    """Base of the classes. `state` is a tuple whose items pass the tests of one of `forms`."""

    forms: ClassVar[tuple[tuple[Test, ...], ...]]
    state: tuple[Any, ...]

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            qualified = f"__torch__.torch.classes.{name}"
            methods = cls.__getstate__, cls, cls.__setstate__
            add_class(RegisteredClass(cls, qualified, "custom_class", *methods))

    def __init__(self, state: Any) -> None:
        self.__setstate__(state)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.state

    def __setstate__(self, state: Any) -> None:
        if not isinstance(state, tuple) or not any(
            len(form) == len(state)
            and all(test(item) for test, item in zip(form, state, strict=True))
            for form in self.forms
        ):
            raise ConversionError(f"{describe(state)} is not the state of {type(self).__name__}")
        self.state = state
        self._prepared: dict[object, Any] = {}

    def prepared(self, prepare: Callable[..., T], *options: object) -> T:
        """Return `prepare(self, *options)`, which is called once."""
        found: T | None = self._prepared.get((prepare, options))
        if found is None:
            found = self._prepared[prepare, options] = prepare(self, *options)
        return found


@stable_name()
class PackedLinear(Packed, name="quantized.LinearPackedParamsBase"):
    """A weight, quantized or to be rounded to half precision, and a bias."""

    forms = ((is_tensor, _BIAS),)

    def unpack(self) -> tuple[Any, Any]:
        return self.state

    def bias(self) -> Any:
        return self.state[1]


class ConvOptions(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    output_padding: list[int]
    groups: int
    transpose: bool


class PackedConv(Packed):
    """A quantized convolution, in any of the three versions of its state."""

    rank: ClassVar[int]
    _numbers = _list_of(is_tensor, 2, 3)
    forms = (
        (is_tensor, _BIAS, _numbers, _numbers, _numbers, is_tensor),
        (_is(str), _list_of(is_tensor, 2), _list_of(_BIAS, 0, 1)),
        (_is(int), _list_of(_is(int), 11, 15), _list_of(_BIAS, 3)),
    )

    @classmethod
    def pack(cls, weight: Any, bias: Any, options: ConvOptions) -> Self:
        numbers = np.hstack([cls.rank, *options]).astype(np.int16)
        return cls(("2", [numbers, weight], [bias]))

    def unpack(self) -> tuple[Any, Any]:
        version, second, third = self.state[:3]
        if isinstance(version, str):
            return second[1], third[0] if third else None
        return (third[1], third[2]) if isinstance(version, int) else (version, second)

    def options(self) -> ConvOptions:
        rank, (version, second, *rest) = self.rank, self.state
        if isinstance(version, str):
            numbers = second[0][: 4 * rank + 4].tolist()
        elif isinstance(version, int):
            numbers = second
        else:
            sizes = [int(number[0]) for part in rest[:3] for number in part]
            numbers = [rank, *sizes, *[0] * rank, int(rest[3][0]), 0]
        if len(numbers) != 4 * rank + 3 or numbers[0] != rank:
            raise ConversionError(f"expected the options of a convolution of {rank} dimensions")
        stride, padding, dilation, extra = (numbers[1 + at * rank :][:rank] for at in range(4))
        return ConvOptions(stride, padding, dilation, extra, numbers[-2], bool(numbers[-1] & 1))

    def weight(self) -> Any:
        return self.unpack()[0]

    def bias(self) -> Any:
        return self.unpack()[1]


@stable_name()
class PackedConv2d(PackedConv, name="quantized.Conv2dPackedParamsBase"):
    """Also holds a convolution of one dimension, with a height of 1."""

    rank = 2


@stable_name()
class PackedConv3d(PackedConv, name="quantized.Conv3dPackedParamsBase"):
    rank = 3


@stable_name()
class PackedEmbedding(Packed, name="quantized.EmbeddingPackedParamsBase"):
    """A version, a table quantized row by row, no floats, and the bits of an element."""

    forms = ((_is(int), _list_of(is_tensor, 1), _is(list), _list_of(_is(int), 1)),)

    def unpack(self) -> Any:
        return self.state[1][0]


@stable_name()
class PackedCell(Packed, name="rnn.CellParamsBase"):
    """A kind, the biases, no floats, `reduce_range`, and the input's and the state's weights."""

    forms = ((_is(str), _is(list), _is(list), _is(list), _list_of(_is(PackedLinear), 0, 2)),)


@stable_name()
class MobileLinear(Packed, name="xnnpack.LinearOpContext"):
    """A weight, a bias and the bounds of the output."""

    forms = ((is_tensor, _BIAS, _BOUND, _BOUND),)


@stable_name()
class MobileConv(Packed, name="xnnpack.Conv2dOpContext"):
    """A weight, a bias, stride, padding, dilation, groups and the bounds of the output."""

    forms = ((is_tensor, _BIAS, _PAIR, _PAIR, _PAIR, _is(int), _BOUND, _BOUND),)


@stable_name()
class MobileTransposedConv(Packed, name="xnnpack.TransposeConv2dOpContext"):
    """As `MobileConv`, with the output padding after the padding."""

    forms = ((is_tensor, _BIAS, _PAIR, _PAIR, _PAIR, _PAIR, _is(int), _BOUND, _BOUND),)
