"""Devices, streams and sizes: the small values that stand in for torch's own."""

from __future__ import annotations

import re
from typing import Any, NoReturn, Self

from ivalue.errors import ConversionError, describe
from ivalue.stored import stable_name

# Every type that torch knows, and the names that vendors give its private-use slot.
_DEVICE_TYPES = (
    "cpu|cuda|ipu|xpu|mkldnn|opengl|opencl|ideep|hip|ve|fpga|maia|xla|lazy|vulkan|mps|meta|hpu|"
    "mtia|privateuseone|npu|mlu|musa|gcu|sdaa|ort|mlc|msnpu|tpu|neuron"
)
_DEVICE = re.compile(rf"({_DEVICE_TYPES})(?::(0|[1-9][0-9]{{0,3}}))?")


class _Frozen:
    """Immutable, and compared, hashed and pickled by the fields in `__match_args__`."""

    __slots__ = ("_values",)
    __match_args__: tuple[str, ...] = ()
    _values: tuple[object, ...]

    @classmethod
    def _make(cls, *fields: object) -> Self:
        made = object.__new__(cls)
        object.__setattr__(made, "_values", fields)
        for name, value in zip(cls.__match_args__, fields, strict=True):
            object.__setattr__(made, name, value)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Frozen) and self._values == other._values

    def __hash__(self) -> int:
        return hash(self._values)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable")


@stable_name("ivalue")
class Device(_Frozen):
    """Where a tensor lives: `Device("cuda:1")`, `Device("cuda", 1)`, or from a `torch.device`."""

    __slots__ = ("index", "type")
    __match_args__ = ("type", "index")
    type: str
    index: int | None

    def __new__(cls, type: object, index: int | None = None) -> Self:
        is_device = type.__class__.__name__ in ("Device", "device")
        text = str(type) if is_device else type
        match = _DEVICE.fullmatch(text) if isinstance(text, str) else None
        if match is None:
            raise ConversionError(f"expected a device such as 'cuda:0', got {describe(type)}")
        if index is None:
            return cls._make(match[1], None if match[2] is None else int(match[2]))
        if match[2] is not None or index.__class__ is not int or not 0 <= index < 10_000:
            raise ConversionError(f"expected one device index from 0 up, got {describe(index)}")
        return cls._make(match[1], index)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"


CPU = Device("cpu")


@stable_name("ivalue")
class Stream(_Frozen):
    """A queue of work on a device, by its number."""

    __slots__ = ("device", "stream_id")
    __match_args__ = ("device", "stream_id")
    device: Device
    stream_id: int

    def __new__(cls, device: object = CPU, stream_id: int = 0) -> Self:
        if not isinstance(stream_id, int):
            raise ConversionError(f"expected the number of a stream, got {describe(stream_id)}")
        return cls._make(Device(device), stream_id)

    def __repr__(self) -> str:
        return f"Stream({str(self.device)!r}, {self.stream_id})"


@stable_name("ivalue")
class Size(tuple[int, ...]):
    """A tuple that was a `torch.Size`, and is saved as one."""

    __slots__ = ()
