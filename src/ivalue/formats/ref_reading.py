"""Put the tensors in the place of the refs in a value."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ivalue.formats.reading import Reading
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.info import tensor_info
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.saved_info import alias, with_info
from ivalue.tensors.tensor_record import UNDEFINED, TensorRecord
from ivalue.tensors.ties import view_key
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import IdentityDict
from ivalue.values.tree.structure import Rebuilder, contents, reachable
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, Visit


class RefReader(Rebuilder):
    """Gives tensors of the kind that `reading` asks for. Tied ones stay tied."""

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._reading = reading
        self._read: dict[Hashable, Any] = {}
        self._budget = ExpansionBudget("the size of the views that are read apart")

    def visit(self, node: Any) -> Visit[Any]:
        if is_tensor(node):
            return self._with_info(node)
        if self._reading.torch is None and _has_refs_as_keys(node):  # arrays have no hash
            return self._by_identity(node)
        return super().visit(node)

    def _by_identity(self, node: Any) -> Visit[Any]:
        if isinstance(node, dict):
            return (yield from self.fill(self.remember(node, IdentityDict()), node))
        members = yield SAME_PLACE, list(node)
        return Foreign(f"builtins.{type(node).__name__}", (members,), form="call")

    def _with_info(self, tensor: Any) -> Visit[Any]:
        info = tensor_info(tensor)
        if tensor is UNDEFINED or info.is_numpy_array:
            return tensor
        if info.attributes:
            info = info._replace(attributes=(yield SAME_PLACE, info.attributes))
        made = self._with_data(tensor)
        return with_info(made, info) if made is not tensor or info.attributes else tensor

    def _with_data(self, tensor: Any) -> Any:
        if isinstance(tensor, TensorRef):
            if (key := view_key(tensor)) not in self._read:
                self._budget.charge(min(len(tensor.extent), tensor.nbytes), tensor)
                self._read[key] = self._reading.adopt(tensor.read())
            return alias(self._read[key])
        if isinstance(tensor, TensorRecord) and tensor.parts:
            return tensor.with_parts(list(map(self._with_data, tensor.parts)))
        return tensor


def _has_refs_as_keys(node: Any) -> bool:
    return isinstance(node, dict | set | frozenset) and any(
        isinstance(part, TensorRef)
        for key in node
        if type(key) not in ATOMS
        for part in contents(key)
    )


def read_refs(value: Any, reading: Reading) -> Any:
    """Return `value` with its refs read, and pay for them from the budget of the pickle."""
    reading.budget.spend(len(found := reachable(value)))
    refs = [each for each in found if isinstance(each, TensorRef)]
    reading.budget.spend(sum(ref.nbytes for ref in refs) // 1024)
    return RefReader(reading).run(value) if refs else value
