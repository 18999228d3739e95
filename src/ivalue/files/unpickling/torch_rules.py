"""The functions by which torch rebuilds tensors, in every version and in its C++ dialect."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from ivalue.errors import ConversionError
from ivalue.files.reading import Access, Reading
from ivalue.files.storages import STORAGE_CLASSES, StoredData, id_text
from ivalue.files.unpickling.builder import Builder, Constant, Rule, expect, name_of, only_named
from ivalue.files.unpickling.registered_rules import script_object
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.bridge import as_constant, is_torch_tensor, to_torch_constant
from ivalue.tensors.devices import Device, Size
from ivalue.tensors.info import tensor_info
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.placing import with_info
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.records import MetaTensor, TensorRecord
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.views import strided_view
from ivalue.types.dtypes import (
    PACKED_BITS,
    DType,
    Layout,
    MemoryFormat,
    QScheme,
    TorchConstant,
    packed_bytes,
)
from ivalue.values.foreign import Foreign

_PLAIN_CLASSES = ("torch.Tensor", "torch._tensor.Tensor", "torch.tensor.Tensor")
_PARAMETER = "torch.nn.parameter.Parameter"


def _constant(value: Any, cls: type) -> Any:
    return expect(as_constant(value) or value, cls)


def _native(constant: TorchConstant, reading: Reading) -> Any:
    return constant if reading.torch is None else to_torch_constant(constant)


def _is_true(flag: Any) -> bool:
    return bool(expect(flag, bool, int))


def _tensor_argument(value: Any) -> Any:
    if not is_tensor(value):
        expect(value, np.ndarray)
        raise TypeError("expected a tensor, got an array of another dtype")
    return value


def _dense(
    builder: Builder,
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    bits: Any = None,
    dtype: DType | None = None,
) -> Any:
    reading = builder.reading
    if type(storage) is not StoredData:  # some tar files give the reference itself
        storage = expect(builder.persistent(expect(storage, tuple)), StoredData)
    dtype = dtype or storage.dtype or DType.uint8
    if dtype.category == "quantized":
        raise ValueError("its storage is quantized")
    tensor = storage.tensor(reading, dtype, offset, shape, strides)
    if bits is not None:
        conjugate, negate = (
            _is_true(expect(bits, dict).get(bit, False)) for bit in ("conj", "neg")
        )
        if reading.torch is not None:
            tensor = tensor.conj() if conjugate else tensor
            tensor = (tensor._neg_view() if negate else tensor).detach()
        elif (conjugate or negate) and reading.access is not Access.SKIPPED:
            root = storage.with_bits_applied(dtype, conjugate, negate)
            tensor = strided_view(root, tensor.dtype, offset, shape, strides)
    if requires_grad is False and storage.location == "cpu":
        return tensor
    return with_info(tensor, reading.info_for(storage.location, _is_true(requires_grad)))


def _dense_v3(builder: Builder, *arguments: Any) -> Any:
    *view, dtype, bits = arguments if len(arguments) == 8 else (*arguments, None)
    storage, offset, shape, strides, requires_grad, hooks = view
    return _dense(
        builder,
        storage,
        offset,
        shape,
        strides,
        requires_grad,
        hooks,
        bits,
        _constant(dtype, DType),
    )


def _finished(builder: Builder, record: TensorRecord, location: str, requires_grad: Any) -> Any:
    """Return a record as the kind of tensor that was asked for."""
    reading, tensor = builder.reading, record
    if reading.torch is not None:
        for part in record.parts[:-1]:  # torch's form is checked against these, or copies them
            builder.budget.spend(min(part.numel(), 2**62) // 1024)
        tensor = record.to_torch()
    return with_info(tensor, reading.info_for(location, _is_true(requires_grad)))


def _around(builder: Builder, record: TensorRecord, requires_grad: Any = None) -> Any:
    """Like `_finished`, taking the device and by default the gradient flag from the elements."""
    info = tensor_info(record.parts[-1])
    flag = info.requires_grad if requires_grad is None else requires_grad
    if builder.reading.torch is not None:
        record = record.with_parts([part.detach() for part in record.parts])
    return _finished(builder, record, str(info.device), flag)


def _sparse(builder: Builder, layout: Any, *arguments: Any) -> Any:
    requires_grad, is_coalesced = None, None
    if type(layout) is int:  # C++ spreads the arguments out
        layout = Layout(layout)
        if builder.reading.audit is not None:
            builder.reading.audit.note_refusal("it holds a sparse tensor in the form of C++")
        shape, requires_grad, *parts, _ = arguments
    else:
        layout, data = _constant(layout, Layout), builder.items(*arguments)
        if layout is Layout.sparse_coo and len(data) == 4:
            is_coalesced = expect(data.pop(), bool, type(None))
        *parts, shape = data
    record = SparseTensor(layout, shape, list(map(_tensor_argument, parts)), bool(is_coalesced))
    return _around(builder, record, requires_grad)


def _old_sparse(builder: Builder, *data: Any) -> Any:
    return _sparse(builder, Layout.sparse_coo, data) if len(data) == 3 else NotImplemented


def _nested(builder: Builder, buffer: Any, *tables: Any) -> Any:
    sizes, strides, offsets = map(_tensor_argument, tables)
    builder.budget.spend(math.prod(offsets.shape) if builder.reading.torch is not None else 0)
    return _around(builder, NestedTensor(sizes, strides, offsets, _tensor_argument(buffer)))


def _meta(builder: Builder, dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Any:
    record = MetaTensor(_constant(dtype, DType), shape, strides)
    return _finished(builder, record, "meta", requires_grad)


def _channel_values(builder: Builder, values: Any) -> Any:
    if type(values) is not list:
        return _tensor_argument(values)
    numbers = [expect(number, int, float) for number in builder.items(values)]
    return builder.reading.adopt(np.array(numbers))


def _quantized(builder: Builder, storage: Any, offset: Any, shape: Any, *arguments: Any) -> Any:
    strides, mapping, requires_grad, _ = arguments
    dtype = expect(expect(storage, StoredData).dtype, DType)
    scheme, scale, zero_point, *axis = builder.items(mapping)
    if _constant(scheme, QScheme) is not QScheme.per_tensor_affine:
        scale, zero_point = _channel_values(builder, scale), _channel_values(builder, zero_point)
        expect(axis[0], int)
    view = shape, strides
    if dtype in PACKED_BITS:
        count = math.prod(MetaTensor(dtype, shape, strides).shape)
        view = (packed_bytes(dtype, count),), (1,)
        builder.budget.spend(count // 1024)
    integers = storage.tensor(builder.reading, DType[dtype.numpy.name], offset, *view)
    record = QuantizedTensor(integers, dtype, scale, zero_point, axis[0] if axis else None, shape)
    return _finished(builder, record, storage.location, requires_grad)


def _alias(tensor: Any) -> Any:
    """Return another tensor object over the same elements, so that no shared one is changed."""
    if isinstance(tensor, TensorRecord):
        return tensor.with_parts(tensor.parts)
    return tensor.detach() if is_torch_tensor(tensor) else tensor.view()


def _from_device(builder: Builder, data: Any, dtype: Any, device: Any, requires_grad: Any) -> Any:
    """Backends without storages save a copy on the CPU, in float32 if NumPy lacked their dtype."""
    reading, dtype = builder.reading, _constant(dtype, DType)
    location = id_text(device) if type(device) in (str, bytes) else str(Device(device))
    if isinstance(_tensor_argument(data), TensorRecord):
        return NotImplemented
    if dtype_of(data) is not dtype:
        builder.budget.spend(math.prod(data.shape))
        with np.errstate(all="ignore"):
            data = expect(data, np.ndarray).astype(dtype.numpy)
    tensor = reading.adopt(data.view(), location) if type(data) is np.ndarray else _alias(data)
    return with_info(tensor, reading.info_for(location, _is_true(requires_grad)))


def _variable(builder: Builder, data: Any, requires_grad: Any, is_parameter: bool) -> Any:
    if type(data) is Foreign:
        return NotImplemented
    info = tensor_info(_tensor_argument(data))._replace(
        is_parameter=is_parameter, requires_grad=_is_true(requires_grad), is_numpy_array=False
    )
    return with_info(_alias(data), info)


def _parameter(builder: Builder, data: Any, requires_grad: Any, hooks: Any, *state: Any) -> Any:
    made = _variable(builder, data, requires_grad, is_parameter=True)
    return _with_state(builder, made, *state) if state and made is not NotImplemented else made


def _with_state(builder: Builder, tensor: Any, state: Any, subclass: str | None = None) -> Any:
    """Give a new tensor the Python attributes that were saved with it."""
    is_pair = type(state) is tuple and len(state) == 2
    tables = [table for table in (state if is_pair else [state]) if table is not None]
    if not all(type(table) is dict for table in tables):
        tables = [{"state": state}]  # what a subclass's own __getstate__ gave
    attributes: dict[str, Any] = {}
    for table in tables:
        builder.budget.spend(len(table))
        attributes |= {id_text(name): value for name, value in table.items()}
    builder.hidden.append(attributes)
    info = tensor_info(tensor)._replace(subclass=subclass, attributes=attributes or None)
    return with_info(tensor, info)


def _from_type(rebuilder: str, builder: Builder, *arguments: Any) -> Any:
    """A tensor with attributes, or of a subclass, which comes back as the tensor underneath."""
    function, cls, inner, state = arguments
    name = name_of(cls)
    if name is None or name_of(function) not in _DATA_RULES:
        # A wrapper subclass has no elements of its own: its state holds the real tensors.
        builder.foreign(function, (), "call")  # notes its name, since torch would call it
        made = builder.foreign(cls, arguments, "call")
        made.pickle_callee = builder.find("torch._tensor", rebuilder)
        return made
    tensor = builder.call(function, expect(inner, tuple), "call")
    if not is_tensor(tensor):
        return NotImplemented
    return _with_state(builder, tensor, state, None if name in _PLAIN_CLASSES else name)


def _old_variable(name: str, builder: Builder, *arguments: Any) -> Any:
    """Up to torch 0.4 a variable was its class called on the data, or an empty one and a state."""
    if arguments:
        data, requires_grad = (*arguments, name == _PARAMETER)[:2]
        made = _variable(builder, data, requires_grad, name == _PARAMETER)
    else:
        made = Foreign(name)
    return made if made is NotImplemented else builder.await_state(made, partial(_old_state, name))


def _old_state(name: str, builder: Builder, made: Any, state: Any) -> Any:
    if len(expect(state, tuple)) == 4:
        made = _dense(builder, *state)
        return _variable(builder, made, True, True) if name == _PARAMETER else made
    data, requires_grad = (state[0], state[3]) if len(state) == 5 else (made, state[0])
    return _variable(builder, data, requires_grad, name == _PARAMETER)


def _old_tensor(name: str, dtype: DType, builder: Builder, *arguments: Any) -> Any:
    if not arguments:
        return builder.await_state(Foreign(name, form="call"), partial(_old_state, name))
    # The earliest pickles spell the elements out as nested lists.
    level, shape = list(arguments), []
    while level and all(type(row) is list and len(row) == len(level[0]) for row in level):
        shape.append(len(level[0]))
        builder.budget.spend(len(level) * shape[-1] + 1)
        level = [item for row in level for item in row]
    if len(arguments) > 1 or not shape or not all(type(item) in (int, float) for item in level):
        return NotImplemented
    with np.errstate(all="ignore"):
        return builder.reading.adopt(np.array(level, dtype.numpy).reshape(shape))


def _storage_from_bytes(builder: Builder, data: Any) -> Any:
    """Plain `pickle.dump` writes each storage as a whole file in the legacy format."""
    from ivalue.files.legacy import read_embedded_storage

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
    builder.budget.spend_bytes(_tensor_argument(pool).nbytes)
    made = torch.Generator().manual_seed(expect(seed, int))
    return made.set_state(expect(pool, torch.Tensor).cpu())


def _tagged(builder: Builder, value: Any, type_text: Any) -> Any:
    builder.reading.type_tags.append((value, expect(type_text, str)))
    return value


def _typed_list(type_text: str, builder: Builder, items: Any) -> Any:
    return _tagged(builder, expect(items, list), type_text)


def _tensor_from_id(builder: Builder, number: Any) -> Any:
    """The oldest script archives keep their tensors in a table beside the pickle."""
    return builder.persistent(expect(number, int))


_DATA_RULES: dict[str, Rule] = {
    "torch._utils._rebuild_tensor": _dense,
    "torch._utils._rebuild_tensor_v2": _dense,
    "torch._utils._rebuild_tensor_v3": _dense_v3,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_xla_tensor": _from_device,
    "torch._utils._rebuild_mlc_tensor": _from_device,
}
_OLD_TENSORS = {
    name.removesuffix("Storage") + "Tensor": dtype
    for name, dtype in STORAGE_CLASSES.items()
    if dtype is not None
    and (dtype.code <= DType.float64.code or dtype.name in ("bool", "bfloat16"))
}
_RULES: dict[str, Rule] = {
    **_DATA_RULES,
    **dict.fromkeys(STORAGE_CLASSES, only_named),
    **{name: partial(_old_tensor, name, dtype) for name, dtype in _OLD_TENSORS.items()},
    **{".sparse.".join(name.rsplit(".", 1)): _old_sparse for name in _OLD_TENSORS},
    **{
        name: partial(_old_variable, name)
        for name in (*_PLAIN_CLASSES, _PARAMETER, "torch.autograd.variable.Variable")
    },
    **{
        f"torch.{module}.{name}": partial(_from_type, name)
        for module in ("_tensor", "tensor")
        for name in ("_rebuild_from_type", "_rebuild_from_type_v2")
    },
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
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


def meaning_of(name: str, reading: Reading) -> Rule | Constant | None:
    if name in _CONSTANTS:
        return Constant(_native(_CONSTANTS[name], reading))
    return _RULES.get(name)
