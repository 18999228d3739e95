"""Write the model, its weights and its state, which take their names only once they are checked."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

from ivalue.backends.onnx.library import CHECKER_ERRORS, checker, messages
from ivalue.backends.onnx.models import OnnxModel
from ivalue.errors import ExportError
from ivalue.formats.array_bytes import chunks
from ivalue.formats.safetensors.writer import SafetensorsFile
from ivalue.storage.replacement import Replacement

LARGEST_MESSAGE = (1 << 31) - (1 << 24)
"""Protobuf stops at 2 GiB. The weights of a larger model go into a file beside it."""
_HAS_LENGTH = 2
_ALIGNMENT = 1 << 16  # lets a runtime map a weight on any system


def write_files(
    model: OnnxModel, path: str, state: Mapping[str, Any], check: Callable[[str], None]
) -> list[str]:
    """Return the names of the files. `check` gets the hidden name that the model has at first."""
    stem = path[: -len(".onnx")] if path.lower().endswith(".onnx") else path
    nbytes = model.proto.ByteSize() + sum(it.nbytes for it in model.weights.values())
    data_path, state_path = f"{path}.data", f"{stem}.state.safetensors"
    paths = [path, *[data_path] * (nbytes > LARGEST_MESSAGE), *[state_path] * bool(state)]
    proto = messages.ModelProto()
    proto.CopyFrom(model.proto)
    large = [it for it in proto.graph.initializer if it.name in model.weights]
    with Replacement(filter(os.path.exists, paths) if paths[1:] else ()) as replacement:
        if state:
            with replacement.create(state_path) as stream:
                SafetensorsFile(state).write(stream)
        if data_path in paths:
            with replacement.create(data_path) as stream:
                for tensor in large:
                    _write_outside(tensor, model.weights[tensor.name], stream)
            _locate(large, stream.name)
            _check_copy(proto, stream.name, check)
            _locate(large, data_path)
        with replacement.create(path) as stream:
            _write_message(proto, {} if data_path in paths else model.weights, stream)
        if data_path not in paths:
            _check(stream.name, check)
    return paths


def _field_start(message: Any, field: str, length: int) -> bytes:
    """Return what protobuf puts before a field of bytes: its tag and its length, as varints."""
    start = bytearray([message.DESCRIPTOR.fields_by_name[field].number << 3 | _HAS_LENGTH])
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])


def _write_message(
    proto: messages.ModelProto, weights: Mapping[str, Any], stream: BinaryIO
) -> None:
    """Write a model with these weights in it, and use it up. Protobuf would copy each thrice."""
    graph, tensors = proto.graph, []
    for tensor in graph.initializer:
        array = weights.get(tensor.name)
        if array is None:
            head, nbytes = tensor.SerializeToString(), 0
        else:
            bare = messages.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type
            )
            nbytes = array.nbytes
            head = bare.SerializeToString() + _field_start(bare, "raw_data", nbytes)
        tensors.append(
            (_field_start(graph, "initializer", len(head) + nbytes) + head, nbytes, array)
        )
    graph.ClearField("initializer")
    nodes = graph.SerializeToString()
    proto.ClearField("graph")
    length = len(nodes) + sum(len(head) + nbytes for head, nbytes, _ in tensors)
    stream.write(proto.SerializeToString() + _field_start(proto, "graph", length) + nodes)
    for head, _, array in tensors:
        stream.write(head)
        stream.writelines(() if array is None else chunks(array))


def _write_outside(tensor: messages.TensorProto, array: Any, stream: BinaryIO) -> None:
    if array.nbytes >= _ALIGNMENT:
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
    tensor.external_data.add(key="offset", value=str(stream.tell()))
    tensor.external_data.add(key="length", value=str(array.nbytes))
    stream.writelines(chunks(array))


def _locate(tensors: list[messages.TensorProto], path: str) -> None:
    for tensor in tensors:
        tensor.external_data[0].value = os.path.basename(path)


def _check_copy(proto: messages.ModelProto, data_path: str, check: Callable[[str], None]) -> None:
    """Check a copy of the model that refers to the weights by their hidden name."""
    folder = os.path.dirname(data_path)
    descriptor, path = tempfile.mkstemp(".partial", ".", folder)
    try:
        with open(descriptor, "wb") as stream:
            stream.write(proto.SerializeToString())
        _check(path, check)
    finally:
        os.unlink(path)


def _check(path: str, check: Callable[[str], None]) -> None:
    try:
        checker.check_model_path(path, True)
    except CHECKER_ERRORS as error:
        raise ExportError(f"ONNX's checker refuses the file: {error}") from None
    check(path)
