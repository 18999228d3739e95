"""Operators that old archives call and torch no longer has, as functions in archive source."""

from __future__ import annotations

_TRANSFORM = """
def {name}(self: Tensor, signal_ndim: int, normalized: bool=False) -> Tensor:
  signal = torch.view_as_complex(torch.contiguous(self))
  dims, norm = __upgraders__.fft_options(signal_ndim, normalized)
  return torch.view_as_real(torch.fft_{name}n(signal, None, dims, norm))
"""
_EXTREMES = """
def {name}_values(self: Tensor, dim: List[int], keepdim: bool=False) -> Tensor:
  return torch.a{name}(self, dim, keepdim)
"""
SOURCE = """
def shape(a: Tensor) -> List[int]:
  return torch.size(a)
def list_with_default(sizes: List[int], defaults: List[int]) -> List[int]:
  return sizes
def frobenius_norm(self: Tensor) -> Tensor:
  return torch.linalg_vector_norm(self)
def fft_options(signal_ndim: int, normalized: bool) -> Tuple[List[int], str]:
  if normalized:
    norm = "ortho"
  else:
    norm = "backward"
  return (torch.slice([-3, -2, -1], torch.neg(signal_ndim)), norm)
def rfft(self: Tensor, signal_ndim: int, normalized: bool=False, onesided: bool=True) -> Tensor:
  dims, norm = __upgraders__.fft_options(signal_ndim, normalized)
  if onesided:
    spectrum = torch.fft_rfftn(self, None, dims, norm)
  else:
    spectrum = torch.fft_fftn(self, None, dims, norm)
  return torch.view_as_real(spectrum)
def irfft(self: Tensor, signal_ndim: int, normalized: bool=False, onesided: bool=True,
    signal_sizes: List[int]=[]) -> Tensor:
  spectrum = torch.view_as_complex(torch.contiguous(self))
  dims, norm = __upgraders__.fft_options(signal_ndim, normalized)
  last = torch.size(spectrum, -1)
  if torch.gt(torch.len(signal_sizes), 0):
    last = signal_sizes[-1]
  else:
    if onesided:
      last = torch.sub(torch.mul(last, 2), 1)
    else:
      pass
  sizes = torch.add(torch.slice(torch.size(spectrum), torch.neg(signal_ndim), -1), [last])
  return torch.fft_irfftn(spectrum, sizes, dims, norm)
def symeig(self: Tensor, eigenvectors: bool=False, upper: bool=True) -> Tuple[Tensor, Tensor]:
  if upper:
    values, vectors = torch.linalg_eigh(self, "U")
  else:
    values, vectors = torch.linalg_eigh(self, "L")
  if eigenvectors:
    pass
  else:
    vectors = torch.new_empty(vectors, [0])
  return (values, vectors)
"""
SOURCE += "".join(_TRANSFORM.format(name=name) for name in ("fft", "ifft"))
SOURCE += "".join(_EXTREMES.format(name=name) for name in ("max", "min"))

_NAMES = "fft ifft irfft list_with_default max_values min_values rfft symeig"
_RETIRED = frozenset(["prim::shape", *(f"aten::{name}" for name in _NAMES.split())])


def is_retired(operator: str, argument_count: int) -> bool:
    """Whether a call is of the function in `SOURCE` that has the operator's own name."""
    return operator in _RETIRED or (operator, argument_count) == ("aten::frobenius_norm", 1)
