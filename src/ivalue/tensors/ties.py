"""Tell tied weights: different tensor objects that are the same elements."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ivalue.tensors.refs import TensorRef
from ivalue.tensors.storage import address_of


def view_key(tensor: Any) -> Hashable:
    """Return what is equal for two arrays or refs that view the same elements in the same way.

    An empty array, or a tensor of another kind, is tied only to itself.
    """
    if isinstance(tensor, TensorRef) and tensor.size:
        return tensor.view_key
    if not isinstance(tensor, np.ndarray) or not tensor.size:
        return id(tensor)
    return address_of(tensor), tensor.shape, tensor.strides, tensor.dtype
