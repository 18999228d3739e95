"""Give a tensor that was just read the facts that were saved with it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import ConversionError
from ivalue.stored import stable_name
from ivalue.tensors.bridge import is_torch_tensor, require_torch
from ivalue.tensors.info import PLAIN, TensorInfo, set_tensor_info
from ivalue.tensors.tensor_record import TensorRecord


@stable_name()
def with_info(tensor: Any, info: TensorInfo) -> Any:
    """Attach `info` to a new tensor object, and return that or the Parameter made from it.

    A torch tensor also takes the gradient flag, and the attributes that hide none of its own.
    """
    if info is PLAIN:
        return tensor
    if not isinstance(tensor, np.ndarray | TensorRecord):
        try:
            if info.is_parameter:
                tensor = require_torch().nn.Parameter(tensor, info.requires_grad)
            elif info.requires_grad:
                tensor.requires_grad_()
        except RuntimeError as error:
            raise ConversionError(str(error)) from None
        for name, value in (info.attributes or {}).items():
            if not (name.startswith("__") or hasattr(type(tensor), name)):
                vars(tensor)[name] = value
    set_tensor_info(tensor, info)
    return tensor


def alias(tensor: Any) -> Any:
    """Return another tensor object over the same elements, so that no shared one is changed."""
    if isinstance(tensor, TensorRecord):
        return tensor.with_parts(tensor.parts)
    return tensor.detach() if is_torch_tensor(tensor) else np.ndarray.view(tensor)
