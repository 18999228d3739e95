"""Let plain torch tensors pass through Ray out of band. IValues and custom objects need no help."""

from __future__ import annotations

from typing import Any

from ivalue.tensors.bridge import require_torch
from ivalue.types import model
from ivalue.values.box import IValue


def register_tensors() -> None:
    """Make this process give Ray each torch tensor as a buffer of just the bytes that it views.

    Call it after `ray.init`, in each process that sends tensors. For workers, give its qualified
    name as the `worker_process_setup_hook` of the runtime environment. Receivers need no call.
    """
    from ray.util import register_serializer

    torch = require_torch()
    for cls in torch.Tensor, torch.nn.Parameter:
        register_serializer(cls, serializer=_boxed, deserializer=IValue.to_tensor)


def _boxed(tensor: Any) -> IValue:
    return IValue.wrap(model.TENSOR, tensor)
