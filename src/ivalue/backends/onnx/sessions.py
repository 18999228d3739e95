"""Run a model on ONNX Runtime, with arguments and results as the program has them."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.backends.onnx.dtypes import element_type
from ivalue.backends.onnx.lists import NUMBER_DTYPES
from ivalue.backends.onnx.models import OnnxModel
from ivalue.errors import ExportError, UsageError, brief
from ivalue.tensors.basics import dtype_of
from ivalue.types.dtypes import DType
from ivalue.types.model import ListType, TensorType, Type

# Its official builds report to Microsoft from the start, before any call could turn that off.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

_FATAL = 4


def require_providers(names: Sequence[str], present: Sequence[str] | None = None) -> None:
    """ONNX Runtime itself goes on without one that it lacks, or cannot start."""
    present = onnxruntime.get_available_providers() if present is None else present
    if lacking := [it for it in names if it not in present]:
        raise UsageError(
            f"ONNX Runtime cannot use {brief(lacking[0])}; it has {', '.join(present)}"
        )


def is_on_cpu(providers: Sequence[tuple[str, Any]]) -> bool:
    return providers[0][0] == "CPUExecutionProvider"


def session_options(threads: int | None = None) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL  # what goes wrong is raised too
    options.intra_op_num_threads = threads or 0
    return options


def _is_foreign(dtype: DType | None) -> bool:
    """Whether ONNX Runtime does not know NumPy's form of it, as with bfloat16."""
    return dtype is not None and dtype.numpy.isbuiltin != 1


def _is_sequence(type: Type) -> bool:
    return isinstance(type, ListType) and isinstance(type.item, TensorType)


def runtime_value(array: np.ndarray[Any, Any]) -> Any:
    """Return ONNX Runtime's value for an array, which shares its memory if it is contiguous."""
    array, dtype = np.asarray(array, order="C"), dtype_of(array)
    if not _is_foreign(dtype):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(f"u{dtype.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element_type(dtype))


def is_plain(type: Type) -> bool:
    """Whether `to_onnx` and `from_onnx` leave a value of this type as it is."""
    dtype = type.dtype if isinstance(type, TensorType) else None
    return dtype is not None and dtype.category != "complex"


def to_onnx(value: Any, type: Type) -> Any:
    """Return a leaf of a program as its model takes it: an array, or a list of arrays."""
    if _is_sequence(type):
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


def _computed_with(graph: Any) -> set[str]:
    """Return the values that are more than tables to look up, which optimizers may rewrite."""
    found = set()
    for node in graph.node:
        found.update(node.input[node.op_type == "Gather" :])
        for attribute in node.attribute:
            if attribute.HasField("g"):
                found |= _computed_with(attribute.g)
    return found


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
        ports = self.inputs + self.outputs
        has_foreign = any(_is_foreign(getattr(it.type, "dtype", None)) for it in ports)
        if has_foreign and any(_is_sequence(it.type) for it in ports):
            raise ExportError(
                "ONNX Runtime cannot pass a list of tensors beside bfloat16 or float8"
            )
        self._tables: dict[str, Any] = {}
        weights = {} if path else {name: runtime_value(it) for name, it in model.weights.items()}
        if weights:
            options.add_external_initializers(list(weights), list(weights.values()))  # it copies
            self._tables = {
                it: weights[it] for it in weights.keys() - _computed_with(model.proto.graph)
            }
        for name, table in self._tables.items():
            options.add_initializer(name, table)  # it does not copy
        self.copied_bytes = sum(model.weights[it].nbytes for it in weights.keys() - self._tables)
        source = path or model.proto.SerializeToString()
        self.runtime = onnxruntime.InferenceSession(
            source, options, list(providers), enable_fallback=0
        )
        asked = [it if isinstance(it, str) else it[0] for it in providers]
        require_providers(asked, self.runtime.get_providers())
        self.names = [it.name for it in self.outputs]
        # The wrapper of `_sess` checks what we know already, in as long as a small model takes.
        self.compute = self._run_values if has_foreign else self.runtime._sess.run
        """Takes `names`, the inputs by name as `to_onnx` gives them, and `run_options`."""
        self.compute_bound = self.runtime._sess.run_with_iobinding
        """Takes a binding of the inputs and outputs, and `run_options`."""
        self.run_options = onnxruntime.RunOptions()  # or each run would make its own

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """Take the values of the program's inputs, and return those of its outputs."""
        pairs = zip(self.inputs, arguments, strict=True)
        feed = {name: to_onnx(it, type) for (name, type), it in pairs}
        results = self.compute(self.names, feed, self.run_options)
        return [from_onnx(it, port.type) for it, port in zip(results, self.outputs, strict=True)]

    def _run_values(self, names: list[str], feed: dict[str, Any], options: Any) -> list[Any]:
        values = {name: runtime_value(it) for name, it in feed.items()}
        results = self.runtime.run_with_ort_values(names, values, options)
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
