"""Drop the tensors that a damaged file does not hold whole."""

from __future__ import annotations

from typing import Any

from ivalue.api.conversion.filters import Filter
from ivalue.api.conversion.left_out import Path
from ivalue.errors import FormatError
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.tensor_record import TensorRecord


class DamageFilter(Filter):
    def __init__(self, base: Path) -> None:
        super().__init__(base, keeps=False)
        self._faults: dict[int, str] = {}

    def matches(self, name: str, value: Any) -> bool:
        try:
            _check(value)
        except FormatError as fault:
            self._faults[id(value)] = str(fault.args[0])
            return True
        return False

    def reason(self, value: Any) -> str:
        return self._faults[id(value)]


def _check(value: Any) -> None:
    """Raise unless a tensor has its last element, and passes its CRC if the format has them."""
    if isinstance(value, TensorRef):
        value.check()
        value.read_box(tuple(range(size)[-1:] for size in value.shape))
    elif isinstance(value, TensorRecord):
        for part in value.parts:
            _check(part)
