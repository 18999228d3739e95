"""Keep the meaning that operators had when an archive was written.

Torch raises the version of an archive whenever it uses an operator whose meaning has changed, so
a lower version asks for the old meaning.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from ivalue.script import retired
from ivalue.script.declarations import SourceFunction, SourceTable
from ivalue.script.syntax import SourceFile
from ivalue.types.model import Type

QUALIFIER = "__upgraders__"

DEFAULT_STEPS = 100
STEPS_REQUIRED_SINCE = {"aten::linspace": 8, "aten::logspace": 9}

_TRUE_DIVISION_SINCE, _FULL_INFERS_DTYPE_SINCE = 4, 5
# Torch began to refuse stft without return_complex, and raised no version for that.
_ANY_VERSION = 11

_DIVISION = """
def {name}(self: Tensor, other: {other}{out_parameter}) -> Tensor:
  if torch.__or__(torch.is_floating_point(self), {is_floating}):
    quotient = torch.{operator}(self, other{out})
  else:
    quotient = torch.{operator}(self, other, rounding_mode="trunc"{out})
  return quotient
"""
_FULL = """
def full(size: List[int], fill_value: number, dtype: Optional[int], layout: Optional[int],
    device: Optional[Device], pin_memory: Optional[bool]) -> Tensor:
  if torch.__is__(dtype, None):
    filled = torch.full(size, float(fill_value), layout=layout, device=device, \
pin_memory=pin_memory)
  else:
    filled = torch.full(size, fill_value, dtype=dtype, layout=layout, device=device, \
pin_memory=pin_memory)
  return filled
"""
_STFT_OPTIONS = "n_fft, hop_length, win_length, window, normalized, onesided"
_STFT = f"""
def stft(self: Tensor, n_fft: int, hop_length: Optional[int], win_length: Optional[int],
    window: Optional[Tensor], normalized: bool, onesided: Optional[bool],
    return_complex: Optional[bool], align_to_window: Optional[bool]) -> Tensor:
  if torch.__is__(return_complex, None):
    if torch.__is__(window, None):
      is_complex = torch.is_complex(self)
    else:
      has_complex_window = torch.is_complex(unchecked_cast(Tensor, window))
      is_complex = torch.__or__(torch.is_complex(self), has_complex_window)
    spectrum = torch.stft(self, {_STFT_OPTIONS}, True, align_to_window)
    if is_complex:
      result = spectrum
    else:
      result = torch.view_as_real(spectrum)
  else:
    result = torch.stft(self, {_STFT_OPTIONS}, return_complex, align_to_window)
  return result
"""

# By overload: the version that changed it, and the function that does what it did before.
_UPGRADERS = {
    "aten::div.Tensor": (_TRUE_DIVISION_SINCE, "div_tensor"),
    "aten::div.Scalar": (_TRUE_DIVISION_SINCE, "div_scalar"),
    "aten::div_.Tensor": (_TRUE_DIVISION_SINCE, "div__tensor"),
    "aten::div_.Scalar": (_TRUE_DIVISION_SINCE, "div__scalar"),
    "aten::div.out": (_TRUE_DIVISION_SINCE, "div_out"),
    "aten::full": (_FULL_INFERS_DTYPE_SINCE, "full"),
    "aten::stft": (_ANY_VERSION, "stft"),
}


def _division(operator: str, form: str) -> str:
    is_floating = "torch.is_floating_point(other)"
    if form == "scalar":
        is_floating = "isinstance(other, float)"
    elif form == "out":
        is_floating = f"torch.__or__({is_floating}, torch.is_floating_point(out))"
    return _DIVISION.format(
        name=f"{operator}_{form}",
        operator=operator,
        other="number" if form == "scalar" else "Tensor",
        is_floating=is_floating,
        out_parameter=", out: Tensor" if form == "out" else "",
        out=", out=out" if form == "out" else "",
    )


@cache
def definitions() -> SourceTable:
    """Return the upgraders, which are written in the language of current archives."""
    forms = [(operator, form) for operator in ("div", "div_") for form in ("tensor", "scalar")]
    text = "".join(_division(*form) for form in [*forms, ("div", "out")])
    text += _FULL + _STFT + retired.SOURCE
    return SourceTable({QUALIFIER: SourceFile("<upgraders>", text)}, _ANY_VERSION)


def find_function(table: SourceTable, name: str) -> SourceFunction | None:
    """Return a function that a graph of `table` calls, be it the archive's or an upgrader."""
    return (definitions() if name.startswith(QUALIFIER) else table).find_function(name)


def find_upgrader(overload: str | None, version: int) -> SourceFunction | None:
    """Return the function that stands for `overload` in an archive of `version`, if any does."""
    changed_in, name = _UPGRADERS.get(overload or "", (0, ""))
    return definitions().find_function(f"{QUALIFIER}.{name}") if version < changed_in else None


def find_replacement(operator: str, types: Sequence[Type]) -> SourceFunction | None:
    """Return the function that stands for an operator which torch no longer has, if any does."""
    name = retired.replacement_of(operator, types)
    return None if name is None else definitions().find_function(f"{QUALIFIER}.{name}")
