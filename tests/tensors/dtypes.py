"""The dtypes of dense tensors that the installed torch has."""

import torch

from ivalue import DType

DENSE_DTYPES = [d for d in DType if d.category != "quantized" and hasattr(torch, d.name)]
