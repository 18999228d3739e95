"""Deep copies of values."""

from __future__ import annotations

import copy
from typing import Any

from ivalue.errors import KindError
from ivalue.tensors.basics import clone, is_tensor
from ivalue.tensors.bridge import is_torch_instance
from ivalue.values.class_registry import find_by_class
from ivalue.values.references import Capsule, is_future, is_generator
from ivalue.values.tree.structure import Rebuilder
from ivalue.values.tree.walker import Visit, at_once


class _DeepCopy(Rebuilder):
    def __init__(self, memo: dict[int, Any]) -> None:
        super().__init__()
        self._memo = memo

    def visit(self, node: Any) -> Visit[Any]:
        if id(node) in self._memo:
            return at_once(self._memo[id(node)])
        return self._shared_with_memo(node)

    def _shared_with_memo(self, node: Any) -> Visit[Any]:
        copied = yield from super().visit(node)
        self._memo.setdefault(id(self._memo), []).append(node)  # as `copy` keeps originals alive
        return self._memo.setdefault(id(node), copied)

    def leaf(self, node: Any) -> Any:
        if is_tensor(node):
            return clone(node)
        if is_generator(node) or is_torch_instance(node, "Stream"):
            return node
        entry = find_by_class(type(node))
        if entry is not None and entry.form == "custom_class":
            raise KindError(f"{entry.name} cannot be copied: it has no __getstate__ / __setstate__")
        if isinstance(node, Capsule) or is_future(node):
            raise KindError(f"a {type(node).__name__} cannot be copied")
        return copy.deepcopy(node, self._memo)


def deep_copy(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Copy everything in `value`. A repeated object stays one; two views stop sharing a storage.

    `memo` is that of `copy.deepcopy`. Generators are shared, as in torch.
    """
    return _DeepCopy({} if memo is None else memo).run(value)
