"""`to_torch`: a loaded model as an ordinary `torch.nn.Module`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ivalue.errors import UsageError, describe
from ivalue.runtime.module import ScriptModule
from ivalue.tensors.bridge import require_torch

if TYPE_CHECKING:
    import torch


def to_torch(model: ScriptModule) -> torch.nn.Module:
    """Return a model from `ivalue.load` as a tree of torch modules, with no TorchScript in it.

    The result has its own copy of the weights and of the present state.
    """
    if not isinstance(model, ScriptModule):
        raise UsageError(f"expected a model that ivalue.load returned, got {describe(model)}")
    require_torch()
    from ivalue.api.torch_nn.building import converted

    return converted(model)
