"""Tell tied weights: different tensor objects that are the same elements."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ivalue.tensors.storage import address_of, storage_root


def view_key(tensor: Any) -> Hashable:
    """Return what is equal for two arrays that view the same elements in the same way.

    An empty array, or a tensor of another kind, is tied only to itself.
    """
    if not isinstance(tensor, np.ndarray) or not tensor.size:
        return id(tensor)
    # Storages that were not read have no addresses of their own, so the root counts too.
    return id(storage_root(tensor)), address_of(tensor), tensor.shape, tensor.strides, tensor.dtype
