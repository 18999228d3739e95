"""Operators that old archives call and torch no longer has, as functions in archive source."""

from __future__ import annotations

from collections.abc import Sequence

from ivalue.types.dtypes import DType
from ivalue.types.model import CUSTOM_CLASSES, FLOAT, ClassType, Type

PACKED_LINEAR = ClassType(f"{CUSTOM_CLASSES}quantized.LinearPackedParamsBase")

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
def eig(self: Tensor, eigenvectors: bool=False) -> Tuple[Tensor, Tensor]:
  values, vectors = torch.linalg_eig(self)
  if torch.is_complex(self):
    pass
  else:
    is_second = torch.lt(torch.imag(values), 0)
    vectors = torch.where(is_second, torch.neg(torch.imag(vectors)), torch.real(vectors))
    values = torch.view_as_real(values)
  if eigenvectors:
    pass
  else:
    vectors = torch.new_empty(self, [0])
  return (values, vectors)
def solve(self: Tensor, A: Tensor) -> Tuple[Tensor, Tensor]:
  factors, pivots = torch.linalg_lu_factor(A)
  return (torch.linalg_lu_solve(factors, pivots, self), factors)
def lstsq(self: Tensor, A: Tensor) -> Tuple[Tensor, Tensor]:
  rows, columns, = torch.size(A)
  B = torch.reshape(self, [rows, -1])
  solution = torch.mm(torch.linalg_pinv(A, 0.), B)
  if torch.lt(rows, columns):
    factors, _0 = torch.geqrf(torch.t(A))
    factors = torch.t(factors)
  else:
    factors, _1 = torch.geqrf(A)
    Q, _2 = torch.linalg_qr(A, "complete")
    solution = torch.cat([solution, torch.mm(torch.t(torch.slice(Q, 1, columns)), B)])
  return (solution, factors)
def matrix_rank(self: Tensor, symmetric: bool=False) -> Tensor:
  return torch.linalg_matrix_rank(self, hermitian=symmetric)
def matrix_rank_above(self: Tensor, tol: float, symmetric: bool=False) -> Tensor:
  return torch.linalg_matrix_rank(self, tol, symmetric)
"""
_LAYER, _CELL = PACKED_LINEAR.name, f"{CUSTOM_CLASSES}rnn.CellParamsBase"
SOURCE += f"""
def cells(layers: List[{_LAYER}], dtype: Optional[int]) -> List[{_CELL}]:
  made = annotate(List[{_CELL}], [])
  if torch.__is__(dtype, None):
    is_half = False
  else:
    is_half = torch.eq(unchecked_cast(int, dtype), {DType.float16.code})
  for at in range(torch.floordiv(torch.len(layers), 2)):
    ih = layers[torch.mul(at, 2)]
    hh = layers[torch.add(torch.mul(at, 2), 1)]
    if is_half:
      cell = ops.quantized.make_quantized_cell_params_fp16(ih, hh)
    else:
      b_ih = __upgraders__.bias_of(ih)
      b_hh = __upgraders__.bias_of(hh)
      cell = ops.quantized.make_quantized_cell_params_dynamic(ih, hh, b_ih, b_hh, False)
    _0 = torch.append(made, cell)
  return made
def bias_of(layer: {_LAYER}) -> Tensor:
  weight, bias = ops.quantized.linear_unpack(layer)
  if torch.__is__(bias, None):
    found = torch.zeros([torch.size(weight, 0)])
  else:
    found = unchecked_cast(Tensor, bias)
  return found
"""
SOURCE += "".join(_TRANSFORM.format(name=name) for name in ("fft", "ifft"))
SOURCE += "".join(_EXTREMES.format(name=name) for name in ("max", "min"))

_NAMES = """eig fft ifft irfft list_with_default lstsq matrix_rank max_values min_values rfft solve
symeig"""
_RETIRED = frozenset(["prim::shape", *(f"aten::{name}" for name in _NAMES.split())])


def replacement_of(operator: str, types: Sequence[Type]) -> str | None:
    """Return the name of the function in `SOURCE` that stands for a call, if any does."""
    if operator == "aten::matrix_rank" and FLOAT in types:
        return "matrix_rank_above"
    is_retired = operator in _RETIRED or (operator, len(types)) == ("aten::frobenius_norm", 1)
    return operator.partition("::")[2] if is_retired else None
