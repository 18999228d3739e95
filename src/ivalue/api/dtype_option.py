"""`dtype=`: cast the floats of a value that is being read."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NoReturn

from ivalue.api.output import is_script_module
from ivalue.errors import UsageError
from ivalue.formats.array_bytes import cast_array
from ivalue.formats.reading import Reading
from ivalue.formats.ref_reading import RefReader
from ivalue.formats.unread import ViewRef, read_in_batches
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.bridge import is_torch_tensor, to_numpy, to_torch
from ivalue.tensors.casting import kept_from_cast
from ivalue.tensors.info import tensor_info
from ivalue.tensors.refs import ConvertedRef, TensorRef
from ivalue.tensors.saved_info import with_info
from ivalue.tensors.tensor_record import UNDEFINED, TensorRecord
from ivalue.tensors.ties import view_key
from ivalue.tensors.torch_records import as_record
from ivalue.types.dtypes import DType
from ivalue.values.collector import collector_paused
from ivalue.values.plain_forms import state_dict
from ivalue.values.tree.structure import Rebuilder, reachable


def _view_key(tensor: Any) -> Hashable:
    """Say which elements a dense tensor views, so that tied tensors stay tied."""
    if is_torch_tensor(tensor):
        bits = tensor.is_conj(), tensor.is_neg()
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), bits
    return view_key(tensor)


class _Caster(Rebuilder):
    def __init__(self, dtype: DType, named: Mapping[str, Any]) -> None:
        super().__init__()
        self._dtype = dtype
        kept = kept_from_cast({name: dtype_of(tensor) for name, tensor in named.items()})
        self._kept = {_view_key(named[name]) for name in kept}
        self._cast: dict[Hashable, Any] = {}
        self._budget = ExpansionBudget("the size of the tensors that are cast")

    def leaf(self, node: Any) -> Any:
        if not is_tensor(node) or node is UNDEFINED or tensor_info(node).is_numpy_array:
            return node
        if dtype_of(node).category != "float" or dtype_of(node) is self._dtype:
            return node
        made = self._converted(node)
        return made if made is node else with_info(made, tensor_info(node))

    def _converted(self, tensor: Any) -> Any:
        if is_torch_tensor(tensor) and (record := as_record(tensor)) is not None:
            return self._converted(record).to_torch()
        if isinstance(tensor, TensorRecord) and not tensor.is_dense:
            cast = tensor.with_parts([*tensor.parts[:-1], *map(self._converted, tensor.parts[-1:])])
            cast.dtype = dtype_of(cast.parts[-1]) if cast.parts else self._dtype
            return cast
        if (key := _view_key(tensor)) in self._kept:
            return tensor
        if isinstance(tensor, TensorRef):
            self._budget.charge(tensor.nbytes, tensor)
            return ConvertedRef(tensor, self._dtype, partial(cast_array, self._dtype))
        if key not in self._cast:
            array = to_numpy(tensor)
            self._budget.charge(array.nbytes, array)
            new = cast_array(self._dtype, array)
            self._cast[key] = to_torch(new).to(tensor.device) if is_torch_tensor(tensor) else new
        made = self._cast[key]
        return made.detach() if is_torch_tensor(made) else made.view()


def refuse_script(*_: object) -> NoReturn:
    raise UsageError("dtype= cannot change a script module, whose code has dtypes of its own")


def _rebuilt(value: Any, rebuilder: Rebuilder, reading: Reading) -> Any:
    value = rebuilder.run(value)
    reading.type_tags = [(rebuilder.run(tagged), text) for tagged, text in reading.type_tags]
    return value


def cast_floats(value: Any, dtype: DType, reading: Reading) -> Any:
    """Return `value` with its float tensors in `dtype`, but for those of a quantization."""
    if "torchscript" in reading.formats or is_script_module(value):
        refuse_script()
    return _rebuilt(value, _Caster(dtype, state_dict(value)), reading)


@collector_paused()
def read_cast(value: Any, dtype: DType, reading: Reading) -> Any:
    """Like `cast_floats`, and read the refs: each is cast block by block as it comes."""
    with closing(reading.files):
        read_in_batches(node for node in reachable(value) if isinstance(node, ViewRef))
        return _rebuilt(cast_floats(value, dtype, reading), RefReader(reading), reading)
