"""The functions by which torch rebuilds tensors, in Python and in its C++ dialect."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from ivalue.formats.pickle import jagged_rules
from ivalue.formats.pickle.builder import RUN_RULES, Builder, Rule, expect, name_of
from ivalue.formats.storages import StoredData, id_text, tensors_of, with_data
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.bridge import as_constant, is_torch_tensor
from ivalue.tensors.devices import Device
from ivalue.tensors.info import PLAIN, TensorInfo, tensor_info
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.saved_info import alias, with_info
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.tensor_record import MetaTensor, TensorRecord
from ivalue.types.dtypes import (
    PACKED_BITS,
    DType,
    Layout,
    QScheme,
    packed_bytes,
)
from ivalue.values.foreign import Foreign

PLAIN_CLASSES = ("torch.Tensor", "torch._tensor.Tensor", "torch.tensor.Tensor")


def _constant(value: Any, cls: type) -> Any:
    return expect(as_constant(value) or value, cls)


def _is_true(flag: Any) -> bool:
    return bool(expect(flag, bool, int))


def tensor_argument(value: Any) -> Any:
    # Of arrays only plain ones will do: a matrix indexes in its own way.
    if is_tensor(value) and (type(value) is np.ndarray or not isinstance(value, np.ndarray)):
        return value
    expect(value, np.ndarray)
    raise TypeError("expected a tensor, got an array of another dtype")


def dense(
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
    if type(storage) is not StoredData:  # some tar files give the reference itself
        storage = expect(builder.persistent(expect(storage, tuple)), StoredData)
    call = storage, offset, shape, strides, requires_grad, hooks
    (tensor,) = tensors_of((call,), builder.reading, dtype)
    if bits is None:
        return tensor
    conjugate, negate = (_is_true(expect(bits, dict).get(bit, False)) for bit in ("conj", "neg"))
    if is_torch_tensor(tensor):
        tensor = tensor.conj() if conjugate else tensor
        tensor = (tensor._neg_view() if negate else tensor).detach()
    elif conjugate or negate:
        tensor = storage.with_bits_applied(tensor, offset, conjugate, negate)
    return with_info(tensor, builder.reading.info_for(storage.location, _is_true(requires_grad)))


RUN_RULES[dense] = lambda builder, calls: tensors_of(calls, builder.reading)


def _dense_v3(builder: Builder, *arguments: Any) -> Any:
    *view, dtype, bits = arguments if len(arguments) == 8 else (*arguments, None)
    storage, offset, shape, strides, requires_grad, hooks = view
    return dense(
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
        record = record.with_parts([with_data(part, reading) for part in record.parts])
        for part in record.parts[:-1]:  # torch's form is checked against these, or copies them
            builder.budget.spend(min(part.numel(), 2**62) // 1024)
        tensor = record.to_torch()
    return with_info(tensor, reading.info_for(location, _is_true(requires_grad)))


def _around(builder: Builder, record: TensorRecord, requires_grad: Any = None) -> Any:
    """Like `_finished`, taking the device and by default the gradient flag from the elements."""
    info = tensor_info(record.parts[-1])
    flag = info.requires_grad if requires_grad is None else requires_grad
    if builder.reading.torch is not None:
        record = record.with_parts(list(map(alias, record.parts)))
    return _finished(builder, record, str(info.device), flag)


def sparse(builder: Builder, layout: Any, *arguments: Any) -> Any:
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
    record = SparseTensor(layout, shape, list(map(tensor_argument, parts)), bool(is_coalesced))
    return _around(builder, record, requires_grad)


def _nested(builder: Builder, buffer: Any, *tables: Any) -> Any:
    sizes, strides, offsets = map(tensor_argument, tables)
    builder.budget.spend(math.prod(offsets.shape) if builder.reading.torch is not None else 0)
    return _around(builder, NestedTensor(sizes, strides, offsets, tensor_argument(buffer)))


def _meta(builder: Builder, dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Any:
    record = MetaTensor(_constant(dtype, DType), shape, strides)
    return _finished(builder, record, "meta", requires_grad)


def _channel_values(builder: Builder, values: Any) -> Any:
    if type(values) is not list:
        return tensor_argument(values)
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


def _from_device(builder: Builder, data: Any, dtype: Any, device: Any, requires_grad: Any) -> Any:
    """Backends without storages save a copy on the CPU, in float32 if NumPy lacked their dtype."""
    reading, dtype = builder.reading, _constant(dtype, DType)
    location = id_text(device) if type(device) in (str, bytes) else str(Device(device))
    if isinstance(tensor_argument(data), TensorRef):
        data = data if data.dtype is dtype else data.read()
    elif isinstance(data, TensorRecord):
        return NotImplemented
    if dtype_of(data) is not dtype:
        builder.budget.spend(math.prod(data.shape))
        with np.errstate(all="ignore"):
            data = expect(data, np.ndarray).astype(dtype.numpy)
    tensor = reading.adopt(data.view(), location) if type(data) is np.ndarray else alias(data)
    return with_info(tensor, reading.info_for(location, _is_true(requires_grad)))


def variable(builder: Builder, data: Any, requires_grad: Any, is_parameter: bool) -> Any:
    if type(data) is Foreign:
        return NotImplemented
    info = tensor_info(tensor_argument(data))
    if info is PLAIN:  # as nearly all are, and `_replace` is slow
        return with_info(alias(data), TensorInfo(is_parameter, _is_true(requires_grad)))
    info = info._replace(
        is_parameter=is_parameter, requires_grad=_is_true(requires_grad), is_numpy_array=False
    )
    return with_info(alias(data), info)


def _parameter(builder: Builder, data: Any, requires_grad: Any, hooks: Any, *state: Any) -> Any:
    made = variable(builder, data, requires_grad, is_parameter=True)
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
    if name_of(function) == jagged_rules.REBUILD:
        tensor = jagged_rules.jagged_tensor(builder, *expect(inner, tuple))
        builder.budget.spend(len(expect(state, dict)))
        added = {key: value for key, value in state.items() if key not in jagged_rules.OWN_STATE}
        return _with_state(builder, tensor, added) if added else tensor
    if name is None or name_of(function) not in _DATA_RULES:
        # A wrapper subclass has no elements of its own: its state holds the real tensors.
        builder.foreign(function, (), "call")  # notes its name, since torch would call it
        made = builder.foreign(cls, arguments, "call")
        made.pickle_callee = builder.find("torch._tensor", rebuilder)
        return made
    tensor = builder.call(function, expect(inner, tuple), "call")
    if not is_tensor(tensor):
        return NotImplemented
    return _with_state(builder, tensor, state, None if name in PLAIN_CLASSES else name)


_DATA_RULES: dict[str, Rule] = {
    "torch._utils._rebuild_tensor": dense,
    "torch._utils._rebuild_tensor_v2": dense,
    "torch._utils._rebuild_tensor_v3": _dense_v3,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": sparse,
    "torch._utils._rebuild_sparse_csr_tensor": sparse,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_xla_tensor": _from_device,
    "torch._utils._rebuild_mlc_tensor": _from_device,
}
RULES: dict[str, Rule] = {
    **_DATA_RULES,
    **{
        f"torch.{module}.{name}": partial(_from_type, name)
        for module in ("_tensor", "tensor")
        for name in ("_rebuild_from_type", "_rebuild_from_type_v2")
    },
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
}
