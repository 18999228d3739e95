"""The names in the package torch: its storages, constants and small classes, and its tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

from ivalue.errors import ConversionError
from ivalue.formats.pickle import jagged_rules, old_tensor_rules, tensor_rules
from ivalue.formats.pickle.builder import Builder, Constant, Rule, expect, only_named
from ivalue.formats.pickle.legacy import read_embedded_storage
from ivalue.formats.pickle.registered_rules import script_object
from ivalue.formats.pickle.tensor_rules import tensor_argument
from ivalue.formats.reading import Reading
from ivalue.formats.storages import STORAGE_CLASSES, id_text, with_data
from ivalue.tensors.bridge import to_torch_constant
from ivalue.tensors.devices import Device, Size
from ivalue.types.dtypes import (
    DType,
    Layout,
    MemoryFormat,
    QScheme,
    TorchConstant,
)


def _native(constant: TorchConstant, reading: Reading) -> Any:
    return constant if reading.torch is None else to_torch_constant(constant)


def _storage_from_bytes(builder: Builder, data: Any) -> Any:
    """Plain `pickle.dump` writes each storage as a whole file in the legacy format."""
    return read_embedded_storage(builder.raw_bytes(data), builder.reading)


def _size(builder: Builder, lengths: Any = ()) -> Any:
    torch = builder.reading.torch
    return (Size if torch is None else torch.Size)([expect(n, int) for n in builder.items(lengths)])


def _version(builder: Builder, text: Any = None) -> Any:
    """`torch.__version__`, which many programs save, is of a subclass of `str`."""
    return text if type(text) is str else NotImplemented


def _device(builder: Builder, kind: Any, index: Any = None) -> Any:
    torch = builder.reading.torch
    try:
        device = Device(id_text(kind), index)
    except ConversionError:  # a backend that is not part of torch
        return NotImplemented
    try:
        return device if torch is None else torch.device(str(device))
    except RuntimeError:  # its package is not loaded
        return device


def _layout(builder: Builder, name: Any) -> Any:
    return _native(Layout[id_text(name).removeprefix("torch.")], builder.reading)


def _generator(builder: Builder, *arguments: Any) -> Any:
    return builder.stand_in("torch._C.Generator", arguments, _finish_generator, "call")


def _finish_generator(builder: Builder, stand_in: Any, state: Any) -> Any:
    torch = builder.reading.torch
    if torch is None or any(Device(device).type != "cpu" for device in stand_in.args):
        return NotImplemented
    seed, _, pool = expect(state, tuple)
    builder.budget.spend_bytes(tensor_argument(pool).nbytes)
    made = torch.Generator().manual_seed(expect(seed, int))
    return made.set_state(expect(with_data(pool, builder.reading), torch.Tensor).cpu())


def _tagged(builder: Builder, value: Any, type_text: Any) -> Any:
    builder.reading.type_tags.append((value, expect(type_text, str)))
    return value


def _typed_list(type_text: str, builder: Builder, items: Any) -> Any:
    return _tagged(builder, expect(items, list), type_text)


def _tensor_from_id(builder: Builder, number: Any) -> Any:
    """The oldest script archives keep their tensors in a table beside the pickle."""
    return builder.persistent(expect(number, int))


_RULES: dict[str, Rule] = {
    **tensor_rules.RULES,
    **old_tensor_rules.RULES,
    **jagged_rules.RULES,
    **dict.fromkeys(STORAGE_CLASSES, only_named),
    "torch.storage._load_from_bytes": _storage_from_bytes,
    "torch.serialization._get_layout": _layout,
    "torch.Size": _size,
    "torch.torch_version.TorchVersion": _version,
    "torch.device": _device,
    "torch._C.Generator": _generator,
    "torch.ScriptObject": script_object,
    "torch.jit._pickle.restore_type_tag": _tagged,
    "torch.jit._pickle.build_intlist": partial(_typed_list, "List[int]"),
    "torch.jit._pickle.build_doublelist": partial(_typed_list, "List[float]"),
    "torch.jit._pickle.build_boollist": partial(_typed_list, "List[bool]"),
    "torch.jit._pickle.build_tensorlist": partial(_typed_list, "List[Tensor]"),
    "torch.jit._pickle.build_tensor_from_id": _tensor_from_id,
}
_CONSTANTS: dict[str, TorchConstant] = {
    f"torch.{member.name}": member for member in (*DType, *Layout, *MemoryFormat, *QScheme)
}
# A memory format knows no module, so pickle names the first in which it can reach `torch`.
_CONSTANTS |= {f"torch._utils.torch.{member.name}": member for member in MemoryFormat}


def meaning_of(name: str, reading: Reading) -> Rule | Constant | None:
    if name in _CONSTANTS:
        return Constant(_native(_CONSTANTS[name], reading))
    return _RULES.get(name)
