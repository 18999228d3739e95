"""Forms of tensors that need more than an entry in the array table, and of torch's small values."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import Attribute, UnsupportedValueError, WireError, describe
from ivalue.tensors.basics import is_tensor, lacks_data
from ivalue.tensors.bridge import (
    CONSTANT_CLASSES,
    as_constant,
    is_torch_tensor,
    require_torch,
    to_numpy,
    to_torch,
    to_torch_constant,
)
from ivalue.tensors.devices import Device, Size, Stream
from ivalue.tensors.info import PLAIN, TensorInfo, full_info
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.saved_info import with_info
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.storage import Storage, as_storage, typed_storage
from ivalue.tensors.tensor_record import UNDEFINED, MetaTensor, TensorRecord, parts_of
from ivalue.tensors.torch_records import as_record
from ivalue.types.dtypes import DType, Layout
from ivalue.values.foreign import Foreign
from ivalue.values.type_checks import TORCH_GENERATOR
from ivalue.wire.array_writing import Elements, Flavor
from ivalue.wire.forms.numpy_values import take_array
from ivalue.wire.forms.table import (
    OPTIONAL_DICT,
    OPTIONAL_INT,
    OPTIONAL_STR,
    Parts,
    Receiver,
    builds,
    one_run,
    plain,
    refusal,
    takes,
)

_CONSTANTS: dict[Any, str] = {cls: name for name, cls in CONSTANT_CLASSES.items()}


def _is_torch(value: object) -> bool:
    return type(value).__module__.startswith("torch")


def _has_no_elements(tensor: Any) -> bool:
    """Whether this is a lazy parameter, a wrapper of other tensors, or lives inside `vmap`."""
    if not is_torch_tensor(tensor):
        return False
    torch = require_torch()
    if lacks_data(tensor):
        return True
    return tensor.layout is torch.strided and not torch._C._has_storage(tensor)


def take_tensor(tensor: Any) -> Parts | Elements:
    """Take apart any array, torch tensor or record."""
    if tensor is UNDEFINED:
        return Parts("undefined")
    if _has_no_elements(tensor):
        raise refusal(tensor, ": it holds no elements of its own")
    info = full_info(tensor)
    flavor: Flavor = "torch" if is_torch_tensor(tensor) else "numpy"
    bare: Parts | Elements
    if isinstance(tensor, np.ndarray):
        bare = take_array(tensor, "raw" if info.is_numpy_array else "numpy")
    elif (record := as_record(tensor)) is not None:
        bare = _take_record(record, flavor)
    else:
        bare = Elements(tensor, flavor)
    if info == PLAIN:
        return bare
    flags = [info.is_parameter, info.requires_grad, info.is_numpy_array, info.is_wrapped_number]
    attributes = (Attribute("__dict__"), dict(info.attributes) if info.attributes else None)
    return Parts("tensor_info", [bare, *flags, str(info.device), info.subclass], [attributes])


@builds("tensor_info", object, bool, bool, bool, bool, str, OPTIONAL_STR, OPTIONAL_DICT)
def _tensor_info(receiver: Receiver, tensor: Any, *fields: Any) -> Any:
    if tensor is UNDEFINED or not (isinstance(tensor, np.ndarray) or is_tensor(tensor)):
        raise WireError(f"expected a tensor, got {describe(tensor)}")
    is_parameter, requires_grad, is_numpy_array, is_wrapped_number, device, *python = fields
    info = TensorInfo(
        is_parameter, requires_grad, Device(device), is_numpy_array, is_wrapped_number, *python
    )
    return with_info(tensor, info)


@builds("undefined")
def _undefined(receiver: Receiver) -> Any:
    return UNDEFINED


def _take_record(record: TensorRecord, flavor: Flavor) -> Parts:
    if any(isinstance(part, TensorRef) for part in parts_of(record)):
        raise UnsupportedValueError(f"{record!r} belongs to an open file; read() gives the tensor")
    is_torch, shape = flavor == "torch", list(record.shape)
    parts = [
        take_array(part, flavor) if isinstance(part, np.ndarray) else Elements(part, flavor)
        for part in record.parts
    ]
    if isinstance(record, SparseTensor):
        return Parts("sparse", [is_torch, record.layout.name, shape, record.is_coalesced, *parts])
    if isinstance(record, QuantizedTensor):
        *mapping, integers = parts
        mapping = mapping or [record.scale, record.zero_point]
        fields = [record.dtype.name, shape, record.axis, integers, *mapping]
        return Parts("quantized", [is_torch, *fields])
    if isinstance(record, MetaTensor):
        return Parts("meta", [is_torch, record.dtype.name, shape, list(record.strides)])
    return Parts("nested", [is_torch, *parts])


def _delivered(receiver: Receiver, is_torch: bool, record: TensorRecord) -> Any:
    """Return `record`, or the torch tensor that it stands for."""
    for part in record.parts:
        plain(part)
    if not receiver.wants_torch(is_torch):
        return record
    if not all(map(is_torch_tensor, record.parts)):
        raise WireError("the parts of a torch tensor are not torch tensors")
    receiver.spend_bytes(sum(part.nbytes for part in record.parts))
    if isinstance(record, NestedTensor):
        receiver.budget.spend(*record.shape)
    return record.to_torch()


@builds("sparse", bool, str, list, bool, ...)
def _sparse(receiver: Receiver, is_torch: bool, layout: str, *fields: Any) -> Any:
    shape, is_coalesced, parts = fields
    return _delivered(receiver, is_torch, SparseTensor(Layout[layout], shape, parts, is_coalesced))


@builds("quantized", bool, str, list, OPTIONAL_INT, object, object, object)
def _quantized(receiver: Receiver, is_torch: bool, dtype: str, *fields: Any) -> Any:
    shape, axis, integers, scale, zero_point = fields
    record = QuantizedTensor(integers, DType[dtype], scale, zero_point, axis, shape)
    return _delivered(receiver, is_torch, record)


@builds("meta", bool, str, list, list)
def _meta(receiver: Receiver, is_torch: bool, dtype: str, *layout: list[int]) -> Any:
    return _delivered(receiver, is_torch, MetaTensor(DType[dtype], *layout))


@builds("nested", bool, object, object, object, object)
def _nested(receiver: Receiver, is_torch: bool, *parts: Any) -> Any:
    return _delivered(receiver, is_torch, NestedTensor(*parts))


@takes(Storage, "torch.UntypedStorage", "torch.TypedStorage")
def _take_storage(original: Any) -> Parts:
    if (
        _is_torch(original)
        and getattr(original, "_untyped_storage", original).device.type == "meta"
    ):
        raise UnsupportedValueError("a storage on the meta device cannot be sent")
    storage = as_storage(original)
    data = Elements(storage.data, "torch" if _is_torch(original) else "numpy")
    return Parts("storage", [storage.dtype and storage.dtype.name, str(storage.device), data])


@builds("storage", OPTIONAL_STR, str, object)
def _storage(receiver: Receiver, name: str | None, device: str, data: Any) -> Any:
    array, dtype = one_run(to_numpy(data)), None if name is None else DType[name]
    if array is data:
        return Storage(array, dtype, Device(device))
    is_whole = data.untyped_storage().nbytes() == len(array)
    untyped = (data if is_whole else to_torch(array)).untyped_storage()
    return typed_storage(untyped, dtype)


@takes(*_CONSTANTS, *(f"torch.{name}" for name in _CONSTANTS.values()))
def _take_constant(original: Any) -> Parts:
    constant: Any = as_constant(original)
    return Parts("constant", [_is_torch(original), _CONSTANTS[type(constant)], constant.name])


@builds("constant", bool, str, str)
def _constant(receiver: Receiver, is_torch: bool, sort: str, name: str) -> Any:
    constant = CONSTANT_CLASSES[sort][name]
    return to_torch_constant(constant) if receiver.wants_torch(is_torch) else constant


@takes(Device, "torch.device")
def _take_device(device: Any) -> Parts:
    return Parts("device", [_is_torch(device), str(Device(device))])


@builds("device", bool, str)
def _device(receiver: Receiver, is_torch: bool, text: str) -> Any:
    device = Device(text)
    return require_torch().device(text) if receiver.wants_torch(is_torch) else device


@takes(Size, "torch.Size")
def _take_size(size: Any) -> Parts:
    return Parts("size", [_is_torch(size), *size])


@builds("size", bool, ...)
def _size(receiver: Receiver, is_torch: bool, lengths: list[Any]) -> Any:
    if not {int}.issuperset(map(type, lengths)):
        raise WireError("expected the integers of a size")
    return (require_torch().Size if receiver.wants_torch(is_torch) else Size)(lengths)


@takes(Stream, "torch.Stream")
def _take_stream(stream: Any) -> Parts:
    return Parts("stream", [str(Device(stream.device)), stream.stream_id])


@builds("stream", str, int)
def _stream(receiver: Receiver, device: str, number: int) -> Stream:
    # Never torch's own: there the number is a pointer, which means nothing in another process.
    return Stream(device, number)


@takes("torch.Generator")
def _take_generator(generator: Any) -> Parts:
    seed, offset, state = generator.__reduce__()[2]
    return Parts("torch_generator", [True, str(generator.device), seed, offset, state])


def take_generator_stand_in(stand_in: Foreign) -> Parts:
    return Parts("torch_generator", [False, str(stand_in.args[0]), *stand_in.state])


@builds("torch_generator", bool, str, int, OPTIONAL_INT, object)
def _generator(receiver: Receiver, is_torch: bool, device: str, *state: Any) -> Any:
    if not receiver.wants_torch(is_torch):
        return Foreign(TORCH_GENERATOR, (Device(device),), state, form="call")
    receiver.budget.spend(64)
    generator = require_torch().Generator(str(Device(device)))
    generator.set_state(state[2])  # which holds the seed and the offset too
    return generator
