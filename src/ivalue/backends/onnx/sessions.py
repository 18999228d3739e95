"""Run a model on ONNX Runtime, with arguments and results as the program has them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime

from ivalue.backends.onnx.dtypes import element_type
from ivalue.backends.onnx.lists import NUMBER_DTYPES
from ivalue.backends.onnx.models import OnnxModel
from ivalue.tensors.basics import dtype_of
from ivalue.types.dtypes import DType
from ivalue.types.model import ListType, TensorType, Type

_FATAL = 4


def session_options(threads: int | None = None) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL  # what goes wrong is raised too
    options.intra_op_num_threads = threads or 0
    return options


def _is_foreign(dtype: DType | None) -> bool:
    """Whether ONNX Runtime does not know NumPy's form of it, as with bfloat16."""
    return dtype is not None and dtype.numpy.isbuiltin != 1


def runtime_value(array: np.ndarray[Any, Any]) -> Any:
    """Return ONNX Runtime's value for an array, which shares its memory if it is contiguous."""
    array, dtype = np.asarray(array, order="C"), dtype_of(array)
    if not _is_foreign(dtype):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(f"u{dtype.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element_type(dtype))


def to_onnx(value: Any, type: Type) -> Any:
    """Return a leaf of a program as its model takes it: an array, or a list of arrays."""
    if isinstance(type, ListType) and isinstance(type.item, TensorType):
        return list(value)
    if not isinstance(type, TensorType):
        return np.array(
            value, NUMBER_DTYPES[type.item if isinstance(type, ListType) else type].numpy
        )
    return np.stack([value.real, value.imag], -1) if value.dtype.kind == "c" else value


def from_onnx(value: Any, type: Type) -> Any:
    if not isinstance(type, TensorType):
        return value if isinstance(value, list) else value.tolist()
    is_complex = type.dtype is not None and type.dtype.category == "complex"
    return value.view(type.dtype.numpy)[..., 0] if is_complex and type.dtype else value


class Session:
    """`path` is a file that holds the model. Without one it is taken from memory."""

    def __init__(
        self,
        model: OnnxModel,
        path: str | None = None,
        options: Any = None,
        providers: Sequence[Any] = ("CPUExecutionProvider",),
    ) -> None:
        options = options or session_options()
        self.inputs, self.outputs = model.inputs, model.outputs
        self._weights = [] if path else list(map(runtime_value, model.weights.values()))
        if self._weights:
            options.add_external_initializers(list(model.weights), self._weights)
        source = path or model.proto.SerializeToString()
        self.runtime = onnxruntime.InferenceSession(source, options, list(providers))
        self._names = [it.name for it in self.outputs]
        ports = self.inputs + self.outputs
        self._has_foreign = any(_is_foreign(getattr(it.type, "dtype", None)) for it in ports)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """Take the values of the program's inputs, and return those of its outputs."""
        pairs = zip(self.inputs, arguments, strict=True)
        feed = {name: to_onnx(it, type) for (name, type), it in pairs}
        results = (
            self._run_values(feed) if self._has_foreign else self.runtime.run(self._names, feed)
        )
        return [from_onnx(it, port.type) for it, port in zip(results, self.outputs, strict=True)]

    def _run_values(self, feed: dict[str, Any]) -> list[Any]:
        values = {name: runtime_value(it) for name, it in feed.items()}
        results = self.runtime.run_with_ort_values(self._names, values)
        arrays = []
        for result, port in zip(results, self.outputs, strict=True):
            dtype = getattr(port.type, "dtype", None)
            if dtype is not None and _is_foreign(dtype):
                array = np.empty(result.shape(), dtype.numpy)
                ctypes.memmove(array.ctypes.data, result.data_ptr(), array.nbytes)
            else:
                array = result.numpy()
            arrays.append(array)
        return arrays
