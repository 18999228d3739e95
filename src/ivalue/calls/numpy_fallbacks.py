"""Run a library's operators on torch tensors without that library, through their NumPy kernels."""

from __future__ import annotations

from typing import Any

from ivalue.calls.registry import find_implementation
from ivalue.errors import MissingOperatorError
from ivalue.operators.kernel_table import Kernel
from ivalue.operators.schemas import Schema
from ivalue.tensors.bridge import is_torch_tensor, require_torch, to_numpy, to_torch

_LIBRARIES = ("torchvision::", "transformers::", "quantized_decomposed::")


def fallback_kernel(schema: Schema) -> Kernel | None:
    """Return a kernel for an overload that torch lacks. It yields to torch's, once there."""
    ours = find_implementation(schema, "numpy")
    if schema.name.startswith("prepacked::"):
        return ours  # these take torch tensors as they are
    if ours is None or not schema.name.startswith(_LIBRARIES):
        return None

    def run(*arguments: Any) -> Any:
        if (theirs := find_implementation(schema, "torch")) is not None:
            return theirs.run(*arguments)
        tensors = list(filter(is_torch_tensor, arguments))
        if require_torch().is_grad_enabled() and any(it.requires_grad for it in tensors):
            package = schema.name.partition("::")[0]
            raise MissingOperatorError(f"import {package} to get gradients of {schema.name}")
        returned = ours.run(*[to_numpy(it) if is_torch_tensor(it) else it for it in arguments])
        if isinstance(returned, tuple):
            return tuple(to_torch(array).to(tensors[0].device) for array in returned)
        return to_torch(returned).to(tensors[0].device)

    return Kernel(run)
