"""Write the model, its weights and its state, which take their names only once they are checked."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import onnx

from ivalue.backends.onnx.models import OnnxModel
from ivalue.errors import ExportError
from ivalue.formats.array_bytes import chunks
from ivalue.formats.safetensors.writer import SafetensorsFile
from ivalue.storage.replacement import Replacement

LARGEST_MESSAGE = (1 << 31) - (1 << 24)
"""Protobuf stops at 2 GiB. The weights of a larger model go into a file beside it."""
_ALIGNMENT = 1 << 16  # lets a runtime map a weight on any system


def write_files(
    model: OnnxModel, path: str, state: Mapping[str, Any], check: Callable[[str], None]
) -> list[str]:
    """Return the names of the files. `check` gets the hidden name that the model has at first."""
    stem = path[: -len(".onnx")] if path.lower().endswith(".onnx") else path
    nbytes = model.proto.ByteSize() + sum(it.nbytes for it in model.weights.values())
    data_path, state_path = f"{path}.data", f"{stem}.state.safetensors"
    paths = [path, *[data_path] * (nbytes > LARGEST_MESSAGE), *[state_path] * bool(state)]
    proto = onnx.ModelProto()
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
        else:
            for tensor in large:
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
                tensor.raw_data = b"".join(it.data for it in chunks(model.weights[tensor.name]))
        with replacement.create(path) as stream:
            stream.write(proto.SerializeToString())
        del proto, large
        if data_path not in paths:
            _check(stream.name, check)
    return paths


def _write_outside(tensor: onnx.TensorProto, array: Any, stream: BinaryIO) -> None:
    if array.nbytes >= _ALIGNMENT:
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
    tensor.external_data.add(key="offset", value=str(stream.tell()))
    tensor.external_data.add(key="length", value=str(array.nbytes))
    for chunk in chunks(array):
        stream.write(chunk.data)


def _locate(tensors: list[onnx.TensorProto], path: str) -> None:
    for tensor in tensors:
        tensor.external_data[0].value = os.path.basename(path)


def _check_copy(proto: onnx.ModelProto, data_path: str, check: Callable[[str], None]) -> None:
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
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ExportError(f"ONNX's checker refuses the file: {error}") from None
    check(path)
